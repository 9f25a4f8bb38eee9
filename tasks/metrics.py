"""The metrics that a config names, as the trainer's `metrics=` and `compute_metrics=`."""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import SettingError
from .objects import Builder, entries, is_import_path

# Built from torchmetrics, so that they need no download.
_BY_CLASS = {
    "accuracy": ("MulticlassAccuracy", "micro"),
    "f1": ("MulticlassF1Score", "macro"),
    "precision": ("MulticlassPrecision", "macro"),
    "recall": ("MulticlassRecall", "macro"),
}


def split_metrics(specs: list[Any], builder: Builder, num_classes: int | None, trusts_scripts: bool) -> dict[str, Any]:
    """Metric objects and names go to `metrics=`, and functions of an `EvalPrediction` to `compute_metrics=`."""
    objects: list[tuple[str | None, Any]] = []
    functions: dict[str, Callable[..., Any]] = {}
    for label, name, settings in _labelled(specs):
        label = label or (name if isinstance(name, str) and name in _BY_CLASS else None)
        metric = _metric(name, settings, builder, num_classes)
        if isinstance(metric, str) and not trusts_scripts:
            raise SettingError(
                f"The metric {metric!r} isn't built in for this task, so `evaluate.load` would run a script of that "
                "name from the working folder or the hub. To allow that, read it, then set `trust_remote_code: true`. "
                "Or name a class of torchmetrics, or your own `module:function`."
            )
        if callable(metric) and not hasattr(metric, "compute"):
            functions[_unused(label or getattr(metric, "__name__", "metric"), functions)] = metric
        else:
            objects.append((label, metric))
    keywords: dict[str, Any] = {}
    if any(label for label, _ in objects):
        named = keywords["metrics"] = dict[str, Any]()
        for label, metric in objects:
            named[label or _unused(_default_label(metric), named)] = metric
    elif objects:
        keywords["metrics"] = [metric for _, metric in objects]
    if functions:
        keywords["compute_metrics"] = _combined(functions)
    return keywords


def _unused(label: str, taken: Mapping[str, Any]) -> str:
    return f"{label}_{len(taken) + 1}" if label in taken else label


def _default_label(metric: Any) -> str:
    name = os.path.basename(metric) if isinstance(metric, str) else type(metric).__name__
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name.removesuffix(".py")).lower()


def _labelled(spec: Any) -> list[tuple[str | None, Any, dict[str, Any]]]:
    """`{f1: {average: micro}}` is a metric with settings, and `{score: f1}` one with a name in the logs."""
    if isinstance(spec, list | tuple):
        return [each for part in spec for each in _labelled(part)]
    if not isinstance(spec, dict):
        return [(None, name, settings) for name, settings in entries(spec, "metrics")]
    return [
        (None, key, dict(value or {})) if isinstance(value, dict | None) else (key, value, {})
        for key, value in spec.items()
    ]


def _metric(name: Any, settings: dict[str, Any], builder: Builder, num_classes: int | None) -> Any:
    if not isinstance(name, str) or is_import_path(name):
        return builder.one(name, settings, {}, "metrics")
    from torchmetrics import classification, regression, text

    if name in _BY_CLASS and (num_classes or "num_classes" in settings):
        name, average = _BY_CLASS[name]
        settings = {"average": average, **settings}
    cls = next((getattr(part, name) for part in (classification, regression, text) if name in part.__all__), None)
    if cls is None:
        if settings:
            raise SettingError(
                f"The metric {name!r} has settings, but isn't a class of torchmetrics, or one of "
                f"{', '.join(_BY_CLASS)} with a known `num_classes`."
            )
        return name  # for `evaluate.load`
    if num_classes and "num_classes" in inspect.signature(cls).parameters:
        settings = {"num_classes": num_classes, **settings}
    return builder.call(cls, settings)


def _combined(functions: Mapping[str, Callable[..., Any]]) -> Callable[..., dict[str, Any]]:
    def compute_metrics(*args: Any, **kwargs: Any) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, function in functions.items():
            value = function(*args, **kwargs)
            results |= value if isinstance(value, Mapping) else {name: value}
        return results

    # `Trainer` reads it to see whether `batch_eval_metrics` is supported.
    compute_metrics.__signature__ = inspect.signature(next(iter(functions.values())))  # type: ignore[attr-defined]
    return compute_metrics
