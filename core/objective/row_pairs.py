"""Pairs of rows that weigh differently in a loss, if any rows do."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from ...collators.columns import SIZES
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from ..batches import count_rows, part_sizes, take_rows
from ..devices import on_host, sent
from .label_use import LabelWeights
from .own_loss import has_token_labels

Pair = tuple[Batch, Batch]

_LABELS = 4


def has_separate_rows(batch: Batch) -> bool:
    """Whether every column has a part for each row. The nodes of a batch of graphs don't."""

    def is_by_row(value: Any) -> bool:
        if isinstance(value, Mapping):
            return all(map(is_by_row, value.values()))
        if isinstance(value, list) or (isinstance(value, Tensor) and value.ndim):
            return len(value) == count_rows(batch)
        return isinstance(value, Tensor | str | int | float | None)

    return all(part_sizes(batch, name) or is_by_row(value) for name, value in batch.items())


def joined(rows: Sequence[Batch]) -> dict[str, Any]:
    """A batch of these rows. A column that they share, or that has no part for a row, is there once."""

    def join(parts: Sequence[Any], name: str) -> Any:
        if isinstance(first := parts[0], Mapping):
            return {key: join([each[key] for each in parts], name) for key in first}
        if isinstance(first, list) or (isinstance(first, Tensor) and first.ndim):
            if len(first) != 1 and not part_sizes(rows[0], name):
                return first
            return [cell for each in parts for cell in each] if isinstance(first, list) else torch.cat(list(parts))
        return first

    return {name: join([row[name] for row in rows], name) for name in rows[0]}


def real_pairs(batches: Sequence[Batch], count: int, ignored: int) -> list[Pair]:
    """The rows with the least and the most of something in a column, for the `count` things that vary most."""
    rows = [take_rows(batch, [row]) for batch in batches for row in range(count_rows(batch))]
    if len(rows) == len(batches):
        rows = _padded(rows, ignored)
    by_shape: dict[str, list[Batch]] = {}
    for row in rows:
        by_shape.setdefault(str(_shapes(row)), []).append(row)
    alike = max(by_shape.values(), key=len)
    amounts = torch.tensor([_amounts(row, ignored) for row in alike], dtype=torch.float64)
    least, most = amounts.min(0), amounts.max(0)
    order = ((most.values - least.values) / most.values).nan_to_num().argsort(descending=True, stable=True)
    places = dict.fromkeys((int(least.indices[each]), int(most.indices[each])) for each in order)
    pairs: list[Pair] = [(alike[first], alike[second]) for first, second in islice(cycle(places), count)]
    if len(rows) == len(batches) and has_token_labels(rows[0]) and not any(is_mask(*each) for each in rows[0].items()):
        # Without a mask, a loss may take the label 0 for padding. To any other it is an ordinary label.
        first, second = ({**row, "labels": row["labels"] * (row["labels"] != ignored)} for row in pairs[0])
        pairs[-1] = first, second
    return pairs


def _padded(rows: list[dict[str, Any]], ignored: int) -> list[dict[str, Any]]:
    """Rows that each came in a batch of their own, as a collator would usually pad them to share one."""
    for name in rows[0]:
        cells = [row[name] for row in rows]
        if all(isinstance(each, Tensor) and each.shape[:1] == (1,) and each.ndim == cells[0].ndim for each in cells):
            shape = [max(sizes) for sizes in zip(*(each.shape for each in cells), strict=True)]
            value = ignored if name == "labels" and cells[0].dtype == torch.long else 0
            for row, cell in zip(rows, cells, strict=True):
                row[name] = cell.new_full(shape, value)
                row[name][tuple(map(slice, cell.shape))] = cell
    return rows


def _shapes(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _shapes(each) for name, each in value.items()}
    return getattr(value, "shape", None)


def _amounts(row: Batch, ignored: int) -> list[float]:
    """For each column, how many entries a mask could keep, and their total."""
    amounts = [0.0]
    for name, column in row.items():
        if isinstance(column, Mapping):
            amounts += _amounts(column, ignored)
        elif isinstance(column, Tensor) and name != SIZES:
            values = column.detach().cpu().nan_to_num(0, 0, 0)
            kept = values != (ignored if name == "labels" and values.dtype == torch.long else 0)
            amounts += [float(kept.sum()), float(values[kept].to(torch.complex128).abs().sum())]
    return amounts


