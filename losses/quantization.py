"""The two halves of the vector-quantisation loss: van den Oord et al. (2017), Neural Discrete Representation Learning.

Both read the outputs `latent`, the encoder's vectors, and `quantized`, their nearest codebook entries as looked up,
before the straight-through estimator.
"""

from typing import Any

from torch import Tensor

from ..errors import ModelError
from .autoencoding import reduced, require
from .base import Batch, Loss
from .precision import widened
from .term import Term


class Codebook(Loss):
    """The mean of (`quantized` - sg(`latent`))², which moves codebook entries towards the encoder's vectors."""

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        latent, quantized = _vectors(outputs, "Codebook")
        return {"codebook": reduced((quantized - latent.detach()).square(), batch, "mean", ndim=3)}


class Commitment(Loss):
    """The mean of (`latent` - sg(`quantized`))², which keeps the encoder's vectors near their codebook entries.

    Args:
        beta: The weight.
    """

    def __init__(self, beta: float = 0.25) -> None:
        self.beta = beta

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        latent, quantized = _vectors(outputs, "Commitment")
        term = reduced((latent - quantized.detach()).square(), batch, "mean", ndim=3)
        return {"commitment": term.scaled(self.beta)}


def _vectors(outputs: Any, user: str) -> tuple[Tensor, Tensor]:
    latent, quantized = require(outputs, "latent", user), require(outputs, "quantized", user)
    if latent.shape != quantized.shape:
        raise ModelError(
            f"{user} needs `latent` and `quantized` in one shape, not {tuple(latent.shape)} and "
            f"{tuple(quantized.shape)}."
        )
    return widened(latent), widened(quantized)
