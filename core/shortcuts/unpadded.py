"""Whole rows, run without their padding and with each shared prompt once."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import layouts
from .call import Call, Unsupported
from .packed_attention import OnVarlen
from .packing import by_length, pack_rows
from .parts import why_not_packed
from .paths import Shortcuts
from .probes import Probes
from .report import PACKING, SHARED_PROMPT, VARLEN
from .states import Snapshot, with_zero_padding
from .stock import foreign_code


class _Packing(NamedTuple):
    """
    Attributes:
        why_not: Why rows must be grouped by length instead.
        on_varlen: Where to report, if a variable-length kernel is to be tried.
        shares: Whether the attention can take a shared prompt.
    """

    why_not: str | None = None
    on_varlen: OnVarlen | None = None
    shares: bool = True


@dataclass
class Unpadded(Shortcuts):
    """
    Attributes:
        groups: A number for each row. Rows with the same one start with the same prompt.
        prompt_lengths: The number of tokens in each row's prompt.
        embeds: The `inputs_embeds` that the model is given, for which the caller's word on `groups` holds.
        compiler: Compiles the backbone, which then keeps its padding.
        has_zero_padding: Set if the output is 0 at the padding, which only `padding_is_unread` allows.
    """

    groups: Sequence[int] | None = None
    prompt_lengths: Tensor | None = None
    embeds: Tensor | None = None
    compiler: Callable[..., Any] | None = None
    has_zero_padding: bool = False

    def fall_back(self, reason: str) -> None:
        self.paths.report.note(PACKING, reason)
        if self.groups is not None:
            self.paths.report.note(SHARED_PROMPT, reason)
        if self.paths.fused:
            self.paths.report.note(VARLEN, reason)

    def call_backbone(self, backbone: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.compiler is None:
            return super().call_backbone(backbone, forward, args, kwargs)
        self.fall_back("the model is compiled, and each packed batch would need a graph of its own")
        return self.compiler(forward)(*args, **kwargs)

    def run(self, call: Call, key: Any) -> Any:
        if call.rows or call.flags.get("use_cache"):
            raise Unsupported("it is an encoder-decoder" if call.rows else "the backbone is asked for its cache")
        if self.short_and_long_rows(call):
            raise Unsupported("LongRoPE needs short and long rows in separate calls")
        reason, on_varlen, shares = self._packing(call)
        # The rest of the model reads the routers' logits whole for its load-balancing loss, and masks them itself.
        balances = call.flags.get("output_router_logits", getattr(call.backbone.config, "output_router_logits", False))
        uses_zeros = self.paths.sharded or (bool(balances) and self.padding_is_unread)
        if uses_zeros and (self.paths.padding_was_read.get(self._zeros_key) or (reason and self.paths.sharded)):
            raise Unsupported(reason or "the model's whole logits or hidden states are read")
        # This is set whatever the rows are, so that sharded processes agree on whether to run the model again.
        self.has_zero_padding |= uses_zeros
        real = self.real_positions(call)
        if not real.any():
            raise Unsupported("the batch has no token")
        if self.paths.padding_was_read.get(key):
            self.fall_back("the padding's hidden states or logits are read")
            return self.deferred(call, [layouts.run_as_given(call, real)], None, key)
        extents = layouts.extents(real)
        window = getattr(call.backbone.config, "sliding_window", None) or math.inf
        if (extents - real.int().argmax(1)).max() > window:
            reason = reason or "a row exceeds the sliding window"
        if reason is not None and self.paths.sharded:
            raise Unsupported(reason)

        shared = [] if reason else self._shared_prompts(call, real, shares)
        if reason is None:
            self.paths.report.note(PACKING)
        else:
            self.fall_back(f"{reason}. Rows of similar length run together instead")
        # Even rows gain from packing too, since transformers waits for the device to look at any other mask.
        avoids_wait = on_varlen is not None and reason is None and call.prompt.device.type != "cpu"
        if real.all() and not shared and not avoids_wait:
            return call.as_asked(call.run())

        snapshot = None if uses_zeros else Snapshot(call.backbone)
        if reason is None:
            pieces = [layouts.run_packed(call, pack_rows(real, shared), on_varlen)]
        else:
            pieces = [layouts.run_trimmed(call, real, rows) for rows in by_length(extents.tolist(), call.prompt.device)]
        return with_zero_padding(call, pieces) if uses_zeros else self.deferred(call, pieces, snapshot, key)

    def note_zeros_were_read(self) -> None:
        """The caller needs the padding after all, so later calls run it from the start."""
        self.paths.padding_was_read[self._zeros_key] = True

    @property
    def _zeros_key(self) -> Any:
        return id(self.model), torch.is_grad_enabled()

    def _packing(self, call: Call) -> _Packing:
        """How the rows can be packed. Raises `Unsupported` if they can't even be grouped by length.

        Under sharding a probe is a collective, so nothing here depends on this process's rows.
        """
        backbone, name = call.backbone, type(call.backbone).__name__
        self.require_allowed()
        if reason := foreign_code(backbone, own_hooks=False):
            raise Unsupported(f"{reason}, and that code may need the padded batch")
        probes, reason = Probes(call), why_not_packed(backbone, self.paths.fused)
        if reason is None and self.paths.fused and probes.packs(varlen=True):
            return _Packing(None, partial(self.paths.report.note, VARLEN), probes.shares())
        if reason is None and probes.packs():
            if self.paths.fused:
                self.paths.report.note(VARLEN, f"the kernel fails on {name}, or gives other outputs")
            return _Packing()
        if not probes.ignores_padding() and probes.depends_on_batch():
            self.paths.report.say(
                logging.WARNING,
                f"{name} gives a row other outputs when it is padded or beside other rows, so the result depends on "
                "the batch size. For the exact gradient, use one row a batch with gradient accumulation.",
            )
        if not (probes.ignores_padding() and probes.is_causal()):
            raise Unsupported(f"a token's output in {name} depends on what follows it")
        return _Packing(reason or "its rows change when they are packed")

    def _shared_prompts(self, call: Call, real: Tensor, shares: bool) -> list[tuple[list[int], int]]:
        if self.groups is None or self.prompt_lengths is None or self.real is None:
            return []
        shared, reason = [], "the rows of a group reach the backbone with different prompts"
        if not shares:
            reason = f"FlashAttention needs a cache for it, which a checkpointed {type(call.backbone).__name__} drops"
        elif layouts.noisy_embedding(call) is not None:
            reason = "NEFTune gives each row its own noise"
        elif len(real) == len(self.groups):
            # What the forward has added to the rows, such as a soft prompt, belongs to their prompt.
            limits = self.prompt_lengths + call.shape[1] - self.real.shape[1]
            shared = list(layouts.common_prompts(call, real, self.groups, limits))
        embeds = call.tokens.get("inputs_embeds")
        is_built = embeds is not None and embeds.requires_grad and embeds is not self.embeds and not self.is_stock
        if shared and is_built and torch.is_grad_enabled():
            parameters = [each for each in self.model.parameters() if each.requires_grad]
            shared = shared if layouts.have_one_gradient(call.prompt, shared, parameters) else []
        self.paths.report.note(SHARED_PROMPT, None if shared else reason)
        return shared
