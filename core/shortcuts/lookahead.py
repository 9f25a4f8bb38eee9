"""What the decoding loop and the static caches share, so that the host needn't wait for the device at each token."""

from dataclasses import dataclass, field

from torch import Tensor

from .report import Report

STATIC_DECODING = "static_decoding"
TOKENS_BETWEEN_LOOKS = 16


class Misled(Exception):
    """A check that was left on the device has failed, so the generation must start again without the lookahead."""


@dataclass
class Lookahead:
    """While this is on, the loop keeps every row, and checks are left on the device until the loop next looks at it.

    Attributes:
        tokens: The most new tokens that a row will get, or 0 if the loop hasn't said.
    """

    report: Report
    is_on: bool
    tokens: int = 0
    _doubts: dict[str, Tensor] = field(default_factory=dict)

    def stop(self, reason: str) -> None:
        """Turn this off for the rest of the generation."""
        if self.is_on:
            self.is_on = False
            self.report.note(STATIC_DECODING, reason)

    def doubt(self, reason: str, is_wrong: Tensor) -> None:
        """Note that what has been generated is void if any of `is_wrong` is true."""
        failed = is_wrong.any()
        self._doubts[reason] = self._doubts[reason] | failed if reason in self._doubts else failed

    def looks_after(self, tokens: int) -> bool:
        """Whether the loop should wait for the device after this many tokens. If so, the checks are read."""
        if self.is_on and tokens % TOKENS_BETWEEN_LOOKS and tokens < self.tokens:
            return False
        doubts, self._doubts = self._doubts, {}
        for reason, failed in doubts.items():
            if failed:
                self.stop(reason)
                raise Misled(reason)
        return True
