"""Corruption of the input, for denoising. It draws from PyTorch's global generator, which checkpoints save."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from ...errors import DataError, SettingError
from ...losses.autoencoding import TARGET, mask_for
from ...losses.base import Batch
from ..batches import count_rows
from .inputs import ModelInputs, is_signal

Noise: TypeAlias = Callable[[Tensor], Tensor]

_AWAITS_NOISE = "trainersmith.awaits_noise"


def gaussian(inputs: Tensor, std: float) -> Tensor:
    return inputs + std * torch.randn_like(inputs)


def dropout(inputs: Tensor, share: float) -> Tensor:
    """Unlike a dropout layer, this doesn't scale up what is left."""
    return inputs.masked_fill(torch.rand(inputs.shape, device=inputs.device) < share, 0)


def patches(inputs: Tensor, share: float, size: int, time_axis: int = 1) -> Tensor:
    """Zero squares of images, in all channels, or spans along `time_axis` of anything else."""
    axes = (2, 3) if inputs.ndim == 4 else (time_axis,)
    grid = [math.ceil(side / size) if axis in axes else 1 for axis, side in enumerate(inputs.shape)]
    dropped = torch.rand(len(inputs), *grid[1:], device=inputs.device) < share
    for axis in axes:
        dropped = dropped.repeat_interleave(size, axis).narrow(axis, 0, inputs.shape[axis])
    return inputs.masked_fill(dropped, 0)


def noise_function(noise: Noise | str | None, level: float, patch_size: int) -> Noise | None:
    """The user's own function, or the one that the settings describe."""
    if not isinstance(noise, str):
        return noise
    kinds: dict[str, Noise] = {
        "gaussian": partial(gaussian, std=level),
        "dropout": partial(dropout, share=level),
        "patches": partial(patches, share=level, size=patch_size),
    }
    if noise not in kinds:
        raise SettingError(f"noise={noise!r} is unknown. Use one of {list(kinds)}, or pass the trainer a function.")
    if level < 0 or (noise != "gaussian" and level > 1):
        raise SettingError(f"noise_level={level} is out of range: a share lies in [0, 1], and a deviation above 0.")
    if patch_size < 1:
        raise SettingError(f"noise_patch_size must be at least 1, not {patch_size}.")
    return kinds[noise]


def awaiting_noise(batch: Batch) -> Batch:
    """The batch with a mark that `with_noise` takes off, so that preparing a batch twice doesn't corrupt it twice."""
    return {**batch, _AWAITS_NOISE: torch.ones(count_rows(batch), dtype=torch.bool)}


def without_noise(batch: Batch) -> Batch:
    """The batch without the mark of `awaiting_noise`."""
    return {name: value for name, value in batch.items() if name != _AWAITS_NOISE}


def with_noise(noise: Noise, batch: Batch, inputs: ModelInputs) -> Batch:
    """A marked batch with its input corrupted and its target clean. Any other batch as it is."""
    if _AWAITS_NOISE not in batch:
        return batch
    key = inputs.key(batch)
    if is_signal(batch) and isinstance(noise, partial) and noise.func is patches:
        noise = partial(noise, time_axis=2)
    mask = mask_for(batch[key], batch) if inputs.patches is None else None
    return {**without_noise(batch), TARGET: inputs.target(batch), key: _corrupt(noise, batch[key], mask)}


def _corrupt(noise: Noise, inputs: Tensor, mask: Tensor | None) -> Tensor:
    """`inputs` with noise on all but the padding."""
    # The user's function may work in place, and `inputs` is the target too.
    noisy = noise(inputs.clone())
    if not isinstance(noisy, Tensor):
        raise DataError(f"The noise function returned a {type(noisy).__name__}. Return the corrupted batch, a tensor.")
    if mask is None or noisy.shape != inputs.shape:
        return noisy
    return torch.where(mask.bool().reshape(*mask.shape, *[1] * (inputs.ndim - mask.ndim)), noisy, inputs)
