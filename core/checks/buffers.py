"""A copy of a model's buffers, to undo what a bad batch did to them in the forward pass."""

from typing import Any

import torch
from torch import Tensor, nn

from ..upstream.tensors import buffer_table, copy_all


class BufferBackup:
    """Holds the buffers as they were at the last `save`, such as batch norm's running statistics.

    The flags and numbers that changed with a buffer go back too, because they may say what it holds.
    """

    def __init__(self, model: nn.Module) -> None:
        self._owners = [module for module in model.modules() if buffer_table(module)]
        self._tables = list(map(buffer_table, self._owners))
        self._attributes: list[dict[str, Any]] = []
        self._saved_tables: list[dict[str, Tensor | None]] = []
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._layout: list[object] = []

    @torch.no_grad()
    def save(self) -> None:
        # A module may assign a new tensor to a buffer, as well as update it in place.
        self._saved_tables = [dict(table) for table in self._tables]
        self._attributes = [dict(vars(module)) for module in self._owners]
        self._originals = [b for table in self._tables for b in table.values() if b is not None and is_state(b)]
        layout: list[object] = [(buffer.shape, buffer.dtype, buffer.device) for buffer in self._originals]
        if layout != self._layout:
            self._layout, self._copies = layout, [buffer.clone() for buffer in self._originals]
        elif layout:
            copy_all(self._copies, self._originals)

    @torch.no_grad()
    def restore(self) -> None:
        copies = dict(zip(self._originals, self._copies, strict=True))
        for module, saved, attributes in zip(self._owners, self._saved_tables, self._attributes, strict=True):
            table, numbers = buffer_table(module), _changed_numbers(module, attributes)
            # A flag that has changed alone may be about something else, such as merged weights.
            if numbers and any(
                table.get(name) is not each or (each in copies and not torch.equal(each, copies[each]))
                for name, each in saved.items()
            ):
                vars(module).update(numbers)
            table.update(saved)
        for buffer, copy in copies.items():
            # A constant may be an expanded view or an inference tensor, and neither can be written to.
            if (buffer.is_contiguous() and not buffer.is_inference()) or not torch.equal(buffer, copy):
                # Batch norm's graph holds its running statistics, and would refuse them after a change that it sees.
                buffer.data.copy_(copy)


def _changed_numbers(module: nn.Module, before: dict[str, Any]) -> dict[str, Any]:
    """The earlier values of those that differ now, the mode aside."""
    numbers = {name: each for name, each in before.items() if isinstance(each, int | float | Tensor | None)}
    return {name: each for name, each in numbers.items() if vars(module).get(name) is not each and name != "training"}


def is_state(buffer: Tensor) -> bool:
    """Integer and boolean matrices are masks, indices or quantized weights: large, and constant."""
    if nn.parameter.is_lazy(buffer) or buffer.is_meta or buffer.layout != torch.strided:
        return False
    return buffer.is_floating_point() or buffer.ndim <= 1
