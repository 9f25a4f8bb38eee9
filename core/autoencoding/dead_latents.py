"""Counts the optimizer steps since each latent of a `SparseAutoencoder` last fired."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import TrainerCallback

from ...models.autoencoders import SparseAutoencoder


class IdleStepCounter(TrainerCallback):
    """The counts change only between steps, and from the rows of all processes, so no split of a step can show."""

    def __init__(self) -> None:
        self._pending: tuple[SparseAutoencoder, Tensor] | None = None

    def observe(self, model: SparseAutoencoder, latent: Tensor, counts: bool) -> None:
        """Note which latents fired in a micro-batch. One that doesn't count still takes part in the reduction."""
        fired = (latent.detach() > 0).flatten(0, -2).any(0) & counts
        self._pending = (model, fired if self._pending is None else fired | self._pending[1])

    def forget(self) -> None:
        """Leave this step uncounted."""
        self._pending = None

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.forget()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self._pending is None:
            return
        model, fired = self._pending[0], self._pending[1].int()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(fired)
        model.idle_steps.copy_(torch.where(fired > 0, 0, model.idle_steps + 1))
