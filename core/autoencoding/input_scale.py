"""Fitting a sparse autoencoder's scale, so that its learning rate and thresholds suit inputs of any size."""

import math
from typing import Any

import torch
from torch import nn

from ...models.autoencoders import SparseAutoencoder
from .dead_latents import sparse_autoencoders_in
from .description import Description
from .inference import Inference
from .outputs import recording

_ROWS = 2048


def fit_input_scale(model: SparseAutoencoder, inference: Inference, rows: Any) -> None:
    """Centre what reaches `model` from `rows`, and give it a variance of 1 on average."""
    with recording(model.encoder) as calls:
        inference.run_on(rows, _ROWS)
    if not calls:
        return
    inputs = [arguments[0].cpu().double() / model.input_scale.cpu() + model.input_mean.cpu() for arguments, _ in calls]
    is_vector = len(model.config.input_shape) == 1
    values = torch.cat([each.flatten(0, -2) if is_vector else each.reshape(-1, 1) for each in inputs])
    values = values[values.ne(0).any(1)] if is_vector else values  # Sequences are padded with zeros.
    mean = values.mean(0) if is_vector else 0
    if 0 < (spread := float((values - mean).square().mean().sqrt())) < math.inf:
        model._set_scale(1 / spread, torch.as_tensor(mean).tolist() if is_vector else None)


def restore_input_scales(module: nn.Module, description: Description) -> None:
    """Give each sparse autoencoder in `module` its saved scale, which an adapter or an engine's shards may lack."""
    for model, (scale, mean) in zip(sparse_autoencoders_in(module), description.input_scales, strict=False):
        if scale is not None or mean is not None:
            model._set_scale(scale, mean)
