"""The adaptive weight of VQGAN (Esser et al., 2021), from the gradients of a whole optimizer step."""

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor, nn

from ...errors import SettingError
from ...losses.adversarial import BalancedTerm
from ...losses.precision import widened
from ..graph import leaves_by_distance
from ..upstream.engine import shards_parameters, unwrap


def check_balancing(model: nn.Module, accelerator: Accelerator) -> None:
    """Raise `SettingError` if the gradient of the model's last layer can't be taken apart from the backward pass."""
    if shards_parameters(accelerator, model):
        cause, remedy = "is sharded over the processes", "Use DDP"
    elif accelerator.state.dynamo_plugin.backend != DynamoBackend.NO:
        cause, remedy = "a compiled graph gives only once, together with all the others", "Unset torch_compile"
    else:
        return
    raise SettingError(
        f"adaptive_weight needs the gradient of the model's last layer, which {cause}. {remedy}, or set "
        "adaptive_weight=False and give Adversarial a fixed factor."
    )


class Balance:
    """Adds up two gradients at the model's last layer, a micro-batch at a time: a term's, and the other terms'."""

    def __init__(self, term: BalancedTerm, model: nn.Module, accelerator: Accelerator) -> None:
        self._weight = _last_weight(term, model)
        self._sums = widened(self._weight.new_zeros(2, *self._weight.shape))
        # In fp16, the gradient of a mean underflows unless it is scaled as the real backward pass is.
        one = self._sums.new_ones(())
        self._scale = one if accelerator.scaler is None else accelerator.scaler.scale(one)

    def add(self, own: Tensor, others: Tensor) -> None:
        """Take one micro-batch's share of the term, and its share of the weighted sum of the others."""
        for total, share in zip(self._sums, (own, others), strict=True):
            if share.requires_grad:
                scaled = share * self._scale
                total += torch.autograd.grad(scaled, self._weight, retain_graph=True, materialize_grads=True)[0]

    def factor(self, processes: Accelerator | None) -> Tensor:
        """What the term is multiplied by. With `processes`, it is the same on all of them."""
        sums = self._sums if processes is None else processes.reduce(self._sums, "mean")
        own, others = (sums / self._scale).flatten(1).norm(dim=1)
        # An overflow here is one in the backward pass too, where the loss scaler or the safeguards deal with it.
        factor: Tensor = (others / (own + 1e-4)).nan_to_num(0.0).clamp(max=1e4)
        return factor


def _last_weight(term: BalancedTerm, model: nn.Module) -> Tensor:
    groups = [
        [leaf for leaf in group if isinstance(leaf, nn.Parameter) and leaf.ndim > 1]
        for group in leaves_by_distance(term.output)
    ]
    if not any(groups):
        raise SettingError(
            "adaptive_weight needs the model's last layer, but the reconstruction's graph shows no trainable weight. "
            "Reentrant activation checkpointing hides them: set use_reentrant=False, or adaptive_weight=False."
        )
    nearest = next(filter(None, groups))
    if term.layer is None and len(nearest) == 1:
        return nearest[0]
    reached = {id(leaf) for group in groups for leaf in group}
    weights = {name: p for name, p in unwrap(model).named_parameters() if id(p) in reached}
    if named := [weight for name, weight in weights.items() if f"{name}.".startswith(f"{term.layer}.")]:
        return named[-1]
    found = "Several layers are nearest to" if term.layer is None else f"No trainable layer {term.layer!r} leads to"
    layers = list(dict.fromkeys(name.rpartition(".")[0] for name in weights))
    raise SettingError(f"{found} the reconstruction. For adaptive_weight, set last_layer to one of {layers}.")
