"""Encoders and decoders: a stack of dense layers, or of strided convolutions."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer


class Body(GradientCheckpointingLayer, nn.Sequential):
    """A stack of layers that activation checkpointing runs again, as a whole, in the backward pass."""


class MoveAxis(nn.Module):
    def __init__(self, source: int, destination: int) -> None:
        super().__init__()
        self.source, self.destination = source, destination

    def forward(self, values: Tensor) -> Tensor:
        return values.movedim(self.source, self.destination)


def mlp_encoder(shape: Sequence[int], widths: Sequence[int], out: Sequence[int], activation: str) -> Body:
    """From `(..., *shape)` to `(..., *out)`, so that a sequence is encoded position by position."""
    sizes = [math.prod(shape), *widths, math.prod(out)]
    layers: list[nn.Module] = [nn.Flatten(-len(shape))] if len(shape) > 1 else []
    for before, after in pairwise(sizes):
        layers += [nn.Linear(before, after), ACT2FN[activation]]
    layers.pop()
    return Body(*layers, *([nn.Unflatten(-1, tuple(out))] if len(out) > 1 else []))


def mlp_decoder(shape: Sequence[int], widths: Sequence[int], latent: Sequence[int], activation: str) -> Body:
    return mlp_encoder(latent, widths[::-1], shape, activation)


def conv_encoder(shape: Sequence[int], widths: Sequence[int], size: int, activation: str, grid: bool) -> Body:
    """From `(B, C, H, W)` to `(B, size)`, or with `grid` to `(B, h, w, size)`. Each layer halves the image."""
    channels = [shape[0], *widths]
    layers: list[nn.Module] = []
    for before, after in pairwise(channels):
        layers += [nn.Conv2d(before, after, kernel_size=3, stride=2, padding=1), ACT2FN[activation]]
    if grid:
        return Body(*layers, MoveAxis(1, -1), nn.Linear(channels[-1], size))
    return Body(*layers, nn.Flatten(), nn.Linear(channels[-1] * math.prod(_sides(shape, widths)[-1]), size))


def conv_decoder(shape: Sequence[int], widths: Sequence[int], size: int, activation: str, grid: bool) -> Body:
    channels, sides = [shape[0], *widths], _sides(shape, widths)
    layers: list[nn.Module]
    if grid:
        layers = [nn.Linear(size, channels[-1]), MoveAxis(-1, 1)]
    else:
        layers = [nn.Linear(size, channels[-1] * math.prod(sides[-1])), nn.Unflatten(1, (channels[-1], *sides[-1]))]
    for level in reversed(range(len(widths))):
        # A kernel of 4 doubles a side and one of 3 doubles it less one, which undoes halving an odd side.
        height, width = (4 - side % 2 for side in sides[level])
        upsample = nn.ConvTranspose2d(channels[level + 1], channels[level], (height, width), stride=2, padding=1)
        layers += [ACT2FN[activation], upsample]
    return Body(*layers)


def _sides(shape: Sequence[int], widths: Sequence[int]) -> list[tuple[int, int]]:
    """The image's height and width before each convolution, and after the last."""
    return [(math.ceil(shape[1] / 2**level), math.ceil(shape[2] / 2**level)) for level in range(len(widths) + 1)]
