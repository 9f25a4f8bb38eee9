"""The collator for decoder-only language models."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import DataError
from ..losses.term import IGNORE_INDEX
from .causal_text import encode_row
from .columns import as_tensor, collate_column, columns_of, in_row, pad
from .media import (
    MEDIA_COLUMNS,
    PER_TOKEN,
    columns_read,
    placeholder_ids,
    require_filled,
    require_whole_media,
    tokenizer_of,
)
from .media_tensors import Parts, fill_per_token, join_parts, take_parts
from .pairs import collate_pairs, is_pair

# Flags that tokenized rows carry for `generate`. They mean nothing in a batch to train on.
_FLAGS = ("use_cache", "return_dict", "output_attentions", "output_hidden_states")
_SUPERVISION_MASKS = ("completion_mask", "assistant_masks")
_PAIR_MASK = "trainersmith.pair_mask"


@dataclass
class CausalLMCollator:
    """Makes right-padded `input_ids`, `attention_mask` and `labels`, and keeps the other columns.

    | A row | Supervised |
    |---|---|
    | a string, or `text` | everything, and one EOS that is added |
    | `prompt` and `completion`, as text or as chats | the completion, with its EOS |
    | `messages` | the assistant's turns |
    | `prompt`, `chosen` and `rejected` | both completions, the second in `rejected_ids` and `rejected_labels` |
    | token ids, or `input_ids` shaped `(L,)` or `(1, L)` | `labels` if given, otherwise everything |

    A row's first label is -100, as nothing predicts it. A column with a value for each token is cut and padded with
    the tokens. If any row was cut, the column `truncated` says which. An `attention_mask` shaped `(L, L)` or
    `(1, L, L)` says which tokens each token sees, and is batched as `(B, 1, L, L)`.

    With a processor, a row may have `image`, `images` or `audio` beside its text. A row may also be a processor's
    output. Either way the batch has the model's own layout, and placeholders aren't supervised.

    Args:
        tokenizer: A tokenizer or a processor. Needed unless the rows are token ids. It needn't have a pad token.
        max_length: Longer rows lose their end, unless that would cut an image or a sound.
    """

    tokenizer: Any = None
    _: KW_ONLY
    max_length: int | None = None
    _reads_pairs: bool = field(default=True, init=False, repr=False)
    _joins_media: bool | None = field(default=None, init=False, repr=False)

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        given = [_as_mapping(row) for row in rows]
        read = columns_read(self.tokenizer)
        raw = columns_of([{name: row.get(name) for name in read} for row in given])
        parts = take_parts(given, self.tokenizer, self._joins_media)
        if self._reads_pairs and any(map(is_pair, given)):
            batch = collate_pairs(given, parts, self.tokenizer, self._pad_token_id(), self.max_length)
        else:
            batch = self._collate(given, parts, read)
        return batch | raw | join_parts(parts)

    def _collate(self, rows: list[dict[str, Any]], parts: list[Parts], read: list[str]) -> dict[str, Any]:
        results = []
        for place, (row, part) in enumerate(zip(rows, parts, strict=True)):
            with in_row(place):
                results.append(self._encode(row, part, read))
        encoded, truncated = zip(*results, strict=True)
        lengths = [len(row["input_ids"]) for row in encoded]
        pairs = [row.pop(_PAIR_MASK, None) for row in encoded]
        fill_per_token(encoded)
        batch = {}
        for name, values in columns_of([self._cut(row) for row in encoded]).items():
            fill = {"input_ids": self._pad_token_id(), "labels": IGNORE_INDEX}.get(name, 0)
            batch[name] = collate_column(name, values, fill)
        batch["attention_mask"] = pad([torch.ones(length, dtype=torch.long)[: self.max_length] for length in lengths])
        if any(mask is not None for mask in pairs):
            batch["attention_mask"] = _pair_masks(pairs, lengths)[..., : self.max_length, : self.max_length]
        if any(truncated):
            batch["truncated"] = torch.tensor(truncated)
        return batch

    def _pad_token_id(self) -> int:
        ids = (getattr(tokenizer_of(self.tokenizer), name, None) for name in ("pad_token_id", "eos_token_id"))
        return next((each for each in ids if each is not None), 0)

    def _encode(self, given: dict[str, Any], parts: Parts, read: list[str]) -> tuple[dict[str, Any], bool]:
        """The row with its tokens and labels, and whether it is cut. A processor's tensors are added to `parts`."""
        row, is_cut = {name: value for name, value in given.items() if name not in read}, False
        if "input_ids" in row:
            row = _unpadded(row, placeholder_ids(self.tokenizer))
        else:
            processed, supervised = encode_row(self.tokenizer, given, is_processed=bool(parts))
            parts |= processed.parts
            row["input_ids"], is_cut = torch.tensor(processed.ids, dtype=torch.long), processed.is_cut
            row["labels"] = row["input_ids"].masked_fill(~torch.tensor(supervised, dtype=torch.bool), IGNORE_INDEX)
            row |= processed.per_token
        if not len(row["input_ids"]):
            raise DataError(f"A row has no tokens: {_describe(given)}. Remove it.")
        if read:
            ids = row["input_ids"].tolist()
            require_whole_media(self.tokenizer, ids, self.max_length)
            if not parts:
                require_filled(self.tokenizer, given, ids)
        row["labels"][0] = IGNORE_INDEX
        if "token_weights" in row:
            row["token_weights"] = _one_weight_a_token(row)
        return row, is_cut or (self.max_length is not None and len(row["input_ids"]) > self.max_length)

    def _cut(self, row: dict[str, Any]) -> dict[str, Any]:
        length = len(row["input_ids"])
        if self.max_length is None or length <= self.max_length:
            return row
        return row | {name: values[: self.max_length] for name, values in _per_token_columns(row, length).items()}


