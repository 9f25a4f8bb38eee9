"""The supervised trainer for prompts that hold vectors."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core.sequences.rows import prompt_row
from ..core.upstream.engine import unwrap
from ..errors import DataError
from ..losses.base import Batch
from ..losses.term import IGNORE_INDEX
from ..models.prompted_lm import PromptedLM
from .arguments import setting
from .language.arguments import LanguageArguments
from .language.trainer import LanguageTrainer, ModelInputs
from .prompted import PromptedTrainer, as_prompted, language_model, prompted_init
from .signatures import extends


@dataclass
class EmbedsArguments(LanguageArguments):
    """`TrainingArguments` with the settings of `EmbedsTrainer`."""

    max_length: int | None = setting(None, "Cut longer completions to this many tokens. Prompts are never cut.")


class EmbedsTrainer(PromptedTrainer, LanguageTrainer):
    """A `Trainer` that teaches a language model to answer prompts that hold vectors.

    Rows have `prompt_embeds`, a `prompt` or both, and a `completion`: see `EmbedsCollator`. `batch["labels"]` and the
    outputs that the loss receives cover the completion only. It takes `LossTrainer`'s arguments, and this:

    Args:
        prompt_encoder: A module from the vectors to the language model's embeddings. It joins the language model in
            `trainer.model`, a `PromptedLM`. Or override `embed_prompt`.
    """

    @extends(LanguageTrainer.__init__)
    def __init__(self, *args: Any, prompt_encoder: nn.Module | None = None, **kwargs: Any) -> None:
        given = inspect.signature(LanguageTrainer.__init__).bind(self, *args, **kwargs).arguments
        if given.get("model") is not None:
            given["model"] = as_prompted(given["model"], prompt_encoder)
        if given.get("model_init") is not None:
            given["model_init"] = prompted_init(given["model_init"], prompt_encoder)
        super().__init__(**{name: value for name, value in given.items() if name != "self"})

    def generate(self, prompts: Sequence[Any], **generation_kwargs: Any) -> list[str]:
        """The new text for each prompt, in batches of the evaluation batch size.

        Args:
            prompts: Rows like the data set's, or for each just its vectors, its text or its chat.
            **generation_kwargs: As for the model's `generate`. By default, up to 64 tokens are decoded greedily.
        """
        given = [prompts] if isinstance(prompts, str | Mapping) else prompts
        rows = [{**prompt_row(prompt, otherwise="prompt_embeds"), "completion": None} for prompt in given]
        with self._naming_rows(rows, "the prompts"):
            return super().generate(rows, **generation_kwargs)

    def _default_collator(self) -> Callable[[Any], Any]:
        return replace(self._embeds_collator(), max_length=self._language.max_length)

    def _reads_all_columns(self) -> bool:
        return True  # the prompt's columns are none of forward's

    def _room_after_prompt(self, batch: Batch) -> Tensor | int:
        return (batch["labels"] != IGNORE_INDEX).sum(dim=1) if "labels" in batch else 1

    def _scoring_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        if "labels" not in batch:
            raise DataError("The rows have no 'completion', so there is nothing to learn. Add or rename that column.")
        # A teacher that is a bare language model reads the student's prompt.
        is_prompted = isinstance(unwrap(model), PromptedLM)
        prompt, mask = self._embedded_prompt(
            model if is_prompted else self.model, batch, self._room_after_prompt(batch)
        )
        labels, table = batch["labels"], unwrap(model).get_input_embeddings()  # type: ignore[operator]
        completion = table(labels.clamp(min=0))
        return language_model(model), {
            "inputs_embeds": torch.cat([prompt, completion.to(prompt.dtype)], dim=1),
            "attention_mask": torch.cat([mask, (labels != IGNORE_INDEX).long()], dim=1),
        }

    def _generation_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        embeds, mask = self._embedded_prompt(model, batch, room=1)
        return language_model(model), {"inputs_embeds": embeds, "attention_mask": mask}
