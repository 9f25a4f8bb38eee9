"""A language model's activations as a data set, which are computed as they are needed."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import datasets
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, get_worker_info
from transformers import PreTrainedModel

from ...collators.autoencoder_columns import UNNAMED, Columns
from ...errors import DataError, SettingError
from ..loading.frames import as_rows
from .layer_tap import LayerTap
from .rows import ReadsColumns, is_indexable

logger = logging.getLogger(__name__)

_USUAL_MAX_LENGTH = 1024
_TOKENS_IN_A_PASS = 1024
_TOKENS_IN_A_SAMPLE = 2048
_AT_A_TIME = 1024


class ActivationDataset(IterableDataset[Tensor]):
    """A vector for each token of `texts`, from one layer of a language model, which runs as the vectors are needed.

    Each text's first token is left out, because its norm is far above the others'. Training shuffles the texts, and
    then the tokens within each buffer. `evaluate`, `predict` and `encode` take them in order.

    Args:
        model: Any module that takes token ids. It isn't trained, and runs without dropout.
        texts: Strings, or rows with a `text` or with `input_ids`, in a list or a `datasets.Dataset`.
        tokenizer: It may be None if the rows have `input_ids`.
        layer: An index into the model's `hidden_states`, where 0 is the embeddings, or a submodule's name.
        max_length: Longer texts are cut to this many tokens. By default 1,024, or the model's context if that is less.
        buffer_size: The most vectors that are held at a time, unless one text has more.
        seed: Decides the order, together with the trainer's seed and the epoch.
    """

    def __init__(
        self,
        model: nn.Module,
        texts: Iterable[Any],
        tokenizer: Any = None,
        *,
        layer: int | str,
        max_length: int | None = None,
        buffer_size: int = 65_536,
        seed: int = 0,
    ) -> None:
        configs = [each.config.get_text_config() for each in model.modules() if isinstance(each, PreTrainedModel)]
        context = getattr(next(iter(configs), None), "max_position_embeddings", None) or math.inf
        usual = int(min(context, getattr(tokenizer, "model_max_length", context), _USUAL_MAX_LENGTH))
        self.max_length = usual if max_length is None else max_length
        for name, value, least in (("max_length", self.max_length, 2), ("buffer_size", buffer_size, 1)):
            if not isinstance(value, int) or value < least:
                raise SettingError(f"`{name}` is {value!r}, but must be a whole number, {least} or more.")
        self.model, self.texts, self.tokenizer = model, _indexable(texts), tokenizer
        self.buffer_size, self.seed = buffer_size, seed
        self._tap, self._epoch, self._padding = LayerTap(model, layer), 0, _padding_id(tokenizer)

        chunks = (range(len(self.texts))[first : first + _AT_A_TIME] for first in range(0, len(self.texts), _AT_A_TIME))
        lengths = np.fromiter((len(ids) for chunk in chunks for ids in self._token_ids(chunk)), np.int64)
        self._counts = (lengths - 1).clip(0)
        if not self._counts.any():
            raise DataError("No text has more than one token, and each one's first is left out. Give longer texts.")
        if lengths.max() > context:
            raise SettingError(f"Row {lengths.argmax()} exceeds the model's context of {context}. Lower `max_length`.")
        if max_length is None and (cut := (lengths == self.max_length).sum()):
            logger.warning(f"{cut} texts are cut at {self.max_length} tokens. Split them, or set `max_length`.")

    def __len__(self) -> int:
        return int(self._counts.sum())

    def __iter__(self) -> Iterator[Tensor]:
        (order := TokenOrder(self, seed=0)).set_epoch(self._epoch)
        worker, size = get_worker_info(), min(_AT_A_TIME, self.buffer_size)
        for first in range(0, len(self), size)[
            slice(None) if worker is None else slice(worker.id, None, worker.num_workers)
        ]:
            yield from order.columns_at(range(first, min(first + size, len(self)))).values[UNNAMED]

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next iteration."""
        self._epoch = epoch

    def _token_ids(self, numbers: Iterable[int]) -> list[list[int]]:
        rows = [_text_or_ids(self.texts[int(number)], number, self._padding) for number in numbers]
        if texts := [row for row in rows if isinstance(row, str)]:
            if self.tokenizer is None:
                raise SettingError("ActivationDataset needs a `tokenizer` for texts.")
            ids = iter(self.tokenizer(texts, truncation=True, max_length=self.max_length)["input_ids"])
        return [next(ids) if isinstance(row, str) else row[: self.max_length] for row in rows]

    def _decoded(self, ids: list[int]) -> str:
        return " ".join(map(str, ids)) if self.tokenizer is None else str(self.tokenizer.decode(ids))

    def _vectors(self, numbers: Iterable[int]) -> Tensor:
        return torch.cat([row[1:] for row in self._tap.read(self._token_ids(numbers))]).cpu()

    @cached_property
    def _sample(self) -> Tensor:
        """A few vectors from texts all over the data, the same on every process."""
        texts = np.random.default_rng(0).permutation(np.flatnonzero(self._counts))
        return self._vectors(texts[: np.searchsorted(self._counts[texts].cumsum(), _TOKENS_IN_A_SAMPLE) + 1])


