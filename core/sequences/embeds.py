"""Batches whose prompts hold vectors, and whose labels are the completion alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...errors import DataError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from ...models.embeds_as_ids import keep_token_meaning
from ...models.prompted_lm import PromptedLM
from ..upstream.engine import unwrap
from .base import Collator, ModelInputs, TokenFormat
from .prompts import PromptEmbedder, language_model


@dataclass
class EmbedsFormat(TokenFormat):
    embedder: PromptEmbedder

    def default_collator(self) -> Collator:
        return self.embedder.collator(self.processing_class, self.settings.max_length)

    def collate_prompts(self, prompts: list[Any]) -> Batch:
        batch: Batch = self.collator(prompts)
        return batch

    def scoring_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        if "labels" not in batch:
            raise DataError("The rows have no 'completion', so there is nothing to learn. Add or rename that column.")
        labels, real = batch["labels"], batch["labels"] != IGNORE_INDEX
        # A teacher that is a bare language model reads the student's prompt.
        prompted = model
        if not isinstance(unwrap(model), PromptedLM):
            prompted = self.model
            keep_token_meaning(unwrap(model))
        prompt, mask = self.embedder(prompted, batch, room=real.sum(dim=1))
        completion = unwrap(model).get_input_embeddings()(labels.clamp(min=0))  # type: ignore[operator]
        return language_model(model), {
            "inputs_embeds": torch.cat([prompt, completion.to(prompt.dtype)], dim=1),
            "attention_mask": torch.cat([mask, real.long()], dim=1),
        }

    def generation_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        embeds, mask = self.embedder(model, batch)
        return language_model(model), {"inputs_embeds": embeds, "attention_mask": mask}
