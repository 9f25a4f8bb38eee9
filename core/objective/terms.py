"""The weighted sum of terms."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...errors import LossError
from ...metrics.tally import Tally
from ..upstream.tensors import tree_flatten

SOLE_TERM = "loss"
"""The name of a term that was returned alone. It isn't logged beside the objective."""

Weights: TypeAlias = Mapping[str, float | Tensor]


def is_trained(weight: float | Tensor) -> bool:
    """Whether a term of this weight is part of the objective. A learned weight that is 0 still has a gradient."""
    return isinstance(weight, Tensor) or weight != 0


def objective(shares: Mapping[str, Tensor], weights: Weights, outputs: Any, trains: bool, check: bool) -> Tensor:
    """The weighted sum of `shares`. If it `trains`, it has a graph, and with `check` so must each of its terms."""
    if trains and check:
        _require_gradients(shares, weights)
    loss = weighted_sum(shares, weights)
    return _with_graph(loss, outputs) if trains and not loss.requires_grad else loss


def weighted_sum(shares: Mapping[str, Tensor], weights: Weights) -> Tensor:
    """A term of weight 0 is left out, so that a NaN in something that is only logged does no harm."""
    parts = [_times(weights[name], share) for name, share in shares.items() if is_trained(weights[name])]
    # At the start of a warm-up every weight may be 0, and the backward pass still needs a graph.
    parts = parts or [0 * share for share in shares.values()]
    return sum(parts[1:], parts[0])


def _times(weight: float | Tensor, share: Tensor) -> Tensor:
    return share if not isinstance(weight, Tensor) and weight == 1 else weight * share


def _with_graph(loss: Tensor, outputs: Any) -> Tensor:
    """A constant loss, for a micro-batch that the formula doesn't apply to, as one that backward can start from."""
    parts = [outputs.log_probs] if hasattr(outputs, "token_shape") else tree_flatten(outputs)[0]
    # The sum of no elements is 0 even where the outputs aren't finite.
    zeros = [part.flatten()[:0].sum() for part in parts if isinstance(part, Tensor) and part.requires_grad]
    return sum(zeros, loss.to(zeros[0].device)) if zeros else loss.requires_grad_()


def _require_gradients(shares: Mapping[str, Tensor], weights: Weights) -> None:
    for name, share in shares.items():
        # A formula may well return a constant zero for a batch that it doesn't apply to.
        if not isinstance(weight := weights[name], Tensor) and weight and not share.requires_grad and share != 0:
            raise LossError(
                f"The loss term {name!r} has no gradient, so it would train nothing. Decoded text, argmax, .item(), "
                ".detach() and no_grad all cut the graph. For a loss on generated text, use TextLossTrainer. To only "
                "log the term, give it weight=0."
            )


def term_logs(values: Mapping[str, Any]) -> dict[str, float]:
    return {f"{name}_loss": float(value) for name, value in values.items() if name != SOLE_TERM}


class TermLog:
    """Each term's mean over the steps since the last log entry. Like `loss`, it leaves out skipped steps.

    It also leaves out a step in which the term had nothing to count, unless all were such.
    """

    def __init__(self) -> None:
        self._tally = Tally()
        self.names: dict[str, None] = {}
        """Every named term so far, in order."""
        self._steps: dict[str, list[tuple[Tensor, Tensor | bool]]] = {}

    def add(self, terms: Mapping[str, tuple[Tensor, Tensor | bool]], skipped: bool) -> None:
        self.names |= {name: None for name in terms if name != SOLE_TERM}
        for name, value in terms.items():
            self._steps.setdefault(name, []).extend([] if skipped else [value])
        if any(len(values) >= 256 for values in self._steps.values()):
            self._add_up()

    def drain(self) -> dict[str, float]:
        """The entries for the log. Every process must call this."""
        self._add_up()
        tally, self._tally = self._tally, Tally()
        return term_logs(tally.means(empty=torch.nan))

    def _add_up(self) -> None:
        # Many steps are added at once, because a small model's step would feel each of these operations.
        steps, self._steps = self._steps, {}
        self._tally.add({name: _sum_and_count(values) for name, values in steps.items()})


def _sum_and_count(steps: list[tuple[Tensor, Tensor | bool]]) -> tuple[Tensor, Tensor | float]:
    if not steps:
        return torch.zeros(()), 0
    values, counts = zip(*steps, strict=True)
    # The least bit of a count makes the mean of empty steps 0, where that of skipped ones is unknown.
    return torch.stack(values).sum(), sum(counts) + torch.finfo(torch.float32).tiny
