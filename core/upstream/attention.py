"""The private switch that lets a cache into checkpointed layers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .stand_ins import temporarily


@contextmanager
def checkpointing_with_cache(model: nn.Module) -> Iterator[None]:
    """In this block, a checkpointed layer keeps its cache, which must give the same when the layer runs again."""
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
                stack.enter_context(temporarily(layer, _can_checkpoint_with_cache=True))
        yield
