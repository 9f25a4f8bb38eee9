"""What one pass over an evaluation set adds up, predicts and reports."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor, nn
from transformers import EvalPrediction
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from ...errors import SettingError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX, Per, Term
from ...metrics.adapters import MetricSet
from ...metrics.tally import Sums, Tally
from ..batches import count_rows
from .predictions import as_predictions, labels_in, per_row
from .step import denominator, numerator
from .terms import SOLE_TERM, term_logs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """What an evaluation is for.

    Attributes:
        prefix: What the name of each figure starts with.
        is_prediction: True for `predict`, whose rows may lack the loss's targets.
        metrics: The trainer's `metrics=`.
        label_names: The columns that are the labels.
        chose_labels: Whether the user named them. If so, they win over a trainer's own idea of its labels.
    """

    prefix: str
    is_prediction: bool
    metrics: MetricSet
    label_names: Sequence[str]
    chose_labels: bool


class Evaluation:
    """The running sums of one pass. Subclasses add the figures and predictions of their kind of model."""

    def __init__(self, request: Request) -> None:
        self.request, self.batches = request, 0
        self.counts = True
        """False while the batch is only there to keep this process in step with the others."""
        self._built_in, self._losses = Tally(), LossSums()
        self.chosen_figures = {f"{request.prefix}_{SOLE_TERM}"}
        """The names of the loss, and of the figures that the user asked for."""
        self._rows: int | None = None
        self._fed_metrics = False
        self._columns: list[str] = []
        self._gave: tuple[bool, bool] | None = None
        request.metrics.reset()

    def begin_batch(self, batch: Batch, counts: bool) -> Batch:
        """Take note of a batch, and return what of it goes on to the model."""
        self.counts, self._columns, self.batches = counts, list(batch), self.batches + 1
        self._rows = count_rows(batch)
        return batch

    def can_score(self, batch: Batch) -> bool:
        """Whether the batch has a loss to compute."""
        return True

    def add_terms(
        self, terms: Mapping[str, Term], weights: Mapping[str, float], objective: Tensor, outputs: Any, batch: Batch
    ) -> None:
        """Add a batch's terms. This runs inside the engine."""
        if self.counts:
            self._losses.add_terms(terms, weights, objective, batch)

    def add_loss(self, loss: Tensor | None) -> None:
        """Add what `prediction_step` returned for the batch that has begun, whoever wrote it or `compute_loss`."""
        rows, self._rows = self._rows, None
        if self.counts and loss is not None and rows is not None:
            self._losses.add_returned(loss, rows)

    def add_outputs(self, model: nn.Module, outputs: Any, batch: Batch) -> None:
        """Add the outputs that `compute_loss` returned."""
        if self.request.metrics and (pair := self.metric_inputs(outputs, batch)) is not None:
            self._feed(pair)

    def add_sums(self, sums: Sums) -> None:
        if self.counts:
            self._built_in.add(sums)

    def for_compute_metrics(self, outputs: Any, batch: Batch, ignore_keys: Sequence[str]) -> tuple[Any, Any]:
        """The predictions and labels that `predict` and `compute_metrics` receive."""
        predictions, labels = self.predictions(outputs, batch, ignore_keys)
        if self.request.chose_labels and (chosen := labels_in(batch, self.request.label_names)) is not None:
            labels = chosen
        self._gave = predictions is not None, labels is not None
        return predictions, labels

    def predictions(self, outputs: Any, batch: Batch, ignore_keys: Sequence[str]) -> tuple[Any, Any]:
        """The predictions and labels of this kind of model."""
        return as_predictions(outputs, ignore_keys), labels_in(batch, self.request.label_names)

    def metric_inputs(self, outputs: Any, batch: Batch) -> tuple[Any, Any] | None:
        """What `metrics=` is fed: predictions and references, as tensors or lists."""
        predictions, labels = self.predictions(outputs, batch, [])
        predictions = per_row(predictions, count_rows(batch))
        return None if labels is None else (predictions[0] if isinstance(predictions, tuple) else predictions, labels)

    def summarise(self, means: Mapping[str, Tensor]) -> dict[str, float]:
        """The built-in metrics, from the means of what `add_sums` was given."""
        return {name: float(mean) for name, mean in means.items()}

    def figures(self, upstream: Mapping[str, float]) -> dict[str, float]:
        """All the figures, given those of upstream's loop. Every process must call this."""
        own = self.summarise(means) if (means := self._built_in.means()) else {}
        own |= (chosen := self.request.metrics.compute() if self._fed_metrics else {})
        self.chosen_figures |= self._prefixed(chosen).keys()
        # `compute_metrics` wins over a built-in metric of the same name.
        return self._prefixed(own) | dict(upstream) | self._prefixed(self._losses.means())

    def without_labels(self, compute_metrics: Callable[..., Any], output: EvalLoopOutput, by_batch: bool) -> Any:
        """Upstream calls `compute_metrics` only if there are labels. Call it without them, or say why not."""
        if self._gave is None or all(self._gave) or self.request.is_prediction:
            return {}
        advice = (
            f"No labels were found under {list(self.request.label_names)}. Name the columns that hold them in "
            f"label_names. The batches have {', '.join(map(repr, self._columns))}."
        )
        if not self._gave[0] or by_batch:
            cause = advice if self._gave[0] else "The model returns no tensor besides its loss."
            logger.warning(f"compute_metrics was not called. {cause}")
            return {}
        logger.warning(f"compute_metrics gets label_ids=None. {advice}")
        prediction = EvalPrediction(output.predictions, None)  # type: ignore[arg-type]
        try:
            return self._prefixed(denumpify_detensorize(compute_metrics(prediction)))
        except (TypeError, AttributeError, ValueError, IndexError) as error:
            raise SettingError(f"compute_metrics failed with label_ids=None ({error}). {advice}") from error

    def _prefixed(self, figures: Mapping[str, float]) -> dict[str, float]:
        start = f"{self.request.prefix}_"
        return {start + name.removeprefix(start): value for name, value in figures.items()}

    def _feed(self, pair: tuple[Any, Any]) -> None:
        """Give every process's predictions and references to the metrics."""
        self._fed_metrics = True
        pairs = [pair] if self.counts else []
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            device = pair[0].device if isinstance(pair[0], Tensor) else "cpu"
            pairs = send_to_device(gather_object(send_to_device(pairs, "cpu")), device)
        for predictions, references in pairs:
            self.request.metrics.update(predictions, references)


