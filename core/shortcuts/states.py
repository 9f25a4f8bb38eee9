"""A backbone's output in the caller's padded shape, from calls that left the padding out."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ..deferred.recipe import Recipe, Stored, Weights, current_modes
from ..deferred.tensor import Ledger, defer
from ..devices import sent
from ..randomness import seeded
from .call import Call

Key = tuple[str, int | None]
_CACHE_ATTRIBUTES = frozenset(vars(DynamicCache()))


@dataclass(frozen=True)
class Piece:
    """The result of one call.

    Attributes:
        output: What the backbone returned.
        states: Its tensors, each `(rows, tokens, features)`.
        index: For each position of the caller's batch, its place in those tensors, or -1.
    """

    output: Any
    states: Mapping[Key, Tensor]
    index: Tensor


class Snapshot:
    """The attributes of a module and its submodules at one moment: modes, hooks, active adapters and the like."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [
            (vars(module), {name: _copied(value) for name, value in vars(module).items()}) for module in model.modules()
        ]
        self.parameters = list(model.parameters())
        self.weights = Weights(self.parameters)
        # While a shortcut is installed, `forward` is an attribute.
        self._saved[0][1].pop("forward", None)

    def is_current(self) -> bool:
        try:
            (now, saved), *others = self._saved
            is_same = {**saved, **now} == {**now, **saved} and all(now == saved for now, saved in others)
            return is_same and self.weights.are_unchanged()
        except RuntimeError:  # two different tensors were compared
            return False

    @contextmanager
    def restored(self) -> Iterator[None]:
        present = [dict(now) for now, _ in self._saved]
        for now, saved in self._saved:
            now.update(saved)
        try:
            yield
        finally:
            for (now, _), attributes in zip(self._saved, present, strict=True):
                now.update(attributes)


def _copied(value: Any) -> Any:
    return value.copy() if type(value) in (dict, OrderedDict, list, set) else value


class PaddedRun:
    """The call as it was made, which is run only if something reads what the shortcut left out.

    That may be after the caller has changed the backbone's mode or switched its adapter, so they are brought back.
    """

    def __init__(self, call: Call, snapshot: Snapshot) -> None:
        self.parameters = snapshot.parameters
        # The caller may reuse its tensors.
        self.call = replace(call, tokens={name: each.clone() for name, each in call.tokens.items()})
        self.call = replace(self.call, mask=None if call.mask is None else call.mask.clone())
        self._snapshot = snapshot
        self._modes = current_modes(call.prompt.device)

    @cached_property
    def output(self) -> Any:
        return self.run(self.call)

    def run(self, call: Call) -> Any:
        self._snapshot.weights.require_unchanged()
        # From one seed, so that a backward pass that runs this again sees the same dropout.
        draws = seeded(torch.initial_seed(), call.prompt.device)
        with self._snapshot.restored(), draws, torch.enable_grad(), self._modes():
            return call.run()


