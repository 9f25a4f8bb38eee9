"""Rows with a prompt and two completions, one of them preferred."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch

from ..errors import DataError
from ..losses.term import IGNORE_INDEX
from .columns import RowError, collate_column, columns_of, pad
from .text import render_chat, token_ids

REJECTED = {"input_ids": "rejected_ids", "attention_mask": "rejected_mask", "labels": "rejected_labels"}
"""For each column of the chosen sequence, that of the rejected one."""

_ANSWERS = ("chosen", "rejected")


def is_pair(row: Mapping[str, Any]) -> bool:
    """A row that also has a single answer is trained on that."""
    return row.keys() >= set(_ANSWERS) and not row.keys() & {"completion", "messages", "text", "input_ids"}


def collate_pairs(
    rows: Sequence[Mapping[str, Any]], tokenizer: Any, pad_token_id: int, max_length: int | None
) -> dict[str, Any]:
    """One row a pair. The prompts end in one column, and both sequences have one width, so they can share it."""
    if tokenizer is None:
        raise DataError("The rows are text, so pass a tokenizer as processing_class.")
    encoded = [_encode(tokenizer, row, place) for place, row in enumerate(rows)]
    prompts = [torch.tensor(prompt[:max_length], dtype=torch.long) for prompt, _ in encoded]
    answers = [
        torch.tensor((prompt + both[side])[len(prompt) : max_length], dtype=torch.long)
        for side in range(2)
        for prompt, both in encoded
    ]
    prompt_ids, labels = pad(prompts, IGNORE_INDEX, "left").repeat(2, 1), pad(answers, IGNORE_INDEX)
    ids = torch.cat([prompt_ids, labels], dim=1)
    both = {
        "input_ids": ids.masked_fill(ids == IGNORE_INDEX, pad_token_id),
        "attention_mask": (ids != IGNORE_INDEX).long(),
        "labels": torch.cat([torch.full_like(prompt_ids, IGNORE_INDEX), labels], dim=1),
    }
    batch = {name: collate_column(name, values) for name, values in columns_of(rows).items()}
    for name, values in both.items():
        batch[name], batch[REJECTED[name]] = values.chunk(2)
    lengths = torch.tensor([len(prompt) + max(map(len, both)) for prompt, both in encoded])
    if max_length is not None and lengths.max() > max_length:
        batch["truncated"] = lengths > max_length
    return batch


def _encode(tokenizer: Any, row: Mapping[str, Any], place: int) -> tuple[list[int], list[list[int]]]:
    """The prompt's tokens and each completion's, split where TRL's `DPOTrainer` splits them."""
    if not is_pair(row):
        raise RowError(
            "has no 'chosen' and 'rejected', but other rows do. Train on pairs and single rows apart.", place
        )
    prompt, answers = row.get("prompt"), [row[name] for name in _ANSWERS]
    if isinstance(prompt, str | None) and all(isinstance(answer, str) for answer in answers):
        end = tokenizer.eos_token or ""
        wholes = [token_ids(tokenizer, (prompt or "") + answer.removesuffix(end) + end) for answer in answers]
        start = wholes[0] if prompt is None else token_ids(tokenizer, prompt)
    else:
        chats = [_messages(answer, "assistant", place) for answer in answers]
        # Where the completions are whole chats, the messages that they share are the prompt.
        shared = min(_shared_length(*chats), min(map(len, chats)) - 1)
        opening = chats[0][:shared] or _messages(prompt, "user", place)
        if shared and isinstance(prompt, list) and prompt != opening:
            opening, shared = prompt, 0

        def encode(messages: list[Any], **options: Any) -> list[int]:
            text = render_chat(tokenizer, messages, tools=row.get("tools"), **options)
            return token_ids(tokenizer, text, add_special_tokens=False)

        start = encode(opening, add_generation_prompt=True)
        wholes = [encode(opening + chat[shared:]) for chat in chats]
    if not (length := _shared_length(start, *wholes)):
        raise RowError("has no prompt token that both completions follow. Give it a 'prompt'.", place)
    return start[:length], [whole[length:] for whole in wholes]


def _shared_length(*sequences: Sequence[Any]) -> int:
    return len(list(takewhile(lambda items: items.count(items[0]) == len(items), zip(*sequences, strict=False))))


def _messages(value: Any, role: str, place: int) -> list[Any]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not (isinstance(value, list) and value and all(isinstance(turn, Mapping) and "role" in turn for turn in value)):
        raise RowError(f"has {value!r:.60} in a pair, whose parts must be text or lists of messages.", place)
    return value
