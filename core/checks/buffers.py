"""A copy of a model's buffers, to undo what a bad batch did to them in the forward pass."""

import torch
from torch import Tensor, nn

from ..upstream.tensors import buffer_table, copy_all


class BufferBackup:
    """Holds the buffers as they were at the last `save`, such as batch norm's running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [table for table in map(buffer_table, model.modules()) if table]
        self._saved_tables: list[dict[str, Tensor | None]] = []
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._layout: list[object] = []

    @torch.no_grad()
    def save(self) -> None:
        # A module may assign a new tensor to a buffer, as well as update it in place.
        self._saved_tables = [dict(table) for table in self._tables]
        self._originals = [b for table in self._tables for b in table.values() if b is not None and is_state(b)]
        layout: list[object] = [(buffer.shape, buffer.dtype, buffer.device) for buffer in self._originals]
        if layout != self._layout:
            self._layout, self._copies = layout, [buffer.clone() for buffer in self._originals]
        elif layout:
            copy_all(self._copies, self._originals)

    @torch.no_grad()
    def restore(self) -> None:
        for table, saved in zip(self._tables, self._saved_tables, strict=True):
            table.update(saved)
        for buffer, copy in zip(self._originals, self._copies, strict=True):
            # A constant may be an expanded view or an inference tensor, and neither can be written to.
            if (buffer.is_contiguous() and not buffer.is_inference()) or not torch.equal(buffer, copy):
                # Batch norm's graph holds its running statistics, and would refuse them after a change that it sees.
                buffer.data.copy_(copy)


def is_state(buffer: Tensor) -> bool:
    """Integer and boolean matrices are masks, indices or quantized weights: large, and constant."""
    if nn.parameter.is_lazy(buffer) or buffer.is_meta or buffer.layout != torch.strided:
        return False
    return buffer.is_floating_point() or buffer.ndim <= 1
