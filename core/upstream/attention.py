"""The private switches of attention: which kernels PyTorch may use, and what reaches a checkpointed layer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends
from transformers.modeling_layers import GradientCheckpointingLayer

from .attributes import temporarily


@contextmanager
def checkpointing_with_cache(model: nn.Module) -> Iterator[None]:
    """In this block, a checkpointed layer keeps its cache, which must give the same when the layer runs again."""
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
                stack.enter_context(temporarily(layer, _can_checkpoint_with_cache=True))
        yield


def allowed_backends() -> list[SDPBackend]:
    """The kernels that `scaled_dot_product_attention` may use now, as `sdpa_kernel` sets them."""
    return list(_cur_sdpa_kernel_backends())


@contextmanager
def checkpointing_without(model: nn.Module, kind: type) -> Iterator[None]:
    """In this block, an argument of this type reaches a checkpointed layer as it is, when the layer runs again too.

    Checkpointing would otherwise save it as a tensor, and give back a detached or offloaded copy.
    """

    def through(checkpoint: Callable[..., Any], forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        kept = {place: each for place, each in enumerate(args) if isinstance(each, kind)}

        def with_kept(*rest: Any, **keywords: Any) -> Any:
            return forward(*(kept.get(place, each) for place, each in enumerate(rest)), **keywords)

        return checkpoint(with_kept, *(None if isinstance(each, kind) else each for each in args), **options)

    with ExitStack() as stack:
        for layer in model.modules():
            if vars(layer).get("gradient_checkpointing") and (own := vars(layer).get("_gradient_checkpointing_func")):
                stack.enter_context(temporarily(layer, _gradient_checkpointing_func=partial(through, own)))
        yield
