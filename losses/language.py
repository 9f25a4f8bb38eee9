"""Losses for language models. Each is a token mean, weighted by `sample_weight` and `token_weights` if present."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import DataError, SettingError
from .base import Batch, Loss
from .term import IGNORE_INDEX, Term


def token_weights(batch: Batch) -> Tensor:
    """The weight of each label in a ready-made loss."""
    labels: Tensor = batch["labels"]
    weights = labels != IGNORE_INDEX
    for name, shape in (("sample_weight", labels.shape[:1]), ("token_weights", labels.shape)):
        if (column := batch.get(name)) is None:
            continue
        if not isinstance(column, Tensor) or column.shape != shape:
            found = f"shape {tuple(column.shape)}" if isinstance(column, Tensor) else "values that aren't all numbers"
            raise DataError(f"The column {name!r} has {found}, but this batch needs numbers of shape {tuple(shape)}.")
        weights = weights * column.reshape(len(labels), -1)
    return weights


def row_weights(batch: Batch) -> Tensor:
    """The weight of each row in a loss that has one value a row."""
    weights: Tensor = batch.get("sample_weight", torch.ones_like(batch["labels"][:, 0]))
    return weights


@dataclass(eq=False)
class NLL(Loss):
    """−log p(label), as in `torch.nn.functional.cross_entropy`.

    Args:
        label_smoothing: The share of the target that is spread evenly over the vocabulary (Szegedy et al., 2016).
        class_weights: A weight for each token of the vocabulary. The mean is over the labels' weights.
    """

    label_smoothing: float = 0.0
    class_weights: Sequence[float] | Tensor | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.label_smoothing <= 1:
            raise SettingError(f"label_smoothing is {self.label_smoothing}, but must be between 0 and 1.")
        if self.class_weights is not None and self.label_smoothing and not self._classes.all():
            raise SettingError("With label_smoothing, no class weight may be 0. Give such tokens the label -100.")

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        nll = -outputs.log_probs
        if self.label_smoothing:
            uniform = outputs.map_logits(self._against_uniform, batch["labels"])
            nll = (1 - self.label_smoothing) * nll + self.label_smoothing * uniform
        return {"nll": Term(nll, per=token_weights if self.class_weights is None else self._label_weights)}

    @cached_property
    def _classes(self) -> Tensor:
        return torch.as_tensor(self.class_weights, dtype=torch.float32)

    def _classes_on(self, device: torch.device) -> Tensor:
        self._classes = self._classes.to(device)
        return self._classes

    def _label_weights(self, batch: Batch) -> Tensor:
        labels = batch["labels"]
        return token_weights(batch) * self._classes_on(labels.device)[labels.clamp(min=0)]

    def _against_uniform(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.class_weights is None:
            return logits.logsumexp(-1) - logits.mean(-1)
        classes = self._classes_on(logits.device)
        # The mean will multiply by the label's weight, which this part doesn't carry.
        return -(logits.log_softmax(-1) * classes).mean(-1) / classes[labels]


@dataclass(eq=False)
class Focal(Loss):
    """−(1 − p)^γ · log p, which turns down the tokens that are already right (Lin et al., 2017)."""

    gamma: float = 2.0

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        # At p = 1 a power below 1 has no finite slope.
        miss = (-outputs.log_probs.expm1()).clamp(min=1e-12)
        return {"focal": Term(-(miss**self.gamma) * outputs.log_probs, per=token_weights)}


@dataclass(eq=False)
class ZLoss(Loss):
    """(log Z)², which keeps the logits from drifting. PaLM adds 1e-4 of it (Chowdhery et al., 2022)."""

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        return {"z": Term(outputs.logsumexp**2, per=token_weights)}


@dataclass(eq=False)
class EntropyBonus(Loss):
    """−H(p), a penalty on confident predictions (Pereyra et al., 2017)."""

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        return {"entropy": Term(-outputs.entropy, per=token_weights)}


@dataclass(eq=False)
class Unlikelihood(Loss):
    """−Σ log(1 − p(c)) over the other tokens c among the row's earlier labels (Welleck et al., 2020)."""

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        labels: Tensor = batch["labels"]
        places = torch.arange(labels.shape[1], device=labels.device)
        rows = torch.arange(len(labels), device=labels.device)

        def unlikelihood(logits: Tensor, row: Tensor, place: Tensor, label: Tensor) -> Tensor:
            context = labels[row]
            earlier = torch.where((places < place[:, None]) & (context != IGNORE_INDEX), context, label[:, None])
            candidates = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, earlier, True)
            candidates.scatter_(1, label[:, None], False)
            return -(1 - logits.softmax(-1) * candidates).clamp(min=1e-5).log().sum(-1)

        values = outputs.map_logits(unlikelihood, rows[:, None].expand_as(labels), places.expand_as(labels), labels)
        return {"unlikelihood": Term(values, per=token_weights)}


@dataclass(eq=False)
class DFT(Loss):
    """−stop_gradient(p) · log p: dynamic fine-tuning (Wu et al., 2025)."""

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        return {"dft": Term(-outputs.log_probs.detach().exp() * outputs.log_probs, per=token_weights)}
