"""How to compute a tensor at any of its positions, without the others.

A *position* is one token of one row, and its *features* are its hidden state or its logits. A *place* is a position's
number in a flattened tensor. Places are kept on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...errors import ModelError
from ...losses.precision import widened
from ..devices import on_host, sent
from ..upstream.tensors import times_changed
from .head import LinearHead, chunks, plain_statistics


class Source(Protocol):
    def rows(self, places: Tensor) -> Tensor:
        """The features at `places`, shaped `(n, features)`, in a new tensor."""


@dataclass(frozen=True, eq=False)
class Stored:
    """Rows that are all in memory."""

    values: Tensor

    def rows(self, places: Tensor) -> Tensor:
        return self.values.index_select(0, sent(places, self.values.device))


class OnDemand:
    """Rows that are computed when they are first read, and then kept."""

    def __init__(self, compute: Callable[[Tensor], Tensor], count: int) -> None:
        self._compute, self._slots = compute, torch.full((count,), -1)
        self._values: Tensor | None = None

    def rows(self, places: Tensor) -> Tensor:
        missing = places[self._slots[places] < 0].unique()
        if self._values is None or len(missing):
            # A later reader may need the graph, even if this one doesn't.
            with torch.enable_grad():
                new = self._compute(missing)
                self._values = new if self._values is None else torch.cat([self._values, new])
            self._slots[missing] = torch.arange(len(self._values) - len(new), len(self._values))
        return Stored(self._values).rows(self._slots[places])


def current_modes(device: torch.device) -> Callable[[], Any]:
    """A context that brings back today's autocast and, if it is in force, `no_grad`."""
    kind, has_gradients = device.type, torch.is_grad_enabled()
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @contextmanager
    def modes() -> Iterator[None]:
        casts = torch.autocast(kind, dtype if enabled else None, enabled, cache_enabled=False)
        with torch.set_grad_enabled(has_gradients and torch.is_grad_enabled()), casts:
            yield

    return modes


