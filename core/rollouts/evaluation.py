"""Evaluation figures that don't depend on how the prompts fall into batches and processes.

TRL averages batch means, so a short last batch counts as a full one, and so do the prompts that distributed loading
repeats to fill it.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ...collators.columns import columns_of
from ...losses.term import Term
from ...metrics.tally import Tally
from ..objective.evaluation import LossSums
from .advantages import weighted_rewards
from .cycle import MicroBatch

_MEANS_OVER_TOKENS = ("kl", "entropy", "logprob_gap", "clip_ratio/")
_LOSSES_OVER_ALL_TOKENS = ("dapo", "cispo", "vespo")


@dataclass
class RolloutPrediction:
    """What GRPO's `compute_metrics` receives. Each has an entry for every completion, with a prompt's in a row.

    Attributes:
        rewards: The weighted sum of `rewards_by_function`, or NaN where no function scored the completion.
        columns: The data set's columns.
    """

    prompts: list[Any]
    completions: list[Any]
    rewards: Any
    rewards_by_function: dict[str, Any]
    columns: dict[str, list[Any]]


class RolloutEvaluation:
    """One pass over `rows` completions, `math.inf` for a stream, as seen by one of `processes`."""

    def __init__(self, rows: float, process: int, processes: int) -> None:
        self._rows_left, self._process, self._processes = rows, process, processes
        self._loss = Tally()
        self.own_losses = LossSums()
        """The terms of a loss of the user's own."""
        self._completions: list[tuple[Any, Any, dict[str, Any], list[float]]] = []
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        # These describe the current batch: this process's rows and tokens, and the real rows of all processes.
        self._rows = self._tokens = self._real = 0
        self.has_begun, self.place = False, 0
        self._mean_length: float | None = None
        self._counts: dict[str, float] = {}

    def begin_batch(self, rows: int) -> None:
        self.has_begun, self.place = True, self.place + 1
        self._rows, self._real = rows, int(min(rows * self._processes, self._rows_left))

    @property
    def own_real_rows(self) -> int:
        return max(0, min(self._rows, self._real - self._process * self._rows))

    def unscore_repeats(self, rewards: Tensor, names: list[str], lengths: Tensor | None) -> None:
        """Give the repeated rows a reward of NaN, which TRL leaves out. Both tensors cover all processes."""
        rewards[self._real :] = torch.nan
        scored = ~rewards.isnan()
        self._counts = dict(zip([f"rewards/{name}/mean" for name in names], scored.sum(dim=0).tolist(), strict=True))
        self._counts["reward"] = int(scored.any(dim=1).sum())
        self._mean_length = None if lengths is None else lengths[: self._real].float().mean().item()

    def keep_completions(self, prompts: Any, completions: Any, rows: Any, rewards: Tensor) -> None:
        """Keep a batch for `compute_metrics`. `rewards` covers all processes, and the other arguments this one."""
        gathered = gather_object(list(zip(prompts, completions, rows, strict=True)))
        pairs = zip(gathered[: self._real], rewards.tolist(), strict=False)
        self._completions += [(*each, by_function) for each, by_function in pairs]

    def prediction(self, names: list[str], weights: Tensor) -> RolloutPrediction:
        prompts, completions, rows, rewards = map(list, zip(*self._completions, strict=True))
        by_function = torch.tensor(rewards)
        return RolloutPrediction(
            prompts,
            completions,
            weighted_rewards(by_function, weights).numpy(),
            dict(zip(names, by_function.T.numpy(), strict=True)),
            columns_of(rows),
        )

    def as_term(self, loss: Tensor, loss_type: str, batch: MicroBatch) -> Term:
        """TRL's loss for this batch, as a term over the real rows that is weighed as `end_batch` weighs it."""
        total, count, per = self._sum_and_count(loss, loss_type)
        mean = total / max(count, 1)
        rows = max(self.own_real_rows, 1)
        return Term(mean.expand(batch["completion_mask"][:rows].shape), per) if per == "token" else Term(mean)

    def _sum_and_count(self, loss: Tensor, loss_type: str) -> tuple[Tensor, int, str]:
        """Undo the division in this process's loss."""
        if loss_type in _LOSSES_OVER_ALL_TOKENS:
            return loss * self._counts["tokens"] / self._processes, self._tokens, "token"
        if loss_type == "bnpo":
            return loss * self._tokens, self._tokens, "token"
        return loss * self._rows, self.own_real_rows, "example"

    def mask_repeats(self, batch: MicroBatch, gather: Callable[[Tensor], Tensor]) -> None:
        """Leave the repeated rows no token in the loss."""
        batch["completion_mask"][self.own_real_rows :] = 0
        tokens = (batch["completion_mask"] * batch.get("tool_mask", 1)).sum()
        batch["num_items_in_batch"] = gather(tokens).sum()
        self._tokens, self._counts["tokens"] = int(tokens), int(batch["num_items_in_batch"])

    def end_batch(self, loss: Tensor, loss_type: str, metrics: dict[str, list[float]]) -> None:
        """Undo the divisions in this process's loss and in TRL's `metrics`, which are taken out."""
        self._rows_left, self.has_begun = self._rows_left - self._real, False
        self._loss.add({"loss": self._sum_and_count(loss, loss_type)[:2]})
        if self.own_losses.awaits_returned:
            self.own_losses.add_returned(loss, self.own_real_rows)

        if self._mean_length is not None:
            metrics["completions/mean_length"] = [self._mean_length]
        for name in [name for name in metrics if name != "num_tokens"]:
            count = self._counts.get("tokens" if name.startswith(_MEANS_OVER_TOKENS) else name, self._real)
            for value in metrics.pop(name):
                sums = self._sums[name]
                if not math.isnan(value):
                    sums[0], sums[1] = sums[0] + value * count, sums[1] + count

    def finish(self, metrics: dict[str, list[float]]) -> dict[str, float]:
        """Give TRL its `metrics` back, one value each, and return the losses. Every process must call this."""
        metrics.update({name: [total / count if count else math.nan] for name, (total, count) in self._sums.items()})
        return {name: mean.item() for name, mean in self._loss.means().items()} | self.own_losses.means()
