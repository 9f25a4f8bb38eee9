"""How a model's own loss combines rows, where neither a setting nor the model says."""

from collections.abc import Sequence
from typing import Literal

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from ...errors import SettingError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX, Per
from ...models.boundary.probes import precisely
from ..batches import take_rows
from ..devices import on_host, sent
from ..model.forward import call_forward, own_module
from ..upstream.engine import unwrap
from .own_loss import own_count, own_loss
from .step import next_tokens

Reduction = Literal["token", "next_token", "example", "sum"]
REDUCTIONS = ("token", "next_token", "example", "sum")
Finding = Reduction | Literal["as usual", "too few labels", "unknown"]
"""`as usual` is a mean over labels, of which the first counts if `Trainer` would count it."""

_LABELS = 4
# The reduction that is found must fit this many times better than any other.
_MARGIN = 10


class OwnReduction:
    """What is known of it in one run.

    Args:
        setting: The user's word, which is taken as it is.
    """

    def __init__(self, setting: str | None) -> None:
        if setting not in (None, *REDUCTIONS):
            raise SettingError(f"loss_reduction is {setting!r}, but must be one of {REDUCTIONS}.")
        self.found = setting or "too few labels"

    def learn(self, model: nn.Module, batch: Batch, takes_count: bool, is_split: bool) -> None:
        """Every process must call this before the model runs on `batch`.

        Args:
            is_split: Whether the batch is only a part of a training step, so that the gradient depends on the answer.
        """
        if self.found == "too few labels":
            self.found = _find(model, batch, takes_count)
        # transformers declares its own losses to be means over labels, with any router's term added.
        if (
            self.found == "unknown"
            and is_split
            and not type(module := own_module(model)).__module__.startswith("transformers.")
        ):
            raise SettingError(
                f"The step is split over several batches, but the loss of {type(module).__name__} isn't seen to be a "
                "mean over labels, a mean over examples or a sum, so their shares are unknown. For the exact gradient, "
                f"return its unreduced values from loss= or loss_terms. Or set loss_reduction to one of {REDUCTIONS}."
            )

    def per(self, usual: Per) -> Per:
        """What the loss is a mean over. `usual` is what `Trainer` takes it for."""
        known: dict[str, Per] = {"token": "token", "next_token": next_tokens, "example": "example", "sum": "example"}
        return known.get(self.found, usual)


def _find(model: nn.Module, batch: Batch, takes_count: bool) -> Finding:
    """Run the model on one row with a few of its labels, on that row with fewer, and on both. Every process must."""
    model, labels = unwrap(model), on_host(batch["labels"])
    real = (labels != IGNORE_INDEX).reshape(len(labels), -1)
    # Only a row whose first label counts can show whether the model skips that label.
    row = int((real.sum(1).clamp(max=_LABELS) + real[:, 0] / 2).argmax())
    has_first = labels.ndim == 2 and bool(real[row, 0]) and int(real[row].sum()) > 2
    counts = min(int(real[row].sum()), _LABELS), 1 + has_first
    kept = torch.stack([real[row].cumsum(0) <= count for count in counts]).view(2, *labels.shape[1:])
    pair = take_rows(batch, [row, row])
    own, device = labels[[row, row]].masked_fill(~kept, IGNORE_INDEX), batch["labels"].device
    if counts[0] > counts[1] and not own.is_floating_point():
        # Class weights show only where the classes differ, so the row's last label becomes a neighbour of its first.
        places = kept[0].flatten().nonzero()[:, 0]
        own.view(2, -1)[0, places[-1]] = (own.view(2, -1)[0, places[0]] - 1).abs()
    pair["labels"] = sent(own, device)
    if isinstance(mask := pair.get("attention_mask"), Tensor) and mask.shape == kept.shape == (2, real.shape[1]):
        # A mean over the mask would pass for one over examples if both rows had the same.
        is_needed = torch.stack([torch.ones_like(kept[0]), kept[1].flip(0).cumsum(0).flip(0) > 0])
        pair["attention_mask"] = mask * sent(is_needed | ~kept[1].any(), mask.device)

    def loss(rows: Sequence[int], factor: int = 1) -> float:
        given = take_rows(pair, rows)
        count = {"num_items_in_batch": factor * own_count("token", given)} if takes_count else {}
        value = own_loss(call_forward(model, given | count))
        return float(value) if isinstance(value, Tensor) and value.numel() == 1 else torch.nan

    try:
        losses, within = precisely(
            model, pair["labels"].device, lambda: [*map(loss, ([0], [1], [0, 1])), loss([0, 1], 2)]
        )
        found = _judged(*losses, counts=counts, has_first=has_first, within=within)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError, AssertionError):
        found = "unknown"  # The rows can't be taken apart, or the real batch will show the fault.
    if found == "too few labels" and real.shape[1] == 1 and real.any():
        found = "as usual"
    order = (*REDUCTIONS, "as usual", "unknown", "too few labels")
    agreed: Finding = min(gather_object([found]), key=order.index)
    return agreed


def _judged(
    first: float, second: float, both: float, halved: float, *, counts: tuple[int, int], has_first: bool, within: float
) -> Finding:
    def mean(more: int, fewer: int) -> float:
        return (more * first + fewer * second) / max(more + fewer, 1)

    # A loss that divides by `num_items_in_batch` declares itself a mean over labels.
    uses_count = abs(halved - both) > within * abs(both)
    if uses_count:
        return "as usual"
    expected: dict[Finding, float] = {"sum": first + second, "example": mean(1, 1)}
    if counts[0] <= counts[1]:
        return "sum" if counts[0] and _fitting(expected, both, within) == "sum" else "too few labels"
    if has_first:
        expected |= {"token": mean(*counts), "next_token": mean(counts[0] - 1, counts[1] - 1)}
    else:
        expected["as usual"] = mean(*counts)
    return _fitting(expected, both, within)


def _fitting(expected: dict[Finding, float], actual: float, within: float) -> Finding:
    (least, found), (next_least, _) = sorted((abs(value - actual), name) for name, value in expected.items())[:2]
    # Rounding alone can make one of two equal candidates the nearer.
    is_clear = next_least > _MARGIN * max(least, torch.finfo(torch.float32).eps * abs(actual))
    return found if is_clear and least <= within * abs(actual) else "unknown"
