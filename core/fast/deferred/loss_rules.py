"""Operations that read one logit for each position, or a loss."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...devices import on_host, sent
from .per_token import PaddingRead, PerToken, in_chunks, index_of, narrowed


def picked(x: PerToken, labels: Tensor, shape: Sequence[int]) -> PerToken:
    """The feature that each position's label names."""
    column = PerToken.of(labels.reshape(-1, 1), torch.arange(labels.numel()).view(x.positions))
    if not x.is_log_softmax:
        return narrowed(lambda rows, index: rows.gather(1, index), [x, column], shape)
    rows = _log_probs(x, x.known_places, column.rows(x.known_places)[:, 0]).to(x.sample.dtype)
    return PerToken.of(rows[:, None], index_of(x.known), shape)


def _log_probs(x: PerToken, places: Tensor, labels: Tensor) -> Tensor:
    """For logits that a linear head gives, or their log-softmax."""
    logits = replace(x, is_log_softmax=False)
    if logits.known_statistics(places, labels, ()) is None:
        x.charge(len(places), is_fused=True)
    return logits.statistics(places, labels, ())["log_probs"]


def gather(func: Callable[..., Tensor], x: PerToken, dim: int, index: Tensor) -> PerToken | None:
    if x.axis != -1 or dim not in (-1, len(x.shape) - 1) or not isinstance(index, Tensor):
        return None
    return picked(x, index, index.shape) if index.shape == (*x.positions, 1) and index.dtype == torch.long else None


def cross_entropy(
    func: Callable[..., Tensor],
    x: PerToken,
    target: Tensor,
    *,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    **options: Any,
) -> PerToken | Tensor | None:
    """`F.cross_entropy` or `F.nll_loss`, at the positions whose target isn't ignored."""
    is_legacy = options.pop("size_average") is not None or options.pop("reduce") is not None
    if is_legacy or reduction not in ("none", "sum", "mean") or x.axis != 1 - len(x.shape):
        return None
    if not isinstance(target, Tensor) or target.shape != x.positions or target.dtype != torch.long:
        return None
    labels = on_host(target).flatten()
    counted, known = labels != ignore_index, x.known.flatten()
    if ((labels[counted] < 0) | (labels[counted] >= x.width)).any() or isinstance(weight, PerToken):
        return None
    if reduction != "none" and (counted & ~known).any():
        raise PaddingRead

    def losses(rows: Tensor, labels: Tensor) -> tuple[Tensor]:
        return (func(rows, labels, weight, reduction="none", **options),)

    places = (counted & known).nonzero()[:, 0]
    own = sent(labels[places], target.device)
    dtype = losses(x.sample, own[:0])[0].dtype
    if x.head is not None and (func is F.cross_entropy or x.is_log_softmax) and not options.get("label_smoothing"):
        values = -_log_probs(x, places, own)
        values = (values if weight is None else values * weight[own]).to(dtype)
    else:
        x.charge(len(places))
        values = in_chunks(losses, [(x, places), own])[0]

    if reduction == "none":
        # The last row is the 0 of every ignored position.
        index = index_of(counted & known).masked_fill(~counted, len(places))
        return PerToken.of(F.pad(values, (0, 1))[:, None], index.view(x.positions))
    total = values.sum(dtype=torch.promote_types(dtype, torch.float32))
    if reduction == "mean":
        total = total / (len(places) if weight is None else weight[own].sum())
    return total.to(dtype)
