"""The step driver of every trainer: from a micro-batch's terms to the loss to back-propagate, and the terms' log."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from accelerate import Accelerator
from torch import Tensor
from transformers import TrainerState

from ...losses.term import Term
from .coupling import Coupling, Rerun
from .step import Step
from .terms import SOLE_TERM, TermLog, objective


class Turn(NamedTuple):
    """One micro-batch's result. `loss` is the sum of `shares` times `weights`, and evaluation adds up `terms`."""

    loss: Tensor
    outputs: Any
    terms: Mapping[str, Term]
    shares: Mapping[str, Tensor]
    weights: Mapping[str, float | Tensor]

    @property
    def plain_weights(self) -> dict[str, float]:
        return {name: float(weight) for name, weight in self.weights.items()}


class StepDriver:
    """Holds the running optimizer step.

    Args:
        settings: Has the run's `seed`, and `run_checks`.
        dataset: The name of the data set whose steps these are, where there are several. It leads each term's name.
        observer: Is given each micro-batch's shares and weights in training, and the terms' values so far.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        settings: Any,
        log: TermLog,
        dataset: str | None,
        observer: Callable[..., None] | None,
    ) -> None:
        self._accelerator, self._settings = accelerator, settings
        self._log, self._dataset, self._observer = log, dataset, observer
        self._coupling: Coupling | None = None

    @property
    def step(self) -> Step | None:
        return self._coupling.step if self._coupling else None

    def begin_step(self, number: int, joins_processes: bool = True) -> Step:
        """The new step. Add all its micro-batches before the first takes its turn."""
        step = Step([], self._accelerator if joins_processes else None)
        self._coupling = Coupling(step, self._accelerator, (self._settings.seed, number), joins_processes)
        return step

    def end_step(self, skipped: bool) -> None:
        coupling, self._coupling = self._coupling, None
        if coupling is not None:
            coupling.end_step()
            self._log.add(self.named(coupling.step.logged()), skipped)

    def named(self, by_term: Mapping[str, Any]) -> dict[str, Any]:
        """The values under the names that the log gives their terms."""
        if self._dataset is None:
            return dict(by_term)
        return {
            self._dataset if name == SOLE_TERM else f"{self._dataset}_{name}": each for name, each in by_term.items()
        }

    def take_turn(
        self,
        run: Callable[[dict[str, Any]], tuple[Any, Mapping[str, Term]]],
        rerun: Rerun,
        batch: dict[str, Any],
        state: TrainerState,
        *,
        counts: bool,
        trains: bool,
        evaluated: int | None,
    ) -> Turn:
        """The micro-batch's share of the step's objective if it `trains`, and otherwise its own objective.

        Args:
            run: From the batch, which it may change, to the model's outputs and the terms.
            counts: False for a filler, which only keeps this process in step with the others.
            evaluated: The batch's number in an evaluation that all processes take part in, or None.
        """
        coupling = self._coupling if trains else None
        if coupling is None:
            seed = self._settings.seed, evaluated or 0
            coupling = Coupling(Step([batch]), self._accelerator, seed, joins_processes=evaluated is not None)
        coupling.begin_batch()
        outputs, terms = run(batch)
        reported, shares, weights = coupling.weigh(terms, batch, counts, state, rerun)
        if self._observer and trains:
            self._observer(*map(self.named, (shares, weights, coupling.step.terms)))
        return Turn(
            objective(shares, weights, outputs, trains, self._settings.run_checks), outputs, reported, shares, weights
        )
