"""The tokens of a prompt that has slots, and of its completion."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import DataError
from .columns import RowError, as_tensor
from .media import PER_TOKEN, Media, Processed, tokenizer_of
from .slots import BARE, marker, split_at_markers
from .text import (
    Tokens,
    adds_special_tokens,
    answer_ids,
    assistant_spans,
    expand_prompt,
    is_chat,
    render_chat,
    starts_with_bos,
    template_options,
    token_ids,
    with_standard_chats,
)


class SlottedPrompt(NamedTuple):
    """
    Attributes:
        places: For each slot, in order, how many of the tokens come before it.
        is_cut: Whether a sound lost its end.
    """

    tokens: Processed
    places: dict[str, int]
    is_cut: bool = False


def as_prompt_and_completion(given: Mapping[str, Any]) -> dict[str, Any]:
    """The row with its chats in the standard form, and `messages` divided after the user's last turn."""
    row = with_standard_chats(given)
    messages: Any = row.get("messages")
    if is_chat(messages) and not row.get("prompt") and row.get("completion") is None:
        asked = [turn + 1 for turn, message in enumerate(messages) if message["role"] == "user"]
        end = asked[-1] if asked and messages[-1]["role"] == "assistant" else len(messages)
        row |= {"prompt": messages[:end], "completion": messages[end:] or None}
    return row


def slots_in(row: Mapping[str, Any]) -> set[str]:
    """The names in the prompt's markers."""
    return set(split_at_markers(str(row.get("prompt")))[1])


def encode_slotted(processing_class: Any, row: Mapping[str, Any], reads_media: bool, bos: list[int]) -> SlottedPrompt:
    """With `reads_media`, the processor expands the row's images and sounds. `bos` opens a plain text."""
    tokenizer, prompt = tokenizer_of(processing_class), row.get("prompt") or ""
    if not (isinstance(prompt, str) or is_chat(prompt)):
        raise RowError(f"has the prompt {prompt!r:.60}, which must be text or a list of chat messages.")
    text, chat = (prompt, []) if isinstance(prompt, str) else ("", prompt)
    media = Media(processing_class, row, chat if reads_media else _without_media(chat), is_processed=not reads_media)
    if chat:
        text = _render(processing_class, media.chat, row, add_generation_prompt=True)
        bos = bos if adds_special_tokens(processing_class, text) else []
    if bos and starts_with_bos(tokenizer, text):
        bos = bos[1:]
    pieces, names = split_at_markers(text)
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise RowError(
            f"has {marker(repeated)} {names.count(repeated)} times in its prompt. Keep one, or give each place a "
            "column of its own, as in <embeds:before> and <embeds:after>."
        )

    if media:
        expand = partial(media.expand, add_special_tokens=bool(bos)) if chat else partial(expand_prompt, media)
        tokens, positions = _expanded_around_slots(tokenizer, expand, pieces)
        return SlottedPrompt(tokens, _places(tokenizer, tokens.ids, names, positions), media.is_cut)
    ids, ends = list(bos), []
    for piece in pieces:
        ids += token_ids(tokenizer, piece, add_special_tokens=False)
        ends.append(len(ids))
    return SlottedPrompt(Processed(ids), _places(tokenizer, ids, names, ends[:-1]))


def ready_prompt(tokenizer: Any, row: Mapping[str, Any]) -> SlottedPrompt:
    """The prompt of a row that holds what a processor made of it: `input_ids`, with the placeholders expanded."""
    names = ("input_ids", "attention_mask", *PER_TOKEN)
    columns = {name: tensor.flatten() for name in names if (tensor := as_tensor(row.get(name))) is not None}
    real = columns.pop("attention_mask", torch.ones_like(columns["input_ids"])).bool()
    columns = {name: values[real] for name, values in columns.items()}
    ids = columns.pop("input_ids").tolist()
    return SlottedPrompt(Processed(ids, columns), _places(tokenizer, ids, [], []))


