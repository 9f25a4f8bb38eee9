"""The micro-batches that one round of generation is split into: their grouping, and their place in a checkpoint."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...errors import CheckpointError

MicroBatch = dict[str, Any]

# Each row's place in its generation batch. It goes through TRL's shuffling and splitting with the row.
PLACE = "trainersmith.place"

_FORMAT_VERSION = 1


def with_groups_together(
    whole: MicroBatch, micro_batches: Sequence[MicroBatch], steps: Sequence[Hashable]
) -> list[MicroBatch]:
    """Deal the rows of `whole` out again in their first order, but only among micro-batches with the same `steps`."""
    dealt: list[MicroBatch] = [{} for _ in micro_batches]
    for step in set(steps):
        members = [index for index, each in enumerate(steps) if each == step]
        places = torch.cat([micro_batches[index][PLACE] for index in members]).sort().values
        for index, rows in zip(members, places.chunk(len(members)), strict=True):
            dealt[index] = {name: value[rows] if value.ndim else value for name, value in whole.items()}
    return dealt


def save_cycle(folder: Path, process: int, step: int, micro_batches: Sequence[MicroBatch], layout: list[int]) -> None:
    """Write this process's place in the cycle, with the micro-batches if any are still to be trained on."""
    state = {"format_version": _FORMAT_VERSION, "step": step, "micro_batches": list(micro_batches), "layout": layout}
    torch.save(state, _file(folder, process))


def load_cycle(
    folder: Path, process: int, layout: list[int], device: torch.device
) -> tuple[int, list[MicroBatch]] | None:
    """What `save_cycle` wrote, or None if it wrote nothing for this `layout` of batches and processes."""
    if not (path := _file(folder, process)).exists():
        return None
    state = torch.load(path, map_location="cpu" if device.type == "cpu" else device, weights_only=True)
    if state["format_version"] > _FORMAT_VERSION:
        raise CheckpointError(f"{path} was written by a newer trainersmith. Upgrade to resume from it.")
    return (state["step"], state["micro_batches"]) if state["layout"] == layout else None


def _file(folder: Path, process: int) -> Path:
    return folder / f"generation_cycle_{process}.pt"
