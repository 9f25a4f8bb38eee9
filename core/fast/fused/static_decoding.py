"""A backbone's one-token step on tensors that never move, so that a graph can repeat it.

A graph freezes every Python value. So the column to write is a tensor, and a layer with a sliding window gets a cache
of full length, in which its mask hides the old tokens: transformers' own sliding cache counts on the host.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, StaticCache, StaticLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from ....models.boundary.rounding import is_close
from ...devices import sent
from ...model.parts import long_context_start
from ...model.positions import context_length
from ...model.stock import foreign_code
from ...upstream.capturing import takes_static_cache
from ...upstream.models import attention_implementation
from ..call import Call, Unsupported
from ..decoding import INPUTS_CHANGE, CachedRows, last_token
from ..growing_cache import GrowingLayer, appended
from ..kernels import Decoded
from .graphs import captured
from .lookahead import STATIC_DECODING, Lookahead

# Attention kernels copy a mask whose width isn't a multiple of this.
_ALIGNMENT = 16
_WRONG_STEP = "the static step gives other results than the growing cache"


class StaticStep:
    """The captured step, which continues the cache of `cached` for up to `room` more tokens."""

    def __init__(self, cached: CachedRows, room: int) -> None:
        seen, device = cached.seen, cached.seen.prompt.device
        rows, width = seen.shape
        capacity = math.ceil((width + room) / _ALIGNMENT) * _ALIGNMENT
        self._tokens = tokens = {name: each.clone() for name, each in last_token(seen).tokens.items()}
        # Warming up writes to the first free column, and so leaves the cache as good as it was.
        self._column = column = torch.full((), width, device=device)
        cache, counters = _static_cache(cached.cache, seen, capacity)
        mask = torch.ones(rows, width, dtype=torch.long, device=device) if seen.mask is None else seen.mask
        mask, columns = F.pad(mask, (0, capacity - width), value=1), torch.arange(capacity, device=device)
        call = replace(seen, tokens=tokens)

        def step() -> Any:
            counters.copy_(column)
            return call.run(attention_mask=mask * (columns <= column), use_cache=True, **{str(call.cache_name): cache})

        self._replay = captured(step, device)

    def __call__(self, aligned: Call) -> Any:
        """The backbone's output for the last token of `aligned`. The next call may overwrite it."""
        for name, buffer in self._tokens.items():
            buffer.copy_(aligned.tokens[name][:, -1:])
        self._column.fill_(aligned.shape[1] - 1)
        return self._replay()


@dataclass
class StaticRows(CachedRows):
    """All the rows of a batch, in a static cache. Its checks are left on the device."""

    step: StaticStep
    lookahead: Lookahead

    @classmethod
    def of(cls, cached: CachedRows, lookahead: Lookahead) -> StaticRows:
        """Take over from a group that has just run its first new token. Raises `Unsupported` if that can't be done."""
        _require_fit(cached, lookahead.tokens)
        try:
            step = StaticStep(cached, lookahead.tokens - 1)
        except Unsupported:
            raise
        except Exception as error:  # a model may refuse a cache, and a device a capture, with an error of any type
            cause = re.split(r"\n|\. ", str(error))[0]
            raise Unsupported(f"capturing the backbone's step raised {type(error).__name__}: {cause}") from error
        # The last token is run again, which tests the cache and the graph on this very model and device.
        for key, states in last_token(cached.seen).states(step(cached.seen)).items():
            lookahead.check_later(_WRONG_STEP, ~is_close(states, cached.states[key][:, -1:]))
        return cls(cached.rows, cached.lengths, cached.seen, None, cached.output, cached.states, step, lookahead)

    def expected_positions(self, call: Call) -> Tensor | None:
        """The positions to run if `call` adds a token to each row. Its mask is compared with them on the device."""
        lengths, device = self.lengths + 1, call.prompt.device
        if call.mask is None or call.shape != (len(lengths), int(lengths.max())):
            return None
        expected = torch.arange(call.shape[1], device=device) < sent(lengths, device)[:, None]
        self.lookahead.check_later(INPUTS_CHANGE, call.mask.to(device) != expected)
        return torch.arange(call.shape[1]) < lengths[:, None]

    def extended(self, call: Call, rows: Tensor, lengths: Tensor, parents: Tensor) -> CachedRows | None:
        aligned = self.next_call(call, rows, lengths, self.rows) if torch.equal(parents, self.rows) else None
        if aligned is None:
            return None
        for name, seen in self.seen.tokens.items():
            self.lookahead.check_later(INPUTS_CHANGE, aligned.tokens[name][:, :-1] != seen)
        states = last_token(aligned).states(self.step(aligned))
        states = {key: appended(self.states[key], each) for key, each in states.items()}
        return replace(self, lengths=lengths, seen=aligned, states=states)


