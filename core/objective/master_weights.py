"""Single-precision copies of half-precision weights, which would round most small updates away.

For the length of each step the optimizer is given the copies in place of the weights, so any optimizer works unedited.
Libraries that compensate the sum instead bring optimizers of their own, and so couldn't serve those that `optim` names.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
from torch.optim import Optimizer

from ..upstream.engine import shards_parameters

logger = logging.getLogger(__name__)

_HALF = (torch.bfloat16, torch.float16)
# A copy rests in its weight's optimizer state, so it is saved with that. `Trainer` ignores it there.
_KEY = "master_weight"
_ATTRIBUTE = "trainersmith_master_weights"


def keep_updates(optimizer: Any, model: nn.Module, accelerator: Accelerator, name: str) -> None:
    """Give the optimizer, which `optim` calls `name`, copies of the model's half-precision weights, or say why not."""
    halves = [each for each in model.parameters() if each.dtype in _HALF]
    if not halves or accelerator.distributed_type == DistributedType.DEEPSPEED:
        return
    if shards_parameters(accelerator, model):
        reason = "its parameters are sharded. Load it in float32, and set bf16=True"
    elif "lomo" in name or "layerwise" in name or not isinstance(_inner(optimizer), Optimizer):
        reason = "its optimizer takes no ordinary step. Load it in float32"
    else:
        with_master_weights(optimizer)
        return
    if any(each.requires_grad for each in halves):
        logger.warning(
            "The model trains weights in half precision, where an update below about 1/256 of a weight (1/2048 in "
            f"float16) is rounded away. They can't be given single-precision copies, because {reason}."
        )


def with_master_weights(optimizer: Any) -> Any:
    """The same optimizer. It keeps the copies from now on, since its state is in their precision."""
    if _ATTRIBUTE not in vars(inner := _inner(optimizer)):
        vars(inner)[_ATTRIBUTE] = _MasterWeights(inner)
    return optimizer


def loading_state(optimizer: Any) -> AbstractContextManager[None]:
    """Put this around `load_state_dict`, which would round the state to the precision of the weights."""
    masters = getattr(_inner(optimizer), _ATTRIBUTE, None)
    return nullcontext() if masters is None else masters.as_single_precision()


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)


class _MasterWeights:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        step = optimizer.step

        # A scheduler has marked the method, and a later one needs it to be bound.
        @wraps(step)
        def stepping(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            with self._on_copies(with_gradients=True):
                return step(*args, **kwargs)

        vars(optimizer)["step"] = MethodType(stepping, optimizer)
        # A schedule-free optimizer moves the weights when its mode changes.
        for name in ("train", "eval") if hasattr(optimizer, "train") else ():
            vars(optimizer)[name] = partial(self._switch, getattr(optimizer, name), name == "train")

    @contextmanager
    def as_single_precision(self) -> Iterator[None]:
        blanks = {each: each.new_empty(0, dtype=torch.float32) for each in self._halves()}
        self._replace(blanks)
        try:
            yield
        finally:
            self._replace({blank: weight for weight, blank in blanks.items()})

    def _switch(self, switch: Callable[[], None], trains: bool) -> None:
        if any(group.get("train_mode") != trains for group in self._optimizer.param_groups):
            with self._on_copies(with_gradients=False):
                switch()

    @contextmanager
    def _on_copies(self, with_gradients: bool) -> Iterator[None]:
        self._replace(copies := self._copies(with_gradients))
        try:
            yield
        finally:
            self._replace({copy: weight for weight, copy in copies.items()})
            with torch.no_grad():
                for weight, copy in copies.items():
                    weight.copy_(copy)
                    self._optimizer.state[weight][_KEY] = copy.detach()

    @torch.no_grad()
    def _copies(self, with_gradients: bool) -> dict[Tensor, Tensor]:
        copies, states = {}, self._optimizer.state
        for weight in self._halves():
            if weight.grad is None if with_gradients else weight not in states:
                continue
            state = states.get(weight, {})
            # An optimizer may have made some state before it had copies.
            state.update({name: each.float() for name, each in state.items() if getattr(each, "dtype", None) in _HALF})
            copy = state.pop(_KEY, None)
            # Where other code has changed a weight, such as by loading the best model, its copy starts anew.
            copy = (
                weight.float() if copy is None else torch.where(copy.to(weight.dtype) == weight, copy, weight, out=copy)
            )
            copy.grad = weight.grad.float() if with_gradients and weight.grad is not None else None
            copies[weight] = copy.requires_grad_()
        return copies

    def _halves(self) -> list[Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"] if each.dtype in _HALF]

    def _replace(self, others: Mapping[Tensor, Tensor]) -> None:
        for group in self._optimizer.param_groups if others else ():
            group["params"][:] = [others.get(each, each) for each in group["params"]]
        for old, new in others.items():
            if old in self._optimizer.state:
                self._optimizer.state[new] = self._optimizer.state.pop(old)
