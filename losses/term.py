"""One part of an objective, before it is reduced."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from ..errors import LossError

if TYPE_CHECKING:
    from transformers import TrainerState

IGNORE_INDEX = -100

Batch: TypeAlias = Mapping[str, Any]
Per: TypeAlias = str | Callable[[Batch], Tensor]
Weight: TypeAlias = "float | Tensor | Callable[[TrainerState], float | Tensor]"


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
            without training on it. A tensor with one element, such as a learned weight, keeps its gradient.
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

    def weight_at(self, state: TrainerState) -> float | Tensor:
        """The weight at this point of training: a number, or a 0-dim tensor where it has a gradient to keep."""
        weight = self.weight(state) if callable(self.weight) else self.weight
        if not isinstance(weight, Tensor):
            return float(weight)
        if weight.numel() != 1:
            raise LossError(
                f"A term's weight must be one number, but it has shape {tuple(weight.shape)}. To weigh examples, "
                "multiply the values, or name a column of weights in per=."
            )
        return weight.reshape(()) if weight.requires_grad and torch.is_grad_enabled() else float(weight.detach())

    def scaled(self, factor: Weight) -> Term:
        """The same term with its weight multiplied by `factor`."""
        if callable(factor):
            return self._with_weight(lambda state: factor(state) * self.weight_at(state))
        if callable(self.weight):
            return self._with_weight(lambda state: factor * self.weight_at(state))
        return self._with_weight(factor * self.weight)

    def _with_weight(self, weight: Weight) -> Term:
        term = copy.copy(self)
        vars(term)["weight"] = weight
        return term


class StepTerm(Term):
    """A term that couples examples, such as a contrastive loss. It sees all the rows of an optimizer step at once.

    The gradient is that of one large batch. With accumulation, each micro-batch but the first runs twice for it.

    Args:
        fn: Takes `tensors`, each joined over every micro-batch and process, and returns a 0-dim tensor. In evaluation
            it gets one batch from every process.
        *tensors: Each has a row for each example. Where their other dimensions differ between batches, they are
            padded with zeros at the end.
        weight: As for `Term`.
    """

    fn: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]

    def __init__(self, fn: Callable[..., Tensor], *tensors: Tensor, weight: Weight = 1.0) -> None:
        if not callable(fn) or not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
            found = ", ".join(type(argument).__name__ for argument in (fn, *tensors))
            raise LossError(f"StepTerm takes a function and then the tensors to call it with, but got ({found}).")
        vars(self).update(fn=fn, tensors=tensors, weight=weight)

    @property
    def values(self) -> Tensor:
        """The term's value on this batch alone."""
        return self.fn(*self.tensors)


Terms: TypeAlias = Term | Tensor | Mapping[str, Term | Tensor]
