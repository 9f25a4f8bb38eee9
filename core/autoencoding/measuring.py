"""Which built-in metrics apply to a model's outputs."""

from typing import Any

from torch import Tensor, nn

from ...errors import ModelError
from ...losses.autoencoding import TARGET_MASK, find, mask_for, mask_name, require, row_sums
from ...losses.base import Batch
from ...losses.latent import importance_sampled_nll, kl_to_prior, posterior_of
from ...losses.reconstruction import negative_log_likelihood
from ...metrics.autoencoding import code_sums, error_sums, posterior_sums, sparsity_sums
from ...metrics.tally import Sums
from ...models.boundary.rounding import is_close, tolerance_of
from .inputs import is_signal
from .outputs import OutputScale, has_posterior


def unpadded(values: Tensor, batch: Batch, ndim: int = 2) -> Tensor:
    """A sequence batch as one line for each real position. Any other batch as it is."""
    mask = mask_for(values, batch, ndim)
    return values if mask is None else values[mask.bool()]


def reconstruction_sums(reconstruction: Tensor, target: Tensor, batch: Batch) -> Sums:
    """The errors of what counts. A sequence's or a signal's features are those of one position."""
    if mask_name(target, batch) != TARGET_MASK:
        return error_sums(unpadded(reconstruction, batch), unpadded(target, batch))
    tensors = [reconstruction, target, batch[TARGET_MASK].bool()]
    return error_sums(*(each.transpose(1, 2).flatten(0, 1) if is_signal(batch) else each for each in tensors))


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
    if (
        codes is not None
        and not codes.is_floating_point()
        and (size := _codebook_size(model, codes, find(outputs, "quantized")))
    ):
        sums |= code_sums(unpadded(codes[..., None], batch, ndim=3), size)
    if is_sparse or find(outputs, "dead") is not None:
        sums |= sparsity_sums(unpadded(require(outputs, "latent", "L0"), batch, ndim=3))
    return sums


def _codebook_size(model: nn.Module, codes: Tensor, quantized: Tensor | None) -> int | None:
    """The `codebook_size` of the model or of a part of it, or else the length of the table that `codes` index."""
    for module in model.modules():
        for owner in (module, getattr(module, "config", None)):
            if isinstance(size := getattr(owner, "codebook_size", None), int):
                return size
    for name, table in model.named_modules():
        if not isinstance(table, nn.Embedding):
            continue
        if "codebook" in name.lower():
            return table.num_embeddings
        # Any other table may hold classes or positions, so its entries have to be the quantised vectors.
        if quantized is not None and quantized.numel() == codes.numel() * table.embedding_dim:
            entries = table(codes.clamp(0, table.num_embeddings - 1))
            ordered = [each.flatten().float().sort().values for each in (entries, quantized)]
            if is_close(ordered[0], ordered[1], tolerance_of(model, codes.device)):
                return table.num_embeddings
    return None
