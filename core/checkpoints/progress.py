"""How far a run has come, so that a resumed one goes on as the uninterrupted one would."""

import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from ...errors import SettingError
from ..checks.non_finite import SkipCount
from ..upstream.engine import is_sharded_at_load
from .data_position import DataPosition
from .manifest import has_optimizer, read_manifest, require_whole
from .run_folder import RunFolder

logger = logging.getLogger(__name__)


def checkpoint_to_resume(request: bool | str | os.PathLike[str], run_folder: RunFolder, model: Any) -> Path:
    """The checkpoint that `resume_from_checkpoint` means, once it is known to be whole."""
    if is_sharded_at_load(model):
        raise SettingError(
            "A model sharded by DistributedConfig can't resume, as transformers doesn't save its optimizer. Start "
            "a new run from the checkpoint with from_pretrained, or shard with DeepSpeed or fsdp=True."
        )
    folder = run_folder.newest() if isinstance(request, bool) else Path(request)
    require_whole(folder)
    if not has_optimizer(folder):
        logger.warning(
            f"{folder} has no optimizer state, as with save_only_model=True. The optimizer and the learning rate "
            "schedule start afresh, so the run won't continue exactly."
        )
    return folder


class Progress:
    """One call of `train`, which starts afresh or from the checkpoint `resumed_from`.

    Attributes:
        unfrozen: The parameters that have joined the optimizer since the first step, in that order.
        layout: The sizes that decide which rows each step gets.
        preempted: Whether a signal has cut the run short.
        restores_random_state: Whether the resumed loader loads the checkpoint's random state, so upstream must not.
    """

    def __init__(self, resumed_from: str | None = None) -> None:
        self.resumed_from = Path(resumed_from) if resumed_from else None
        self._manifest = read_manifest(self.resumed_from) if self.resumed_from else {}
        self.skips = SkipCount(**self._manifest.get("skipped_steps", {}))
        self.unfrozen: list[str] = list(self._manifest.get("unfrozen", ()))
        self.position = DataPosition()
        self.layout: dict[str, int | None] = {}
        self.preempted = self.restores_random_state = False
        self._step = 0
        self._saved_at: tuple[int, bool] | None = None

    def start(self, upstream: tuple[int, int], step: int, process: int, keeps_place: bool) -> tuple[int, int]:
        """The epoch to start in and how many of its batches are done. `upstream` is what `Trainer` makes of them."""
        self._step, self.position = step, DataPosition(*upstream)
        if self.resumed_from is None or not keeps_place:
            return upstream
        saved, batches = DataPosition.load(self.resumed_from, process), self.layout["batches in an epoch"]
        accumulation = self.layout["accumulation"] or 1
        steps = 0 if saved is None else -(-saved.batches // accumulation)
        changes = self._changes(self.resumed_from)
        if saved and batches and not saved.epoch_ended and saved.epoch * -(-batches // accumulation) + steps != step:
            changes = changes or ["the steps in an epoch"]
        if changes:
            logger.warning(
                f"These differ from {self.resumed_from}: {', '.join(changes)}. The data won't continue exactly, so "
                "some rows will be repeated or left out in this epoch."
            )
        if saved is None or changes:
            return upstream
        if not saved.epoch_ended:
            # After an epoch's last step, this runs its end (callbacks, evaluation), which upstream would leave out.
            self.position = saved
            return saved.epoch, steps * accumulation
        if batches is None:
            # Upstream takes a stream for one long epoch, however often it has started over.
            self.position = DataPosition(saved.epoch + 1)
        return self.position.epoch, self.position.batches

    def pause(self, epoch: int, step: int) -> None:
        """Note a point at which a checkpoint may be saved: after each step, and once more at the end of an epoch."""
        self.position.epoch, self.position.epoch_ended = epoch, step == self._step
        self._step = step

    def manifest_entries(self) -> dict[str, Any]:
        return {"skipped_steps": asdict(self.skips), "data_layout": self.layout, "unfrozen": self.unfrozen}

    def note_saved(self) -> None:
        self._saved_at = self._step, self.position.epoch_ended

    @property
    def is_saved(self) -> bool:
        return self._saved_at == (self._step, self.position.epoch_ended)

    def _changes(self, folder: Path) -> list[str]:
        # A checkpoint without a layout still has its batch size.
        size = TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME)).train_batch_size
        saved = self._manifest.get("data_layout") or ({"batch size": size} if size else {})
        now = self.layout
        return [f"{name} ({was} then, {now[name]} now)" for name, was in saved.items() if now.get(name, was) != was]
