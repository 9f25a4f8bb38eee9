"""Rows whose prompts hold vectors, text or both."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from ..errors import SettingError
from ..losses.term import IGNORE_INDEX
from .columns import RowError, collate_column, columns_of, in_row, pad
from .media import is_processor, require_plain_answer, tokenizer_of
from .media_tensors import join_parts, take_parts
from .slots import BARE, ORDER, collate_slot, marker
from .slotted_text import SlottedPrompt, as_prompt_and_completion, encode_answer, encode_slotted, ready_prompt, slots_in
from .text import TEMPLATE_COLUMNS, token_ids

WHOLE_COMPLETION = "trainersmith.completion"
"""Like `labels`, but with the tokens that aren't supervised too. A batch has it only if there are any."""

_PROMPT_COLUMNS = ("prompt", BARE, "completion")
# What a batch may hold besides its slots, with a meaning of its own.
_RESERVED = {
    *("prompt", "completion", "prompt_ids", "prompt_mask", ORDER, "labels", "truncated"),
    *("input_ids", "inputs_embeds", "attention_mask", "sample_weight", "token_weights", "messages", *TEMPLATE_COLUMNS),
}


@dataclass
class EmbedsCollator:
    """Batches rows that hold `prompt_embeds`, a `prompt` or both, and perhaps a `completion`.

    `prompt_embeds` is one vector or an `(n, d)` array, `prompt` is text or a chat, and `completion` is text, chat
    messages or token ids. The vectors go where the prompt says `<embeds>`, otherwise in front of it. `<embeds:name>`
    places the column `name`, which may also hold pictures. A batch has:

    - `prompt_ids` and `prompt_mask`, `(B, P)`: the prompt's text, left-padded.
    - `prompt_embeds`, `(B, n, d)`, and `prompt_embeds_mask`, `(B, n)`: its vectors, right-padded with zeros.
    - `prompt_embeds_position`, `(B,)`: how many of the row's tokens come before the vectors.
    - `name`, `name_mask` and `name_position`, likewise, for each name in a marker. Pictures are `(B, n, C, H, W)`.
    - `prompt_slots`, if there is such a name: each row's names in order, with `prompt_embeds` among them.
    - `labels`, `(B, L)`, if the rows have completions: their tokens and an EOS, right-padded with -100.
    - What a processor makes of any `image`, `images` or `audio` that no marker names, such as `pixel_values`.
    - Every other column: numbers as a padded tensor, anything else as a list.

    Args:
        tokenizer: The language model's tokenizer or processor.
        width: The width that the vectors must have, or a dict of them by name. By default, that of most rows.
        max_length: Longer completions lose their end. If any did, the column `truncated` says which.
    """

    tokenizer: Any
    width: int | Mapping[str, int | None] | None = None
    _: KW_ONLY
    max_length: int | None = None
    _takes_media: bool | None = field(default=None, init=False, repr=False)
    """Whether the language model reads images or sounds by itself. None if that isn't known."""

    def __post_init__(self) -> None:
        self._processing_class, self.tokenizer = self.tokenizer, tokenizer_of(self.tokenizer)
        self.tokenizer = getattr(self.tokenizer, "tokenizer", self.tokenizer)
        if self.tokenizer is None:
            raise SettingError("Embedding prompts need the language model's tokenizer. Pass it as `processing_class`.")
        if not is_processor(self._processing_class):
            self._processing_class = self.tokenizer
        opening = token_ids(self.tokenizer, "a")[:1]
        self._bos = opening if opening == [self.tokenizer.bos_token_id] else []

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise RowError(f"is a {type(row).__name__}, but must be a dict of {', '.join(_PROMPT_COLUMNS)}.", index)
        rows = [as_prompt_and_completion(row) for row in rows]
        # A column that is some row's slot is never the language model's own image.
        named = {name for row in rows for name in slots_in(row)} - _RESERVED
        named |= {*(self.width if isinstance(self.width, Mapping) else ())}
        others = [{name: value for name, value in row.items() if name not in named} for row in rows]
        takes_media = is_processor(self._processing_class) if self._takes_media is None else self._takes_media
        parts = take_parts(others, self._processing_class, True) if takes_media else [{} for _ in rows]
        prompts = []
        for index, (row, part) in enumerate(zip(others, parts, strict=True)):
            with in_row(index):
                prompts.append(self._prompt(row, takes_media, is_ready=bool(part)))
            part |= prompts[-1].tokens.parts

        slots = _slot_names(rows, [prompt.places for prompt in prompts])
        taken = {*_PROMPT_COLUMNS, *slots, *(name for part in parts for name in part)}
        columns = columns_of([{name: value for name, value in row.items() if name not in taken} for row in rows])
        batch: dict[str, Any] = {name: collate_column(name, values) for name, values in columns.items()}
        batch |= _text_columns(prompts) | join_parts(parts)
        for name in slots:
            width = self.width.get(name) if isinstance(self.width, Mapping) else self.width
            batch |= collate_slot(name, [row.get(name) for row in rows], width)
            batch[f"{name}_position"] = torch.tensor([prompt.places.get(name, 0) for prompt in prompts])
        if len(slots) > 1:
            batch[ORDER] = [list(prompt.places) for prompt in prompts]
        if any(row.get("completion") is not None for row in rows):
            batch |= self._completions(rows, takes_media)
            self._cut(batch, torch.tensor([prompt.is_cut for prompt in prompts]))
        return batch

    def _prompt(self, row: Mapping[str, Any], takes_media: bool, is_ready: bool) -> SlottedPrompt:
        is_tokenized = takes_media and row.get("input_ids") is not None and "labels" not in row
        if is_tokenized and (not row.get("prompt") or (is_ready and not slots_in(row))):
            return ready_prompt(self.tokenizer, row)
        reads_media = takes_media and not is_ready and is_processor(self._processing_class)
        return encode_slotted(self._processing_class, row, reads_media, self._bos)

    def _completions(self, rows: Sequence[Mapping[str, Any]], takes_media: bool) -> dict[str, Any]:
        answers = []
        for index, row in enumerate(rows):
            with in_row(index):
                answers.append(encode_answer(self._processing_class, row))
                require_plain_answer(self._processing_class, answers[-1].ids if takes_media else ())
        whole = pad([torch.tensor(answer.ids, dtype=torch.long) for answer in answers], IGNORE_INDEX)
        supervised = pad([torch.tensor(answer.supervised, dtype=torch.bool) for answer in answers])
        labels = whole.masked_fill(~supervised, IGNORE_INDEX)
        return {"labels": labels} | ({} if torch.equal(labels, whole) else {WHOLE_COMPLETION: whole})

    def _cut(self, batch: dict[str, Any], truncated: torch.Tensor) -> None:
        if self.max_length is not None and batch["labels"].shape[1] > self.max_length:
            truncated = truncated | (batch["labels"][:, self.max_length :] != IGNORE_INDEX).any(dim=1)
            for name in {"labels", "token_weights", WHOLE_COMPLETION} & batch.keys():
                batch[name] = batch[name][:, : self.max_length]
        if truncated.any():
            batch["truncated"] = truncated


