"""Where a run is in its data, with the random state that the loader needs to go on from there.

A loader draws from the global generators at the start of an epoch (the order, the workers' seeds) and as it builds
each batch (augmentation, masking), and it builds one batch ahead. A checkpoint's own random state comes after those
draws, so an exact resume needs two earlier ones: from the epoch's start, and from before the last batch was taken.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from .manifest import FORMAT_VERSION

RandomState = tuple[Any, Any, torch.Tensor]


@dataclass
class DataPosition:
    """One process's place in the training data."""

    epoch: int = 0
    batches: int = 0
    epoch_ended: bool = False
    at_epoch_start: RandomState | None = None
    before_last_batch: RandomState | None = None

    def follow(self, batches: Iterator[Any], count: int) -> Iterator[Any]:
        """Yield the next `count` of `batches`, and note the position."""
        if self.epoch_ended:
            self.epoch_ended, self.batches = False, 0
        if self.batches == 0:
            self.at_epoch_start = _random_state()
        for left in reversed(range(count)):
            # A checkpoint can only follow a step's last batch. Where the epoch ends sooner, no batch was built ahead.
            state = None if left else _random_state()
            try:
                batch = next(batches)
            except StopIteration:
                return
            self.batches, self.before_last_batch = self.batches + 1, state
            yield batch

    def save(self, folder: Path, process: int) -> None:
        states = {name: _without_numpy(getattr(self, name)) for name in ("at_epoch_start", "before_last_batch")}
        torch.save({"format_version": FORMAT_VERSION, **vars(self), **states}, _file(folder, process))

    @classmethod
    def load(cls, folder: Path, process: int) -> "DataPosition | None":
        if not _file(folder, process).exists():
            return None
        saved = torch.load(_file(folder, process), weights_only=True)
        del saved["format_version"]
        return cls(**saved)


class ResumedLoader:
    """The rest of an epoch, with the random draws of the run that was interrupted.

    `skip(n)` gives the loader without its first n batches, and `restore` loads the checkpoint's own random state.
    """

    def __init__(
        self, loader: DataLoader[Any], position: DataPosition, skip: Callable[[int], Any], restore: Callable[[], None]
    ) -> None:
        self._position, self._restore = position, restore
        # A worker's random state depends on every batch that it has built.
        self._replayed = position.batches if _workers_draw(loader) else min(position.batches, 2)
        self._loader = skip(position.batches - self._replayed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        # Read now: the position moves on as soon as the first batch is asked for.
        return self._batches(self._position.at_epoch_start, self._position.before_last_batch)

    def _batches(self, at_epoch_start: RandomState | None, before_last_batch: RandomState | None) -> Iterator[Any]:
        _set_random_state(at_epoch_start)
        batches = iter(self._loader)
        for _ in islice(batches, self._replayed - 1):
            pass
        _set_random_state(before_last_batch)
        next(batches, None)
        self._restore()
        yield from batches


def _workers_draw(loader: DataLoader[Any]) -> bool:
    """Whether worker processes build the batches, and use random numbers to do so."""
    if not getattr(loader, "num_workers", 0):
        return False
    if isinstance(loader.dataset, IterableDataset):
        return False  # Skipping replays a stream in any case.
    before = _random_state()
    loader.collate_fn([loader.dataset[0]])
    after = _random_state()
    _set_random_state(before)
    same_numpy = all(map(np.array_equal, before[1], after[1]))
    return not (before[0] == after[0] and same_numpy and torch.equal(before[2], after[2]))


def _file(folder: Path, process: int) -> Path:
    return folder / f"data_position_{process}.pt"


def _random_state() -> RandomState:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _without_numpy(state: RandomState | None) -> RandomState | None:
    """In types that `weights_only` loading accepts."""
    if state is None:
        return None
    name, keys, *rest = state[1]
    return state[0], (name, np.asarray(keys).tolist(), *rest), state[2]


def _set_random_state(state: RandomState | None) -> None:
    if state is not None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        torch.set_rng_state(state[2])