class LossSums:
    """Each term's sum and count over the whole set, divided once."""

    def __init__(self) -> None:
        self._sums, self._weights = Tally(), dict[str, float]()
        self._pers: dict[str, Per] = {}
        self._latest: tuple[Tensor, Tensor | int] | None = None

    def add_terms(self, terms: Mapping[str, Term], weights: Mapping[str, float], total: Tensor, batch: Batch) -> None:
        self._weights.update(weights)
        self._pers.update({name: term.per for name, term in terms.items()})
        sums = {name: (numerator(name, term, batch), denominator(term.per, batch)) for name, term in terms.items()}
        self._sums.add({f"term {name}": pair for name, pair in sums.items()})
        is_one_mean = len({term.per for term in terms.values()}) == 1
        self._latest = total, next(iter(sums.values()))[1] if is_one_mean else count_rows(batch)
        # As in training, a term that is returned for only some batches is still a mean over them all.
        counts = {
            name: value.detach().sum() for name, value in batch.items() if isinstance(value, Tensor) and value.ndim
        }
        if isinstance(labels := batch.get("labels"), Tensor):
            counts["token"] = (labels != IGNORE_INDEX).sum()
        zero = total.new_zeros(())
        counts["example"] = zero + count_rows(batch)
        self._sums.add({f"per {name}": (zero, count) for name, count in counts.items()})

    @property
    def awaits_returned(self) -> bool:
        return self._latest is not None

    def add_returned(self, loss: Tensor, rows: int) -> None:
        """An override of `compute_loss` may return something other than the objective of the terms."""
        loss = loss.mean()
        objective, count = self._latest or (torch.nan, rows)
        self._latest = None
        self._sums.add({"returned": (loss * count, count), "changed": ((loss != objective).float(), 1)})

    def means(self) -> dict[str, float]:
        named_pers = {name: per for name, per in self._pers.items() if isinstance(per, str)}
        weights, pers = dict[str, float](), dict[str, str]()
        for their_weights, their_pers in gather_object([(self._weights, named_pers)]):
            weights, pers = weights | their_weights, pers | their_pers
        totals = self._sums.totals()

        def mean(name: str, count_name: str = "") -> float:
            count = totals.get(count_name, totals[name])[1]
            return float(totals[name][0] / count) if count else 0.0

        terms = {name: mean(f"term {name}", f"per {pers.get(name)}") for name in weights}
        if "returned" in totals and mean("changed"):
            return {SOLE_TERM: mean("returned"), **term_logs(terms)}
        objective = sum(weight * terms[name] for name, weight in weights.items() if weight)
        return {SOLE_TERM: objective, **term_logs(terms)} if terms else {}
