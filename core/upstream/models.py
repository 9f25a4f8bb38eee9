"""What the fast paths need to know about a module, and can learn only from private attributes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

from torch import nn


def attention_implementation(config: Any) -> str | None:
    """The attention kernel that a transformers model uses now, such as `sdpa` or `eager`."""
    name: str | None = config._attn_implementation
    return name


def uses_attention_interface(model: Any) -> bool:
    """Whether a transformers model's layers hand their mask to the shared attention functions."""
    return bool(model._supports_attention_backend)


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks on this module's forward and backward passes."""
    tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for table in tables for hook in table.values()]


def is_compiled(module: nn.Module) -> bool:
    """Whether this is the result of `torch.compile`, or its `compile` method was called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def has_mixed_precision_forward(module: nn.Module) -> bool:
    """Whether accelerate has wrapped the module's forward in autocast."""
    return "_original_forward" in vars(module)


def has_neftune(module: nn.Module) -> bool:
    """Whether `Trainer` has put NEFTune's hook on this embedding. The hook adds noise only in train mode."""
    return "neftune_noise_alpha" in vars(module)


def replaced_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The function that was assigned to this module in place of its class's forward, or None."""
    attributes = vars(module)
    # On a GPU, transformers by default swaps some layers for hub kernels of the same function.
    own = None if "_kernel_repo" in attributes else _own_forward(module)
    if own is not None and home_of(own).startswith("accelerate.utils"):
        own = attributes.get("_original_forward")
    return None if own is None or getattr(own, "__func__", None) is type(module).forward or _is_ligers(own) else own


def _is_ligers(forward: Callable[..., Any]) -> bool:
    """Whether this is Liger Kernel's version of a stock forward, bare or within transformers' decorators."""
    while home_of(forward).startswith("transformers.utils") and hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    return home_of(forward).startswith("liger_kernel.")


def home_of(function: Callable[..., Any]) -> str:
    """The module that holds a function's code. `functools.wraps` disguises `__module__`, but not this."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def loaded_from(model: nn.Module) -> Path | None:
    """The folder that `from_pretrained` of transformers or diffusers read the model from."""
    config = getattr(model, "config", None)
    name = config.get("_name_or_path") if isinstance(config, dict) else getattr(config, "name_or_path", None)
    return Path(name) if name and isinstance(name, str | Path) and Path(name).is_dir() else None


def compiler_of(module: nn.Module) -> tuple[nn.Module, Callable[..., Any] | None]:
    """The module that `torch.compile` wrapped, and a function that compiles with the same settings."""
    if "_orig_mod" not in module._modules:
        return module, None
    compiled: Any = module
    return compiled._orig_mod, compiled.dynamo_ctx


class _Interception:
    """Stands in for a module's forward, and hands that forward and its arguments to `handler`."""

    def __init__(self, module: nn.Module, handler: Callable[..., Any]) -> None:
        self.module, self.handler, self.own = module, handler, _own_forward(module)
        self.__wrapped__ = self.own or MethodType(type(module).forward, module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self.module, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> Any:
        # A copy of the model that is taken meanwhile must run its own weights.
        return partial, (self.own,) if self.own else (type(self.module).forward, self.module)


@contextmanager
def intercepted(module: nn.Module, handler: Callable[..., Any]) -> Iterator[None]:
    """For the length of a block, a call of `module` runs `handler(module, forward, args, kwargs)` between its hooks."""
    before = vars(module).get("forward")
    vars(module)["forward"] = ours = _Interception(module, handler)
    try:
        yield
    finally:
        if vars(module).get("forward") is ours:
            del vars(module)["forward"]
            vars(module).update({} if before is None else {"forward": before})


def _own_forward(module: nn.Module) -> Callable[..., Any] | None:
    own = vars(module).get("forward")
    return own.own if isinstance(own, _Interception) else own
