"""The trainer for decoder-only language models."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..collators.causal_lm import CausalLMCollator
from ..collators.columns import pad
from ..core.batches import forward_parameters
from ..core.scoring.stock import why_not_stock
from ..core.sequences.rows import prompt_row
from ..errors import DataError
from ..losses.base import Batch
from ..losses.term import IGNORE_INDEX, Terms
from .language.arguments import LanguageArguments
from .language.trainer import LanguageTrainer, ModelInputs

logger = logging.getLogger(__name__)


@dataclass
class CausalLMArguments(LanguageArguments):
    """`TrainingArguments` with the settings of `CausalLMTrainer`."""


class CausalLMTrainer(LanguageTrainer):
    """A `Trainer` for a decoder-only language model with a loss of your own. The default is the token mean of the NLL.

    In `loss_terms(outputs, batch)` or `loss=`, `outputs.log_probs[b, t]` is the log-probability of
    `batch["labels"][b, t]`, so there is nothing to shift. A stock model runs without padding, and never holds the
    logits of a whole batch.
    """

    _compared_own_loss = False

    def _default_collator(self) -> Callable[[Any], Any]:
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        return CausalLMCollator(tokenizer, max_length=self._max_length())

    def _complete_batch(self, batch: Batch) -> Batch:
        """Another collator's labels may be missing, or stand where nothing predicts them."""
        tokens = batch.get("input_ids")
        if (labels := batch.get("labels", tokens)) is None:
            raise DataError(f"The batch has {', '.join(map(repr, batch))}, but no 'input_ids' or 'labels'.")
        mask = batch.get("attention_mask")
        real = mask.bool() if mask is not None and mask.ndim == 2 else torch.ones_like(labels, dtype=torch.bool)
        if labels.shape != real.shape:
            raise DataError(
                f"The labels have shape {tuple(labels.shape)} and the tokens {tuple(real.shape)}. Give a label for "
                "each token, with -100 where it isn't supervised."
            )
        predicted = real & (real.cumsum(1) > 1)
        return super()._complete_batch({**batch, "labels": labels.masked_fill(~predicted, IGNORE_INDEX)})

    def _scoring_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        # A forward that the user wrote may do anything with its labels. A stock one would only repeat our work.
        wants_labels = "labels" in forward_parameters(model) and why_not_stock(model) is not None
        return model, {name: value for name, value in batch.items() if name != "labels" or wants_labels}

    def _default_terms(self, outputs: Any, batch: Batch) -> Terms:
        if not self._compared_own_loss and isinstance(own := getattr(outputs, "loss", None), Tensor):
            self._compared_own_loss = True
            nll = -outputs.log_probs.sum() / (batch["labels"] != IGNORE_INDEX).sum()
            if outputs.aux_loss is None and ((own.mean() - nll).abs() > 0.01 * nll):
                logger.warning(
                    "The model returns a loss that isn't the NLL, but CausalLMTrainer trains on the NLL. To train on "
                    "the model's own, pass loss=lambda outputs, batch: outputs.loss."
                )
        return super()._default_terms(outputs, batch)

    def _collate_prompts(self, prompts: list[Any]) -> Batch:
        batch = CausalLMCollator(self._output_tokenizer())([_without_answer(prompt_row(prompt)) for prompt in prompts])
        return {name: batch[name] for name in ("input_ids", "attention_mask")}

    def _generation_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        prompts = [torch.tensor(prompt) for prompt, _ in self._split_rows(batch)]
        inputs = {"input_ids": prompts, "attention_mask": [torch.ones_like(prompt) for prompt in prompts]}
        return model, {name: pad(rows, 0, "left").to(self.args.device) for name, rows in inputs.items()}

    def _references(self, batch: Batch) -> list[list[int]]:
        return [reference for _, reference in self._split_rows(batch)]

    def _describe_prompts(self, batch: Batch) -> list[Any]:
        tokenizer = self._output_tokenizer()
        return [prompt if tokenizer is None else tokenizer.decode(prompt) for prompt, _ in self._split_rows(batch)]

    def _split_rows(self, batch: Batch) -> list[tuple[list[int], list[int]]]:
        """Each row's prompt, and the last stretch of supervised tokens, which answers it."""
        ids = batch["input_ids"].cpu()
        real = batch["attention_mask"].bool().cpu() if "attention_mask" in batch else torch.ones_like(ids).bool()
        labels = batch["labels"].cpu() if "labels" in batch else torch.full_like(ids, IGNORE_INDEX)
        prompts, pairs = batch.get("prompt", [None] * len(ids)), []
        for row in range(len(ids)):
            tokens, targets = ids[row, real[row]].tolist(), labels[row, real[row]].tolist()
            supervised = [place for place, label in enumerate(targets) if label != IGNORE_INDEX]
            start = stop = supervised[-1] + 1 if supervised else len(tokens)
            while start > 1 and targets[start - 1] != IGNORE_INDEX:
                start -= 1
            if start == 1 < stop and prompts[row] is None:
                start = self._opening_length(stop)
            pairs.append((tokens[:start], targets[start:stop]))
        return pairs

    def _opening_length(self, length: int) -> int:
        """How much of a plain text serves as its prompt."""
        return length // 2


def _without_answer(row: Mapping[str, Any]) -> dict[str, Any]:
    if row.get("input_ids") is not None:
        return {name: row.get(name) for name in ("input_ids", "attention_mask")}
    if messages := row.get("messages"):
        prompt = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        return {"prompt": prompt, "tools": row.get("tools")}
    prompt = row["prompt"] if row.get("prompt") is not None else row.get("text")
    return dict(row) if prompt is None else {"prompt": prompt, "tools": row.get("tools")}
