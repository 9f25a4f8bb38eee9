"""A function of rows, as a flat list of steps in which each shared part is computed once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Column(NamedTuple):
    """Rows in memory, and for each position the number of its row or -1."""

    rows: Tensor
    index: Tensor  # type: ignore[assignment]


class Instruction(NamedTuple):
    """An input is the number of an earlier step, or `~n` for column `n`."""

    function: Callable[..., Tensor]
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class Formula:
    steps: tuple[Instruction, ...]

    @classmethod
    def of(
        cls, function: Callable[..., Tensor], parts: Sequence[tuple[Formula | None, Sequence[Column]]]
    ) -> tuple[Formula, tuple[Column, ...]]:
        """`function` of several parts, and the columns that it takes. A part without a formula is its one column."""
        columns: list[Column] = []
        steps: dict[Instruction, int] = {}

        def number(column: Column) -> int:
            for place, (rows, index) in enumerate(columns):
                if rows is column.rows and (index is column.index or torch.equal(index, column.index)):
                    return ~place
            columns.append(column)
            return -len(columns)

        results = []
        for formula, own in parts:
            numbers = {~place: number(column) for place, column in enumerate(own)}
            for place, step in enumerate(formula.steps if formula else ()):
                merged = Instruction(step.function, tuple(numbers[each] for each in step.inputs))
                numbers[place] = steps.setdefault(merged, len(steps))
            results.append(numbers[len(formula.steps) - 1 if formula else ~0])
        return cls((*steps, Instruction(function, tuple(results)))), tuple(columns)

    def __call__(self, *columns: Tensor) -> Tensor:
        last_uses = {each: place for place, step in enumerate(self.steps) for each in step.inputs}
        values = {~place: column for place, column in enumerate(columns)}
        for place, (function, inputs) in enumerate(self.steps):
            values[place] = function(*(values[each] for each in inputs))
            for each in inputs:
                if last_uses[each] == place:
                    values.pop(each, None)
        return values[len(self.steps) - 1]
