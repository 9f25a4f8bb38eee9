"""`TaskTrainer`: a trainer from a task's name, a config and the user's files."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import datasets
from torch import nn
from transformers import IntervalStrategy, Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from ..core.autoencoding.anomalies import row_ids
from ..core.autoencoding.description import was_trained
from ..core.upstream.attributes import temporarily
from ..core.upstream.engine import shards_parameters, unwrap
from ..errors import CheckpointError, SettingError
from . import sharded
from .assembly import build_trainer, recipe_for
from .callbacks import EvaluationOnly
from .checkpoints import Checkpoint, Start, check_types, find_start, find_weights
from .data import checked_input
from .default_weights import require_trained, run_to_use
from .earlier_runs import held, is_run_or_checkpoint, require_room, set_aside
from .models import fingerprint, require_model
from .plot import plot_losses
from .results import check_output, write_results
from .saved_config import save_config
from .saved_task import form_of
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
        train_dataset: A path, a `datasets` object, a PyTorch data set or an iterable of rows, or a dict of them.
        eval_dataset: The same.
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
        # A trainer that was built to infer lacks the adapter or new head that training may need.
        self._only_infers = False
        self._named_weights: Path | str | None = None
        self._unvetted: list[str] | None = None  # The fingerprint of a model that was built from no checkpoint.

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
            self._unvetted = fingerprint(self._trainer.model)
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

        An earlier run in `output_dir` is moved to a folder inside it, unless this one resumes it.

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
        """The metrics on `eval_dataset`, by default the task's.

        The weights are those of `eval_checkpoint`, which stay loaded. By default they are those that this object last
        trained or loaded, or else the ones trained in `output_dir`, or else the model's own unless they are random.
        """
        check_types(eval_checkpoint=eval_checkpoint)
        _warn_if_unneeded(src_strategy, transform_process_num)
        source = self._weights_for(eval_checkpoint)
        dataset = self._recipe.eval_dataset if eval_dataset is None else self._recipe.eval_datasets(eval_dataset)
        if dataset is None:
            raise SettingError("There is nothing to evaluate on. Set `eval_dataset`.")
        if self._trainer is None and self._recipe.eval_dataset is None:
            self._recipe.eval_dataset = dataset  # a model may take its shape or classes from it
        trainer = self._for_inference(source, bool(eval_checkpoint), auto_trans_ckpt)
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

        Classifiers add `scores`. Autoencoders add `errors`, anomaly `scores`, and for a table `is_anomaly`, `reasons`
        and each column's `shares`. Rows that have an id or come from image files add `ids`.

        Args:
            predict_checkpoint: The weights to use, as for `evaluate`.
            auto_trans_ckpt: As for `train`, like the next two.
            src_strategy: Not needed.
            transform_process_num: Not needed.
            input_data: A string, list, array, tensor, image, path or data set.
            batch_size: Rows at a time. By default `per_device_eval_batch_size`.
            **kwargs: `output` is a `.csv`, `.xlsx` or `.parquet` file for the input rows with their results beside
                them. The others are for `generate`, over the config's `predict_kwargs`.
        """
        check_types(predict_checkpoint=predict_checkpoint)
        input_data = checked_input(input_data)
        if batch_size is not None and batch_size < 1:
            raise SettingError(f"batch_size is {batch_size}, but must be 1 or more.")
        _warn_if_unneeded(src_strategy, transform_process_num)
        settings, output = self._recipe.settings, kwargs.pop("output", None)
        data = input_data, settings.train_dataset, settings.eval_dataset
        file = None if output is None else check_output(output, data)
        source = self._weights_for(predict_checkpoint)
        input_data = self._recipe.read(input_data) if self._recipe.is_path(input_data) else input_data
        trainer = self._for_inference(source, bool(predict_checkpoint), auto_trans_ckpt)
        given = self._recipe.rows(input_data, trainer)
        rows, ids = self._recipe.for_model(given, unwrap(trainer.model)), row_ids(given, None)
        batch_size = batch_size or trainer.args.per_device_eval_batch_size
        with temporarily(trainer.args, per_device_eval_batch_size=batch_size), ExitStack() as stack:
            # `Trainer` sends the same event for a step of prediction as for a step of evaluation.
            if (evaluation_only := trainer.pop_callback(EvaluationOnly)) is not None:
                stack.callback(trainer.add_callback, evaluation_only)
            # `generate` prefers `max_new_tokens`, which must not outvote a `max_length` that is given here.
            usual = {
                k: v for k, v in settings.predict_kwargs.items() if k != "max_new_tokens" or "max_length" not in kwargs
            }
            result = self._recipe.predict(trainer, rows, **(usual | kwargs))
        result = result if ids is None else {"ids": ids, **result}
        if file is not None and trainer.is_world_process_zero():
            write_results(file, input_data if isinstance(input_data, datasets.Dataset) else given, result)
        return result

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
        recipe.read_as(None)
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
        folder, saves = self._output_dir, trainer.args.should_save
        require_room(unwrap(trainer.model), folder, start)
        strategy = trainer.args.eval_strategy
        if do_eval and strategy == IntervalStrategy.NO:
            strategy = IntervalStrategy.STEPS if trainer.args.eval_steps else IntervalStrategy.EPOCH
        with (
            held(folder) if trainer.is_world_process_zero() else nullcontext(),
            temporarily(trainer.args, ignore_data_skip=ignore_data_skip, eval_strategy=strategy),
            nullcontext() if data_skip_steps is None or ignore_data_skip else skipping_data(trainer, data_skip_steps),
        ):
            trainer.accelerator.wait_for_everyone()  # The others may still be loading what is about to move.
            start = set_aside(folder, start) if saves else start
            trainer.accelerator.wait_for_everyone()
            if settings.save_config and saves:
                run = {"do_eval": do_eval, "ignore_data_skip": ignore_data_skip, "data_skip_steps": data_skip_steps}
                save_config(self._config, start, run, folder)
            self._unvetted = None
            output: TrainOutput = trainer.train(resume_from_checkpoint=str(start.source) if start.resumes else None)
            self._has_trained_weights = True
            trainer.save_model()
            if trainer.is_world_process_zero():
                recipe.save(folder, step=output.global_step)
                plot_losses(trainer.state.log_history, folder)
        return output

    def _for_training(self, start: Start, auto_trans_ckpt: bool | None) -> Any:
        if self._only_infers:
            start.source = start.source or self._named_weights
            self._trainer, self._only_infers = None, False
        source = start.source
        if start.resumes and isinstance(source, Path):
            start.resumes = sharded.fits(source, self._recipe.arguments.world_size, self._converts(auto_trans_ckpt))
        # A resumed run builds the model that its checkpoint describes, which may differ from the preset's.
        if start.resumes and self._trainer is None and not sharded.is_sharded(Path(str(source))):
            self._trainer = build_trainer(self._recipe, source, for_training=True)
        if not start.resumes:
            if source is not None:
                self._load(source, auto_trans_ckpt, for_training=True)
            if self._trainer is not None and self._config.values.get("optimizers") is None:
                self._trainer.optimizer = None  # an earlier run's momentum isn't part of the weights
        return self.trainer

    def _weights_for(self, checkpoint: Checkpoint) -> Path | str | None:
        """The weights to load before inferring, if any. Data is from then on read as their run read its own."""
        source = find_weights(checkpoint, self._output_dir, self._config.task.models)
        if self._unvetted is not None and self._unvetted != fingerprint(self._trainer.model):
            self._unvetted = None  # The user has trained or loaded weights through `trainer`.
        if source is None and (self._trainer is None or self._unvetted is not None):
            source = run_to_use(self._recipe, self._output_dir)
        if source is not None:
            self._recipe.read_as(form_of(source) if isinstance(source, Path) else None)
        return source

    def _for_inference(self, source: Path | str | None, is_named: bool, auto_trans_ckpt: bool | None) -> Any:
        if source is not None:
            self._load(source, auto_trans_ckpt, for_training=False)
            self._named_weights = source if is_named else None
        trainer = self.trainer
        if source is not None or self._unvetted is not None:
            try:
                require_trained(self._recipe, self._output_dir, source)
            except CheckpointError:
                if source is not None:  # A second call must not find the model loaded, and answer with it.
                    self._trainer, self._only_infers = None, False
                raise
        self._unvetted = None
        return trainer

    def _load(self, source: Path | str, auto_trans_ckpt: bool | None, for_training: bool) -> None:
        trainer, recipe = self._trainer, self._recipe
        is_own = isinstance(source, Path) and is_run_or_checkpoint(source, self._output_dir)
        named = source
        with ExitStack() as stack:
            if isinstance(source, str):
                require_model(source, self._config.task.models, recipe.settings)
            elif sharded.needs_joining(source):
                sharded.require_conversion(source, self._converts(auto_trans_ckpt))
                source = stack.enter_context(sharded.joined(source))
            if (
                is_own
                and self._has_trained_weights
                and not (trainer.is_deepspeed_enabled or shards_parameters(trainer.accelerator, trainer.model))
            ):
                recipe.load_weights(unwrap(trainer.model), source)
                recipe.untrained = None
            else:
                # What an evaluation writes belongs to the run that it is about.
                is_run = isinstance(named, Path) and was_trained(named) and "output_dir" not in self._config.given
                folder = Path(named) if is_run and not for_training else None
                self._trainer = build_trainer(recipe, source, for_training, folder)
                self._has_trained_weights, self._only_infers, self._unvetted = False, not for_training, None
        if isinstance(named, Path):
            recipe.restore(self._trainer, named)

    def _converts(self, auto_trans_ckpt: bool | None) -> bool:
        return bool(self._recipe.settings.auto_trans_ckpt if auto_trans_ckpt is None else auto_trans_ckpt)

    @property
    def _output_dir(self) -> Path:
        arguments = self._recipe.arguments if self._trainer is None or self._only_infers else self._trainer.args
        return Path(arguments.output_dir)


def _warn_if_unneeded(src_strategy: object, transform_process_num: object) -> None:
    if src_strategy is not None or transform_process_num is not None:
        logger.warning("src_strategy and transform_process_num aren't needed: a sharded checkpoint states its layout.")
