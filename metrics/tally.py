"""Means kept as a sum and a count, so that they don't depend on how rows are batched."""

from collections.abc import Mapping
from typing import TypeAlias

import torch
from accelerate.utils import gather_object
from torch import Tensor

Sums: TypeAlias = Mapping[str, tuple[Tensor, Tensor | float]]
"""A sum and a count for each name. A sum may have any shape: one entry for each latent unit, say."""


class Tally:
    """Adds up sums and counts on their device, and divides once."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor, Tensor]] = {}

    def add(self, sums: Sums) -> None:
        for name, (total, count) in sums.items():
            dtype = torch.float32 if total.device.type == "mps" else torch.float64
            total, count = total.detach().to(dtype), torch.as_tensor(count, dtype=dtype, device=total.device)
            earlier_total, earlier_count = self._totals.get(name, (0.0, 0.0))
            self._totals[name] = (earlier_total + total, earlier_count + count)

    def totals(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each sum and count over all processes, on the CPU. Every process must call this."""
        merged = Tally()
        for sums in gather_object([{name: (s.cpu(), n.cpu()) for name, (s, n) in self._totals.items()}]):
            merged.add(sums)
        return merged._totals

    def means(self, empty: float = 0.0) -> dict[str, Tensor]:
        """Each of the `totals` divided. A count of zero gives `empty`."""
        return {name: torch.where(n != 0, total / n, empty) for name, (total, n) in self.totals().items()}
