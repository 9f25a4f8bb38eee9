"""The parameters of a loss: a learned temperature, a classifier, a discriminator.

They stay out of the model and its optimizer, so neither an engine nor a saved model knows of them. Each process holds
a whole copy, and their gradients are averaged once a step.
"""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from ...errors import CheckpointError, SettingError
from ...losses.adversarial import Adversarial
from ...losses.base import components
from ...models.weight_files import read_weights, write_weights
from ..checks.first_steps import abridged
from ..graph import leaves
from ..model.modes import evaluating
from ..processes import average_gradients, copy_from_first_process
from ..upstream.engine import shards_parameters
from .balance import check_balancing
from .side_optimizer import NewOptimizer, SideOptimizer

logger = logging.getLogger(__name__)

WEIGHTS_NAME = "loss.safetensors"
OPTIMIZER_NAME = "loss_optimizer.pt"


class LossParameters:
    """Trains, synchronises and saves what is trainable in `loss`.

    A parameter is trained if it requires a gradient, isn't the model's, and belongs to a module in train mode. One in
    eval mode is taken for a teacher's.

    Attributes:
        module: The `nn.Module` that the loss is, or a list of those that it is the sum of. It may be empty.
        trained: The parameters that the present run trains.
    """

    def __init__(self, loss: object, accelerator: Accelerator) -> None:
        self.loss, self._accelerator = loss, accelerator
        owners = (getattr(part, "__self__", part) for part in components(loss))
        modules = list(dict.fromkeys(owner for owner in owners if isinstance(owner, nn.Module)))
        self.module = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
        self.trained: list[nn.Parameter] = []
        self._state_names: list[str] | None = None
        self._initial: dict[str, Tensor] | None = None
        self._optimizer: SideOptimizer | None = None
        self._looks_for_strays = False

    # ---- Setting up ----

    def prepare(self, model: nn.Module) -> None:
        """Raise `SettingError` if the engine can't train this loss exactly. Otherwise move it to the device."""
        names = list(self._trainable(model))
        if names and self._accelerator.distributed_type == DistributedType.DEEPSPEED:
            raise SettingError(
                f"The loss has trainable parameters ({abridged(names)}), but DeepSpeed clips, skips and takes each "
                "step by the model's gradient alone. Use DDP or FSDP2, make them parameters of the model, or freeze "
                "them with requires_grad_(False)."
            )
        if any(each.adaptive_weight for each in self._adversaries()):
            check_balancing(model, self._accelerator)
        self._place(model)

    def begin_run(self, model: nn.Module, optimizer: Any, new_optimizer: NewOptimizer, afresh: bool) -> None:
        """Get ready to train beside `model`.

        Args:
            optimizer: The model's. It steps any of these parameters that the user gave it.
            new_optimizer: Makes an optimizer for the others.
            afresh: Whether each run starts from a new model, and so from the values that the first run found.
        """
        self.prepare(model)
        self._warn_of_teachers(model)
        self._looks_for_strays = True
        self.trained, self._state_names = list(self._trainable(model).values()), self._names_to_save(model)
        if afresh:
            self._initial = self._initial or {name: value.clone() for name, value in self._state(model).items()}
            self.module.load_state_dict(self._initial, strict=False)
        if not self.trained:
            return
        self.module.zero_grad()
        copy_from_first_process(list(self._state(model).values()), self._accelerator)
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        rest = [parameter for parameter in self.trained if id(parameter) not in held]
        if afresh or self._optimizer is None or not self._optimizer.holds_just(rest):
            self._optimizer = SideOptimizer(rest, new_optimizer) if rest else None

    @property
    def has_own_optimizer(self) -> bool:
        return self._optimizer is not None

    def evaluating(self, model: nn.Module) -> AbstractContextManager[None]:
        """A block in which the loss is in eval mode, on the model's device."""
        if not self.trained:
            self._place(model)
        return evaluating(self.module)

    def warn_of_strays(self, losses: list[Tensor], model: nn.Module, optimizer: Any) -> None:
        """Warn if any of `losses` depends on parameters that nothing here trains or saves. It looks once a run."""
        looks, self._looks_for_strays = self._looks_for_strays, False
        # The graph of a sharded model holds gathered copies of its parameters.
        if not looks or shards_parameters(self._accelerator, model):
            return
        groups = (group["params"] for group in getattr(optimizer, "param_groups", ()))
        known = {id(p) for parameters in (model.parameters(), self.module.parameters(), *groups) for p in parameters}
        strays = [leaf for leaf in leaves(*losses) if isinstance(leaf, nn.Parameter) and id(leaf) not in known]
        if strays:
            logger.warning(
                f"The loss depends on parameters that are neither trained nor saved, of shapes "
                f"{abridged([str(tuple(stray.shape)) for stray in strays])}. To train them, put them in an nn.Module "
                "and pass that as loss=. If they are a teacher's, freeze them with requires_grad_(False)."
            )

    # ---- One step ----

    def gather_gradients(self, model: nn.Module) -> None:
        """Average the gradients over the processes. Call this before the model's gradients are unscaled."""
        average_gradients(self.trained, self._accelerator)
        if (scaler := self._accelerator.scaler) is None:
            return
        if self._optimizer:
            self._optimizer.unscale(scaler.get_scale())
        if not _norm(self.trained).isfinite():
            # The scaler reads only the model's optimizer. This makes it skip the step and lower its scale.
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.fill_(torch.nan)

    def clip(self, model_parameters: Iterable[nn.Parameter], model_norm: Tensor, limit: float) -> Tensor:
        """Clip the model's gradient and the loss's as one, and each discriminator's alone. A `limit` of 0 clips none.

        Returns:
            The norm of the first, or NaN if any gradient isn't finite.
        """
        opponents = [[p for p in each.parameters() if p.grad is not None] for each in self._adversaries()]
        opposed = {id(parameter) for group in opponents for parameter in group}
        allies = [parameter for parameter in self.trained if id(parameter) not in opposed]
        norm = torch.hypot(model_norm.float(), _norm(allies).to(model_norm.device, torch.float32))
        norms = [_norm(group) for group in opponents]
        if limit > 0:
            for group, total in zip([[*model_parameters, *allies], *opponents], [norm, *norms], strict=True):
                _clip(group, limit, total)
        return sum((0 * each.to(norm) for each in norms), norm)

    def end_step(self, model_optimizer: Any, rate: float | None, taken: bool) -> None:
        """Follow the model's optimizer, which has just `taken` or skipped its step. `rate` is `loss_learning_rate`."""
        if taken and self._optimizer:
            self._optimizer.step(model_optimizer, rate)
        self.module.zero_grad()
        if self._accelerator.num_processes > 1:
            # As in DDP, the first process's running statistics stand for all.
            names = set(self._state_names or ())
            buffers = [buffer for name, buffer in self.module.named_buffers() if name in names]
            copy_from_first_process(buffers, self._accelerator)

    # ---- Files ----

    def save(self, model: nn.Module, folder: Path, for_resume: bool = False) -> None:
        if state := self._state(model):
            folder.mkdir(parents=True, exist_ok=True)
            write_weights(state, folder / WEIGHTS_NAME)
        if for_resume and self._optimizer:
            self._optimizer.save(folder / OPTIMIZER_NAME)

    def load(self, model: nn.Module, folder: Path, for_resume: bool = False) -> None:
        if not (state := self._state(model)):
            return
        if not (file := folder / WEIGHTS_NAME).exists():
            if self._trainable(model):
                logger.warning(f"{folder} has no {WEIGHTS_NAME}, so the loss's parameters keep their present values.")
            return
        saved, advice = read_weights(file), "Build the loss as it was when it was saved."
        if missing := [name for name in state if name not in saved]:
            raise CheckpointError(f"{file} lacks the loss's {abridged(missing)}. {advice}")
        try:
            self.module.load_state_dict(saved, strict=False)
        except RuntimeError as error:
            raise CheckpointError(f"{file} doesn't fit the loss. {advice} {error}") from error
        if for_resume and self._optimizer and (folder / OPTIMIZER_NAME).exists():
            self._optimizer.load(folder / OPTIMIZER_NAME)

    # ---- What belongs to the loss ----

    def _trainable(self, model: nn.Module, in_train_mode: bool = True) -> dict[str, nn.Parameter]:
        named = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        theirs = {id(parameter) for parameter in model.parameters()} if named else set()
        return {name: p for name, p in named.items() if id(p) not in theirs and self._trains(name) == in_train_mode}

    def _trains(self, name: str) -> bool:
        return self.module.get_submodule(name.rpartition(".")[0]).training

    def _names_to_save(self, model: nn.Module) -> list[str]:
        buffers = dict(self.module.named_buffers())
        theirs = {id(buffer) for buffer in model.buffers()} if buffers else set()
        own = [name for name, buffer in buffers.items() if id(buffer) not in theirs and self._trains(name)]
        return [*self._trainable(model), *own]

    def _state(self, model: nn.Module) -> dict[str, Tensor]:
        names = self._names_to_save(model) if self._state_names is None else self._state_names
        state = self.module.state_dict() if names else {}
        return {name: state[name] for name in names if name in state}

    def _adversaries(self) -> list[Adversarial]:
        return [module for module in self.module.modules() if isinstance(module, Adversarial)]

    def _place(self, model: nn.Module) -> None:
        # A module that was spread over devices as it loaded can't be moved, and a teacher may have a device of its own.
        is_on_host = all(each.is_cpu for each in (*self.module.parameters(), *self.module.buffers()))
        is_spread = any(hasattr(module, "hf_device_map") for module in self.module.modules())
        if (is_on_host or self._trainable(model)) and not is_spread:
            self.module.to(self._accelerator.device)

    def _warn_of_teachers(self, model: nn.Module) -> None:
        if names := list(self._trainable(model, in_train_mode=False)):
            logger.warning(
                f"The loss's parameters {abridged(names)} are in eval mode, so they are taken for a teacher's and "
                "aren't trained. To train them, call .train() on their module. If not, freeze them with "
                "requires_grad_(False)."
            )


def _norm(parameters: Iterable[nn.Parameter]) -> Tensor:
    return get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])


def _clip(parameters: list[nn.Parameter], limit: float, norm: Tensor) -> None:
    # One kernel can't take gradients that are sharded in different ways, or not at all.
    for mesh in dict.fromkeys(getattr(parameter, "device_mesh", None) for parameter in parameters):
        clip_grads_with_norm_([p for p in parameters if getattr(p, "device_mesh", None) == mesh], limit, norm)
