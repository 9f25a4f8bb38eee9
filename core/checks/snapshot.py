"""Undo what a trial step does to the user's objects: to their attributes, tensors and random generators."""

import copy
import logging
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from transformers import GenerationConfig, PreTrainedConfig

from ..upstream.tensors import times_changed
from .buffers import is_state

logger = logging.getLogger(__name__)

_CONTAINERS = dict, OrderedDict, defaultdict, Counter, list, deque, set
_OPENED = nn.Module, Dataset, PreTrainedConfig, GenerationConfig
# A longer container holds data. It gets its items back, but they aren't searched.
_MOST_ITEMS = 1000
MOST_BYTES = 2**28


@contextmanager
def restoring(objects: Sequence[Any]) -> Iterator[None]:
    """After this block these objects are as they were, with the containers, modules and tensors that they hold.

    Buffers are copied to the host. So are the other tensors, smallest first, up to `MOST_BYTES` in all: a step seldom
    writes to a large weight, and those may fill the host's memory.
    """
    found = _held_by(objects)
    buffers = {id(b) for each in found if isinstance(each, nn.Module) for b in each.buffers(False) if is_state(b)}
    tensors = sorted(filter(_is_plain_tensor, found), key=lambda each: each.nbytes)
    with ExitStack() as undo:
        for tensor, total in zip(tensors, accumulate(each.nbytes for each in tensors), strict=True):
            undo.enter_context(_same_values(tensor, copies=total <= MOST_BYTES or id(tensor) in buffers))
        for put_back in filter(None, map(_way_back, found)):
            undo.callback(put_back)
        yield


def _held_by(objects: Sequence[Any]) -> list[Any]:
    """The objects and what lies in them. Other kinds of object stay closed, because they may own files or threads."""
    given, waiting = set(map(id, objects)), list(objects)
    found: dict[int, Any] = {}
    while waiting:
        if id(value := waiting.pop()) in found:
            continue
        found[id(value)] = value
        if type(value) in (*_CONTAINERS, tuple):
            waiting += (value.values() if isinstance(value, dict) else value) if len(value) <= _MOST_ITEMS else ()
        elif id(value) in given or isinstance(value, _OPENED):
            # A lazy module changes its class on its first call, which can't be undone.
            waiting += [] if isinstance(value, nn.modules.lazy.LazyModuleMixin) else [getattr(value, "__dict__", None)]
    return list(found.values())


def _is_plain_tensor(value: Any) -> bool:
    """A subclass, such as a quantized weight, holds more than its values."""
    is_plain = type(value) in (Tensor, nn.Parameter) and not value.is_meta and not value.is_inference()
    return is_plain and value.layout == torch.strided and not value.is_nested


@contextmanager
def _same_values(tensor: Tensor, copies: bool) -> Iterator[None]:
    memory, version = tensor.data, times_changed(tensor)
    before = memory.to("cpu", copy=True) if copies else None
    try:
        yield
    finally:
        if tensor.data_ptr() != memory.data_ptr():
            tensor.data = memory
        # A constant may be an expanded view, which can't be written to.
        if before is not None and not torch.equal(memory.cpu(), before):
            memory.copy_(before)
        elif before is None and times_changed(tensor) != version:
            logger.warning(
                f"The step changed a tensor of shape {tuple(tensor.shape)} in place. It was too large to copy, so it "
                "keeps its new values. Build the model anew before you train it, or keep that tensor in a buffer."
            )


def _way_back(value: Any) -> Callable[[], object] | None:
    if type(value) in _CONTAINERS:
        return partial(_refill, value, copy.copy(value))
    if type(value) is np.ndarray and value.flags.writeable and value.size <= _MOST_ITEMS:
        return partial(np.copyto, value, value.copy())
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None


def _refill(container: Any, before: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(before)
