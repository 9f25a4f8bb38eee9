"""The half of `SafeTrainer` that saves whole checkpoints and resumes from them exactly."""

import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from safetensors import SafetensorError
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import PreTrainedModel, Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput, has_length, unwrap_peft_model

from ...core.checkpoints import manifest as checkpoints
from ...core.checkpoints import staging
from ...core.checkpoints.data_position import DataPosition, ResumedLoader
from ...core.checkpoints.weights import (
    PROMPT_ENCODER_NAME,
    learns_prompt,
    load_weights,
    save_prompt_encoder,
    unshared,
    weight_files,
)
from ...core.checks.non_finite import SkipCount
from ...core.upstream.engine import is_sharded_at_load, unwrap
from ...core.upstream.preemption import Preemption
from ...errors import CheckpointError, SettingError

logger = logging.getLogger(__name__)


class ResumableTrainer(Trainer):
    """A `Trainer` whose checkpoints are complete or absent, and whose resumed run is the uninterrupted one."""

    _skips = SkipCount()
    _position: DataPosition | None = None
    _resumed_from: Path | None = None
    _last_step = 0
    _staging = False
    _saved_at: tuple[int, bool] | None = None
    _preempted = False
    _random_state_is_replayed = False

    def _save_extra(self, folder: Path) -> None:
        """Add files to a checkpoint. Every process calls this."""

    def _load_extra(self, folder: Path) -> None:
        """Read what `_save_extra` wrote, which a stock checkpoint lacks. Every process calls this on resume."""

    # Saving

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run_folder = Path(self._get_output_dir(trial))
        staged = run_folder / staging.STAGING_NAME / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        folder, best = staging.final_path(staged), self.state.best_model_checkpoint
        self._on_each_disk(partial(staging.clear_staging, run_folder))
        try:
            self._write_checkpoint(model, trial, staged)
            self._on_each_disk(partial(self._publish, staged))
        except (OSError, SafetensorError, RuntimeError) as error:
            self.state.best_model_checkpoint = best
            staging.clear_staging(run_folder)
            # `torch.save` reports a failed write as a RuntimeError from its zip writer.
            if isinstance(error, RuntimeError) and "inline_container" not in str(error):
                raise
            raise CheckpointError(
                f"Couldn't write {folder}: {error}. The earlier checkpoints are intact. Check the free space, then "
                "pass resume_from_checkpoint=True."
            ) from error
        self._saved_at = self._progress()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))
        self._on_each_disk(partial(self._rotate, folder))

    def _write_checkpoint(self, model: nn.Module, trial: Any, staged: Path) -> None:
        staged.mkdir(parents=True, exist_ok=True)
        self._staging = True
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self._staging = False
        if self._position is not None and not self.args.save_only_model:
            self._position.save(staged, self.args.process_index)
        self._save_extra(staged)
        # Upstream looked for the best checkpoint in the staging folder.
        best = staging.final_path(staged).with_name(f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}")
        if best.name == staged.name or best.exists():
            self.state.best_model_checkpoint = str(best)
            if self.args.should_save:
                self.state.save_to_json(str(staged / TRAINER_STATE_NAME))
        self.accelerator.wait_for_everyone()

    def _publish(self, staged: Path) -> None:
        if staged.exists():
            checkpoints.write_manifest(staged, skipped_steps=asdict(self._skips))
            staging.publish(staged)

    def _rotate(self, newest: Path) -> None:
        best = self.state.best_model_checkpoint
        staging.rotate(newest.parent, self.args.save_total_limit, keep=[newest, Path(best or newest)])
        staging.clear_staging(newest.parent)

    def _get_output_dir(self, trial: Any) -> str:
        run_folder = super()._get_output_dir(trial)
        return os.path.join(run_folder, staging.STAGING_NAME) if self._staging else run_folder

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._staging:
            super()._push_from_checkpoint(checkpoint_folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as `Trainer.save_model` does."""
        model = unwrap(self.model)
        if not is_sharded_at_load(model) or isinstance(unwrap_peft_model(model), PreTrainedModel):
            super().save_model(output_dir, _internal_call)
            return
        # `save_pretrained` gathers the shards of a transformers model. Nothing does for a module around one.
        options = StateDictOptions(full_state_dict=True, cpu_offload=not self.args.save_on_each_node)
        self._save(output_dir, get_model_state_dict(model, options=options))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        model = unwrap(self.model)
        if self.args.should_save and not (hasattr(model, "peft_config") or is_sharded_at_load(self.model)):
            # `save_pretrained` deals with the ties that the model declares, and refuses any other.
            declared = getattr(model, "all_tied_weights_keys", ()) if isinstance(model, PreTrainedModel) else ()
            given = model.state_dict() if state_dict is None else state_dict
            saveable = unshared(given, keep_tied=declared)
            if any(saveable[name] is not value for name, value in given.items()):
                state_dict = saveable
        super()._save(output_dir, state_dict)
        if self.args.should_save and learns_prompt(model):
            save_prompt_encoder(state_dict or model.state_dict(), Path(output_dir or str(self.args.output_dir)))

    # Resuming

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        if resume_from_checkpoint:
            resume_from_checkpoint = str(self._checkpoint_to_resume(resume_from_checkpoint))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _checkpoint_to_resume(self, request: bool | str | os.PathLike[str]) -> Path:
        if is_sharded_at_load(self.model):
            raise SettingError(
                "A model sharded by DistributedConfig can't resume, as transformers doesn't save its optimizer. Start "
                "a new run from the checkpoint with from_pretrained, or shard with DeepSpeed or fsdp=True."
            )
        folder = self._newest_checkpoint() if isinstance(request, bool) else Path(request)
        checkpoints.require_whole(folder)
        if not checkpoints.has_optimizer(folder) and self.args.should_save:
            logger.warning(
                f"{folder} has no optimizer state, as with save_only_model=True. The optimizer and the learning rate "
                "schedule start afresh, so the run won't continue exactly."
            )
        return folder

    def _newest_checkpoint(self) -> Path:
        run_folder = Path(self._get_output_dir(None))
        self._on_each_disk(partial(staging.finish_publishing, run_folder))
        own = checkpoints.last_whole_checkpoint(run_folder)
        names: list[Any] = gather_object([own and own.name])
        if None in names:
            raise CheckpointError(
                f"No valid checkpoint found in {run_folder}. Call train() without resume_from_checkpoint to start anew."
            )
        # Nodes with disks of their own may be one checkpoint apart.
        return run_folder / str(min(names, key=lambda name: int(name.rpartition("-")[2])))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self._loads_plainly(resume_from_checkpoint):
            load_weights(unwrap(self.model), resume_from_checkpoint)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        best = str(self.state.best_model_checkpoint)
        if self._loads_plainly(best):
            load_weights(unwrap(self.model), best)
        else:
            super()._load_best_model()

    def _loads_plainly(self, folder: str) -> bool:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            return False
        return bool(weight_files(Path(folder))) or (Path(folder) / PROMPT_ENCODER_NAME).exists()

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        checkpoint = kwargs.get("resume_from_checkpoint")
        self._resumed_from = Path(checkpoint) if checkpoint else None
        manifest = checkpoints.read_manifest(self._resumed_from) if self._resumed_from else {}
        self._skips = SkipCount(**manifest.get("skipped_steps", {}))
        self._position = DataPosition()
        self._saved_at, self._preempted, self._random_state_is_replayed = None, False, False
        with self._preemption.listening() if self._preemption else nullcontext():
            return super()._inner_training_loop(batch_size, *args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        if self._resumed_from:
            self._load_extra(self._resumed_from)
        return prepared

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._epochs_have_length = has_length(dataloader)
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, num_update_steps_per_epoch: int, num_train_epochs: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        """Return the epoch to start in, and how many of its batches are done."""
        epoch, batches = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, *args, **kwargs
        )
        self._last_step = self.state.global_step
        if self._resumed_from is None:
            return epoch, batches
        if self.state.global_step >= max_steps:
            # Upstream would take one step more.
            return num_train_epochs, 0
        self._position = DataPosition(epoch, batches)
        saved = DataPosition.load(self._resumed_from, self.args.process_index)
        if saved is None or self.args.ignore_data_skip:
            return epoch, batches
        accumulation = self.args.gradient_accumulation_steps
        steps = -(-saved.batches // accumulation)
        if saved.epoch_ended:
            # Upstream takes a stream for one long epoch, however often it has started over.
            self._position = self._position if self._epochs_have_length else DataPosition(saved.epoch + 1)
            return self._position.epoch, self._position.batches
        if self._epochs_have_length and saved.epoch * num_update_steps_per_epoch + steps != self.state.global_step:
            logger.warning("The steps in an epoch differ from the checkpoint's, so the data won't continue exactly.")
            return epoch, batches
        # After an epoch's last step, this runs its end (callbacks, evaluation), which upstream would leave out.
        self._position = saved
        return saved.epoch, steps * accumulation

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._position is None or self._position.at_epoch_start is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        restore = partial(super()._load_rng_state, str(self._resumed_from))
        restore()
        self._random_state_is_replayed = True
        return ResumedLoader(dataloader, self._position, partial(super().get_resumed_dataloader, dataloader), restore)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        # Upstream loads it after fetching the first step's batches, which would undo the draws that they made.
        if not self._random_state_is_replayed:
            super()._load_rng_state(checkpoint)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        if self._position is not None:
            epoch_iterator = self._position.follow(epoch_iterator, num_batches)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    # Between steps

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: nn.Module, trial: Any, epoch: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._preempted:
            # The epoch was cut short. Its evaluation and checkpoint belong to the run that finishes it.
            return
        if self._position is not None:
            # Upstream calls this after each step, and once more at the end of an epoch.
            self._position.epoch, self._position.epoch_ended = epoch, self.state.global_step == self._last_step
            self._last_step = self.state.global_step
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, *args, **kwargs)
        if self._preemption and self._preemption.is_requested(self.accelerator):
            if self._saved_at != self._progress():
                self._save_checkpoint(model, trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            self._preempted = self.state.global_step < self.state.max_steps
            self.control.should_training_stop = True

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        limit = self.args.save_total_limit
        if self._preempted:
            # With a limit of 1, upstream would now delete all but the best checkpoint, the one to resume included.
            self.args.save_total_limit = None
        try:
            output: TrainOutput = super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]
            return output
        finally:
            self.args.save_total_limit = limit

    @cached_property
    def _preemption(self) -> Preemption | None:
        callback: Any = self.pop_callback(JITCheckpointCallback)
        return Preemption(callback.jit_manager) if callback else None

    def _progress(self) -> tuple[int, bool]:
        return self.state.global_step, self._position is not None and self._position.epoch_ended

    def _on_each_disk(self, action: Callable[[], None]) -> None:
        """Run `action` on the first node, then on the others, where a shared disk leaves it nothing to do."""
        if self.is_world_process_zero():
            action()
        self.accelerator.wait_for_everyone()
        if self.is_local_process_zero() and not self.is_world_process_zero():
            action()
        self.accelerator.wait_for_everyone()
