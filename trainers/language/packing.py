"""Rows joined end to end, so that the backbone runs no padding and each shared prompt only once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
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

    def attention_mask(self, device: torch.device) -> "PackedMask":
        sizes = torch.tensor(self.sizes)
        parents = torch.tensor([-1 if segment.parent is None else segment.parent for segment in self.segments])
        own, parent = (each.repeat_interleave(sizes).to(device) for each in (torch.arange(len(sizes)), parents))
        visible = (own[:, None] == own).logical_or_(parent[:, None] == own).tril_()
        mask = visible[None, None].as_subclass(PackedMask)
        mask.pack = self
        return mask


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


class PackedMask(Tensor):
    """A pack's attention mask, which makes `scaled_dot_product_attention` skip the blocks that it hides.

    It is an ordinary dense mask to every other operation. Being an argument of each layer, it still applies when
    activation checkpointing runs the layer again, and nothing in the model has to be changed.
    """

    pack: Pack

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.scaled_dot_product_attention and isinstance(kwargs.get("attn_mask"), cls):
                kwargs.pop("is_causal", None)
                return _attend_by_segment(kwargs.pop("attn_mask").pack, *args, **kwargs)
            return func(*args, **kwargs)


def _attend_by_segment(pack: Pack, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    # `split` has one backward step for all its parts, where each slice would fill a whole tensor with zeros.
    queries, keys, values = (each.split(pack.sizes, dim=-2) for each in (query, key, value))
    outputs = []
    for segment, q, k, v in zip(pack.segments, queries, keys, values, strict=True):
        if segment.parent is None:
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
        else:
            k, v = torch.cat([keys[segment.parent], k], -2), torch.cat([values[segment.parent], v], -2)
            own, seen = q.shape[-2], k.shape[-2]
            visible = torch.ones(own, seen, dtype=torch.bool, device=q.device).tril_(seen - own)
            output = F.scaled_dot_product_attention(q, k, v, attn_mask=visible, **options)
        outputs.append(output.transpose(1, 2))
    # Joined in the layout that the attention layer asks for next, which saves it a copy.
    return torch.cat(outputs, 1).transpose(1, 2)
