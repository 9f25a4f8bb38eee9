"""The gap between the log-probabilities at sampling and in the loss, which is 0 when both see one function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .cycle import MicroBatch

SAMPLED = "trainersmith.sampled_log_probs"


def padded_log_probs(rows: Sequence[Sequence[float] | None], like: Tensor) -> Tensor:
    """The sampler's log-probabilities in the shape of `like`, NaN where they aren't known."""
    width = like.shape[1]
    known = [list(row or ())[:width] for row in rows]
    return torch.tensor([row + [torch.nan] * (width - len(row)) for row in known], device=like.device)


def gap_sum_and_count(batch: MicroBatch, log_probs: Tensor) -> Tensor:
    """The absolute gap summed over the tokens where it is known, and their number."""
    if SAMPLED not in batch or log_probs.shape != batch["completion_mask"].shape:
        return log_probs.new_zeros(2)
    # TRL scores the old policy exactly when the weights may have moved since sampling.
    gaps = (batch[SAMPLED][:, : log_probs.shape[1]] - batch.get("old_per_token_logps", log_probs)).abs()
    known = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool() & ~gaps.isnan()
    return torch.stack([gaps.where(known, 0).sum(), known.sum()])
