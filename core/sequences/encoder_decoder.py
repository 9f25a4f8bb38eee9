"""Batches for an encoder-decoder, whose source and target may have different vocabularies."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...collators.encoder_decoder import TARGET_COLUMNS, EncoderDecoderCollator
from ...errors import DataError, SettingError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from ...models.boundary.probes import attempted, probing
from ..model.forward import call_forward, read_logits, transformers_models
from ..model.positions import context_length
from ..prompting.media import for_model, require_media_is_read, with_media_fitted
from ..prompting.prompt import Prompt, with_source_padded_right
from ..upstream.engine import shards_parameters, unwrap
from .base import Collator, ModelInputs, TokenFormat
from .encoder_cache import EncoderCache, why_not_cached
from .rows import prompt_row


@dataclass
class EncoderDecoderFormat(TokenFormat):
    given_target_tokenizer: Any = None
    encoder_cache: EncoderCache | None = None

    continues_prompt = False

    # ---- The data ----

    def default_collator(self) -> Collator:
        model: Any = unwrap(self.model)
        encoder = model.get_encoder() if hasattr(model, "get_encoder") else model
        encoder = next((module for module in encoder.modules() if isinstance(module, PreTrainedModel)), encoder)
        decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
        collator = EncoderDecoderCollator(
            self.processing_class or self.tokenizer,
            target_tokenizer=self.given_target_tokenizer,
            max_length=self.settings.max_length or context_length(encoder),
            max_target_length=self.settings.max_target_length or context_length(decoder),
            eos_token_id=self.settings.decoder_eos_token_id,
            decoder_start_token_id=self._start_token_id(),
        )
        return for_model(collator, self.model)

    def collate_prompts(self, prompts: list[Any]) -> Batch:
        collator = self.collator if isinstance(self.collator, EncoderDecoderCollator) else self.default_collator()
        answers = (*TARGET_COLUMNS, "labels", "token_weights")
        batch: Batch = collator(
            [{name: row[name] for name in row if name not in answers} for row in map(prompt_row, prompts)]
        )
        require_media_is_read(batch, self.model, getattr(collator, "tokenizer", None))
        return batch

    def describe_prompts(self, batch: Batch) -> list[Any]:
        if "input_ids" not in batch:
            return super().describe_prompts(batch)
        source = Prompt.of({name: batch.get(name) for name in ("input_ids", "attention_mask")})
        ids = [row[real].tolist() for row, real in zip(source.values.cpu(), source.real, strict=True)]
        return ids if self.tokenizer is None else [self.tokenizer.decode(row, skip_special_tokens=True) for row in ids]

    # ---- The model's inputs ----

    def scoring_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        if "labels" not in batch:
            raise DataError("The rows have no target. Give them 'completion', 'target' or 'labels'.")
        inputs = {name: value for name, value in with_media_fitted(batch, model).items() if name != "labels"}
        if "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = self._shifted(unwrap(model), batch["labels"])
        if "input_ids" in batch:
            inputs = with_source_padded_right(inputs)
            module: Any = unwrap(model)
            # A teacher has an encoder of its own.
            if self.encoder_cache and unwrap(model) is unwrap(self.model):
                # A callback may have unfrozen the encoder since the last batch.
                if reason := "the batch has token_type_ids" if "token_type_ids" in batch else self.why_not_cached():
                    self.encoder_cache.pass_over(reason)
                else:
                    source = inputs["input_ids"], inputs["attention_mask"]
                    inputs["encoder_outputs"] = self.encoder_cache(module.get_encoder(), *source)
        return model, inputs

    def run_with_labels(self, model: nn.Module, batch: Batch) -> Any:
        # What a probe computes mustn't be kept for training.
        return TokenFormat.run_with_labels(replace(self, encoder_cache=None), model, batch)

    def generation_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        inputs = self.conditions(model, batch)
        if not any(isinstance(value, Tensor) for value in inputs.values()):
            raise DataError(f"The batch has {', '.join(map(repr, batch))}, but no source that the model takes.")
        # As in `Seq2SeqTrainer`, these are the answer's opening, unless they are the labels shifted.
        if (opening := batch.get("decoder_input_ids")) is not None and "labels" not in batch:
            if (start := self._start_token_id()) is not None and (opening[:, 0] != start).all():
                opening = F.pad(opening, (1, 0), value=start)
            inputs["decoder_input_ids"] = opening
        return model, inputs

    def why_not_cached(self) -> str | None:
        if shards_parameters(self.accelerator, self.model):
            return "the parameters are sharded, so every process must run the encoder at every step"
        if not self.settings.keep_frozen_in_eval:
            return "keep_frozen_in_eval is off, so the encoder's dropout changes its outputs each time"
        return why_not_cached(unwrap(self.model))

    def _shifted(self, model: Any, labels: Tensor) -> Tensor:
        if self.settings.decoder_start_token_id is None and hasattr(model, "prepare_decoder_input_ids_from_labels"):
            # mBART's family starts from the row's own language code.
            shifted: Tensor = model.prepare_decoder_input_ids_from_labels(labels=labels)
            return shifted
        if (start := self._start_token_id()) is None:
            raise SettingError(
                f"{type(model).__name__} doesn't say which token its decoder starts from. Set "
                "decoder_start_token_id in EncoderDecoderArguments."
            )
        return F.pad(labels.masked_fill(labels == IGNORE_INDEX, start)[:, :-1], (1, 0), value=start)

    # ---- The decoder's vocabulary ----

    @property
    def target_tokenizer(self) -> Any:
        given = self.given_target_tokenizer
        return getattr(self.collator, "target_tokenizer", None) if given is None else given

    @property
    def output_tokenizer(self) -> Any:
        if self.target_tokenizer is not None or self.tokenizer is None:
            return self.target_tokenizer
        # The encoder's tokenizer would turn another vocabulary's ids into nonsense.
        size = self.tokenizer.vocab_size
        return self.tokenizer if self.vocabulary_sizes().get("labels", size) >= size else None

    def vocabulary_sizes(self) -> dict[str, int]:
        sizes = super().vocabulary_sizes()
        if "labels" in sizes or shards_parameters(self.accelerator, self.model):
            return sizes
        return sizes | ({"labels": width} if (width := _logit_width(unwrap(self.model))) else {})

    def generation_defaults(self) -> dict[str, Any]:
        defaults = super().generation_defaults()
        if (eos := self.settings.decoder_eos_token_id) is not None:
            defaults["eos_token_id"] = [eos]
            if self.output_tokenizer is None:
                defaults["pad_token_id"] = eos
        stated = getattr(getattr(self.model, "generation_config", None), "decoder_start_token_id", None)
        if stated is None or self.settings.decoder_start_token_id is not None:
            defaults["decoder_start_token_id"] = self._start_token_id()
        return defaults

    def decode(self, tokens: list[list[int]]) -> list[str]:
        tokens = [row[:-1] if row[-1:] == [self.settings.decoder_eos_token_id] else row for row in tokens]
        if self.output_tokenizer is None:
            return [" ".join(map(str, row)) for row in tokens]
        return super().decode(tokens)

    def _start_token_id(self) -> int | None:
        owners = (self.settings, getattr(self.model, "config", None), getattr(self.model, "generation_config", None))
        ids = [getattr(owner, "decoder_start_token_id", None) for owner in owners]
        ids.append(getattr(self.target_tokenizer, "bos_token_id", None))
        ids += [getattr(each.config, "decoder_start_token_id", None) for each in transformers_models(self.model)]
        return next((token for token in ids if token is not None), None)


def _logit_width(model: nn.Module) -> int | None:
    """A hand-built module has to be run on one token to tell. The answer holds until a parameter changes shape."""

    def probe() -> int:
        ids = torch.zeros(1, 1, dtype=torch.long, device=next(model.parameters()).device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "decoder_input_ids": ids}
        with probing(model, ids.device):
            return read_logits(call_forward(model, inputs)).shape[-1]

    # It may need more than that. A real fault will show on the first batch.
    return attempted(model, "width of the logits", probe, [parameter.shape for parameter in model.parameters()])
