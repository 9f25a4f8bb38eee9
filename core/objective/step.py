"""From a term's values to its share of an optimizer step."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ...errors import LossError
from ...losses.base import Batch
from ...losses.precision import widened
from ...losses.term import IGNORE_INDEX, Per, Term
from ..batches import count_rows


def next_tokens(batch: Batch) -> Tensor:
    """The `per` of a causal model's own loss, which never scores a row's first label."""
    labels: Tensor = batch["shift_labels"] if "shift_labels" in batch else batch["labels"][..., 1:]
    return labels != IGNORE_INDEX


def weights_of(per: Per, batch: Batch) -> Tensor:
    """The weight of each value, for any `per` but `"example"`."""
    if callable(per):
        return per(batch)
    column = "labels" if per == "token" else per
    if not isinstance(weights := batch.get(column), Tensor):
        found = f"it is a {type(weights).__name__}" if column in batch else f"it has {', '.join(map(repr, batch))}"
        raise LossError(
            f"A term with per={per!r} needs a numeric column {column!r} in the batch, but {found}. Denominators are "
            "counted before the model runs, so add the column in the data set or the collator."
        )
    return weights != IGNORE_INDEX if per == "token" else weights


def denominator(per: Per, batch: Batch) -> Tensor | int:
    return count_rows(batch) if per == "example" else widened(weights_of(per, batch)).sum()


def numerator(name: str, term: Term, batch: Batch) -> Tensor:
    """The sum that the term is the mean of."""
    values = widened(term.values)
    if term.per == "example":
        rows = count_rows(batch)
        if values.ndim and len(values) != rows:
            raise LossError(
                f"The term {name!r} is per example and has shape {tuple(values.shape)}, but the batch has {rows} rows. "
                "Keep the batch dimension first, or give the term a per= that fits its shape."
            )
        return values.sum() if values.ndim == 1 else values.mean() * rows
    weights = weights_of(term.per, batch)
    if values.shape != weights.shape:
        raise LossError(
            f"The term {name!r} has shape {tuple(values.shape)}, but per={term.per!r} needs {tuple(weights.shape)}. "
            "Return one unreduced value for each entry of that column."
        )
    # Multiplying by zero wouldn't remove a NaN.
    kept = torch.where(weights.bool(), values, 0)
    return (kept if weights.dtype == torch.bool else kept * weights).sum()


def _divide(total: Tensor, count: Tensor | int) -> Tensor:
    """`total / count`, or zero with a zero gradient where nothing was counted."""
    if not isinstance(count, Tensor):
        return total / count if count else total * 0
    return total * torch.where(count != 0, count.to(total.dtype).reciprocal(), 0)


class Window:
    """The micro-batches of one optimizer step, and the denominators that span them.

    Args:
        batches: The micro-batches that carry weight.
        across_processes: Averages a count over the processes, as the engine will average their gradients.
    """

    def __init__(self, batches: Sequence[Batch], across_processes: Callable[[Tensor | int], Tensor | int]) -> None:
        self.batches = batches
        self._across_processes = across_processes
        self._denominators: dict[Per, Tensor | int] = {}
        self.terms: dict[str, Tensor] = {}
        """Each term's value in this step so far."""
        self.skipped = False

    def shares(self, terms: Mapping[str, Term], batch: Batch, counts: bool = True) -> dict[str, Tensor]:
        """What one micro-batch adds to each term. That is zero, but still in the graph, if it doesn't count."""
        shares = {}
        for name, term in terms.items():
            total = numerator(name, term, batch)
            if term.per not in self._denominators:
                local = sum(denominator(term.per, each) for each in self.batches)
                self._denominators[term.per] = self._across_processes(local)
            shares[name] = _divide(total, self._denominators[term.per] if counts else 0)
            value = shares[name].detach()
            self.terms[name] = self.terms[name] + value if name in self.terms else value
        return shares

    def non_finite_cause(self) -> str:
        """Where this step's NaN or infinity came from, as far as this process can see."""
        terms = [name for name, value in self.terms.items() if not value.isfinite()]
        columns = dict.fromkeys(
            name
            for batch in self.batches
            for name, value in batch.items()
            if isinstance(value, Tensor) and not value.isfinite().all()
        )
        cause = f"The term {', '.join(map(repr, terms))} is not finite." if terms else "Every term is finite here."
        if columns:
            cause += (
                f" The column {', '.join(map(repr, columns))} holds NaN or infinity, which poisons the gradient even "
                "where it is masked: pass it through torch.nan_to_num before it enters the model or the formula."
            )
        return cause
