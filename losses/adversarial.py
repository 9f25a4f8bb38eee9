"""Training against a discriminator, which learns to tell reconstructions from their targets."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from ..errors import ModelError, SettingError
from .autoencoding import logits_of, reconstruction_and_target, reduced
from .base import Batch, Loss
from .precision import widened
from .term import Term, Weight

if TYPE_CHECKING:
    from transformers import TrainerState


class OpponentTerm(Term):
    """The loss of the model's opponent. It is trained on and logged, but is no part of the model's objective."""

    def scaled(self, factor: Weight) -> Term:
        """The same term: a factor is the adversary's weight in the model's objective, and not in its own."""
        return self


@dataclass(frozen=True, eq=False)
class BalancedTerm(Term):
    """A term that is scaled so that, at the model's last layer, its gradient is as large as that of the other terms.

    Attributes:
        output: What the last layer computed.
        layer: The name of that layer, if the user gave it.
    """

    output: Tensor = field(kw_only=True)
    layer: str | None = field(kw_only=True)


class Adversarial(nn.Module, Loss):
    """The two losses of a GAN whose generator is the model: the terms `adversarial` and `discriminator`.

    Esser et al. (2021), Taming Transformers for High-Resolution Image Synthesis. Each term reaches only its own side's
    parameters, and each side's gradient is clipped alone. A factor, as in `L1() + 0.1 * Adversarial(...)`, scales only
    the model's term.

    Args:
        discriminator: Takes a batch on the data's scale, and returns logits that are high for real data: one for each
            example, or one for each patch.
        form: `"hinge"` (Lim and Ye, 2017) or `"non_saturating"` (Goodfellow et al., 2014).
        start_step: Until this many optimizer steps are done, both terms are only logged.
        adaptive_weight: Multiply the model's term by ‖∇ other terms‖ / (‖∇ this term‖ + 1e-4), at most 1e4. The
            gradients are those of the whole optimizer step, at the weight of the model's last layer.
        last_layer: The name of that layer. By default, it is the one nearest to the reconstruction.
    """

    def __init__(
        self,
        discriminator: nn.Module,
        *,
        form: Literal["hinge", "non_saturating"] = "hinge",
        start_step: int = 0,
        adaptive_weight: bool = False,
        last_layer: str | None = None,
    ) -> None:
        super().__init__()
        if form not in ("hinge", "non_saturating"):
            raise SettingError(f"form={form!r} is unknown. Use 'hinge' or 'non_saturating'.")
        if start_step < 0:
            raise SettingError(f"start_step is {start_step}, but can't be negative.")
        self.discriminator, self.form, self.start_step = discriminator, form, start_step
        self.adaptive_weight, self.last_layer = adaptive_weight, last_layer

    def forward(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        reconstruction, target = reconstruction_and_target(outputs, batch)
        constants = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
        judged = self._logits(reconstruction, constants)
        real, fake = self._logits(target.detach()), self._logits(reconstruction.detach())
        if self.form == "hinge":
            fooling, telling = -judged, (F.relu(1 - real) + F.relu(1 + fake)) / 2
        else:
            fooling, telling = F.softplus(-judged), (F.softplus(-real) + F.softplus(fake)) / 2

        own, opposed = (reduced(values, batch, "mean").scaled(self._has_started) for values in (fooling, telling))
        if self.adaptive_weight:
            own = BalancedTerm(own.values, own.per, own.weight, output=reconstruction, layer=self.last_layer)
        return {"adversarial": own, "discriminator": OpponentTerm(opposed.values, opposed.per, opposed.weight)}

    def _has_started(self, state: TrainerState) -> float:
        return float(state.global_step >= self.start_step)

    def _logits(self, data: Tensor, parameters: dict[str, Tensor] | None = None) -> Tensor:
        network = self.discriminator
        data = data.to(next((p.dtype for p in network.parameters() if p.is_floating_point()), data.dtype))
        logits = logits_of(network(data) if parameters is None else functional_call(network, parameters, (data,)))
        if logits is None or len(logits) != len(data):
            raise ModelError("The discriminator must return logits with a row for each example, bare or as `logits`.")
        return widened(logits)
