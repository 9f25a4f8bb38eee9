"""Whether a model computes exactly what its library wrote."""

from torch import nn

from ..upstream.engine import is_engine_hook
from ..upstream.models import home_of, hooks_of, is_compiled, replaced_forward

_LIBRARIES = ("transformers.", "torch.", "peft.", "bitsandbytes.", "kernels.", "liger_kernel.")
_MODELS = ("transformers.", "peft.", "torch.distributed.fsdp")
# These record outputs, mark them as needing a gradient, add NEFTune's noise, or are our own.
_KNOWN_HOOKS = (
    "transformers.modeling_utils",
    "transformers.utils.output_capturing",
    "transformers.integrations.neftune",
    "peft.",
    "trainersmith.core.shortcuts.",
)


def why_not_stock(model: nn.Module) -> str | None:
    """Why the model's forward isn't that of a stock transformers model, or None. PEFT adapters count as stock."""
    if isinstance(model, nn.DataParallel):
        return "the model is wrapped in DataParallel"
    if not is_compiled(model) and not type(model).__module__.startswith(_MODELS):
        return f"{type(model).__name__} is not a stock transformers model"
    return foreign_code(model)


def foreign_code(model: nn.Module, own_hooks: bool = True) -> str | None:
    """Where code that no known library wrote runs in `model`, or None.

    This looks at whose code would run, never at outputs: a zero-initialised addition leaves those unchanged.

    Args:
        own_hooks: Whether hooks on `model` itself count. They run around its forward, not inside it.
    """
    for name, module in model.named_modules():
        where = name or type(model).__name__
        if is_compiled(module):
            return f"{name or 'the model'} is compiled"
        if not type(module).__module__.startswith(_LIBRARIES):
            return f"{where} is a {type(module).__name__}, which is not a stock layer"
        if replaced_forward(module) is not None or not home_of(type(module).forward).startswith(_LIBRARIES):
            return f"the forward of {where} was replaced"
        hooks = hooks_of(module) if name or own_hooks else ()
        if any(not is_engine_hook(hook) and not home_of(hook).startswith(_KNOWN_HOOKS) for hook in hooks):
            return f"{where} has a hook"
    return None
