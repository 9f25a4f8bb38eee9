"""Single-precision copies of half-precision weights, which would round most small updates away.

For the length of each step the optimizer is given the copies in place of the weights, so any optimizer works unedited.
Libraries that compensate the sum instead bring optimizers of their own, and so couldn't serve those that `optim` names.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.optim import Optimizer

from ...models.boundary.probes import HALF
from ..upstream.optimizers import between_hooks, is_lomo, note_new_step

logger = logging.getLogger(__name__)

_LIBRARIES = ("torch.", "transformers.", "bitsandbytes.", "lomo_optim.")
# A copy rests in its weight's optimizer state, so it is saved with that. `Trainer` ignores it there.
_KEY = "master_weight"
_ATTRIBUTE = "trainersmith_master_weights"


def keep_updates(optimizer: Any, model: nn.Module) -> None:
    """Give the optimizer copies of its half-precision weights from now on, or say why it can't have them."""
    if not (halves := {each for each in (*model.parameters(), *_weights(optimizer)) if each.dtype in HALF}):
        return
    without = _give_copies(optimizer, set())
    note_new_step(optimizer)
    if count := sum(each.numel() for each in halves & without if each.requires_grad):
        logger.warning(
            f"{count:,} weights train in half precision, where an update below about 1/256 of a weight (1/2048 in "
            "float16) is rounded away. They can't be given single-precision copies, because your optimizer reaches "
            "them outside its param_groups too. Load the model in float32, or set master_weights=False to accept that."
        )


def shards_lack_copies(checkpoint: Path) -> bool:
    """Whether the checkpoint holds an optimizer in FSDP's sharded form, and no copies in it. This unpickles a file."""
    return any(
        not any(name.endswith(_KEY) for name in FileSystemReader(file.parent).read_metadata().state_dict_metadata)
        for file in checkpoint.glob("optimizer_0/.metadata")
    )


def _give_copies(optimizer: Any, seen: set[Any]) -> set[Tensor]:
    """Serve the optimizers that it wraps too, such as a layer-wise one's. Return the weights that get no copy."""
    if not isinstance(optimizer, Optimizer):
        return _weights(optimizer)
    seen.add(optimizer)
    usual = {id(each) for group in optimizer.param_groups for each in (group, group["params"], optimizer.state)}
    held = list(_contents([vars(optimizer), _outer_variables(type(optimizer).step)], usual))
    inner = {each for each in held if isinstance(each, Optimizer)} - seen
    without = {weight for each in inner for weight in _give_copies(each, seen)}
    own = _weights(optimizer) - (delegated := {weight for each in inner for weight in _weights(each)})
    # Through such a reference it would change the weight itself, which the copy would undo, or not know a copy.
    ids = set(map(id, own))
    if any((each if type(each) is int else id(each)) in ids for each in held) and not is_lomo(optimizer):
        return without | own
    if (own or not inner) and _ATTRIBUTE not in vars(optimizer):
        vars(optimizer)[_ATTRIBUTE] = _MasterWeights(optimizer, delegated)
    return without


def _weights(optimizer: Any) -> set[Tensor]:
    return {each for group in optimizer.param_groups for each in group["params"]}


def _outer_variables(method: Callable[..., Any]) -> list[Any]:
    """The global and enclosed variables that `method` names, such as the model."""
    with suppress(TypeError, ValueError):  # It isn't written in Python, or a variable has no value yet.
        names = inspect.getclosurevars(inspect.unwrap(method))
        return [*names.nonlocals.values(), *names.globals.values()]
    return []


def _contents(value: Any, passed: set[int]) -> Iterator[Any]:
    """What lies in nested containers and modules, apart from the containers whose ids are in `passed`."""
    if isinstance(value, nn.Module):
        yield from value.parameters()
    elif not isinstance(value, dict | list | tuple | set):
        yield value
    elif id(value) not in passed:
        passed.add(id(value))
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _contents(each, passed)


