"""The calls of the model that one batch is turned into."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...losses.term import IGNORE_INDEX
from .packing import Pack

# What one more call of the model costs, in tokens: it rereads every weight and adds to every gradient.
CALL_COST = {"cpu": 96}
ACCELERATOR_CALL_COST = 4096


@dataclass(frozen=True)
class AsGiven:
    """The batch as it is."""

    def inputs(self, batch: Mapping[str, Any], mask: Tensor) -> dict[str, Any]:
        return dict(batch)

    def fill_index(self, index: Tensor, mask: Tensor, offset: int, width: int) -> None:
        index.copy_(offset + _positions(len(mask), mask.shape[1], width))


@dataclass(frozen=True)
class RightPadded:
    """Some rows, moved to the left edge. Any causal model then sees each as it would see it alone."""

    rows: Sequence[int]

    def inputs(self, batch: Mapping[str, Any], mask: Tensor) -> dict[str, Any]:
        rows, columns, real = self._order(mask)
        inputs = dict(batch)
        for name, value in batch.items():
            if is_per_token(name, value, mask):
                inputs[name] = value[rows.to(value.device), columns.to(value.device)]
        if "labels" in inputs:
            inputs["labels"] = inputs["labels"].masked_fill(~real.to(inputs["labels"].device), IGNORE_INDEX)
        return inputs

    def fill_index(self, index: Tensor, mask: Tensor, offset: int, width: int) -> None:
        rows, columns, _ = self._order(mask)
        index[rows, columns] = offset + _positions(len(rows), columns.shape[1], width)

    def _order(self, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = torch.tensor(self.rows)[:, None]
        own = mask[rows[:, 0]]
        columns = (~own).byte().argsort(dim=1, stable=True)[:, : max(1, int(own.sum(1).max()))]
        return rows, columns, own.gather(1, columns)


@dataclass(frozen=True)
class Packed:
    """A pack as one row. Its attention mask goes straight to the backbone."""

    pack: Pack

    def inputs(self, batch: Mapping[str, Any], mask: Tensor) -> dict[str, Any]:
        inputs = {name: value for name, value in batch.items() if name != "attention_mask"}
        device = batch["attention_mask"].device
        sources = self.pack.sources(mask.shape[1]).to(device)
        for name, value in inputs.items():
            if is_per_token(name, value, mask):
                inputs[name] = value.flatten(0, 1).index_select(0, sources)[None]
        return inputs | {"position_ids": self.pack.position_ids()[None].to(device)}

    def fill_index(self, index: Tensor, mask: Tensor, offset: int, width: int) -> None:
        self.pack.fill_index(index, offset)


Layout = AsGiven | RightPadded | Packed


def is_per_token(name: str, value: Any, mask: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.shape == mask.shape or name == "inputs_embeds")


def is_right_padded(mask: Tensor) -> bool:
    return not (mask[:, 1:] & ~mask[:, :-1]).any()


def by_length(mask: Tensor, device: torch.device) -> Iterator[RightPadded]:
    """Rows of similar length together, split wherever the padding saved is worth another call."""
    lengths, order = (each.tolist() for each in mask.sum(1).sort())
    call_cost = CALL_COST.get(device.type, ACCELERATOR_CALL_COST)
    # best[n] is the least cost of the n shortest rows, and where the last group of them starts.
    best = [(0, 0)]
    for stop, length in enumerate(lengths, 1):
        best.append(min((best[start][0] + call_cost + (stop - start) * length, start) for start in range(stop)))
    stop = len(order)
    while stop:
        yield RightPadded(order[best[stop][1] : stop])
        stop = best[stop][1]


def _positions(rows: int, given: int, returned: int) -> Tensor:
    """Each input position's place in the flattened output.

    The two are aligned at the right, since virtual tokens lengthen an output in front and `logits_to_keep` cuts it.
    """
    return torch.arange(rows)[:, None] * returned + (torch.arange(given) + returned - given).clamp(min=0)
