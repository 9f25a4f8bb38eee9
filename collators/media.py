"""The images and sounds in a row, and what a processor makes of them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import ImageProcessingMixin, ProcessorMixin, SequenceFeatureExtractor

from ..errors import DataError
from .audio import read_waveform
from .columns import RowError, as_tensor
from .images import read_pixels, to_pil

Chat = Sequence[Mapping[str, Any]]

_COLUMNS = {"image": ("image", "images"), "audio": ("audio",)}
MEDIA_COLUMNS = (*_COLUMNS["image"], *_COLUMNS["audio"])

PER_TOKEN = ("token_type_ids", "mm_token_type_ids", "cross_attention_mask", "image_embeds_position_mask")
"""What processors give for each token, beside its id."""


def is_processor(processing_class: Any) -> bool:
    return isinstance(processing_class, ProcessorMixin)


def tokenizer_of(processing_class: Any) -> Any:
    """The part that reads text, or None."""
    if isinstance(processing_class, ProcessorMixin | ImageProcessingMixin | SequenceFeatureExtractor):
        return getattr(processing_class, "tokenizer", None)
    return processing_class


def reader_of(processing_class: Any, kind: str) -> Any:
    """The part that reads the `kind` "image" or "audio", or None."""
    names = ("image_processor",) if kind == "image" else ("audio_processor", "feature_extractor")
    if is_processor(processing_class):
        return next((part for name in names if (part := getattr(processing_class, name, None)) is not None), None)
    is_reader = isinstance(processing_class, ImageProcessingMixin if kind == "image" else SequenceFeatureExtractor)
    return processing_class if is_reader else None


def columns_read(processing_class: Any) -> list[str]:
    """Those of `MEDIA_COLUMNS` that it reads. The others are ordinary columns."""
    return [name for kind, names in _COLUMNS.items() if reader_of(processing_class, kind) is not None for name in names]


def placeholders(processing_class: Any) -> dict[str, str]:
    """For each kind, the token that stands for one image or sound in a text."""
    tokens = {kind: getattr(processing_class, f"{kind}_token", None) for kind in _COLUMNS}
    return {kind: str(token) for kind, token in tokens.items() if token and is_processor(processing_class)}


def placeholder_ids(processing_class: Any) -> set[int]:
    """The placeholders, and the tokens that they expand to for the model to fill."""
    if not (tokens := placeholders(processing_class)):
        return set()
    ids = processing_class.tokenizer.convert_tokens_to_ids(list(tokens.values()))
    ids += [each for kind in (*tokens, "video") for each in getattr(processing_class, f"{kind}_token_ids")]
    return set(ids) - {None, processing_class.tokenizer.unk_token_id}


def as_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    """The message with its text as a list of parts, which is how a processor's template reads it."""
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else dict(message)


