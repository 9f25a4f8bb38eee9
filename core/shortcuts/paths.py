"""Put the shortcuts on a model's backbones and heads for the length of a block. The model's own code runs unedited."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..deferred.tensor import can_defer, computed
from ..devices import on_host
from ..upstream.models import intercepted
from .call import Call, Unsupported
from .layouts import extents, run_trimmed
from .light_head import light_head
from .parts import adapter_that_mixes, find_parts, long_context_start
from .report import LIGHT_HEAD, Report, Shortcut
from .states import PaddedRun, Piece, Snapshot, with_deferred_padding
from .stock import why_not_stock

_BYPASSED = "a custom autograd.Function reads the logits or hidden states"


@dataclass
class FastPaths:
    """What one trainer's shortcuts have in common. No result depends on what it remembers.

    Attributes:
        off: If given, why no shortcut is to be taken.
        sharded: Whether each call of a layer is a collective, so that every process must make the same calls.
        fused: Whether to use fused and compiled kernels, and captured graphs.
        padding_was_read: For each call of a backbone, whether its padding was read the last time. If so it is run this
            time too, since running it afterwards costs more.
    """

    off: str | None = None
    sharded: bool = False
    fused: bool = False
    padding_was_read: dict[Any, bool] = field(default_factory=dict)
    report: Report = field(default_factory=Report)

    def __post_init__(self) -> None:
        if self.off is not None:
            self.report.shortcuts = dict.fromkeys(self.report.shortcuts, Shortcut(False, self.off))

    def settling(self) -> AbstractContextManager[None]:
        """Put this around a forward pass and its loss. Deferred tensors that outlive the block become real."""
        return self.report.settling()


@dataclass
class Shortcuts:
    """The shortcuts on one model, for one block. A subclass says how to run a backbone.

    Attributes:
        real: Which positions of the model's input are tokens, on the host, where the caller knows.
        reads_tokens_only: Whether the caller reads the model's output at the tokens alone.
        observer: Stands between the model and each backbone, on the plain path too. It gets a function that makes the
            call, and the call's keywords.
    """

    paths: FastPaths
    model: nn.Module
    real: Tensor | None = None
    reads_tokens_only: bool = False
    observer: Callable[[Callable[..., Any], dict[str, Any]], Any] | None = None
    calls: Counter[nn.Module] = field(default_factory=Counter)

    def run(self, call: Call, key: Any) -> Any:
        """The backbone's output, or `Unsupported`. `key` is the same for the same call in the next forward pass."""
        raise NotImplementedError

    def fall_back(self, reason: str) -> None:
        """Report that a backbone is called as it is."""
        raise NotImplementedError

    @contextmanager
    def installed(self, within_compiled: bool = False) -> Iterator[None]:
        backbones, heads = find_parts(self.model, within_compiled)
        report, off, bypassed = (
            self.paths.report,
            self.paths.off,
            self.paths.report.bypassed and torch.is_grad_enabled(),
        )
        if not backbones:
            self.fall_back(off or "the model has no transformers backbone, or only a compiled one")
        if not heads or bypassed:
            reason = _BYPASSED if heads else "the model has no nn.Linear as wide as its vocabulary, or a compiled one"
            report.note(LIGHT_HEAD, off or reason)
        with ExitStack() as stack:
            for backbone in backbones:
                stack.enter_context(intercepted(backbone, self._intercept))
            for head in () if off or bypassed else heads:
                stack.enter_context(light_head(head, report, self.paths.sharded, self.paths.fused))
            yield

    def _intercept(self, backbone: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def call(**keywords: Any) -> Any:
            # LongRoPE's rows are told apart for the result's sake, so even where the shortcuts are off.
            if self.paths.off and long_context_start(backbone) == math.inf:
                return forward(*args, **keywords)
            return self.call_backbone(backbone, forward, args, keywords)

        return call(**kwargs) if self.observer is None else self.observer(call, kwargs)

    def call_backbone(self, backbone: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.calls[backbone] += 1
        key = type(self), id(backbone), self.calls[backbone], torch.is_grad_enabled()
        args, kwargs = computed((args, kwargs), "another transformers model reads them")
        call = None
        try:
            if not can_defer():
                raise Unsupported("the backbone is called within a checkpoint, a transform or inference mode")
            return self.run(call := Call.of(backbone, forward, args, kwargs), key)
        except Unsupported as reason:
            self.fall_back(self.paths.off or str(reason))
        if call is None or not (groups := self.short_and_long_rows(call)):
            return forward(*args, **kwargs)
        real, snapshot = self.real_positions(call), Snapshot(backbone)
        return self.deferred(call, [run_trimmed(call, real, rows) for rows in groups], snapshot, key)

    def short_and_long_rows(self, call: Call) -> list[list[int]]:
        """The rows in one or two groups, where LongRoPE would give a short row a long one's frequencies."""
        threshold = long_context_start(call.backbone)
        if call.shape[1] <= threshold or self.paths.sharded or "position_ids" in call.tokens:
            return []
        is_short = extents(self.real_positions(call)) <= threshold
        groups = [each.nonzero()[:, 0].tolist() for each in (is_short, ~is_short) if each.any()]
        return groups if is_short.any() else []

    @cached_property
    def is_stock(self) -> bool:
        return why_not_stock(self.model) is None

    @property
    def padding_is_unread(self) -> bool:
        """Whether it is certain, before the model runs, that no result will depend on its padding."""
        return self.reads_tokens_only and self.is_stock

    @cached_property
    def _adapter(self) -> str | None:
        return adapter_that_mixes(self.model)

    def require_allowed(self) -> None:
        if self.paths.off:
            raise Unsupported(self.paths.off)
        # Under sharding the hidden states are real tensors, so a custom function costs nothing more.
        if self.paths.report.bypassed and torch.is_grad_enabled() and not self.paths.sharded:
            raise Unsupported(_BYPASSED)
        if self._adapter:
            raise Unsupported(f"its adapter is {self._adapter}")
        if self.paths.sharded and not self.padding_is_unread:
            raise Unsupported("the parameters are sharded, so the padding can't be run later if your code reads it")

    def real_positions(self, call: Call) -> Tensor:
        """The positions to run, on the host. A causal backbone that gets no mask still needn't run final padding."""
        if call.mask is None:
            if self.real is not None and self.real.shape == call.shape and is_right_padded(self.real):
                return self.real
            return torch.ones(call.shape, dtype=torch.bool)
        mask = on_host(call.mask)
        if ((mask != 0) & (mask != 1)).any():
            raise Unsupported("the attention mask holds other values than 0 and 1")
        return mask.bool()

    def deferred(self, call: Call, pieces: Sequence[Piece], snapshot: Snapshot | None, key: Any) -> Any:
        """The pieces in the caller's shape. Without a snapshot, the one piece is the padded call itself."""
        flags = self.paths.padding_was_read
        if snapshot is not None or (pieces[0].index < 0).any():
            flags[key] = False
        padded = None if snapshot is None else PaddedRun(call, snapshot)
        return with_deferred_padding(call, pieces, padded, self.paths.report, partial(flags.__setitem__, key, True))


def is_right_padded(real: Tensor) -> bool:
    return not (real[:, 1:] & ~real[:, :-1]).any()
