"""What changes with the model at each step without being part of it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn
from transformers import TrainerCallback

from ..averaging import MovingAverage, check_averaging
from .parameters import LossParameters
from .side_optimizer import NewOptimizer, settle_weights

logger = logging.getLogger(__name__)


class AfterOptimizer(TrainerCallback):
    """Upstream has no method that runs between the optimizer's step and the scheduler's, but it has this event."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._call()


class Companions:
    """The parameters of the loss, and the moving average of the model. Its methods take the unwrapped model.

    Attributes:
        loss: What is trainable in the loss.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self.loss = LossParameters(None, accelerator)
        self._decay: float | None = None
        self._average: MovingAverage | None = None

    def choose(self, loss: object, decay: float | None) -> None:
        """Follow the user's present loss and decay, either of which may be replaced between runs."""
        if self.loss.loss is not loss:
            self.loss = LossParameters(loss, self._accelerator)
        self._decay = decay

    def average(self, model: nn.Module, check: bool = False) -> MovingAverage | None:
        """The average of `model`. With `check`, it starts anew if that model's parameters were replaced."""
        if not self._decay:
            return None
        known = self._average
        if known is None or known.source is not model or (check and not known.fits(model)):
            check_averaging(self._decay, model, self._accelerator)
            self._average = MovingAverage(model, self._accelerator)
        return self._average

    def prepare(self, model: nn.Module) -> None:
        """Refuse what the engine can't do, and place the loss and copy the model before the engine takes over."""
        self.loss.prepare(model)
        self.average(model, check=True)

    def begin_run(self, model: nn.Module, optimizer: Any, new_optimizer: NewOptimizer, afresh: bool) -> bool:
        """Returns whether `end_step` has anything to do in this run."""
        self.loss.begin_run(model, optimizer, new_optimizer, afresh)
        if average := self.average(model):
            average.begin_run()
        return bool(self.loss.trained or average)

    def end_step(self, optimizer: Any, loss_rate: float | None, taken: bool) -> None:
        if self.loss.trained:
            self.loss.end_step(optimizer, loss_rate, taken)
        if taken and self._average and self._decay:
            self._average.update(self._decay)

    def end_run(self, optimizer: Any) -> None:
        if self._average:
            settle_weights(optimizer)
            self._average.end_run()

    def averaged(self, model: nn.Module, optimizer: Any) -> AbstractContextManager[None]:
        """A block in which `model` holds its average, if it has a current one."""
        if (average := self.average(model, check=True)) is None:
            return nullcontext()
        if average.is_outdated:
            logger.warning("The model's weights have changed since training, so they are evaluated, not their average.")
            return nullcontext()
        settle_weights(optimizer)
        return average.in_source()

    def save(self, model: nn.Module, checkpoint: Path, for_resume: bool) -> None:
        self.loss.save(model, checkpoint, for_resume)
        if average := self.average(model):
            average.save(checkpoint)

    def load(self, model: nn.Module, checkpoint: Path, for_resume: bool = False) -> None:
        self.loss.load(model, checkpoint, for_resume)
        if average := self.average(model):
            average.load(checkpoint)
