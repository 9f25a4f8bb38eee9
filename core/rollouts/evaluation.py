"""Evaluation figures that don't depend on how the prompts fall into batches and processes.

TRL averages batch means, so a short last batch counts as a full one, and so do the prompts that distributed loading
repeats to fill it.
"""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from ...metrics.tally import Tally
from .cycle import MicroBatch

_MEANS_OVER_TOKENS = ("kl", "entropy", "logprob_gap", "clip_ratio/")
_LOSSES_OVER_ALL_TOKENS = ("dapo", "cispo", "vespo")


class RolloutEvaluation:
    """One pass over `rows` completions, `math.inf` for a stream, as seen by one of `processes`."""

    def __init__(self, rows: float, process: int, processes: int) -> None:
        self._rows_left, self._process, self._processes = rows, process, processes
        self._loss = Tally()
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        # These describe the current batch: this process's rows and tokens, and the real rows of all processes.
        self._rows = self._tokens = self._real = 0
        self._mean_length: float | None = None
        self._counts: dict[str, float] = {}

    def begin_batch(self, rows: int) -> None:
        self._rows, self._real = rows, int(min(rows * self._processes, self._rows_left))

    @property
    def _own_real_rows(self) -> int:
        return max(0, min(self._rows, self._real - self._process * self._rows))

    def unscore_repeats(self, rewards: Tensor, names: list[str], lengths: Tensor | None) -> None:
        """Give the repeated rows a reward of NaN, which TRL leaves out. Both tensors cover all processes."""
        rewards[self._real :] = torch.nan
        scored = ~rewards.isnan()
        self._counts = dict(zip([f"rewards/{name}/mean" for name in names], scored.sum(dim=0).tolist(), strict=True))
        self._counts["reward"] = int(scored.any(dim=1).sum())
        self._mean_length = None if lengths is None else lengths[: self._real].float().mean().item()

    def mask_repeats(self, batch: MicroBatch, gather: Callable[[Tensor], Tensor]) -> None:
        """Leave the repeated rows no token in the loss."""
        batch["completion_mask"][self._own_real_rows :] = 0
        tokens = (batch["completion_mask"] * batch.get("tool_mask", 1)).sum()
        batch["num_items_in_batch"] = gather(tokens).sum()
        self._tokens, self._counts["tokens"] = int(tokens), int(batch["num_items_in_batch"])

    def end_batch(self, loss: Tensor, loss_type: str, metrics: dict[str, list[float]]) -> None:
        """Undo the divisions in this process's loss and in TRL's `metrics`, which are taken out."""
        self._rows_left -= self._real
        if loss_type in _LOSSES_OVER_ALL_TOKENS:
            self._loss.add({"loss": (loss * self._counts["tokens"] / self._processes, self._tokens)})
        elif loss_type == "bnpo":
            self._loss.add({"loss": (loss * self._tokens, self._tokens)})
        else:
            self._loss.add({"loss": (loss * self._rows, self._own_real_rows)})

        if self._mean_length is not None:
            metrics["completions/mean_length"] = [self._mean_length]
        for name in [name for name in metrics if name != "num_tokens"]:
            count = self._counts.get("tokens" if name.startswith(_MEANS_OVER_TOKENS) else name, self._real)
            for value in metrics.pop(name):
                sums = self._sums[name]
                if not math.isnan(value):
                    sums[0], sums[1] = sums[0] + value * count, sums[1] + count

    def finish(self, metrics: dict[str, list[float]]) -> float | None:
        """Give TRL its `metrics` back, one value each, and return the loss. Every process must call this."""
        metrics.update({name: [total / count if count else math.nan] for name, (total, count) in self._sums.items()})
        loss = self._loss.means().get("loss")
        return None if loss is None else loss.item()
