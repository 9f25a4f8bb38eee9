"""Run any module as a prompt encoder, so that a row's embeddings never depend on the padding beside it."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..errors import ModelError
from .prompt_encoders import READY_MADE, LinearProjector, MLPProjector

_POINTWISE = (LinearProjector, MLPProjector, nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity)
_ACTIVATIONS = (nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh)


def encode(encoder: nn.Module, vectors: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The embeddings `(B, m, hidden)` of right-padded vectors or pictures, and a mask of the real ones."""
    dtype = next((p.dtype for p in encoder.parameters() if p.is_floating_point()), vectors.dtype)
    vectors = vectors.to(dtype)
    if vectors.dim() > 3:
        return _encode_pictures(encoder, vectors, mask)
    if _is_pointwise(encoder):
        return encoder(vectors), mask

    lengths = mask.sum(dim=1).tolist()
    if needs_vectors(encoder) and not all(lengths):
        # A mean or a softmax over no vectors is NaN, and would poison the gradient even though it is masked.
        filled = mask.any(dim=1)
        embeds, real = encode(encoder, vectors[filled], mask[filled])
        source = (filled.cumsum(dim=0) - 1).clamp(min=0)
        return embeds[source], real[source] & filled[:, None]
    if len(set(lengths)) == 1 or _mask_argument(encoder):
        embeds, own_mask = _call(encoder, vectors, mask)
        if own_mask is not None:
            return embeds, own_mask.bool()
        if min(lengths) == mask.shape[1]:
            return embeds, mask.new_ones(embeds.shape[:2])
        if embeds.shape[1] == mask.shape[1] and _keeps_length(encoder, vectors, mask):
            return embeds, mask
    return _encode_by_length(encoder, vectors, lengths)


def idle_output(encoder: nn.Module, like: Tensor) -> Tensor:
    """A zero that depends on the encoder, for a batch without vectors.

    Such a batch still has to give a gradient, and where it can, make the call that the other processes make.
    """
    if runs_once(encoder) and (width := input_size(encoder)):
        embeds, _ = encode(encoder, like.new_ones(1, 1, width), like.new_ones(1, 1, dtype=torch.bool))
        return (0 * embeds).sum()
    return sum(((0 * p).sum().to(like.device) for p in encoder.parameters() if p.requires_grad), like.new_zeros(()))


def runs_once(encoder: nn.Module) -> bool:
    """Whether `encode` is sure to call the encoder exactly once, whatever the rows' lengths."""
    return _is_pointwise(encoder) or type(encoder) in READY_MADE.values()


def needs_vectors(encoder: nn.Module | None) -> bool:
    """Whether the encoder has nothing to say for a row without vectors. A soft prompt has."""
    return bool(getattr(encoder, "needs_vectors", True))


def input_size(encoder: nn.Module) -> int | None:
    """The width of the vectors that the encoder takes, where it can be told."""
    if type(encoder) is nn.Sequential and len(encoder):
        return input_size(encoder[0])
    size = encoder.in_features if isinstance(encoder, nn.Linear) else getattr(encoder, "input_size", None)
    return size if isinstance(size, int) and size > 0 else None


def _is_pointwise(module: nn.Module) -> bool:
    if type(module) is nn.Sequential:
        return all(_is_pointwise(layer) for layer in module)
    return type(module) in _POINTWISE + _ACTIVATIONS


def _mask_argument(encoder: nn.Module) -> str | None:
    # PyTorch's own layers also have a `mask`, but it means something else.
    if type(encoder).forward.__module__.startswith("torch.nn"):
        return None
    parameters = inspect.signature(encoder.forward).parameters
    return next((name for name in ("mask", "attention_mask") if name in parameters), None)


def _call(encoder: nn.Module, vectors: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    name = None if mask is None else _mask_argument(encoder)
    output: Any = encoder(vectors, **({name: mask} if name else {}))
    embeds, own_mask = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
    embeds = getattr(embeds, "last_hidden_state", embeds)
    if not isinstance(embeds, Tensor) or embeds.dim() not in (2, 3) or len(embeds) != len(vectors):
        found = f"shape {tuple(embeds.shape)}" if isinstance(embeds, Tensor) else f"a {type(embeds).__name__}"
        raise ModelError(
            f"The prompt encoder returned {found} for an input of shape {tuple(vectors.shape)}. It must return "
            "embeddings shaped (batch, tokens, hidden) or (batch, hidden), or a pair of embeddings and their mask."
        )
    embeds = embeds[:, None] if embeds.dim() == 2 else embeds
    if own_mask is not None and getattr(own_mask, "shape", None) != embeds.shape[:2]:
        raise ModelError(
            f"The prompt encoder returned a pair, whose second item must be a mask of shape {tuple(embeds.shape[:2])}. "
            "If it is something else, such as a hidden state, wrap the encoder to return the embeddings alone."
        )
    return embeds, own_mask


@torch.no_grad()
def _keeps_length(encoder: nn.Module, vectors: Tensor, mask: Tensor) -> bool:
    """An encoder that pools to k embeddings looks as if it kept the length whenever the longest row has k vectors."""
    shorter, _ = _call(encoder, vectors[:1, :-1], torch.ones_like(mask[:1, :-1]))
    return shorter.shape[1] == mask.shape[1] - 1


def _encode_pictures(encoder: nn.Module, pictures: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """An image encoder takes `(N, C, H, W)`, so each picture is a row to it. A row's embeddings are then joined."""
    embeds, own_mask = _call(encoder, pictures[mask], None)
    real = mask.new_ones(embeds.shape[:2]) if own_mask is None else own_mask.bool()
    source = (mask.flatten().cumsum(dim=0) - 1).clamp(min=0).view_as(mask)
    return embeds[source].flatten(1, 2), (real[source] & mask[..., None]).flatten(1)


def _encode_by_length(encoder: nn.Module, vectors: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """Encode the rows of each length together, with no padding."""
    encoded: dict[int, Tensor] = {}
    for length in sorted(set(lengths)):
        rows = [row for row, other in enumerate(lengths) if other == length]
        group = vectors[rows, :length]
        embeds, mask = _call(encoder, group, group.new_ones(group.shape[:2], dtype=torch.bool))
        for place, row in enumerate(rows):
            encoded[row] = embeds[place] if mask is None else embeds[place, mask[place].bool()]
    pieces = [encoded[row] for row in range(len(lengths))]
    masks = [piece.new_ones(len(piece), dtype=torch.bool) for piece in pieces]
    return pad_sequence(pieces, batch_first=True), pad_sequence(masks, batch_first=True)
