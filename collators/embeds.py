"""Rows whose prompts hold vectors, text or both."""

from collections import Counter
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
from .text import encode_completion, render_chat, token_ids

MARKER = "<embeds>"
_PROMPT_COLUMNS = ("prompt", "prompt_embeds", "completion")


@dataclass
class EmbedsCollator:
    """Batches rows that hold `prompt_embeds`, a `prompt` or both, and perhaps a `completion`.

    `prompt_embeds` is one vector or an `(n, d)` array, `prompt` is text or a chat, and `completion` is text, a chat
    message or token ids. The vectors go where the prompt says `<embeds>`, otherwise in front of it. A batch has:

    - `prompt_ids` and `prompt_mask`, `(B, P)`: the prompt's text, left-padded.
    - `prompt_embeds`, `(B, n, d)`, and `prompt_embeds_mask`, `(B, n)`: its vectors, right-padded with zeros.
    - `prompt_embeds_position`, `(B,)`: how many of the row's tokens come before the vectors.
    - `labels`, `(B, L)`, if the rows have completions: their tokens and an EOS, right-padded with -100.
    - Every other column: numbers as a padded tensor, anything else as a list.

    Args:
        tokenizer: The language model's tokenizer.
        width: The width that the vectors must have. By default, that of most rows in the batch.
        max_length: Longer completions lose their end. If any did, the column `truncated` says which.
    """

    tokenizer: Any
    width: int | None = None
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
        others = [{name: value for name, value in row.items() if name not in _PROMPT_COLUMNS} for row in rows]
        batch: dict[str, Any] = {name: collate_column(name, values) for name, values in columns_of(others).items()}
        batch |= self._vectors(rows) | self._prompts(rows)
        if any(row.get("completion") is not None for row in rows):
            completions = [self._completion(row, index) for index, row in enumerate(rows)]
            batch["labels"] = pad([torch.tensor(ids, dtype=torch.long) for ids in completions], IGNORE_INDEX)
            if self.max_length is not None and batch["labels"].shape[1] > self.max_length:
                batch["truncated"] = torch.tensor([len(ids) > self.max_length for ids in completions])
                for name in {"labels", "token_weights"} & batch.keys():
                    batch[name] = batch[name][:, : self.max_length]
        return batch

    def _vectors(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        given = {index: _read_vectors(row.get("prompt_embeds"), index) for index, row in enumerate(rows)}
        given = {index: vectors for index, vectors in given.items() if vectors.numel()}
        widths = Counter(vectors.shape[1] for vectors in given.values())
        width = self.width or max(widths, key=widths.__getitem__, default=0)
        lengths = torch.tensor([len(given.get(index, ())) for index in range(len(rows))])
        padded = torch.zeros(len(rows), int(lengths.max()), width)
        for index, vectors in given.items():
            if vectors.shape[1] != width:
                expected = "the model takes" if self.width else "other rows have"
                raise RowError(
                    f"has prompt_embeds of shape {tuple(vectors.shape)}, but {expected} vectors of width {width}. "
                    "Give them as (n, width), or pass a prompt_encoder that takes their width.",
                    index,
                )
            padded[index, : len(vectors)] = vectors
        return {
            "prompt_embeds": padded,
            "prompt_embeds_mask": (torch.arange(padded.shape[1]) < lengths[:, None]).long(),
        }

    def _prompts(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        halves = [self._around_vectors(row, index) for index, row in enumerate(rows)]
        ids = [torch.tensor(before + after, dtype=torch.long) for before, after in halves]
        return {
            "prompt_ids": pad(ids, side="left"),
            "prompt_mask": pad([torch.ones_like(row) for row in ids], side="left"),
            "prompt_embeds_position": torch.tensor([len(before) for before, _ in halves]),
        }

    def _around_vectors(self, row: Mapping[str, Any], index: int) -> tuple[list[int], list[int]]:
        """The prompt's tokens before the vectors, and those after."""
        prompt = row.get("prompt")
        if isinstance(prompt, str | None):
            text, opening = prompt or "", self._bos
        elif _is_chat(prompt):
            text, opening = self._render(prompt, index, add_generation_prompt=True), []
        else:
            raise RowError(f"has the prompt {prompt!r:.60}, which must be text or a list of chat messages.", index)

        *before, after = (token_ids(self.tokenizer, part, add_special_tokens=False) for part in text.split(MARKER))
        if len(before) > 1:
            raise RowError(
                f"has {MARKER} {len(before)} times in its prompt. Keep one: the vectors stay together.", index
            )
        if before:
            return opening + before[0], after
        # A chat template writes its own BOS, which has to stay first.
        if not opening and after[:1] == [self.tokenizer.bos_token_id]:
            return after[:1], after[1:]
        return opening, after

    def _completion(self, row: Mapping[str, Any], index: int) -> list[int]:
        prompt, completion = row.get("prompt"), row.get("completion")
        if isinstance(completion, np.ndarray | Tensor):
            completion = (completion[0] if completion.ndim == 2 and len(completion) == 1 else completion).tolist()
        if isinstance(completion, list) and completion and all(type(token) is int for token in completion):
            return completion
        if isinstance(completion, str) and not _is_chat(prompt):
            # Some tokenizers write a word differently at the start of a text.
            ids, supervised = encode_completion(self.tokenizer, (prompt or "").rpartition(MARKER)[2], completion)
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


def _read_vectors(value: Any, index: int) -> Tensor:
    """`value` as a finite float32 `(n, d)` tensor. It is empty where the row has no vectors."""
    if value is None:
        return torch.zeros(0, 0)
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            value = torch.stack(list(value))
        elif not isinstance(value, Tensor):
            # pandas and Arrow give a 2-D cell as an array of arrays.
            is_nested = isinstance(value, np.ndarray) and value.dtype == object
            value = torch.from_numpy(np.array(value.tolist() if is_nested else value, dtype=np.float32))
    except (TypeError, ValueError, RuntimeError) as error:
        raise RowError(f"has prompt_embeds that aren't numbers in an (n, d) array: {error}", index) from error

    vectors: Tensor = value.detach().to("cpu", torch.float32)
    if vectors.dim() == 3 and len(vectors) == 1:
        vectors = vectors[0]
    if vectors.dim() not in (1, 2):
        raise RowError(f"has prompt_embeds of shape {tuple(vectors.shape)}. Give one vector, or (n, d).", index)
    vectors = torch.atleast_2d(vectors)
    if not vectors.isfinite().all():
        place = int((~vectors.isfinite()).nonzero()[0, 0])
        raise RowError(f"has NaN or infinity in vector {place} of prompt_embeds. Drop it or use nan_to_num.", index)
    return vectors
