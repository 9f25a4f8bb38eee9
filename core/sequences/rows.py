"""What can go wrong with tokenized rows: cut rows, and nothing to learn from."""

import logging
from collections.abc import Mapping
from typing import Any

from accelerate.utils import gather_object

from ...errors import DataError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX

logger = logging.getLogger(__name__)


def prompt_row(prompt: Any, otherwise: str = "input_ids") -> dict[str, Any]:
    """A prompt given to `generate`, as a row. What is neither a row, text nor a chat goes in the column `otherwise`."""
    if isinstance(prompt, Mapping):
        return dict(prompt)
    is_text = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping))
    return {"prompt" if is_text else otherwise: prompt}


def has_supervision(batch: Batch) -> bool:
    return bool((batch["labels"] != IGNORE_INDEX).any())


def no_supervision(name: str, truncated: int) -> DataError:
    cause = f" {truncated} rows were cut: raise max_length." if truncated else ""
    return DataError(
        f"{name} has no supervised token, so its loss would be 0.{cause} A row needs two tokens of text, a "
        "completion, an assistant's turn, or a label other than -100 after the first."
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
