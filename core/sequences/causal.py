"""Batches for a decoder-only model, in which the prompt and its answer are one sequence."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...collators.causal_lm import CausalLMCollator
from ...collators.pairs import REJECTED
from ...collators.text import with_standard_chats
from ...errors import DataError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from ..model.forward import forward_parameters
from ..model.positions import context_length
from ..model.stock import why_not_stock
from ..prompting.media import for_model, require_media_is_read, with_media_fitted
from ..prompting.prompt import Prompt
from ..upstream.engine import unwrap
from .base import Collator, ModelInputs, TokenFormat
from .rows import prompt_row


@dataclass
class CausalFormat(TokenFormat):
    """
    Attributes:
        longest_opening: The most tokens of a plain text that serve as its prompt. It is never more than half.
    """

    longest_opening: int | None = None

    def default_collator(self) -> Collator:
        max_length = self.settings.max_length or context_length(unwrap(self.model))
        return for_model(CausalLMCollator(self.processing_class, max_length=max_length), self.model)

    def complete(self, batch: Batch) -> Batch:
        """Another collator's labels may be missing, or stand where nothing predicts them."""
        batch = dict(super().complete(batch))
        if (shifted := batch.pop("shift_labels", None)) is not None:
            batch["labels"] = nn.functional.pad(shifted[:, :-1], (1, 0), value=IGNORE_INDEX)
        if (labels := batch.get("labels", batch.get("input_ids"))) is None:
            raise DataError(f"The batch has {', '.join(map(repr, batch))}, but no 'input_ids' or 'labels'.")
        real = _real_positions(batch, labels)
        if labels.shape != real.shape:
            raise DataError(
                f"The labels have shape {tuple(labels.shape)} and the tokens {tuple(real.shape)}. Give a label for "
                "each token, with -100 where it isn't supervised."
            )
        return batch | {"labels": labels.masked_fill(~(real & (real.cumsum(1) > 1)), IGNORE_INDEX)}

    def scoring_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        # A forward that the user wrote may do anything with its labels. A stock one would only repeat our work.
        wants_labels = "labels" in forward_parameters(model) and why_not_stock(model) is not None
        batch = with_media_fitted(batch, model)
        return model, {name: value for name, value in batch.items() if name != "labels" or wants_labels}

    def generation_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        real = _real_positions(batch, batch["input_ids"]).cpu()
        lengths = torch.tensor([len(prompt) for prompt, _ in self.split_rows(batch)])
        whole = Prompt.of(self.conditions(model, batch) | {"attention_mask": real}, unwrap(model))
        return model, replace(whole, real=real & (real.cumsum(1) <= lengths[:, None])).padded("left").inputs()

    def collate_prompts(self, prompts: list[Any]) -> Batch:
        reader = self.processing_class or getattr(self.collator, "tokenizer", None)
        batch = for_model(CausalLMCollator(reader), self.model)(
            [_without_answer(prompt_row(prompt)) for prompt in prompts]
        )
        require_media_is_read(batch, self.model, reader)
        return {name: value for name, value in batch.items() if name != "labels"}

    def vocabulary_sizes(self) -> dict[str, int]:
        sizes = super().vocabulary_sizes()
        return sizes | ({REJECTED["input_ids"]: sizes["input_ids"]} if sizes else {})

    def references(self, batch: Batch) -> list[list[int]]:
        return [reference for _, reference in self.split_rows(batch)]

    def describe_prompts(self, batch: Batch) -> list[Any]:
        tokenizer = self.tokenizer
        return [prompt if tokenizer is None else tokenizer.decode(prompt) for prompt, _ in self.split_rows(batch)]

    def _decoded_prompts(self, batch: Batch) -> list[Any]:
        return self.decode([prompt for prompt, _ in self.split_rows(batch)])

    def split_rows(self, batch: Batch) -> list[tuple[list[int], list[int]]]:
        """Each row's prompt, and the last stretch of supervised tokens, which answers it."""
        ids = batch["input_ids"].cpu()
        real = _real_positions(batch, ids).cpu()
        labels = batch["labels"].cpu() if "labels" in batch else torch.full_like(ids, IGNORE_INDEX)
        prompts, pairs = batch.get("prompt", [None] * len(ids)), []
        for row in range(len(ids)):
            tokens, targets = ids[row, real[row]].tolist(), labels[row, real[row]].tolist()
            supervised = [place for place, label in enumerate(targets) if label != IGNORE_INDEX]
            start = stop = supervised[-1] + 1 if supervised else len(tokens)
            while start > 1 and targets[start - 1] != IGNORE_INDEX:
                start -= 1
            if start == 1 < stop and prompts[row] is None:
                start = min(stop // 2, self.longest_opening or stop)
            pairs.append((tokens[:start], targets[start:stop]))
        return pairs


def _real_positions(batch: Batch, like: Tensor) -> Tensor:
    mask: Tensor | None = batch.get("attention_mask")
    return mask.bool() if mask is not None and mask.ndim == 2 else torch.ones_like(like, dtype=torch.bool)


def _without_answer(row: Mapping[str, Any]) -> dict[str, Any]:
    answers = ("completion", "labels", "token_weights", "chosen", "rejected")
    row = {name: value for name, value in with_standard_chats(row).items() if value is not None and name not in answers}
    if "input_ids" in row:
        return row
    if messages := row.pop("messages", None):
        row["prompt"] = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    if (text := row.pop("text", None)) is not None:
        row.setdefault("prompt", text)
    return row
