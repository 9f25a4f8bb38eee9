"""The hidden states of a forward pass, which the model itself may not return."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...errors import LossError


class HiddenStates:
    """Keeps what the backbone returns during one forward pass.

    Args:
        every_layer: Whether to ask the backbone for all its layers, not only the last.
    """

    def __init__(self, every_layer: bool) -> None:
        self.every_layer = every_layer
        self._calls: list[tuple[Tensor | None, Any]] = []

    def observe(self, call: Callable[..., Any], keywords: dict[str, Any]) -> Any:
        output = call(**keywords | ({"output_hidden_states": True} if self.every_layer else {}))
        if isinstance(output, Mapping):
            self._calls.append((output.get("last_hidden_state"), output.get("hidden_states")))
        else:
            self._calls.append((output[0], None))
        return output

    def layer(self, index: int, returned: Any) -> Tensor | None:
        """A layer's states, or None if a pass with `every_layer` is needed. What the model `returned` wins."""
        layers = _returned_layers(returned)
        if layers is None and len(self._calls) == 1:
            last, layers = self._calls[0]
            if index == -1 and last is not None:
                return last
        if layers is None and len(self._calls) < 2 and not self.every_layer:
            return None
        if layers is None:
            raise LossError(
                f"outputs.hidden({index}) found no hidden states: the model made {len(self._calls)} calls of a "
                'transformers backbone. Return them from forward, as {"logits": ..., "hidden_states": (...)}.'
            )
        if not -len(layers) <= index < len(layers):
            raise LossError(f"outputs.hidden({index}) is out of range: the model has {len(layers)} hidden states.")
        return layers[index]


def _returned_layers(output: Any) -> Sequence[Tensor] | None:
    for name in ("decoder_hidden_states", "hidden_states"):
        layers = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if layers is not None:
            return [layers] if isinstance(layers, Tensor) else layers
    return None
