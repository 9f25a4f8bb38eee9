"""Which columns of a batch go where."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers.trainer_utils import unwrap_peft_model
from transformers.utils.generic import TransformersKwargs

from ..collators.columns import collate_column, columns_of
from ..errors import DataError
from ..losses.base import Batch
from .upstream.engine import unwrap

# What a stock model reads from its `**kwargs`. It hands anything else on to its attention layers.
_STOCK_KEYWORDS = frozenset({*TransformersKwargs.__annotations__, "shift_labels"})


def count_rows(batch: Batch) -> int:
    for value in batch.values():
        if isinstance(value, list) or (isinstance(value, Tensor) and value.ndim):
            return len(value)
        if isinstance(value, Mapping) and value:
            return count_rows(value)
    raise DataError(f"The batch has no column with a value for each row. It holds: {', '.join(batch) or 'nothing'}.")


def take_rows(batch: Batch, stop: int) -> dict[str, Any]:
    """The first `stop` rows."""
    rows = count_rows(batch)

    def take(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: take(part) for key, part in value.items()}
        per_row = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim)
        return value[:stop] if per_row and len(value) == rows else value

    return {name: take(value) for name, value in batch.items()}


def forward_parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    """The parameters of the user's `forward`, under any engine or adapter."""
    return _parameters(*_forward_of(model))


def forward_arguments(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """The columns that `forward` accepts."""
    forward, is_method = _forward_of(model)
    parameters = _parameters(forward, is_method)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return {name: value for name, value in batch.items() if name in parameters}
    if forward.__module__.startswith("transformers."):
        return {name: value for name, value in batch.items() if name in parameters or name in _STOCK_KEYWORDS}
    return dict(batch)


def call_forward(model: nn.Module, batch: Batch) -> Any:
    """`model(**batch)`, less the columns that it doesn't accept."""
    arguments = forward_arguments(model, batch)
    for name, parameter in forward_parameters(model).items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not variadic and name not in arguments:
            raise DataError(
                f"{type(unwrap(model)).__name__}.forward needs {name!r}, but the batch has only "
                f"{', '.join(map(repr, batch))}. Rename a column, or override run_model."
            )
    return model(**arguments)


def _forward_of(model: nn.Module) -> tuple[Callable[..., Any], bool]:
    # Unwrapping is slow enough to show in a small model's step, and most models aren't wrapped.
    if type(model).__module__.startswith(("torch.", "deepspeed.", "peft.")):
        model = unwrap_peft_model(unwrap(model))
    return getattr(model.forward, "__func__", model.forward), inspect.ismethod(model.forward)


@functools.lru_cache(maxsize=8)
def _parameters(forward: Callable[..., Any], is_method: bool) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(MethodType(forward, object()) if is_method else forward).parameters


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
