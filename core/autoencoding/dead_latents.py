"""Counts the optimizer steps since each latent of a `SparseAutoencoder` last fired."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...losses.base import Batch
from ...models.autoencoders import SparseAutoencoder
from .measuring import unpadded


class IdleStepCounter:
    """The counts change only between steps, and from the rows of all processes, so no split of a step can show."""

    def __init__(self) -> None:
        self._pending: tuple[SparseAutoencoder, Tensor] | None = None

    def observe(self, model: nn.Module, outputs: Any, batch: Batch, counts: bool) -> None:
        """Note which latents fired in a micro-batch. One that doesn't count still takes part in the reduction."""
        if isinstance(model, SparseAutoencoder):
            fired = (unpadded(outputs["latent"].detach(), batch, ndim=3) > 0).flatten(0, -2).any(0) & counts
            self._pending = (model, fired if self._pending is None else fired | self._pending[1])

    def end_step(self, skipped: bool) -> None:
        pending, self._pending = self._pending, None
        if pending is None or skipped:
            return
        model, fired = pending[0], pending[1].int()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(fired)
        model.idle_steps.copy_(torch.where(fired > 0, 0, model.idle_steps + 1))
