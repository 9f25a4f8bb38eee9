"""Which fast paths were tried in vain lately, and are therefore left off for a while."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from ..upstream.attributes import temporarily

# A pass that falls back late does some work twice, so it must be rare.
PASSES = 100


class Cooldown:
    """It chooses only speed. It is saved with a checkpoint all the same, since rounding and dropout draws follow it."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[int | None, str]] = {}
        self._held: dict[str, tuple[int | None, str]] | None = None

    def reason(self, key: str) -> str | None:
        """Why this path is off, or None."""
        return self._entries[key][1] if key in self._entries else None

    def start(self, key: str, reason: str, passes: int | None = PASSES) -> None:
        """Leave a path off for this many passes, or with None for good. The first reason is the one that is kept."""
        (self._entries if self._held is None else self._held).setdefault(key, (passes, reason))

    def count_pass(self, prefix: str) -> None:
        """A pass begins for the keys that start with `prefix`."""
        for key, (left, reason) in list(self._entries.items()) if self._held is None else ():
            if key.startswith(prefix) and left is not None:
                self._entries[key] = left - 1, reason
                if not left:
                    del self._entries[key]

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def hold(self) -> None:
        """Change nothing until `release`, so that a micro-batch which runs twice runs the same way."""
        self._held = self._held or {}

    def release(self) -> None:
        self._entries, self._held = (self._held or {}) | self._entries, None

    def as_now(self) -> Callable[[], AbstractContextManager[None]]:
        """Gives a block in which the same paths are off as now, so that a call which is repeated runs the same way."""
        entries = dict(self._entries)
        return lambda: temporarily(self, _entries=dict(entries))

    def save(self, checkpoint: Path, process: int) -> None:
        if self._entries:
            _file(checkpoint, process).write_text(json.dumps(self._entries), encoding="utf-8")

    def load(self, checkpoint: Path | None, process: int) -> None:
        """Go on as the checkpoint's run did, or with None start afresh."""
        self._entries, self._held = {}, None
        if checkpoint is not None and (file := _file(checkpoint, process)).exists():
            self._entries = {key: tuple(entry) for key, entry in json.loads(file.read_bytes()).items()}


def _file(checkpoint: Path, process: int) -> Path:
    return checkpoint / f"fast_paths_{process}.json"
