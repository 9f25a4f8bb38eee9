"""One row of text, with any images and sounds, as the tokens of a decoder-only model."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from ..errors import DataError
from .media import Media, Processed, placeholder_ids, placeholders, tokenizer_of
from .text import (
    aligned,
    answer_ids,
    encode_chat,
    encode_completion,
    encode_prompt,
    encode_text,
    expand_chat,
    expand_prompt,
    is_chat,
    template_options,
    with_standard_chats,
)

Encoded: TypeAlias = tuple[Processed, list[bool]]
"""A row's tokens, and which of them are supervised."""


def encode_row(processing_class: Any, row: Mapping[str, Any], is_processed: bool) -> Encoded:
    """
    Args:
        is_processed: Whether the row came with a processor's tensors, so that its images and sounds aren't read again.
    """
    row = with_standard_chats(row)
    if not ({"messages", "prompt", "text"} & row.keys()) and Media(processing_class, row):
        row["prompt"] = ""
    prompt, completion = _prompt_and_completion(row)
    if tokenizer_of(processing_class) is None:
        raise DataError("The rows are text, so pass a tokenizer as processing_class.")
    if isinstance(prompt, str | None):
        media = Media(processing_class, row, is_processed=is_processed)
        return _text_with_media(media, prompt, completion) if media else _text(processing_class, prompt, completion)
    media = Media(processing_class, row, [*prompt, *(completion or ())], is_processed)
    return _chat(media, None if completion is None else len(prompt), template_options(row))


def _prompt_and_completion(row: Mapping[str, Any]) -> tuple[Any, Any]:
    """Both as text or both as chats. Plain text has no prompt, and a prompt may have no completion."""
    if "messages" in row:
        return [], _text_or_chat(row, "messages", chat=True)
    if "text" in row and not {"prompt", "completion"} <= row.keys():
        return None, _text_or_chat(row, "text", chat=False)
    if "prompt" not in row:
        raise DataError(
            f"A row has only {', '.join(map(repr, row)) or 'empty columns'}. It needs 'text', 'prompt' and "
            "'completion', 'messages' or 'input_ids': rename a column."
        )
    prompt = _text_or_chat(row, "prompt")
    if "completion" not in row:
        return prompt, None
    if isinstance(prompt, str):
        return prompt, _text_or_chat(row, "completion", chat=False)
    reply = _text_or_chat(row, "completion")
    return prompt, [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply


def _text_or_chat(row: Mapping[str, Any], name: str, chat: bool | None = None) -> Any:
    value = row[name]
    is_messages = is_chat(value) or (isinstance(value, list | tuple) and not value)
    if (is_messages and chat is not False) or (isinstance(value, str) and not chat):
        return value
    wanted = {True: "a list of messages", False: "a string", None: "a string or a list of messages"}[chat]
    raise DataError(f"The column {name!r} must hold {wanted}, but a row has {value!r:.80}.")


def _text(processing_class: Any, prompt: Any, completion: Any) -> Encoded:
    tokenizer = tokenizer_of(processing_class)
    if completion is None:
        return _unsupervised(Processed(encode_prompt(tokenizer, prompt)))
    tokens = encode_text(tokenizer, completion) if prompt is None else encode_completion(tokenizer, prompt, completion)
    return Processed(tokens.ids), tokens.supervised


def _text_with_media(media: Media, prompt: str | None, completion: Any) -> Encoded:
    processor, tokenizer = media.processor, media.processor.tokenizer
    if prompt is None and any(token in completion for token in placeholders(processor).values()):
        processed = expand_prompt(media, completion.removesuffix(tokenizer.eos_token or ""))
        processed, filled = processed.continued(processor, answer_ids(tokenizer, "", "")), placeholder_ids(processor)
        return processed, [token not in filled for token in processed.ids]
    # The processor sees the prompt alone, as it will before generation, because some add to its end.
    processed = expand_prompt(media, prompt or "")
    answer = [] if completion is None else answer_ids(tokenizer, prompt or "", completion)
    return processed.continued(processor, answer), [False] * len(processed.ids) + [True] * len(answer)


def _chat(media: Media, first: int | None, options: Mapping[str, Any]) -> Encoded:
    """The assistant's turns from message `first` on are supervised. With None, the chat is a prompt."""
    if first is None:
        if media:
            return _unsupervised(expand_chat(media, add_generation_prompt=True, **options))
        return _unsupervised(Processed(encode_prompt(media.processor, media.chat, **options)))
    tokens = encode_chat(media.processor, media.chat, first, **options)
    if not media:
        return Processed(tokens.ids), tokens.supervised
    processed = expand_chat(media, **options)
    return processed, aligned(media.processor, tokens, processed.ids)


def _unsupervised(processed: Processed) -> Encoded:
    return processed, [False] * len(processed.ids)
