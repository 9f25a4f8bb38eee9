"""The trainer for T5-like and hand-built encoder-decoders."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from ..core.fast.paths import FastPaths
from ..core.fast.report import Status
from ..core.model.forward import forward_parameters
from ..core.objective.evaluation import Evaluation, Request
from ..core.scoring.scorer import Scorer
from ..core.sequences.base import WEIGHT_COLUMNS, Collator, new_scorer
from ..core.sequences.encoder_cache import EncoderCache
from ..core.sequences.encoder_decoder import EncoderDecoderFormat
from ..core.sequences.evaluation import TokenEvaluation
from ..core.settings import ArgsWithDefaults, setting
from ..core.signatures import extends, overrides
from ..core.upstream.engine import unwrap
from ..errors import ModelError, SettingError
from ..losses.base import Batch
from ..losses.term import Terms
from .arguments import LanguageArguments
from .loss import LossTrainer


@dataclass
class EncoderDecoderArguments(LanguageArguments):
    """`TrainingArguments` with the settings of `EncoderDecoderTrainer`."""

    max_length: int | None = setting(None, "Cut longer sources to this many tokens. By default, the encoder's context.")
    max_target_length: int | None = setting(None, "The same for targets. By default, the decoder's context.")
    decoder_start_token_id: int | None = setting(None, "The decoder's first input, where no config gives it.")
    decoder_eos_token_id: int | None = setting(None, "The token that ends a target, where no tokenizer gives it.")
    encoder_cache_gb: float = setting(0.0, "Keep this much of a frozen encoder's outputs, so later epochs skip it.")


class EncoderDecoderTrainer(LossTrainer):
    """A `Trainer` for an encoder-decoder with a loss of your own. The default is the token mean of the NLL.

    The model is one of transformers', or any module whose `forward(input_ids, attention_mask, decoder_input_ids)`
    returns logits. It takes `LossTrainer`'s arguments, and this:

    Args:
        target_tokenizer: The decoder's tokenizer, where it has a vocabulary of its own.
    """

    _settings = ArgsWithDefaults(EncoderDecoderArguments)
    _token_labels = "required"
    _extra_columns = WEIGHT_COLUMNS
    _encoder_cache: EncoderCache | None = None

    @extends(LossTrainer.__init__)
    def __init__(self, *args: Any, target_tokenizer: Any = None, **kwargs: Any) -> None:
        self.target_tokenizer = target_tokenizer
        super().__init__(*args, **kwargs)
        parameters = forward_parameters(self.model)
        if "decoder_input_ids" not in parameters and not overrides(self, "run_model"):
            raise ModelError(
                f"{type(unwrap(self.model)).__name__}.forward takes ({', '.join(parameters)}), but an encoder-decoder "
                "takes (input_ids, attention_mask, decoder_input_ids). For a decoder-only model, use CausalLMTrainer."
            )
        if (budget := self._settings.encoder_cache_gb) < 0:
            raise SettingError(f"encoder_cache_gb is {budget}. Give a positive size, or 0 for no cache.")
        if budget and (reason := self._format.why_not_cached()):
            raise SettingError(f"encoder_cache_gb is set, but {reason}. Change that, or set encoder_cache_gb=0.")
        self._encoder_cache = EncoderCache(int(budget * 1e9)) if budget else None

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Shift `batch["labels"]` into the decoder, and score them. The result is as in `CausalLMTrainer`."""
        return self._format.score(model, batch, check=self._checks_next_batch)

    def generate(self, prompts: Sequence[Any], **generation_kwargs: Any) -> list[str]:
        """The target text for each source, in batches of the evaluation batch size.

        Args:
            prompts: Strings, token ids, or rows like the data set's.
            **generation_kwargs: As for the model's `generate`. By default, up to 64 tokens are decoded greedily.
        """
        return self._format.generate(prompts, self._to_device, generation_kwargs)

    def fast_path_report(self) -> dict[str, Status]:
        """For each fast path, whether it was `on` when it was last needed, and if not, the `reason`."""
        return dict(self._scorer.paths.report.statuses)

    @property
    def _format(self) -> EncoderDecoderFormat:
        parts = self.model, self.processing_class, self.data_collator, self._settings, self.accelerator, self._scorer
        return EncoderDecoderFormat(*parts, self.target_tokenizer, self._encoder_cache)

    @cached_property
    def _scorer(self) -> Scorer:
        return new_scorer(self._settings, self._is_sharded)

    @property
    def _fast_paths(self) -> FastPaths:
        return self._scorer.paths

    def _default_collator(self) -> Collator:
        return self._format.default_collator()

    def _complete_batch(self, batch: Any) -> Batch:
        return self._format.complete(batch)

    def _default_terms(self, outputs: Any, batch: Batch) -> Terms:
        return self._format.default_terms(outputs, batch)

    def _new_evaluation(self, request: Request) -> Evaluation:
        return TokenEvaluation(request, self._format, self.state.global_step)

    def _save_model_files(self, folder: Path, state_dict: dict[str, Any] | None) -> dict[str, Any] | None:
        if (tokenizer := self._format.target_tokenizer) is not None:
            tokenizer.save_pretrained(folder / "target_tokenizer")
        return state_dict
