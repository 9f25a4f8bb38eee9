"""Whether a model computes exactly what its library wrote, which is what every shortcut relies on."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..upstream.engine import is_engine_hook

_LIBRARIES = ("transformers.", "torch.", "peft.", "bitsandbytes.", "kernels.")
# Hooks that only record outputs or mark them as needing a gradient.
_HARMLESS_HOOKS = ("transformers.modeling_utils", "transformers.utils.output_capturing", "peft.")


def alteration(model: nn.Module) -> str | None:
    """Why the model's forward isn't that of a stock transformers model, or None. PEFT adapters count as stock.

    This looks at whose code would run, never at outputs: a zero-initialised addition leaves those unchanged.
    """
    if hasattr(model, "_orig_mod") or model._compiled_call_impl is not None:
        return "the model is compiled"
    if isinstance(model, nn.DataParallel):
        return "the model is wrapped in DataParallel"
    if not type(model).__module__.startswith(("transformers.", "peft.", "torch.distributed.fsdp")):
        return f"{type(model).__name__} is not a stock transformers model"
    for name, module in model.named_modules():
        where = name or type(model).__name__
        if not type(module).__module__.startswith(_LIBRARIES):
            return f"{where} is a {type(module).__name__}, which is not a stock layer"
        if _forward_is_replaced(module):
            return f"the forward of {where} was replaced"
        for table in (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks):
            if any(not is_engine_hook(hook) and not _home(hook).startswith(_HARMLESS_HOOKS) for hook in table.values()):
                return f"{where} has a hook"
    return None


def _forward_is_replaced(module: nn.Module) -> bool:
    # On a GPU, transformers by default swaps some layers for hub kernels of the same function.
    own = None if "_kernel_repo" in vars(module) else vars(module).get("forward")
    if own is not None and _home(own).startswith("accelerate.utils"):  # mixed precision
        own = vars(module).get("_original_forward")
    of_class = type(module).forward
    return (own is not None and getattr(own, "__func__", None) is not of_class) or not _home(of_class).startswith(
        _LIBRARIES
    )


def _home(function: Callable[..., Any]) -> str:
    """The module that holds a function's code. `functools.wraps` disguises `__module__`, but not this."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))
