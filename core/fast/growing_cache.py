"""A key-value cache that isn't copied for each new token."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

_SPARE_POSITIONS = 32


class GrowingLayer(DynamicLayer):
    """Its keys and values are views of larger buffers. After a long prompt, copying them takes a third of a step."""

    def __init__(self, filled: DynamicLayer) -> None:
        vars(self).update(vars(filled))

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None
        self.keys, self.values = appended(self.keys, key_states), appended(self.values, value_states)
        return self.keys, self.values


def appended(old: Tensor, new: Tensor) -> Tensor:
    """`old` and `new` joined along their last dimension but one, in a buffer with room for more."""
    used, length = old.shape[-2], old.shape[-2] + new.shape[-2]
    buffer = getattr(old, "buffer", None)
    # Selecting rows makes a new tensor, which has no buffer.
    if buffer is None or buffer.shape[-2] < length:
        buffer = old.new_empty((*old.shape[:-2], length + _SPARE_POSITIONS, old.shape[-1]))
        buffer[..., :used, :] = old
    buffer[..., used:length, :] = new
    grown: Tensor = buffer[..., :length, :]
    vars(grown)["buffer"] = buffer
    return grown


def grow_in_place(cache: Any) -> None:
    """Make the plain attention layers of a filled cache append without copying. For use without gradients."""
    if type(cache) is DynamicCache:
        for index, layer in enumerate(cache.layers):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                cache.layers[index] = GrowingLayer(layer)
