"""Batches whose prompts hold vectors, and whose labels are the completion alone."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ...collators.embeds import WHOLE_COMPLETION
from ...collators.media import MEDIA_COLUMNS
from ...errors import DataError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from ...models.embeds_as_ids import keep_token_meaning
from ...models.prompted_lm import PromptedLM
from ..prompting.prompt import Prompt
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

    def complete(self, batch: Batch) -> Batch:
        # A slot or an override may read these, so they need no processor.
        media = {name: batch[name] for name in MEDIA_COLUMNS if name in batch}
        return {**super().complete({name: value for name, value in batch.items() if name not in media}), **media}

    def scoring_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        if "labels" not in batch:
            raise DataError("The rows have no 'completion', so there is nothing to learn. Add or rename that column.")
        tokens = batch.get(WHOLE_COMPLETION, batch["labels"])
        real = tokens != IGNORE_INDEX
        # A teacher that is a bare language model reads the student's prompt.
        prompted = model if isinstance(unwrap(model), PromptedLM) else self.model
        prompt = Prompt.of(self.embedder(prompted, batch, room=real.sum(dim=1)))
        if prompted is not model:
            keep_token_meaning(unwrap(model), prompt.conditions)
        return language_model(model), prompt.scoring_inputs(unwrap(model), tokens.clamp(min=0), real)

    def generation_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        return language_model(model), self.embedder(model, batch)
