"""Loss objects, and the arithmetic that combines them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Size, Tensor

from ..errors import LossError
from .term import Batch as Batch
from .term import Term, Terms, Weight

LossFunction: TypeAlias = Callable[[Any, Batch], Terms]


class Loss(ABC):
    """Base of the ready-made losses: a call from `(outputs, batch)` to named terms.

    Losses add, subtract and scale: `NLL() + 1e-4 * ZLoss()`. A factor may be a function of the `TrainerState`, and
    a plain `(outputs, batch)` function may be added.
    """

    @abstractmethod
    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]: ...

    def __add__(self, other: LossFunction) -> Loss:
        return WeightedSum([(1.0, self), (1.0, other)]) if callable(other) else NotImplemented

    def __radd__(self, other: LossFunction | int) -> Loss:
        if other == 0:  # where `sum` starts
            return self
        return WeightedSum([(1.0, other), (1.0, self)]) if callable(other) else NotImplemented

    def __sub__(self, other: LossFunction) -> Loss:
        return WeightedSum([(1.0, self), (-1.0, other)]) if callable(other) else NotImplemented

    def __mul__(self, factor: Weight) -> Loss:
        return WeightedSum([(factor, self)])

    __rmul__ = __mul__


class WeightedSum(Loss):
    """The terms of several losses, each scaled by its factor."""

    def __init__(self, parts: list[tuple[Weight, LossFunction]]) -> None:
        self.parts = parts

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        terms: dict[str, Term] = {}
        token_shape = getattr(outputs, "token_shape", None)  # only a language model's outputs have one
        for factor, loss in self.parts:
            name = getattr(loss, "__name__", type(loss).__name__).strip("<>").removesuffix("_loss")
            for key, term in named_terms(loss(outputs, batch), name, token_shape).items():
                # Two losses of one kind, such as a plain and a smoothed NLL, both count.
                unique, copies = key, 1
                while unique in terms:
                    copies += 1
                    unique = f"{key}_{copies}"
                terms[unique] = term.scaled(factor)
        return terms


class LossesBySet(WeightedSum):
    """A loss for each data set that has its own."""

    def __init__(self, by_name: Mapping[str, LossFunction | None]) -> None:
        self.by_name = dict(by_name)
        # Parameters are saved by their place among the parts, which mustn't depend on how the dict was written.
        super().__init__([(1.0, loss) for name in sorted(by_name) if (loss := by_name[name]) is not None])

    def __call__(self, outputs: Any, batch: Batch) -> Any:
        if (loss := self.by_name.get(batch["dataset"])) is None:
            raise LossError(f"loss= has no entry for the data set {batch['dataset']!r}.")
        return loss(outputs, batch)


def components(loss: object) -> Iterator[object]:
    """The single losses that `loss` is the sum of."""
    if isinstance(loss, WeightedSum):
        for _, part in loss.parts:
            yield from components(part)
    elif loss is not None:
        yield loss


def named_terms(result: object, default_name: str, token_shape: Size | None = None) -> dict[str, Term]:
    """What a loss returned, as a dict of `Term`s. A bare tensor of `token_shape` is per token."""
    parts = result if isinstance(result, Mapping) else {default_name: result}
    if not parts:
        raise LossError("The loss returned an empty dict. Return at least one term.")
    terms = {}
    for name, part in parts.items():
        if isinstance(part, Tensor):
            part = Term(part, per="token" if part.shape == token_shape else "example")
        elif not isinstance(part, Term):
            raise LossError(
                f"The loss term {name!r} is a {type(part).__name__}, but must be a Term or a tensor. A number from "
                "`.item()` or from decoded text has no gradient: for a loss on generated text, use TextLossTrainer."
            )
        terms[name] = part
    return terms
