"""The gap between the log-probabilities at sampling and in the loss, which is 0 when both see one function."""

import logging

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ...models.boundary.rounding import tolerance_of
from .cycle import SAMPLED, MicroBatch

logger = logging.getLogger(__name__)


class GapMonitor:
    """Measures the gap, and warns once if it is too large to be rounding."""

    def __init__(self) -> None:
        self._has_warned = False

    def measure(
        self, batch: MicroBatch, log_probs: Tensor, policy: nn.Module, accelerator: Accelerator, uses_vllm: bool
    ) -> float | None:
        """The mean gap over all processes in nats a token, or None where the sampler gave no log-probabilities."""
        total, count = accelerator.reduce(_sum_and_count(batch, log_probs.detach()), "sum").tolist()
        if not count:
            return None
        gap = float(total / count)
        # Half precision alone gives a few hundredths.
        if not self._has_warned and gap > 0.01:
            self._has_warned = gap > 0.1 or (gap > tolerance_of(policy, accelerator.device) and not uses_vllm)
            if self._has_warned:
                logger.warning(
                    f"logprob_gap is {gap:.3g} nats a token: completions are sampled from another distribution than "
                    "the policy's forward gives, so the gradient is biased. If the policy has a generate of its own, "
                    "make it run the same forward, or remove it."
                )
        return gap


def _sum_and_count(batch: MicroBatch, log_probs: Tensor) -> Tensor:
    sampled = batch[SAMPLED][:, : log_probs.shape[1]] if SAMPLED in batch else None
    if sampled is None or not log_probs.shape == sampled.shape == batch["completion_mask"].shape:
        return log_probs.new_zeros(2)
    # TRL scores the old policy exactly when the weights may have moved since sampling.
    gaps = (sampled - batch.get("old_per_token_logps", log_probs)).abs()
    known = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool() & ~gaps.isnan()
    return torch.stack([gaps.where(known, 0).sum(), known.sum()])
