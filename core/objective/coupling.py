"""From a micro-batch's terms to their shares and weights, where a term may need the step's other micro-batches.

The first micro-batch runs as usual. If one of its terms needs the others, each of them runs once ahead of its turn,
and keeps no graph. When its turn comes, it gets the same random numbers again.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import TrainerState

from ...errors import LossError
from ...losses.adversarial import BalancedTerm, OpponentTerm
from ...losses.base import Batch
from ...losses.term import StepTerm, Term
from ...models.boundary.randomness import RandomState, seeded
from ...models.boundary.rounding import is_close, tolerance_of
from ..checks.buffers import BufferBackup
from .balance import Balance
from .joining import JoinedTerm, rows_of
from .step import Step
from .terms import Weights, is_trained, weighted_sum


class Rerun(NamedTuple):
    """How to run another micro-batch of the step.

    Attributes:
        model: The model that `terms` runs.
        loss: The modules of the loss that `terms` runs.
        to_device: What happens to a batch between the loader and the model.
        terms: From the result of that, which it may change, to its terms.
    """

    model: nn.Module
    loss: nn.Module
    to_device: Callable[[Batch], Batch]
    terms: Callable[[dict[str, Any]], Mapping[str, Term]]


class Weighed(NamedTuple):
    """The objective of a micro-batch is the sum of `shares` times `weights`. `terms` are what evaluation adds up."""

    terms: Mapping[str, Term]
    shares: dict[str, Tensor]
    weights: Weights


class _Preview(NamedTuple):
    """A micro-batch that ran ahead: the random state that it started from, and what each term held."""

    draws: RandomState
    tensors: dict[str, list[Tensor]]


class Coupling:
    """Weighs the terms of each micro-batch of `step` in turn.

    Args:
        step: A training step, or one batch of an evaluation.
        seed: The run's seed and the number of the step or batch, from which a `StepTerm`'s function draws.
        joins_processes: Whether a term that couples examples sees those of the other processes.
    """

    def __init__(self, step: Step, accelerator: Accelerator, seed: tuple[int, int], joins_processes: bool) -> None:
        self.step, self._accelerator, self._seed = step, accelerator, seed
        self._processes = accelerator if joins_processes and accelerator.num_processes > 1 else None
        self._position = -1
        self._previews: list[_Preview] = []
        self._joined: dict[str, JoinedTerm] = {}
        self._factors: dict[str, Tensor] = {}
        self._changes: dict[str, Tensor] = {}

    def begin_batch(self) -> None:
        """Call this just before the model runs on a micro-batch."""
        self._position = self._position + 1 if self.step.size > 1 else 0
        if self._previews:
            if self._position > len(self._previews):
                raise _out_of_turn()
            self._previews[self._position - 1].draws.restore()

    def weigh(
        self, terms: Mapping[str, Term], batch: Batch, counts: bool, state: TrainerState, rerun: Rerun
    ) -> Weighed:
        """Weigh the terms of the running micro-batch, which `counts` unless it is a filler."""
        weights = {name: term.weight_at(state) for name, term in terms.items()}
        if not self._previews and all(type(term) is Term for term in terms.values()):
            return Weighed(terms, self.step.shares(terms, batch, counts), weights)

        terms, shares = dict(terms), self.step.shares(_separable(terms), batch, counts)
        coupled = _coupled_tensors(terms, weights, batch, counts)
        if self._position:
            with self._accelerator.autocast():
                self._compare(coupled, tolerance_of(rerun.model, self._accelerator.device))
        elif coupled:
            self._couple(coupled, Weighed(terms, shares, weights), state, rerun)

        for name, term in terms.items():
            if isinstance(term, StepTerm):
                joined = self._joined[name]
                shares[name] = joined.later_share(self._position, coupled[name]) if self._position else joined.value
                # Only the first backward pass may go through the function's graph, or keep it alive.
                joined.value = joined.value.detach()
                terms[name] = Term(joined.value)
                self.step.record(name, shares[name])
            elif isinstance(term, BalancedTerm):
                # Evaluation has no gradients to balance, so there the term is only logged.
                weights[name] = weights[name] * self._factors[name] if name in coupled else 0.0
            elif isinstance(term, OpponentTerm):
                weights[name] = weights[name] if torch.is_grad_enabled() else 0.0
                shares[name] = shares[name] - shares[name].detach()
        return Weighed(terms, shares, weights)

    def end_step(self) -> None:
        """Raise `LossError` if the micro-batches weren't those that were counted, or that ran ahead."""
        self.step.check_counts()
        if self._previews and self._position < len(self._previews):
            raise _out_of_turn()
        for name, changed in self._changes.items():
            if changed:
                raise _not_repeated(name)

    def _couple(self, coupled: Mapping[str, list[Tensor]], first: Weighed, state: TrainerState, rerun: Rerun) -> None:
        terms, accelerator = first.terms, self._accelerator
        balances = {
            name: Balance(term, rerun.model, accelerator)
            for name, term in terms.items()
            if isinstance(term, BalancedTerm) and name in coupled
        }
        _add_gradients(balances, first)
        if later := self.step.later_batches():
            with (
                _leaving_no_trace([rerun.model, rerun.loss], accelerator.device),
                torch.set_grad_enabled(bool(balances)),
            ):
                self._previews = [self._preview(*each, balances, state, rerun) for each in later]
        if any(preview.tensors.keys() != coupled.keys() for preview in self._previews):
            raise _only_in_some(next(iter(coupled)))

        self._factors = {name: balance.factor(self._processes) for name, balance in balances.items()}
        for name, term in terms.items():
            if isinstance(term, StepTerm):
                parts = [coupled[name], *(preview.tensors[name] for preview in self._previews)]
                draws = seeded(hash(self._seed) % 2**63, accelerator.device)
                self._joined[name] = JoinedTerm(name, term, parts, self._processes, draws)

    def _preview(
        self, loaded: Batch, counts: bool, balances: Mapping[str, Balance], state: TrainerState, rerun: Rerun
    ) -> _Preview:
        """Run a later micro-batch ahead of its turn. Its graph, if it has one, ends with this call."""
        # Noise that is added on the way to the device repeats by itself, as it follows the previous forward's draws.
        batch = dict(rerun.to_device(dict(loaded)))
        draws = RandomState(self._accelerator.device)
        terms = rerun.terms(batch)
        weights = {name: term.weight_at(state) for name, term in terms.items()}
        coupled = _coupled_tensors(terms, weights, batch, counts)
        if balances and balances.keys() <= coupled.keys():
            shares = {name: self.step.share(name, term, batch, counts) for name, term in _separable(terms).items()}
            _add_gradients(balances, Weighed(terms, shares, weights))
        # A slice, such as the first token's state, would keep all of its base in memory.
        return _Preview(draws, {name: [each.detach().clone() for each in coupled[name]] for name in coupled})

    def _compare(self, coupled: Mapping[str, list[Tensor]], within: float) -> None:
        """Kernels may round differently without gradients. Another dropout mask makes a far larger difference."""
        earlier = self._previews[self._position - 1].tensors if self._previews else {}
        if differing := coupled.keys() ^ earlier.keys():
            raise _only_in_some(min(differing))
        for name, tensors in coupled.items():
            if [tensor.shape for tensor in tensors] != [tensor.shape for tensor in earlier[name]]:
                raise _not_repeated(name)
            for now, then in zip(tensors, earlier[name], strict=True):
                # The verdict stays on the device until the step ends.
                changed = ~is_close(now, then, within) & then.isfinite().all()
                self._changes[name] = changed | self._changes.get(name, False)


