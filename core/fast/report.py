"""What each fast path did when it was last tried."""

import logging
from typing import NamedTuple

logger = logging.getLogger(__name__)

PACKING, SHARED_PROMPT, LIGHT_HEAD, CACHED_DECODING = "packing", "shared_prompt", "light_head", "cached_decoding"


class Status(NamedTuple):
    """Whether a fast path is on and, if it isn't, why. It is true if it is on."""

    on: bool
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.on


class Report:
    def __init__(self, off: str | None = None) -> None:
        unused = Status(False, off or "nothing has needed it yet")
        self.statuses = dict.fromkeys((PACKING, SHARED_PROMPT, LIGHT_HEAD, CACHED_DECODING), unused)
        self._said: set[str] = set()

    def note(self, name: str, reason: str | None = None) -> None:
        """Record that a fast path was taken, or else the reason."""
        self.statuses[name] = Status(reason is None, reason)
        if reason is not None:
            self.say(logging.INFO, f"The fast path {name} is off, because {reason}.")

    def say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, message)
