"""The collator for decoder-only language models."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import DataError
from ..losses.term import IGNORE_INDEX
from .columns import RowError, as_tensor, collate_column, columns_of, in_row, pad
from .media import (
    MEDIA_COLUMNS,
    PER_TOKEN,
    Media,
    Processed,
    columns_read,
    is_processor,
    placeholder_ids,
    placeholders,
    require_whole_media,
    tokenizer_of,
    with_media,
)
from .media_tensors import Parts, fill_per_token, join_parts, take_parts
from .pairs import collate_pairs, is_pair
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

# Flags that tokenized rows carry for `generate`. They mean nothing in a batch to train on.
_FLAGS = ("use_cache", "return_dict", "output_attentions", "output_hidden_states")
_SUPERVISION_MASKS = ("completion_mask", "assistant_masks")
_PAIR_MASK = "trainersmith.pair_mask"
_CUT_SOUND = "trainersmith.cut_sound"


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
        encoded, cut_sounds = [], []
        for place, (row, part) in enumerate(zip(rows, parts, strict=True)):
            with in_row(place):
                encoded.append(self._encode(row, part, read))
            cut_sounds.append(encoded[-1].pop(_CUT_SOUND, False))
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
        truncated = torch.tensor(cut_sounds) | (torch.tensor(lengths) > (self.max_length or max(lengths)))
        return batch | {"truncated": truncated} if truncated.any() else batch

    def _pad_token_id(self) -> int:
        ids = (getattr(tokenizer_of(self.tokenizer), name, None) for name in ("pad_token_id", "eos_token_id"))
        return next((each for each in ids if each is not None), 0)

    def _encode(self, given: dict[str, Any], parts: Parts, read: list[str]) -> dict[str, Any]:
        """The row with its tokens and labels. What a processor makes of its images and sounds is added to `parts`."""
        row = {name: value for name, value in given.items() if name not in read}
        if "input_ids" in row:
            row = _unpadded(row, placeholder_ids(self.tokenizer))
        else:
            processed, supervised, is_cut = self._tokenize(with_standard_chats(given), reads_media=not parts)
            parts |= processed.parts
            row |= {"input_ids": torch.tensor(processed.ids, dtype=torch.long), _CUT_SOUND: is_cut}
            row["labels"] = row["input_ids"].masked_fill(~torch.tensor(supervised, dtype=torch.bool), IGNORE_INDEX)
            row |= processed.per_token
        if not len(row["input_ids"]):
            raise DataError(f"A row has no tokens: {_describe(given)}. Remove it.")
        if read and not parts and given.keys() & set(read):
            _require_no_placeholder(self.tokenizer, row["input_ids"].tolist())
        require_whole_media(self.tokenizer, row["input_ids"].tolist(), self.max_length)
        row["labels"][0] = IGNORE_INDEX
        if "token_weights" in row:
            row["token_weights"] = _one_weight_a_token(row)
        return row

    def _tokenize(self, row: Mapping[str, Any], reads_media: bool) -> tuple[Processed, list[bool], bool]:
        """The row's tokens, which of them are supervised, and whether a sound lost its end."""
        has_media = is_processor(self.tokenizer) and reads_media
        if has_media and not {"messages", "prompt", "text"} & row.keys() and Media(self.tokenizer, row):
            row = {**row, "prompt": ""}
        prompt, completion = _prompt_and_completion(row)
        if tokenizer_of(self.tokenizer) is None:
            raise DataError("The rows are text, so pass a tokenizer as processing_class.")
        if isinstance(prompt, str | None):
            media = Media(self.tokenizer, row) if has_media else None
            tokens = _encode_text(self.tokenizer, prompt, completion, media)
        else:
            chat = [*prompt, *(completion or ())]
            chat = with_media(self.tokenizer, chat, row) if has_media else chat
            media = Media(self.tokenizer, row, chat) if has_media else None
            first = None if completion is None else len(prompt)
            tokens = _encode_chat(self.tokenizer, chat, first, media, template_options(row))
        return *tokens, media is not None and media.is_cut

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


def _encode_text(
    processing_class: Any, prompt: str | None, completion: Any, media: Media | None
) -> tuple[Processed, list[bool]]:
    tokenizer = tokenizer_of(processing_class)
    if not media:
        if completion is None:
            ids = encode_prompt(tokenizer, prompt or "")
            return Processed(ids), [False] * len(ids)
        plain = (
            encode_text(tokenizer, completion) if prompt is None else encode_completion(tokenizer, prompt, completion)
        )
        return Processed(plain.ids), plain.supervised
    if prompt is None and any(token in completion for token in placeholders(processing_class).values()):
        processed = expand_prompt(media, completion.removesuffix(tokenizer.eos_token or ""))
        processed = processed.continued(processing_class, answer_ids(tokenizer, "", ""))
        unsupervised = placeholder_ids(processing_class)
        return processed, [token not in unsupervised for token in processed.ids]
    # The processor sees the prompt alone, as it will before generation, because some add to its end.
    processed = expand_prompt(media, prompt or "")
    answer = [] if completion is None else answer_ids(tokenizer, prompt or "", completion)
    return processed.continued(processing_class, answer), [False] * len(processed.ids) + [True] * len(answer)


def _encode_chat(
    processing_class: Any, chat: list[Any], first: int | None, media: Media | None, options: Mapping[str, Any]
) -> tuple[Processed, list[bool]]:
    """The assistant's turns from `first` on are supervised. With None, the chat is a prompt."""
    if first is None:
        if media:
            processed = expand_chat(media, chat, add_generation_prompt=True, **options)
        else:
            processed = Processed(encode_prompt(processing_class, chat, **options))
        return processed, [False] * len(processed.ids)
    plain = encode_chat(processing_class, chat, first, **options)
    if not media:
        return Processed(plain.ids), plain.supervised
    processed = expand_chat(media, chat, **options)
    return processed, aligned(processing_class, plain, processed.ids)


def _require_no_placeholder(processor: Any, ids: list[int]) -> None:
    if not placeholder_ids(processor).isdisjoint(ids):
        raise RowError(
            "has a placeholder, but nothing to fill it. Give its image or sound beside text, or the processor's "
            "tensors beside input_ids."
        )


def _text_or_chat(row: Mapping[str, Any], name: str, chat: bool | None = None) -> Any:
    value = row[name]
    is_messages = is_chat(value) or (isinstance(value, list | tuple) and not value)
    if (is_messages and chat is not False) or (isinstance(value, str) and not chat):
        return value
    wanted = {True: "a list of messages", False: "a string", None: "a string or a list of messages"}[chat]
    raise DataError(f"The column {name!r} must hold {wanted}, but a row has {value!r:.80}.")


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
    if "labels" not in row:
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
    return f"{ {name: value for name, value in row.items() if name not in ('labels', _CUT_SOUND)}!r:.120}"
