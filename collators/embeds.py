"""Rows whose prompts hold vectors, text or both."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import compress
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from ..errors import DataError, SettingError
from ..losses.term import IGNORE_INDEX
from .columns import RowError, collate_column, columns_of, pad
from .slots import BARE, ORDER, collate_slot, marker, split_at_markers
from .text import encode_completion, render_chat, token_ids

_PROMPT_COLUMNS = ("prompt", BARE, "completion")
# What a batch may hold besides its slots, with a meaning of its own.
_RESERVED = {
    *("prompt", "completion", "prompt_ids", "prompt_mask", ORDER, "labels", "truncated"),
    *("input_ids", "inputs_embeds", "attention_mask", "sample_weight", "token_weights"),
}


@dataclass
class EmbedsCollator:
    """Batches rows that hold `prompt_embeds`, a `prompt` or both, and perhaps a `completion`.

    `prompt_embeds` is one vector or an `(n, d)` array, `prompt` is text or a chat, and `completion` is text, a chat
    message or token ids. The vectors go where the prompt says `<embeds>`, otherwise in front of it. Where it
    says `<embeds:name>` go those of the column `name`, which may also hold pictures. A batch has:

    - `prompt_ids` and `prompt_mask`, `(B, P)`: the prompt's text, left-padded.
    - `prompt_embeds`, `(B, n, d)`, and `prompt_embeds_mask`, `(B, n)`: its vectors, right-padded with zeros.
    - `prompt_embeds_position`, `(B,)`: how many of the row's tokens come before the vectors.
    - `name`, `name_mask` and `name_position`, likewise, for each name in a marker. Pictures are `(B, n, C, H, W)`.
    - `prompt_slots`, if there is such a name: each row's names in order, with `prompt_embeds` among them.
    - `labels`, `(B, L)`, if the rows have completions: their tokens and an EOS, right-padded with -100.
    - Every other column: numbers as a padded tensor, anything else as a list.

    Args:
        tokenizer: The language model's tokenizer.
        width: The width that the vectors must have, or a dict of them by name. By default, that of most rows.
        max_length: Longer completions lose their end. If any did, the column `truncated` says which.
    """

    tokenizer: Any
    width: int | Mapping[str, int | None] | None = None
    _: KW_ONLY
    max_length: int | None = None

    def __post_init__(self) -> None:
        self.tokenizer = getattr(self.tokenizer, "tokenizer", self.tokenizer)
        if self.tokenizer is None:
            raise SettingError("Embedding prompts need the language model's tokenizer. Pass it as `processing_class`.")
        opening = self.tokenizer("a")["input_ids"][:1]
        self._bos = opening if opening == [self.tokenizer.bos_token_id] else []

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise RowError(f"is a {type(row).__name__}, but must be a dict of {', '.join(_PROMPT_COLUMNS)}.", index)
        ids, places = zip(*(self._prompt(row, index) for index, row in enumerate(rows)), strict=True)
        slots = _slot_names(rows, places)
        taken = {*_PROMPT_COLUMNS, *slots}
        others = [{name: value for name, value in row.items() if name not in taken} for row in rows]
        batch: dict[str, Any] = {name: collate_column(name, values) for name, values in columns_of(others).items()}
        batch["prompt_ids"] = pad(ids, side="left")
        batch["prompt_mask"] = pad([torch.ones_like(row) for row in ids], side="left")
        for name in slots:
            width = self.width.get(name) if isinstance(self.width, Mapping) else self.width
            batch |= collate_slot(name, [row.get(name) for row in rows], width)
            batch[f"{name}_position"] = torch.tensor([own.get(name, 0) for own in places])
        if len(slots) > 1:
            batch[ORDER] = [list(own) for own in places]
        if any(row.get("completion") is not None for row in rows):
            completions = [self._completion(row, index) for index, row in enumerate(rows)]
            batch["labels"] = pad([torch.tensor(ids, dtype=torch.long) for ids in completions], IGNORE_INDEX)
            if self.max_length is not None and batch["labels"].shape[1] > self.max_length:
                batch["truncated"] = torch.tensor([len(ids) > self.max_length for ids in completions])
                for name in {"labels", "token_weights"} & batch.keys():
                    batch[name] = batch[name][:, : self.max_length]
        return batch

    def _prompt(self, row: Mapping[str, Any], index: int) -> tuple[Tensor, dict[str, int]]:
        """The prompt's tokens, and for each of its slots in order, how many of them come before it."""
        prompt = row.get("prompt")
        if isinstance(prompt, str | None):
            text, opening = prompt or "", self._bos
        elif _is_chat(prompt):
            text, opening = self._render(prompt, index, add_generation_prompt=True), []
        else:
            raise RowError(f"has the prompt {prompt!r:.60}, which must be text or a list of chat messages.", index)

        pieces, names = split_at_markers(text)
        ids, places = opening + token_ids(self.tokenizer, pieces[0], add_special_tokens=False), {}
        if BARE not in names:
            # A BOS has to stay first, whether the tokenizer or a chat template writes it.
            places[BARE] = int(ids[:1] == [self.tokenizer.bos_token_id])
        for name, piece in zip(names, pieces[1:], strict=True):
            if name in places:
                raise RowError(
                    f"has {marker(name)} {names.count(name)} times in its prompt. Keep one, or give each place a "
                    "column of its own, as in <embeds:before> and <embeds:after>.",
                    index,
                )
            places[name] = len(ids)
            ids += token_ids(self.tokenizer, piece, add_special_tokens=False)
        return torch.tensor(ids, dtype=torch.long), places

    def _completion(self, row: Mapping[str, Any], index: int) -> list[int]:
        prompt, completion = row.get("prompt"), row.get("completion")
        if isinstance(completion, np.ndarray | Tensor):
            completion = (completion[0] if completion.ndim == 2 and len(completion) == 1 else completion).tolist()
        if isinstance(completion, list) and completion and all(type(token) is int for token in completion):
            return completion
        if isinstance(completion, str) and not _is_chat(prompt):
            # Some tokenizers write a word differently at the start of a text.
            ids, supervised = encode_completion(self.tokenizer, split_at_markers(prompt or "")[0][-1], completion)
            return list(compress(ids, supervised))
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        if not (
            _is_chat(prompt) and _is_chat(completion) and [turn.get("role") for turn in completion] == ["assistant"]
        ):
            raise RowError(
                f"has the completion {completion!r:.60}, which must be text, token ids or, after a chat, one message "
                "of the assistant's.",
                index,
            )
        opening = self._render(prompt, index, add_generation_prompt=True)
        whole = self._render([*prompt, *completion], index)
        if not whole.startswith(opening):
            raise RowError(
                "has a prompt that the chat template writes differently once the answer follows. Apply the template "
                "yourself, and give the prompt and the completion as text.",
                index,
            )
        # Generation stops at the end-of-turn token, so the line break after it is never the model's to write.
        return token_ids(self.tokenizer, whole[len(opening) :].rstrip("\n"), add_special_tokens=False)

    def _render(self, messages: Any, index: int, add_generation_prompt: bool = False) -> str:
        try:
            return render_chat(self.tokenizer, messages, add_generation_prompt=add_generation_prompt)
        except DataError as error:
            raise RowError(f"is a chat. {error}", index) from None


def _is_chat(value: object) -> TypeGuard[list[Mapping[str, Any]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(message, Mapping) for message in value)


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
