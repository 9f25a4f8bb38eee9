"""GRPO, on token prompts or, where the data or the model has vectors, on embedding prompts."""

import os
from typing import Any

from torch import nn

from ... import trainers
from ...errors import SettingError
from ...models.prompted_files import MANIFEST
from ...models.prompted_lm import PromptedLM
from ..data import with_text_column
from ..models import has_file
from ..objects import entries, is_import_path
from .base import Source
from .embeds import EmbedsToText
from .language import TextGeneration


class Reinforcement(EmbedsToText):
    trainer_name, arguments_name = "EmbedsGRPOTrainer", "CustomGRPOConfig"

    def prepared(self, dataset: Any) -> Any:
        return with_text_column(super().prepared(dataset), "prompt", ["prompt_embeds"])

    def model(self, checkpoint: Source, for_training: bool) -> nn.Module:
        spec = self.settings.model
        has_vectors = (
            isinstance(spec, PromptedLM)
            or has_file(checkpoint or spec, MANIFEST)
            or self.config.values.get("prompt_encoder") is not None
            or self.vector_width() is not None
        )
        if self.settings.freeze_lm and not has_vectors:
            raise SettingError("`freeze_lm` trains a prompt encoder alone, and this model has none. Leave it out.")
        return (EmbedsToText if has_vectors else TextGeneration).model(self, checkpoint, for_training)

    def build(self, keywords: dict[str, Any]) -> Any:
        is_prompted = isinstance(keywords["model"], PromptedLM)
        del keywords["prompt_encoder"]
        if keywords["train_dataset"] is None and keywords["eval_dataset"] is None and not self._rewards():
            return self._writer(keywords["model"], keywords["processing_class"], keywords["args"])
        if not (rewards := self._rewards()):
            raise SettingError("The task 'grpo' needs `reward_funcs`, such as `rewards:correct` for rewards.py.")
        # TRL asks for a training set even to evaluate.
        data = self.known_data()
        keywords |= {"reward_funcs": rewards, "train_dataset": data if data is not None else self._placeholder()}
        keywords["args"].remove_unused_columns = False  # rewards read the other columns
        cls = trainers.EmbedsGRPOTrainer if is_prompted else trainers.CustomGRPOTrainer
        return self.trainer_class(cls)(**keywords)

    def prompt(self, row: Any, number: int, trainer: Any) -> Any:
        return (EmbedsToText if isinstance(trainer.model, PromptedLM) else TextGeneration).prompt(
            self, row, number, trainer
        )

    def _rewards(self) -> list[Any]:
        """Functions, or the names of reward models, which TRL loads."""
        return [
            name
            if isinstance(name, str) and not is_import_path(name) and ("/" in name or os.path.isdir(name))
            else self.builder.one(name, settings, {}, "reward_funcs")
            for name, settings in entries(self.config.values.get("reward_funcs"), "reward_funcs")
        ]

    def _placeholder(self) -> list[dict[str, str]]:
        return [{"prompt": "."}] * self.arguments.generation_batch_size

    def _writer(self, model: nn.Module, tokenizer: Any, args: Any) -> Any:
        """A supervised trainer around the policy, for its `generate`."""
        cls: Any = trainers.EmbedsTrainer if isinstance(model, PromptedLM) else trainers.CausalLMTrainer
        shared = ("output_dir", "per_device_eval_batch_size", "use_cpu", "ddp_backend", "seed", "bf16", "fp16")
        arguments = trainers.LossArguments(**{name: getattr(args, name) for name in shared})
        return cls(model=model, args=arguments, processing_class=tokenizer)
