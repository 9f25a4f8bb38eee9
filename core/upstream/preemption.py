"""SIGTERM under `enable_jit_checkpoint`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from accelerate import Accelerator
from transformers.trainer_jit_checkpoint import CheckpointManager


class Preemption:
    """Notes the signal, for the trainer to act on between steps.

    Upstream's callback saves wherever it next runs, with half a step's batches and random numbers used up, and on
    each process at a different moment. This takes its place.
    """

    def __init__(self, upstream: CheckpointManager) -> None:
        # Upstream has listened since the trainer was built, so its flag also holds a signal from before `train`.
        self._upstream = upstream

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, self._upstream._original_sigterm_handler or signal.SIG_DFL)
            self._upstream.is_checkpoint_requested = False

    def is_requested(self, accelerator: Accelerator) -> bool:
        """Whether any process has had the signal."""
        requested = self._upstream.is_checkpoint_requested
        if accelerator.num_processes == 1:
            return requested
        return bool(accelerator.reduce(torch.tensor(float(requested), device=accelerator.device)))

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Upstream waits 3 seconds, lest SIGKILL follow and break the checkpoint. Ours can't be left broken.
        self._upstream.is_checkpoint_requested = True
