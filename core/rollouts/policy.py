"""What a policy must provide, and how one is loaded by name."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer, set_seed

from ...errors import ModelError, SettingError
from ...models.adapter_config import checked_adapter_settings
from ...models.prompt_slots import Encoders
from ...models.prompted_files import MANIFEST
from ...models.prompted_lm import PromptedLM
from ..model.forward import is_encoder_decoder, model_name
from ..model.parts import find_parts
from ..model.stock import why_not_stock
from ..sampling.forward import accepts


def check_policy(model: Any, prompt: str, has_tokenizer: bool = True) -> None:
    """Raise one error that lists everything that `model` lacks. `prompt` is the argument that carries its prompt."""
    lacks = []
    if not isinstance(model, nn.Module):
        lacks.append("it isn't an nn.Module")
    elif getattr(model.forward, "__func__", None) is nn.Module.forward:
        lacks.append("it has no forward")
    elif not (prompt == "input_ids" and is_encoder_decoder(model)):  # Its source may be audio.
        missing = [name for name in (prompt, "attention_mask") if not accepts(model.forward, name)]
        lacks += [f"its forward takes no `{name}`" for name in missing]
    if prompt == "inputs_embeds" and not hasattr(model, "get_input_embeddings"):
        lacks.append("it has no get_input_embeddings()")
    if not has_tokenizer and not (isinstance(model, nn.Module) and model_name(model)):
        lacks.append("it has no name to load a tokenizer by, and no processing_class= was passed")
    if lacks:
        raise ModelError(
            f"{type(model).__name__} can't be the policy: {'; '.join(lacks)}. A policy is an nn.Module whose "
            f"forward({prompt}, attention_mask) returns logits, as a tensor, `.logits` or `['logits']`."
        )


def why_trl_cannot_run(model: Any, peft_config: Any = None) -> str | None:
    """Why TRL's own paths, such as vLLM, would compute another function than the policy does, or None."""
    adapters = [peft_config, *getattr(model, "peft_config", {}).values()]
    if any(getattr(adapter, "is_prompt_learning", False) for adapter in adapters):
        return "it has virtual tokens"
    if isinstance(model, str):
        return None
    targets = getattr(peft_config, "target_modules", None) or ()
    if "lm_head" in targets or any(hasattr(head, "base_layer") for head in find_parts(model)[1]):
        return "its head has an adapter"
    if isinstance(model, PromptedLM):
        return "its prompts are embeddings"
    return "it is an encoder-decoder" if is_encoder_decoder(model) else why_not_stock(model)


def _media_class(given: dict[str, Any]) -> Any:
    """The class of the model that the arguments name, if it sees or hears and can't be loaded as a language model."""
    revision = (getattr(given.get("args"), "model_init_kwargs", None) or {}).get("revision")
    try:
        config = AutoConfig.from_pretrained(given["model"], revision=revision, trust_remote_code=False)
    except (OSError, ValueError):
        return None  # It may be an adapter or remote code. If it is neither, loading it will say what is wrong.
    cls = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    is_language_model = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    return None if is_language_model or not _modalities(cls) - {"text"} else cls


def _modalities(cls: Any) -> set[str]:
    stated = getattr(cls, "input_modalities", ())
    return {stated} if isinstance(stated, str) else set(stated)


def is_for_audio(given: dict[str, Any]) -> bool:
    """Whether the arguments name a model that TRL can't load, since it takes every processor for one of images."""
    modalities = _modalities(_media_class(given))
    return "audio" in modalities and "image" not in modalities


def with_model_loaded(given: dict[str, Any], prompt_encoder: Encoders | None = None) -> dict[str, Any]:
    """The trainer's arguments, with the model that they name and, unless they have one, its tokenizer or processor."""
    name, config = str(given["model"]), given.get("args")
    trust = {"trust_remote_code": getattr(config, "trust_remote_code", False)}
    loaded, media_class = dict(given), _media_class(given)
    if (Path(name) / MANIFEST).exists():
        loaded["model"] = PromptedLM.from_pretrained(name, prompt_encoder=prompt_encoder)
    else:
        kwargs = {"dtype": torch.float32, **trust, **(getattr(config, "model_init_kwargs", None) or {})}
        if (quantization := loaded.pop("quantization_config", None)) is not None:
            kwargs["quantization_config"] = quantization
        checked_adapter_settings(name, **kwargs)
        loaded["model"] = (media_class or AutoModelForCausalLM).from_pretrained(name, **kwargs)
    if given.get("processing_class") is None:
        loaded["processing_class"] = (AutoProcessor if media_class else AutoTokenizer).from_pretrained(name, **trust)
    return loaded


def with_adapter(lm: Any, peft_config: Any, seed: int) -> nn.Module:
    import peft

    if isinstance(lm, peft.PeftModel):
        raise SettingError("The language model already has an adapter. Leave peft_config= out, or merge it first.")
    set_seed(seed)
    adapted: nn.Module = peft.get_peft_model(lm, peft_config)
    return adapted
