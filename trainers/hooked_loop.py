"""`Trainer`'s loops, with their private methods turned into named hooks and calls of our components."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import (
    EvalLoopOutput,
    TrainOutput,
    default_compute_objective,
    has_length,
)

from ..core.checkpoints.data_position import ResumedLoader
from ..core.checkpoints.progress import Progress, checkpoint_to_resume
from ..core.checkpoints.run_folder import RunFolder
from ..core.checks.empty_data import BatchCounter, no_rows, require_batches, require_rows
from ..core.checks.launch import check_launch, check_settings
from ..core.checks.model import check_registration
from ..core.checks.rows import naming_rows
from ..core.checks.safeguards import Safeguards
from ..core.fast.paths import FastPaths
from ..core.fast.report import Status
from ..core.loading.frames import RowsAttribute, as_rows
from ..core.loading.sets import SetBatches, SetLoader
from ..core.model.forward import adapter_arguments
from ..core.model.stand_ins import with_checkpointing_switch, with_transformers_config
from ..core.objective.diagnosis import TermGradients
from ..core.objective.direction import choose_direction
from ..core.objective.driver import StepDriver
from ..core.objective.side_optimizer import settle_weights
from ..core.objective.terms import TermLog
from ..core.scoring.scorer import Scorer
from ..core.sequences.base import new_scorer
from ..core.settings import OwnState
from ..core.signatures import by_name, extends, overrides, tolerating
from ..core.upstream.attributes import temporarily
from ..core.upstream.engine import is_sharded_at_load, shards_parameters, unwrap
from ..core.upstream.fsdp import shard_with_its_part, share_tied_shards
from ..core.upstream.layers import keep_4_bits_differentiable
from ..core.upstream.preemption import Preemption
from .hooked_optimizer import HookedOptimizer, OptimizerState

Collator = Callable[[Any], Any]

# Methods that gained a last argument upstream, which most tutorials still override them without. Each has that
# argument's position, unless upstream passes it by name.
_LATER_ARGUMENTS = {
    "compute_loss": ("num_items_in_batch", None),
    "log": ("start_time", 2),
    "_get_train_sampler": ("", 1),
}


@dataclass
class RunState(OptimizerState):
    """
    Attributes:
        setting_up: Upstream reads a model's config while it sets up, in the constructor and at the start of `train`.
        items_in_step: The `num_items_in_batch` of the running `training_step`, which decides whether it divides.
        term_gradients: Is given the terms while a step is diagnosed.
        own_figures: The names of the evaluation figures that upstream wouldn't have reported.
    """

    setting_up: ExitStack = field(default_factory=ExitStack)
    during_step: ExitStack = field(default_factory=ExitStack)
    safeguards: Safeguards | None = None
    preemption: Preemption | None = None
    scorer: Scorer | None = None
    drivers: dict[str | None, StepDriver] = field(default_factory=dict)
    term_log: TermLog = field(default_factory=TermLog)
    term_gradients: TermGradients | None = None
    staging_folder: Path | None = None
    items_in_step: Any = None
    own_figures: set[str] = field(default_factory=set)


class HookedLoop(HookedOptimizer):
    """Calls the safeguards and the hooks at the right points of the loop."""

    train_dataset: Any = RowsAttribute()
    eval_dataset: Any = RowsAttribute()
    _extra_columns: tuple[str, ...] = ()
    """Columns to keep, although `forward` doesn't take them."""
    _signature_columns: Any
    _ours = OwnState(RunState)
    _lower_is_better: tuple[str, ...] = ()
    """The built-in figures that fall as a model improves, besides the losses."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, (argument, position) in _LATER_ARGUMENTS.items():
            if (method := tolerating(getattr(cls, name), argument, position)) is not getattr(cls, name):
                setattr(cls, name, method)

    @extends(Trainer.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = by_name(super(HookedLoop, type(self)).__init__, *args, **kwargs)
        self.args, self.processing_class = given.get("args"), given.get("processing_class")  # type: ignore[assignment]
        check_settings(self.args, self._settings)
        with self._ours.setting_up:
            self._adopt(given.get("model"))
            super().__init__(*args, **kwargs)
        check_launch(self.model, self.accelerator, self.args, self.get_tp_size())
        self._ours.has_users_optimizer = self.optimizer is not None
        choose_direction(self.args, self._lower_is_better)

    # ---- The hooks ----

    @property
    def _fast_paths(self) -> FastPaths | None:
        return self._scorer.paths

    @property
    def _scorer(self) -> Scorer:
        self._ours.scorer = self._ours.scorer or new_scorer(self._settings, self._is_sharded)
        return self._ours.scorer

    @property
    def _driver(self) -> StepDriver:
        state = self._ours
        if (name := state.set_name) not in state.drivers:
            observer = state.term_gradients.add_turn if state.term_gradients else None
            state.drivers[name] = StepDriver(self.accelerator, self._settings, state.term_log, name, observer)
        return state.drivers[name]

    def fast_path_report(self) -> dict[str, Status]:
        """For each fast path, whether it was `on` when it was last needed, and if not, the `reason`."""
        return dict(self._scorer.paths.report.statuses)

    def _before_run(self, resumed_from: Path | None) -> None:
        """Called before a run builds its loader."""

    def _rows_to_use(self, dataset: Any, training: bool) -> Any:
        """The rows of `dataset` that are sampled from."""
        return dataset

    def _on_predicted(self, loss: Tensor | None) -> None:
        """Called with the loss that `prediction_step` has returned for a batch, whoever wrote it."""

    def _rows_to_load(self, dataset: Any, batch_size: int, training: bool) -> Any:
        """What the loader reads in place of `dataset`."""
        return dataset

    def _loader_collator(self, collator: Collator, rows: Any) -> Collator:
        """What collates `rows` in place of `collator`."""
        return collator

    def _loader_of_sets(self, datasets: Mapping[str, Any], batch_size: int) -> SetLoader:
        raise NotImplementedError

    def _selects_columns(self, dataset: Any) -> bool:
        """Whether `_loader_collator` decides which columns stay, so that upstream must remove none."""
        return False

    def _after_transfer(self, batch: Any) -> Any:
        """The batch to use, once it is on the device."""
        return batch

    def _check_rows(self, rows: list[Any]) -> None:
        """Raise the `RowError` that a batch of these rows would."""

    def _begin_run(self, resumed_from: Path | None) -> None:
        """Called before the first step, when the engine has prepared the model and any checkpoint is loaded."""

    def _end_step(self, skipped: bool) -> None:
        """Called between a step's last backward pass and the optimizer."""
        if self._fast_paths is not None:
            self._fast_paths.cooldown.release()
        for driver in self._ours.drivers.values():
            driver.end_step(skipped)

    def _run_folder(self, trial: Any = None) -> RunFolder:
        return RunFolder(self._get_output_dir(trial), self.accelerator)

    # ---- Upstream's private state, under names of ours ----

    def _to_device(self, batch: Any) -> Any:
        return self._prepare_inputs(batch)

    def _count_labels(self, batches: list[Any]) -> Any:
        return self._get_num_items_in_batch(batches, self.args.device)

    def _columns_kept_upstream(self) -> list[str]:
        self._set_signature_columns_if_needed()
        return list(self._signature_columns)

    def _loader_batch_size(self, training: bool) -> int:
        return int(self._train_batch_size if training else self.args.eval_batch_size)

    @property
    def _model_shifts_labels(self) -> bool:
        return self._loss_shifts_labels

    @property
    def _is_sharded(self) -> bool:
        return shards_parameters(self.accelerator, self.model)

    # ---- Setting up ----

    def _adopt(self, model: Any) -> None:
        shard_with_its_part(model)
        keep_4_bits_differentiable(model)
        self._ours.setting_up.enter_context(with_transformers_config(model, self.processing_class))

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        self._adopt(model)
        return model

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train as `Trainer.train` does. With `resume_from_checkpoint=True`, go on from the newest whole checkpoint."""
        if resume_from_checkpoint:
            resume_from_checkpoint = str(checkpoint_to_resume(resume_from_checkpoint, self._run_folder(), self.model))
        with self._ours.setting_up, naming_rows(self.train_dataset, "train_dataset", self._check_rows):
            self._ours.setting_up.enter_context(with_transformers_config(self.model, self.processing_class))
            self._ours.setting_up.enter_context(with_checkpointing_switch(self.model))
            output: TrainOutput = super().train(resume_from_checkpoint, *args, **kwargs)
        settle_weights(self.optimizer)
        # `log` has taken the skipped steps out of this metric.
        return output._replace(training_loss=output.metrics.get("train_loss", output.training_loss))

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        if self._settings.run_checks:
            check_registration(unwrap(self.model))
            if self.args.eval_strategy != "no":
                require_rows(self.eval_dataset, "eval_dataset")
        self._ours.progress = Progress(kwargs.get("resume_from_checkpoint"))
        if self._ours.progress.resumed_from is None and self.args.save_strategy != "no":
            self._run_folder(kwargs.get("trial")).warn_of_earlier_run()
        self._before_run(self._ours.progress.resumed_from)
        try:
            with self._preemption.listening() if self._preemption else nullcontext(), self._ours.during_step:
                return super()._inner_training_loop(batch_size, *args, **kwargs)
        finally:
            if self._ours.safeguards:
                self._ours.safeguards.close()
            self._ours.safeguards = None
            self._ours.drivers = {}

    def hyperparameter_search(
        self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Search as `Trainer` does. Its default objective doesn't see the figures that only this trainer reports."""

        def objective(metrics: dict[str, float]) -> float:
            return default_compute_objective({k: v for k, v in metrics.items() if k not in self._ours.own_figures})

        return super().hyperparameter_search(hp_space, compute_objective or objective, *args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        dataset = getattr(dataloader, "dataset", None)
        self._ours.progress.layout = {
            "batch size": self._train_batch_size,
            "accumulation": args.gradient_accumulation_steps,
            "processes": self.accelerator.num_processes,
            "batches in an epoch": len(dataloader) if has_length(dataloader) else None,
            "rows": len(dataset) if dataset is not None and has_length(dataset) else None,
        }
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, num_update_steps_per_epoch: int, num_train_epochs: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        start = super()._init_training_state(max_steps, num_update_steps_per_epoch, num_train_epochs, *args, **kwargs)
        step = self.state.global_step
        if self._ours.progress.resumed_from and step >= max_steps:
            return num_train_epochs, 0  # Upstream would take one step more.
        return self._ours.progress.start(start, step, self.args.process_index, not self.args.ignore_data_skip)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._ours.term_log, self._ours.drivers = TermLog(), {}
        prepared = super()._prepare_for_training(*args, **kwargs)
        if is_sharded_at_load(model := unwrap(self.model)):
            share_tied_shards(model)
        loss = self._companions.loss.module
        self._ours.safeguards = Safeguards(model, loss, self.accelerator, self._settings, self._ours.progress.skips)
        if self._fast_paths is not None:
            self._fast_paths.cooldown.load(self._ours.progress.resumed_from, self.args.process_index)
        self._begin_run(self._ours.progress.resumed_from)
        return prepared

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> TrainOutput:
        if self._ours.safeguards:
            self._ours.safeguards.report()
        # With a limit of 1, upstream deletes every `checkpoint-*` but the best, whoever wrote it.
        limit = self.args.save_total_limit
        with temporarily(self.args, save_total_limit=None):
            output: TrainOutput = super()._finalize_training(trial, *args, **kwargs)  # type: ignore[no-untyped-call]
        if limit == 1 and (best := self.state.best_model_checkpoint) and not self._ours.progress.preempted:
            self._run_folder(trial).rotate(1, keep=[Path(best)])
        return output

    # ---- Data ----

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, sampler_fn: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        name = {"Training": "train_dataset", "Evaluation": "eval_dataset"}.get(description, "test_dataset")
        require_rows(dataset, name)
        if description == "Training" and isinstance(dataset, Mapping):
            return self._loader_of_sets(dataset, batch_size)
        dataset = self._rows_to_use(as_rows(dataset), description == "Training")
        rows = self._rows_to_load(dataset, batch_size, description == "Training")
        # A sampler that groups by length reads the data set itself.
        sample = sampler_fn and (lambda kept: sampler_fn(kept if rows is dataset else dataset))
        loader = super()._get_dataloader(rows, description, batch_size, sample, *args, **kwargs)
        inner = getattr(loader, "base_dataloader", loader)
        inner.collate_fn = self._loader_collator(inner.collate_fn, rows)
        # Pinning is on by default, and on a CPU does nothing but warn.
        inner.pin_memory = inner.pin_memory and self.args.device.type != "cpu"
        if self.args.dataloader_drop_last:
            require_batches(loader, dataset, name)
        return loader

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        extra = [*self._extra_columns, *adapter_arguments(self.model)]
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, *extra]))

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        return dataset if self._selects_columns(dataset) else super()._remove_unused_columns(dataset, description)

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        if self._selects_columns(None):
            return data_collator
        return super()._get_collator_with_removed_columns(data_collator, description)

    def _prepare_inputs(self, inputs: Any) -> Any:
        return self._after_transfer(super()._prepare_inputs(inputs))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        progress, skip = self._ours.progress, partial(super().get_resumed_dataloader, dataloader)
        if progress.position.at_epoch_start is None:
            return skip(num_batches)
        restore = partial(super()._load_rng_state, str(progress.resumed_from))
        restore()
        progress.restores_random_state = True
        return ResumedLoader(dataloader, progress.position, skip, restore)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        # Upstream loads it after fetching the first step's batches, which would undo the draws that they made.
        if not self._ours.progress.restores_random_state:
            super()._load_rng_state(checkpoint)

    # ---- One step ----

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(loader := kwargs["train_dataloader"], SetLoader):
            loader.go_to(kwargs["epoch"])
        super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        self._ours.setting_up.close()
        followed = self._ours.progress.position.follow(epoch_iterator, num_batches)
        batches, num_items = super().get_batch_samples(followed, num_batches, device)
        if self._ours.safeguards:
            if not batches and self.state.global_step == 0:
                raise no_rows("train_dataset")
            self._ours.safeguards.non_finite.begin_step(self._tr_loss)
            if not self.is_deepspeed_enabled and not overrides(self, "training_step"):
                # The filter waits for each micro-batch's loss, and a step with a non-finite one is left out anyway.
                self._ours.during_step.enter_context(temporarily(self.args, logging_nan_inf_filter=False))
        return batches, num_items

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if hasattr(self.compute_loss, "ignored_argument") and self.compute_loss_func is None:
            num_items_in_batch = None  # That override returns a mean, which upstream divides only if it has no count.
        self._ours.items_in_step = num_items_in_batch
        try:
            with self._ours.safeguards.micro_batch() if self._ours.safeguards else nullcontext():
                loss = super().training_step(model, inputs, num_items_in_batch)
        finally:
            self._ours.items_in_step = None
        if self._ours.safeguards:
            self._ours.safeguards.non_finite.add_loss(loss)
        return loss

    def floating_point_ops(self, inputs: Any) -> int:
        return sum(map(super().floating_point_ops, inputs.values() if isinstance(inputs, SetBatches) else [inputs]))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        for batch in inputs.values() if isinstance(inputs, SetBatches) else [inputs]:
            super()._track_num_input_tokens(batch)  # type: ignore[no-untyped-call]

    def compute_loss_context_manager(self) -> ExitStack:
        # This is upstream's one call between `model.train()` and the loss, whoever has overridden `compute_loss`.
        if self._ours.safeguards:
            self._ours.safeguards.hold_frozen_modules()
            self._add_unfrozen()
        return super().compute_loss_context_manager()

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        # Upstream calls this once a step, between the last backward pass and the optimizer.
        self._ours.during_step.close()
        grad_norm = super()._get_grad_norm(model, grad_norm)
        if self._ours.safeguards:
            if skipped := not self._ours.safeguards.is_healthy(grad_norm):
                steps = {name: driver.step for name, driver in self._ours.drivers.items() if driver.step}
                cause = " ".join(
                    f"{f'In {name!r}: ' if name else ''}{steps[name].non_finite_cause()}" for name in steps
                )
                self._ours.safeguards.non_finite.skip(self.state.global_step + 1, cause, self.optimizer)
            # After an overflow in fp16, a fused optimizer is still called, and leaves the step out by itself.
            self._ours.step_was_skipped = skipped or not (grad_norm is None or math.isfinite(grad_norm))
            self._end_step(skipped)
        return grad_norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as `Trainer.log` does, with skipped steps counted, and left out of the loss."""
        if "loss" in logs:
            logs.update(self._ours.term_log.drain() | self._scorer.paths.report.drain())
        if self._ours.safeguards:
            self._ours.safeguards.non_finite.correct_logs(logs)
        super().log(logs, start_time)

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: nn.Module, trial: Any, epoch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._ours.during_step.close()
        if self._ours.progress.preempted:
            return  # The epoch was cut short. Its evaluation and checkpoint belong to the run that finishes it.
        self._ours.progress.pause(epoch, self.state.global_step)
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, *args, **kwargs)
        if self._preemption and self._preemption.is_requested(self.accelerator):
            if not self._ours.progress.is_saved:
                self._save_checkpoint(model, trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            self._ours.progress.preempted = self.state.global_step < self.state.max_steps
            self.control.should_training_stop = True

    @property
    def _preemption(self) -> Preemption | None:
        callback: Any = self.args.enable_jit_checkpoint and self.pop_callback(JITCheckpointCallback)
        self._ours.preemption = Preemption(callback.jit_manager) if callback else self._ours.preemption
        return self._ours.preemption

    # ---- Evaluation ----

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Evaluate as `Trainer.evaluate` does. An empty data set is an error."""
        require_rows(self.eval_dataset if eval_dataset is None else eval_dataset, "eval_dataset")
        return super().evaluate(eval_dataset, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        model, uses_average = unwrap(self.model), getattr(self._settings, "eval_with_ema", False)
        predict = self.prediction_step

        def prediction_step(*args: Any, **kwargs: Any) -> Any:
            output = predict(*args, **kwargs)
            self._on_predicted(output[0])
            return output

        # This goes around any override, and isn't taken for one.
        vars(prediction_step)["around"] = predict
        self.add_callback(counter := BatchCounter())
        try:
            with (
                temporarily(self, prediction_step=prediction_step),
                naming_rows(getattr(dataloader, "dataset", None), "the evaluation data", self._check_rows),
                self._companions.loss.evaluating(model),
                self._companions.averaged(model, self.optimizer) if uses_average else nullcontext(),
            ):
                output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.remove_callback(counter)
        if not counter.batches:
            raise no_rows("The evaluation data")
        return output
