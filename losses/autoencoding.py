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
TARGET_MASK = "target_mask"
"""Shaped like the target: which of its elements count. It marks missing values, and the padding of a signal."""
LATENT_MASK = "latent_mask"
"""Which of a signal's latent vectors are not padding."""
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
    has_own_target: bool = False  # whether the rows or the noise made the target differ from the input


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


def mask_name(values: Tensor, batch: Batch, ndim: int = 2) -> str | None:
    """The column that says which of `values` count. They are shaped like the target, or with `ndim=3` are latents."""
    if TARGET_MASK in batch and ndim == 2:
        return TARGET_MASK if batch[TARGET_MASK].shape == values.shape else None
    name = LATENT_MASK if TARGET_MASK in batch else MASK
    return name if name in batch and values.ndim >= ndim and values.shape[:2] == batch[name].shape else None


def mask_for(values: Tensor, batch: Batch, ndim: int = 2) -> Tensor | None:
    """The mask that `mask_name` names. It covers the leading dimensions of `values`."""
    name = mask_name(values, batch, ndim)
    return None if name is None else batch[name]


def row_sums(values: Tensor, mask: Tensor | None) -> Tensor:
    """The sum within each example, with what is masked left out."""
    if mask is not None:
        values = values.reshape(*mask.shape, -1).sum(-1).masked_fill(mask == 0, 0)
    return values.reshape(len(values), -1).sum(1)


def reduced(values: Tensor, batch: Batch, reduction: str, ndim: int = 2) -> Term:
    """A term that sums within each example, or averages over all elements, with what is masked left out."""
    mask = mask_name(values, batch, ndim)
    if reduction == "sum":
        return Term(row_sums(values, None if mask is None else batch[mask]))
    return Term(values) if mask is None else Term(values.reshape(*batch[mask].shape, -1).mean(-1), per=mask)


def _describe(outputs: Any) -> str:
    return str(list(outputs)) if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
