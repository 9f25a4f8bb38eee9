"""A run that can't learn, because no completion gives it a gradient."""

import logging
from typing import Any

from torch import Tensor

from .dynamic import are_flat

logger = logging.getLogger(__name__)

_STEPS = 10


class StallMonitor:
    """Warns once, after so many optimizer steps in a row."""

    def __init__(self) -> None:
        self._steps, self._has_warned = 0.0, False

    def add_round(self, steps: float, tokens: Tensor, rewards: Tensor | None, sample: tuple[Any, Any]) -> None:
        """
        Args:
            steps: How many optimizer steps train on this round.
            tokens: How many tokens of all processes the loss counts.
            rewards: `(groups, samples)`, if the loss depends on their differences alone.
            sample: A prompt and its completion.
        """
        if self._has_warned:
            return
        cause = None
        if not tokens:
            cause = (
                "every completion was truncated and masked. Raise max_completion_length, check the EOS token, or turn "
                "mask_truncated_completions off"
            )
        elif rewards is not None and are_flat(rewards).all():
            cause = (
                f"the completions of each prompt all got the same reward, such as {rewards[0, 0]:g}. Check the reward "
                "function, give partial credit, or use easier prompts"
            )
        self._steps = self._steps + steps if cause else 0
        if self._steps >= _STEPS:
            self._has_warned = True
            logger.warning(
                f"The policy has nothing to learn from: for {_STEPS} steps, {cause}. For the prompt {sample[0]!r:.200} "
                f"it wrote {sample[1]!r:.200}."
            )
