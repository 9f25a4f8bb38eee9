"""Collators for any module, which also pass on the columns that `Trainer` would remove."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...collators.columns import SIZES, collate_column, columns_of, is_empty_column
from ...collators.tensor import TensorCollator
from ...errors import DataError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from ..model.forward import forward_parameters, own_module

TOKEN_COLUMNS = ("input_ids", "attention_mask", "labels", "decoder_input_ids")
_FLAGS = ("use_cache", "return_dict", "output_attentions", "output_hidden_states")


def tensor_collator(model: nn.Module, processing_class: Any) -> TensorCollator:
    """A `TensorCollator` that suits the model's first argument and precision, and the tokenizer's padding."""
    double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    first_input = list(forward_parameters(model))[:1]
    collator = TensorCollator(columns=[*first_input, "labels"], dtype=torch.float64 if double else None)
    if isinstance(processing_class, PreTrainedTokenizerBase):
        collator.pad_token_id = processing_class.pad_token_id or 0
        collator.padding_side = "left" if processing_class.padding_side == "left" else "right"
    return collator


def with_token_tensors(
    batch: Batch, model: nn.Module, device: torch.device, more: Sequence[str] = ()
) -> dict[str, Any]:
    """The batch with its token columns and those in `more` as tensors. One that is nothing but None is left out."""
    completed, arguments = dict(batch), forward_parameters(model)
    # A collator may fill the arguments that a row doesn't use with a None or a flag for each row.
    for name in completed.keys() & {*arguments, *_FLAGS}:
        if is_empty_column(values := completed[name]):
            del completed[name]
        elif name in _FLAGS and isinstance(values, list | tuple | Tensor) and len(set(map(bool, values))) == 1:
            completed[name] = bool(values[0])
    for name in {*TOKEN_COLUMNS, *more} & completed.keys():
        if is_empty_column(values := completed[name]):
            del completed[name]
        elif isinstance(values, list | tuple):
            # A batch in which no row has a weight lacks the column, and there each row counts once too.
            one = {"sample_weight": 1.0, "token_weights": [1.0] * _label_width(batch)}.get(name)
            values = [one if value is None else value for value in values]
            column = collate_column(name, values, IGNORE_INDEX if name == "labels" else 0)
            completed[name] = column.to(device) if isinstance(column, Tensor) else column
    mask, module = completed.get("attention_mask"), own_module(model)
    if (
        isinstance(mask, Tensor)
        and mask.ndim == 4
        and not mask.is_floating_point()
        and isinstance(module, PreTrainedModel)
    ):
        # A mask that is added to the scores is the one kind that every attention kernel of transformers reads.
        hidden = torch.finfo(module.dtype).min
        completed["attention_mask"] = torch.zeros_like(mask, dtype=module.dtype).masked_fill(mask == 0, hidden)
    return completed


def _label_width(batch: Batch) -> int:
    return labels.shape[-1] if isinstance(labels := batch.get("labels"), Tensor) and labels.ndim else 0


def as_batch(batch: Any, source: str) -> Batch:
    if not isinstance(batch, Mapping):
        raise DataError(f"{source} returned a {type(batch).__name__}. Return the batch as a dict of columns.")
    return batch


def is_flat(batch: Any) -> bool:
    """Whether this is a dict of columns, rather than a tuple or several batches in one."""
    return isinstance(batch, Mapping) and any(isinstance(each, Tensor | list) for each in batch.values())


def without_row_count(batch: Any) -> Any:
    """A user's batch without the note of `KeepColumns`."""
    return (
        {name: each for name, each in batch.items() if name != SIZES}
        if isinstance(batch, dict) and SIZES in batch
        else batch
    )


def with_row_count(batch: Any, loaded: Sequence[tuple[Any, bool]]) -> Any:
    """The same with that note again, from the one among `loaded` that has its shapes."""

    def shapes(each: Batch) -> dict[str, torch.Size]:
        return {name: value.shape for name, value in each.items() if isinstance(value, Tensor) and name in batch}

    noted = (each for each, _ in loaded if isinstance(each, Mapping) and SIZES in each)
    return next(
        ({**batch, SIZES: each[SIZES]} for each in noted if shapes(each).items() <= shapes(batch).items()), batch
    )


class KeepColumns:
    """Wraps a collator, so that the columns that `Trainer` would have removed can reach the loss.

    A collator written for `Trainer` has never seen those columns and may fail on them, and one written for us may need
    them. So it is given the rows that fit the loss first, and the others if it fails.

    Args:
        collator: The collator.
        expected: The columns that `Trainer` would keep, or None if it keeps all.
        keep: Whether the other columns are to be in the batch, even if the collator leaves them out.
        stored: The data set's own columns, if it says. `Trainer` removes none that a transform has made.
    """

    def __init__(
        self, collator: Callable[[Any], Any], expected: Collection[str] | None, keep: bool, stored: Any = None
    ) -> None:
        self.collator, self.expected, self.keep = collator, expected, keep
        self.stored = stored if isinstance(stored, list) else None
        self.is_ours = type(collator).__module__.startswith("trainersmith.")
        self.takes_all = keep

    def __call__(self, rows: Any) -> Any:
        is_whole = self.is_ours and (self.keep or self.expected is None)
        if is_whole or not (isinstance(rows, list) and isinstance(rows[0], Mapping)):
            return self.collator(rows)
        columns = columns_of(rows)
        others = {name for name in columns if self.expected is not None and name not in self.expected}
        others &= others if self.stored is None or self.is_ours else set(self.stored)
        batch, saw_all = (self.collator(rows), True) if self.is_ours or not others else self._collate(rows, others)
        if not isinstance(batch, Mapping):
            return batch
        if self.keep:
            wanted = [name for name in columns if name not in batch and (name in others or self.expected is None)]
            wanted = [name for name in wanted if name not in ("label", "label_ids") or "labels" not in batch]
            return {**_counted(batch, len(rows)), **{name: collate_column(name, columns[name]) for name in wanted}}
        dropped = others if saw_all else set()
        dropped = {*dropped, "label", "label_ids"} if self.is_ours and "labels" in batch else dropped
        if dropped & batch.keys():
            batch = {name: value for name, value in batch.items() if name not in dropped}
        return batch if self.is_ours else _counted(batch, len(rows))

    def _collate(self, rows: list[Mapping[str, Any]], others: Collection[str]) -> tuple[Any, bool]:
        """The batch, and whether the collator saw all columns."""

        def collate(takes_all: bool) -> Any:
            return self.collator([{k: v for k, v in row.items() if takes_all or k not in others} for row in rows])

        takes_all = self.takes_all or rows[0].keys() <= set(others)
        try:
            return collate(takes_all), takes_all
        except (TypeError, ValueError, RuntimeError, AttributeError, KeyError) as error:
            try:
                batch = collate(not takes_all)
            except Exception:
                raise error from None
        self.takes_all = not takes_all
        return batch, self.takes_all


def _counted(batch: Batch, rows: int) -> Batch:
    """A batch of graphs, say, starts with a column for its nodes. It gets a note of how many rows it was made of."""
    lengths = [len(each) for each in batch.values() if isinstance(each, Tensor) and each.ndim]
    # A batch of tokens says in its own way which images belong to which row.
    is_unclear = rows in lengths and lengths[0] != rows and not batch.keys() & {SIZES, "input_ids"}
    return {**batch, SIZES: [{}] * rows} if is_unclear else batch
