"""Operations that read one logit for each position, or a loss."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import on_host, sent
from .recipe import OnDemand, Recipe, Stored, combined, in_chunks, narrowed


def picked(x: Recipe, labels: Tensor, shape: Sequence[int]) -> Recipe:
    """The feature that each position's label names."""
    labels = labels.reshape(-1, 1).clone()
    if not (x.is_log_softmax and x.sample.requires_grad <= torch.is_grad_enabled()):
        column = Recipe.of(Stored(labels), x.positions, labels[:0])
        return narrowed(combined(lambda rows, index: rows.gather(1, index), [x, column]), shape)

    def compute(places: Tensor) -> Tensor:
        values = replace(x, is_log_softmax=False).statistics(places, Stored(labels).rows(places)[:, 0], ())
        return values["log_probs"].to(x.sample.dtype)[:, None]

    return Recipe.of(OnDemand(compute, len(labels)), shape, x.sample[:, :1])


def gather(func: Callable[..., Tensor], x: Recipe, dim: int, index: Tensor) -> Recipe | None:
    if x.axis != -1 or dim not in (-1, len(x.shape) - 1) or not isinstance(index, Tensor):
        return None
    return picked(x, index, index.shape) if index.shape == (*x.positions, 1) and index.dtype == torch.long else None


def cross_entropy(
    func: Callable[..., Tensor],
    x: Recipe,
    target: Tensor,
    *,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    **options: Any,
) -> Recipe | Tensor | None:
    """`F.cross_entropy` or `F.nll_loss`, at the positions whose target isn't ignored."""
    is_legacy = options.pop("size_average") is not None or options.pop("reduce") is not None
    if is_legacy or reduction not in ("none", "sum", "mean") or x.axis != 1 - len(x.shape):
        return None
    if not isinstance(target, Tensor) or target.shape != x.positions or target.dtype != torch.long:
        return None
    labels, host_labels = target.flatten().clone(), on_host(target).flatten().clone()
    counted = host_labels != ignore_index
    if ((host_labels[counted] < 0) | (host_labels[counted] >= x.width)).any():
        return None

    weight = None if weight is None else weight.clone()
    column = Recipe.of(Stored(labels[:, None]), x.positions, labels[:0, None])
    each = combined(lambda rows, y: func(rows, y[:, 0], weight, reduction="none", **options)[:, None], [x, column])
    is_fused = x.head is not None and (func is F.cross_entropy or x.is_log_softmax)
    is_fused = is_fused and not options.get("label_smoothing") and each.sample.requires_grad == x.sample.requires_grad

    def compute(places: Tensor) -> Tensor:
        if not is_fused:
            return in_chunks(lambda rows: (rows,), [(each, places)])[0]
        own = sent(host_labels[places], labels.device)
        losses = -replace(x, is_log_softmax=False).statistics(places, own, ())["log_probs"]
        return (losses if weight is None else losses * weight[own]).to(each.sample.dtype)[:, None]

    losses = Recipe.of(OnDemand(compute, len(labels)), x.positions, each.sample)
    if reduction == "none":
        return losses.only(counted)
    places = counted.nonzero()[:, 0]
    total = losses.rows(places).sum(dtype=torch.promote_types(each.sample.dtype, torch.float32))
    if reduction == "mean":
        total = total / (len(places) if weight is None else weight[Stored(labels).rows(places)].sum())
    return total.to(each.sample.dtype)
