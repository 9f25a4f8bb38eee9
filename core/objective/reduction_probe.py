"""Finding out how a model's own loss combines rows, where neither a setting nor the model says."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor, nn

from ...losses.base import Batch
from ...losses.term import Per
from ...models.boundary.probes import precisely, users_modules
from ...models.boundary.randomness import seeded
from ..batches import count_rows
from ..model.forward import own_module
from ..model.stock import has_users_forward
from ..upstream.attributes import temporarily
from .label_use import LabelUse, LabelWeights
from .own_loss import has_token_labels, own_count, own_loss
from .pair_losses import PairLosses, judged
from .row_pairs import Pair, fullest_row, has_separate_rows, is_mask, joined, lighter_copy, made_up_pairs, real_pairs

# Where processes disagree, the earlier one counts.
_ORDER = (
    "unknown",
    "mixture",
    "sum",
    "weighted next_token",
    "weighted token",
    "mask",
    "next_token",
    "token",
    "example",
)
_REAL_PAIRS = 3
# A loss with noise is drawn this often, until the answer is clear by `_ERRORS` standard errors.
_DRAWS, _ERRORS = (4, 4, 8, 16, 32, 64), 4
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm

Scale = Literal["mean", "sum", "neither"]


class Finding(NamedTuple):
    """
    Attributes:
        name: One of `_ORDER` or a mask's, `no loss`, or `as usual` for what `Trainer` assumes. None if nothing showed.
        mixture: If the loss adds up several means, what they may be over. It is one over examples while those agree.
    """

    name: str | None = None
    per: Per | None = None
    mixture: Sequence[Per] = ()


@dataclass
class Probe:
    """Runs the model on a few rows. Every process makes the same number of calls, since a sharded model needs that.

    Attributes:
        run: Calls `model` on some rows.
        batches: A batch, and others of the same step.
        takes_count: Whether to give `num_items_in_batch` to the model.
        is_last_try: Whether real batches have a loss that an earlier probe didn't get. If need be, the user's modules
            then run in training mode.
    """

    model: nn.Module
    run: Callable[[Batch], object]
    batches: Sequence[Batch]
    takes_count: bool
    is_last_try: bool

    def finding(self) -> Finding:
        batch, is_stock = self.batches[0], not has_users_forward(own_module(self.model))
        self.batches = [each for each in self.batches if each.keys() == batch.keys()]
        self.device = next((each.device for each in batch.values() if isinstance(each, Tensor)), torch.device("cpu"))
        self.use, self.has_labels = LabelUse(), has_token_labels(batch) and batch["labels"].ndim > 0
        self.has_sequences = self.has_labels and batch["labels"].ndim > 1
        if _anywhere(not self.has_sequences and (is_stock or not all(map(has_separate_rows, self.batches)))):
            return Finding("as usual")
        counts = gather_object([count_rows(batch)])
        if not is_stock and len(counts) > 1 and max(counts) == 1:
            # The only rows to compare this one with may be those of the other processes.
            others = gather_object([send_to_device(dict(batch), "cpu")])
            self.batches = [
                *self.batches,
                *(send_to_device(x, self.device) for x in others if x.keys() == batch.keys()),
            ]
        # transformers declares its own losses to be means. Without a label for each token, so does our contract.
        untested = "unknown" if self.has_sequences and not is_stock else "as usual"
        # A forward that squeezes its output may fail on one row.
        rows = [fullest_row(self.batches)] * min(count_rows(batch), 2)
        if not self._gets_a_loss(rows):
            return Finding(untested if self.is_last_try else "no loss")
        (once, again), within = self._losses(rows, rows)
        if self.has_labels and self.takes_count:
            # A loss that divides by `num_items_in_batch` declares itself a mean over labels.
            (halved,), _ = self._losses(rows, factor=2)
            if _anywhere(abs(halved - once) > within * abs(once)):
                return Finding("as usual")
        scale = self._scale(rows, once)
        if _anywhere(abs(again - once) > within * abs(once)):
            # Its noise comes from a generator of its own, so no two calls can be compared.
            return Finding("sum", "example") if scale == "sum" else Finding(untested if scale == "mean" else "unknown")
        found, candidates = self._by_pairs(rows[0], is_stock)
        if found is None:
            found = untested if self.has_failed else None
        elif self.use.classes_vary or scale != "mean":
            found = "sum" if (found, scale) == ("example", "sum") and not self.use.classes_vary else "unknown"
        agreed = min(filter(None, gather_object([found])), key=_rank, default=None)
        if is_stock and agreed == "unknown":
            return Finding("as usual")  # A router's term in a stock loss fits no reduction.
        if agreed == "mixture":
            return Finding(agreed, "example", [per for per in candidates.values() if per != "example"])
        return Finding(agreed, "example" if agreed == "sum" else candidates.get(agreed or ""))

    def _gets_a_loss(self, rows: list[Batch]) -> bool:
        for trains in (False, True)[: 1 + self.is_last_try]:
            self.trains, self.has_failed = trains, False
            self._losses(rows)
            if not _anywhere(self.has_failed):
                return True
        return False

    def _by_pairs(self, row: Batch, is_stock: bool) -> tuple[str | None, dict[str, Per]]:
        """The name of the mean that fits, and all that were tried."""
        weights = LabelWeights(self.use.ignored, self.use.classes)
        pers = self._candidates(weights, True).values()

        def measured(pairs: Sequence[Pair]) -> list[PairLosses]:
            # A loss may have no value for a row that real batches never have alone, such as one without a label.
            return [each for each in self._pairs(pairs) if math.isfinite(sum(each.alone)) or any(map(each.fits, pers))]

        real = [] if is_stock else measured(real_pairs(self.batches, _REAL_PAIRS, weights.ignored))
        pairs = made_up_pairs(fullest_row(self.batches, weights.ignored), weights) if self.has_labels else []
        # A change that the loss ignores would fit any weights.
        made_up = [each for each in measured(pairs[:2]) if each.differs]
        candidates = self._candidates(weights, len(made_up) == 2)
        if _anywhere(not made_up) and not is_stock:
            made_up += [each for each in measured([(row, lighter_copy(row))]) if each.differs]
        found = judged(real + made_up, candidates)
        if _anywhere(found == "unknown") and self.has_sequences and not is_stock:
            alike = [each for each in real + measured(pairs[2:]) if all(each.share(per) == 0.5 for per in pers)]
            found = "mixture" if found == "unknown" and alike and all(p.fits("example") for p in alike) else found
        return found, candidates

    def _candidates(self, weights: LabelWeights, takes_ignored: bool) -> dict[str, Per]:
        """Of those that no pair tells apart, the first is taken."""
        batch = self.batches[0]
        means = {"token": replace(weights, classes=None)} if self.has_labels else {}
        means |= {"weighted token": weights} if means and weights.classes is not None else {}
        masks: dict[str, Per] = {f"mask {name}": name for name, column in batch.items() if is_mask(name, column)}
        if self.has_labels and batch["labels"].ndim == 2:
            means |= {n.replace("token", "next_token"): replace(each, skips_first=True) for n, each in means.items()}
            masks |= {f"{name}, shifted": partial(_shifted, str(column)) for name, column in masks.items()}
        by_label = {name: each.simplified() for name, each in means.items()}
        return (by_label | {"example": "example"} if takes_ignored else {"example": "example"} | by_label) | masks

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

        def losses() -> list[float]:
            with ExitStack() as undo:
                for module in users_modules(self.model) if self.trains else ():
                    undo.enter_context(temporarily(module, training=True))
                # Batch statistics tie rows together, but are no part of how the loss combines them.
                for norm in self.model.modules():
                    if isinstance(norm, _BATCH_NORMS) and norm.running_mean is None:
                        ones = torch.ones(norm.num_features, device=self.device)
                        undo.enter_context(temporarily(norm, running_mean=ones * 0, running_var=ones))
                return [loss(*each) for each in enumerate(choices)]

        return precisely(self.model, self.device, losses)

    def _pairs(self, pairs: Sequence[Pair]) -> list[PairLosses]:
        """Those of the pairs that have a loss."""
        losses, within = self._losses(*(rows for a, b in pairs for rows in ([a, a], [b, b], [a, b], [b, a])))
        fours = [losses[start : start + 4] for start in range(0, len(losses), 4)]
        measured = [
            PairLosses(pair, (aa, bb), (ab + ba) / 2, within)
            for pair, (aa, bb, ab, ba) in zip(pairs, fours, strict=True)
        ]
        return [each for each in measured if math.isfinite(each.together)]

    def _scale(self, rows: list[Batch], once: float) -> Scale:
        """What the loss does when its rows are there several times."""
        (twice,), within = self._losses(2 * rows)
        fits = [not abs(twice / factor - once) > within * abs(once) for factor in (1, 2)]
        scale: Scale = "mean" if fits[0] else "sum" if fits[1] else "neither"
        # More rows get other noise. A mean over four times the rows is distributed like the mean of four draws.
        ratios: list[float] = []
        for draws in _DRAWS if _anywhere(scale == "neither") else ():
            seeds = range(5 * len(ratios), 5 * (len(ratios) + draws))
            losses, _ = self._losses(*[4 * rows, rows, rows, rows, rows] * draws, seeds=seeds)
            fives = torch.tensor(losses, dtype=torch.float64).view(draws, 5)
            ratios += (fives[:, 0] / fives[:, 1:].mean(1)).abs().log().tolist()
            scale = _nearest_scale(ratios, _ERRORS if len(ratios) < sum(_DRAWS) else _ERRORS / 2)
            if not _anywhere(scale == "neither" and len(set(ratios)) > 1):
                break
        return scale


def _nearest_scale(log_ratios: list[float], errors: float) -> Scale:
    """The one whose ratio, 1 or 4, these are near, if they are so many standard errors from halfway."""
    ratios = torch.tensor(log_ratios, dtype=torch.float64)
    mean, error = float(ratios.mean()), float(ratios.std()) / math.sqrt(len(ratios))
    # Without noise, the ratios of a mean or a sum would have been exact.
    is_near = min(abs(mean), abs(mean - math.log(4))) < (_ERRORS + 1) * error
    if not (is_near and abs(mean - math.log(2)) > errors * error):
        return "neither"
    return "sum" if mean > math.log(2) else "mean"


def _shifted(mask: str, batch: Batch) -> Tensor:
    shifted: Tensor = batch[mask][:, 1:]
    return shifted


def _rank(name: str) -> tuple[int, str]:
    kind = "mask" if name.startswith("mask ") else name
    return _ORDER.index(kind) if kind in _ORDER else len(_ORDER), name


def _anywhere(is_true: bool) -> bool:
    return any(gather_object([is_true]))