class Weights:
    """Tensors that a later computation will read, and that are too large to copy."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._versions = [(tensor, times_changed(tensor)) for tensor in tensors if not tensor.is_inference()]

    def are_unchanged(self) -> bool:
        return all(times_changed(tensor) == before for tensor, before in self._versions)

    def require_unchanged(self) -> None:
        if not self.are_unchanged():
            raise ModelError(
                "The model's weights were changed in place between a forward pass and the first use of its logits or "
                "hidden states, which the fast path computes only then. Set fast_path=False."
            )


@dataclass(frozen=True, eq=False)
class Recipe:
    """A tensor as a function that treats each position alone.

    Attributes:
        columns: The function's arguments. Each is a source, and the place in it for each of this tensor's positions.
        compute: The function, from `(n, ·)` rows of each column to `(n, features)`.
        sample: No rows of the result. It gives the width, dtype, device and `requires_grad`.
        axis: The dimension of the features, counted from the end. None if there is one value for each position.
        widest: The most features that `compute` holds for a position, or 0 if it computes nothing.
        weights: What `compute` reads besides its arguments.
        head: The same function, where it is a linear head. Its statistics then have a fused implementation.
        is_log_softmax: Whether a log-softmax follows `head`.
        known: The statistics that were computed from `head`, shared by all recipes that stem from one call of it.
    """

    columns: tuple[tuple[Source, Tensor], ...]
    compute: Callable[..., Tensor]
    sample: Tensor
    axis: int | None = -1
    widest: int = 0
    weights: tuple[Weights, ...] = ()
    head: LinearHead | None = None
    is_log_softmax: bool = False
    known: list[tuple[LinearHead, Tensor, Tensor, dict[str, Tensor]]] = field(default_factory=list)

    @classmethod
    def of(cls, source: Source, shape: Sequence[int], sample: Tensor) -> Recipe:
        """The rows of `source` in their order. `shape` ends with the features, unless each row has one value."""
        axis = None if sample.shape[1] == 1 else -1
        positions = torch.Size(shape if axis is None else shape[:-1])
        index = torch.arange(positions.numel()).view(positions)
        return cls(((source, index),), _unchanged, sample.detach().requires_grad_(sample.requires_grad), axis)

    @classmethod
    def stored(cls, tensor: Tensor) -> Recipe:
        rows = tensor.flatten(0, -2)
        return cls.of(Stored(rows), tensor.shape, rows[:0].clone())

    @property
    def positions(self) -> torch.Size:
        return self.columns[0][1].shape

    @property
    def width(self) -> int:
        return self.sample.shape[1]

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.positions)
        if self.axis is not None:
            sizes.insert(len(sizes) + 1 + self.axis, self.width)
        return torch.Size(sizes)

    def rows(self, places: Tensor) -> Tensor:
        with self._graph():
            return self.compute(*self._arguments(places))

    def whole(self) -> Tensor:
        with self._graph():
            rows = self.rows(torch.arange(self.positions.numel()))
            if self.axis is None:
                return rows.view(self.positions)
            return rows.view(*self.positions, self.width).movedim(-1, self.axis).contiguous()

    def moved(self, move: Callable[[Tensor], Tensor]) -> Recipe:
        """The same function at other positions. `move` is applied to tensors shaped like the positions."""
        return replace(self, columns=tuple((source, move(index)) for source, index in self.columns))

    def only(self, needed: Tensor) -> Recipe:
        """Zeros wherever `needed`, which is shaped like the positions, is false. Nothing is computed there."""
        needed = needed.flatten()

        def compute(places: Tensor) -> Tensor:
            kept = needed[places].nonzero()[:, 0]
            rows = self.rows(places[kept])
            return rows.new_zeros(len(places), self.width).index_copy(0, sent(kept, rows.device), rows)

        return Recipe.of(OnDemand(compute, len(needed)), self.shape, self.sample)

    def statistics(self, places: Tensor, labels: Tensor, extras: Collection[str]) -> dict[str, Tensor]:
        """What `LinearHead.statistics` gives for the logits at `places`."""
        if self.head is None or self.is_log_softmax:
            names = ["log_probs", "logsumexp", *extras]

            def compute(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
                return tuple(map(plain_statistics(widened(logits), labels, extras).__getitem__, names))

            return dict(zip(names, in_chunks(compute, [(self, places), labels]), strict=True))

        # A forward that computes its own loss has often asked for the same already.
        inputs = self.columns[0][1].flatten()[places]
        for head, earlier, earlier_labels, values in self.known:
            if head.is_same(self.head) and values.keys() >= set(extras) and torch.equal(inputs, earlier):  # noqa: SIM102
                if labels is earlier_labels or torch.equal(on_host(labels), on_host(earlier_labels)):
                    return values
        with self._graph():
            values = self.head.statistics(self._arguments(places)[0], labels, extras)
        self.known.append((self.head, inputs, labels, values))
        return values

    def _arguments(self, places: Tensor) -> list[Tensor]:
        for weights in self.weights:
            weights.require_unchanged()
        with self._graph():
            return [source.rows(index.flatten()[places]) for source, index in self.columns]

    def _graph(self) -> Any:
        """Whether there is a graph was decided when the tensor was defined, whenever it is read."""
        return torch.set_grad_enabled(self.sample.requires_grad)


def _unchanged(rows: Tensor) -> Tensor:
    return rows


def _filled(values: Sequence[Any], arguments: Sequence[Tensor]) -> list[Any]:
    """`values` with each recipe computed from its share of `arguments`."""
    rest = iter(arguments)
    return [each.compute(*islice(rest, len(each.columns))) if isinstance(each, Recipe) else each for each in values]


def combined(function: Callable[..., Tensor], values: Sequence[Any]) -> Recipe:
    """`function(*values)`, where the recipes among `values` have the same positions and the rest are constants."""
    parts = [each for each in values if isinstance(each, Recipe)]
    step = partial(_within, current_modes(parts[0].sample.device), function)
    sample = step(*(each.sample if isinstance(each, Recipe) else each for each in values))
    return Recipe(
        tuple(column for part in parts for column in part.columns),
        lambda *arguments: step(*_filled(values, arguments)),
        sample.detach().requires_grad_(sample.requires_grad and torch.is_grad_enabled()),
        None if sample.shape[1] == 1 else -1,
        max(sample.shape[1], *(part.widest for part in parts)),
        tuple(weights for part in parts for weights in part.weights),
    )


def narrowed(recipe: Recipe, shape: Sequence[int]) -> Recipe:
    """A result with fewer features than its inputs, which is computed in chunks and then kept."""

    def compute(places: Tensor) -> Tensor:
        return in_chunks(lambda rows: (rows,), [(recipe, places)])[0]

    return Recipe.of(OnDemand(compute, recipe.positions.numel()), shape, recipe.sample)


def in_chunks(
    function: Callable[..., tuple[Tensor, ...]], inputs: Sequence[tuple[Recipe, Tensor] | Tensor]
) -> tuple[Tensor, ...]:
    """Apply `function` to a few rows of `inputs` at a time, and again in the backward pass.

    An input is a tensor of rows, or a recipe and the places to read from it.
    """
    values: list[Recipe] = []
    arguments: list[Tensor] = []
    for each in inputs:
        recipe = Recipe(((Stored(each), each),), _unchanged, each) if isinstance(each, Tensor) else each[0]
        arguments += [each] if isinstance(each, Tensor) else recipe._arguments(each[1])
        values.append(recipe)

    def apply(*rows: Tensor) -> tuple[Tensor, ...]:
        return function(*_filled(values, rows))

    if not (widest := max(recipe.widest for recipe in values)):
        return apply(*arguments)
    sizes = [chunk.stop - chunk.start for chunk in chunks(len(arguments[0]), widest, arguments[0].device)]
    pieces = zip(*(argument.split(sizes) for argument in arguments), strict=True)
    results = [checkpoint(apply, *piece, use_reentrant=False) for piece in pieces]
    return tuple(map(torch.cat, zip(*results, strict=True)))


def _within(modes: Callable[[], Any], function: Callable[..., Tensor], *values: Any) -> Tensor:
    with modes():
        return function(*values)
