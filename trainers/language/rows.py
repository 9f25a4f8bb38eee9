"""What can go wrong with tokenized rows: ids that the model doesn't have, cut rows, and nothing to learn from."""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from ...errors import DataError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX

logger = logging.getLogger(__name__)

Collator = Callable[[list[Any]], Batch]


def context_length(model: nn.Module) -> int | None:
    config = getattr(model, "config", None)
    config = config.get_text_config() if config is not None and hasattr(config, "get_text_config") else config
    length = getattr(config, "max_position_embeddings", None)
    if not isinstance(length, int) or length <= 0:
        return None
    # RoBERTa's family counts positions from after the padding id, and virtual tokens take theirs first.
    tables = (module for name, module in model.named_modules() if name.endswith("position_embeddings"))
    offset = next((t.padding_idx + 1 for t in tables if isinstance(t, nn.Embedding) and t.padding_idx is not None), 0)
    return length - offset - int(getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0) or 0)


def single_rows(dataset: Any, collator: Collator) -> Iterator[Batch]:
    """Each row as a batch of its own. A stream gives none, since reading it might use it up."""
    if dataset is not None and not isinstance(dataset, IterableDataset):
        yield from (collator([dataset[index]]) for index in range(len(dataset)))


def has_supervision(batch: Batch) -> bool:
    return bool((batch["labels"] != IGNORE_INDEX).any())


def no_supervision(name: str, truncated: int) -> DataError:
    cause = f" {truncated} rows were cut: raise max_length." if truncated else ""
    return DataError(
        f"{name} has no supervised token, so its loss would be 0.{cause} A row needs two tokens of text, a "
        "completion, an assistant's turn, or a label other than -100 after the first."
    )


def outside_vocabulary(batch: Batch, sizes: dict[str, int]) -> tuple[str, int] | None:
    """The first column of `sizes` that has an id beyond its size, and that id."""
    for name, size in sizes.items():
        if isinstance(ids := batch.get(name), Tensor):
            bad = (ids >= size) | ((ids < 0) & ((ids != IGNORE_INDEX) | (name != "labels")))
            if bad.any():
                return name, int(ids[bad][0])
    return None


def vocabulary_error(batch: Batch, sizes: dict[str, int], rows: Iterator[Batch]) -> DataError | None:
    """The error for a batch with an unknown id. The data set's `rows` are read only then, to name the row."""
    if (fault := outside_vocabulary(batch, sizes)) is None:
        return None
    faults = ((index, outside_vocabulary(row, sizes)) for index, row in enumerate(itertools.islice(rows, 10**6)))
    where, (name, token) = next(((f"Row {index}", found) for index, found in faults if found), ("A row", fault))
    return DataError(
        f"{where} has the token id {token} in {name!r}, but the model's vocabulary has {sizes[name]} entries. Use the "
        "model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer)) after adding tokens."
    )


class RowCounts:
    """How many of the rows that went by were cut, and whether any was supervised."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._rows = self._truncated = 0
        self._supervised = False

    def add(self, batch: Batch) -> None:
        self._rows += len(batch["labels"])
        self._supervised = self._supervised or has_supervision(batch)
        if "truncated" in batch:
            if not self._truncated:
                logger.warning(f"{self.name} has rows longer than max_length. They are cut, and counted in the log.")
            self._truncated += int(batch["truncated"].sum())

    def close(self, needs_supervision: bool) -> dict[str, int]:
        """The entry for the log. Every process must call this."""
        totals = zip(*gather_object([(self._rows, self._truncated, self._supervised)]), strict=True)
        rows, truncated, supervised = (sum(each) for each in totals)
        if needs_supervision and rows and not supervised:
            raise no_supervision(self.name, truncated)
        return {"truncated_rows": truncated} if truncated else {}