def _separable(terms: Mapping[str, Term]) -> dict[str, Term]:
    """The terms that are sums over micro-batches."""
    return {name: term for name, term in terms.items() if not isinstance(term, StepTerm)}


def _coupled_tensors(
    terms: Mapping[str, Term], weights: Weights, batch: Batch, counts: bool
) -> dict[str, list[Tensor]]:
    """What this micro-batch gives each term that needs the whole step."""
    tensors = {}
    for name, term in terms.items():
        if isinstance(term, StepTerm):
            tensors[name] = rows_of(name, term, batch, counts)
        elif isinstance(term, BalancedTerm) and torch.is_grad_enabled() and is_trained(weights[name]):
            tensors[name] = [term.output]
    return tensors


def _add_gradients(balances: Mapping[str, Balance], weighed: Weighed) -> None:
    terms, shares, weights = weighed
    others = {name: share for name, share in shares.items() if not isinstance(terms[name], BalancedTerm | OpponentTerm)}
    for name, balance in balances.items():
        if not others:
            raise LossError(
                f"The adaptive weight balances {name!r} against the other terms, but there are none. Add a "
                "reconstruction loss, as in L1() + Adversarial(...), or set adaptive_weight=False."
            )
        balance.add(shares[name], weighted_sum(others, weights))


@contextmanager
def _leaving_no_trace(modules: list[nn.Module], device: torch.device) -> Iterator[None]:
    """After this block, the random state and the running statistics are as they were before it."""
    draws, buffers = RandomState(device), BufferBackup(nn.ModuleList(modules))
    buffers.save()
    try:
        yield
    finally:
        draws.restore()
        buffers.restore()
        # Weights that autocast has cached without a graph would get no gradient in the pass that follows.
        torch.clear_autocast_cache()


def _out_of_turn() -> LossError:
    return LossError(
        "A StepTerm or an adaptive weight needs compute_loss to run once for each micro-batch, but an override ran it "
        "more or less often. Make several passes in run_model instead, or set gradient_accumulation_steps=1."
    )


def _only_in_some(name: str) -> LossError:
    return LossError(
        f"The term {name!r} spans the optimizer step, but the step's micro-batches don't all return the same such "
        "terms. Return them for every batch, and pass a mask to say which rows count."
    )


def _not_repeated(name: str) -> LossError:
    return LossError(
        f"The term {name!r} spans the optimizer step, so each micro-batch runs twice, but the second run gave other "
        "values and the gradient would be wrong. Change batches in prepare_batch, and not in training_step or "
        "compute_loss, and draw random numbers from the global generators. Or set gradient_accumulation_steps=1."
    )
