"""What some optimizers keep where `Trainer` doesn't look: LOMO, GaLore, APOLLO and the layer-wise ones."""

import inspect
import logging
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import send_to_device

from .attributes import temporarily

logger = logging.getLogger(__name__)

_LAYERS_NAME = "layer_optimizers.pt"
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_PROJECTORS = {
    "galore_torch.galore_projector": "GaLoreProjector",
    "apollo_torch.svd_projector": "GaLoreProjector",
    "apollo_torch.random_projector": "GradientProjector",
}


def is_lomo(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("lomo_optim.")


def steps_in_backward(optimizer: Any) -> bool:
    return is_lomo(getattr(optimizer, "optimizer", optimizer)) or bool(_layer_optimizers(optimizer))


def note_new_step(optimizer: Any) -> None:
    """With a loss scaler, accelerate calls the `step` that the optimizer had when it was prepared. This looks again."""
    if isinstance(optimizer, AcceleratedOptimizer):
        optimizer.__setstate__({})


def between_hooks(optimizer: Any, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `step`, with the optimizer's hooks run around it and not by the optimizer's own step within it."""
    tables = {name: vars(optimizer).get(name, {}) for name in _STEP_HOOKS}
    before, after = tables.values()
    args = (optimizer, *args)
    for hook in list(before.values()):
        args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
    with temporarily(optimizer, **{name: OrderedDict() for name, table in tables.items() if table}):
        result = step(*args[1:], **kwargs)
    for hook in list(after.values()):
        hook(optimizer, args, kwargs)
    return result


def _layer_optimizers(optimizer: Any) -> dict[Any, Any]:
    """The optimizer of each weight, if `optimizer` only stands for those."""
    return getattr(getattr(optimizer, "optimizer", optimizer), "optimizer_dict", None) or {}


def save_layers(optimizer: Any, folder: Path) -> None:
    if parts := _layer_parts(optimizer):
        torch.save([each.state_dict() for each in parts], folder / _LAYERS_NAME)


def load_layers(optimizer: Any, folder: Path) -> None:
    if not (parts := _layer_parts(optimizer)):
        return
    if not (folder / _LAYERS_NAME).exists():
        logger.warning(f"{folder} has no {_LAYERS_NAME}, so the optimizer and its schedule start over.")
        return
    for part, state in zip(parts, torch.load(folder / _LAYERS_NAME, "cpu", weights_only=True), strict=True):
        part.load_state_dict(state)


@contextmanager
def loading_projectors(optimizer: Any) -> Iterator[None]:
    """Their state holds plain objects of tensors and numbers, which `weights_only` refuses and nothing moves."""
    classes = [getattr(sys.modules.get(module), name, None) for module, name in _PROJECTORS.items()]
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in classes if each and each not in allowed]):
        yield
    for each in _layer_optimizers(optimizer).values() or [optimizer] if any(classes) else ():
        for weight, state in each.state.items():
            if isinstance(state, dict) and type(projector := state.get("projector")) in classes:
                vars(projector).update(send_to_device(vars(projector), weight.device))


def _layer_parts(optimizer: Any) -> list[Any]:
    """The optimizers and their schedulers. Only the hook that steps the schedulers has those."""
    layers, schedulers = _layer_optimizers(optimizer), {}
    for hook in (hook for weight in layers for hook in (weight._post_accumulate_grad_hooks or {}).values()):
        if getattr(hook, "__module__", None) == "transformers.optimization":
            schedulers = inspect.getclosurevars(hook).nonlocals["scheduler_dict"]
    return [*layers.values(), *schedulers.values()]
