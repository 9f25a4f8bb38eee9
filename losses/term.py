"""One part of an objective, before it is reduced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor

from ..errors import LossError

if TYPE_CHECKING:
    from transformers import TrainerState

IGNORE_INDEX = -100

Batch: TypeAlias = Mapping[str, Any]
Per: TypeAlias = str | Callable[[Batch], Tensor]
Weight: TypeAlias = "float | Callable[[TrainerState], float]"


@dataclass(frozen=True, eq=False)
class Term:
    """Unreduced loss values, and how to average them over a whole optimizer step.

    Args:
        values: The loss of each example or position. A 0-dim tensor is the mean over the batch's examples.
        per: `"example"`: `values` is `(B, ...)`, and the term is the mean over examples.
            `"token"`: `values` is shaped like `batch["labels"]`, and the term is the mean over the positions whose
            label isn't -100. A column's name: the term is Σ values·column / Σ column. A function from a batch
            to such weights does the same for weights that no column holds.
        weight: The term's factor in the objective, or a function from the `TrainerState` to it. 0 logs the term
            without training on it.
    """

    values: Tensor
    per: Per = "example"
    weight: Weight = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.values, Tensor):
            raise LossError(
                f"A term's values must be a tensor, not {type(self.values).__name__}. A number from `.item()` or from "
                "decoded text has no gradient: for a loss on generated text, use TextLossTrainer."
            )

    def weight_at(self, state: TrainerState) -> float:
        """The weight at this point of training."""
        return float(self.weight(state) if callable(self.weight) else self.weight)

    def scaled(self, factor: Weight) -> Term:
        """The same term with its weight multiplied by `factor`."""
        if callable(factor):
            return replace(self, weight=lambda state: factor(state) * self.weight_at(state))
        if callable(self.weight):
            return replace(self, weight=lambda state: factor * self.weight_at(state))
        return replace(self, weight=factor * self.weight)


Terms: TypeAlias = Term | Tensor | Mapping[str, Term | Tensor]
