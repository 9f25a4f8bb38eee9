"""The term of a model that brings its own loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

from ...errors import LossError
from ...losses.base import Batch
from ...losses.term import Per, Term
from ..batches import count_rows
from ..model.forward import own_module
from .predictions import per_row
from .step import denominator, weights_of


class NoLossError(LossError):
    """The model returned no loss, and none was given. `predict` goes on without one."""


def own_loss(outputs: Any) -> Tensor | None:
    """The loss in a model's output: the entry `loss`, or a scalar that comes first or alone."""
    if isinstance(outputs, Mapping) or hasattr(outputs, "loss"):
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs.loss
        return loss if isinstance(loss, Tensor) else None
    first = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
    return first if isinstance(first, Tensor) and first.ndim == 0 else None


def own_term(
    model: nn.Module, outputs: Any, batch: Batch, per: Per, smoother: LabelSmoother | None = None, replicas: int = 1
) -> Term:
    """The loss that `Trainer` would use, which is a mean over `per`, as a term."""
    loss: Tensor | None
    if smoother is not None and isinstance(batch.get("labels"), Tensor):
        logits = per_row(outputs, count_rows(batch))
        logits = logits[0] if isinstance(logits, tuple) else logits
        shifts = type(own_module(model)).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        count = None if per == "example" else own_count(per, batch)
        loss = smoother([logits], batch["labels"], shift_labels=shifts, num_items_in_batch=count)
    elif (loss := own_loss(outputs)) is None:
        raise NoLossError(
            f"{type(own_module(model)).__name__} returned no loss for the columns {', '.join(map(repr, batch))}. "
            "Pass loss=, override loss_terms, or give the model its labels."
        )
    if replicas > 1 and loss.shape == (len(parts := torch.arange(count_rows(batch)).chunk(replicas)),):
        # `nn.DataParallel` returns a mean for each replica, which stands for that replica's rows.
        rows = torch.cat([mean.expand(len(part)) for mean, part in zip(loss, parts, strict=True)])
        shape = rows.shape if per == "example" else weights_of(per, batch).shape
        return Term(rows.reshape(-1, *[1] * (len(shape) - 1)).expand(shape), per)
    return Term(loss) if loss.ndim else mean_as_term(loss, per, batch)


def own_count(per: Per, batch: Batch) -> Tensor:
    """The `num_items_in_batch` with which a loss returns this batch's mean, whether it uses the count or not."""
    return torch.as_tensor(denominator(per, batch)).clamp(min=1)


def mean_as_term(mean: Tensor, per: Per, batch: Batch) -> Term:
    """A mean that was already taken over this batch, as a term that weighs it by the batch's count."""
    return Term(mean if per == "example" else mean.expand(weights_of(per, batch).shape), per)


def has_token_labels(batch: Batch) -> bool:
    return isinstance(labels := batch.get("labels"), Tensor) and labels.dtype == torch.long
