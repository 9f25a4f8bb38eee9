"""A decoding loop that runs ahead of the device, so that the host needn't wait for it at each token."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from ....models.boundary.randomness import RandomState
from ..kernels import Pace, Result
from ..report import Report

STATIC_DECODING = "static_decoding"
TOKENS_BETWEEN_WAITS = 16


class _CheckFailed(Exception):
    """A check that was left on the device has failed, so the generation must start again without running ahead."""


class Lookahead(Pace):
    """While this is on, the loop keeps every row, and checks are left on the device until the loop next waits for it.

    Attributes:
        tokens: The most new tokens that a row will get, or 0 if the loop hasn't said.
    """

    def __init__(self, report: Report) -> None:
        self.report, self.is_on, self.tokens = report, True, 0
        self._is_ahead = False
        self._checks: dict[str, Tensor] = {}
        self._draws: deque[RandomState] = deque(maxlen=TOKENS_BETWEEN_WAITS)

    @property
    def drops_rows(self) -> bool:  # type: ignore[override]
        return not self.is_on

    def stop(self, reason: str) -> None:
        """Turn this off for the rest of the generation."""
        if self.is_on:
            self.is_on = False
            self.report.note(STATIC_DECODING, reason)

    def on_uncached(self, reason: str) -> None:
        self.stop(reason)

    def check_later(self, reason: str, is_wrong: Tensor) -> None:
        """Note that what has been generated is void if any of `is_wrong` is true."""
        failed = is_wrong.any()
        self._checks[reason] = self._checks[reason] | failed if reason in self._checks else failed

    def run(self, decode: Callable[[], Result], tokens: int, obstacle: str | None, device: torch.device) -> Result:
        self.tokens = tokens
        if obstacle is not None:
            self.stop(obstacle)
        if self.is_on:
            # If a check fails, the tokens are drawn again from the same state, with a wait for each one.
            draws, self._is_ahead = RandomState(device), True
            with suppress(_CheckFailed):
                return decode()
            draws.restore()
        self._is_ahead = False
        return decode()

    def sample(self, probabilities: Tensor, unfinished: Tensor) -> Tensor:
        if not self._is_ahead:
            return super().sample(probabilities, unfinished)
        self.check_later("the logits are NaN or infinite", probabilities[:, 0].isnan() & unfinished)
        # This is how `torch.multinomial` draws, less its checks, which on a GPU wait or else end the process.
        return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(dim=1)

    def waits_after(self, count: int, input_ids: Tensor, unfinished: Tensor) -> bool:
        if not self._is_ahead:
            return True
        self._draws.append(RandomState(input_ids.device))
        if count > 1:
            # A finished row repeats an earlier token, since the forward might mask an EOS as padding.
            input_ids[:, -1] = input_ids[:, -1].where(unfinished, input_ids[:, -2])
        if self.is_on and count % TOKENS_BETWEEN_WAITS and count < self.tokens:
            return False
        checks, self._checks = self._checks, {}
        for reason, failed in checks.items():
            if failed:
                self.stop(reason)
                raise _CheckFailed(reason)
        return True

    def finish(self, surplus: int) -> None:
        if self._is_ahead:
            # The draws that followed the end of the last row are taken back.
            self._draws[-1 - surplus].restore()