class TokenOrder(ReadsColumns):
    """The vectors of one epoch, by their position in it.

    The order follows from the texts' lengths alone, so a resumed run goes straight to its place. A pass of the language
    model is run when one of its tokens is first wanted, and kept until the next buffer begins.

    Args:
        seed: None keeps the order of the texts.
        shared_rows: The rows that the processes share out in one batch. They are sorted by text, so that each process
            needs only its own part of a buffer, and a step still has the same rows as on one process.
    """

    def __init__(self, source: ActivationDataset, seed: int | None = None, shared_rows: int = 1) -> None:
        self.source, self._seed, self._shared_rows, self._length = source, seed, shared_rows, len(source)
        self._plan(0)

    def _plan(self, epoch: int) -> None:
        self._epoch, self._buffer = epoch, -1
        self._held: dict[int, Tensor] = {}
        self._shuffles: dict[int, Any] = {}
        self._texts, size = np.flatnonzero(self.source._counts), self.source.buffer_size
        if self._seed is None:
            size = min(size, _TOKENS_IN_A_PASS)
        else:
            self._generator(0).shuffle(self._texts)
        self._starts = np.concatenate([[0], self.source._counts[self._texts].cumsum()])
        buffers = self._cuts(0, len(self._texts), size)
        passes = [cut for pair in pairwise(buffers) for cut in self._cuts(*pair, _TOKENS_IN_A_PASS)]
        self._passes = np.unique(passes)
        self._buffer_starts, self._pass_starts = self._starts[buffers], self._starts[self._passes]

    def __len__(self) -> int:
        return self._length

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._plan(epoch)

    def passes(self) -> list[Any]:
        """The numbers of the texts in each pass."""
        return np.split(self._texts, self._passes[1:-1])

    def place_of(self, position: int) -> tuple[int, int]:
        """The text that an unshuffled vector is from, and the index of its token there."""
        rank = np.searchsorted(self._starts, position, "right") - 1
        return int(self._texts[rank]), int(position - self._starts[rank] + 1)

    def columns_at(self, indices: Any) -> Columns:
        tokens = self._tokens_at(np.asarray(indices))
        passes, parts = np.searchsorted(self._pass_starts, tokens, "right") - 1, []
        for number in np.unique(passes):
            start = self._pass_starts[number]
            if (buffer := int(np.searchsorted(self._buffer_starts, start, "right"))) != self._buffer:
                self._buffer, self._held = buffer, {}
            if number not in self._held:
                self._held[number] = self.source._vectors(self._texts[slice(*self._passes[number : number + 2])])
            parts.append(self._held[number][tokens[passes == number] - start])
        return Columns({UNNAMED: torch.cat(parts)[passes.argsort(kind="stable").argsort()]})

    def _cuts(self, first: int, end: int, size: int) -> list[int]:
        """The bounds of runs of texts that have at most `size` tokens, or are one text."""
        cuts = [first]
        while cuts[-1] < end:
            fitting = int(np.searchsorted(self._starts, self._starts[cuts[-1]] + size, "right")) - 1
            cuts.append(min(max(fitting, cuts[-1] + 1), end))
        return cuts

    def _tokens_at(self, positions: Any) -> Any:
        if self._seed is None:
            return positions
        size = self._shared_rows
        around = (np.unique(positions // size)[:, None] * size + np.arange(size)).ravel()
        around = around[around < self._length]
        buffers = np.searchsorted(self._buffer_starts, around, "right") - 1
        self._shuffles = {n: self._shuffles[n] if n in self._shuffles else self._shuffle(n) for n in np.unique(buffers)}
        parts = [each[around[buffers == n] - self._buffer_starts[n]] for n, each in self._shuffles.items()]
        tokens = np.concatenate(parts)
        return tokens[np.lexsort((tokens, around // size))][np.searchsorted(around, positions)]

    def _shuffle(self, buffer: int) -> Any:
        return self._generator(buffer + 1).permutation(np.arange(*self._buffer_starts[buffer : buffer + 2]))

    def _generator(self, use: int) -> np.random.Generator:
        return np.random.default_rng([self.source.seed % 2**32, (self._seed or 0) % 2**32, self._epoch, use])


def loader_settings(data: Any) -> dict[str, Any]:
    """Activations shuffle themselves, and each worker of a loader would run the language model on all of them."""
    if not any(isinstance(each, ActivationDataset) for each in (data.values() if isinstance(data, dict) else [data])):
        return {}
    alone = {"dataloader_num_workers": 0, "dataloader_persistent_workers": False, "dataloader_prefetch_factor": None}
    return alone if isinstance(data, dict) else {**alone, "train_sampling_strategy": "sequential"}


def move_language_models(sets: Iterable[Any], device: torch.device) -> None:
    """A language model that the user has left on the CPU follows the autoencoder."""
    for each in sets if device.type != "cpu" else ():
        if isinstance(each, ActivationDataset) and all(p.device.type == "cpu" for p in each.model.parameters()):
            each.model.to(device)


def _indexable(texts: Any) -> Any:
    if isinstance(texts, str | Mapping | IterableDataset | datasets.IterableDataset):
        raise DataError(
            f"`texts` is of the type {type(texts).__name__}, but must be a list or a data set, whose tokens can be "
            "counted. From a stream, take some first: `list(stream.take(100_000))`."
        )
    return as_rows(texts) if is_indexable(texts) and not isinstance(texts, pd.Series) else list(texts)


def _padding_id(tokenizer: Any) -> int | None:
    """The id that can only be padding. Many tokenizers pad with one that also has a meaning."""
    pad, *others = (getattr(tokenizer, f"{kind}_token_id", None) for kind in ("pad", "eos", "bos", "unk", "sep"))
    return None if pad in others else pad


def _text_or_ids(row: Any, number: int, padding: int | None) -> str | list[int]:
    mask = None
    if isinstance(row, Mapping):
        if not row.keys() & {"input_ids", "text"}:
            raise DataError(f"Row {number} of the texts has the columns {list(row)}, but needs `text` or `input_ids`.")
        row, mask = row["input_ids"] if "input_ids" in row else row["text"], row.get("attention_mask")
    if isinstance(row, str):
        return row
    ids = np.asarray(row.cpu() if isinstance(row, Tensor) else row)
    if (
        not isinstance(row, Sequence | Tensor | np.ndarray)
        or ids.ndim != 1
        or (ids.size and ids.dtype.kind not in "iu")
    ):
        raise DataError(f"Row {number} of the texts is {row!r:.40}, but must be a string or a list of token ids.")
    return list(ids[ids != padding if mask is None else np.asarray(mask) != 0].tolist())