class _MasterWeights:
    def __init__(self, optimizer: Optimizer, delegated: set[Tensor]) -> None:
        self._optimizer, self._delegated = optimizer, delegated
        step = optimizer.step

        # A scheduler has marked the method, and a later one needs it to be bound.
        @wraps(step)
        def stepping(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            # A hook may read or change the model's own weights and gradients.
            return between_hooks(optimizer, partial(self._step, step), args, kwargs)

        vars(optimizer)["step"] = MethodType(stepping, optimizer)
        vars(optimizer)["load_state_dict"] = partial(self._load, optimizer.load_state_dict)
        # A schedule-free optimizer moves the weights when its mode changes.
        for name in ("train", "eval") if hasattr(optimizer, "train") else ():
            vars(optimizer)[name] = partial(self._switch, getattr(optimizer, name), name == "train")
        if is_lomo(optimizer):
            # It never calls `step`. During the backward pass, it asks its model for the weights.
            vars(optimizer)["model"] = SimpleNamespace(named_parameters=partial(self._lent, vars(optimizer)["model"]))

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not getattr(self._optimizer, "initialized", True) and hasattr(self._optimizer, "check_overrides"):
            # bitsandbytes looks for the embeddings, whose state it keeps in 32 bits, by their identity.
            self._optimizer.check_overrides()
        closure: Any = args[0] if args else kwargs.get("closure")
        weights = [
            each for each in self._halves() if each.grad is not None or (callable(closure) and each.requires_grad)
        ]

        def on_weights() -> Any:
            """The closure runs the model, so that needs the present values, and the copies need its gradients."""
            lent.close()
            loss = closure()
            lent.enter_context(self._on_copies(weights))
            return loss

        if callable(closure):
            args, kwargs = ((on_weights, *args[1:]), kwargs) if args else (args, kwargs | {"closure": on_weights})
        with ExitStack() as lent:
            lent.enter_context(self._on_copies(weights))
            return step(*args, **kwargs)

    def _load(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Loading casts the state to the precision of the weights, so it is shown single-precision blanks."""
        blanks = {each: torch.empty(0, dtype=torch.float32, device=each.device) for each in self._halves()}
        self._replace(blanks)
        try:
            load(*args, **kwargs)
        finally:
            self._replace({blank: weight for weight, blank in blanks.items()})

    def _switch(self, switch: Callable[[], None], trains: bool) -> None:
        if any(group.get("train_mode") != trains for group in self._optimizer.param_groups):
            with self._on_copies([each for each in self._halves() if each in self._optimizer.state]):
                switch()

    def _lent(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """The named parameters, with its copy in place of each one that has a gradient, which is then used up."""
        for name, weight in model.named_parameters():
            if weight.dtype in HALF and weight.grad is not None:
                with self._on_copies([weight]) as copies:
                    weight.grad = None
                    yield name, copies[weight]
            else:
                yield name, weight

    @contextmanager
    def _on_copies(self, weights: list[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        self._replace(copies := {weight: self._copy_of(weight) for weight in weights})
        # The user's own `step` may reach a weight by a way that we can't see, and that change must not be lost.
        is_users = not type(self._optimizer).step.__module__.startswith(_LIBRARIES)
        before = {weight: weight.detach().clone() for weight in weights if is_users}
        try:
            yield copies
        finally:
            self._replace({copy: weight for weight, copy in copies.items()})
            with torch.no_grad():
                for weight, copy in copies.items():
                    weight.copy_(copy.add_(weight.float() - before.pop(weight)) if is_users else copy)
                    if type(weight) is nn.Parameter:
                        vars(weight).update(vars(copy))
                        vars(copy).clear()
                    # It stays the same object, because GrokAdamW looks its state up by that in a dict of its own.
                    copy.grad, self._optimizer.state[weight][_KEY] = None, copy.requires_grad_(False)

    @torch.no_grad()
    def _copy_of(self, weight: Tensor) -> Tensor:
        state = self._optimizer.state.get(weight, {})
        copy: Tensor | None
        if (copy := state.pop(_KEY, None)) is None:
            copy = weight.float()
            # There may be state from before it had copies, or from a checkpoint. GaLore has some in a plain object.
            for part in (state, getattr(state.get("projector"), "__dict__", {})):
                part.update(convert_to_fp32(part))
        else:
            # Where other code has changed a weight, such as by loading the best model, its copy starts anew.
            torch.where(copy.to(weight.dtype) == weight, copy, weight, out=copy)
        copy.grad = None if weight.grad is None else weight.grad.float()
        if type(weight) is nn.Parameter:
            # Some optimizers read a weight's settings from its attributes, or keep their state there.
            vars(copy).update(vars(weight))
        return copy.requires_grad_()

    def _halves(self) -> list[Tensor]:
        weights = (each for group in self._optimizer.param_groups for each in group["params"])
        return [each for each in weights if each.dtype in HALF and each not in self._delegated]

    def _replace(self, others: Mapping[Tensor, Tensor]) -> None:
        for group in self._optimizer.param_groups if others else ():
            group["params"][:] = [others.get(each, each) for each in group["params"]]
        for old, new in others.items():
            if old in self._optimizer.state:
                self._optimizer.state[new] = self._optimizer.state.pop(old)
