"""Collators for any module, which also pass on the columns that `Trainer` would remove."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...collators.columns import collate_column, columns_of, is_empty_column
from ...collators.tensor import TensorCollator
from ...errors import DataError
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from ..model.forward import forward_parameters, own_module

TOKEN_COLUMNS = ("input_ids", "attention_mask", "labels", "decoder_input_ids")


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
    completed = dict(batch)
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


class KeepColumns:
    """Wraps a collator, so that the columns that `Trainer` would have removed reach the loss.

    A collator written for `Trainer` has never seen those columns and may fail on them. It is then given only the
    ones that `forward` takes, and the others are collated here.

    Args:
        collator: The collator.
        expected: The columns that `Trainer` would keep.
        keep: Whether the other columns stay in the batch. If not, only the collator sees them.
    """

    def __init__(self, collator: Callable[[Any], Any], expected: Collection[str], keep: bool) -> None:
        self.collator, self.expected, self.keep = collator, expected, keep
        self.is_ours = type(collator).__module__.startswith("trainersmith.")
        self.takes_all = True

    def __call__(self, rows: Any) -> Any:
        if (self.is_ours and self.keep) or not (isinstance(rows, list) and isinstance(rows[0], Mapping)):
            return self.collator(rows)
        others = {name: values for name, values in columns_of(rows).items() if name not in self.expected}
        batch = self._collate(rows) if others and not self.is_ours else self.collator(rows)
        if not isinstance(batch, Mapping):
            return batch
        if self.keep:
            return {**batch, **{name: collate_column(name, others[name]) for name in others if name not in batch}}
        dropped = {*others, "label", "label_ids"} if "labels" in batch else others
        return {name: value for name, value in batch.items() if name not in dropped}

    def _collate(self, rows: list[Mapping[str, Any]]) -> Any:
        narrow = [{name: value for name, value in row.items() if name in self.expected} for row in rows]
        if not self.takes_all:
            return self.collator(narrow)
        try:
            return self.collator([dict(row) for row in rows])
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            try:
                batch = self.collator(narrow)
            except Exception:
                raise error from None
        self.takes_all = False
        return batch
