"""What watches over a run's steps, as far as the settings ask for it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from accelerate import Accelerator, DistributedType
from torch import Tensor, nn

from ..model.modes import FrozenModules
from ..settings import SafetySettings
from .first_steps import FirstSteps
from .non_finite import SkipCount, StepGuard


class Safeguards:
    """The safeguards of one call of `train`, for a model that the engine has prepared and the loss's modules."""

    def __init__(
        self, model: nn.Module, loss: nn.Module, accelerator: Accelerator, settings: SafetySettings, skips: SkipCount
    ) -> None:
        self.non_finite = StepGuard(nn.ModuleList([model, loss]), accelerator, skips, settings.max_skipped_steps)
        self._first_steps = FirstSteps(model) if settings.run_checks else None
        self._frozen = FrozenModules(model) if settings.keep_frozen_in_eval else None
        # DeepSpeed has used its gradients and dropped them by the end of a step.
        is_deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
        self._sees_gradients = accelerator.is_local_main_process and not is_deepspeed

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        """Wrap the forward and backward pass of one micro-batch."""
        with self._first_steps.backward_pass() if self._first_steps else nullcontext():
            yield

    def hold_frozen_modules(self) -> None:
        if self._frozen:
            self._frozen.hold()

    def is_healthy(self, grad_norm: Tensor | float | None) -> bool:
        """Judge a step after its last backward pass. Every process gets the same answer."""
        if self._first_steps and self._sees_gradients:
            self._first_steps.note_gradients()
        return self.non_finite.is_healthy(grad_norm)

    def report(self) -> None:
        """Give the warnings that a run too short for them has held back."""
        if self._first_steps:
            self._first_steps.report()

    def close(self) -> None:
        if self._frozen:
            self._frozen.release()