def _text_columns(prompts: Sequence[SlottedPrompt]) -> dict[str, torch.Tensor]:
    """The prompts' tokens and what a processor says of each, padded on the left. In a row without images that is 0."""
    ids = [torch.tensor(prompt.tokens.ids, dtype=torch.long) for prompt in prompts]
    columns = {"prompt_ids": ids, "prompt_mask": [torch.ones_like(row) for row in ids]}
    given = [prompt.tokens.per_token for prompt in prompts]
    for name, like in {name: values for own in given for name, values in own.items()}.items():
        pairs = zip(given, ids, strict=True)
        columns[name] = [own.get(name, like.new_zeros(len(row), *like.shape[1:])) for own, row in pairs]
    return {name: pad(values, side="left") for name, values in columns.items()}


def _slot_names(rows: Sequence[Mapping[str, Any]], places: Sequence[Mapping[str, int]]) -> list[str]:
    """The slots of all rows. Each takes three names in the batch, which must be free."""
    first_row = {BARE: 0}
    for index, own in enumerate(places):
        for name in own:
            first_row.setdefault(name, index)
    columns = {name for row in rows for name in row}
    for name, index in list(first_row.items())[1:]:
        clashes = {name} & _RESERVED | {f"{name}_mask", f"{name}_position"} & {*_RESERVED, *columns, *first_row}
        if clashes or name in (f"{BARE}_mask", f"{BARE}_position"):
            raise RowError(
                f"has {marker(name)}, which needs the name {min(clashes, default=name)!r} in the batch, but that is "
                "taken. Rename the slot and its column.",
                index,
            )
    return list(first_row)
