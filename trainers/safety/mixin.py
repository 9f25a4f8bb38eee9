"""The safeguards, as a base class of every trainer."""

from contextlib import ExitStack, nullcontext
from typing import Any

from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, has_length

from ...core.checks.empty_data import BatchCounter, naming_empty_stream, no_rows, require_rows
from ...core.checks.first_steps import FirstSteps
from ...core.checks.launch import check_launch
from ...core.checks.model import check_registration
from ...core.checks.non_finite import StepGuard
from ...core.frozen import FrozenModules
from ...core.upstream.engine import is_sharded_at_load, unwrap
from ...core.upstream.foreign_config import config_for_upstream
from ...core.upstream.fsdp import shard_with_its_part, share_tied_shards
from ...core.upstream.stand_ins import lent
from ...errors import DataError, SettingError
from ..arguments import SafetySettings, with_defaults
from ..signatures import extends
from .resumable import ResumableTrainer


class SafeTrainer(ResumableTrainer):
    """A `Trainer` that names mistakes early, skips non-finite updates and keeps its checkpoints whole."""

    # These exist during `train`, as far as the settings ask for them.
    _first_steps: FirstSteps | None = None
    _frozen: FrozenModules | None = None
    _guard: StepGuard | None = None
    _loss_before_step: Tensor | None = None

    @extends(Trainer.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as self._setting_up:
            super().__init__(*args, **kwargs)

    @property
    def _safety(self) -> SafetySettings:
        return with_defaults(self.args, SafetySettings)

    def _non_finite_cause(self) -> str:
        """What this process saw go wrong in a step that is being skipped, as a sentence, or "" if it saw nothing."""
        return ""

    def create_accelerator_and_postprocess(self) -> None:
        shard_with_its_part(self.model)
        super().create_accelerator_and_postprocess()

    def _validate_args(self) -> None:
        super()._validate_args()
        check_launch(self)
        if self._safety.max_skipped_steps < 1:
            raise SettingError(f"max_skipped_steps is {self._safety.max_skipped_steps}. Set it to 1 or more.")
        if self.args.enable_jit_checkpoint and self.args.save_only_model:
            raise SettingError("enable_jit_checkpoint needs the optimizer's state to resume. Unset save_only_model.")
        self._setting_up.enter_context(config_for_upstream(self.model, self.processing_class))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train as `Trainer.train` does. With `resume_from_checkpoint=True`, go on from the newest whole checkpoint."""
        with self._setting_up:
            self._setting_up.enter_context(config_for_upstream(self.model, self.processing_class))
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        shard_with_its_part(model)
        if getattr(self, "is_in_train", False):
            self._setting_up.enter_context(config_for_upstream(model, self.processing_class))
        return model

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        if self._safety.run_checks:
            check_registration(unwrap(self.model))
            if self.args.eval_strategy != "no":
                require_rows(self.eval_dataset, "eval_dataset")
        try:
            return super()._inner_training_loop(batch_size, *args, **kwargs)
        finally:
            if self._frozen:
                self._frozen.release()
            self._first_steps = self._frozen = self._guard = self._loss_before_step = None

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        model = unwrap(self.model)
        if is_sharded_at_load(model):
            share_tied_shards(model)
        self._first_steps = FirstSteps(model) if self._safety.run_checks else None
        self._frozen = FrozenModules(model) if self._safety.keep_frozen_in_eval else None
        self._guard = StepGuard(model, self.accelerator, self._skips, self._safety.max_skipped_steps)
        return prepared

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        if self._first_steps and self.is_local_process_zero():
            self._first_steps.report()
        output = super()._finalize_training(*args, **kwargs)
        return output._replace(training_loss=output.metrics.get("train_loss", output.training_loss))

    # One step

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        self._setting_up.close()
        with naming_empty_stream("train_dataset"):
            batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._guard:
            if not batches and self.state.global_step == 0:
                raise no_rows("train_dataset")
            self._guard.begin_step()
            self._loss_before_step = self._tr_loss.clone()
        return batches, num_items

    def compute_loss_context_manager(self) -> ExitStack:
        # This is upstream's one call between `model.train()` and the loss, whoever has overridden `compute_loss`.
        if self._frozen:
            self._frozen.hold()
        return super().compute_loss_context_manager()

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        with self._first_steps.backward_pass() if self._first_steps else nullcontext():
            loss = super().training_step(model, inputs, num_items_in_batch)
        if self._guard:
            self._guard.add_loss(loss)
        return loss

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        # Upstream calls this once a step, between the last backward pass and the optimizer.
        grad_norm = super()._get_grad_norm(model, grad_norm)  # type: ignore[no-untyped-call]
        # DeepSpeed has already used its gradients and dropped them.
        if self._first_steps and self.is_local_process_zero() and not self.is_deepspeed_enabled:
            self._first_steps.note_gradients()
        if self._guard and not self._guard.is_healthy(grad_norm):
            self._skip_step(model, self._guard)
        return grad_norm

    def _skip_step(self, model: nn.Module, guard: StepGuard) -> None:
        # An optimizer leaves a parameter without a gradient alone: no decay, no momentum and no count.
        model.zero_grad()
        if self.optimizer is not None:
            self.optimizer.zero_grad()
        if self._loss_before_step is not None:
            self._tr_loss.copy_(self._loss_before_step)
        guard.skip(self.state.global_step + 1, self._non_finite_cause())

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as `Trainer.log` does, with skipped steps counted, and left out of the loss."""
        # A user's own `log({"loss": ...})` comes without a start time.
        if self._guard and "loss" in logs and start_time is not None:
            logs["loss"] = self._guard.logged_loss(logs["loss"])
        if self._guard and "train_loss" in logs:
            logs["train_loss"] = self._guard.run_loss(logs["train_loss"])
        if self._skips.total and ("loss" in logs or "train_loss" in logs):
            logs["skipped_steps"] = self._skips.total
        super().log(logs, start_time)

    # Empty data sets

    def _get_dataloader(self, dataset: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        name = {"Training": "train_dataset", "Evaluation": "eval_dataset"}.get(description, "test_dataset")
        require_rows(dataset, name)
        # Pinning is on by default, and on a CPU does nothing but warn.
        with lent(self.args, dataloader_pin_memory=self.args.dataloader_pin_memory and self.args.device.type != "cpu"):
            loader = super()._get_dataloader(dataset, description, *args, **kwargs)
        if self.args.dataloader_drop_last and has_length(loader) and len(loader) == 0:
            raise DataError(
                f"{name} has {len(dataset)} rows, too few for one batch, and dataloader_drop_last drops them all. "
                "Lower the batch size."
            )
        return loader

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Evaluate as `Trainer.evaluate` does. An empty data set is an error."""
        require_rows(self.eval_dataset if eval_dataset is None else eval_dataset, "eval_dataset")
        return super().evaluate(eval_dataset, *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        self.add_callback(counter := BatchCounter())
        try:
            with naming_empty_stream(name := f"The {metric_key_prefix} data set"):
                output = super().evaluation_loop(
                    dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
                )
        finally:
            self.remove_callback(counter)
        if not counter.batches:
            raise no_rows(name)
        return output
