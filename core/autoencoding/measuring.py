"""Which built-in metrics apply to a model's outputs."""

from typing import Any

from torch import Tensor, nn

from ...errors import ModelError
from ...losses.autoencoding import find, mask_for, require, row_sums
from ...losses.base import Batch
from ...losses.latent import importance_sampled_nll, kl_to_prior, posterior_of
from ...losses.reconstruction import negative_log_likelihood
from ...metrics.autoencoding import code_sums, posterior_sums, sparsity_sums
from ...metrics.tally import Sums
from .outputs import OutputScale, has_posterior


def unpadded(values: Tensor, batch: Batch, ndim: int = 2) -> Tensor:
    """A sequence batch as one line for each real position. Any other batch as it is."""
    mask = mask_for(values, batch, ndim)
    return values if mask is None else values[mask.bool()]


def bound_sums(outputs: Any, batch: Batch, scale: OutputScale, nll_samples: int) -> Sums:
    """The negative ELBO and the active units of a variational model, and its NLL on request."""
    if not has_posterior(outputs):
        if nll_samples:
            raise ModelError("nll_samples needs a variational model, whose outputs hold `mean` and `logvar`.")
        return {}
    mean, logvar = posterior_of(outputs, "The ELBO")
    from_logits = scale.activation == "sigmoid"
    kl = row_sums(kl_to_prior(mean, logvar), mask_for(mean, batch, ndim=3))
    bounds = {"negative_elbo": negative_log_likelihood(outputs, batch, scale.likelihood, from_logits) + kl}
    if nll_samples:
        bounds["nll"] = importance_sampled_nll(outputs, batch, nll_samples, scale.likelihood, from_logits)
    sums = {name: (values.sum(), len(values)) for name, values in bounds.items()}
    return {**sums, **posterior_sums(unpadded(mean, batch, ndim=3))}


def latent_sums(model: nn.Module, outputs: Any, batch: Batch, is_sparse: bool) -> Sums:
    """The use of a codebook, and of sparse latents."""
    sums: dict[str, Any] = {}
    codes = find(outputs, "codes")
    if codes is not None and not codes.is_floating_point() and (size := _codebook_size(model)):
        sums |= code_sums(unpadded(codes, batch), size)
    if is_sparse or find(outputs, "dead") is not None:
        sums |= sparsity_sums(unpadded(require(outputs, "latent", "L0"), batch, ndim=3))
    return sums


def _codebook_size(model: nn.Module) -> int | None:
    """The `codebook_size` of the model or its config, or else the length of its only embedding table."""
    for owner in (model, getattr(model, "config", None)):
        if isinstance(size := getattr(owner, "codebook_size", None), int):
            return size
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return tables[0].num_embeddings if len(tables) == 1 else None
