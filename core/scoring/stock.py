"""Whether a model computes exactly what its library wrote, which is what every shortcut relies on."""

from torch import nn

from ..upstream.engine import is_engine_hook
from ..upstream.models import home_of, hooks_of, is_compiled, replaced_forward

_LIBRARIES = ("transformers.", "torch.", "peft.", "bitsandbytes.", "kernels.")
# Hooks that only record outputs or mark them as needing a gradient.
_HARMLESS_HOOKS = ("transformers.modeling_utils", "transformers.utils.output_capturing", "peft.")


def why_not_stock(model: nn.Module) -> str | None:
    """Why the model's forward isn't that of a stock transformers model, or None. PEFT adapters count as stock.

    This looks at whose code would run, never at outputs: a zero-initialised addition leaves those unchanged.
    """
    if is_compiled(model):
        return "the model is compiled"
    if isinstance(model, nn.DataParallel):
        return "the model is wrapped in DataParallel"
    if not type(model).__module__.startswith(("transformers.", "peft.", "torch.distributed.fsdp")):
        return f"{type(model).__name__} is not a stock transformers model"
    for name, module in model.named_modules():
        where = name or type(model).__name__
        if not type(module).__module__.startswith(_LIBRARIES):
            return f"{where} is a {type(module).__name__}, which is not a stock layer"
        if replaced_forward(module) is not None or not home_of(type(module).forward).startswith(_LIBRARIES):
            return f"the forward of {where} was replaced"
        if any(not is_engine_hook(hook) and not home_of(hook).startswith(_HARMLESS_HOOKS) for hook in hooks_of(module)):
            return f"{where} has a hook"
    return None
