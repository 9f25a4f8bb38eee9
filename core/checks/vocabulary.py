"""Token ids that the model doesn't have, which on a GPU would only show as a device-side assert."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ...errors import DataError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX


def vocabulary_sizes(model: Any) -> dict[str, int]:
    """The number of valid ids in each column, as far as the model says."""
    sizes = {}
    with suppress(AttributeError, NotImplementedError):
        sizes["input_ids"] = model.get_input_embeddings().num_embeddings
        sizes["labels"] = model.get_output_embeddings().out_features
    return sizes


def largest_table(model: nn.Module) -> dict[str, int]:
    """For a module that doesn't say which embedding reads its tokens: the ids that none of them could read."""
    tables = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    return {"input_ids": max(tables)} if tables else {}


def outside_vocabulary(batch: Batch, sizes: dict[str, int]) -> tuple[str, int] | None:
    """The first column of `sizes` that has an id beyond its size, and that id."""
    for name, size in sizes.items():
        if isinstance(ids := batch.get(name), Tensor):
            bad = (ids >= size) | ((ids < 0) & ((ids != IGNORE_INDEX) | (name != "labels")))
            if bad.any():
                return name, int(ids[bad][0])
    return None


def vocabulary_error(batch: Batch, sizes: dict[str, int], rows: Iterator[Batch]) -> DataError | None:
    """The error for a batch with an unknown id. The data set's `rows` are read only then, to name the row."""
    if (fault := outside_vocabulary(batch, sizes)) is None:
        return None
    faults = ((index, outside_vocabulary(row, sizes)) for index, row in enumerate(itertools.islice(rows, 10**6)))
    where, (name, token) = next(((f"Row {index}", found) for index, found in faults if found), ("A row", fault))
    return DataError(
        f"{where} has the token id {token} in {name!r}, but the model's vocabulary has {sizes[name]} entries. Use the "
        "model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer)) after adding tokens."
    )