def with_media(processor: Any, messages: Chat, row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The chat with a part for each of the row's images and sounds, placed as TRL places them.

    They fill the chat's empty parts, such as `{"type": "image"}`. Without any, they open the first user message that
    is plain text, unless the text names their placeholder itself.
    """
    chat = [dict(message) for message in messages]
    users = sorted((turn for turn in chat if turn["role"] == "user"), key=lambda turn: not _is_text(turn))
    for kind, values in reversed(_values(processor, row).items()):
        empty = [part for part in _parts(chat, kind) if _payload(part) is None]
        if values and not empty and users and not _names_placeholder(processor, chat, kind):
            users[0]["content"] = [*({"type": kind, kind: each} for each in values), *as_parts(users[0])["content"]]
        elif empty and len(empty) != len(values):
            raise RowError(
                f"has {len(empty)} empty {kind} part(s) in its chat, but {len(values)} in "
                f"{' or '.join(map(repr, _COLUMNS[kind]))}. Give one for each."
            )
        elif empty:
            remaining = iter(values)
            for turn in (turn for turn in chat if isinstance(turn.get("content"), list)):
                turn["content"] = [
                    {**part, kind: next(remaining)} if _is_part(part, kind) and _payload(part) is None else part
                    for part in turn["content"]
                ]
    return chat


@dataclass
class Processed:
    """What a processor made of one row.

    Attributes:
        per_token: Those of `PER_TOKEN` that it gave, each `(L, ...)`.
        parts: Its other outputs, in the model's layout for a batch of this row alone.
        is_cut: Whether a sound lost its end.
    """

    ids: list[int]
    per_token: dict[str, Tensor] = field(default_factory=dict)
    parts: dict[str, Tensor] = field(default_factory=dict)
    is_cut: bool = False

    def continued(self, processor: Any, ids: Sequence[int]) -> "Processed":
        """The same, followed by the tokens of an answer."""
        require_plain_answer(processor, ids)
        per_token = {}
        for name, values in self.per_token.items():
            # Later tokens go on seeing the same images. A suffix is marked, or it would be read in both directions.
            fill = values[-1] if values.ndim > 1 else values.new_tensor(int(_takes_suffix(processor)))
            per_token[name] = torch.cat([values, fill.expand(len(ids), *fill.shape)])
        return replace(self, ids=[*self.ids, *ids], per_token=per_token)

    def first(self, length: int | None) -> "Processed":
        per_token = {name: values[:length] for name, values in self.per_token.items()}
        return replace(self, ids=self.ids[:length], per_token=per_token)


class Media:
    """A row's images and sounds, decoded, in the order of its chat if it has one.

    Args:
        is_processed: The row came with a processor's tensors, so there is nothing to read.

    Attributes:
        chat: The chat, with a part for each of them.
    """

    def __init__(self, processor: Any, row: Mapping[str, Any], chat: Chat = (), is_processed: bool = False) -> None:
        self.processor, self.chat = processor, chat if is_processed else with_media(processor, chat, row)
        values = {} if is_processed else _values(processor, row)
        for kind in () if is_processed else _COLUMNS:
            if inline := [each for part in _parts(self.chat, kind) if (each := _payload(part)) is not None]:
                if kind not in values:
                    raise RowError(
                        f"has an {kind} part in its chat. Pass a processor that reads it as processing_class."
                    )
                values[kind] = inline
        self.images = [_read("an image", _image, value) for value in values.get("image", ())]
        extractor, rate = reader_of(processor, "audio"), row.get("sampling_rate")
        self.sounds = [_read("audio", read_waveform, value, extractor, rate) for value in values.get("audio", ())]
        # Whisper's extractor keeps the first 30 seconds, and says nothing.
        self.is_cut = any(len(sound) > getattr(extractor, "n_samples", len(sound)) for sound in self.sounds)

    def __bool__(self) -> bool:
        return bool(self.images or self.sounds)

    def placed_in(self, text: str) -> str:
        """The text, opened by the placeholders of any kind that it doesn't name."""
        counts = {"image": len(self.images), "audio": len(self.sounds)}
        missing = [kind for kind, token in placeholders(self.processor).items() if counts[kind] and token not in text]
        return "".join(_opening(self.processor, kind, counts[kind]) for kind in missing) + text

    def outputs(self, text: str | None, **options: Any) -> dict[str, Tensor]:
        """The processor's tensors for a batch of this row alone."""
        if text is not None:
            options["text"] = [text]
        if self.images:
            options["images"] = self.images if text is None or not placeholders(self.processor) else [self.images]
        if self.sounds:
            rate = reader_of(self.processor, "audio").sampling_rate
            options |= {"audio": [sound.numpy() for sound in self.sounds], "sampling_rate": rate}
        try:
            outputs = self.processor(**options, return_tensors="pt")
        except ValueError as error:
            raise RowError(f"can't be read by {type(self.processor).__name__}: {error}") from error
        return {name: tensor for name, value in outputs.items() if (tensor := as_tensor(value)) is not None}

    def expand(self, text: str, add_special_tokens: bool) -> Processed:
        """The text's tokens with each placeholder expanded, and the tensors that fill them."""
        outputs = self.outputs(text, add_special_tokens=add_special_tokens)
        if "input_ids" not in outputs or ("labels" in outputs and not _takes_suffix(self.processor)):
            raise RowError(
                f"has a prompt, but {type(self.processor).__name__} puts no text beside an image or a sound. Use "
                "EncoderDecoderTrainer, with rows that have no prompt."
            )
        ids = outputs["input_ids"][0].tolist()
        if self and (wanted := placeholder_ids(self.processor)) and wanted.isdisjoint(ids):
            names = " or ".join(placeholders(self.processor).values())
            raise RowError(f"has an image or a sound, but no place for it. Write {names} in its text.")
        per_token = {name: outputs.pop(name)[0] for name in PER_TOKEN if name in outputs}
        parts = {name: each for name, each in outputs.items() if name not in ("input_ids", "attention_mask", "labels")}
        return Processed(ids, per_token, parts, self.is_cut)


def require_plain_answer(processing_class: Any, ids: Sequence[int]) -> None:
    if not placeholder_ids(processing_class).isdisjoint(ids):
        raise RowError("has a placeholder in its answer. Images and sounds belong in the prompt.")


def require_filled(processor: Any, row: Mapping[str, Any], ids: Sequence[int]) -> None:
    """For a row without a processor's tensors, which a model would run on as if it were text."""
    if any(_values(processor, row).values()):
        raise RowError(
            "has an image or a sound beside token ids, so the processor can't read it. Give the row's text instead, "
            "or all of the processor's outputs."
        )
    if row.keys() & set(MEDIA_COLUMNS) and not placeholder_ids(processor).isdisjoint(ids):
        raise RowError("has a placeholder, but no image or sound to fill it. Give one, or remove the placeholder.")


def require_whole_media(processing_class: Any, ids: Sequence[int], max_length: int | None) -> None:
    """A model can't fill the placeholders that are left with the whole of an image or a sound."""
    if max_length is None or len(ids) <= max_length:
        return
    wanted = placeholder_ids(processing_class)
    if (end := max((place + 1 for place, token in enumerate(ids) if token in wanted), default=0)) > max_length:
        raise RowError(
            f"has an image or a sound that ends at token {end}, but max_length is {max_length}, and neither can be "
            "cut. Raise max_length, or make the images smaller."
        )


def _values(processor: Any, row: Mapping[str, Any]) -> dict[str, list[Any]]:
    """For each kind that the processor reads, what the row's columns hold."""
    return {
        kind: [each for name in names for each in _listed(row.get(name), name)]
        for kind, names in _COLUMNS.items()
        if reader_of(processor, kind) is not None
    }


def _listed(value: Any, column: str) -> list[Any]:
    is_array = isinstance(value, np.ndarray | Tensor)
    if is_array and column == "images" and (value.ndim > 2 or value.dtype == object):
        return list(value)
    if not isinstance(value, list | tuple):
        return [] if value is None else [value]
    # A data set gives one array as nested lists.
    is_one = value and isinstance(value[0], {"image": list, "audio": int | float}.get(column, ()))
    return [value] if is_one else [each for each in value if each is not None]


def _is_text(message: Mapping[str, Any]) -> bool:
    return isinstance(message.get("content"), str)


def _parts(chat: Chat, kind: str) -> list[Mapping[str, Any]]:
    contents = [message["content"] for message in chat if isinstance(message.get("content"), list)]
    return [part for content in contents for part in content if _is_part(part, kind)]


def _is_part(part: Any, kind: str) -> bool:
    return isinstance(part, Mapping) and part.get("type") in (kind, f"{kind}_url")


def _payload(part: Mapping[str, Any]) -> Any:
    keys = ("image", "audio", "path", "url", "image_url")
    value = next((part[key] for key in keys if part.get(key) is not None), None)
    return value["url"] if isinstance(value, Mapping) and "url" in value else value


def _names_placeholder(processor: Any, chat: Chat, kind: str) -> bool:
    token = placeholders(processor).get(kind)
    return token is not None and any(token in part["text"] for part in _parts(list(map(as_parts, chat)), "text"))


def _opening(processor: Any, kind: str, count: int) -> str:
    """What the chat template writes for so many images or sounds, as models want their own marks around each."""
    token, text = placeholders(processor)[kind], {"type": "text", "text": "\ue000"}
    if not processor.chat_template:
        # Such a processor mostly adds them itself. One that doesn't will ask for them.
        return token * count if _takes_suffix(processor) else ""
    plain, filled = (
        processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        for content in ([text], [*[{"type": kind}] * count, text])
    )
    before, _, after = plain.partition(text["text"])
    opening: str = filled.removeprefix(before.rstrip()).removesuffix(after).replace(text["text"], "").lstrip()
    return opening if filled.startswith(before.rstrip()) and token in opening else token * count


def _takes_suffix(processor: Any) -> bool:
    """Whether the model reads its prompt in both directions and only a suffix causally, as PaliGemma does."""
    return "suffix" in inspect.signature(processor.__call__).parameters


def _image(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("http://", "https://", "data:image/")):
        return value  # The processor loads it.
    pixels = read_pixels(value, channels=3)
    if pixels.dtype != np.uint8 and not -1e-3 <= pixels.min() <= pixels.max() <= 1 + 1e-3:
        raise DataError("its floats go beyond [0, 1]. If it is already processed, name the column 'pixel_values'")
    return to_pil(pixels)


def _read(what: str, read: Any, *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except (DataError, OSError, KeyError, ValueError) as error:
        raise RowError(f"has {what} that can't be read: {error}.") from error
