"""What transformers and the libraries that replace its layers keep private about them and their weights."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import nn

from .attributes import temporarily


def checkpointing_through(layer: Any, wrap: Callable[[Callable[..., Any]], Any]) -> AbstractContextManager[None]:
    """In this block, a `GradientCheckpointingLayer` checkpoints `wrap(forward)` in place of its forward."""
    checkpoint = layer._gradient_checkpointing_func

    def through(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return checkpoint(wrap(forward), *args, **options)

    return temporarily(layer, _gradient_checkpointing_func=partial(through, **getattr(checkpoint, "keywords", {})))


def checkpoints_reentrantly(model: nn.Module) -> bool:
    """Whether some layer's gradients will come from a backward pass of its own, as with `use_reentrant=True`."""
    layers = (vars(each) for each in model.modules() if each.training and vars(each).get("gradient_checkpointing"))
    options = (getattr(each.get("_gradient_checkpointing_func"), "keywords", {}) for each in layers)
    return any(each.get("use_reentrant", True) for each in options)


def names_never_saved(model: nn.Module) -> Collection[str]:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def without_ligers_head(args: Any) -> AbstractContextManager[None]:
    """In this block, `use_liger_kernel` swaps only the layers, unless `liger_kernel_config` asks for the head too.

    Liger's head would replace the model's whole forward, even that of a subclass, and return no logits in training.
    """
    if not args.use_liger_kernel:
        return nullcontext()
    return temporarily(
        args, liger_kernel_config={"fused_linear_cross_entropy": False} | (args.liger_kernel_config or {})
    )


def keep_4_bits_differentiable(model: Any) -> None:
    """On some CPUs, a 4-bit layer's first call in eval mode would repack it for good, and cut the gradient there."""
    for layer in model.modules() if isinstance(model, nn.Module) else ():
        if vars(layer).get("support_avx512bf16_for_cpu"):
            vars(layer)["support_avx512bf16_for_cpu"] = False
