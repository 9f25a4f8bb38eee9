"""`evaluate` modules and `torchmetrics` objects, fed batch by batch."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import SettingError
from ..losses.term import IGNORE_INDEX


class MetricSet:
    """What a user passed as `metrics=`: one metric or name, several, or a dict from names in the log to them."""

    def __init__(self, metrics: Any) -> None:
        if isinstance(metrics, Mapping) or _is_collection(metrics):
            pairs = list(metrics.items())
        else:
            several = isinstance(metrics, list | tuple | set | frozenset)
            pairs = [(None, metric) for metric in (metrics if several else [] if metrics is None else [metrics])]
        if isinstance(metrics, set | frozenset):
            pairs.sort(key=lambda pair: pair[1] if isinstance(pair[1], str) else type(pair[1]).__name__)
        self._metrics = [(label, _adapt(metric)) for label, metric in pairs]

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def lower_is_better(self) -> list[str]:
        """The names of the torchmetrics objects that say so of themselves."""
        own = [(label, each) for label, each in self._metrics if isinstance(each, _TorchMetric)]
        return [label or each.name for label, each in own if each.metric.higher_is_better is False]

    def reset(self) -> None:
        for _, metric in self._metrics:
            metric.reset()

    def update(self, predictions: Any, references: Any) -> None:
        for _, metric in self._metrics:
            metric.update(predictions, references)

    def compute(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for label, metric in self._metrics:
            values = metric.compute()
            for key, value in values.items():
                name = key if label is None else label if len(values) == 1 else f"{label}_{key}"
                if name in results:
                    raise SettingError(f"Two metrics are both called {name!r}. Pass metrics= a dict that names them.")
                results[name] = value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
        return results


class _TorchMetric:
    def __init__(self, metric: Any) -> None:
        self.metric = metric.clone()
        self.name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(metric).__name__).lower()
        # Every process is fed the rows of all, so the metric's own sync would count them again.
        self.metric.sync_on_compute = self.metric._to_sync = False

    def reset(self) -> None:
        self.metric.reset()

    def update(self, predictions: Any, references: Any) -> None:
        if isinstance(predictions, Tensor):
            self.metric.to(predictions.device)
        self.metric.update(*_labelled(predictions, references))

    def compute(self) -> Mapping[str, Any]:
        result = self.metric.compute()
        return result if isinstance(result, Mapping) else {self.name: result}


class _EvaluateModule:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.pending = False

    def reset(self) -> None:
        if self.pending:  # an evaluation was interrupted, and `compute` is the only way to empty a module
            self.compute()

    def update(self, predictions: Any, references: Any) -> None:
        predictions, references = _labelled(predictions, references)
        if isinstance(predictions, Tensor) and isinstance(references, Tensor):
            if predictions.ndim > references.ndim and not references.is_floating_point():
                predictions = predictions.argmax(-1)
            per_row = self._takes_sequences() and references.ndim > 1
            predictions, references = (x.flatten(int(per_row)).tolist() for x in (predictions, references))
        self.module.add_batch(predictions=predictions, references=references)
        self.pending = True

    def _takes_sequences(self) -> bool:
        features = self.module.features
        return hasattr((features[0] if isinstance(features, list) else features)["predictions"], "feature")

    def compute(self) -> Mapping[str, Any]:
        self.pending = False
        return self.module.compute() or {}


def _labelled(predictions: Any, references: Any) -> tuple[Any, Any]:
    """Per-token predictions without the positions whose label is -100."""
    if (
        isinstance(references, Tensor)
        and references.dtype == torch.long
        and predictions.shape[: references.ndim] == references.shape
        and predictions.ndim > references.ndim
    ):
        keep = references != IGNORE_INDEX
        return predictions[keep], references[keep]
    return predictions, references


def _packages(metric: Any) -> Iterable[str]:
    """Told by name, since importing either library costs seconds."""
    return [cls.__module__.partition(".")[0] for cls in type(metric).__mro__]


def _is_collection(metric: Any) -> bool:
    return "torchmetrics" in _packages(metric) and hasattr(metric, "items")


def _adapt(metric: Any) -> _TorchMetric | _EvaluateModule:
    if isinstance(metric, str):
        import evaluate

        try:
            return _EvaluateModule(evaluate.load(metric, keep_in_memory=True))
        except (OSError, ImportError, ValueError) as error:
            raise SettingError(
                f"The metric {metric!r} can't be loaded: {error} Check the name, or pass the path of its script or a "
                "torchmetrics object."
            ) from error
    if "torchmetrics" in _packages(metric):
        return _TorchMetric(metric)
    if "evaluate" in _packages(metric):
        return _EvaluateModule(metric)
    raise SettingError(
        f"metrics= takes `evaluate` modules, their names and torchmetrics objects, not a {type(metric).__name__}. "
        "Pass a function as compute_metrics=."
    )
