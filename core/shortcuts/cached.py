"""Decoding through any forward, with the cache kept inside its backbones."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from . import layouts
from .call import Call, Unsupported
from .decoding import INPUTS_CHANGE, Cohort, decode
from .lookahead import STATIC_DECODING, Lookahead
from .parts import long_context_start, scales_by_column
from .paths import Shortcuts, is_right_padded
from .probes import Probes
from .report import CACHED_DECODING
from .states import Snapshot, with_zero_padding
from .static_decoding import StaticCohort, keep_whole_windows
from .stock import foreign_code


@dataclass
class _Sequence:
    """What one call of a backbone carries from step to step."""

    snapshot: Snapshot
    left_padding: bool
    cohorts: list[Cohort] = field(default_factory=list)


@dataclass
class Cached(Shortcuts):
    """
    Attributes:
        parents: For each row of this step, the row of the last step that it continues.
        unvouched: Set to where the user's code runs inside a backbone that has used its cache. That code saw one token
            at a time, so the result needs checking.
    """

    parents: Tensor | None = None
    unvouched: str | None = None
    _sequences: dict[Any, _Sequence] = field(default_factory=dict)

    @cached_property
    def lookahead(self) -> Lookahead:
        return Lookahead(self.paths.report, self.paths.fused)

    def next_step(self, real: Tensor | None, parents: Tensor | None) -> None:
        """Call this before each forward pass."""
        self.real, self.parents = real, parents
        self.calls.clear()

    def fall_back(self, reason: str) -> None:
        self.paths.report.note(CACHED_DECODING, reason)
        self.lookahead.stop(reason)

    def run(self, call: Call, key: Any) -> Any:
        self.require_allowed()
        if torch.is_grad_enabled() or call.flags.get("use_cache"):
            raise Unsupported("the forward turns gradients on, or asks the backbone for its cache")
        sequence = self._sequences.get(key)
        # An engine keeps counters on the layers. Under one the model is stock, so nothing else changes them.
        if sequence is not None and not self.paths.sharded and not sequence.snapshot.is_current():
            sequence = None
        left_padding = self._probed(call) if sequence is None else sequence.left_padding
        before = [] if sequence is None else sequence.cohorts
        real = None
        if before and isinstance(before[0], StaticCohort) and self.lookahead.is_on:
            real = before[0].expected_positions(call)
        real = self.real_positions(call) if real is None else real
        if self.paths.padding_was_read.get(key):
            self.fall_back("the forward reads the padding's hidden states or logits")
            return self.deferred(call, [layouts.run_as_given(call, real)], None, key)
        lengths = real.sum(1)
        if not is_right_padded(real) or not lengths.all():
            raise Unsupported("the forward hides some tokens from the backbone, or pads them on the left")
        kinds = (lengths > long_context_start(call.backbone)).long() if left_padding else lengths
        if self.paths.sharded and len(kinds.unique()) > 1:
            raise Unsupported("the parameters are sharded, and rows of different length need separate calls")

        cohorts = self._decoded(call, lengths, kinds, before, left_padding)
        snapshot = Snapshot(call.backbone) if sequence is None else sequence.snapshot
        self._sequences[key] = _Sequence(snapshot, left_padding, cohorts)
        pieces = [cohort.piece(call) for cohort in cohorts]
        if self.padding_is_unread:
            return with_zero_padding(call, pieces, self.paths.report)
        return self.deferred(call, pieces, snapshot, key)

    def _decoded(
        self, call: Call, lengths: Tensor, kinds: Tensor, before: list[Cohort], left_padding: bool
    ) -> list[Cohort]:
        """Run one step. The first that continues a cache also makes it static, if the lookahead is on."""
        parents, was_static = self.parents, any(isinstance(each, StaticCohort) for each in before)
        if was_static and not self.lookahead.is_on:
            # Another call has ended the lookahead, so rows will be dropped, which needs a growing cache.
            parents = None
        elif parents is not None and len(parents) != call.shape[0]:
            # The forward splits or repeats its rows. A wrong guess at their parents only costs the cache.
            parents = torch.arange(call.shape[0])
        may_become_static = self.lookahead.is_on and not was_static
        if may_become_static:
            keep_whole_windows(before, True)
        cohorts, reused = decode(call, lengths, kinds, before, parents, left_padding)
        if reused:
            self.paths.report.note(CACHED_DECODING)
        elif parents is not None:
            self.fall_back(INPUTS_CHANGE)
        if may_become_static and reused:
            cohorts = self._made_static(cohorts)
        if may_become_static:
            keep_whole_windows(cohorts, False)
        return cohorts

    def _made_static(self, cohorts: list[Cohort]) -> list[Cohort]:
        """The cohorts with a static cache, or as they are if that is ruled out."""
        try:
            if not self.lookahead.tokens:
                raise Unsupported("the generation is neither greedy nor plain sampling")
            if len(cohorts) > 1:
                raise Unsupported("rows of different length need separate calls")
            cohorts = [StaticCohort.of(cohorts[0], self.lookahead)]
            self.paths.report.note(STATIC_DECODING)
        except Unsupported as reason:
            self.lookahead.stop(str(reason))
        return cohorts

    def _probed(self, call: Call) -> bool:
        """Whether the backbone allows left padding. Raises `Unsupported` if it can't decode from its cache at all."""
        left_padding = allows_left_padding(call)
        if not left_padding and not Probes(call).caches(left_padding=False):
            raise Unsupported(f"{type(call.backbone).__name__} has no cache that gives what its whole rows give")
        self.unvouched = self.unvouched or foreign_code(call.backbone, own_hooks=False)
        return left_padding


def allows_left_padding(call: Call) -> bool:
    """Whether the backbone decodes a left-padded row as it decodes that row alone."""
    return not scales_by_column(call.backbone) and Probes(call).caches(left_padding=True)
