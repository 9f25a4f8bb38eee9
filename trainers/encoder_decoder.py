"""The trainer for T5-like and hand-built encoder-decoders."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..collators.encoder_decoder import SOURCE_COLUMNS, EncoderDecoderCollator
from ..core.batches import call_forward, forward_parameters
from ..core.modes import evaluating
from ..core.positions import context_length
from ..core.sampling.forward import padded_right
from ..core.scoring.outputs import read_logits
from ..core.sequences.encoder_cache import EncoderCache, why_not_cached
from ..core.sequences.rows import prompt_row
from ..core.upstream.engine import shards_parameters, unwrap
from ..errors import DataError, ModelError, SettingError
from ..losses.base import Batch
from ..losses.term import IGNORE_INDEX
from .arguments import setting, with_defaults
from .language.arguments import LanguageArguments
from .language.trainer import LanguageTrainer, ModelInputs
from .signatures import extends

logger = logging.getLogger(__name__)


@dataclass
class EncoderDecoderArguments(LanguageArguments):
    """`TrainingArguments` with the settings of `EncoderDecoderTrainer`."""

    max_length: int | None = setting(None, "Cut longer sources to this many tokens. By default, the encoder's context.")
    max_target_length: int | None = setting(None, "The same for targets. By default, the decoder's context.")
    decoder_start_token_id: int | None = setting(None, "The decoder's first input, where no config gives it.")
    decoder_eos_token_id: int | None = setting(None, "The token that ends a target, where no tokenizer gives it.")
    encoder_cache_gb: float = setting(0.0, "Keep this much of a frozen encoder's outputs, so later epochs skip it.")


class EncoderDecoderTrainer(LanguageTrainer):
    """A `Trainer` for an encoder-decoder with a loss of your own. The default is the token mean of the NLL.

    The model is one of transformers', or any module whose `forward(input_ids, attention_mask, decoder_input_ids)`
    returns logits. It takes `LossTrainer`'s arguments, and this:

    Args:
        target_tokenizer: The decoder's tokenizer, where it has a vocabulary of its own.
    """

    _continues_prompt = False

    @extends(LanguageTrainer.__init__)
    def __init__(self, *args: Any, target_tokenizer: Any = None, **kwargs: Any) -> None:
        self.target_tokenizer = target_tokenizer
        super().__init__(*args, **kwargs)
        parameters = forward_parameters(self.model)
        if "decoder_input_ids" not in parameters and not self._overrides("run_model"):
            raise ModelError(
                f"{type(unwrap(self.model)).__name__}.forward takes ({', '.join(parameters)}), but an encoder-decoder "
                "takes (input_ids, attention_mask, decoder_input_ids). For a decoder-only model, use CausalLMTrainer."
            )
        if (budget := self._settings.encoder_cache_gb) < 0:
            raise SettingError(f"encoder_cache_gb is {budget}. Give a positive size, or 0 for no cache.")
        self._encoder_cache = EncoderCache(int(budget * 1e9)) if budget else None
        if budget and (reason := self._why_not_cached()):
            raise SettingError(f"encoder_cache_gb is set, but {reason}. Change that, or set encoder_cache_gb=0.")

    @property
    def _settings(self) -> EncoderDecoderArguments:
        return with_defaults(self.args, EncoderDecoderArguments)

    # ---- The data ----

    def _default_collator(self) -> Callable[[Any], Any]:
        return EncoderDecoderCollator(
            super()._output_tokenizer(),
            target_tokenizer=self.target_tokenizer,
            max_length=self._max_length(),
            max_target_length=self._settings.max_target_length or self._decoder_context(),
            eos_token_id=self._settings.decoder_eos_token_id,
        )

    def _max_length(self) -> int | None:
        model: Any = unwrap(self.model)
        encoder = model.get_encoder() if hasattr(model, "get_encoder") else model
        stock = next((module for module in encoder.modules() if isinstance(module, PreTrainedModel)), encoder)
        return self._settings.max_length or context_length(stock)

    def _decoder_context(self) -> int | None:
        model: Any = unwrap(self.model)
        return context_length(model.get_decoder() if hasattr(model, "get_decoder") else model)

    def _collate_prompts(self, prompts: list[Any]) -> Batch:
        collator = self.data_collator
        collator = collator if isinstance(collator, EncoderDecoderCollator) else self._default_collator()
        sources = (*SOURCE_COLUMNS, "input_ids", "attention_mask")
        rows = map(prompt_row, prompts)
        batch: Batch = collator([{name: row[name] for name in sources if name in row} for row in rows])
        return batch

    def _describe_prompts(self, batch: Batch) -> list[Any]:
        tokenizer = super()._output_tokenizer()
        ids = [row[real.bool()].tolist() for row, real in zip(*self._source(batch).values(), strict=True)]
        return ids if tokenizer is None else [tokenizer.decode(row, skip_special_tokens=True) for row in ids]

    # ---- The model's inputs ----

    def _scoring_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        if "labels" not in batch:
            raise DataError("The rows have no target. Give them 'completion', 'target' or 'labels'.")
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        if "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = self._shifted(unwrap(model), batch["labels"])
        if "input_ids" in batch:
            inputs |= self._source(batch)
            # A teacher has an encoder of its own.
            if self._encoder_cache and unwrap(model) is unwrap(self.model):
                inputs |= self._cached_encoder_outputs(inputs)
        return model, inputs

    def _generation_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        if "input_ids" not in batch:
            raise DataError(f"Generation starts from input_ids, but the batch has {', '.join(map(repr, batch))}.")
        return model, self._source(batch)

    def _source(self, batch: Batch) -> dict[str, Tensor]:
        """Right-padded, because an encoder with absolute positions counts them from the first column."""
        ids = batch["input_ids"]
        ids, mask = padded_right(ids, batch.get("attention_mask", torch.ones_like(ids)))
        return {"input_ids": ids, "attention_mask": mask}

    def _shifted(self, model: Any, labels: Tensor) -> Tensor:
        start = self._start_token_id()
        if self._settings.decoder_start_token_id is None and hasattr(model, "prepare_decoder_input_ids_from_labels"):
            # mBART's family starts from the row's own language code.
            shifted: Tensor = model.prepare_decoder_input_ids_from_labels(labels=labels)
            return shifted
        if start is None:
            raise SettingError(
                f"{type(model).__name__} doesn't say which token its decoder starts from. Set "
                "decoder_start_token_id in EncoderDecoderArguments."
            )
        return F.pad(labels.masked_fill(labels == IGNORE_INDEX, start)[:, :-1], (1, 0), value=start)

    def _cached_encoder_outputs(self, inputs: Batch) -> dict[str, Any]:
        assert self._encoder_cache is not None
        # A callback may have unfrozen the encoder since.
        reason = "the batch has token_type_ids" if "token_type_ids" in inputs else self._why_not_cached()
        if reason:
            logger.warning(f"The encoder's outputs are no longer cached, because {reason}.")
            self._encoder_cache = None
            return {}
        model: Any = unwrap(self.model)
        with self.accelerator.autocast():
            outputs = self._encoder_cache(model.get_encoder(), inputs["input_ids"], inputs["attention_mask"])
        return {"encoder_outputs": outputs}

    def _why_not_cached(self) -> str | None:
        if shards_parameters(self):
            return "the parameters are sharded, so every process must run the encoder at every step"
        if not self._settings.keep_frozen_in_eval:
            return "keep_frozen_in_eval is off, so the encoder's dropout changes its outputs each time"
        return why_not_cached(unwrap(self.model))

    # ---- The decoder's vocabulary ----

    def _start_token_id(self) -> int | None:
        owners = (self._settings, getattr(self.model, "config", None), getattr(self.model, "generation_config", None))
        ids = [getattr(owner, "decoder_start_token_id", None) for owner in owners]
        ids.append(getattr(self._own_target_tokenizer(), "bos_token_id", None))
        return next((token for token in ids if token is not None), None)

    def _own_target_tokenizer(self) -> Any:
        given = self.target_tokenizer
        return getattr(self.data_collator, "target_tokenizer", None) if given is None else given

    def _output_tokenizer(self) -> Any:
        if (own := self._own_target_tokenizer()) is not None:
            return own
        shared = super()._output_tokenizer()
        # The encoder's tokenizer would turn another vocabulary's ids into nonsense.
        fits = shared is not None and (self._num_target_tokens or shared.vocab_size) >= shared.vocab_size
        return shared if fits else None

    @cached_property
    def _num_target_tokens(self) -> int | None:
        """The width of the logits. A hand-built module has to be run on one token to tell."""
        model = unwrap(self.model)
        if (stated := super()._vocabulary_sizes().get("labels")) or shards_parameters(self):
            return stated
        ids = torch.zeros(1, 1, dtype=torch.long, device=next(model.parameters()).device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "decoder_input_ids": ids}
        try:
            with torch.no_grad(), evaluating(model):
                return read_logits(call_forward(model, inputs)).shape[-1]
        except (RuntimeError, ValueError, IndexError, TypeError):
            return None  # it needs more than that; a real fault will show on the first batch

    def _vocabulary_sizes(self) -> dict[str, int]:
        return super()._vocabulary_sizes() | ({"labels": self._num_target_tokens} if self._num_target_tokens else {})

    def _generation_defaults(self) -> dict[str, Any]:
        defaults = super()._generation_defaults()
        if (eos := self._settings.decoder_eos_token_id) is not None:
            defaults["eos_token_id"] = [eos]
            if self._output_tokenizer() is None:
                defaults["pad_token_id"] = eos
        stated = getattr(getattr(self.model, "generation_config", None), "decoder_start_token_id", None)
        if stated is None or self._settings.decoder_start_token_id is not None:
            defaults["decoder_start_token_id"] = self._start_token_id()
        return defaults

    def _decode(self, tokens: list[list[int]]) -> list[str]:
        eos = self._settings.decoder_eos_token_id
        tokens = [row[:-1] if row[-1:] == [eos] else row for row in tokens]
        if self._output_tokenizer() is None:
            return [" ".join(map(str, row)) for row in tokens]
        return super()._decode(tokens)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save and (tokenizer := self._own_target_tokenizer()) is not None:
            tokenizer.save_pretrained(f"{output_dir or self.args.output_dir}/target_tokenizer")
