"""Calling a user's `forward` with the columns that it accepts, and finding the transformers models inside it."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.trainer_utils import unwrap_peft_model
from transformers.utils.generic import TransformersKwargs

from ...collators.columns import SIZES
from ...errors import DataError, ModelError
from ...losses.base import Batch
from ..upstream.engine import unwrap

# What a stock model reads from its `**kwargs`. It hands anything else on to its attention layers.
_STOCK_KEYWORDS = frozenset({*TransformersKwargs.__annotations__, "shift_labels"})


class LossFirst(tuple[Any, ...]):
    """The tuple `(loss, logits, ...)` from a forward, whose first two parts can also be read by name."""

    @property
    def loss(self) -> Any:
        return self[0]

    @property
    def logits(self) -> Any:
        return self[1]


def own_module(model: nn.Module) -> nn.Module:
    """The user's own module, under any engine or adapter."""
    # Unwrapping is slow enough to show in a small model's step, and most models aren't wrapped.
    is_wrapped = type(model).__module__.startswith(("torch.", "deepspeed.", "peft."))
    module: nn.Module = unwrap_peft_model(unwrap(model)) if is_wrapped else model
    return module


def forward_parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    """The parameters of the user's `forward`, under any engine or adapter."""
    return _parameters(*_forward_of(model))


def adapter_arguments(model: nn.Module) -> set[str]:
    """The columns that a PEFT wrapper reads before it calls the model."""
    adapter = getattr(model, "peft_config", None) and getattr(model, "active_peft_config", None)
    return set() if adapter is None else {"task_ids", *getattr(model, "special_peft_forward_args", ())}


def forward_arguments(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """The columns that `forward` accepts."""
    forward, is_method = _forward_of(model)
    parameters, adapter = _parameters(forward, is_method), adapter_arguments(model)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return {name: value for name, value in batch.items() if name in parameters or name in adapter}
    # Under mixed precision, the forward is within a wrapper of accelerate's.
    if inspect.unwrap(forward).__module__.startswith(("transformers.", "liger_kernel.")):
        accepted = {*parameters, *adapter, *_STOCK_KEYWORDS}
        return {name: value for name, value in batch.items() if name in accepted}
    return {name: value for name, value in batch.items() if name != SIZES}


def call_forward(model: nn.Module, batch: Batch, everything: bool = False) -> Any:
    """`model(**batch)`, less the columns that it doesn't accept. With `everything`, any `**kwargs` accept them all."""
    arguments = forward_arguments(model, batch)
    if everything and any(each.kind is each.VAR_KEYWORD for each in forward_parameters(model).values()):
        arguments = {name: value for name, value in batch.items() if name != SIZES}
    for name, parameter in forward_parameters(model).items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not variadic and name not in arguments:
            raise DataError(
                f"{type(unwrap(model)).__name__}.forward needs {name!r}, but the batch has only "
                f"{', '.join(map(repr, batch))}. Rename a column, or override run_model."
            )
    outputs = model(**arguments)
    starts_with_loss = type(outputs) is tuple and len(outputs) > 1 and isinstance(outputs[0], Tensor)
    return LossFirst(outputs) if starts_with_loss and not outputs[0].ndim else outputs


def _forward_of(model: nn.Module) -> tuple[Callable[..., Any], bool]:
    forward = own_module(model).forward
    return getattr(forward, "__func__", forward), inspect.ismethod(forward)


@functools.lru_cache(maxsize=8)
def _parameters(forward: Callable[..., Any], is_method: bool) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(MethodType(forward, object()) if is_method else forward).parameters


def is_encoder_decoder(module: Any) -> bool:
    """Whether the module's config says so, or a forward of the user's own names `decoder_input_ids`."""
    stated = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    if type(module).__module__.startswith("transformers."):
        return bool(stated)  # BLIP-2 names that argument whatever its language model is.
    return bool(stated) or "decoder_input_ids" in inspect.signature(module.forward).parameters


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


def read_logits(output: Any) -> Tensor:
    """The logits in a model's output: bare, `.logits`, `["logits"]`, or the first sequence in a tuple."""
    if isinstance(output, tuple | list):
        logits = next((part for part in output if isinstance(part, Tensor) and part.ndim == 3), None)
    else:
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(output).__name__}"
        raise ModelError(
            f"The model's forward returned {found}. It must return logits shaped (batch, positions, vocabulary): "
            'bare, as `.logits` or as `["logits"]`.'
        )
    return logits
