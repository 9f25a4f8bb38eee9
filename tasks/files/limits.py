"""How much a file may hold. Each limit is checked before the memory or the disk is spent."""

from pathlib import Path

from ...errors import DataError

IN_MEMORY = {"bytes": 2**31, "columns": 100_000, "cells": 500_000_000, "levels": 32}
SHEETS = IN_MEMORY | {"cells": 50_000_000}
STREAMED = IN_MEMORY | {"bytes": 2**38, "cells": 50_000_000_000}


def require_within(limits: dict[str, int], path: Path | str, filled: int | None = None, **counts: int) -> None:
    """Bytes count once unpacked, and levels are those of nesting. The file holds only `filled` of its cells."""
    for unit, count in counts.items():
        if count > limits[unit]:
            raise DataError(f"{path} is over the limit of {limits[unit]:,} {unit}. Split it, or remove what is stray.")
    if filled is not None and is_sparse(counts["cells"], filled):
        raise DataError(f"{path} is over the limit of 19 absent cells in 20. Remove stray cells and columns.")


def is_sparse(cells: int, filled: int) -> bool:
    """Whether a table would cost far more than its file, because nearly all of it is padding."""
    return cells > max(5_000_000, 20 * filled)