@dataclass(frozen=True)
class _States:
    """One tensor of the output, as a source of rows. `padding` gives those that no piece holds."""

    key: Key
    pieces: Sequence[Piece]
    padding: Callable[[Key, Tensor], Tensor]

    def rows(self, places: Tensor) -> Tensor:
        parts, order, missing = [], [], torch.ones(len(places), dtype=torch.bool)
        for piece in self.pieces:
            index, states = piece.index.flatten()[places], piece.states[self.key]
            order.append((index >= 0).nonzero()[:, 0])
            missing[order[-1]] = False
            index = sent(index[order[-1]], states.device)
            if states.is_contiguous():
                parts.append(states.flatten(0, 1).index_select(0, index))
            else:
                parts.append(states[index // states.shape[1], index % states.shape[1]])
        if missing.any():
            order.append(missing.nonzero()[:, 0])
            parts.append(self.padding(self.key, places[missing]))
        return parts[0] if len(parts) == 1 else Stored(torch.cat(parts)).rows(torch.cat(order).argsort())


def with_zero_padding(call: Call, pieces: Sequence[Piece], ledger: Ledger | None = None) -> Any:
    """The output with zeros at the padding, for a caller that is known not to read it.

    Its tensors are real, unless a `ledger` is given, which is for calls without gradients.
    """

    def zeros(key: Key, places: Tensor) -> Tensor:
        states = pieces[0].states[key]
        return states.new_zeros(len(places), states.shape[-1])

    def tensor(key: Key, shape: torch.Size) -> Tensor:
        recipe = Recipe.of(_States(key, pieces, zeros), shape, pieces[0].states[key][:0, 0].clone())
        return recipe.whole() if ledger is None else defer(recipe, ledger, recipe.whole, [])

    return _output(call, pieces[0], tensor, {})


def with_deferred_padding(
    call: Call, pieces: Sequence[Piece], padded: PaddedRun | None, ledger: Ledger, on_read: Callable[[], None]
) -> Any:
    """The output as deferred tensors. Reading their padding calls `on_read`, and gives its true values.

    Args:
        padded: The call that gives those values. None if the one piece is that call's result.
    """

    def padding(key: Key, places: Tensor, output: Any = None) -> Tensor:
        on_read()
        states = pieces[0].states if padded is None else call.states(output or padded.output)
        return Stored(states[key].flatten(0, 1)).rows(places)

    def recomputed(key: Key, shape: torch.Size, *operands: Tensor) -> Tensor:
        own = [replace(piece, states={key: states}) for piece, states in zip(pieces, operands, strict=False)]
        if padded is None:
            return operands[0].view(shape)
        tokens = dict(zip(call.tokens, operands[len(pieces) :], strict=False))
        source = _States(key, own, partial(padding, output=padded.run(replace(padded.call, tokens=tokens))))
        return source.rows(torch.arange(call.shape.numel())).view(shape)

    def tensor(key: Key, shape: torch.Size) -> Tensor:
        states = [piece.states[key] for piece in pieces]
        recipe = Recipe.of(_States(key, pieces, padding), shape, states[0][:0, 0].clone())
        operands = states if padded is None else [*states, *padded.call.tokens.values(), *padded.parameters]
        return defer(recipe, ledger, partial(recomputed, key, shape), operands)

    cache = {}
    if padded is not None and call.cache_name in vars(pieces[0].output) and _returns_cache(call):
        cache[str(call.cache_name)] = _LateCache(lambda: on_read() or padded.output[call.cache_name])  # type: ignore[func-returns-value]
    return _output(call, pieces[0], tensor, cache)


def _output(call: Call, piece: Piece, tensor: Callable[[Key, torch.Size], Tensor], cache: dict[str, Any]) -> Any:
    made: dict[int, Tensor] = {}

    def padded(original: Tensor | None, key: Key) -> Tensor | None:
        if original is not None and id(original) not in made:
            # Router logits come with their batch and tokens flattened.
            positions = call.shape if original.ndim == 3 else (call.shape.numel(),)
            made[id(original)] = tensor(key, torch.Size((*positions, original.shape[-1])))
        return made.get(id(original))

    names, fields = {name for name, _ in piece.states}, {**piece.output, **cache}
    for name in names:
        value = fields[name]
        is_tuple = isinstance(value, tuple)
        fields[name] = (
            tuple(padded(each, (name, i)) for i, each in enumerate(value)) if is_tuple else padded(value, (name, None))
        )
    return call.as_asked(type(piece.output)(**fields))


def _returns_cache(call: Call) -> bool:
    backbone = call.backbone
    checkpoints = backbone.training and torch.is_grad_enabled() and getattr(backbone, "gradient_checkpointing", False)
    return bool(call.flags.get("use_cache", getattr(backbone.config, "use_cache", False))) and not checkpoints


class _LateCache(DynamicCache):
    """Becomes the padded call's cache when it is first used. Most callers get a cache by default and never use it."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __getattr__(self, name: str) -> Any:
        if name not in _CACHE_ATTRIBUTES:
            raise AttributeError(name)
        cache = self._make()
        self.__class__, self.__dict__ = type(cache), vars(cache)
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._make().__reduce_ex__(protocol)
