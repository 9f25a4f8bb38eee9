"""A frozen encoder's outputs, kept so that later epochs skip it."""

import logging
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...errors import ModelError
from ..model.forward import forward_parameters
from ..model.modes import evaluating
from ..upstream.tensors import TreeSpec, times_changed, tree_flatten, tree_unflatten

logger = logging.getLogger(__name__)


def why_not_cached(model: Any) -> str | None:
    """Why the outputs of this model's encoder can't be kept, or None."""
    if not hasattr(model, "get_encoder") or "encoder_outputs" not in forward_parameters(model):
        return f"{type(model).__name__} lacks a get_encoder() method or an encoder_outputs argument in forward"
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        return "the adapter adds virtual tokens to the encoder's input"
    if not isinstance(encoder := model.get_encoder(), nn.Module):
        return f"get_encoder() returns a {type(encoder).__name__}, not a module"
    trained = next((name for name, parameter in encoder.named_parameters() if parameter.requires_grad), None)
    return trained and f"the encoder's {trained} is trained: call model.get_encoder().requires_grad_(False)"


class EncoderCache:
    """Each row's encoder outputs, without padding and in host memory, found by the row's tokens.

    Nothing is evicted: an epoch visits each row once, so evicting the oldest would lose every row before its next use.

    Args:
        budget_bytes: How much to keep. Rows that don't fit are encoded each time.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.used_bytes = 0
        self._rows: dict[bytes, list[Tensor | None]] = {}
        self._state: Hashable = None
        self._layout: tuple[TreeSpec, list[bool]] | None = None
        self._is_full = False
        self._reasons: set[str] = set()

    def pass_over(self, reason: str) -> None:
        """Say once why a batch runs the encoder itself."""
        if reason not in self._reasons:
            self._reasons.add(reason)
            logger.warning(f"The encoder's outputs are no longer cached, because {reason}.")

    def __call__(self, encoder: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> Any:
        """What `encoder` returns, without dropout, for right-padded rows. It holds zeros at the padding."""
        self._forget_if_changed(encoder, input_ids.device)
        lengths = attention_mask.sum(dim=1).tolist()
        keys = [ids[:length].tobytes() for ids, length in zip(input_ids.cpu().numpy(), lengths, strict=True)]
        found = {key: self._rows[key] for key in keys if key in self._rows}
        if missing := {key: row for row, key in enumerate(keys) if key not in found}:
            rows = list(missing.values())
            width = max(lengths[row] for row in rows)
            encoded = self._encode(encoder, input_ids[rows, :width], attention_mask[rows, :width])
            for key, parts in zip(missing, encoded, strict=True):
                found[key] = parts
                self._keep(key, parts)
        return self._assemble([found[key] for key in keys], input_ids)

    def _forget_if_changed(self, encoder: nn.Module, device: torch.device) -> None:
        """Loading a checkpoint, a new model or another precision all change what the encoder would return."""
        weights = tuple((p.data_ptr(), times_changed(p), p.dtype) for p in encoder.parameters())
        state = (id(encoder), weights, torch.is_autocast_enabled(device.type))
        if state != self._state:
            self._state, self._rows, self.used_bytes, self._is_full = state, {}, 0, False

    def _encode(self, encoder: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> list[list[Tensor | None]]:
        with torch.no_grad(), evaluating(encoder):
            leaves, spec = tree_flatten(encoder(input_ids=input_ids, attention_mask=attention_mask))
        per_token = [_is_per_token(leaf, input_ids) for leaf in leaves]
        self._layout = spec, per_token
        return [
            [
                leaf if leaf is None else leaf[row, :length] if by_token else leaf[row]
                for leaf, by_token in zip(leaves, per_token, strict=True)
            ]
            for row, length in enumerate(attention_mask.sum(dim=1).tolist())
        ]

    def _keep(self, key: bytes, parts: list[Tensor | None]) -> None:
        size = len(key) + sum(part.nbytes for part in parts if part is not None)
        if self.used_bytes + size <= self.budget_bytes:
            # A copy, because a view would keep its whole batch alive.
            self._rows[key] = [None if part is None else part.to("cpu", copy=True) for part in parts]
            self.used_bytes += size
        elif not self._is_full:
            self._is_full = True
            logger.warning(
                f"The encoder cache is full after {len(self._rows)} rows, so the others are encoded every epoch. Raise "
                f"encoder_cache_gb from {self.budget_bytes / 1e9:g} to keep them too."
            )

    def _assemble(self, rows: list[list[Any]], input_ids: Tensor) -> Any:
        assert self._layout is not None
        spec, per_token = self._layout
        leaves: list[Tensor | None] = []
        for column, by_token in zip(zip(*rows, strict=True), per_token, strict=True):
            if column[0] is None:
                leaves.append(None)
                continue
            parts = [part.to(input_ids.device, non_blocking=True) for part in column]
            # The batch may be padded further than its longest row.
            full = [parts[0].new_zeros(input_ids.shape[1], *parts[0].shape[1:])] if by_token else []
            leaves.append(pad_sequence([*parts, *full], batch_first=True)[:-1] if by_token else torch.stack(parts))
        return tree_unflatten(leaves, spec)


def _is_per_token(leaf: Any, input_ids: Tensor) -> bool:
    """Hidden states and masks have an entry for each token. A pooled output has one for each row."""
    if leaf is None:
        return False
    if isinstance(leaf, Tensor) and leaf.ndim == 2 and leaf.is_floating_point() and len(leaf) == len(input_ids):
        return False
    if isinstance(leaf, Tensor) and leaf.ndim in (2, 3) and leaf.shape[:2] == input_ids.shape:
        return True
    found = f"a tensor of shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
    raise ModelError(
        f"The encoder returned {found} for input_ids of shape {tuple(input_ids.shape)}. Only outputs shaped (batch, "
        "tokens, hidden) or (batch, hidden) can be cached: return just those, or set encoder_cache_gb=0."
    )
