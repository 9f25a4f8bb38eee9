"""How a model's own loss combines rows, where neither a setting nor the model says.

A loss is a mean with the weights u and v for the rows a and b if
`(L(a, b) + L(b, a)) / 2 == (u * L(a, a) + v * L(b, b)) / (u + v)`. All four calls have the same shapes and random
draws, so that holds for a loss with noise too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from ...errors import SettingError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX, Per
from ...models.boundary.probes import precisely
from ...models.boundary.randomness import seeded
from ..batches import count_rows
from ..devices import on_host
from ..model.forward import own_module
from ..model.stock import has_users_forward
from .label_use import LabelUse, LabelWeights
from .own_loss import has_token_labels, own_count, own_loss
from .row_pairs import Pair, beside_lighter_copy, has_separate_rows, joined, made_up_pairs, real_pairs
from .step import denominator, next_tokens

REDUCTIONS: dict[str, Per] = {"token": "token", "next_token": next_tokens, "example": "example", "sum": "example"}
# Where processes disagree, the earlier one counts. `as usual` leaves it to what `Trainer` would assume.
_FINDINGS = ("unknown", "sum", "weighted next_token", "weighted token", "next_token", "token", "example", "as usual")

_REAL_PAIRS = 3
# The reduction that is found must fit this many times better than any other.
_MARGIN = 10
# How far a row's share of a pair's loss may be from that of the reduction.
_SHARE_ERROR = 0.01
# A loss with noise is drawn this often, and may be off by this many times the range of those draws.
_DRAWS, _NOISE_MARGIN = 4, 5


class OwnReduction:
    """What is known of it in one run.

    Args:
        setting: The user's word, which is taken as it is: one of `REDUCTIONS`, or the column of a weighted mean.

    Attributes:
        per: What the loss is a mean over, if that is known.
    """

    def __init__(self, setting: str | None) -> None:
        self._setting = setting
        self._found: str | None = None
        self.per = None if setting is None else REDUCTIONS.get(setting, setting)

    @property
    def is_learnt(self) -> bool:
        return self._found is not None

    @property
    def is_sum(self) -> bool:
        return "sum" in (self._setting, self._found)

    def learn(self, probe: "Probe") -> None:
        """Every process must call this for each batch, until `is_learnt`."""
        if self._setting not in (None, *REDUCTIONS, *probe.batches[0]):
            raise SettingError(
                f"loss_reduction is {self._setting!r}, but must be one of {tuple(REDUCTIONS)} or a column of the "
                f"batch: {', '.join(map(repr, probe.batches[0]))}."
            )
        self._found, self.per = probe.finding() if self._setting is None else (self._setting, self.per)

    def require_known(self, model: nn.Module) -> None:
        """For a batch that is only a part of a training step, so that the gradient depends on the answer."""
        if self._found == "unknown":
            name = type(own_module(model)).__name__
            raise SettingError(
                f"The step is split over several batches, but the loss of {name} isn't seen to be a mean over labels, "
                "a mean over examples or a sum, so their shares are unknown. For the exact gradient, return its "
                "unreduced values from loss= or loss_terms, or a StepTerm if it compares rows. Or set loss_reduction "
                f"to the column that weighs its mean, or to the nearest of {tuple(REDUCTIONS)}."
            )


class _PairLosses(NamedTuple):
    rows: Pair
    alone: tuple[float, float]
    together: float
    within: float

    def share(self, per: Per) -> float:
        """The first row's."""
        first, second = (float(denominator(per, row)) for row in self.rows)
        return round(first / (first + second), 6) if first + second else math.nan

    def error(self, per: Per) -> float:
        # A row that has no weight may have a loss of NaN.
        parts = zip((share := self.share(per), 1 - share), self.alone, strict=True)
        error = abs(sum(weight * loss for weight, loss in parts if weight) - self.together)
        return error if math.isfinite(error) else math.inf

    def fits(self, per: Per) -> bool:
        # An untrained model gives all rows nearly the same loss, so the error is measured by their difference too.
        size, spread = abs(self.together), abs(self.alone[0] - self.alone[1])
        allowed = self.within**1.5 * size + _SHARE_ERROR * (spread if math.isfinite(spread) else 0)
        return self.error(per) <= min(allowed, self.within * size)


