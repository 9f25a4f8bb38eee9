"""The tokens that an encoder-decoder's decoder starts from."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ...errors import SettingError
from ..batches import count_rows
from ..model.forward import is_encoder_decoder, transformers_models
from ..upstream.generation import whisper_opening, writes_own_opening
from .prompt import DECODER_IDS, Prompt, with_source_padded_right

WHISPER_OPTIONS = ("language", "task")


def prompt_for(
    model: nn.Module, inputs: Mapping[str, Any], config: GenerationConfig, options: Mapping[str, Any] = {}
) -> Prompt:
    """The prompts in `inputs`, padded on the left. `options` are the keywords for `generate`."""
    if not is_encoder_decoder(model):
        return Prompt.of(inputs, model).padded("left")
    inputs = with_source_padded_right(inputs)
    return Prompt.of(
        inputs if DECODER_IDS in inputs else inputs | {DECODER_IDS: _opening(model, inputs, config, options)}
    )


def _opening(
    model: nn.Module, inputs: Mapping[str, Any], config: GenerationConfig, options: Mapping[str, Any]
) -> Tensor:
    inner = [each for each in transformers_models(model) if each.config.is_encoder_decoder and each.can_generate()]
    if inner and writes_own_opening(inner[0]) and "input_features" in inputs:
        chosen = {name: options.get(name, getattr(config, name, None)) for name in WHISPER_OPTIONS}
        return whisper_opening(inner[0], inputs["input_features"], chosen)
    stated = [each.generation_config.decoder_start_token_id for each in inner]
    starts = [each for each in (config.decoder_start_token_id, *stated, config.bos_token_id) if each is not None]
    if not starts:
        raise SettingError(f"{type(model).__name__} is an encoder-decoder, so set decoder_start_token_id.")
    device = next(value.device for value in inputs.values() if isinstance(value, Tensor))
    return torch.full((count_rows(inputs), 1), starts[0], device=device)
