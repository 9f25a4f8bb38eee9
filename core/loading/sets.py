"""Several training sets, of which every micro-batch has a batch each."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from datasets import DatasetDict, IterableDatasetDict
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler
from transformers import TrainingArguments
from transformers.trainer_utils import seed_worker

from ...collators.columns import RowError
from ...errors import DataError, SettingError

_END = object()
_COLUMNS = {"x", "y", "text", "prompt", "completion", "messages", "chosen", "rejected", "source", "image", "audio"}


class SetBatches(dict[str, Any]):
    """A batch for each set's name."""


class TrainingSet(NamedTuple):
    rows: Any
    collate: Callable[[Any], Any]
    batch_size: int


def check_sets(train: Any, evaluation: Any, by_set: Mapping[str, Iterable[str]]) -> None:
    """Raise unless `train` can be trained on, and each key of the arguments in `by_set` names a set."""
    if isinstance(train, DatasetDict | IterableDatasetDict):
        raise DataError(
            f"train_dataset has the splits {list(train)}. Pass one of them. To train on each, pass dict(train_dataset)."
        )
    if isinstance(train, Mapping) and not (train and all(isinstance(name, str) and name for name in train)):
        raise DataError(f"train_dataset is a dict with the keys {list(train)[:10]}. Give each data set a name.")
    if isinstance(train, Mapping) and (column := next(filter(partial(_is_column, train), train), None)):
        raise DataError(
            f"train_dataset is a dict of data sets, but {column!r} looks like a column. For columns, pass "
            "datasets.Dataset.from_dict(...). If it is a data set, give it another name, or make its rows dicts."
        )
    names = [name for sets in (train, evaluation) if isinstance(sets, Mapping) for name in sets]
    for argument, keys in by_set.items():
        if (unknown := [key for key in keys if key not in names]) and (train is not None or names):
            known = f"The names are {list(dict.fromkeys(names))}." if names else "Pass train_dataset as a dict too."
            raise SettingError(f"{argument} has the key {unknown[0]!r}, which names no data set. {known}")
        if keys and train is not None and not isinstance(train, Mapping):
            raise SettingError(f"{argument} is a dict, so train_dataset must be a dict with the same keys.")


def _is_column(sets: Mapping[str, Any], name: str) -> bool:
    values = sets[name]
    is_bare = (
        isinstance(values, list | tuple | np.ndarray | Tensor) and len(values) and not isinstance(values[0], Mapping)
    )
    return bool(
        is_bare
        and (
            name in _COLUMNS
            or name.startswith(("input", "label", "target"))
            or name.endswith(("_ids", "_mask", "_values"))
        )
    )


class SetLoader(DataLoader[Any]):
    """This process's micro-batches. An epoch ends with the step that finishes the last set. The others start over.

    What it yields follows from the seed, the epoch and the place alone, so a resume needs no state.
    """

    @classmethod
    def of(cls, sets: Mapping[str, TrainingSet], args: TrainingArguments) -> "SetLoader":
        if any(isinstance(each.rows, IterableDataset) for each in sets.values()):
            return cls(_Streams(_Order(sets, args)), collate_fn=_only)
        schedule = _Schedule(_Order(sets, args))
        workers: dict[str, Any] = {
            "num_workers": args.dataloader_num_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
        }
        seeding = partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index)
        return cls(schedule, sampler=_Places(schedule), collate_fn=_only, worker_init_fn=seeding, **workers)

    def go_to(self, epoch: int) -> None:
        dataset: Any = self.dataset
        dataset.order.epoch = epoch


def _only(batches: list[SetBatches]) -> SetBatches:
    return batches[0]


