"""The places in a prompt that a column fills, and that column's vectors or pictures."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import DataError
from .columns import RowError
from .images import as_floats, is_image_path, is_stored_image, read_pixels

BARE = "prompt_embeds"
"""The slot of `<embeds>`. Every row has it, in front of the text if no marker says otherwise."""
ORDER = "prompt_slots"
"""The column that lists each row's slots in order. A batch without a named marker doesn't have it."""

_MARKER = re.compile(r"<embeds(?::([^<>]*))?>")


def marker(name: str) -> str:
    return "<embeds>" if name == BARE else f"<embeds:{name}>"


def split_at_markers(text: str) -> tuple[list[str], list[str]]:
    """The pieces of text, and the names of the slots between them."""
    parts = _MARKER.split(text)
    return parts[::2], [BARE if name is None else name for name in parts[1::2]]


def collate_slot(name: str, values: Sequence[Any], width: int | None) -> dict[str, Tensor]:
    """The column `name`, right-padded with zeros, and its mask. `width` is that of the vectors, where it is known."""
    given = {index: _read(name, value, index) for index, value in enumerate(values) if value is not None}
    given = {index: items for index, items in given.items() if items.numel()}
    shapes = Counter(items.shape[1:] for items in given.values())
    shape = (width,) if width else max(shapes, key=shapes.__getitem__, default=(0,))
    lengths = torch.tensor([len(given.get(index, ())) for index in range(len(values))])
    padded = torch.zeros(len(values), int(lengths.max()), *shape)
    for index, items in given.items():
        if items.shape[1:] != shape:
            raise RowError(_mismatch(name, items, shape, "the model takes" if width else "other rows have"), index)
        padded[index, : len(items)] = items
    return {name: padded, f"{name}_mask": (torch.arange(padded.shape[1]) < lengths[:, None]).long()}


def _mismatch(name: str, items: Tensor, shape: Sequence[int], others: str) -> str:
    found = f"{name} of shape {tuple(items.shape)}"
    if items.dim() > 2:
        found = f"a picture of shape {tuple(items.shape[1:])} in {name}"
    if len(shape) > 1:
        return f"has {found}, but {others} pictures of shape {tuple(shape)}. Give them all one size and mode."
    return (
        f"has {found}, but {others} vectors of width {shape[0]}. Give them as (n, width), or pass a prompt_encoder "
        "that takes their shape."
    )


def _read(name: str, value: Any, index: int) -> Tensor:
    """`value` as finite float32 vectors `(n, d)` or pictures `(n, C, H, W)`."""
    try:
        items = _as_items(value, may_be_pictures=name != BARE).detach().to("cpu", torch.float32)
    except (DataError, OSError) as error:
        raise RowError(f"has a picture in {name} that can't be read: {error}", index) from error
    except (TypeError, ValueError, RuntimeError) as error:
        raise RowError(f"has {name} that aren't numbers in one array: {error}", index) from error
    if name == BARE and items.dim() == 3 and len(items) == 1:
        items = items[0]
    if items.dim() not in ((1, 2) if name == BARE else (1, 2, 4)):
        raise RowError(
            f"has {name} of shape {tuple(items.shape)}. Give one vector or (n, d), or pictures in a named slot.", index
        )
    items = items[None] if items.dim() == 1 else items
    if not items.isfinite().all():
        place = f"{'vector' if items.dim() == 2 else 'picture'} {int((~items.isfinite()).nonzero()[0, 0])}"
        raise RowError(f"has NaN or infinity in {place} of {name}. Drop it or use nan_to_num.", index)
    return items


def _as_items(value: Any, may_be_pictures: bool) -> Tensor:
    if may_be_pictures and (pictures := _pictures_in(value)):
        return torch.from_numpy(np.stack([as_floats(read_pixels(picture)) for picture in pictures]))
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return torch.stack(list(value))
    if isinstance(value, Tensor):
        return value
    # pandas and Arrow give a 2-D cell as an array of arrays.
    is_nested = isinstance(value, np.ndarray) and value.dtype == object
    return torch.from_numpy(np.array(value.tolist() if is_nested else value, dtype=np.float32))


def _pictures_in(value: Any) -> list[Any]:
    is_list = isinstance(value, list | tuple) and value
    if _axes(value) == 4 or (is_list and _is_picture(value[0])):
        return list(value)
    return [value] if _is_picture(value) else []


def _is_picture(value: Any) -> bool:
    is_grey = getattr(value, "dtype", None) in (np.uint8, torch.uint8) and _axes(value) == 2
    return is_stored_image(value) or is_image_path(value) or is_grey or _axes(value) == 3


def _axes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_axes(value[0]) if value else 0)
    return value.ndim if isinstance(value, np.ndarray | Tensor) else 0
