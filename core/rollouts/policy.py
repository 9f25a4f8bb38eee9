"""What a policy must provide, and what TRL expects of it besides, which is lent for as long as TRL looks."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from ...errors import ModelError
from ..sampling.forward import accepts

logger = logging.getLogger(__name__)


def check_policy(model: Any, prompt: str, has_tokenizer: bool = True) -> None:
    """Raise one error that lists everything that `model` lacks. `prompt` is the argument that carries its prompt."""
    lacks = []
    if not isinstance(model, nn.Module):
        lacks.append("it isn't an nn.Module")
    elif getattr(model.forward, "__func__", None) is nn.Module.forward:
        lacks.append("it has no forward")
    else:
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


def transformers_models(module: nn.Module) -> Iterator[PreTrainedModel]:
    """The outermost transformers models in `module`."""
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from transformers_models(child)


def model_name(model: nn.Module) -> str:
    """The name or path that the language model inside `model` was loaded by, or ""."""
    return next((str(inner.name_or_path) for inner in transformers_models(model) if inner.can_generate()), "")


def expected_attributes(model: nn.Module) -> dict[str, Any]:
    """Stand-ins for the attributes that TRL and `Trainer` read from a policy, as far as `model` lacks them."""
    methods = ("add_model_tags", "get_output_embeddings", "enable_input_require_grads")
    attributes: dict[str, Any] = {name: _do_nothing for name in methods if not hasattr(model, name)}
    if not isinstance(getattr(model, "config", None), PreTrainedConfig):
        attributes["config"] = PreTrainedConfig()
        attributes["config"].name_or_path = model_name(model)
    if not isinstance(getattr(model, "generation_config", None), GenerationConfig):
        inner = (each.generation_config.eos_token_id for each in transformers_models(model) if each.can_generate())
        attributes["generation_config"] = GenerationConfig(eos_token_id=next(inner, None))
    return attributes


def checkpointing_switches() -> dict[str, Any]:
    """Stand-ins for the switches that TRL flips around passes without gradients, where they have no effect."""
    attributes: dict[str, Any] = {}
    for word in ("activation", "gradient"):
        attributes |= {f"{word}_checkpointing_{action}": _do_nothing for action in ("enable", "disable")}
        attributes[f"is_{word}_checkpointing"] = False
    return attributes


def checkpointing_enabler(model: nn.Module) -> dict[str, Any]:
    """The method with which `Trainer.train` turns activation checkpointing on, for any policy."""
    attributes = {}
    for name in ("activation_checkpointing_enable", "gradient_checkpointing_enable"):
        if _has_prefix_tuning(model):
            attributes[name] = _skip_checkpointing
        elif not hasattr(model, name) or not all(m.supports_gradient_checkpointing for m in transformers_models(model)):
            attributes[name] = partial(_enable_where_supported, model, name)
    return attributes


def _has_prefix_tuning(model: nn.Module) -> bool:
    adapters = (config for module in model.modules() for config in getattr(module, "peft_config", {}).values())
    return any(adapter.peft_type in ("PREFIX_TUNING", "CARTRIDGE") for adapter in adapters)


def _skip_checkpointing(*_: Any, **__: Any) -> None:
    logger.warning("Activation checkpointing stays off: it would drop the cache that holds the trained prefix.")


def _enable_where_supported(model: nn.Module, method: str, *args: Any, **kwargs: Any) -> None:
    for inner in transformers_models(model):
        if inner.supports_gradient_checkpointing:
            getattr(type(inner), method)(inner, *args, **kwargs)


def _do_nothing(*_: Any, **__: Any) -> None:
    return None
