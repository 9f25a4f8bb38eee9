"""The built-in autoencoder metrics, as sums over a batch and the figures that follow from their means."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..losses.perceptual import SSIM_SMALLEST_SIDE, structural_similarity
from .tally import Sums

# Burda et al. (2016) call a unit active if its posterior mean varies this much over the data.
ACTIVE_VARIANCE = 0.01


def error_sums(reconstruction: Tensor, target: Tensor, counted: Tensor | None = None) -> Sums:
    """For MSE, MAE and explained variance, over the elements that are `counted`.

    The first axis runs over examples, or over the positions of sequences.
    """
    error = reconstruction - target if counted is None else (reconstruction - target).masked_fill(~counted, 0)
    count = error.numel() if counted is None else counted.sum()
    sums = {"mse": (error.square().sum(), count), "mae": (error.abs().sum(), count)}
    return {**sums, **_moments("target", target, counted), **_moments("error", error, counted)}


def target_variances(means: Mapping[str, Tensor]) -> Tensor | None:
    """Each feature's variance, from the means of `error_sums`."""
    return _variances(means, "target")


def image_sums(reconstruction: Tensor, target: Tensor) -> Sums:
    """For PSNR and SSIM, from images on which 0 is black and 1 is white."""
    sums = {"pixel_mse": ((reconstruction - target).square().sum(), target.numel())}
    if min(target.shape[2:]) >= SSIM_SMALLEST_SIDE:
        sums["ssim"] = (structural_similarity(reconstruction, target).sum(), len(target))
    return sums


def posterior_sums(mean: Tensor) -> Sums:
    """For the number of active units."""
    return _moments("posterior", mean)


def code_sums(codes: Tensor, codebook_size: int) -> Sums:
    """For the codebook's perplexity and use."""
    return {"codes": (torch.bincount(codes.flatten(), minlength=codebook_size), codes.numel())}


def sparsity_sums(latent: Tensor) -> Sums:
    """For L0 and the share of latents that never fire."""
    fired = (latent != 0).reshape(len(latent), -1).sum(0)
    return {"l0": (fired.sum(), len(latent)), f"fired/{len(fired)}": (fired, len(latent))}


def summarise(means: Mapping[str, Tensor]) -> dict[str, float]:
    """The figures for the log."""
    figures = {name: means[name] for name in ("mse", "mae", "ssim", "negative_elbo", "nll", "l0") if name in means}
    total, unexplained = _variances(means, "target"), _variances(means, "error")
    if total is not None and unexplained is not None and total.sum() != 0:
        figures["explained_variance"] = 1 - unexplained.sum() / total.sum()
    if "pixel_mse" in means:
        figures["psnr"] = -10 * means["pixel_mse"].log10()
    if (spread := _variances(means, "posterior")) is not None:
        figures["active_units"] = (spread > ACTIVE_VARIANCE).sum()
    if "codes" in means:
        figures["codebook_perplexity"] = torch.special.entr(means["codes"]).sum().exp()
        figures["codebook_use"] = (means["codes"] > 0).double().mean()
    if (fired := _of_one_shape(means, "fired")) is not None:
        figures["dead_latent_share"] = (fired == 0).double().mean()
    return {name: float(value) for name, value in figures.items()}


def _moments(name: str, values: Tensor, counted: Tensor | None = None) -> Sums:
    # A variance is the difference of these two, which single precision loses for data far from zero.
    values = values.reshape(len(values), -1).to(torch.float32 if values.device.type == "mps" else torch.float64)
    count: Tensor | int = len(values)
    if counted is not None:
        counted = counted.reshape(values.shape)
        values, count = values.masked_fill(~counted, 0), counted.sum(0)
    return {f"{name}/{values.shape[1]}": (torch.stack([values.sum(0), values.square().sum(0)]), count)}


def _variances(means: Mapping[str, Tensor], name: str) -> Tensor | None:
    moments = _of_one_shape(means, name)
    return None if moments is None else (moments[1] - moments[0].square()).clamp_min(0)


def _of_one_shape(means: Mapping[str, Tensor], name: str) -> Tensor | None:
    """A figure for each feature means nothing if the number of features differs between batches."""
    found = [value for key, value in means.items() if key.startswith(f"{name}/")]
    return found[0] if len(found) == 1 else None
