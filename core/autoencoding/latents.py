"""Finding a model's latents, and drawing new ones."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...collators.autoencoder_columns import MASKS
from ...errors import ModelError
from ...losses.autoencoding import MASK, find
from ...losses.base import Batch
from .outputs import recording


def encode(model: nn.Module, inputs: Tensor, batch: Batch, run: Callable[[], Any]) -> Tensor:
    """The latents from `model.encode`. Without one, `run` the model, and read its outputs or its encoder's."""
    if callable(method := getattr(model, "encode", None)):
        further = list(inspect.signature(method).parameters)[1:]
        columns = {**({"mask": batch[MASK].bool()} if MASK in batch and set(further) & set(MASKS) else {}), **batch}
        latents = _latents_in(method(inputs, **{name: columns[name] for name in further if name in columns}))
    else:
        # The encoder is watched rather than called, since `forward` may prepare its input.
        encoder = getattr(model, "encoder", None) or getattr(model, "base_model", None)
        with recording(encoder if isinstance(encoder, nn.Module) and encoder is not model else None) as calls:
            latents = _named_latents(run())
        if latents is None and calls:
            latents = _latents_in(calls[0][1])
    if latents is None:
        raise ModelError(
            f"No latents were found in {type(model).__name__}. Give it an `encode` method or an `encoder` module that "
            "returns them, or return them from `forward` as 'latent'."
        )
    return latents


def draw_like(latents: Tensor, count: int) -> Tensor:
    """Draws from the Gaussian with the mean and the full covariance of `latents`, which is never formed."""
    mean = latents.mean(0)
    mixture = torch.randn(count, len(latents), dtype=latents.dtype) / max(1, len(latents) - 1) ** 0.5
    offsets: Tensor = torch.tensordot(mixture, latents - mean, dims=1)
    return mean + offsets


def _named_latents(outputs: Any) -> Tensor | None:
    found = (find(outputs, name) for name in ("mean", "quantized", "latent"))
    return next((value for value in found if value is not None), None)


def _latents_in(encoded: Any) -> Tensor | None:
    """An encoder may return a tensor, `(mean, logvar)`, a distribution, or a dict of such things."""
    encoded = getattr(encoded, "latent_dist", encoded)
    if isinstance(encoded, Tensor):
        return encoded
    if isinstance(encoded, tuple | list):
        return _latents_in(encoded[0]) if encoded else None
    named = _named_latents(encoded)
    return find(encoded, "last_hidden_state") if named is None else named