def _as_mapping(row: Any) -> dict[str, Any]:
    if isinstance(row, str):
        return {"text": row}
    if not isinstance(row, Mapping):
        return {"input_ids": row}
    # An `image` of None is kept, as it shows that a placeholder has lost its image.
    kept = {name: value for name, value in row.items() if value is not None or name in MEDIA_COLUMNS}
    return {name: value for name, value in kept.items() if name not in _FLAGS}


def _per_token_columns(row: Mapping[str, Any], length: int) -> dict[str, Tensor]:
    columns = {}
    for name, value in row.items():
        if (tensor := as_tensor(value)) is not None and tensor.ndim:
            tensor = tensor[0] if tensor.shape[: 2 if name in PER_TOKEN else None] == (1, length) else tensor
            if len(tensor) == length:
                columns[name] = tensor
    return columns


def _unpadded(row: dict[str, Any], placeholders: set[int]) -> dict[str, Any]:
    """A tokenized row without its batch dimension and its padding, and with labels."""
    ids = as_tensor(row["input_ids"])
    if ids is None or not ids.ndim or ids.numel() != ids.shape[-1] or (ids.numel() and ids.is_floating_point()):
        raise DataError(f"A row must be text, a dict or one sequence of token ids, not {row['input_ids']!r:.80}.")
    mask = as_tensor(row.get("attention_mask"))
    if mask is not None and ids.numel() > 1 and mask.squeeze().shape == (ids.numel(), ids.numel()):
        row = {name: value for name, value in row.items() if name != "attention_mask"} | {_PAIR_MASK: mask.squeeze()}
    columns = _per_token_columns(row | {_PAIR_MASK: None, "input_ids": ids.flatten().long()}, ids.numel())
    for name in ("labels", "attention_mask"):
        if name in row and name not in columns:
            raise DataError(
                f"The column {name!r} must have a value for each of a row's {ids.numel()} tokens, but has "
                f"{row[name]!r:.80}. Labels are not shifted: give -100 where a token isn't supervised."
            )
    columns["labels"] = columns.get("labels", columns["input_ids"]).long().clone()
    if "labels" not in row and (placeholders or "mm_token_type_ids" in columns):
        is_filled = torch.isin(columns["input_ids"], torch.tensor(list(placeholders), dtype=torch.long))
        columns["labels"][is_filled | (columns.get("mm_token_type_ids", 0) != 0)] = IGNORE_INDEX
    for name in _SUPERVISION_MASKS:
        if name in columns:
            columns["labels"][columns[name] == 0] = IGNORE_INDEX
    if "attention_mask" in columns:
        real = columns["attention_mask"] != 0
        columns = {name: values[real] for name, values in columns.items()}
    return row | columns


def _pair_masks(masks: list[Tensor | None], lengths: list[int]) -> Tensor:
    """`(B, 1, L, L)`: which tokens each token sees. A row without such a mask is causal."""

    def visible(mask: Tensor | None, length: int) -> Tensor:
        if mask is None:
            return torch.ones(length, length, dtype=torch.bool).tril()
        # A mask that is added to the scores has zeros where a token is seen.
        return mask == 0 if (mask < 0).any() else mask != 0

    padded = pad([visible(mask, length) for mask, length in zip(masks, lengths, strict=True)], False)
    # Each padding position sees itself, as a row that sees nothing would be NaN.
    return (padded | torch.eye(padded.shape[-1], dtype=torch.bool) & ~padded.any(-1, keepdim=True))[:, None]


def _one_weight_a_token(row: Mapping[str, Any]) -> Tensor:
    weights, length = as_tensor(row["token_weights"]), len(row["input_ids"])
    if weights is None or weights.shape != (length,):
        raise DataError(
            f"'token_weights' needs one number for each of the row's {length} tokens, any added EOS included, in the "
            f"row {_describe(row)}."
        )
    return weights.float()


def _describe(row: Mapping[str, Any]) -> str:
    return f"{ {name: value for name, value in row.items() if name != 'labels'}!r:.120}"