def made_up_pairs(row: Batch, weights: LabelWeights) -> list[Pair]:
    """One row with a few labels, beside itself: with fewer, with fewer and other values, and with other values alone.

    A mean that is weighted by another column passes for one over examples in the first pair, and not in the second.
    """
    labels, device = on_host(row["labels"]), row["labels"].device
    flat, real = labels.flatten(), LabelWeights(weights.ignored)({"labels": labels}).flatten()
    mask = row.get("attention_mask")
    is_masked = isinstance(mask, Tensor) and mask.shape == labels.shape
    is_token = on_host(row["attention_mask"]).flatten().bool() if is_masked else torch.ones_like(real)
    # Only a label in the first place shows whether the model skips it. Real labels come next.
    rank = is_token.long() + 2 * real
    rank[0] += 4 * is_token[0]
    places = rank.argsort(descending=True, stable=True)[: min(_LABELS, max(int(rank.count_nonzero()), 1))].sort().values
    usual = int(flat[real][0]) if real.any() else int(weights.ignored == 0)
    values = flat[places].where(real[places], usual)
    fewer = (len(places) + 1) // 2 if len(places) > 1 else 0

    def with_labels(count: int, last: int | None) -> dict[str, Any]:
        kept = torch.full_like(flat, weights.ignored)
        kept[places[:count]] = values[:count]
        if last is not None:
            kept[places[count - 1]] = last
        return {**row, "labels": sent(kept.view_as(labels), device)}

    light, heavy = _other_classes(usual, weights, len(places))
    first = with_labels(len(places), light)
    is_needed = (torch.arange(len(flat)) <= places[max(fewer, 1) - 1]).view_as(labels)

    def changed(kept: Tensor) -> dict[str, Any]:
        return {name: _changed(name, column, kept) for name, column in row.items() if name != "labels"}

    return [
        (first, with_labels(fewer, None)),
        (first, with_labels(max(fewer, 1), heavy) | changed(is_needed)),
        (first, with_labels(len(places), None) | changed(torch.ones_like(is_needed))),
    ]


def is_mask(name: str, column: Any) -> bool:
    return isinstance(column, Tensor) and column.ndim > 1 and ("mask" in name or column.dtype == torch.bool)


def lighter_copy(row: Batch) -> Batch:
    """The row with half of what its masks keep, since they may hide nothing until a longer row shares its batch."""

    def lighter(column: Tensor) -> Tensor:
        counts = (column != 0).flatten().cumsum(0).view_as(column)
        return column.masked_fill(2 * counts > counts.max() + 1, 0)

    return {name: lighter(column) if is_mask(name, column) else column for name, column in row.items()}


def fullest_row(batches: Sequence[Batch], ignored: int = IGNORE_INDEX) -> Batch:
    """The one with the most labels, or else the least padding."""

    def best(batch: Batch) -> tuple[int, int]:
        rows = count_rows(batch)
        kept = [on_host(each) != 0 for name, each in batch.items() if is_mask(name, each) and len(each) == rows]
        if has_token_labels(batch) and batch["labels"].shape[:1] == (rows,):
            kept = [LabelWeights(ignored)({"labels": on_host(batch["labels"])})]
        count, row = sum((each.reshape(rows, -1).sum(1) for each in kept), torch.zeros(rows)).max(0)
        return int(count), int(row)

    _, row, batch = max(((*best(each), each) for each in batches), key=lambda each: each[0])
    return take_rows(batch, [row])


def _other_classes(usual: int, weights: LabelWeights, labels: int) -> tuple[int | None, int]:
    """The last label of two rows, or None to keep it. Class weights show only where the classes differ."""
    if weights.classes is None:
        neighbour = usual if abs(usual - 1) == weights.ignored else abs(usual - 1)
        return neighbour if labels > 1 else None, neighbour
    counted = [int(each) for each in weights.classes.argsort() if each != weights.ignored and weights.classes[each]]
    return (counted[0], counted[-1]) if counted else (usual, usual)


def _changed(name: str, column: Any, is_needed: Tensor) -> Any:
    """Other values for a column that could be a weight or a mask."""
    if not isinstance(column, Tensor) or column.shape not in (is_needed.shape, (1,)):
        return column
    if column.is_floating_point():
        return column / 2
    may_mask = column.shape == is_needed.shape and not name.endswith("_ids") and on_host(column).abs().max() == 1
    return column * sent(is_needed, column.device) if may_mask else column
