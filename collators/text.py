"""Text, prompts and chats as token ids, each marked as supervised or not."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import DataError

Chat = Sequence[Mapping[str, Any]]


class Tokens(NamedTuple):
    ids: list[int]
    supervised: list[bool]


def encode_text(tokenizer: Any, text: str) -> Tokens:
    ids = _with_one_eos(tokenizer, token_ids(tokenizer, text))
    return Tokens(ids, [True] * len(ids))


def encode_prompt(tokenizer: Any, prompt: str | Chat, **template_options: Any) -> list[int]:
    """The tokens that generation continues."""
    if not isinstance(prompt, str):
        text = render_chat(tokenizer, prompt, add_generation_prompt=True, **template_options)
        return token_ids(tokenizer, text, add_special_tokens=False)
    ids = token_ids(tokenizer, prompt)
    added_eos = ids[-1:] == [tokenizer.eos_token_id] and not prompt.endswith(tokenizer.eos_token)
    return ids[:-1] if added_eos else ids


def encode_completion(tokenizer: Any, prompt: str, completion: str) -> Tokens:
    start = encode_prompt(tokenizer, prompt)
    ids = token_ids(tokenizer, prompt + completion)
    if ids[: len(start)] != start:
        # A token spans the boundary. Generation will see the prompt's own tokens, so training must too.
        ids = start + token_ids(tokenizer, completion, add_special_tokens=False)
    rest = _with_one_eos(tokenizer, ids[len(start) :])
    return Tokens(start + rest, [False] * len(start) + [True] * len(rest))


def encode_chat(tokenizer: Any, messages: Chat, first: int = 0, **template_options: Any) -> Tokens:
    """The assistant's turns from message `first` on are supervised, each with the token that ends it."""
    text = render_chat(tokenizer, messages, **template_options)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in encoded:
        raise DataError("Chats need a tokenizer that reports offsets. Load the fast one, or give token ids and labels.")
    spans, end = [], 0
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start, end = _span_of_turn(tokenizer, messages, turn, text, end, template_options)
            if turn >= first:
                spans.append((start, end))
    supervised = [any(a < end and b > start for start, end in spans) for a, b in encoded["offset_mapping"]]
    return Tokens(encoded["input_ids"], supervised)


def _span_of_turn(
    tokenizer: Any, messages: Chat, turn: int, text: str, earliest: int, options: Mapping[str, Any]
) -> tuple[int, int]:
    before = render_chat(tokenizer, messages[:turn], add_generation_prompt=True, **options) if turn else None
    through = render_chat(tokenizer, messages[: turn + 1], **options)
    if before is not None and text.startswith(before) and text.startswith(through):
        # Generation stops at the end-of-turn token, before any line break that the template adds.
        return len(before), len(through.rstrip())

    # Some templates write a turn differently once others follow it, by dropping its reasoning, say.
    content = messages[turn].get("content")
    content = content.rpartition("</think>")[2].strip() if isinstance(content, str) else ""
    start = text.find(content, len(before) if before and text.startswith(before) else earliest) if content else -1
    if start < 0:
        raise DataError(
            f"Message {turn} can't be found in what the chat template makes of its chat, so its tokens can't be "
            "marked. Give this row as input_ids and labels."
        )
    end = start + len(content)
    closing = through.rpartition(content)[2].rstrip()
    return start, end + (len(closing) if text.startswith(closing, end) else 0)


def render_chat(tokenizer: Any, messages: Chat, **options: Any) -> str:
    if not tokenizer.chat_template:
        raise DataError("The tokenizer has no chat_template, which chats need. Set one, or give plain text.")
    text: str = tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
    return text


def token_ids(tokenizer: Any, text: str, add_special_tokens: bool = True) -> list[int]:
    # Long rows are cut and counted later, so the tokenizer needn't warn of them.
    return list(tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])


def _with_one_eos(tokenizer: Any, ids: list[int]) -> list[int]:
    eos = tokenizer.eos_token_id
    while ids and ids[-1] == eos:
        ids = ids[:-1]
    return ids if eos is None else [*ids, eos]
