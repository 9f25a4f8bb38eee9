"""What the autoencoder losses read from a model's outputs and from the batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..errors import LossError, ModelError
from .base import Batch
from .precision import widened
from .term import Term

TARGET = "target"
MASK = "attention_mask"
DECODING = "_decoding"

# The names under which each output is looked for, ours first.
_NAMES = {
    "reconstruction": ("reconstruction", "recon_x"),
    "logits": ("logits", "sample"),
    "latent": ("latent", "latents", "z"),
    "mean": ("mean", "mu"),
    "logvar": ("logvar", "log_var"),
    "codes": ("codes", "indices"),
}


@dataclass(frozen=True)
class Decoding:
    """What only the trainer knows about the model. It travels in the batch, so that no loss holds the model."""

    reconstruct: Callable[[Any, Batch], Tensor]  # outputs to the reconstruction on the data's scale
    decode: Callable[[Tensor, Any], Any]  # latents, and the forward's outputs as a pattern, to outputs
    activation: str | None  # what `reconstruct` applies to logits


def find(outputs: Any, name: str) -> Tensor | None:
    """The output called `name` or one of its usual aliases, from a mapping or an object's attributes."""
    for alias in _NAMES.get(name, (name,)):
        value = outputs.get(alias) if isinstance(outputs, Mapping) else getattr(outputs, alias, None)
        if isinstance(value, Tensor):
            return value
    return None


def require(outputs: Any, name: str, user: str) -> Tensor:
    """The output called `name`, which `user` can't do without."""
    value = find(outputs, name)
    if value is None:
        raise ModelError(
            f"{user} needs an output named {' or '.join(map(repr, _NAMES.get(name, (name,))))}, but the model returned "
            f"{_describe(outputs)}. Return a dict or ModelOutput that holds it."
        )
    return value


def logits_of(outputs: Any) -> Tensor | None:
    """The decoder's output before any activation: `logits`, a bare tensor, or a tuple's first tensor but the loss."""
    if isinstance(outputs, Tensor):
        return outputs if outputs.ndim else None
    if isinstance(outputs, tuple | list) and not hasattr(outputs, "_fields"):
        return next((item for item in outputs if isinstance(item, Tensor) and item.ndim), None)
    return find(outputs, "logits")


def declared_reconstruction(outputs: Any) -> Tensor:
    """The reconstruction as the model gave it. One named `reconstruction` wins over the logits."""
    named = find(outputs, "reconstruction")
    value = logits_of(outputs) if named is None else named
    if value is None:
        raise ModelError(
            f"The model returned {_describe(outputs)}, with no reconstruction. Return it bare, or in a dict under "
            "'reconstruction' or 'logits'."
        )
    return value


def reconstruction_and_target(outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """The reconstruction on the data's scale, and the target, in one shape and at least single precision."""
    decoding = batch.get(DECODING)
    return with_target(decoding.reconstruct(outputs, batch) if decoding else declared_reconstruction(outputs), batch)


def with_target(prediction: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """`prediction` and the batch's target, in one shape and at least single precision."""
    if TARGET not in batch:
        raise LossError(
            f"The batch has no {TARGET!r}, only {list(batch)}. AutoencoderTrainer adds it. With another trainer, give "
            f"the rows a {TARGET!r} column."
        )
    target = batch[TARGET]
    if prediction.shape != target.shape:
        raise ModelError(
            f"The reconstruction has shape {tuple(prediction.shape)}, but the target has {tuple(target.shape)}. They "
            "are never broadcast: reshape the model's output to the target's shape."
        )
    prediction = widened(prediction)
    return prediction, target.to(prediction.dtype)


def mask_for(values: Tensor, batch: Batch, ndim: int = 2) -> Tensor | None:
    """The batch's padding mask, if `values` has at least `ndim` dimensions and the first two are the mask's."""
    mask: Tensor | None = batch.get(MASK)
    return mask if mask is not None and values.ndim >= ndim and values.shape[:2] == mask.shape else None


def row_sums(values: Tensor, mask: Tensor | None) -> Tensor:
    """The sum within each example, padding left out."""
    if mask is None:
        return values.reshape(len(values), -1).sum(1)
    return values.reshape(*mask.shape, -1).sum(2).masked_fill(mask == 0, 0).sum(1)


def reduced(values: Tensor, mask: Tensor | None, reduction: str) -> Term:
    """A term that sums within each example, or averages over all elements. Padding is left out of both."""
    if reduction == "sum":
        return Term(row_sums(values, mask))
    return Term(values) if mask is None else Term(values.reshape(*mask.shape, -1).mean(2), per=MASK)


def _describe(outputs: Any) -> str:
    return str(list(outputs)) if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
