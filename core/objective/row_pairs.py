"""Pairs of rows that weigh differently in a loss, if any rows do."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from ...collators.columns import SIZES
from ...losses.base import Batch
from ..batches import count_rows, part_sizes, take_rows
from ..devices import on_host, sent
from .label_use import LabelWeights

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
    by_shape: dict[str, list[Batch]] = {}
    for row in rows:
        by_shape.setdefault(str(_shapes(row)), []).append(row)
    alike = max(by_shape.values(), key=len)
    amounts = torch.tensor([_amounts(row, ignored) for row in alike], dtype=torch.float64)
    least, most = amounts.min(0), amounts.max(0)
    order = ((most.values - least.values) / most.values).nan_to_num().argsort(descending=True, stable=True)
    places = dict.fromkeys((int(least.indices[each]), int(most.indices[each])) for each in order)
    return [(alike[first], alike[second]) for first, second in islice(cycle(places), count)]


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


def made_up_pairs(batches: Sequence[Batch], weights: LabelWeights) -> list[Pair]:
    """One row with a few labels, beside itself with fewer, and with fewer and other values in its other columns.

    A mean that is weighted by such a column passes for one over examples in the first pair, and not in the second.
    """
    row = _with_most_labels(batches, weights)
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
    changed = {name: _changed(name, column, is_needed) for name, column in row.items() if name != "labels"}
    return [(first, with_labels(fewer, None)), (first, with_labels(max(fewer, 1), heavy) | changed)]


def beside_lighter_copy(row: Batch) -> Pair:
    """For rows without labels, whose masks may hide nothing until a longer row shares their batch."""

    def lighter(name: str, column: Any) -> Any:
        if not isinstance(column, Tensor) or column.ndim < 2 or not ("mask" in name or column.dtype == torch.bool):
            return column
        counts = (column != 0).flatten().cumsum(0).view_as(column)
        return column.masked_fill(2 * counts > counts.max() + 1, 0)

    return row, {name: lighter(name, column) for name, column in row.items()}


def _with_most_labels(batches: Sequence[Batch], weights: LabelWeights) -> Batch:
    def best(batch: Batch) -> tuple[int, int]:
        real = LabelWeights(weights.ignored)({"labels": on_host(batch["labels"])})
        count, row = real.reshape(len(real), -1).sum(1).max(0)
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
    is_mask = column.shape == is_needed.shape and not name.endswith("_ids") and on_host(column).abs().max() == 1
    return column * sent(is_needed, column.device) if is_mask else column
