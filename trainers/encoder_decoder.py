"""The trainer for T5-like and hand-built encoder-decoders."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ..core.model.forward import forward_parameters
from ..core.sequences.encoder_cache import EncoderCache
from ..core.sequences.encoder_decoder import EncoderDecoderFormat
from ..core.settings import ArgsWithDefaults, OwnState, setting
from ..core.signatures import extends, overrides
from ..core.upstream.engine import unwrap
from ..errors import ModelError, SettingError
from ..losses.base import Batch
from .arguments import LanguageArguments
from .hooked_batches import LossState
from .hooked_tokens import HookedTokenTrainer
from .loss import LossTrainer


@dataclass
class EncoderDecoderArguments(LanguageArguments):
    """`TrainingArguments` with the settings of `EncoderDecoderTrainer`."""

    max_length: int | None = setting(None, "Cut longer sources to this many tokens. By default, the encoder's context.")
    max_target_length: int | None = setting(None, "The same for targets. By default, the decoder's context.")
    decoder_start_token_id: int | None = setting(None, "The decoder's first input, where no config gives it.")
    decoder_eos_token_id: int | None = setting(None, "The token that ends a target, where no tokenizer gives it.")
    encoder_cache_gb: float = setting(0.0, "Keep this much of a frozen encoder's outputs, so later epochs skip it.")


@dataclass
class EncoderDecoderState(LossState):
    encoder_cache: EncoderCache | None = None


class EncoderDecoderTrainer(HookedTokenTrainer):
    """A `Trainer` for an encoder-decoder with a loss of your own. The default is the token mean of the NLL.

    The model is one of transformers', or any module whose `forward(input_ids, attention_mask, decoder_input_ids)`
    returns logits. It takes `LossTrainer`'s arguments, and this:

    Args:
        target_tokenizer: The decoder's tokenizer, where it has a vocabulary of its own.
    """

    _settings = ArgsWithDefaults(EncoderDecoderArguments)
    _ours = OwnState(EncoderDecoderState)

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
        if budget and (reason := self._token_format.why_not_cached()):
            raise SettingError(f"encoder_cache_gb is set, but {reason}. Change that, or set encoder_cache_gb=0.")
        self._ours.encoder_cache = EncoderCache(int(budget * 1e9)) if budget else None

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Shift `batch["labels"]` into the decoder, and score them. The result is as in `CausalLMTrainer`."""
        return self._token_format.score(model, batch, self._ours.checks_next_batch, not self._has_own_terms())

    def generate(self, prompts: Sequence[Any], **generation_kwargs: Any) -> list[str]:
        """The target text for each source, in batches of the evaluation batch size.

        Args:
            prompts: Strings, token ids, or rows like the data set's.
            **generation_kwargs: As for the model's `generate`. By default, up to 64 tokens are decoded greedily.
        """
        return self._token_format.generate(prompts, self._to_device, generation_kwargs)

    @property
    def _token_format(self) -> EncoderDecoderFormat:
        return EncoderDecoderFormat(*self._format_parts(), self.target_tokenizer, self._ours.encoder_cache)

    def _save_model_files(self, folder: Path, state_dict: dict[str, Any] | None) -> dict[str, Any] | None:
        if (tokenizer := self._token_format.target_tokenizer) is not None:
            tokenizer.save_pretrained(folder / "target_tokenizer")
        return state_dict
