"""Parameters that a callback unfreezes after the optimizer was built, and that it therefore lacks."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from accelerate import Accelerator, DistributedType
from torch import nn

from ...errors import CheckpointError, SettingError
from ..checks.first_steps import abridged


class LateParameters:
    """Adds them to the optimizer's two groups, where `Trainer` would have put them.

    Args:
        decayed: Gives the names of a model's parameters that get weight decay.
        is_usual: Whether `Trainer` builds the optimizer itself.
    """

    def __init__(self, model: nn.Module, decayed: Callable[[nn.Module], Collection[str]], is_usual: bool) -> None:
        self._model, self._decayed, self._is_usual = model, decayed, is_usual
        self._frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}

    def add_to(self, optimizer: Any, accelerator: Accelerator) -> list[str]:
        """Add those that have been unfrozen since the last call, and return their names."""
        thawed = {name: self._frozen.pop(name) for name, each in list(self._frozen.items()) if each.requires_grad}
        held = {id(each) for group in optimizer.param_groups for each in group["params"]} if thawed else set()
        if not (names := [name for name, each in thawed.items() if id(each) not in held]):
            return []
        problem = f"{abridged(names)} were unfrozen after training began, and would never be trained, because"
        if accelerator.distributed_type != DistributedType.NO:
            raise SettingError(
                f"{problem} the processes share only the gradients of what was trainable then. Start with them "
                "unfrozen, and set their .grad to None in on_pre_optimizer_step until they are to train."
            )
        if not self._is_usual or len(optimizer.param_groups) != 2:
            raise SettingError(f"{problem} your optimizer lacks them. Give it all parameters, the frozen ones too.")
        self._append(optimizer, names)
        return names

    def resume(self, optimizer: Any, names: Sequence[str]) -> None:
        """Give a new optimizer the order of parameters that the saved one had, before its state is loaded."""
        parameters = dict(self._model.named_parameters())
        if missing := [name for name in names if name not in parameters]:
            raise CheckpointError(f"The checkpoint's optimizer trains {abridged(missing)}, which the model lacks.")
        late = {id(parameters[name].requires_grad_()) for name in names}
        if late:
            for group in optimizer.param_groups:
                group["params"] = [each for each in group["params"] if id(each) not in late]
            self._append(optimizer, names)

    def _append(self, optimizer: Any, names: Sequence[str]) -> None:
        parameters, decayed = dict(self._model.named_parameters()), self._decayed(self._model)
        for name in names:
            optimizer.param_groups[name not in decayed]["params"].append(parameters[name])
