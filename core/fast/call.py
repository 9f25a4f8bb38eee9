"""The arguments of one call of a backbone, sorted by what they have an entry for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import copied, sent
from ..model.parts import argument_names

_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids", "per_layer_inputs")
_PER_ROW = ("encoder_hidden_states", "encoder_attention_mask")
# A backbone gets these from its language model's `**kwargs`, and doesn't read them.
_FOR_THE_LOSS = ("num_items_in_batch", "shift_labels", "labels", "logits_to_keep")
_CACHES = ("cache", "past_key_values", "cache_params", "state")
_FLAGS = ("use_cache", "return_dict", "output_hidden_states", "output_router_logits")


class Unsupported(Exception):
    """A fast path doesn't apply. The message completes "because"."""


@dataclass(frozen=True)
class Call:
    """
    Attributes:
        tokens: The arguments shaped `(B, T, ...)`, apart from the mask. Positions with several axes, as for the
            patches of an image, are `(B, T, axes)` here.
        rows: The arguments with one entry for each row.
        flags: The arguments that say what to return.
        mask: The attention mask, if one was given.
    """

    backbone: Any
    forward: Callable[..., Any]
    tokens: dict[str, Tensor]
    rows: dict[str, Tensor]
    flags: dict[str, Any]
    mask: Tensor | None

    @classmethod
    def of(
        cls, backbone: nn.Module, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Call:
        if len(args) > len(argument_names(backbone)):
            raise Unsupported(f"{type(backbone).__name__} is given arguments that its forward doesn't name")
        named = dict(zip(argument_names(backbone), args, strict=False), **kwargs)
        given = {name: value for name, value in named.items() if value is not None and name not in _FOR_THE_LOSS}
        mask = given.pop("attention_mask", None)
        tokens, rows, flags = (
            {name: given.pop(name) for name in names if name in given} for names in (_PER_TOKEN, _PER_ROW, _FLAGS)
        )
        name = type(backbone).__name__
        if unknown := [key for key, value in given.items() if value is not False or not key.startswith("output_")]:
            raise Unsupported(f"{name} is called with {unknown[0]}")
        if getattr(backbone.config, "output_attentions", False):
            raise Unsupported("output_attentions is on")
        first: Any = tokens.get("input_ids", tokens.get("inputs_embeds"))
        if ("input_ids" in tokens) == ("inputs_embeds" in tokens) or first.ndim != 2 + ("inputs_embeds" in tokens):
            raise Unsupported(f"{name} isn't called with one batch of input_ids or inputs_embeds")
        shape = first.shape[:2]
        if mask is not None and not (isinstance(mask, Tensor) and mask.shape == shape and not mask.requires_grad):
            raise Unsupported(f"{name} is called with an attention mask that isn't shaped (batch, tokens)")
        if (positions := tokens.get("position_ids")) is not None:
            if mask is None:
                raise Unsupported(f"{name} is called with position_ids and no mask, which may describe packed rows")
            positions = positions.movedim(0, -1) if positions.ndim == 3 else positions
            tokens["position_ids"] = (
                positions.expand(shape[0], *positions.shape[1:]) if len(positions) == 1 else positions
            )
        if not shape.numel() or any(each.shape[:2] != shape for each in tokens.values()):
            raise Unsupported(f"the arguments of {name} aren't all shaped (batch, tokens)")
        return cls(backbone, forward, tokens, rows, flags, mask)

    @property
    def prompt(self) -> Tensor:
        return self.tokens["input_ids" if "input_ids" in self.tokens else "inputs_embeds"]

    @property
    def shape(self) -> torch.Size:
        return self.prompt.shape[:2]

    @property
    def cache_name(self) -> str | None:
        return next((name for name in _CACHES if name in argument_names(self.backbone)), None)

    def run(self, **overrides: Any) -> Any:
        arguments = {**self.tokens, **self.rows, **self.flags, "return_dict": True}
        if self.mask is not None:
            arguments["attention_mask"] = self.mask
        if (positions := self.tokens.get("position_ids")) is not None and positions.ndim == 3:
            arguments["position_ids"] = positions.movedim(-1, 0)
        return self.forward(**arguments | overrides)

    def as_asked(self, output: Any) -> Any:
        """`run` always gives a `ModelOutput`, but the caller may have asked for a tuple."""
        return output if self.flags.get("return_dict", self.backbone.config.return_dict) else output.to_tuple()

    def copied(self) -> Call:
        """The same call, which the caller can't change by reusing its tensors."""
        tokens = {name: copied(each) for name, each in self.tokens.items()}
        return replace(self, tokens=tokens, mask=None if self.mask is None else copied(self.mask))

    def with_positions(self) -> Call:
        """The same call, with the position ids that the backbone would assume."""
        default = torch.arange(self.shape[1], device=self.prompt.device).expand(self.shape)
        return replace(self, tokens={**self.tokens, "position_ids": self.tokens.get("position_ids", default)})

    def at(self, rows: Tensor, columns: Tensor, mask: Tensor | None) -> Call:
        """A call on some of the tokens. `rows` is `(n, 1)` or like `columns`, and all three are on the host."""
        device = self.prompt.device
        places = sent(rows * self.shape[1] + columns, device)
        tokens = {
            name: each.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)
            for name, each in self.tokens.items()
        }
        per_row = {name: each[sent(rows[:, 0], device)] for name, each in self.rows.items()}
        return replace(self, tokens=tokens, rows=per_row, mask=None if mask is None else sent(mask.long(), device))

    def states(self, output: Mapping[str, Any]) -> dict[tuple[str, int | None], Tensor]:
        """The tensors in this call's output, each as `(B, T, features)`, by their field and their place in it."""
        found = {}
        for name, value in output.items():
            for place, tensor in enumerate(value) if isinstance(value, tuple) else [(None, value)]:
                if name in _CACHES or tensor is None:
                    continue
                if not isinstance(tensor, Tensor) or tensor.shape[:-1] not in (self.shape, (self.shape.numel(),)):
                    raise Unsupported(f"{type(self.backbone).__name__} returns {name}, which isn't one vector a token")
                found[name, place] = tensor.reshape(*self.shape, -1)
        return found
