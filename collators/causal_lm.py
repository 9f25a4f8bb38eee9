"""The collator for decoder-only language models."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import DataError
from ..losses.term import IGNORE_INDEX
from .columns import as_tensor, collate_column, columns_of, pad
from .pairs import collate_pairs, is_pair
from .text import Tokens, encode_chat, encode_completion, encode_prompt, encode_text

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

    Args:
        tokenizer: Needed unless the rows are token ids. It needn't have a pad token.
        max_length: Longer rows lose their end.
    """

    tokenizer: Any = None
    _: KW_ONLY
    max_length: int | None = None
    _reads_pairs: bool = field(default=True, init=False, repr=False)

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        rows = [_as_mapping(row) for row in rows]
        if self._reads_pairs and any(map(is_pair, rows)):
            return collate_pairs(rows, self.tokenizer, self._pad_token_id(), self.max_length)
        encoded = [self._encode(row) for row in rows]
        lengths = [len(row["input_ids"]) for row in encoded]
        pairs = [row.pop(_PAIR_MASK, None) for row in encoded]
        batch = {}
        for name, values in columns_of([self._cut(row) for row in encoded]).items():
            fill = {"input_ids": self._pad_token_id(), "labels": IGNORE_INDEX}.get(name, 0)
            batch[name] = collate_column(name, values, fill)
        batch["attention_mask"] = pad([torch.ones(length, dtype=torch.long)[: self.max_length] for length in lengths])
        if any(mask is not None for mask in pairs):
            batch["attention_mask"] = _pair_masks(pairs, lengths)[..., : self.max_length, : self.max_length]
        if self.max_length is not None and max(lengths) > self.max_length:
            batch["truncated"] = torch.tensor(lengths) > self.max_length
        return batch

    def _pad_token_id(self) -> int:
        ids = (getattr(self.tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
        return next((each for each in ids if each is not None), 0)

    def _encode(self, row: dict[str, Any]) -> dict[str, Any]:
        if "input_ids" in row:
            row = _unpadded(row)
        else:
            ids, supervised = self._tokenize(row)
            row["input_ids"] = torch.tensor(ids, dtype=torch.long)
            row["labels"] = row["input_ids"].masked_fill(~torch.tensor(supervised, dtype=torch.bool), IGNORE_INDEX)
        if not len(row["input_ids"]):
            raise DataError(f"A row has no tokens: {_describe(row)}. Remove it.")
        row["labels"][0] = IGNORE_INDEX
        if "token_weights" in row:
            row["token_weights"] = _one_weight_a_token(row)
        return row

    def _tokenize(self, row: Mapping[str, Any]) -> Tokens:
        if not {"messages", "prompt", "text"} & row.keys():
            raise DataError(
                f"A row has only {', '.join(map(repr, row)) or 'empty columns'}. It needs 'text', 'prompt' and "
                "'completion', 'messages' or 'input_ids': rename a column."
            )
        if self.tokenizer is None:
            raise DataError("The rows are text, so pass a tokenizer as processing_class.")
        tools = {"tools": row["tools"]} if "tools" in row else {}
        if "messages" in row:
            return encode_chat(self.tokenizer, _text_or_chat(row, "messages", chat=True), **tools)
        if "prompt" not in row or ("text" in row and "completion" not in row):
            return encode_text(self.tokenizer, _text_or_chat(row, "text", chat=False))
        prompt = _text_or_chat(row, "prompt")
        if "completion" not in row:
            ids = encode_prompt(self.tokenizer, prompt, **tools)
            return Tokens(ids, [False] * len(ids))
        if isinstance(prompt, str):
            return encode_completion(self.tokenizer, prompt, _text_or_chat(row, "completion", chat=False))
        reply = _text_or_chat(row, "completion")
        reply = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
        return encode_chat(self.tokenizer, [*prompt, *reply], len(prompt), **tools)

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
    return {name: value for name, value in row.items() if value is not None and name not in _FLAGS}


def _text_or_chat(row: Mapping[str, Any], name: str, chat: bool | None = None) -> Any:
    value = row[name]
    is_chat = isinstance(value, list | tuple) and all(isinstance(turn, Mapping) and "role" in turn for turn in value)
    if (is_chat and chat is not False) or (isinstance(value, str) and not chat):
        return value
    wanted = {True: "a list of messages", False: "a string", None: "a string or a list of messages"}[chat]
    raise DataError(f"The column {name!r} must hold {wanted}, but a row has {value!r:.80}.")


def _per_token_columns(row: Mapping[str, Any], length: int) -> dict[str, Tensor]:
    columns = {}
    for name, value in row.items():
        if (tensor := as_tensor(value)) is not None and tensor.ndim:
            tensor = tensor[0] if tensor.shape == (1, length) else tensor
            if len(tensor) == length:
                columns[name] = tensor
    return columns


def _unpadded(row: dict[str, Any]) -> dict[str, Any]:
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
