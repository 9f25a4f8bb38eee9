"""Run a model without dropout, and leave its modes as they were."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from .upstream.stand_ins import lent


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, then give each submodule back the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    # Flags are set directly, because some modules merge weights in `train()`.
    for module, _ in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Make `model` the function that it is in eval mode, and keep its activation checkpointing."""
    # Without gradients a layer doesn't checkpoint, so train mode would reach its dropout.
    has_gradients = torch.is_grad_enabled()
    with evaluating(model), ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing and has_gradients:
                checkpoint = partial(_checkpoint_evaluating, module._gradient_checkpointing_func, module)
                stack.enter_context(lent(module, training=True, _gradient_checkpointing_func=checkpoint))
            elif isinstance(module, PreTrainedModel) and getattr(module, "gradient_checkpointing", False):
                # Only in train mode does a model see for itself that a layer which runs twice can't fill a cache.
                stack.enter_context(lent(module.config, use_cache=False))
            elif isinstance(module, nn.RNNBase):
                # cuDNN has no backward pass in eval mode.
                stack.enter_context(lent(module, training=True, dropout=0.0))
        yield


def _checkpoint_evaluating(run: Any, layer: nn.Module, forward: Callable[..., Any], *args: Any) -> Any:
    """A layer checkpoints only in train mode. Both of its passes run in eval mode, the second whenever it comes."""
    return run(evaluating(layer)(forward), *args)
