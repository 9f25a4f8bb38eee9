"""The collator for any numeric rows."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from ..errors import DataError
from ..losses.term import IGNORE_INDEX
from .columns import Side, collate_column, columns_of, pad


@dataclass
class TensorCollator:
    """Stacks numbers, lists, arrays and tensors, and keeps any other column as a list.

    Columns of uneven length are padded: `labels` with -100, `input_ids` with `pad_token_id`, the rest with 0. As in
    `Trainer`, a `label` or `label_ids` column is given the name `labels`.

    Args:
        columns: Names for the parts of rows that are tuples, or for rows that are a single array.
        pad_token_id: What pads `input_ids`.
        padding_side: The side on which rows are padded.
        dtype: The type for Python's and NumPy's doubles. By default, PyTorch's default type.
    """

    _: KW_ONLY
    columns: Sequence[str] = ()
    pad_token_id: int = 0
    padding_side: Side = "right"
    dtype: torch.dtype | None = None

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        columns = columns_of([row if isinstance(row, Mapping) else self._name_parts(row) for row in rows])
        alias = next((name for name in ("label", "label_ids") if name in columns and "labels" not in columns), None)
        fills = {"input_ids": self.pad_token_id, alias or "labels": IGNORE_INDEX}
        batch = {
            name: collate_column(name, values, fills.get(name, 0), self.padding_side, self.dtype)
            for name, values in columns.items()
        }
        if alias:
            batch["labels"] = batch[alias]
        labels = batch.get("labels")
        if isinstance(labels, torch.Tensor) and labels.dtype == torch.int32:
            batch["labels"] = labels.long()  # the only integers that cross-entropy takes
        if isinstance(batch.get("input_ids"), torch.Tensor) and "attention_mask" not in batch:
            masks = [torch.ones(torch.as_tensor(ids).shape, dtype=torch.long) for ids in columns["input_ids"]]
            if not (mask := pad(masks, 0, self.padding_side)).all():
                batch["attention_mask"] = mask
        return batch

    def _name_parts(self, row: Any) -> dict[str, Any]:
        parts = row if isinstance(row, tuple) else (row,)
        if len(parts) > len(self.columns):
            raise DataError(
                f"A row is a {type(row).__name__} with {len(parts)} part(s), which have no names. Yield dicts, or pass "
                "data_collator=TensorCollator(columns=[...]) with a name for each part."
            )
        return dict(zip(self.columns, parts, strict=False))
