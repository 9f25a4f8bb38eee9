"""`TaskTrainer`: a trainer from a task's name, a config and the user's files."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from torch import nn
from transformers import IntervalStrategy, Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from ..core.autoencoding.anomalies import row_ids
from ..core.checkpoints.manifest import checkpoints_in
from ..core.loading.frames import as_rows
from ..core.upstream.attributes import temporarily
from ..core.upstream.engine import shards_parameters, unwrap
from ..errors import CheckpointError, DataError, SettingError
from . import sharded
from .assembly import build_trainer, recipe_for
from .callbacks import EvaluationOnly
from .checkpoints import Checkpoint, Start, check_types, find_start, find_weights, require_room
from .data import INPUT_TYPES
from .models import require_model
from .plot import plot_losses
from .saved_config import save_config
from .settings import resolve
from .skipping import skipping_data

logger = logging.getLogger(__name__)


class TaskTrainer:
    """Chooses and builds the trainer for a task. Keywords win over `args`, and `args` over the task's preset.

    Args:
        args: A YAML file, a dict or `TrainingArguments`.
        task: `general`, `text_generation`, `text2text`, `text_classification`, `image_classification`,
            `autoencoder`, `embeds_to_text`, `grpo`, a name given to `register_task`, or a preset's file.
        model: A module, or anything that `model_name` takes. It wins over `model_name`.
        model_name: One of the preset's models, a hub id or a folder.
        tokenizer: A tokenizer or its name. By default the model's.
        train_dataset: A path, a `datasets` object, a PyTorch data set or an iterable of rows.
        eval_dataset: The same, or a dict of them.
        data_collator: Replaces the task's.
        optimizers: An optimizer, or one and its scheduler.
        compute_metrics: A function of an `EvalPrediction`, or a dict or set of functions, metrics and their names.
        callbacks: A callback or several.
        eval_callbacks: Callbacks that get the events of evaluation only.
        pet_method: `lora`, `prompt_tuning`, `prefix_tuning` or `p_tuning`, set up by `pet_config`.
        image_processor: An image processor or its name. By default the model's.
        audio_processor: A feature extractor or its name, which pads the rows of the task `general`.
        save_config: When training starts, write `task_config.yaml`, which repeats the run, to `output_dir`.
        reset_model: Initialise the weights afresh.
        **trainer_kwargs: The trainer's keywords, such as `loss` and `reward_funcs`, and any other key of a config.

    Raises:
        KeyError: The task or the model is unknown.
        SettingError: A key is unknown, or its value is invalid.
    """

    def __init__(
        self,
        args: str | os.PathLike[str] | Mapping[str, Any] | TrainingArguments | None = None,
        task: str = "general",
        model: nn.Module | str | os.PathLike[str] | None = None,
        model_name: str | None = None,
        tokenizer: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        data_collator: Callable[[Any], Any] | None = None,
        optimizers: Any = None,
        compute_metrics: Any = None,
        callbacks: Any = None,
        eval_callbacks: Any = None,
        pet_method: str = "",
        image_processor: Any = None,
        audio_processor: Any = None,
        save_config: bool = False,
        reset_model: bool = False,
        **trainer_kwargs: Any,
    ) -> None:
        named = {
            "task": None if task == "general" else task,
            "model": model,
            "model_name": model_name,
            "tokenizer": tokenizer,
            "train_dataset": train_dataset,
            "eval_dataset": eval_dataset,
            "data_collator": data_collator,
            "optimizers": optimizers,
            "compute_metrics": compute_metrics,
            "callbacks": callbacks,
            "eval_callbacks": eval_callbacks,
            "pet_method": pet_method or None,
            "image_processor": image_processor,
            "audio_processor": audio_processor,
            "save_config": save_config or None,
            "reset_model": reset_model or None,
        }
        # A keyword left at its default doesn't override `args`.
        self._configure(args, {name: value for name, value in named.items() if value is not None} | trainer_kwargs)

    @classmethod
    def _from_options(cls, path: str | None, options: Mapping[str, Any]) -> TaskTrainer:
        """For the command line, where every option that is there overrides the file, `--reset_model false` too."""
        self = cls.__new__(cls)
        self._configure(path, options)
        return self

    def _configure(self, args: object, keywords: Mapping[str, Any]) -> None:
        self._config = resolve(args, keywords)
        self._recipe = recipe_for(self._config)
        self._trainer: Any = None
        self._has_trained_weights = False
        self._only_inferring_from: Path | str | None = None

    @property
    def task(self) -> str:
        """The task's name."""
        return self._config.task.name

    @property
    def model_name(self) -> str | None:
        """The name by which the model was chosen, or the one that it was loaded from."""
        return self._config.model_name

    @property
    def trainer(self) -> Trainer:
        """The trainer, built on first use. Loading any checkpoint but one that it saved builds a new one."""
        if self._trainer is None:
            self._trainer = build_trainer(self._recipe, None, for_training=True)
        trainer: Trainer = self._trainer
        return trainer

    def train(
        self,
        train_checkpoint: Checkpoint = False,
        resume_from_checkpoint: Checkpoint = None,
        resume_training: bool | str | None = None,
        ignore_data_skip: bool | None = None,
        data_skip_steps: int | None = None,
        auto_trans_ckpt: bool | None = None,
        src_strategy: str | None = None,
        transform_process_num: int | None = None,
        do_eval: bool = False,
    ) -> TrainOutput:
        """Train, then save the model and a plot of the losses in `output_dir`. Unset arguments come from the config.

        Args:
            train_checkpoint: The weights to start from: a path, a model's name, or True for the newest whole
                checkpoint in `output_dir`. It wins over `resume_from_checkpoint`.
            resume_from_checkpoint: A checkpoint to go on from, with its optimizer, schedule and place in the data.
            resume_training: Whether to restore the optimizer, schedule and place in the data, or the name of the
                checkpoint to take them from.
            ignore_data_skip: Start the epoch's data from its beginning.
            data_skip_steps: Start after the data of this many steps.
            auto_trans_ckpt: Load the weights of a checkpoint that was sharded for another number of processes.
            src_strategy: Not needed: a sharded checkpoint describes its layout.
            transform_process_num: Not needed either.
            do_eval: Evaluate during training: every `eval_steps` if that is set, otherwise after each epoch.
        """
        check_types(train_checkpoint=train_checkpoint)
        _warn_if_unneeded(src_strategy, transform_process_num)
        start = self._start(train_checkpoint, resume_from_checkpoint, resume_training)
        return self._fit(start, ignore_data_skip, data_skip_steps, auto_trans_ckpt, do_eval)

    def finetune(
        self,
        finetune_checkpoint: Checkpoint = False,
        resume_from_checkpoint: Checkpoint = None,
        resume_training: bool | str | None = None,
        ignore_data_skip: bool | None = None,
        data_skip_steps: int | None = None,
        auto_trans_ckpt: bool | None = None,
        src_strategy: str | None = None,
        transform_process_num: int | None = None,
        do_eval: bool = False,
    ) -> TrainOutput:
        """`train`, starting from the weights in `finetune_checkpoint`, or else from the model's own."""
        check_types(finetune_checkpoint=finetune_checkpoint)
        _warn_if_unneeded(src_strategy, transform_process_num)
        start = self._start(finetune_checkpoint, resume_from_checkpoint, resume_training)
        return self._fit(start, ignore_data_skip, data_skip_steps, auto_trans_ckpt, do_eval)

    def evaluate(
        self,
        eval_dataset: Any = None,
        eval_checkpoint: Checkpoint = False,
        auto_trans_ckpt: bool | None = None,
        src_strategy: str | None = None,
        transform_process_num: int | None = None,
    ) -> dict[str, float]:
        """The metrics on `eval_dataset`, by default the task's. The weights of `eval_checkpoint` stay loaded."""
        check_types(eval_checkpoint=eval_checkpoint)
        _warn_if_unneeded(src_strategy, transform_process_num)
        dataset = self._recipe.eval_dataset if eval_dataset is None else self._recipe.eval_datasets(eval_dataset)
        if dataset is None:
            raise SettingError("There is nothing to evaluate on. Set `eval_dataset`.")
        if self._trainer is None and self._recipe.eval_dataset is None:
            self._recipe.eval_dataset = dataset  # a model may take its shape or classes from it
        trainer = self._for_inference(eval_checkpoint, auto_trans_ckpt)
        metrics: dict[str, float] = trainer.evaluate(self._recipe.each_for_model(dataset, unwrap(trainer.model)))
        return metrics

    def predict(
        self,
        predict_checkpoint: Checkpoint = None,
        auto_trans_ckpt: bool | None = None,
        src_strategy: str | None = None,
        transform_process_num: int | None = None,
        input_data: Any = None,
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """A dict whose `predictions` has an entry for each row, in order.

        Classifiers add `scores`. Autoencoders add `errors`, anomaly `scores`, and for a table `is_anomaly` and each
        column's `shares`. Rows that have an id or come from image files add `ids`.

        Args:
            predict_checkpoint: The weights to use, as for `train`. They stay loaded.
            auto_trans_ckpt: As for `train`, like the next two.
            src_strategy: Not needed.
            transform_process_num: Not needed.
            input_data: A string, list, array, tensor, image, path or data set.
            batch_size: Rows at a time. By default `per_device_eval_batch_size`.
            **kwargs: For `generate`, over the config's `predict_kwargs`.
        """
        check_types(predict_checkpoint=predict_checkpoint)
        if not isinstance(input_data := as_rows(input_data), INPUT_TYPES):
            kind = type(input_data).__name__
            raise TypeError(f"input_data is a {kind}, but must be a string, list, array, tensor, image or path.")
        if isinstance(input_data, list | tuple) and not input_data:
            raise DataError("input_data is empty.")
        if batch_size is not None and batch_size < 1:
            raise SettingError(f"batch_size is {batch_size}, but must be 1 or more.")
        _warn_if_unneeded(src_strategy, transform_process_num)
        trainer = self._for_inference(predict_checkpoint, auto_trans_ckpt)
        given = self._recipe.rows(input_data, trainer)
        rows, ids = self._recipe.for_model(given, unwrap(trainer.model)), row_ids(given, None)
        with ExitStack() as stack:
            stack.enter_context(
                temporarily(
                    trainer.args, per_device_eval_batch_size=batch_size or trainer.args.per_device_eval_batch_size
                )
            )
            # `Trainer` sends the same event for a step of prediction as for a step of evaluation.
            if (evaluation_only := trainer.pop_callback(EvaluationOnly)) is not None:
                stack.callback(trainer.add_callback, evaluation_only)
            result = self._recipe.predict(trainer, rows, **(self._recipe.settings.predict_kwargs | kwargs))
        return result if ids is None else {"ids": ids, **result}

    def _start(self, checkpoint: Checkpoint, resume_from: Checkpoint, resume_training: Checkpoint) -> Start:
        check_types(resume_from_checkpoint=resume_from, resume_training=resume_training)
        settings = self._recipe.settings
        if not checkpoint and resume_from is None:
            checkpoint = settings.train_checkpoint or settings.finetune_checkpoint
            resume_from = settings.resume_from_checkpoint
        if resume_training is None:
            resume_training = settings.resume_training
        return find_start(checkpoint, resume_from, resume_training, self._output_dir, self._config.task.models)

    def _fit(
        self,
        start: Start,
        ignore_data_skip: bool | None,
        data_skip_steps: int | None,
        converts: bool | None,
        do_eval: bool,
    ) -> TrainOutput:
        recipe, settings, arguments = self._recipe, self._recipe.settings, self._recipe.arguments
        ignore_data_skip = arguments.ignore_data_skip if ignore_data_skip is None else ignore_data_skip
        data_skip_steps = settings.data_skip_steps if data_skip_steps is None else data_skip_steps
        do_eval = do_eval or arguments.do_eval
        if data_skip_steps is not None and data_skip_steps < 0:
            raise SettingError(f"data_skip_steps is {data_skip_steps}, but can't be negative.")
        if recipe.train_dataset is None:
            raise SettingError("There is nothing to train on. Set `train_dataset`.")
        if do_eval and recipe.eval_dataset is None:
            raise SettingError("`do_eval` needs an `eval_dataset`.")

        trainer = self._for_training(start, converts)
        require_room(unwrap(trainer.model), self._output_dir)
        if settings.save_config and trainer.args.should_save:
            run = {"do_eval": do_eval, "ignore_data_skip": ignore_data_skip, "data_skip_steps": data_skip_steps}
            save_config(self._config, start, run, self._output_dir)

        strategy = trainer.args.eval_strategy
        if do_eval and strategy == IntervalStrategy.NO:
            strategy = IntervalStrategy.STEPS if trainer.args.eval_steps else IntervalStrategy.EPOCH
        with (
            temporarily(trainer.args, ignore_data_skip=ignore_data_skip, eval_strategy=strategy),
            nullcontext() if data_skip_steps is None or ignore_data_skip else skipping_data(trainer, data_skip_steps),
        ):
            output: TrainOutput = trainer.train(resume_from_checkpoint=str(start.source) if start.resumes else None)
        self._has_trained_weights = True
        trainer.save_model()
        if trainer.is_world_process_zero():
            recipe.save(self._output_dir)
            plot_losses(trainer.state.log_history, self._output_dir)
        return output

    def _for_training(self, start: Start, auto_trans_ckpt: bool | None) -> Any:
        if self._only_inferring_from is not None:
            # The current trainer was built for inference, without the adapter or new head that training may need.
            start.source = start.source or self._only_inferring_from
            self._trainer = self._only_inferring_from = None
        source = start.source
        if start.resumes and isinstance(source, Path) and sharded.is_sharded(source):
            saved_by, running = sharded.process_count(source), self._recipe.arguments.world_size
            if saved_by != running:
                self._require_conversion(source, auto_trans_ckpt)
                logger.warning(
                    "%s was sharded for %d processes, not %d, so only its weights are restored.",
                    source,
                    saved_by,
                    running,
                )
                start.resumes = False
        # A resumed run builds the model that its checkpoint describes, which may differ from the preset's.
        if start.resumes and self._trainer is None and not sharded.is_sharded(Path(str(source))):
            self._trainer = build_trainer(self._recipe, source, for_training=True)
        if not start.resumes:
            if source is not None:
                self._load(source, auto_trans_ckpt, for_training=True)
            if self._trainer is not None and self._config.values.get("optimizers") is None:
                self._trainer.optimizer = None  # an earlier run's momentum isn't part of the weights
            if checkpoints_in(self._output_dir) and self._recipe.arguments.should_save:
                logger.warning(
                    "%s holds checkpoints of an earlier run, so its newest checkpoint may not be this run's. Resume "
                    "that run, or choose another `output_dir`.",
                    self._output_dir,
                )
        return self.trainer

    def _for_inference(self, checkpoint: Checkpoint, auto_trans_ckpt: bool | None) -> Any:
        source = find_weights(checkpoint, self._output_dir, self._config.task.models)
        if source is not None:
            self._load(source, auto_trans_ckpt, for_training=False)
        elif not self._has_trained_weights and self._trainer is None and checkpoints_in(self._output_dir):
            logger.warning("No checkpoint was named, so the model is as it was before the run in %s.", self._output_dir)
        return self.trainer

    def _load(self, source: Path | str, auto_trans_ckpt: bool | None, for_training: bool) -> None:
        trainer, recipe = self._trainer, self._recipe
        is_own = isinstance(source, Path) and self._output_dir.resolve() in (source.resolve(), source.resolve().parent)
        named = source
        with ExitStack() as stack:
            if isinstance(source, str):
                require_model(source, self._config.task.models, recipe.settings)
            elif sharded.needs_joining(source):
                self._require_conversion(source, auto_trans_ckpt)
                source = stack.enter_context(sharded.joined(source))
            if (
                is_own
                and self._has_trained_weights
                and not (trainer.is_deepspeed_enabled or shards_parameters(trainer.accelerator, trainer.model))
            ):
                recipe.load_weights(unwrap(trainer.model), source)
            else:
                self._trainer = build_trainer(recipe, source, for_training)
                self._has_trained_weights, self._only_inferring_from = False, None if for_training else named
        if isinstance(named, Path):
            recipe.restore(self._trainer, named)

    def _require_conversion(self, folder: Path, auto_trans_ckpt: bool | None) -> None:
        if not (self._recipe.settings.auto_trans_ckpt if auto_trans_ckpt is None else auto_trans_ckpt):
            raise CheckpointError(f"{folder} is sharded over processes. Set `auto_trans_ckpt` to join its weights.")

    def _last_evaluation(self) -> dict[str, Any]:
        """The metrics of the last evaluation during training."""
        logs = self.trainer.state.log_history
        return {key: value for entry in logs for key, value in entry.items() if key.startswith("eval_")}

    @property
    def _output_dir(self) -> Path:
        return Path((self._trainer.args if self._trainer else self._recipe.arguments).output_dir)


def _warn_if_unneeded(src_strategy: object, transform_process_num: object) -> None:
    if src_strategy is not None or transform_process_num is not None:
        logger.warning("src_strategy and transform_process_num aren't needed: a sharded checkpoint states its layout.")
