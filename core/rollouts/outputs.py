"""What a GRPO loss of the user's own receives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Size, Tensor

from ...collators.columns import collate_column, columns_of
from ...errors import SettingError
from ...losses.term import IGNORE_INDEX, Term
from .cycle import MicroBatch

SEEN = "trainersmith.seen_mask"
"""The completion's tokens that the policy attends to, which include those that it didn't write."""


@dataclass(frozen=True)
class PolicyOutputs:
    """Each tensor is shaped like `batch["completion_mask"]`, and is 0 where that is.

    Attributes:
        log_probs: Under the policy, at the sampling temperature.
        old_log_probs: Under the policy as it was when it sampled.
        entropy: Of the policy's distribution at each token.
        policy_loss: TRL's loss for each token under the configured `loss_type`, with its KL penalty.
        loss: All of TRL's loss, reduced in its own way and with any entropy bonus and router loss, as one term.
    """

    log_probs: Tensor
    old_log_probs: Tensor
    entropy: Tensor
    policy_loss: Tensor
    _reference: Tensor | None
    loss: Term

    @property
    def ref_log_probs(self) -> Tensor:
        """Under the reference."""
        if self._reference is None:
            raise SettingError("The loss reads ref_log_probs, but there is no reference while beta is 0. Set beta.")
        return self._reference

    @property
    def token_shape(self) -> Size:
        return self.log_probs.shape

    def masked(self, mask: Tensor) -> "PolicyOutputs":
        """The rows that `mask` covers, which are the first ones."""
        tensors: dict[str, Any] = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: value[: len(mask)].where(mask.bool(), 0) for name, value in tensors.items()})


def for_loss(scored: MicroBatch, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """TRL's micro-batch with `labels` and the data set's columns. A tool's tokens are no part of the completion."""
    mask = scored["completion_mask"] * scored.get("tool_mask", 1)
    batch = scored | {
        SEEN: scored["completion_mask"],
        "completion_mask": mask,
        "labels": scored["completion_ids"].masked_fill(mask == 0, IGNORE_INDEX),
    }
    for name, values in columns_of(rows).items():
        if name not in batch:
            column = collate_column(name, values)
            batch[name] = column.to(mask.device) if isinstance(column, Tensor) else column
    return batch
