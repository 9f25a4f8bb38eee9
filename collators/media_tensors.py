"""A model's image and audio tensors, which hold the rows' parts end to end rather than one entry a row."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import DataError
from .columns import SIZES, RowError, as_tensor
from .media import PER_TOKEN, is_processor

Parts = dict[str, Tensor]

# Each tensor that an encoder reads, its rank in most models, and the columns that describe it.
_GROUPS = {
    "pixel_values": (
        4,
        "image_grid_thw image_sizes pixel_attention_mask spatial_shapes image_position_ids aspect_ratio_ids "
        "aspect_ratio_mask batch_num_images",
    ),
    "pixel_values_videos": (5, "video_grid_thw second_per_grid_ts"),
    "input_features": (3, "feature_attention_mask input_features_mask"),
}


def take_parts(rows: Sequence[dict[str, Any]], processing_class: Any, joins: bool | None) -> list[Parts]:
    """Remove from each row the tensors that a processor made, and return them as a batch of that row would hold them.

    Columns that need no more than stacking are left in the rows.

    Args:
        joins: Whether the model takes all of a batch's images along one dimension. None if that isn't known.
    """
    parts: list[Parts] = [{} for _ in rows]
    for main, (rank, others) in _GROUPS.items():
        names = [main, *others.split()]
        groups = [_tensors(row, names) for row in rows]
        if not (found := [(row, group) for row, group in zip(rows, groups, strict=True) if main in group]):
            # A data set gives empty lists to the rows that have no image.
            _remove([row for row in rows if isinstance(row.get(main), list) and not row[main]], names)
            continue
        is_described = any(len(group) > 1 for _, group in found)
        if joins is False and not is_described:
            continue
        is_certain = joins or is_processor(processing_class)
        is_listed = any(
            group[main].ndim == rank and (len(group[main]) == 1 or _has_batch_dimension(row)) for row, group in found
        )
        if is_certain or is_described or is_listed or len(found) < len(rows):
            _remove(rows, names)
            for part, group in zip(parts, groups, strict=True):
                part |= _as_batch(group, main, rank) if main in group else {}
    return parts


def join_parts(parts: Sequence[Parts]) -> dict[str, Any]:
    """The columns, padded with zeros in all but their first dimension, and `SIZES`."""
    batch: dict[str, Any] = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        tensors = [torch.atleast_1d(part[name]) for part in parts if name in part]
        if len({tensor.ndim for tensor in tensors}) > 1:
            shapes = sorted({tuple(tensor.shape) for tensor in tensors})
            raise DataError(f"Column {name!r} has the shapes {shapes}. Give every row the same number of dimensions.")
        shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
        batch[name] = torch.cat([_padded(tensor, shape) for tensor in tensors])
    sizes = [{name: len(torch.atleast_1d(part[name])) if name in part else 0 for name in batch} for part in parts]
    return batch | {SIZES: sizes} if batch else {}


def fill_per_token(rows: Sequence[dict[str, Any]]) -> None:
    """Give zeros, which mean text, to the rows that lack a column of `PER_TOKEN` that others have."""
    for name in PER_TOKEN:
        if (like := next((row[name] for row in rows if isinstance(row.get(name), Tensor)), None)) is not None:
            for place, row in enumerate(rows):
                if name == "cross_attention_mask" and name not in row:
                    raise RowError(
                        "has no image, but other rows do, and this model can't mix them. Train on them apart.", place
                    )
                row.setdefault(name, like.new_zeros(len(row["input_ids"]), *like.shape[1:]))


def _tensors(row: Mapping[str, Any], names: Sequence[str]) -> Parts:
    return {name: tensor for name in names if (tensor := as_tensor(row.get(name))) is not None and tensor.numel()}


def _remove(rows: Sequence[dict[str, Any]], names: Sequence[str]) -> None:
    for row in rows:
        for name in names:
            row.pop(name, None)


def _has_batch_dimension(row: Mapping[str, Any]) -> bool:
    return (ids := as_tensor(row.get("input_ids"))) is not None and ids.ndim == 2


def _as_batch(group: Parts, main: str, rank: int) -> Parts:
    """One row's columns with their first dimension, which `squeeze` or a batched `map` may have taken."""
    values, others = group[main], [tensor for name, tensor in group.items() if name != main]
    if grid := next((name for name in group if name.endswith("_grid_thw")), None):
        patches = values[0] if values.ndim == 3 and len(values) == 1 else values
        if len(patches) != (expected := int(group[grid].reshape(-1, 3).prod(1).sum())):
            raise DataError(
                f"A row's {grid!r} describes {expected} patches, but its {main!r} has shape {tuple(values.shape)}. "
                "Keep all of the processor's patches: their first dimension isn't a batch."
            )
        return group | {main: patches, grid: group[grid].reshape(-1, 3)}
    if not others:
        is_batch = values.ndim >= rank
    elif values.ndim == 4 and "pixel_attention_mask" in group:
        is_batch = False  # Idefics takes (rows, images, C, H, W).
    else:
        is_batch = values.ndim > 2 and others[0].ndim > 1 and len(others[0]) == len(values)
    return group if is_batch else {name: tensor[None] for name, tensor in group.items()}


def _padded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    gaps = [gap for size, wanted in zip(tensor.shape[:0:-1], shape[:0:-1], strict=True) for gap in (0, wanted - size)]
    return F.pad(tensor, gaps) if any(gaps) else tensor
