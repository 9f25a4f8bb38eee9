"""What a trainer adds up between two log entries, and over one evaluation."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor

from ...losses.base import Batch
from ...losses.term import Term
from ...metrics.adapters import MetricSet
from ...metrics.tally import Sums, Tally
from ..batches import count_rows
from .step import Window, denominator, numerator
from .terms import SOLE_TERM, term_logs


class TermLog:
    """Each term's mean over the steps since the last log entry. Like `loss`, it leaves out skipped steps."""

    def __init__(self) -> None:
        self._tally = Tally()
        self._window: Window | None = None
        self._steps: dict[str, list[Tensor]] = {}

    def follow(self, window: Window | None) -> None:
        """Count the step that `window` holds, once the next begins."""
        if self._window is not None and self._window is not window:
            for name, value in self._window.terms.items():
                self._steps.setdefault(name, []).extend([] if self._window.skipped else [value])
            if any(len(values) >= 256 for values in self._steps.values()):
                self._add_up()
        self._window = window

    def drain(self) -> dict[str, Tensor]:
        self.follow(None)
        self._add_up()
        tally, self._tally = self._tally, Tally()
        return tally.means(empty=torch.nan)

    def _add_up(self) -> None:
        # Many steps at once, because a small model's step would feel each of these operations.
        steps, self._steps = self._steps, {}
        self._tally.add({name: (torch.stack(v).sum() if v else torch.zeros(()), len(v)) for name, v in steps.items()})


class Evaluation:
    """The running sums of one pass over an evaluation set.

    Args:
        needs_loss: False for `predict`, whose rows may lack the loss's targets.
    """

    def __init__(self, needs_loss: bool) -> None:
        self.needs_loss = needs_loss
        self.counts = True
        """False while the batch is only there to keep this process in step with the others."""
        self.sums = Tally()
        self.fed_metrics = False
        self._terms, self._returned = Tally(), Tally()
        self._weights: dict[str, float] = {}
        self._last_objective: Tensor | None = None

    def add_sums(self, sums: Sums) -> None:
        if self.counts:
            self.sums.add(sums)

    def add_terms(self, terms: Mapping[str, Term], weights: Mapping[str, float], batch: Batch, loss: Tensor) -> None:
        self._weights.update(weights)
        self._last_objective = loss
        if self.counts:
            self._terms.add({name: (numerator(name, t, batch), denominator(t.per, batch)) for name, t in terms.items()})

    def add_returned(self, loss: Tensor, batch: Batch) -> None:
        """Count what `compute_loss` returned, if an override made it something other than the terms' objective."""
        if self.counts and loss is not self._last_objective:
            rows = count_rows(batch)
            self._returned.add({SOLE_TERM: (loss.mean() * rows, rows)})

    def feed(self, metrics: MetricSet, pair: tuple[Any, Any]) -> None:
        """Give every process's predictions and references to `metrics`."""
        self.fed_metrics = True
        pairs = [pair] if self.counts else []
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            device = pair[0].device if isinstance(pair[0], Tensor) else "cpu"
            pairs = send_to_device(gather_object(send_to_device(pairs, "cpu")), device)
        for predictions, references in pairs:
            metrics.update(predictions, references)

    def losses(self, prefix: str) -> dict[str, float]:
        """The objective and its terms. Every process must call this."""
        terms, returned = self._terms.means(), self._returned.means()
        if not terms and not returned:
            return {}
        objective = sum(weight * terms[name] for name, weight in self._weights.items() if weight and name in terms)
        return {f"{prefix}loss": float(returned.get(SOLE_TERM, objective)), **term_logs(terms, prefix)}
