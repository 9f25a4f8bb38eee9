"""Losses that shape the distribution of the latents. The prior is the standard normal."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from ..errors import LossError, ModelError, SettingError
from .autoencoding import DECODING, find, mask_for, reduced, require, row_sums
from .base import Batch, Loss
from .precision import widened
from .reconstruction import Likelihood, Reduction, checked_reduction, negative_log_likelihood
from .term import StepTerm, Term

if TYPE_CHECKING:
    from transformers import TrainerState


def posterior_of(outputs: Any, user: str) -> tuple[Tensor, Tensor]:
    """The mean and log-variance of the diagonal Gaussian posterior."""
    mean, logvar = require(outputs, "mean", user), require(outputs, "logvar", user)
    if mean.shape != logvar.shape:
        raise ModelError(f"The posterior's mean has shape {tuple(mean.shape)}, but its logvar {tuple(logvar.shape)}.")
    return widened(mean), widened(logvar)


def kl_to_prior(mean: Tensor, logvar: Tensor) -> Tensor:
    """KL(N(mean, exp(logvar)) ‖ N(0, 1)) for each latent unit, in nats."""
    return 0.5 * (mean * mean + logvar.expm1() - logvar)


class KL(Loss):
    """KL divergence from the posterior, given by the outputs `mean` and `logvar`, to the prior.

    Kingma and Welling (2014), Auto-Encoding Variational Bayes. A model with another posterior may return each
    example's divergence as `kl` instead.

    Args:
        beta: The weight (Higgins et al., 2017, β-VAE).
        warmup_steps: The weight rises linearly from 0 to `beta` over this many optimizer steps.
        free_bits: Each unit of each example counts for at least this many nats, so nothing pushes it lower. Kingma
            et al. (2016) apply the floor to a batch's mean, which would make the loss depend on the batch size.
        reduction: `"sum"` over the units of each example, or their `"mean"`.
    """

    def __init__(
        self, beta: float = 1.0, warmup_steps: int = 0, free_bits: float = 0.0, reduction: Reduction = "sum"
    ) -> None:
        if min(beta, warmup_steps, free_bits) < 0:
            raise SettingError(f"KL got {beta=}, {warmup_steps=}, {free_bits=}. None of them can be negative.")
        self.beta, self.warmup_steps, self.free_bits = beta, warmup_steps, free_bits
        self.reduction = checked_reduction(reduction)

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        given = find(outputs, "kl") if find(outputs, "logvar") is None else None
        if given is not None and not self.free_bits and self.reduction == "sum":
            term = reduced(given, batch, "sum", ndim=3) if given.ndim else Term(given)
        else:
            values = kl_to_prior(*posterior_of(outputs, "KL"))
            if self.free_bits:
                values = values.clamp_min(self.free_bits)
            term = reduced(values, batch, self.reduction, ndim=3)
        return {"kl": term.scaled(self._warmed_up if self.warmup_steps else self.beta)}

    def _warmed_up(self, state: TrainerState) -> float:
        return self.beta * min(1.0, state.global_step / self.warmup_steps)


class ImportanceWeighted(Loss):
    """The negative importance-weighted bound, which takes the place of both the reconstruction loss and `KL`.

    Burda et al. (2016), Importance Weighted Autoencoders. It needs the outputs `mean` and `logvar`, and a model with
    a `decode` method or a `decoder`.

    Args:
        num_samples: Latents drawn for each example. More make the bound tighter.
        likelihood: `"bernoulli"`, on the decoder's logits, or `"gaussian"`, with variance ½.
    """

    def __init__(self, num_samples: int = 5, likelihood: Likelihood = "bernoulli") -> None:
        if num_samples < 1:
            raise SettingError(f"num_samples must be at least 1, not {num_samples}.")
        if likelihood not in ("bernoulli", "gaussian"):
            raise SettingError(f"likelihood={likelihood!r} is unknown. Use 'bernoulli' or 'gaussian'.")
        self.num_samples, self.likelihood = num_samples, likelihood

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        return {"iwae": Term(importance_sampled_nll(outputs, batch, self.num_samples, self.likelihood))}


def importance_sampled_nll(
    outputs: Any, batch: Batch, num_samples: int, likelihood: Likelihood, from_logits: bool = True
) -> Tensor:
    """-log of the mean of p(x, z) / q(z | x) over draws from the posterior, for each example."""
    if DECODING not in batch:
        raise LossError("Importance sampling decodes latents of its own, which needs AutoencoderTrainer.")
    mean, logvar = posterior_of(outputs, "Importance sampling")
    mask, std = mask_for(mean, batch, ndim=3), (logvar / 2).exp()
    log_weights = []
    # One draw at a time, so that evaluation with thousands of them holds one batch of reconstructions.
    for _ in range(num_samples):
        noise = torch.randn_like(mean)
        latent = mean + std * noise
        log_prior_ratio = row_sums(0.5 * (noise.square() + logvar - latent.square()), mask)
        decoded = batch[DECODING].decode(latent, outputs)
        log_weights.append(log_prior_ratio - negative_log_likelihood(decoded, batch, likelihood, from_logits))
    return math.log(num_samples) - torch.stack(log_weights).logsumexp(0)


class MMD(Loss):
    """The unbiased squared maximum mean discrepancy between a batch's `latent` output and draws from the prior.

    Tolstikhin et al. (2018), Wasserstein Auto-Encoders. It compares examples with each other, so without `whole_step`
    it depends on how rows are split into batches. A single row gives 0.

    Args:
        kernel: `"imq"`, c / (c + d²), or `"rbf"`, exp(-d² / c).
        scale: The constant c. By default twice the number of latent units, the prior's expected d².
        whole_step: Compare all the latents of an optimizer step, over its micro-batches and processes, as a `StepTerm`.
    """

    def __init__(
        self, kernel: Literal["imq", "rbf"] = "imq", scale: float | None = None, *, whole_step: bool = False
    ) -> None:
        if kernel not in ("imq", "rbf"):
            raise SettingError(f"kernel={kernel!r} is unknown. Use 'imq' or 'rbf'.")
        if scale is not None and scale <= 0:
            raise SettingError(f"MMD's scale must be positive, not {scale}.")
        self.kernel, self.scale, self.whole_step = kernel, scale, whole_step

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        latent = widened(require(outputs, "latent", "MMD"))
        tensors = [latent] if (mask := mask_for(latent, batch, ndim=3)) is None else [latent, mask]
        return {"mmd": StepTerm(self._estimate, *tensors) if self.whole_step else Term(self._estimate(*tensors))}

    def _estimate(self, latent: Tensor, mask: Tensor | None = None) -> Tensor:
        latent = (latent if mask is None else latent[mask.bool()]).flatten(1)
        count = len(latent)
        if count < 2:
            return latent.sum() * 0
        prior = torch.randn_like(latent)
        # A point's kernel with itself is 1, and the unbiased estimate leaves those out.
        within = self._gram(latent, latent).sum() + self._gram(prior, prior).sum() - 2 * count
        return within / (count * (count - 1)) - 2 * self._gram(latent, prior).mean()

    def _gram(self, left: Tensor, right: Tensor) -> Tensor:
        squared = (left.square().sum(1, keepdim=True) + right.square().sum(1) - 2 * left @ right.T).clamp_min(0)
        ratio = squared / (self.scale or 2 * left.shape[1])
        return (1 + ratio).reciprocal() if self.kernel == "imq" else (-ratio).exp()