@dataclass
class Probe:
    """Runs the model on a few rows. Every process makes the same number of calls, since a sharded model needs that.

    Attributes:
        run: Calls `model` on some rows.
        batches: A batch, and others of the same step.
        takes_count: Whether to give `num_items_in_batch` to the model.
    """

    model: nn.Module
    run: Callable[[Batch], object]
    batches: Sequence[Batch]
    takes_count: bool

    def finding(self) -> tuple[str | None, Per | None]:
        """One of `_FINDINGS` and its `per`, or None if these rows show nothing."""
        batch, is_stock = self.batches[0], not has_users_forward(own_module(self.model))
        self.batches = [each for each in self.batches if each.keys() == batch.keys()]
        self.use, self.has_failed = LabelUse(), False
        self.device = next((each.device for each in batch.values() if isinstance(each, Tensor)), torch.device("cpu"))
        self.has_labels = has_token_labels(batch) and batch["labels"].ndim > 0
        has_sequences = self.has_labels and batch["labels"].ndim > 1
        if _anywhere(not has_sequences and (is_stock or not all(map(has_separate_rows, self.batches)))):
            return "as usual", None
        row = real_pairs(self.batches, 1, IGNORE_INDEX)[0][1]
        # A forward that squeezes its output may fail on one row.
        rows = [row] * min(count_rows(batch), 2)
        (once,), within = self._losses(rows)
        # transformers declares its own losses to be means. Without a label for each token, so does our contract.
        untested = "unknown" if has_sequences and not is_stock else "as usual"
        if _anywhere(self.has_failed):
            return untested, None
        if self.has_labels and self.takes_count:
            # A loss that divides by `num_items_in_batch` declares itself a mean over labels.
            (halved,), _ = self._losses(rows, factor=2)
            if _anywhere(abs(halved - once) > within * abs(once)):
                return "as usual", None
        scale = self._scale(rows, once)
        weights = LabelWeights(self.use.ignored, self.use.classes)
        real = [] if is_stock else self._measured(real_pairs(self.batches, _REAL_PAIRS, weights.ignored))
        made_up = self._made_up(weights) if self.has_labels else self._measured([beside_lighter_copy(row)])
        candidates = self._candidates(weights, len(made_up) == 2)
        found = _judged(real + made_up, candidates)
        if found is None:
            found = untested if self.has_failed else None
        elif self.use.classes_vary or scale != "mean":
            found = "sum" if (found, scale) == ("example", "sum") and not self.use.classes_vary else "unknown"
        agreed = min(filter(None, gather_object([found])), key=_FINDINGS.index, default=None)
        # A router's term in a stock loss fits no reduction.
        agreed = "as usual" if is_stock and agreed == "unknown" else agreed
        return agreed, "example" if agreed == "sum" else candidates.get(agreed or "")

    def _made_up(self, weights: LabelWeights) -> list[_PairLosses]:
        # The model is known to take the labels that real rows have.
        is_met = any((on_host(each["labels"]) == weights.ignored).any() for each in self.batches)
        self.use.has_made_up_labels = not is_met or weights.classes is not None
        pairs, pers = self._measured(made_up_pairs(self.batches, weights)), self._candidates(weights, True).values()
        # A loss may have no value for a row that real data never has, such as one with a head left out.
        return [each for each in pairs if math.isfinite(sum(each.alone)) or any(map(each.fits, pers))]

    def _candidates(self, weights: LabelWeights, takes_ignored: bool) -> dict[str, Per]:
        """Of those that no pair tells apart, the first is taken."""
        means = {"token": replace(weights, classes=None)} if self.has_labels else {}
        means |= {"weighted token": weights} if means and weights.classes is not None else {}
        if self.has_labels and self.batches[0]["labels"].ndim == 2:
            means |= {n.replace("token", "next_token"): replace(each, skips_first=True) for n, each in means.items()}
        by_label = {name: each.simplified() for name, each in means.items()}
        return by_label | {"example": "example"} if takes_ignored else {"example": "example"} | by_label

    def _losses(
        self, *choices: Sequence[Batch], factor: int = 1, seeds: Sequence[int] = ()
    ) -> tuple[list[float], float]:
        """The loss of each choice of rows, which is NaN if the model refuses them, and their tolerance."""

        def loss(place: int, rows: Sequence[Batch]) -> float:
            batch = joined(rows)
            if self.has_labels and self.takes_count:
                batch["num_items_in_batch"] = factor * own_count("token", batch)
            try:
                with seeded(seeds[place] if seeds else 0, self.device), self.use:
                    value = own_loss(self.run(batch))
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception:
                value = None  # The rows can't be taken apart, or the real batch will show the fault.
            if value is None or value.numel() != 1:
                self.has_failed = True
                return math.nan
            return float(value)

        return precisely(self.model, self.device, lambda: [loss(*each) for each in enumerate(choices)])

    def _measured(self, pairs: Sequence[Pair]) -> list[_PairLosses]:
        """Those of the pairs that have a loss."""
        losses, within = self._losses(*(rows for a, b in pairs for rows in ([a, a], [b, b], [a, b], [b, a])))
        fours = [losses[start : start + 4] for start in range(0, len(losses), 4)]
        measured = [
            _PairLosses(pair, (aa, bb), (ab + ba) / 2, within)
            for pair, (aa, bb, ab, ba) in zip(pairs, fours, strict=True)
        ]
        return [each for each in measured if math.isfinite(each.together)]

    def _scale(self, rows: list[Batch], once: float) -> Literal["mean", "sum", "neither"]:
        """What the loss does when its rows are there twice."""
        (twice,), within = self._losses(2 * rows)
        slack = within * abs(once)
        if _anywhere(abs(twice - once) > slack):
            losses, _ = self._losses(*[rows] * _DRAWS, *[2 * rows] * _DRAWS, seeds=[*range(_DRAWS)] * 2)
            halves = losses[:_DRAWS], losses[_DRAWS:]
            once, twice = map(fmean, halves)
            slack += _NOISE_MARGIN * max(max(each) - min(each) for each in halves)
        return "mean" if not abs(twice - once) > slack else "sum" if abs(twice / 2 - once) <= slack else "neither"


def _judged(pairs: Sequence[_PairLosses], candidates: dict[str, Per]) -> str | None:
    """The name of the one candidate that gives every pair's loss."""
    if not pairs:
        return None
    by_shares: dict[str, str] = {}
    for name, per in candidates.items():
        by_shares.setdefault(str([each.share(per) for each in pairs]), name)
    errors = {name: max(each.error(candidates[name]) for each in pairs) for name in by_shares.values()}
    best, *others = sorted(errors, key=errors.__getitem__)
    # Rounding alone can make one of two equal candidates the nearer.
    rounding = torch.finfo(torch.float32).eps * max(abs(each.together) for each in pairs)
    is_clear = all(errors[name] > _MARGIN * max(errors[best], rounding) for name in others)
    return best if is_clear and all(each.fits(candidates[best]) for each in pairs) else "unknown"


def _anywhere(is_true: bool) -> bool:
    return any(gather_object([is_true]))
