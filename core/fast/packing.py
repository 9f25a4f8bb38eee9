"""Rows joined end to end, so that the backbone runs no padding and each shared prompt only once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

# What one more call of the model costs, in tokens: it rereads every weight and adds to every gradient.
CALL_COST = {"cpu": 96}
ACCELERATOR_CALL_COST = 4096


@dataclass
class Segment:
    """A run of tokens that attend to each other causally, and to all of the segment `parent`."""

    rows: list[int]
    columns: Tensor
    parent: int | None = None


@dataclass
class Pack:
    segments: list[Segment] = field(default_factory=list)

    @property
    def sizes(self) -> list[int]:
        return [len(segment.columns) for segment in self.segments]

    def keys(self) -> list[Tensor]:
        """For each segment, where the tokens that it attends to are in the pack: its parent's, then its own."""
        places = torch.arange(sum(self.sizes)).split(self.sizes)
        return [
            own if segment.parent is None else torch.cat([places[segment.parent], own])
            for own, segment in zip(places, self.segments, strict=True)
        ]

    def sources(self, width: int) -> Tensor:
        """Where each packed token is in the flattened `(B, width)` input."""
        return torch.cat([segment.rows[0] * width + segment.columns for segment in self.segments])

    def index(self, shape: torch.Size) -> Tensor:
        """Where each position of the input is in the pack, or -1."""
        index, offset = torch.full(shape, -1), 0
        for segment in self.segments:
            size = len(segment.columns)
            index[torch.tensor(segment.rows)[:, None], segment.columns] = torch.arange(offset, offset + size)
            offset += size
        return index


def pack_rows(mask: Tensor, shared: Sequence[tuple[list[int], int]] = ()) -> Pack:
    """Lay out the real tokens of `mask`. `shared` names rows, and how many leading columns they have in common."""
    grouped = {row for rows, _ in shared for row in rows}
    pack = Pack()
    for rows, width in [*shared, *(([row], 0) for row in range(len(mask)) if row not in grouped)]:
        parent = None
        if len(prompt := mask[rows[0], :width].nonzero()[:, 0]):
            parent = len(pack.segments)
            pack.segments.append(Segment(rows, prompt))
        for row in rows:
            if len(rest := mask[row, width:].nonzero()[:, 0] + width):
                pack.segments.append(Segment([row], rest, parent))
    return pack


def by_length(lengths: Sequence[int], device: torch.device) -> list[list[int]]:
    """Rows of similar length together, split wherever the padding saved is worth another call."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    call_cost = CALL_COST.get(device.type, ACCELERATOR_CALL_COST)
    # best[n] is the least cost of the n shortest rows, and where the last group of them starts.
    best = [(0, 0)]
    for stop, row in enumerate(order, 1):
        best.append(min((best[start][0] + call_cost + (stop - start) * lengths[row], start) for start in range(stop)))
    groups, stop = [], len(order)
    while stop:
        groups.append(order[best[stop][1] : stop])
        stop = best[stop][1]
    return groups
