"""What can go wrong with tokenized rows: cut rows, and nothing to learn from."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor

from ...errors import DataError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from ..checks.rows import numbered_chunks

logger = logging.getLogger(__name__)


def prompt_row(prompt: Any, otherwise: str = "input_ids") -> dict[str, Any]:
    """A prompt given to `generate`, as a row. What is neither a row, text nor a chat goes in the column `otherwise`."""
    if isinstance(prompt, Mapping):
        return dict(prompt)
    is_text = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping))
    return {"prompt" if is_text else otherwise: prompt}


def require_supervision(dataset: Any, collator: Callable[[Any], Any]) -> None:
    """Raise `DataError` if no row has a label. It reads only up to the first that has one."""
    read = truncated = 0
    for _, rows in numbered_chunks(dataset, size=1):
        batch = collator(rows)
        if not (isinstance(batch, Mapping) and isinstance(batch.get("labels"), Tensor)) or _has_supervision(batch):
            return
        read, truncated = read + 1, truncated + ("truncated" in batch)
    if read:
        raise _no_supervision("train_dataset", truncated)


class RowCounts:
    """How many of the rows that went by were cut, and whether any was supervised."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._rows = self._truncated = 0
        self._supervised = False

    def take(self, batch: Batch) -> Batch:
        """Count a batch, and return it without the column that marks its cut rows."""
        if "labels" in batch:
            self._rows += len(batch["labels"])
            self._supervised = self._supervised or _has_supervision(batch)
        if "truncated" in batch:
            if not self._truncated:
                logger.warning(f"{self.name} has rows longer than max_length. They are cut, and counted in the log.")
            self._truncated += int(batch["truncated"].sum())
        return {name: value for name, value in batch.items() if name != "truncated"}

    @property
    def truncated_share(self) -> float:
        return self._truncated / max(self._rows, 1)

    def close(self, needs_supervision: bool) -> tuple[dict[str, int], bool]:
        """The entry for the log, and whether any row was supervised. Every process must call this."""
        totals = zip(*gather_object([(self._rows, self._truncated, self._supervised)]), strict=True)
        rows, truncated, supervised = (sum(each) for each in totals)
        if needs_supervision and rows and not supervised:
            raise _no_supervision(self.name, truncated)
        return {"truncated_rows": truncated} if truncated else {}, bool(supervised)


def _has_supervision(batch: Batch) -> bool:
    return bool((batch["labels"] != IGNORE_INDEX).any())


def _no_supervision(name: str, truncated: int) -> DataError:
    cause = f" {truncated} rows were cut: raise max_length." if truncated else ""
    return DataError(
        f"{name} has no supervised token, so its loss would be 0.{cause} A row needs two tokens of text, a "
        "completion, an assistant's turn, or a label other than -100 after the first."
    )