class StaticPace(Lookahead):
    """The first step that continues a cache also makes it static."""

    def expected_positions(self, call: Call, before: Sequence[CachedRows]) -> Tensor | None:
        return (
            before[0].expected_positions(call) if self.is_on and before and isinstance(before[0], StaticRows) else None
        )

    def step(
        self, decode: Callable[[Tensor | None], Decoded], before: Sequence[CachedRows], parents: Tensor | None
    ) -> Decoded:
        if any(isinstance(each, StaticRows) for each in before):
            # If another call has ended the lookahead, rows will be dropped, which needs a growing cache.
            return decode(parents if self.is_on else None)
        if not self.is_on:
            return decode(parents)
        _keep_whole_windows(before, True)
        caches, reused = decode(parents)
        caches = self._made_static(caches) if reused else caches
        _keep_whole_windows(caches, False)
        return caches, reused

    def _made_static(self, caches: list[CachedRows]) -> list[CachedRows]:
        """The same rows with a static cache, or as they are if that is ruled out."""
        try:
            if not self.tokens:
                raise Unsupported("the generation is neither greedy nor plain sampling")
            if len(caches) > 1:
                raise Unsupported("rows of different length need separate calls")
            caches = [StaticRows.of(caches[0], self)]
            self.report.note(STATIC_DECODING)
        except Unsupported as reason:
            self.stop(str(reason))
        return caches


def _keep_whole_windows(caches: Sequence[CachedRows], keep: bool) -> None:
    """Have sliding layers keep the token that leaves their window, which running the last token again needs."""
    for cached in caches:
        for layer in getattr(cached.cache, "layers", ()):
            if type(layer) is DynamicSlidingWindowLayer:
                if layer.record_past:
                    layer.crop(0)
                layer.record_past = keep


def _require_fit(cached: CachedRows, tokens: int) -> None:
    backbone, cache = cached.seen.backbone, cached.cache
    name, longest = type(backbone).__name__, cached.seen.shape[1] + tokens - 1
    if where := foreign_code(backbone, own_hooks=False):
        raise Unsupported(f"{where}, and a graph wouldn't run that code")
    layers: list[Any] = cache.layers if type(cache) is DynamicCache and not cached.seen.rows else [None]
    if not all(type(each) in (GrowingLayer, DynamicSlidingWindowLayer) and each.is_initialized for each in layers):
        raise Unsupported(f"the cache of {name} holds more than the keys and values of its own tokens")
    if not takes_static_cache(backbone):
        raise Unsupported(f"{name} takes no static cache")
    if attention_implementation(backbone.config) not in ("sdpa", "eager"):
        raise Unsupported(f"its attention is {attention_implementation(backbone.config)}, not sdpa or eager")
    # Finished rows are run on with the others.
    if longest > min(context_length(backbone, strict=True) or math.inf, long_context_start(backbone)):
        raise Unsupported(f"a row could outgrow the positions of {name}")


def _static_cache(growing: Any, seen: Call, capacity: int) -> tuple[StaticCache, Tensor]:
    """A copy of a cache, and the tensor in which its layers count their tokens."""
    layers, width = [StaticLayer(capacity) for _ in growing.layers], seen.shape[1]
    counters = torch.empty(len(layers), dtype=torch.long, device=seen.prompt.device)
    for old, new, counter in zip(growing.layers, layers, counters, strict=True):
        start = width - old.keys.shape[-2]  # A sliding window has let go of the tokens before this.
        new.cumulative_length = counter.fill_(start)
        # The old layer gets views of the new, so that the cache is never in memory twice.
        old.keys, old.values = (each[..., start:width, :] for each in new.update(old.keys, old.values))
    cache = StaticCache(seen.backbone.config, capacity)
    cache.layers = [*layers]
    return cache, counters
