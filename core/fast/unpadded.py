"""Whole rows, run without their padding and with each shared prompt once."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..batches import is_right_padded
from ..model.parts import has_dropout, why_not_packed
from ..model.stock import foreign_code
from . import layouts
from .call import Call, Unsupported
from .interceptor import Interceptor
from .packed_attention import PackedAttention
from .packing import by_length, pack_rows
from .probes import Probes
from .report import PACKING, SHARED_PROMPT
from .states import PartialOutput, with_zero_padding

_PADDING_IS_READ = "the padding's hidden states or logits are read, or their gradient is"


@dataclass
class Unpadded(Interceptor):
    """
    Attributes:
        groups: A number for each row. Rows with the same one start with the same prompt.
        prompt_lengths: The number of tokens in each row's prompt.
        embeds: The `inputs_embeds` that the model is given, for which the caller's word on `groups` holds.
        compiler: Compiles the backbone, which then keeps its padding.
        zero_padded: Set to a backbone whose output is 0 at the padding, which only `padding_is_unread` allows.
    """

    groups: Sequence[int] | None = None
    prompt_lengths: Tensor | None = None
    embeds: Tensor | None = None
    compiler: Callable[..., Any] | None = None
    zero_padded: nn.Module | None = None

    def fall_back(self, reason: str) -> None:
        self.paths.report.note(PACKING, reason)
        if self.groups is not None:
            self.paths.report.note(SHARED_PROMPT, reason)
        self.paths.kernels.on_unpacked(reason)

    def on_padding_read(self, backbone: nn.Module) -> None:
        self.paths.rest(PACKING, backbone, _PADDING_IS_READ)
        self.fall_back(self.paths.off or _PADDING_IS_READ)

    def call_backbone(self, backbone: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.compiler is None:
            return super().call_backbone(backbone, forward, args, kwargs)
        self.fall_back("the model is compiled, and each packed batch would need a graph of its own")
        return self.compiler(forward)(*args, **kwargs)

    def run(self, call: Call) -> Any:
        attention = self._attention(call)
        # The rest of the model reads the routers' logits whole for its load-balancing loss, and masks them itself.
        balances = call.flags.get("output_router_logits", getattr(call.backbone.config, "output_router_logits", False))
        uses_zeros = self.paths.sharded or (bool(balances) and self.padding_is_unread)
        if isinstance(attention, str) and self.paths.sharded:
            raise Unsupported(attention)
        # This is set whatever the rows are, so that sharded processes agree on whether to run the model again.
        self.zero_padded = call.backbone if uses_zeros else self.zero_padded
        real = self.real_positions(call)
        if not real.any():
            raise Unsupported("the batch has no token")
        if not isinstance(attention, str):
            attention = self._why_not_these_rows(call, real) or attention

        if isinstance(attention, str):
            if self.paths.sharded:
                raise Unsupported(attention)
            self.fall_back(f"{attention}. Rows of similar length run together instead")
            shared, avoids_wait = [], False
        else:
            self.paths.report.note(PACKING)
            shared = self._shared_prompts(call, real, attention.shares)
            # Even rows gain from packing too, since transformers waits for the device to look at any other mask.
            avoids_wait = attention.avoids_wait and call.prompt.device.type != "cpu"
        if real.all() and not shared and not avoids_wait:
            return call.as_asked(call.run())

        def run(call: Call) -> list[PartialOutput]:
            if not isinstance(attention, str):
                return [layouts.run_packed(call, pack_rows(real, shared), attention)]
            groups = by_length(layouts.extents(real).tolist(), call.prompt.device)
            return [layouts.run_trimmed(call, real, rows) for rows in groups]

        return with_zero_padding(call, run(call)) if uses_zeros else self.without_padding(call, run)

    def _attention(self, call: Call) -> PackedAttention | str:
        """How the rows can be packed, or why they must be grouped by length. Raises `Unsupported` if not even that.

        Under sharding a probe is a collective, so nothing here depends on this process's rows.
        """
        backbone, name = call.backbone, type(call.backbone).__name__
        if call.rows or call.flags.get("use_cache"):
            raise Unsupported("it is an encoder-decoder" if call.rows else "the backbone is asked for its cache")
        if self.short_and_long_rows(call):
            raise Unsupported("LongRoPE needs short and long rows in separate calls")
        self.require_allowed()
        if reason := self.paths.why_resting(PACKING, backbone):
            raise Unsupported(reason)
        if self.paths.keeps_draws and has_dropout(backbone):
            raise Unsupported("its dropout would draw other numbers than under Trainer")
        if reason := foreign_code(backbone, own_hooks=False):
            raise Unsupported(f"{reason}, and that code may need the padded batch")
        # The look waits for the device. A micro-batch that runs ahead has no gradients for a reason of our own.
        may_be_teacher = not (torch.is_grad_enabled() or self.paths.cooldown.is_held)
        if may_be_teacher and self.paths.current.has_other_weights(backbone):
            raise Unsupported("other weights have been swapped in, so the padding couldn't be run later")
        probes = Probes(call)
        attention = why_not_packed(backbone) or self.paths.kernels.attention(call, probes)
        if not isinstance(attention, str):
            return attention
        ignores_padding = probes.ignores_padding()
        if not ignores_padding and probes.depends_on_batch():
            self.paths.report.say(
                logging.WARNING,
                f"{name} gives a row other outputs when it is padded or beside other rows, so the result depends on "
                "the batch size. For the exact gradient, use one row a batch with gradient accumulation.",
            )
        if not (ignores_padding and probes.is_causal()):
            raise Unsupported(f"a token's output in {name} may depend on what follows it")
        return attention

    def _why_not_these_rows(self, call: Call, real: Tensor) -> str | None:
        window = getattr(call.backbone.config, "sliding_window", None) or math.inf
        if (layouts.extents(real) - real.int().argmax(1)).max() > window:
            return "a row exceeds the sliding window"
        # Packed tokens are given their columns as positions. Under sharding, one process can't probe alone.
        is_known = is_right_padded(real) or "position_ids" in call.tokens
        if not is_known and (self.paths.sharded or not Probes(call).counts_columns()):
            return f"the mask has a 0 before a 1, and {type(call.backbone).__name__} may count positions from it"
        return None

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
        if shared and is_built and torch.is_grad_enabled() and not layouts.have_one_gradient(call.prompt, shared):
            shared = []
        self.paths.report.note(SHARED_PROMPT, None if shared else reason)
        return shared
