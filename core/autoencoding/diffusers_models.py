"""diffusers' autoencoders, whose forward keeps the posterior and the codes to itself. diffusers isn't imported."""

import os
import shutil
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import SAFE_WEIGHTS_NAME

from ...losses.base import Batch
from .outputs import recording


def diffusers_kind(model: nn.Module) -> str | None:
    """`"AutoencoderKL"`, `"VQModel"` or None."""
    names = [cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("diffusers.")]
    return next((name for name in names if name in ("AutoencoderKL", "VQModel")), None)


def save_for_diffusers(model: Any, folder: Path) -> None:
    """Add what a diffusers model's own `from_pretrained` looks for to the weights that `Trainer` has written."""
    if not any(cls.__module__.startswith("diffusers.") for cls in type(model).__mro__):
        return
    weights, own_name = folder / SAFE_WEIGHTS_NAME, folder / "diffusion_pytorch_model.safetensors"
    if hasattr(model, "save_config") and weights.is_file():
        model.save_config(folder)
        own_name.unlink(missing_ok=True)
        try:
            os.link(weights, own_name)
        except OSError:  # Not every file system has hard links.
            shutil.copyfile(weights, own_name)


def run_with_posterior(model: Any, run: Callable[[Batch], Any], batch: Batch) -> Any:
    """Run an `AutoencoderKL` on a draw from its posterior, and add `mean`, `logvar` and `latent` to its outputs."""
    with (
        recording(model.quant_conv or model.encoder) as encoded,
        recording(model.post_quant_conv or model.decoder) as decoded,
    ):
        outputs = run({"sample_posterior": True, **batch})
    # Tiles overlap, and are blended after the layers that are recorded here.
    if isinstance(outputs, MutableMapping) and not model.use_tiling:
        mean, logvar = torch.cat([result for _, result in encoded]).chunk(2, dim=1)
        outputs["mean"], outputs["logvar"] = mean, logvar.clamp(-30, 20)  # the bounds that it samples with
        outputs["latent"] = torch.cat([arguments[0] for arguments, _ in decoded])
    return outputs


def run_with_codes(model: Any, run: Callable[[Batch], Any], batch: Batch) -> Any:
    """Run a `VQModel`, and add `latent`, `quantized` and `codes` to its outputs."""
    with recording(model.quantize) as calls:
        outputs = run(batch)
    if isinstance(outputs, MutableMapping) and len(calls) == 1 and model.quantize.remap is None:
        (latent,), (_, _, (_, _, codes)) = calls[0]
        codes = codes.reshape(len(latent), *latent.shape[2:])
        outputs["latent"], outputs["codes"] = latent, codes
        outputs["quantized"] = model.quantize.embedding(codes).movedim(-1, 1)
    return outputs