def encode_answer(processing_class: Any, row: Mapping[str, Any]) -> Tokens:
    """The completion's tokens. Those of a tool's result, between the assistant's turns, aren't supervised."""
    tokenizer, prompt, completion = tokenizer_of(processing_class), row.get("prompt"), row.get("completion")
    if isinstance(completion, np.ndarray | Tensor):
        completion = (completion[0] if completion.ndim == 2 and len(completion) == 1 else completion).tolist()
    if isinstance(completion, str) and not is_chat(prompt):
        # Some tokenizers write a word differently at the start of a text.
        completion = answer_ids(tokenizer, split_at_markers(prompt or "")[0][-1], completion)
    if isinstance(completion, list) and completion and all(type(token) is int for token in completion):
        return Tokens(completion, [True] * len(completion))
    turns: Any = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    if not (is_chat(prompt) and is_chat(turns) and turns[0]["role"] == turns[-1]["role"] == "assistant"):
        raise RowError(
            f"has the completion {completion!r:.60}, which must be text, token ids or, after a chat, messages that "
            "start and end with the assistant's."
        )
    chat = [*row["prompt"], *turns]
    opening = _render(processing_class, row["prompt"], row, add_generation_prompt=True)
    if not (whole := _render(processing_class, chat, row)).startswith(opening):
        raise RowError(
            "has a prompt that the chat template writes differently once the answer follows. Apply the template "
            "yourself, and give the prompt and the completion as text."
        )
    # Generation stops at the end-of-turn token, so the line break after it is never the model's to write.
    answer = whole[len(opening) :].rstrip("\n")
    encoded = tokenizer(answer, add_special_tokens=False, return_offsets_mapping=len(turns) > 1, verbose=False)
    if len(turns) == 1:
        return Tokens(encoded["input_ids"], [True] * len(encoded["input_ids"]))
    spans = assistant_spans(processing_class, chat, len(row["prompt"]), **template_options(row))[1]
    offsets = [(a + len(opening), b + len(opening)) for a, b in encoded["offset_mapping"]]
    return Tokens(encoded["input_ids"], [any(a < end and b > start for start, end in spans) for a, b in offsets])


def _without_media(chat: Any) -> Any:
    parts = [part for turn in chat if isinstance(turn.get("content"), list) for part in turn["content"]]
    if any(
        isinstance(part, Mapping) and part.keys() & {"image", "audio", "path", "url", "image_url"} for part in parts
    ):
        raise RowError(
            "has an image or a sound in its chat, which nothing would read. Move it to a column that an <embeds:name> "
            "names, or use a multimodal language model with its processor as processing_class."
        )
    return chat


def _places(tokenizer: Any, ids: list[int], names: list[str], positions: list[int]) -> dict[str, int]:
    places = dict(zip(names, positions, strict=True))
    # A BOS has to stay first, whether the tokenizer or a chat template writes it.
    front = min([int(ids[:1] == [tokenizer.bos_token_id]), *positions])
    return places if BARE in places else {BARE: front, **places}


def _expanded_around_slots(tokenizer: Any, expand: Any, pieces: list[str]) -> tuple[Processed, list[int]]:
    """A processor must see the text whole, so a special token holds each slot's place until it is done."""
    if len(pieces) == 1:
        return expand(pieces[0]), []
    for stand_in in (tokenizer.pad_token, tokenizer.unk_token, *tokenizer.all_special_tokens):
        if stand_in is None or any(stand_in in piece for piece in pieces):
            continue
        whole = expand(stand_in.join(pieces))
        is_slot = torch.tensor(whole.ids) == tokenizer.convert_tokens_to_ids(stand_in)
        if is_slot.sum() == len(pieces) - 1:
            per_token = {name: values[~is_slot] for name, values in whole.per_token.items()}
            tokens = Processed(torch.tensor(whole.ids)[~is_slot].tolist(), per_token, whole.parts)
            return tokens, (~is_slot).cumsum(dim=0)[is_slot].tolist()
    raise RowError("has markers that the processor doesn't keep in its text. Let the vectors go in front instead.")


def _render(processing_class: Any, messages: Any, row: Mapping[str, Any], **options: Any) -> str:
    try:
        return render_chat(processing_class, messages, **template_options(row) | options)
    except RowError:
        raise
    except DataError as error:
        raise RowError(f"is a chat. {error}") from None
