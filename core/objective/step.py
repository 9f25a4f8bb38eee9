"""From a term's values to its share of an optimizer step."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from ...collators.columns import collate_column
from ...errors import LossError
from ...losses.base import Batch
from ...losses.precision import widened
from ...losses.term import IGNORE_INDEX, Per, StepTerm, Term
from ..batches import count_rows
from ..devices import sent


def next_tokens(batch: Batch) -> Tensor:
    """The `per` of a causal model's own loss, which never scores a row's first label."""
    labels: Tensor = batch["shift_labels"] if "shift_labels" in batch else batch["labels"][..., 1:]
    return labels != IGNORE_INDEX


def weights_of(per: Per, batch: Batch) -> Tensor:
    """The weight of each value, for any `per` but `"example"`."""
    if callable(per):
        return per(batch)
    column = "labels" if per == "token" else per
    weights = batch.get(column)
    if isinstance(weights, list):
        weights = collate_column(column, weights, IGNORE_INDEX if per == "token" else 0)
    if not isinstance(weights, Tensor):
        found = "its values aren't all numbers" if column in batch else f"it has {', '.join(map(repr, batch))}"
        raise LossError(
            f"A term with per={per!r} needs a numeric column {column!r} in the batch, but {found}. Denominators are "
            "counted before the model runs, so add the column in the data set, the collator or prepare_batch."
        )
    return weights != IGNORE_INDEX if per == "token" else weights


def denominator(per: Per, batch: Batch) -> Tensor | int:
    return count_rows(batch) if per == "example" else widened(weights_of(per, batch)).sum()


def numerator(name: str, term: Term, batch: Batch) -> Tensor:
    """The sum that the term is the mean of."""
    if isinstance(term, StepTerm):
        raise LossError(f"The term {name!r} is a StepTerm, which this trainer can't join over a step. Return a Term.")
    values = widened(term.values)
    if term.per == "example":
        rows = count_rows(batch)
        if values.ndim and len(values) != rows:
            raise LossError(
                f"The term {name!r} is per example and has shape {tuple(values.shape)}, but the batch has {rows} rows. "
                "Keep the batch dimension first, or give the term a per= that fits its shape."
            )
        return values.sum() if values.ndim == 1 else values.mean() * rows
    weights = sent(weights_of(term.per, batch), values.device)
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


class Step:
    """The micro-batches of one optimizer step, and the denominators that span them.

    Args:
        batches: The micro-batches that carry weight.
        accelerator: With one, counts are averaged over its processes, as the engine will average their gradients.

    Attributes:
        ends_with_filler: Whether a last micro-batch of repeated rows follows, which keeps this process in step.
        terms: Each term's value in this step so far.
    """

    def __init__(self, batches: list[Batch], accelerator: Accelerator | None = None) -> None:
        self.batches, self.ends_with_filler = batches, False
        self.terms: dict[str, Tensor] = {}
        self._accelerator = accelerator if accelerator and accelerator.num_processes > 1 else None
        self._own_counts: dict[Per, Tensor | int] = {}
        self._denominators: dict[Per, Tensor | int] = {}
        self._seen: list[Batch] = []
        self._rows_seen = 0
        self._term_counts: dict[str, Tensor | int] = {}
        self._loaded: list[tuple[Batch, bool]] = []

    @property
    def size(self) -> int:
        return len(self.batches) + self.ends_with_filler

    def add(self, batch: Batch, counts: bool) -> None:
        self.batches += [batch] if counts else []
        self.ends_with_filler = not counts
        self._loaded.append((batch, counts))

    def later_batches(self) -> list[tuple[Batch, bool]]:
        """Each micro-batch after the first, a filler included, and whether it carries weight."""
        return self._loaded[1:]

    def follow(self, batch: Batch) -> None:
        """Note the micro-batch that is about to run. An override may have made it from the one that was loaded."""
        if self.size == len(self.batches) == 1:
            self.batches = [batch]

    def rows_in_all(self) -> Tensor | int:
        """The step's rows over all processes, each of which must call this."""
        rows = sum(map(count_rows, self.batches))
        if self._accelerator is None:
            return rows
        total: Tensor = self._accelerator.reduce(sent(torch.tensor(float(rows)), self._accelerator.device), "sum")
        return total

    def counts_now(self, accelerator: Accelerator) -> bool:
        """Whether the running micro-batch carries weight. Only the last of a step can be a filler."""
        return not (self.ends_with_filler and accelerator.sync_gradients)

    def shares(self, terms: Mapping[str, Term], batch: Batch, counts: bool = True) -> dict[str, Tensor]:
        """What one micro-batch adds to each term. That is zero, but still in the graph, if it doesn't count."""
        batches = self.batches
        if self.size == 1:
            # With no other micro-batch to wait for, the rows are counted as the loss sees them, whatever changed.
            self._own_counts, self._denominators = {}, {}
            batches = [batch] if batches and count_rows(batch) == count_rows(batches[0]) else batches
        self._rows_seen += count_rows(batch) * counts
        if counts and batches is self.batches:
            self._seen.append(batch)
        if self._accelerator and not self._denominators:
            # Every process counts these two, so a term may be returned on only some of them.
            self._count(["example", _labelled], batches)
        shares = {name: self.share(name, term, batch, counts, batches) for name, term in terms.items()}
        for name, share in shares.items():
            self.record(name, share)
        return shares

    def share(self, name: str, term: Term, batch: Batch, counts: bool, among: list[Batch] | None = None) -> Tensor:
        """One term's share, without recording it. Its denominator is counted over `among`, or the step's batches."""
        total, per = numerator(name, term, batch), _labelled if term.per == "token" else term.per
        if per not in self._denominators:
            self._count([per], self.batches if among is None else among)
        self._term_counts[name] = self._denominators[per]
        return _divide(total, self._denominators[per] if counts else 0)

    def record(self, name: str, share: Tensor) -> None:
        """Add a micro-batch's share to the term's value in the log."""
        self.terms[name] = self.terms[name] + share.detach() if name in self.terms else share.detach()

    def logged(self) -> dict[str, tuple[Tensor, Tensor | bool]]:
        """Each term's value, and whether it had anything to count. An override may have run the rows several times."""
        runs = max(self._rows_seen / max(sum(map(count_rows, self.batches)), 1), 1) if self.terms else 1
        return {
            name: (value if runs == 1 else value / runs, self._term_counts.get(name, 1) != 0)
            for name, value in self.terms.items()
        }

    def check_counts(self) -> None:
        """Raise `LossError` if the batches that the loss saw don't add up to the denominators that it was given."""
        if not self._seen:
            return
        for per, counted in self._own_counts.items():
            seen = float(sum(denominator(per, batch) for batch in self._seen))
            # An override may also run each micro-batch several times.
            allowed = (float(counted), float(counted) * len(self._seen) / len(self.batches))
            if not any(math.isclose(seen, each, rel_tol=1e-5) for each in allowed) and math.isfinite(seen):
                what = {"example": "rows", _labelled: "labels"}.get(per, f"of {getattr(per, '__name__', per)}")
                raise LossError(
                    f"This step's batches had {allowed[0]:g} {what} when they were counted, but {seen:g} when the loss "
                    "saw them, so its mean would be wrong. Change rows, labels and masks in prepare_batch(model, "
                    "batch), which runs before they are counted."
                )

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

    def _count(self, pers: list[Per], batches: list[Batch]) -> None:
        counts: Any = [sum(denominator(per, batch) for batch in batches) for per in pers]
        self._own_counts.update(zip(pers, counts, strict=True))
        if self._accelerator:
            own = [sent(torch.as_tensor(count, dtype=torch.float32), self._accelerator.device) for count in counts]
            counts = self._accelerator.gather(torch.stack(own)[None]).mean(0)
        self._denominators.update(zip(pers, counts, strict=True))


def _labelled(batch: Batch) -> Tensor:
    """The weights of `per="token"`, for a batch that may have no labels."""
    try:
        return weights_of("token", batch)
    except LossError:
        return torch.zeros(())
