"""Where the assistant's turns lie in the text that a chat template writes."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from .media import Chat

Render = Callable[..., str]

# Letters alone, so that no template escapes or trims it.
_MARK = "qzxjmarkjxzq"
_TAG = re.compile(r"<[^<>\s]+>")
_TAG_OR_CHARACTER = re.compile(f"{_TAG.pattern}|.", re.DOTALL)


def span_of_turn(render: Render, messages: Chat, turn: int, text: str) -> tuple[int, int]:
    """The part of `text`, the whole chat, that a model would write as message `turn`, with the token that ends it.

    Args:
        render: Takes messages and `add_generation_prompt`, and returns their text.
    """
    through = render(messages[: turn + 1])
    before = render(messages[:turn], add_generation_prompt=True) if turn else ""
    if turn and text.startswith(before) and text.startswith(through):
        # Generation stops at the end-of-turn token, before any line break that the template adds.
        return len(before), len(through.rstrip())

    # Many templates write a turn differently once others follow it, by dropping its reasoning, say. A mark in a message
    # shows where that message is, and what follows the mark in the shorter chat is followed as far as the two agree.
    if (found := _after_mark(render, messages, turn, turn + 1, text)) is None:
        return 0, 0  # The template leaves the turn out.
    end, closing = found
    if turn:
        # Some templates add an EOS after the whole chat, in place of the prompt for an answer. It ends no turn.
        ended = render(messages[:turn])
        closing = closing.removesuffix(ended.removeprefix(_shared(ended, before)))
    shared = _shared(closing.rstrip(), text[end:])
    if _TAG.fullmatch(closing.rstrip().removeprefix(shared)) and (tag := _TAG.match(text, end + len(shared))):
        shared += tag.group()  # The last turn has an end token of its own.
    end += len(shared.rstrip())
    for earlier in reversed(range(turn)):
        if found := _after_mark(render, messages, earlier, turn, text, add_generation_prompt=True):
            start, header = found
            return start + len(_shared(header, text[start:])), end
    opening = render([{"role": messages[turn]["role"], "content": _MARK}, *messages[turn + 1 :]]).partition(_MARK)[0]
    return len(_shared(opening, text)), end


def _after_mark(
    render: Render, messages: Chat, turn: int, count: int, text: str, **options: Any
) -> tuple[int, str] | None:
    """A place in `text` late in message `turn`, and what follows that place when only `count` messages are written."""
    for message in _marked(messages[turn]):
        marked = [*messages[:turn], message, *messages[turn + 1 :]]
        whole, short = render(marked), render(marked[:count], **options)
        if _MARK in whole and _MARK in short:
            rest, short_rest = (each.partition(_MARK)[2].replace(_MARK, "") for each in (whole, short))
            if text.endswith(rest):
                return len(text) - len(rest), short_rest
    return None


def _marked(message: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The message with a mark in it, in each of the ways that a template might keep."""
    if calls := message.get("tool_calls"):
        function = calls[-1].get("function", calls[-1])
        renamed = {**function, "name": f"{function.get('name')}{_MARK}"}
        call = {**calls[-1], "function": renamed} if "function" in calls[-1] else renamed
        yield {**message, "tool_calls": [*calls[:-1], call]}
    content = message.get("content") or ""
    if isinstance(content, str):
        yield {**message, "content": content + _MARK}
    elif isinstance(content, list):
        for place in reversed(range(len(content))):
            if isinstance(part := content[place], Mapping) and isinstance(part.get("text"), str):
                marked = {**part, "text": part["text"] + _MARK}
                yield {**message, "content": [*content[:place], marked, *content[place + 1 :]]}
        yield {**message, "content": [*content, {"type": "text", "text": _MARK}]}


def _shared(first: str, second: str) -> str:
    """What both start with. It never ends inside a tag, as `<think>` and `<tool_call>` share nothing."""
    pieces = zip(*(_TAG_OR_CHARACTER.finditer(each) for each in (first, second)), strict=False)
    return "".join(a.group() for a, _ in takewhile(lambda pair: pair[0].group() == pair[1].group(), pieces))
