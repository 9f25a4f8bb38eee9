"""The weighted sum of terms, and the terms of a model that brings its own loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import LossError
from ...losses.base import Batch
from ...losses.term import Per, Term
from .step import weights_of

SOLE_TERM = "loss"
"""The name of a term that was returned alone. It isn't logged beside the objective."""


class NoLossError(LossError):
    """The model returned no loss, and none was given. `predict` goes on without one."""


def weighted_sum(shares: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """A term of weight 0 is left out, so that a NaN in something that is only logged does no harm."""
    parts = [share if weights[name] == 1 else weights[name] * share for name, share in shares.items() if weights[name]]
    # At the start of a warm-up every weight may be 0, and the backward pass still needs a graph.
    parts = parts or [0 * share for share in shares.values()]
    return sum(parts[1:], parts[0])


def require_gradients(shares: Mapping[str, Tensor], weights: Mapping[str, float]) -> None:
    for name, share in shares.items():
        # A formula may well return a constant zero for a batch that it doesn't apply to.
        if weights[name] and not share.requires_grad and share != 0:
            raise LossError(
                f"The loss term {name!r} has no gradient, so it would train nothing. Decoded text, argmax, .item(), "
                ".detach() and no_grad all cut the graph. For a loss on generated text, use TextLossTrainer. To only "
                "log the term, give it weight=0."
            )


def own_loss(outputs: Any) -> Tensor | None:
    """The loss in a model's output: the entry `loss`, or a scalar that comes first or alone."""
    if isinstance(outputs, Mapping) or hasattr(outputs, "loss"):
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs.loss
        return loss if isinstance(loss, Tensor) else None
    first = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
    return first if isinstance(first, Tensor) and first.ndim == 0 else None


def mean_as_term(mean: Tensor, per: Per, batch: Batch) -> Term:
    """A mean that was already taken over this batch, as a term that weighs it by the batch's count."""
    return Term(mean if per == "example" else mean.expand(weights_of(per, batch).shape), per)


def has_token_labels(batch: Batch) -> bool:
    return isinstance(labels := batch.get("labels"), Tensor) and labels.dtype == torch.long


def term_logs(values: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    return {f"{prefix}{name}_loss": float(value) for name, value in values.items() if name != SOLE_TERM}
