"""Tell which steps gave NaN or infinity, and keep count of them."""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object
from torch import Tensor, nn

from ...errors import NonFiniteError
from .buffers import BufferBackup

logger = logging.getLogger(__name__)


@dataclass
class SkipCount:
    """The steps skipped in a run. It is saved with each checkpoint."""

    total: int = 0
    in_a_row: int = 0


class StepGuard:
    """Follows each optimizer step from its first batch, so that a non-finite one leaves no trace in the model."""

    def __init__(self, model: nn.Module, accelerator: Accelerator, count: SkipCount, limit: int) -> None:
        self._accelerator, self._count, self._limit = accelerator, count, limit
        self._model, self._buffer_backup = model, BufferBackup(model)
        self._running_loss: tuple[Tensor, Tensor] | None = None
        self._losses: list[Tensor] = []
        self._verdicts: Counter[bool] = Counter()
        self._logged_verdicts: Counter[bool] = Counter()

    def begin_step(self, running_loss: Tensor) -> None:
        """Note what a skipped step must put back. `running_loss` is the sum that the logged loss is taken from."""
        self._losses, self._running_loss = [], (running_loss, running_loss.clone())
        self._buffer_backup.save()

    def add_loss(self, loss: Tensor) -> None:
        self._losses.append(loss)

    def is_healthy(self, grad_norm: Tensor | float | None) -> bool:
        """Judge the step. Every process gets the same answer."""
        finite_loss = self._loss_is_finite()
        # The norm is that of the synchronised gradient, so the processes already agree on it.
        finite_gradient = grad_norm is None or math.isfinite(grad_norm)
        # DeepSpeed has taken or skipped the step by now, going by the gradient alone.
        taken = finite_gradient and self._accelerator.distributed_type == DistributedType.DEEPSPEED
        healthy = taken or (finite_loss and (finite_gradient or self._is_finding_loss_scale()))
        self._verdicts[healthy] += 1
        if healthy:
            self._count.in_a_row = 0
        return healthy

    def skip(self, step: int, cause: str, optimizer: Any) -> None:
        """Undo the step, then warn, or stop the run. `cause` is what this process saw, if anything."""
        # An optimizer leaves a parameter without a gradient alone: no decay, no momentum and no count.
        self._model.zero_grad()
        optimizer.zero_grad()
        self._buffer_backup.restore()
        if self._running_loss:
            self._running_loss[0].copy_(self._running_loss[1])
        self._count.total += 1
        self._count.in_a_row += 1
        causes = dict.fromkeys(text.rstrip(".") for text in gather_object([cause]) if text)
        why = ". ".join(causes) or "The loss or its gradient is NaN or infinite"
        if self._count.in_a_row >= self._limit:
            raise NonFiniteError(
                f"Stopped at step {step}, after {self._count.in_a_row} non-finite step(s) in a row "
                f"(max_skipped_steps={self._limit}). {why}. Check the data and the loss, or lower the learning rate."
            )
        if self._accelerator.is_local_main_process:
            logger.warning(f"Skipped step {step} as non-finite ({self._count.total} so far). {why}.")

    def correct_logs(self, logs: dict[str, float]) -> None:
        """Turn the logged means, to which each skipped step added 0, into those of the other steps."""
        # A user's own `log({"loss": ...})` comes without a learning rate.
        if "loss" in logs and "learning_rate" in logs:
            recent, self._logged_verdicts = self._verdicts - self._logged_verdicts, self._verdicts.copy()
            logs["loss"] = _mean_of_healthy(logs["loss"], recent)
        if "train_loss" in logs:
            logs["train_loss"] = _mean_of_healthy(logs["train_loss"], self._verdicts)
        if self._count.total and ("loss" in logs or "train_loss" in logs):
            logs["skipped_steps"] = self._count.total

    def _loss_is_finite(self) -> bool:
        # A user's own `training_step` reports no loss here, and is judged by its gradient.
        if not self._losses:
            return True
        loss = sum(self._losses[1:], self._losses[0])
        return math.isfinite(self._accelerator.reduce(loss.float()) if self._accelerator.num_processes > 1 else loss)

    def _is_finding_loss_scale(self) -> bool:
        """fp16 training overflows on purpose, and skips those steps itself. Below a scale of 1 it isn't the cause."""
        engine = getattr(self._accelerator, "deepspeed_engine_wrapped", None)
        if engine is not None:
            return bool(getattr(engine.engine.optimizer, "loss_scale", 1) > 1)
        scaler = self._accelerator.scaler
        return scaler is not None and scaler.get_scale() > 1


def _mean_of_healthy(mean: float, verdicts: Counter[bool]) -> float:
    if not verdicts[False]:
        return mean
    return mean * verdicts.total() / verdicts[True] if verdicts[True] else math.nan
