"""The collator for encoder-decoder models."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import WhisperTokenizer

from ..errors import DataError
from ..losses.term import IGNORE_INDEX
from .audio import extract
from .columns import RowError, as_tensor, collate_column, columns_of, in_row, pad
from .media import (
    MEDIA_COLUMNS,
    PER_TOKEN,
    Media,
    columns_read,
    is_processor,
    placeholders,
    reader_of,
    require_filled,
    require_whole_media,
    tokenizer_of,
)
from .media_tensors import Parts, fill_per_token, join_parts, take_parts
from .text import (
    ASSISTANT_ROLES,
    assistant_spans,
    encode_prompt,
    expand_chat,
    is_chat,
    target_ids,
    template_options,
    token_ids,
    with_standard_chats,
)

SOURCE_COLUMNS = ("prompt", "source", "text")
TARGET_COLUMNS = ("completion", "target")
FEATURE_COLUMNS = {"input_features": 2, "input_values": 1, "pixel_values": 3, "flattened_patches": 2}
"""What an encoder reads in place of token ids, and how many dimensions one row of it has."""
# Columns with a value for each token of one side, which are cut with it.
_OF_SOURCE = ("input_ids", *PER_TOKEN)
_OF_TARGET = ("labels", "decoder_input_ids", "decoder_attention_mask", "token_weights")
_ID_COLUMNS = ("input_ids", "labels", *TARGET_COLUMNS)


@dataclass
class EncoderDecoderCollator:
    """Makes right-padded `input_ids`, `attention_mask` and `labels`, and keeps the other columns.

    The source is `input_ids`, or text in `prompt`, `source` or `text`. The target is `labels`, which are used as they
    are, or text in `completion` or `target`, which gets one EOS. If any row was cut, the column `truncated` says which.

    A processor also reads `audio`, `image` or `images`, as the source or beside it, and a row may hold its output, such
    as `input_features`. Where those are the whole source, the batch has no `input_ids`, an `attention_mask` is the
    features' own, and `text` may be the target.

    Args:
        tokenizer: A tokenizer or a processor. Needed unless the rows are token ids or features.
        target_tokenizer: For a decoder with a vocabulary of its own. By default, `tokenizer`.
        max_length: Longer sources lose their end, except for a closing special token.
        max_target_length: Longer targets lose their end.
        eos_token_id: What ends a target. By default, the EOS of the target's tokenizer.
        decoder_start_token_id: Beside features, a target that opens with this token loses it, as the decoder is given
            it anyway. By default, Whisper's.
    """

    tokenizer: Any = None
    _: KW_ONLY
    target_tokenizer: Any = None
    max_length: int | None = None
    max_target_length: int | None = None
    eos_token_id: int | None = None
    decoder_start_token_id: int | None = None
    _joins_media: bool | None = field(default=None, init=False, repr=False)

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        given, read = [_as_mapping(row) for row in rows], columns_read(self.tokenizer)
        raw = columns_of([{name: row.get(name) for name in read} for row in given])
        has_text = any("input_ids" in row or self._source_column(row) for row in given)
        parts = take_parts(given, self.tokenizer, self._joins_media) if has_text else [{} for _ in given]
        encoded, truncated = [], []
        for place, (row, part) in enumerate(zip(given, parts, strict=True)):
            with in_row(place):
                targets = (*TARGET_COLUMNS, "text") if self._is_transcribed(row) else TARGET_COLUMNS
                source, cut_sound = self._with_source(row, part)
                encoded.append(self._with_target({name: source[name] for name in source if name not in read}, targets))
                truncated.append(self._cut(encoded[-1]) or cut_sound)
        for name, what in (("labels", "a target"), ("input_ids", "text in their source")):
            if len({name in row for row in encoded}) > 1:
                lacking = next(row for row in encoded if name not in row)
                raise DataError(f"Other rows have {what}, but this one has none: {lacking!r:.120}. Remove it.")
        fill_per_token(encoded)
        masks = _source_masks(encoded)
        fills = {"input_ids": getattr(tokenizer_of(self.tokenizer), "pad_token_id", None) or 0, "labels": IGNORE_INDEX}
        batch = {name: collate_column(name, values, fills.get(name, 0)) for name, values in columns_of(encoded).items()}
        if masks:
            batch["attention_mask"] = pad(masks)
        if any(truncated):
            batch["truncated"] = torch.tensor(truncated)
        return batch | raw | join_parts(parts)

    # ---- The source ----

    def _source_column(self, row: Mapping[str, Any]) -> str | None:
        names = [name for name in (*SOURCE_COLUMNS, "messages") if name in row]
        if row.keys() & {*FEATURE_COLUMNS, *columns_read(self.tokenizer)}:
            # Data sets of speech or pictures keep the transcript in `text`, and often their origin in `source`.
            takes_text = placeholders(self.tokenizer) or not columns_read(self.tokenizer)
            is_transcript = row.keys() & {"audio", "input_features", "input_values"} and not row.keys() & set(
                TARGET_COLUMNS
            )
            unread = {"source": not takes_text, "text": not takes_text or is_transcript}
            names = [name for name in names if not unread.get(name) and not _is_blank(row[name])]
        return next(iter(names), None)

    def _with_source(self, row: dict[str, Any], parts: Parts) -> tuple[dict[str, Any], bool]:
        """The row with token ids or features, and whether a sound lost its end. Tensors beside text join `parts`."""
        if "input_ids" in row:
            if not parts:
                require_filled(self.tokenizer, row, ())
            return _unpadded(row), False
        column, chats = self._source_column(row), with_standard_chats(row)
        source = chats[column] if column else None
        if column == "messages" and is_chat(source) and source[-1]["role"] in ASSISTANT_ROLES:
            source, row = source[:-1], {"completion": source[-1:], **row}
        if not (source is None or isinstance(source, str) or is_chat(source)):
            raise DataError(f"The column {column!r} must hold text, but a row has {source!r:.80}.")
        is_processed = bool(parts or row.keys() & FEATURE_COLUMNS.keys())
        if media := Media(self.tokenizer, row, source if is_chat(source) else (), is_processed):
            return row | self._processed(media, source, row, parts), media.is_cut
        if source is None:
            return _with_features(row), False
        if (tokenizer := tokenizer_of(self.tokenizer)) is None:
            raise DataError("The sources are text, so pass a tokenizer as processing_class.")
        if isinstance(source, str):
            ids = token_ids(tokenizer, source)
        else:
            ids = encode_prompt(self.tokenizer, source, **template_options(row))
        return _unpadded({name: row[name] for name in row if name != "attention_mask"} | {"input_ids": ids}), False

    def _processed(self, media: Media, source: Any, row: Mapping[str, Any], parts: Parts) -> dict[str, Any]:
        if source is None and not placeholders(self.tokenizer):
            if len(media.images) + len(media.sounds) > 1:
                raise RowError("has several images or sounds, but the encoder reads one. Make a row of each.")
            if media.images:
                return {name: values[0] for name, values in media.outputs(None).items()}
            extractor = reader_of(self.tokenizer, "audio")
            features, mask = extract(extractor, media.sounds[0])
            return {extractor.model_input_names[0]: features} | (
                {} if mask is None else {"attention_mask": mask.long()}
            )
        if not is_processor(self.tokenizer):
            raise RowError("has text beside an image or a sound, so pass the model's processor as processing_class.")
        if is_chat(source):
            processed = expand_chat(media, add_generation_prompt=True, **template_options(row))
        else:
            processed = media.expand(media.placed_in(source or ""), add_special_tokens=True)
        parts |= processed.parts
        return {"input_ids": torch.tensor(processed.ids), **processed.per_token}

    # ---- The target ----

    def _is_transcribed(self, row: Mapping[str, Any]) -> bool:
        """Whether `text` is the target, which it is beside an image or a sound unless it is the source."""
        has_media = row.keys() & {*FEATURE_COLUMNS, *columns_read(self.tokenizer)}
        return bool(has_media) and "input_ids" not in row and self._source_column(row) != "text"

    def _with_target(self, row: dict[str, Any], columns: Sequence[str]) -> dict[str, Any]:
        row |= {name: _sequence(name, row[name]) for name in _OF_TARGET if name in row}
        if "labels" not in row and (column := next((name for name in columns if name in row), None)):
            target = self._reply(row, column) if is_chat(row[column]) else row[column]
            row["labels"] = self._target(target) if isinstance(target, str) else _sequence(column, target)
        if "input_ids" not in row and "decoder_input_ids" not in row and self._opens_with_start(row.get("labels", ())):
            length = len(row["labels"])
            row |= {name: row[name][1:] for name in _OF_TARGET if name in row and len(row[name]) == length}
        if "labels" in row and "token_weights" in row and len(row["token_weights"]) != len(row["labels"]):
            raise DataError(
                f"'token_weights' needs one number for each of the target's {len(row['labels'])} tokens, any added EOS "
                f"included, in the row {row!r:.120}."
            )
        return row

    @property
    def _target_tokenizer(self) -> Any:
        return tokenizer_of(self.tokenizer) if self.target_tokenizer is None else self.target_tokenizer

    def _reply(self, row: Mapping[str, Any], column: str) -> str:
        """A target that is a chat, as the template writes it after the source."""
        chats = with_standard_chats(row)
        prompt = next((chats[name] for name in SOURCE_COLUMNS if is_chat(chats.get(name))), None)
        if prompt is None and is_chat(chats.get("messages")):
            prompt = chats["messages"][:-1]
        if prompt is None:
            raise DataError(f"The column {column!r} holds a chat, but the row's source doesn't. Give both as text.")
        text, spans = assistant_spans(self.tokenizer, [*prompt, *chats[column]], len(prompt), **template_options(row))
        return text[spans[0][0] : spans[-1][1]] if spans else ""

    def _target(self, text: str) -> Tensor:
        if (tokenizer := self._target_tokenizer) is None:
            raise DataError("The targets are text, so pass a tokenizer as processing_class or target_tokenizer.")
        eos = tokenizer.eos_token_id if self.eos_token_id is None else self.eos_token_id
        return torch.tensor(target_ids(tokenizer, text, eos), dtype=torch.long)

    def _opens_with_start(self, labels: Any) -> bool:
        start, tokenizer = self.decoder_start_token_id, self._target_tokenizer
        if start is None and isinstance(tokenizer, WhisperTokenizer):
            start = tokenizer.prefix_tokens[0]
        return len(labels) > 1 and int(labels[0]) == start

    def _cut(self, row: dict[str, Any]) -> bool:
        """Shorten the row in place, and say whether it was too long."""
        cut = False
        if self.max_length is not None and len(ids := row.get("input_ids", ())) > self.max_length:
            # The encoder has always seen its closing token. A cut target keeps none, as it didn't end there.
            closes = int(ids[-1]) in getattr(tokenizer_of(self.tokenizer), "all_special_ids", ())
            require_whole_media(self.tokenizer, ids.tolist(), self.max_length - closes)
            kept = [*range(self.max_length - 1), len(ids) - 1 if closes else self.max_length - 1]
            row |= {name: row[name][kept] for name in _OF_SOURCE if name in row}
            cut = True
        if self.max_target_length is not None and len(row.get("labels", ())) > self.max_target_length:
            row |= {name: row[name][: self.max_target_length] for name in _OF_TARGET if name in row}
            cut = True
        return cut


def _as_mapping(given: Any) -> dict[str, Any]:
    if isinstance(given, str):
        return {"prompt": given}
    if not isinstance(given, Mapping):
        raise DataError(f"A row is a {type(given).__name__}. Give dicts with 'prompt' and 'completion'.")
    row = {name: value for name, value in given.items() if value is not None}
    return {"messages": row["conversations"], **row} if is_chat(row.get("conversations")) else row


def _is_blank(value: Any) -> bool:
    return isinstance(value, str | list) and not value


def _unpadded(row: dict[str, Any]) -> dict[str, Any]:
    row |= {name: _sequence(name, row[name]) for name in (*_OF_SOURCE, "attention_mask") if name in row}
    if "attention_mask" in row:
        real = row.pop("attention_mask") != 0
        if len(real) != len(row["input_ids"]):
            raise DataError(f"A row has {len(row['input_ids'])} input_ids, but an attention_mask of {len(real)}.")
        row |= {name: row[name][real] for name in _OF_SOURCE if name in row}
    if not len(row["input_ids"]):
        raise DataError(f"A row's source has no tokens: {row!r:.120}. Remove it.")
    return row


def _with_features(row: dict[str, Any]) -> dict[str, Any]:
    """The row with its features and their mask as tensors, without a batch dimension."""
    if not row.keys() & FEATURE_COLUMNS.keys():
        advice = (
            "Pass the model's processor as processing_class, or give" if row.keys() & {*MEDIA_COLUMNS} else "It needs"
        )
        raise DataError(
            f"A row has only {', '.join(map(repr, row)) or 'empty columns'}. {advice} 'prompt' and 'completion', "
            "'source' and 'target', or 'input_ids' and 'labels': rename a column."
        )
    for name in row.keys() & FEATURE_COLUMNS.keys():
        if (values := as_tensor(row[name])) is None or not values.ndim:
            raise DataError(f"The column {name!r} must hold an array of numbers, but a row has {row[name]!r:.80}.")
        row[name] = values[0] if values.ndim > FEATURE_COLUMNS[name] and len(values) == 1 else values
    return row | {name: _sequence(name, row[name]) for name in ("attention_mask",) if name in row}


def _source_masks(rows: Sequence[Mapping[str, Any]]) -> list[Tensor]:
    """Each row's mask. Features get one only if some came with one, or if they have to be padded in time."""
    name = next(name for name in ("input_ids", *FEATURE_COLUMNS, None) if name is None or name in rows[0])
    if name is None or name == "pixel_values":
        return []
    if any(name not in row for row in rows):
        raise DataError(f"Some rows have {name!r}, and others another kind of source. Give them all the same kind.")
    is_uneven = len({len(row[name]) for row in rows}) > 1
    if not (name == "input_ids" or is_uneven or any("attention_mask" in row for row in rows)):
        return []
    return [row.get("attention_mask", torch.ones(len(row[name]), dtype=torch.long)) for row in rows]


def _sequence(name: str, value: Any) -> Tensor:
    """One value a token, from a list or from a tokenizer's `(1, L)` output."""
    tensor, is_weights = as_tensor(value), name == "token_weights"
    is_flat = tensor is not None and tensor.ndim and tensor.numel() == tensor.shape[-1]
    if tensor is None or not is_flat or (tensor.numel() and tensor.is_floating_point() and name in _ID_COLUMNS):
        raise DataError(f"The column {name!r} must hold one number for each token, but a row has {value!r:.80}.")
    return tensor.flatten().to(torch.float32 if is_weights else torch.long)