class _Order:
    """Which rows of each set come when."""

    def __init__(self, sets: Mapping[str, TrainingSet], args: TrainingArguments) -> None:
        self.sets, self.epoch = sets, 0
        self.process, self.processes = args.process_index, args.world_size
        self.accumulation = args.gradient_accumulation_steps
        self._seed = args.seed if args.data_seed is None else args.data_seed
        self._shuffles = args.train_sampling_strategy != "sequential"
        self._latest: dict[str, tuple[tuple[int, int], Any]] = {}

    def number(self, name: str, epoch: int, place: int) -> int:
        """The row that a set with a length gives at this place of an epoch."""
        size = len(self.sets[name].rows)
        lap, place = divmod(place, size)
        if not self._shuffles:
            return place
        if name not in self._latest or self._latest[name][0] != (epoch, lap):
            draws = np.random.default_rng([self._seed, epoch, lap, *name.encode()])
            self._latest[name] = (epoch, lap), draws.permutation(size)
        return int(self._latest[name][1][place])

    def batch(self, name: str, numbers: list[int]) -> Any:
        rows = self.sets[name].rows
        fetched = rows.__getitems__(numbers) if hasattr(rows, "__getitems__") else [rows[number] for number in numbers]
        try:
            return self.sets[name].collate(fetched)
        except RowError as error:
            raise DataError(f"Row {numbers[error.row or 0]} of train_dataset[{name!r}] {error.problem}") from None

    def own_numbers(self, name: str, epoch: int, turn: int) -> list[int]:
        size = self.sets[name].batch_size
        start = (turn * self.processes + self.process) * size
        return [self.number(name, epoch, place) for place in range(start, start + size)]

    def turns(self, name: str) -> int:
        """The micro-batches of the whole steps that a set with a length needs."""
        each = self.sets[name]
        steps: int = math.ceil(len(each.rows) / (each.batch_size * self.processes * self.accumulation))
        return steps * self.accumulation


class _Schedule(Dataset[SetBatches]):
    def __init__(self, order: _Order) -> None:
        self.order = order

    def __len__(self) -> int:
        return max(map(self.order.turns, self.order.sets))

    def __getitem__(self, index: int) -> SetBatches:
        order, (epoch, turn) = self.order, divmod(index, len(self))
        return SetBatches({name: order.batch(name, order.own_numbers(name, epoch, turn)) for name in order.sets})


class _Places(Sampler[int]):
    """The epoch travels in the index, because a worker has its own copy of the data set."""

    def __init__(self, schedule: _Schedule) -> None:
        self._schedule = schedule

    def __len__(self) -> int:
        return len(self._schedule)

    def __iter__(self) -> Iterator[int]:
        start = self._schedule.order.epoch * len(self)
        return iter(range(start, start + len(self)))


class _Streams(IterableDataset[SetBatches]):
    def __init__(self, order: _Order) -> None:
        self.order = order

    def __iter__(self) -> Iterator[SetBatches]:
        order, ended = self.order, set[str]()
        streams = {
            name: self._endless(name, ended)
            for name, each in order.sets.items()
            if isinstance(each.rows, IterableDataset)
        }
        least = max((order.turns(name) for name in order.sets if name not in streams), default=0)
        for turn in count():
            if turn >= least and ended == streams.keys() and not turn % order.accumulation:
                return
            batches = SetBatches()
            for name, (_, collate, size) in order.sets.items():
                if name in streams:
                    batches[name] = collate(
                        list(islice(streams[name], size * order.processes))[order.process * size :][:size]
                    )
                else:
                    batches[name] = order.batch(name, order.own_numbers(name, order.epoch, turn))
            yield batches

    def _endless(self, name: str, ended: set[str]) -> Iterator[Any]:
        """It reads one row ahead, so that a stream is known to have ended as soon as its last row is taken."""
        stream = self.order.sets[name].rows
        for lap in count():
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(self.order.epoch + (lap << 16))
            rows = iter(stream)
            if (row := next(rows, _END)) is _END:
                again = " when it is read again. Make it a stream that can start over" if lap else ""
                raise DataError(f"train_dataset[{name!r}] has no rows{again}.")
            for following in rows:
                yield row
                row = following
            ended.add(name)
            yield row
