"""The data set's rows on their way to the policy and the rewards."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor

from ...errors import DataError
from ..positions import context_length

ROW_NUMBER = "trainersmith.row"


class NumberedRows(torch.utils.data.Dataset[dict[str, Any]]):
    """Rows that carry their number, for messages. A group's row is read once, so its completions share one prompt."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, number: int) -> dict[str, Any]:
        return {**as_row(self.dataset[number], number), ROW_NUMBER: number}

    def __getitems__(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        rows = {number: self[number] for number in dict.fromkeys(numbers)}
        return [rows[number] for number in numbers]


class PromptOrder:
    """TRL's sampler draws every epoch's order from one generator, which a resume would start afresh."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self._epoch, self._state = sampler, 0, sampler.generator.get_state()

    def go_to(self, epoch: int) -> None:
        """Make the sampler's next order that of `epoch` in an uninterrupted run."""
        self._sampler.generator.set_state(self._state)
        for _ in range(self._epoch, epoch):
            next(iter(self._sampler))
        self._epoch, self._state = epoch, self._sampler.generator.get_state()


def as_row(row: Any, number: int) -> Mapping[str, Any]:
    """A row as a mapping. Bare text or a bare chat is its prompt."""
    if isinstance(row, Mapping):
        return row
    if isinstance(row, str) or (isinstance(row, list) and all(isinstance(message, Mapping) for message in row)):
        return {"prompt": row}
    raise DataError(f"Row {number} of the data set is a {type(row).__name__}. Give a dict with a `prompt`, or text.")


def dataset_for_trl(dataset: Any) -> Any:
    """What TRL's constructor is shown: it takes only `datasets` types, and reads the first prompt."""
    if dataset is None or isinstance(dataset, IterableDataset) or (isinstance(dataset, Dataset) and len(dataset)):
        return dataset
    if isinstance(dataset, Mapping | torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise DataError(
            f"train_dataset is a {type(dataset).__name__}. Pass a list of rows, a Dataset or one split of a "
            "DatasetDict. For a stream, use datasets.IterableDataset.from_generator."
        )
    if not len(dataset):
        raise DataError("train_dataset has no rows. Check its filter or split.")
    is_chat = isinstance(as_row(dataset[0], 0).get("prompt"), list)
    return Dataset.from_list([{"prompt": [{"role": "user", "content": ""}] if is_chat else ""}])


class Prompts:
    """This process's rows of one generation batch, one for each completion.

    Attributes:
        rows: The data set's rows, all with the same columns.
        groups: For each row, a number that it shares with the other completions of its prompt.
    """

    def __init__(self, rows: Sequence[Mapping[str, Any]], group_size: int, process: int, dataset_name: str) -> None:
        names = dict.fromkeys(name for row in rows for name in row if name != ROW_NUMBER)
        self.rows = [{name: row.get(name) for name in names} for row in rows]
        self.groups = [(process * len(rows) + place) // group_size for place in range(len(rows))]
        self._numbers, self._dataset_name = [row.get(ROW_NUMBER) for row in rows], dataset_name

    def columns(self) -> dict[str, list[Any]]:
        return {name: [row[name] for row in self.rows] for name in self.rows[0]}

    def describe(self, place: int) -> str:
        """The row at `place`, as a message should name it."""
        if self._numbers[place] is None:
            return f"the row of {self._dataset_name} with the prompt {self.rows[place].get('prompt')!r:.80}"
        return f"row {self._numbers[place]} of {self._dataset_name}"


def check_tokens(model: Any, prompt_ids: Sequence[Sequence[int]], prompts: Prompts) -> None:
    """Name the first row whose tokens `model` can't continue."""
    table = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    vocabulary, positions = getattr(table, "num_embeddings", math.inf), context_length(model, strict=True) or math.inf
    for place, ids in enumerate(prompt_ids):
        if not ids:
            problem = "has no tokens. Give it text, or the tokenizer's BOS token"
        elif max(ids) >= vocabulary:
            problem = f"has the token id {max(ids)}, outside the model's {vocabulary}. Call resize_token_embeddings"
        elif len(ids) >= positions:
            problem = f"has {len(ids)} tokens, which leaves no room in the model's context of {positions}. Shorten it"
        else:
            continue
        raise DataError(f"The prompt in {prompts.describe(place)} {problem}.")


def runs_of_equal_rows(*tensors: Tensor) -> list[int]:
    """A number for each row, the same as that of the row before if they are equal in every tensor."""
    differs = torch.stack([(tensor[1:] != tensor[:-1]).flatten(1).any(dim=1) for tensor in tensors]).any(dim=0)
    return [0, *differs.cumsum(dim=0).tolist()]
