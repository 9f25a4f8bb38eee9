"""From a batch of tokens to `TokenOutputs`, by the cheapest path that computes the model's own function."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.trainer_utils import unwrap_peft_model

from ...errors import DataError, ModelError
from ...losses.term import IGNORE_INDEX
from ..forward import forward_arguments, forward_parameters
from . import packing
from .layouts import AsGiven, Layout, Packed, RightPadded, by_length, is_right_padded
from .outputs import Forward, TokenOutputs, read_logits
from .shortcuts import Shortcuts, find_shortcuts, structure_of
from .stock import why_not_stock

logger = logging.getLogger(__name__)

_MOVABLE = {"input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "use_cache", "output_router_logits"}
_PER_LAYER_OUTPUTS = ("output_hidden_states", "output_attentions")


class Scorer:
    """Scores labels as the model would on each row alone, without padding.

    Args:
        plain_reason: If given, the plain path is always taken: one call of the model, with its full logits.
    """

    def __init__(self, plain_reason: str | None = None) -> None:
        self.plain_reason = plain_reason
        self._shortcuts: WeakKeyDictionary[nn.Module, tuple[Any, Shortcuts]] = WeakKeyDictionary()
        self._said: set[str] = set()
        self._usual_extras: dict[bool, set[str]] = {True: set(), False: set()}

    def __call__(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        labels: Tensor,
        temperature: float = 1.0,
        groups: Sequence[int] | Tensor | None = None,
        rescore: Callable[[nn.Module], TokenOutputs] | None = None,
    ) -> TokenOutputs:
        """
        Args:
            model: Any module that returns logits.
            inputs: `input_ids` or `inputs_embeds`, an `attention_mask` padded on any side, and whatever else the
                model takes. With `decoder_input_ids`, which are aligned with `labels`, it is an encoder-decoder.
            labels: `(B, L)`, for the last `L` columns of the input. -100 isn't scored.
            temperature: What the logits are divided by.
            groups: A number for each row. Rows with the same one have the same columns before the labels.
            rescore: Scores the same batch under another model. By default, that model gets the same `inputs`.
        """
        causal = "decoder_input_ids" not in inputs
        # The one transfer to the host that laying out the rows needs.
        mask = _real_positions(inputs).cpu() if causal else torch.ones(labels.shape, dtype=torch.bool)
        prompt_width = mask.shape[1] - labels.shape[1]
        # A label is predicted at the real position before its own, or for a decoder at its own.
        columns = torch.arange(mask.shape[1]).expand(mask.shape)
        if causal:
            columns = F.pad(torch.where(mask, columns, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
        columns, host_labels = columns[:, prompt_width:], labels.cpu()
        scored = (host_labels != IGNORE_INDEX) & mask[:, prompt_width:] & (columns >= 0)

        shortcuts = self._shortcuts_for(model, inputs)
        if shortcuts is None:
            first = int(mask[:, :prompt_width].sum(1).min()) - 1 if groups is not None else 0
            forward = _run_plainly(model, inputs, mask, causal, first)
        else:
            shared = groups.tolist() if isinstance(groups, Tensor) else groups
            layouts = self._layouts(model, shortcuts, inputs, mask, shared, prompt_width) if causal else [AsGiven()]
            forward = _run_without_head(model, shortcuts, layouts, inputs, mask)
        _check_labels(host_labels[scored], forward)

        device = forward.states.device
        sources = forward.index.gather(1, columns.clamp(min=0))[scored]
        return TokenOutputs(
            forward,
            labels,
            scored.flatten().nonzero()[:, 0].to(device),
            sources.to(device),
            temperature,
            self._usual_extras[torch.is_grad_enabled()],
            rescore or (lambda other: self(other, inputs, labels, temperature, groups)),
        )

    def _shortcuts_for(self, model: nn.Module, inputs: Mapping[str, Any]) -> Shortcuts | None:
        reason = self.plain_reason or why_not_stock(model)
        if reason is None:
            config = unwrap_peft_model(model).config
            if asked := [name for name in _PER_LAYER_OUTPUTS if inputs.get(name) or getattr(config, name, False)]:
                reason = f"{asked[0]} is on"
        if reason is None:
            structure = structure_of(model)
            if model not in self._shortcuts or self._shortcuts[model][0] != structure:
                self._shortcuts[model] = structure, find_shortcuts(model)
            if (reason := (shortcuts := self._shortcuts[model][1]).no_head) is None:
                return shortcuts
        # Only the user of a transformers model could have had the fast path, and may want to know how.
        level = logging.WARNING if hasattr(model, "get_output_embeddings") else logging.INFO
        self._say(level, f"Taking the plain path, with padding and full logits, because {reason}.")
        return None

    def _layouts(
        self,
        model: nn.Module,
        shortcuts: Shortcuts,
        inputs: Mapping[str, Any],
        mask: Tensor,
        groups: Sequence[int] | None,
        prompt_width: int,
    ) -> Sequence[Layout]:
        given = inputs.get("attention_mask")
        shares = groups is not None and prompt_width > 0 and len(set(groups)) < len(groups)
        if given is None or given.ndim != 2 or not mask.any() or (mask.all() and not shares):
            return [AsGiven()]
        if fixed := sorted(set(forward_arguments(model, inputs)) - _MOVABLE):
            self._say(logging.INFO, f"Rows keep their padding, because the batch has {fixed[0]}.")
            return [_whole_batch(inputs, mask)]

        config = unwrap_peft_model(model).config.get_text_config()
        # A load-balancing loss is a statistic of one call, so the batch must stay in one.
        balances = inputs.get("output_router_logits", getattr(config, "output_router_logits", False))
        window = getattr(config, "sliding_window", None) or math.inf
        reason = shortcuts.no_packing or ("a row exceeds the sliding window" if mask.sum(1).max() > window else None)
        if reason is None:
            limit = math.inf if balances else packing.PACK_TOKENS
            return [Packed(pack) for pack in packing.packs(mask, None if balances else groups, prompt_width, limit)]
        self._say(logging.INFO, f"Rows are grouped by length instead of packed, because {reason}.")
        return [_whole_batch(inputs, mask)] if balances else list(by_length(mask, given.device))

    def _say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, message)


def _real_positions(inputs: Mapping[str, Any]) -> Tensor:
    mask: Tensor | None = inputs.get("attention_mask")
    if mask is not None and mask.ndim == 2:
        return mask.bool()
    tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
    return torch.ones(tokens.shape[:2], dtype=torch.bool)


def _whole_batch(inputs: Mapping[str, Any], mask: Tensor) -> Layout:
    return AsGiven() if is_right_padded(mask) or "position_ids" in inputs else RightPadded(range(len(mask)))


def _run_plainly(model: nn.Module, inputs: Mapping[str, Any], mask: Tensor, causal: bool, first: int) -> Forward:
    """One call of the model. The logits before position `first` won't be read."""
    layout = _whole_batch(inputs, mask) if causal else AsGiven()
    arguments = layout.inputs(inputs, mask)
    width = _real_positions(arguments).shape[1] if causal else mask.shape[1]
    kept = width
    if first > 0 and "logits_to_keep" in forward_parameters(model) and why_not_stock(model) is None:
        kept = arguments["logits_to_keep"] = width - first
    raw = model(**forward_arguments(model, arguments))
    logits = read_logits(raw)
    if len(logits) != len(mask) or logits.shape[1] < kept:
        raise ModelError(
            f"The model returned logits of shape {tuple(logits.shape)} for {len(mask)} rows of {width} positions. "
            "It must return logits for every position, with the batch dimension first."
        )
    index = torch.zeros(mask.shape, dtype=torch.long)
    layout.fill_index(index, mask, 0, logits.shape[1])
    return Forward(logits.flatten(0, 1), index, None, raw)


def _run_without_head(
    model: nn.Module, shortcuts: Shortcuts, layouts: Sequence[Layout], inputs: Mapping[str, Any], mask: Tensor
) -> Forward:
    arguments = {name: value for name, value in forward_arguments(model, inputs).items() if name != "labels"}
    index = torch.zeros(mask.shape, dtype=torch.long)
    states: list[Tensor] = []
    for layout in layouts:
        hidden, head, raw = shortcuts.run(model, layout, arguments, mask)
        layout.fill_index(index, mask, sum(map(len, states)), hidden.shape[1])
        states.append(hidden.flatten(0, 1))
    # The rest of the output is in the layout of its call, which would mislead a loss.
    return Forward(torch.cat(states), index, head, {"aux_loss": raw.get("aux_loss")})


def _check_labels(labels: Tensor, forward: Forward) -> None:
    vocabulary = forward.states.shape[-1] if forward.head is None else len(forward.head.weight)
    if len(outside := labels[(labels < 0) | (labels >= vocabulary)]):
        raise DataError(
            f"The label {int(outside[0])} is outside the model's vocabulary of {vocabulary}. Mark unsupervised "
            "positions with -100, and call model.resize_token_embeddings after adding tokens."
        )
