"""Find out how a model's own loss combines rows, which no attribute states."""

from typing import Literal

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from ..batches import take_rows
from ..forward import call_forward
from ..modes import probing
from ..sampling.tokens import is_full_precision
from ..upstream.engine import unwrap
from .own_loss import own_count, own_loss

Reduction = Literal["token", "example", "sum"]


def find_reduction(model: nn.Module, batch: Batch, takes_count: bool) -> Reduction:
    """Whether the loss is a mean over labels, a mean over rows or a sum. Every process must call this.

    The model runs on one row, on that row with half of its labels, and on the two together. Where the results
    don't clearly show another reduction, it is the mean over labels that transformers' models nearly all take.
    """
    model, labels = unwrap(model), batch["labels"]
    row = int((labels != IGNORE_INDEX).reshape(len(labels), -1).sum(1).argmax())
    pair = take_rows(batch, [row, row])
    real = pair["labels"][-1] != IGNORE_INDEX
    whole, half = int(real.sum()), (int(real.sum()) + 1) // 2
    pair["labels"][-1] = pair["labels"][-1].masked_fill(real.flatten().cumsum(0).view_as(real) > half, IGNORE_INDEX)
    try:
        first, second, both = (_loss(model, take_rows(pair, rows), takes_count) for rows in ([0], [1], [0, 1]))
    except (RuntimeError, ValueError, IndexError, AssertionError):
        first = second = both = torch.nan  # The rows can't be taken apart, or the real batch will show the fault.

    found: Reduction = "token"
    miss = abs(both - (whole * first + half * second) / max(whole + half, 1))
    if miss > abs(both) * (1e-4 if is_full_precision(model, labels.device) else 2e-2):
        if abs(both - (first + second)) < miss / 10:
            found = "sum"
        elif abs(both - (first + second) / 2) < miss / 10:
            found = "example"
    return next((each for each in gather_object([found]) if each != "token"), "token")


def _loss(model: nn.Module, batch: Batch, takes_count: bool) -> float:
    count = {"num_items_in_batch": own_count("token", batch)} if takes_count else {}
    with probing(model, batch["labels"].device):
        loss = own_loss(call_forward(model, {**batch, **count}))
    return float(loss) if isinstance(loss, Tensor) and loss.numel() == 1 else torch.nan
