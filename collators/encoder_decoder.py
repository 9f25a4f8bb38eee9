"""The collator for encoder-decoder models."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import DataError
from ..losses.term import IGNORE_INDEX
from .columns import as_tensor, collate_column, columns_of, pad
from .text import encode_prompt

SOURCE_COLUMNS = ("prompt", "source", "text")
TARGET_COLUMNS = ("completion", "target")
# Columns with a value for each token of one side, which are cut with it.
_OF_SOURCE = ("input_ids", "token_type_ids")
_OF_TARGET = ("labels", "decoder_input_ids", "decoder_attention_mask", "token_weights")
_ID_COLUMNS = ("input_ids", "labels", *TARGET_COLUMNS)


@dataclass
class EncoderDecoderCollator:
    """Makes right-padded `input_ids`, `attention_mask` and `labels`, and keeps the other columns.

    The source is `input_ids`, or text in `prompt`, `source` or `text`. The target is `labels`, which are used as they
    are, or text in `completion` or `target`, which gets one EOS. If any row was cut, the column `truncated` says which.

    Args:
        tokenizer: Needed unless the rows are token ids.
        target_tokenizer: For a decoder with a vocabulary of its own. By default, `tokenizer`.
        max_length: Longer sources lose their end, except for a closing special token.
        max_target_length: Longer targets lose their end.
        eos_token_id: What ends a target. By default, the EOS of the target's tokenizer.
    """

    tokenizer: Any = None
    _: KW_ONLY
    target_tokenizer: Any = None
    max_length: int | None = None
    max_target_length: int | None = None
    eos_token_id: int | None = None

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        encoded = [self._encode({"prompt": row} if isinstance(row, str) else row) for row in rows]
        if len({"labels" in row for row in encoded}) > 1:
            lacking = next(row for row in encoded if "labels" not in row)
            raise DataError(f"Other rows have a target, but this one has none: {lacking!r:.120}. Remove it.")
        truncated = [self._cut(row) for row in encoded]
        fills = {"input_ids": getattr(self.tokenizer, "pad_token_id", None) or 0, "labels": IGNORE_INDEX}
        batch = {name: collate_column(name, values, fills.get(name, 0)) for name, values in columns_of(encoded).items()}
        batch["attention_mask"] = pad([torch.ones_like(row["input_ids"]) for row in encoded])
        if any(truncated):
            batch["truncated"] = torch.tensor(truncated)
        return batch

    def _encode(self, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise DataError(f"A row is a {type(given).__name__}. Give dicts with 'prompt' and 'completion'.")
        row = {name: value for name, value in given.items() if value is not None}
        for name in {*_OF_SOURCE, *_OF_TARGET, "attention_mask"} & row.keys():
            row[name] = _sequence(name, row[name])
        if "input_ids" not in row:
            row["input_ids"] = torch.tensor(self._source(row), dtype=torch.long)
        elif "attention_mask" in row:
            real = row.pop("attention_mask") != 0
            if len(real) != len(row["input_ids"]):
                raise DataError(f"A row has {len(row['input_ids'])} input_ids, but an attention_mask of {len(real)}.")
            row |= {name: row[name][real] for name in _OF_SOURCE if name in row}
        if not len(row["input_ids"]):
            raise DataError(f"A row's source has no tokens: {given!r:.120}. Remove it.")
        if "labels" not in row and (column := next((name for name in TARGET_COLUMNS if name in row), None)):
            target = row[column]
            row["labels"] = self._target(target) if isinstance(target, str) else _sequence(column, target)
        if "labels" in row and "token_weights" in row and len(row["token_weights"]) != len(row["labels"]):
            raise DataError(
                f"'token_weights' needs one number for each of the target's {len(row['labels'])} tokens, any added EOS "
                f"included, in the row {given!r:.120}."
            )
        return row

    def _source(self, row: Mapping[str, Any]) -> list[int]:
        column = next((name for name in SOURCE_COLUMNS if name in row), None)
        if column is None:
            raise DataError(
                f"A row has only {', '.join(map(repr, row)) or 'empty columns'}. It needs 'prompt' and 'completion', "
                "'source' and 'target', or 'input_ids' and 'labels': rename a column."
            )
        if self.tokenizer is None:
            raise DataError("The sources are text, so pass a tokenizer as processing_class.")
        source = row[column]
        if isinstance(source, str):
            return list(self.tokenizer(source, verbose=False)["input_ids"])
        if isinstance(source, list) and source and isinstance(source[0], Mapping):
            return encode_prompt(self.tokenizer, source)
        raise DataError(f"The column {column!r} must hold text, but a row has {source!r:.80}.")

    def _target(self, text: str) -> Tensor:
        tokenizer = self.tokenizer if self.target_tokenizer is None else self.target_tokenizer
        if tokenizer is None:
            raise DataError("The targets are text, so pass a tokenizer as processing_class or target_tokenizer.")
        ids = list(tokenizer(text_target=text, verbose=False)["input_ids"])
        eos = tokenizer.eos_token_id if self.eos_token_id is None else self.eos_token_id
        return torch.tensor(ids if eos is None or ids[-1:] == [eos] else [*ids, eos], dtype=torch.long)

    def _cut(self, row: dict[str, Any]) -> bool:
        """Shorten the row in place, and say whether it was too long."""
        cut = False
        if self.max_length is not None and len(ids := row["input_ids"]) > self.max_length:
            # The encoder has always seen its closing token. A cut target keeps none, as it didn't end there.
            closes = int(ids[-1]) in getattr(self.tokenizer, "all_special_ids", ())
            kept = [*range(self.max_length - 1), len(ids) - 1 if closes else self.max_length - 1]
            row |= {name: row[name][kept] for name in _OF_SOURCE if name in row}
            cut = True
        if self.max_target_length is not None and len(row.get("labels", ())) > self.max_target_length:
            row |= {name: row[name][: self.max_target_length] for name in _OF_TARGET if name in row}
            cut = True
        return cut


def _sequence(name: str, value: Any) -> Tensor:
    """One value a token, from a list or from a tokenizer's `(1, L)` output."""
    tensor, is_weights = as_tensor(value), name == "token_weights"
    is_flat = tensor is not None and tensor.ndim and tensor.numel() == tensor.shape[-1]
    if tensor is None or not is_flat or (tensor.numel() and tensor.is_floating_point() and name in _ID_COLUMNS):
        raise DataError(f"The column {name!r} must hold one number for each token, but a row has {value!r:.80}.")
    return tensor.flatten().to(torch.float32 if is_weights else torch.long)
