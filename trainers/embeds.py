"""The supervised trainer for prompts that hold vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..core.checks.rows import naming_rows
from ..core.sequences.embeds import EmbedsFormat
from ..core.sequences.prompts import PromptEmbedder, as_prompted, prompted_init
from ..core.sequences.rows import prompt_row
from ..core.settings import ArgsWithDefaults, setting
from ..core.signatures import by_name, extends, overrides
from ..losses.term import IGNORE_INDEX
from ..models.prompt_slots import Encoders
from ..models.prompted_lm import PromptedLM
from .arguments import LanguageArguments
from .causal_lm import CausalLMTrainer


@dataclass
class EmbedsArguments(LanguageArguments):
    """`TrainingArguments` with the settings of `EmbedsTrainer`."""

    max_length: int | None = setting(None, "Cut longer completions to this many tokens. Prompts are never cut.")


class EmbedsTrainer(CausalLMTrainer):
    """A `Trainer` that teaches a language model to answer prompts that hold vectors.

    Rows have `prompt_embeds`, a `prompt` or both, and a `completion`: see `EmbedsCollator`. `batch["labels"]` and the
    outputs that the loss receives cover the completion only. It takes `LossTrainer`'s arguments, and this:

    Args:
        prompt_encoder: A module from the vectors to the language model's embeddings. It joins the language model in
            `trainer.model`, a `PromptedLM`. A dict gives each `<embeds:name>` its own. Or override `embed_prompt`.
    """

    _settings = ArgsWithDefaults(EmbedsArguments)

    @extends(CausalLMTrainer.__init__)
    def __init__(self, *args: Any, prompt_encoder: Encoders | None = None, **kwargs: Any) -> None:
        given = by_name(CausalLMTrainer.__init__, *args, **kwargs)
        if given.get("model") is not None:
            given["model"] = as_prompted(given["model"], prompt_encoder)
        if given.get("model_init") is not None:
            given["model_init"] = prompted_init(given["model_init"], prompt_encoder)
        super().__init__(**given)

    def embed_prompt(self, model: PromptedLM, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """The prompts of a batch as `(inputs_embeds, attention_mask)`, shaped `(B, T, hidden)` and `(B, T)`.

        Override it to build them your own way, with padding on any side. Use the parameters of `model`:
        `model.prompt_encoder` and `model.lm`. `batch` is `EmbedsCollator`'s, with the data set's other columns.
        """
        return model.embed_prompt(batch)

    def generate(self, prompts: Sequence[Any], **generation_kwargs: Any) -> list[str]:
        """The new text for each prompt, in batches of the evaluation batch size.

        Args:
            prompts: Rows like the data set's, or for each just its vectors, its text or its chat.
            **generation_kwargs: As for the model's `generate`. By default, up to 64 tokens are decoded greedily.
        """
        given = [prompts] if isinstance(prompts, str | Mapping) else prompts
        rows = [{**prompt_row(prompt, otherwise="prompt_embeds"), "completion": None} for prompt in given]
        with naming_rows(rows, "the prompts", self._check_rows):
            return super().generate(rows, **generation_kwargs)

    @property
    def _embedder(self) -> PromptEmbedder:
        return PromptEmbedder(self.model, self.embed_prompt, overrides(self, "embed_prompt"), self.accelerator)

    @property
    def _token_format(self) -> EmbedsFormat:
        return EmbedsFormat(*self._format_parts(), self._embedder)

    def _reads_all_columns(self) -> bool:
        return True  # The prompt's columns are no arguments of `forward`.

    def _check_rows(self, rows: list[Any]) -> None:
        batch = self._to_device(dict(self._complete_batch(self.data_collator(rows))))
        self._embedder.check_batch(batch, (batch["labels"] != IGNORE_INDEX).sum(dim=1) if "labels" in batch else 1)

    def _begin_run(self, resumed_from: Path | None) -> None:
        super()._begin_run(resumed_from)
        self._embedder.begin_training(self.train_dataset if self._settings.run_checks else None, self.data_collator)

    def _save_model_files(self, folder: Path, state_dict: dict[str, Any] | None) -> dict[str, Any]:
        return self._embedder.save(folder, state_dict)
