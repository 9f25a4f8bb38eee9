"""Text, prompts and chats as token ids, each marked as supervised or not."""

import json
import logging
from collections.abc import Mapping
from functools import cache, partial
from itertools import compress, groupby
from typing import Any, NamedTuple, TypeGuard

from jinja2 import TemplateError

from ..errors import DataError
from .columns import RowError
from .media import Chat, Media, Processed, as_parts, is_processor, placeholder_ids, tokenizer_of
from .turns import Render, span_of_turn

logger = logging.getLogger(__name__)

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
"""The columns that change how a chat is written, beside its messages."""

ASSISTANT_ROLES = ("assistant", "gpt")
CHAT_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")


class Tokens(NamedTuple):
    ids: list[int]
    supervised: list[bool]


def template_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """What `TEMPLATE_COLUMNS` ask of the chat template. Either may be stored as JSON text."""
    tools, options = (_from_json(row.get(name), name) for name in TEMPLATE_COLUMNS)
    if not isinstance(options := options or {}, Mapping):
        raise DataError(f"The column 'chat_template_kwargs' must hold a dict, but a row has {options!r:.80}.")
    return ({"tools": tools} if tools else {}) | _without_none(options)


def with_standard_chats(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with each chat in its standard form, and with `conversations` as `messages` if it has no other text."""
    row = dict(row)
    if is_chat(row.get("conversations")) and all(row.get(name) is None for name in (*CHAT_COLUMNS, "text")):
        row["messages"] = row["conversations"]
    return row | {name: standard_chat(row[name]) for name in CHAT_COLUMNS if is_chat(row.get(name))}


def is_chat(value: Any) -> TypeGuard[list[Any]]:
    return (
        isinstance(value, list | tuple)
        and bool(value)
        and all(isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in value)
    )


def standard_chat(messages: Chat) -> list[dict[str, Any]]:
    """The chat with `from` and `value` as `role` and `content`, and without the keys that Arrow fills with None."""
    chat = []
    for given in messages:
        names = {} if "role" in given else {"from": "role", "value": "content"}
        message = {names.get(key, key): value for key, value in given.items() if value is not None}
        if isinstance(content := message.get("content"), list):
            message["content"] = [_without_none(part) if isinstance(part, Mapping) else part for part in content]
        chat.append(message)
    return chat


def encode_text(tokenizer: Any, text: str) -> Tokens:
    ids = _with_one_eos(tokenizer, token_ids(tokenizer, text))
    return Tokens(ids, [True] * len(ids))


def encode_prompt(processing_class: Any, prompt: str | Chat, **options: Any) -> list[int]:
    """The tokens that generation continues."""
    if not isinstance(prompt, str):
        return chat_ids(processing_class, render_chat(processing_class, prompt, add_generation_prompt=True, **options))
    tokenizer = tokenizer_of(processing_class)
    ids = token_ids(tokenizer, prompt)
    return ids[:-1] if _has_added_eos(tokenizer, ids, prompt) else ids


def encode_completion(tokenizer: Any, prompt: str, completion: str) -> Tokens:
    start = encode_prompt(tokenizer, prompt)
    ids = token_ids(tokenizer, prompt + completion)
    if ids[: len(start)] != start:
        # A token spans the boundary. Generation will see the prompt's own tokens, so training must too.
        ids = start + token_ids(tokenizer, completion, add_special_tokens=False)
    rest = _with_one_eos(tokenizer, ids[len(start) :])
    return Tokens(start + rest, [False] * len(start) + [True] * len(rest))


def encode_chat(processing_class: Any, messages: Chat, first: int = 0, **options: Any) -> Tokens:
    """The assistant's turns from message `first` on are supervised, each with the token that ends it."""
    text, spans = assistant_spans(processing_class, messages, first, **options)
    special = adds_special_tokens(processing_class, text)
    encoded = tokenizer_of(processing_class)(
        text, add_special_tokens=special, return_offsets_mapping=True, verbose=False
    )
    if "offset_mapping" not in encoded:
        raise DataError("Chats need a tokenizer that reports offsets. Load the fast one, or give token ids and labels.")
    supervised = [any(a < end and b > start for start, end in spans) for a, b in encoded["offset_mapping"]]
    return Tokens(encoded["input_ids"], supervised)


def assistant_spans(
    processing_class: Any, messages: Chat, first: int = 0, **options: Any
) -> tuple[str, list[tuple[int, int]]]:
    """The chat's text, and where in it the assistant's turns from message `first` on start and end."""
    render: Render = partial(render_chat, processing_class, **options)
    text, roles = render(messages), [message["role"] for message in messages]
    if "gpt" in roles:
        _warn_of_roles()
    turns = [turn for turn in range(first, len(messages)) if roles[turn] in ASSISTANT_ROLES]
    spans = [span_of_turn(render, messages, turn, text) for turn in turns]
    return text, [(start, end) for start, end in spans if start < end]


def render_chat(processing_class: Any, messages: Chat, **options: Any) -> str:
    """The chat's text, by the processor's template or else by the tokenizer's."""
    writer = processing_class if _has_own_template(processing_class) else tokenizer_of(processing_class)
    if not (writer.chat_template or options.get("chat_template")):
        raise DataError("The tokenizer has no chat_template, which chats need. Set one, or give plain text.")
    # Templates differ in how they take contents and arguments, so one that refuses the messages gets other forms.
    errors = []
    for form in (as_parts if is_processor(writer) else dict, _as_string, _with_other_arguments):
        try:
            text: str = writer.apply_chat_template(list(map(form, messages)), tokenize=False, **options)
            return text
        except (TemplateError, TypeError) as error:
            errors.append(error)
    raise RowError(f"has a chat that the chat template refuses: {errors[0]}") from errors[0]


def adds_special_tokens(processing_class: Any, chat_text: str) -> bool:
    """Whether `apply_chat_template` would. A processor's template may leave the BOS to the tokenizer."""
    return _has_own_template(processing_class) and not starts_with_bos(processing_class.tokenizer, chat_text)


def chat_ids(processing_class: Any, text: str) -> list[int]:
    return token_ids(tokenizer_of(processing_class), text, adds_special_tokens(processing_class, text))


def expand_chat(media: Media, **options: Any) -> Processed:
    text = render_chat(media.processor, media.chat, **options)
    return media.expand(text, adds_special_tokens(media.processor, text))


def expand_prompt(media: Media, prompt: str) -> Processed:
    """`encode_prompt` for a text with images or sounds."""
    tokenizer, text = media.processor.tokenizer, media.placed_in(prompt)
    processed = media.expand(text, add_special_tokens=not starts_with_bos(tokenizer, text))
    return processed.first(-1) if _has_added_eos(tokenizer, processed.ids, text) else processed


def answer_ids(tokenizer: Any, prompt: str, completion: str) -> list[int]:
    return list(compress(*encode_completion(tokenizer, prompt, completion)))


def aligned(processor: Any, plain: Tokens, ids: list[int]) -> list[bool]:
    """Which of `ids` are supervised, where they are the tokens of the chat `plain` with each placeholder expanded."""
    wanted, supervised, done = placeholder_ids(processor), [False] * len(ids), 0
    for is_placeholder, group in groupby(zip(*plain, strict=True), key=lambda pair: pair[0] in wanted):
        tokens, flags = map(list, zip(*group, strict=True))
        # A token at either edge may have merged with a line break that the processor puts around an image.
        if is_placeholder or not (inner := tokens[1:-1]):
            continue
        places = (at for at in range(done, len(ids)) if ids[at] == inner[0] and ids[at : at + len(inner)] == inner)
        if (start := next(places, None)) is not None:
            done = start + len(inner)
            supervised[start:done] = flags[1:-1]
            if ids[done : done + 1] == tokens[-1:]:
                supervised[done] = flags[-1]
        elif any(flags):
            raise RowError(
                f"has a chat that {type(processor).__name__} rewrites, so its tokens can't be marked. Give it as "
                "'prompt' and 'completion' in plain text, or as input_ids and labels."
            )
    return supervised


def token_ids(tokenizer: Any, text: str, add_special_tokens: bool = True) -> list[int]:
    """The text's tokens, with those special ones that the tokenizer adds and the text doesn't hold already."""
    return _added_once(tokenizer, text=text, add_special_tokens=add_special_tokens)[0]


def target_ids(tokenizer: Any, text: str, eos: int | None) -> list[int]:
    """The same for a decoder's target, which has one EOS. mBART's is followed by the code of its language."""
    ids, closing = _added_once(tokenizer, text_target=text)
    return ids if eos is None or eos in ids[-max(closing, 1) :] else [*ids, eos]


def without_second_bos(tokenizer: Any, text: str, ids: list[int]) -> list[int]:
    """The `ids` that other code has made of `text`, without a BOS that was added to the text's own."""
    return ids[1:] if starts_with_bos(tokenizer, text) and ids[1:] == token_ids(tokenizer, text) else ids


def without_special_tokens(tokenizer: Any, text: str) -> str:
    """The text without those tokens at its ends that the tokenizer is going to add."""
    if not text.startswith(special := tuple(tokenizer.all_special_tokens)) and not text.endswith(special):
        return text
    encoded = tokenizer("a", return_special_tokens_mask=True)
    tokens, is_added = tokenizer.convert_ids_to_tokens(encoded["input_ids"]), encoded["special_tokens_mask"]
    opening, closing = tokens[: is_added.index(0)], tokens[len(tokens) - is_added[::-1].index(0) :]
    return text.removeprefix("".join(opening)).removesuffix("".join(closing))


def _added_once(tokenizer: Any, **arguments: Any) -> tuple[list[int], int]:
    """The tokens, and how many special ones the tokenizer closes a text with."""
    # Long rows are cut and counted later, so the tokenizer needn't warn of them.
    encoded = tokenizer(**arguments, return_special_tokens_mask=True, verbose=False)
    ids, is_added = list(encoded["input_ids"]), list(encoded["special_tokens_mask"])
    if all(is_added):
        return ids, len(ids)
    start, stop = is_added.index(0), len(ids) - is_added[::-1].index(0)
    opening, own, closing = ids[:start], ids[start:stop], ids[stop:]
    has_opening = next(n for n in range(len(opening), -1, -1) if own[:n] == opening[:n])
    has_closing = next(n for n in range(len(closing), -1, -1) if own[len(own) - n :] == closing[:n])
    return opening + own[has_opening:] + closing[has_closing:], len(closing)


def _with_one_eos(tokenizer: Any, ids: list[int]) -> list[int]:
    eos = tokenizer.eos_token_id
    while ids and ids[-1] == eos:
        ids = ids[:-1]
    return ids if eos is None else [*ids, eos]


def _has_added_eos(tokenizer: Any, ids: list[int], text: str) -> bool:
    return ids[-1:] == [tokenizer.eos_token_id] and not text.endswith(tokenizer.eos_token)


def starts_with_bos(tokenizer: Any, text: str) -> bool:
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)


def _has_own_template(processing_class: Any) -> bool:
    return is_processor(processing_class) and bool(processing_class.chat_template)


def _as_string(message: Mapping[str, Any]) -> dict[str, Any]:
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(part["text"] for part in content)
    return {**message, "content": content}


def _with_other_arguments(message: Mapping[str, Any]) -> dict[str, Any]:
    """The message with its tool calls' arguments as JSON text if they were dicts, and the other way round."""

    def other(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if (given := call.get("function", {}).get("arguments")) is None:
            return call
        arguments = _from_json(given, "tool_calls") if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    calls = message.get("tool_calls")
    return _as_string(message) | ({"tool_calls": list(map(other, calls))} if calls else {})


def _without_none(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _from_json(value: Any, column: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and value.strip() else value or None
    except json.JSONDecodeError as error:
        raise DataError(f"A row's {column!r} holds text that isn't JSON ({error}): {value!r:.80}.") from None


@cache
def _warn_of_roles() -> None:
    logger.warning(
        "A chat has the role 'gpt', which reaches the chat template as it is. Generation prompts for 'assistant', so "
        "rename 'human' and 'gpt' to 'user' and 'assistant' unless the template knows them."
    )
