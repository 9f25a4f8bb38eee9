"""Run a model's image, audio or source encoder once for each prompt, however many rows and passes have that prompt."""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...losses.base import Batch
from ...models.boundary.interception import Interception
from ..batches import is_same, part_sizes
from ..fast.deferred.tensor import can_defer
from ..model.forward import is_encoder_decoder
from ..upstream.attributes import temporarily
from ..upstream.models import is_compiled
from ..upstream.tensors import times_changed, tree_flatten, tree_unflatten
from .media import placeholder_ids


@dataclass
class _Result:
    """What an encoder gave for some arguments. It is void once either has been changed in place."""

    arguments: list[Any]
    output: Any

    def __post_init__(self) -> None:
        leaves = tree_flatten([self.arguments, self.output])[0]
        tensors = (each for each in leaves if isinstance(each, Tensor) and not each.is_inference())
        self._versions = [(each, times_changed(each)) for each in tensors]

    def answers(self, arguments: list[Any]) -> bool:
        return all(times_changed(each) == then for each, then in self._versions) and is_same(self.arguments, arguments)


@dataclass
class SharedEncoders:
    """Stands in for the encoders while the weights stay the same.

    An encoder's output is reused only for the arguments that gave it, so a forward that treats rows differently gets
    what it would get without this.
    """

    model: nn.Module
    _batch: Batch = field(default_factory=dict)
    _groups: Sequence[Hashable] = ()
    _known: dict[Any, _Result] = field(default_factory=dict)

    def next_pass(self, batch: Batch, groups: Sequence[Hashable]) -> None:
        """Say what the model is about to be given, and which prompt each row has."""
        self._batch, self._groups = batch, groups

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for encoder, is_batched in _encoders(self.model).items():
                run = functools.partial(self._run, encoder, is_batched)
                owner, method = (
                    (encoder, "forward") if isinstance(encoder, nn.Module) else (encoder.__self__, encoder.__name__)
                )
                stack.enter_context(Interception(owner, lambda _, *call, run=run: run(*call), method))
            yield

    def _run(self, encoder: Any, is_batched: bool, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        leaves, layout = tree_flatten((args, kwargs))
        key = encoder, str(layout), torch.is_grad_enabled()
        if key in self._known and self._known[key].answers(leaves):
            return copy.copy(output) if isinstance(output := self._known[key].output, Mapping) else output
        # Equal values that carry a gradient may be different functions of the weights.
        is_learned = torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in leaves)
        rows = None if is_learned or not can_defer() else self._by_row(leaves)
        if not rows:
            return function(*args, **kwargs)

        def call(arguments: list[Any]) -> Any:
            positional, keywords = tree_unflatten(arguments, layout)
            # An encoder may call another one on these rows, which are no longer the model's.
            with temporarily(self, _groups=()):
                return function(*positional, **keywords)

        missing = {group: own for group, own in reversed(rows) if (key, group) not in self._known}
        if is_batched and missing:
            together = call([_joined(parts) for parts in zip(*missing.values(), strict=True)])
            outputs = _split(together, len(missing))
        else:
            outputs = [call(own) for own in missing.values()]
        for (group, own), output in zip(missing.items(), outputs, strict=False):
            self._known[key, group] = _Result(own, output)
        results = [self._known.get((key, group)) for group, _ in rows]
        outputs = [each.output for each, (_, own) in zip(results, rows, strict=True) if each and each.answers(own)]
        joined = _joined(outputs) if len(outputs) == len(rows) else None
        read = "last_hidden_state" if isinstance(encoder, nn.Module) else "pooler_output"
        if joined is None or not (is_batched or isinstance(joined, Tensor) or getattr(joined, read, None) is not None):
            return function(*args, **kwargs)
        self._known[key] = _Result(leaves, joined)
        return self._run(encoder, is_batched, function, args, kwargs)

    def _by_row(self, leaves: list[Any]) -> list[tuple[Hashable, list[Any]]] | None:
        """The group and the arguments of each row that has any, or None if they can't be told apart."""
        layouts = {name: sizes for name in self._batch if (sizes := part_sizes(self._batch, name))}
        columns: list[Sequence[Any]] = []
        for leaf in leaves:
            if not (isinstance(leaf, Tensor) and leaf.ndim):
                columns.append([leaf] * len(self._groups))
                continue
            own = [sizes for name, sizes in layouts.items() if self._batch[name] is leaf]
            fitting = (each for each in (*own, *layouts.values(), [1] * len(self._groups)) if sum(each) == len(leaf))
            if len(shares := next(fitting, [])) != len(self._groups):
                return None
            columns.append(leaf.split(shares))
        rows = zip(self._groups, map(list, zip(*columns, strict=True)), strict=True)
        return [(group, own) for group, own in rows if any(isinstance(each, Tensor) and each.numel() for each in own)]


def _encoders(model: nn.Module) -> dict[Any, bool]:
    """Each encoder, as a module or a method, and whether its output has one entry a row."""
    modules: list[Any] = list(model.modules())
    if any(map(is_compiled, modules)):
        return {}
    sources = [each for each in modules if hasattr(type(each), "get_encoder") and is_encoder_decoder(each)]
    found = {encoder: True for each in sources if (encoder := each.get_encoder()) is not each}
    models = [each for each in modules if isinstance(each, PreTrainedModel)]
    for kind in ("image", "video", "audio"):
        # The method has the projector in it too. A model without one calls its tower directly.
        methods = [getattr(each, name) for each in models if hasattr(each, name := f"get_{kind}_features")]
        towers = [
            tower
            for each in models[:1]
            if kind in placeholder_ids(each) and (tower := each.get_encoder(kind)) is not each
        ]
        found |= dict.fromkeys(methods or towers, False)
    return {each: flag for each, flag in found.items() if isinstance(each, nn.Module) or inspect.ismethod(each)}


def _split(output: Any, rows: int) -> list[Any]:
    """An output for each row, or none if some part of it isn't by row."""
    leaves, layout = tree_flatten(output)
    if any(isinstance(each, Tensor) and (not each.ndim or len(each) != rows) for each in leaves):
        return []
    parts = [each.split(1) if isinstance(each, Tensor) else [each] * rows for each in leaves]
    return [tree_unflatten(list(own), layout) for own in zip(*parts, strict=True)]


def _joined(outputs: Sequence[Any], by_item: bool = False) -> Any:
    """Several outputs as one. With `by_item`, a list has an entry for each image, and otherwise for each layer."""
    first = outputs[0]
    if isinstance(first, Tensor) and first.ndim:
        # Images of different sizes leave only their features in a form that can be joined, and only those are read.
        return torch.cat(list(outputs)) if len({each.shape[1:] for each in outputs}) == 1 else None
    if isinstance(first, Mapping):
        return type(first)(
            **{name: _joined([each[name] for each in outputs], name == "pooler_output") for name in first}
        )
    if isinstance(first, list | tuple):
        if by_item:
            return type(first)(item for each in outputs for item in each)
        parts = [_joined(each, by_item=True) for each in zip(*outputs, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    return first
