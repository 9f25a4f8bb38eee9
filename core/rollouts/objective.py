"""A GRPO loss of the user's own, under the contract that every trainer's loss follows."""

from collections.abc import Callable
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from transformers import TrainerState

from ...errors import SettingError
from ...losses.base import Batch, named_terms
from ...losses.term import Term, Terms
from ..batches import take_rows
from ..model.modes import without_dropout
from ..objective.coupling import Coupling, Rerun
from ..objective.step import Step
from ..objective.terms import SOLE_TERM, TermLog, objective
from .cycle import MicroBatch
from .evaluation import RolloutEvaluation
from .outputs import PolicyOutputs

Score = Callable[[MicroBatch], PolicyOutputs]


def check_cycle(args: Any) -> None:
    """A step's denominators are counted before it runs, so all its completions must have been sampled by then."""
    if (cycle := args.steps_per_generation * args.num_iterations) % args.gradient_accumulation_steps:
        raise SettingError(
            f"A loss of your own is a mean over an optimizer step, whose {args.gradient_accumulation_steps} "
            f"micro-batches must come from one round of generation, but a round lasts {cycle}. Make "
            "steps_per_generation a multiple of gradient_accumulation_steps."
        )


class PolicyObjective:
    """Turns the user's terms for each micro-batch into the loss to back-propagate, and keeps their logs."""

    def __init__(self, accelerator: Accelerator, settings: Any) -> None:
        self._accelerator, self._settings = accelerator, settings
        self.log = TermLog()
        self._coupling: Coupling | None = None

    @property
    def step(self) -> Step | None:
        return self._coupling.step if self._coupling else None

    def begin_step(self, batches: list[Batch], number: int) -> None:
        step = Step([], self._accelerator)
        for batch in batches:
            step.add(batch, counts=True)
        self._coupling = Coupling(step, self._accelerator, (self._settings.seed, number), joins_processes=True)

    def end_step(self, skipped: bool) -> None:
        coupling, self._coupling = self._coupling, None
        if coupling is not None:
            coupling.end_step()
            self.log.add(coupling.step.logged(), skipped)

    def __call__(
        self,
        loss_terms: Callable[[Any, Batch], Terms],
        scores: tuple[Score, Score],
        modules: tuple[nn.Module, nn.Module],
        batch: dict[str, Any],
        state: TrainerState,
        evaluation: RolloutEvaluation | None,
    ) -> Tensor:
        """The micro-batch's share of the step's objective, or in evaluation its own objective.

        Args:
            scores: What runs the policy on a micro-batch in its turn, and what does so ahead of its turn.
            modules: The policy, and the modules of the loss.
        """
        real_rows = None if evaluation is None else evaluation.own_real_rows

        def run(score: Score, batch: dict[str, Any]) -> tuple[PolicyOutputs, dict[str, Term]]:
            outputs = score(batch)
            if real_rows is not None:
                # The other rows only fill the last batch. One stays, so that every process runs the loss.
                batch.update(take_rows(batch, range(max(real_rows, 1))))
            outputs = outputs.masked(batch["completion_mask"])
            with without_dropout(modules[0]):
                return outputs, named_terms(loss_terms(outputs, batch), SOLE_TERM, outputs.token_shape)

        coupling = self._coupling if evaluation is None else None
        if trains := coupling is not None:
            coupling.begin_batch()
        outputs, terms = run(scores[0], batch)
        if coupling is None:
            coupling = Coupling(Step([batch]), self._accelerator, (self._settings.seed, 0), evaluation is not None)
            coupling.begin_batch()
        rerun = Rerun(*modules, dict, lambda other: run(scores[1], other)[1])
        reported, shares, weights = coupling.weigh(terms, batch, real_rows != 0, state, rerun)
        loss = objective(shares, weights, outputs, trains, self._settings.run_checks)
        if evaluation is not None and real_rows:
            evaluation.own_losses.add_terms(reported, {name: float(w) for name, w in weights.items()}, loss, batch)
        return loss
