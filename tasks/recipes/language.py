"""The tasks that write text."""

import traceback
from collections.abc import Mapping
from typing import Any, ClassVar

from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

from ... import trainers
from ...errors import DataError, SettingError
from ..data import names_a_file, with_text_column
from ..names import require_known
from .base import Recipe, Source

_FOR_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"}


class TextRecipe(Recipe):
    """A task with a tokenizer, in which a string is a text unless it names a data file."""

    takes: ClassVar[tuple[str, ...]] = ("tokenizer",)

    def processor(self, checkpoint: Source, model: Any) -> Any:
        return self.tokenizer(checkpoint, model)

    def is_path(self, input_data: Any) -> bool:
        return names_a_file(input_data)

    def rows(self, input_data: Any, trainer: Any) -> Any:
        if isinstance(input_data, str):
            return [input_data]
        if getattr(getattr(input_data, "dtype", None), "kind", "") in ("U", "O"):
            return input_data.reshape(-1).tolist()
        return super().rows(input_data, trainer)


class TextGeneration(TextRecipe):
    trainer_name, arguments_name = "CausalLMTrainer", "CausalLMArguments"
    auto_class: ClassVar[Any] = AutoModelForCausalLM
    peft_task = "CAUSAL_LM"

    def classes(self) -> tuple[Any, Any]:
        if self.config.values.get("text_loss") is not None and self.trainer_name == "CausalLMTrainer":
            return trainers.TextLossTrainer, trainers.TextLossArguments
        return super().classes()

    def prepared(self, dataset: Any) -> Any:
        return with_text_column(dataset, "text", ["prompt", "messages", "input_ids"])

    def rows(self, input_data: Any, trainer: Any) -> Any:
        is_chat = isinstance(input_data, list) and isinstance(input_data[0], Mapping) and "role" in input_data[0]
        return [input_data] if is_chat else super().rows(input_data, trainer)

    def predict(self, trainer: Any, rows: Any, **keywords: Any) -> dict[str, Any]:
        known = [*vars(GenerationConfig()), "generation_config", "logits_processor", "stopping_criteria"]
        require_known(keywords, [*known, "prefix_allowed_tokens_fn"], "`generate`")
        has_config = keywords.get("generation_config") or getattr(trainer.args, "generation_config", None)
        if (unused := sorted(keywords.keys() & _FOR_SAMPLING)) and "do_sample" not in keywords and not has_config:
            raise SettingError(f"`{unused[0]}` has no effect on greedy decoding. Set `do_sample`, or leave it out.")
        prompts = [self.prompt(row, number, trainer) for number, row in enumerate(rows)]
        try:
            return {"predictions": trainer.generate(prompts, **keywords)}
        except ValueError as error:
            # The generation package raises this for its settings. An error from the model itself passes through.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if frame.f_globals["__name__"].startswith("transformers.generation."):
                raise SettingError(str(error)) from error
            raise

    def prompt(self, row: Any, number: int, trainer: Any) -> Any:
        if isinstance(row, Mapping):
            return row.get("features", row)  # from a `.npy` file
        row = row.tolist() if hasattr(row, "tolist") else row
        if not isinstance(row, str | list):
            raise DataError(f"Row {number} is {row!r:.60}, but must be a text, a chat or token ids.")
        return row


class TextToText(TextGeneration):
    trainer_name, arguments_name = "EncoderDecoderTrainer", "EncoderDecoderArguments"
    auto_class = AutoModelForSeq2SeqLM
    peft_task = "SEQ_2_SEQ_LM"

    def prepared(self, dataset: Any) -> Any:
        return with_text_column(dataset, "prompt", ["source", "input_ids"])
