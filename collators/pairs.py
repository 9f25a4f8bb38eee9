"""Rows with a prompt and two completions, one of them preferred."""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch

from ..errors import DataError
from ..losses.term import IGNORE_INDEX
from .columns import RowError, collate_column, columns_of, in_row, pad
from .media import (
    Media,
    Processed,
    columns_read,
    require_filled,
    require_plain_answer,
    require_whole_media,
    tokenizer_of,
)
from .media_tensors import Parts, fill_per_token
from .text import (
    answer_ids,
    chat_ids,
    expand_chat,
    expand_prompt,
    is_chat,
    render_chat,
    template_options,
    token_ids,
    with_standard_chats,
)

REJECTED = {"input_ids": "rejected_ids", "attention_mask": "rejected_mask", "labels": "rejected_labels"}
"""For each column of the chosen sequence, that of the rejected one."""

_ANSWERS = ("chosen", "rejected")


def is_pair(row: Mapping[str, Any]) -> bool:
    """A row that also has a single answer is trained on that."""
    return row.keys() >= set(_ANSWERS) and not row.keys() & {"completion", "messages", "text", "input_ids"}


def collate_pairs(
    rows: Sequence[Mapping[str, Any]],
    parts: Sequence[Parts],
    processing_class: Any,
    pad_token_id: int,
    max_length: int | None,
) -> dict[str, Any]:
    """One row a pair. The prompts end in one column, and both sequences have one width, so they can share it.

    What a processor makes of each row's images and sounds is added to its `parts`. Those, and the processor's columns
    with a value for each token, serve both sequences.
    """
    if tokenizer_of(processing_class) is None:
        raise DataError("The rows are text, so pass a tokenizer as processing_class.")
    encoded = []
    for place, (row, part) in enumerate(zip(rows, parts, strict=True)):
        with in_row(place):
            prompt, sides = _encode(processing_class, with_standard_chats(row), is_processed=bool(part))
            require_whole_media(processing_class, prompt.ids, max_length)
            for side in sides:
                require_plain_answer(processing_class, side)
            part |= prompt.parts
            if not part:
                require_filled(processing_class, row, prompt.ids)
        encoded.append((prompt, sides))
    prompts = [torch.tensor(prompt.ids[:max_length], dtype=torch.long) for prompt, _ in encoded]
    answers = [
        torch.tensor((prompt.ids + both[side])[len(prompt.ids) : max_length], dtype=torch.long)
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
    read = columns_read(processing_class)
    batch = {name: collate_column(name, values) for name, values in columns_of(rows).items() if name not in read}
    for name, values in both.items():
        batch[name], batch[REJECTED[name]] = values.chunk(2)
    batch |= _per_token(processing_class, [prompt.first(max_length) for prompt, _ in encoded], labels.shape[1])
    limit = math.inf if max_length is None else max_length
    truncated = [prompt.is_cut or len(prompt.ids) + max(map(len, both)) > limit for prompt, both in encoded]
    if any(truncated):
        batch["truncated"] = torch.tensor(truncated)
    return batch


def _per_token(processor: Any, prompts: Sequence[Processed], answer_width: int) -> dict[str, Any]:
    if not any(prompt.per_token for prompt in prompts):
        return {}
    wholes = [prompt.continued(processor, [IGNORE_INDEX] * answer_width) for prompt in prompts]
    rows = [{"input_ids": whole.ids, **whole.per_token} for whole in wholes]
    fill_per_token(rows)
    return {name: pad(values, 0, "left") for name, values in columns_of(rows).items() if name != "input_ids"}


def _encode(processing_class: Any, row: Mapping[str, Any], is_processed: bool) -> tuple[Processed, list[list[int]]]:
    """The prompt's tokens and each completion's, split where TRL's `DPOTrainer` splits them."""
    if not is_pair(row):
        raise RowError("has no 'chosen' and 'rejected', but other rows do. Train on pairs and single rows apart.")
    tokenizer = tokenizer_of(processing_class)
    prompt, answers, expanded = row.get("prompt"), [row[name] for name in _ANSWERS], None
    if isinstance(prompt, str | None) and all(isinstance(answer, str) for answer in answers):
        if media := Media(processing_class, row, is_processed=is_processed):
            return expand_prompt(media, prompt or ""), [answer_ids(tokenizer, prompt or "", each) for each in answers]
        end = tokenizer.eos_token or ""
        wholes = [token_ids(tokenizer, (prompt or "") + answer.removesuffix(end) + end) for answer in answers]
        start = wholes[0] if prompt is None else token_ids(tokenizer, prompt)
    else:
        chats = [_messages(answer, "assistant") for answer in answers]
        # Where the completions are whole chats, the messages that they share are the prompt.
        shared = min(_shared_length(*chats), min(map(len, chats)) - 1)
        opening = chats[0][:shared] or _messages(prompt, "user")
        if shared and isinstance(prompt, list) and prompt != opening:
            opening, shared = prompt, 0
        options, media = template_options(row), Media(processing_class, row, opening, is_processed)
        expanded = expand_chat(media, add_generation_prompt=True, **options) if media else None

        def encode(messages: Sequence[Any], **more: Any) -> list[int]:
            return chat_ids(processing_class, render_chat(processing_class, messages, **options, **more))

        start = encode(media.chat, add_generation_prompt=True)
        wholes = [encode([*media.chat, *chat[shared:]]) for chat in chats]
    if not (length := _shared_length(start, *wholes)):
        raise RowError("has no prompt token that both completions follow. Give it a 'prompt'.")
    return (expanded or Processed(start)).first(length - len(start) or None), [whole[length:] for whole in wholes]


def _shared_length(*sequences: Sequence[Any]) -> int:
    return len(list(takewhile(lambda items: items.count(items[0]) == len(items), zip(*sequences, strict=False))))


def _messages(value: Any, role: str) -> list[Any]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not is_chat(value):
        raise RowError(f"has {value!r:.60} in a pair, whose parts must be text or lists of messages.")
    return list(value)
