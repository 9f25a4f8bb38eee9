"""Rows joined end to end, so that the backbone runs no padding and each shared prompt only once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

# The mask is dense, so it grows with the square of this.
PACK_TOKENS = 8192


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

    def sources(self, width: int) -> Tensor:
        """Where each packed token is in the flattened `(B, width)` input."""
        return torch.cat([segment.rows[0] * width + segment.columns for segment in self.segments])

    def position_ids(self) -> Tensor:
        sizes = self.sizes
        starts = [0 if segment.parent is None else sizes[segment.parent] for segment in self.segments]
        return torch.cat([torch.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)])

    def fill_index(self, index: Tensor, offset: int) -> None:
        for segment in self.segments:
            size = len(segment.columns)
            index[torch.tensor(segment.rows)[:, None], segment.columns] = torch.arange(offset, offset + size)
            offset += size


def packs(mask: Tensor, groups: Sequence[int] | None, prompt_width: int, limit: float) -> Iterator[Pack]:
    """Lay out the real tokens of `mask`. Rows of one group share their first `prompt_width` columns."""
    members: dict[int, list[int]] = {}
    for row in range(len(mask)):
        members.setdefault(row if groups is None else groups[row], []).append(row)

    pack = Pack()
    for rows in members.values():
        shared = prompt_width if len(rows) > 1 else 0
        prompt = mask[rows[0], :shared].nonzero()[:, 0]
        rests = [mask[row, shared:].nonzero()[:, 0] + shared for row in rows]
        parent = None
        for row, rest in zip(rows, rests, strict=True):
            needed = len(rest) + (len(prompt) if parent is None else 0)
            if pack.segments and sum(pack.sizes) + needed > limit:
                yield pack
                pack, parent = Pack(), None
            if len(prompt) and parent is None:
                parent = len(pack.segments)
                pack.segments.append(Segment(rows, prompt))
            if len(rest):
                pack.segments.append(Segment([row], rest, parent))
    if pack.segments:
        yield pack
