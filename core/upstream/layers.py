"""What transformers keeps private about its layers and their weights."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from .stand_ins import temporarily


def checkpointing_through(layer: Any, wrap: Callable[[Callable[..., Any]], Any]) -> AbstractContextManager[None]:
    """In this block, a `GradientCheckpointingLayer` checkpoints `wrap(forward)` in place of its forward."""
    checkpoint = layer._gradient_checkpointing_func
    return temporarily(layer, _gradient_checkpointing_func=lambda forward, *args: checkpoint(wrap(forward), *args))


def names_never_saved(model: nn.Module) -> Collection[str]:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()
