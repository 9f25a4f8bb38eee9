"""The trainer for models whose input is their target."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput

from ..collators.autoencoder import AutoencoderCollator
from ..collators.images import as_processor
from ..core.autoencoding.activations import ActivationDataset, TokenOrder, loader_settings, move_language_models
from ..core.autoencoding.anomalies import report, row_index, with_labels
from ..core.autoencoding.dead_latents import IdleStepCounter
from ..core.autoencoding.description import Description, load_processor
from ..core.autoencoding.evaluation import ReconstructionEvaluation
from ..core.autoencoding.fitting import Fitting
from ..core.autoencoding.inference import Inference
from ..core.autoencoding.input_scale import restore_input_scales
from ..core.autoencoding.inputs import fitted_collator
from ..core.autoencoding.interpreting import top_examples
from ..core.autoencoding.noise import Noise, awaiting_noise, noise_function, with_noise
from ..core.autoencoding.pictures import Picture, pixel_scale
from ..core.autoencoding.reconstructor import Reconstructor
from ..core.autoencoding.rows import Replayed, first_of, in_batches, replayed
from ..core.autoencoding.run import Run, latest_description
from ..core.autoencoding.score_plot import plot_scores
from ..core.autoencoding.stopping import StopAtPlateau
from ..core.autoencoding.tables import MarkedRowsAttribute, is_table
from ..core.autoencoding.time_order import with_places
from ..core.autoencoding.windows import without_short_series
from ..core.averaging import MODEL_FOLDER
from ..core.loading.frames import as_rows
from ..core.loading.repeats import rows_in_all
from ..core.model.forward import own_module
from ..core.objective.evaluation import Evaluation, Request
from ..core.settings import ArgsWithDefaults, OwnState, setting
from ..core.signatures import extends, overrides
from ..core.upstream.attributes import temporarily
from ..core.upstream.engine import unwrap
from ..core.upstream.models import loaded_from
from ..errors import SettingError
from ..losses.base import Batch, LossesBySet
from ..losses.term import Per, Term, Terms
from ..models.autoencoders import Autoencoder, VariationalAutoencoder
from ..models.boundary.randomness import seeded
from .arguments import LossArguments
from .hooked_batches import LossState
from .hooked_loop import Collator
from .loss import LossTrainer

# A `training_args.bin` of format version 1 names this module as the home of `AutoencoderArguments`.
sys.modules[f"{__name__}.arguments"] = sys.modules[__name__]

_SEE_THE_BATCH = ("prepare_batch", "training_step", "compute_loss", "run_model")


@dataclass
class AutoencoderArguments(LossArguments):
    """`TrainingArguments` with the settings of `AutoencoderTrainer`."""

    input_column: str | None = setting(None, "The column that holds the input, where several could.")
    target_column: str | None = setting(None, "The column to reconstruct, if that isn't the input.")
    input_argument: str | None = setting(None, "The argument of `forward` that takes the input, where several could.")
    input_type: str | None = setting(None, "'image', 'features', 'sequence' or 'signal'. By default the data tells.")
    image_size: list[int] | None = setting(None, "Resize every image to this side, or height and width.")
    num_channels: int | None = setting(None, "Convert images to grey (1) or colour (3). By default, the model's.")
    pixel_range: list[float] | None = setting(None, "The values of black and white. By default 0 and 1.")
    decoded_cache_mb: float = setting(1024.0, "Memory for decoded training rows, in MiB. 0 turns the cache off.")
    noise: str | None = setting(None, "Corrupt the input, but not the target: 'gaussian', 'dropout' or 'patches'.")
    noise_level: float = setting(0.25, "The Gaussian's standard deviation, or the share that is dropped.")
    noise_patch_size: int = setting(4, "The side of a dropped patch, or the length of a dropped span.")
    output_activation: str | None = setting(None, "'sigmoid' or 'tanh': what takes the output to the data's scale.")
    nll_samples: int = setting(0, "Draws for each example in the importance-sampled `eval_nll`. 0 leaves it out.")
    num_pictured: int = setting(12, "Examples in the picture that each evaluation of images saves. 0 saves none.")
    feature_columns: list[str] | None = setting(None, "A table's columns to reconstruct. By default all that can be.")
    ignore_columns: list[str] | None = setting(None, "A table's columns to leave out.")
    id_column: str | None = setting(None, "The column that names each row. By default one called `id` or `*_id`.")
    normal_label: str | None = setting(None, "The label of normal rows. Only those train the model.")
    false_alarm_rate: float | None = setting(None, "The share of normal rows to flag: 0.01 for a table, otherwise 0.")
    anomaly_score: str | None = setting(
        None, "A table's score: 'error', or 'combined' with each value's rarity, the default for windows.", kw_only=True
    )
    patience_steps: int | None = setting(
        None, "Stop once the held-out error hasn't fallen by 1%% in this many steps.", kw_only=True
    )
    window: int | None = setting(None, "Treat a table as a time series, in windows of this many rows.", kw_only=True)
    time_column: str | None = setting(None, "The column that orders a series. By default the rows do.", kw_only=True)
    series_column: str | None = setting(None, "The column that tells several series apart.", kw_only=True)


@dataclass
class AutoencoderState(LossState):
    run: Run = field(default_factory=partial(Run, None))
    noise: Noise | None = None
    idle_steps: IdleStepCounter = field(default_factory=IdleStepCounter)
    picture: Picture = field(default_factory=partial(Picture, 0, "eval"))
    known_parts: tuple[Any, Reconstructor] | None = None
    pixels: Any = None
    last_evaluation: Any = None


class AutoencoderTrainer(LossTrainer):
    """A `Trainer` for autoencoders, which needs no labels.

    The model returns its own loss, or only a reconstruction. `loss_terms` and `loss=` find what to reconstruct in
    `batch["target"]`. It takes `LossTrainer`'s arguments, with the settings of `AutoencoderArguments`, and this:

    Args:
        noise: A function that corrupts a batch of inputs, for denoising. The target stays clean.
    """

    train_dataset: Any = MarkedRowsAttribute()
    _settings = ArgsWithDefaults(AutoencoderArguments)
    _ours = OwnState(AutoencoderState)
    _lower_is_better = ("mse", "mae", "negative_elbo", "nll", "l0", "dead_latent_share")

    @extends(LossTrainer.__init__)
    def __init__(self, *args: Any, noise: Noise | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = self._settings
        self._ours.noise = noise_function(noise or settings.noise, settings.noise_level, settings.noise_patch_size)
        self.processing_class = as_processor(self.processing_class)
        module = own_module(self.model)
        self._open(loaded_from(module), latest_description(module) if self.train_dataset is None else None)

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Call the model on the input, and on any other column that its `forward` accepts."""
        return self._parts.run(model, batch, overrides(self, "loss_terms"))

    # ---- Using the model ----

    def encode(self, data: Any) -> Tensor | list[Tensor]:
        """The latents of each row of `data`, which is anything that could be a data set.

        They come from the model's `encode`, else from its output `mean`, `quantized` or `latent`, else from its
        `encoder`. Where they differ in length, they are a list.
        """
        return self._inference(data).encode(self._examples(data))

    def reconstruct(self, data: Any) -> Tensor | list[Tensor] | pd.DataFrame:
        """The reconstruction of each row, on the data's scale. No noise is added.

        Uneven sequences give a list. A table gives a DataFrame, in its own units and categories.
        """
        rows = as_rows(data)
        values = self._inference(rows).reconstruct(self._examples(rows))
        result = self._ours.run.in_data_units(values, is_table(rows, self._parts.settings))
        if isinstance(data, pd.DataFrame) and isinstance(result, pd.DataFrame):
            result.index = data.index
        return result

    def reconstruction_error(self, data: Any) -> Tensor:
        """Each row's mean squared error. No noise is added. A table's is that of its scaled values."""
        return self._inference(data).reconstruction_error(self._examples(data))

    def detect_anomalies(self, data: Any) -> pd.DataFrame:
        """A line for each row of `data`, indexed by the rows' ids or file names, or else like the DataFrame.

        Its `score` is the row's mean squared error, unless the setting `anomaly_score` is `combined`.
        `is_anomaly` is there if training fitted a threshold. For a table, `reason` says why a row isn't normal, and
        `<column>_share` is each column's share of the score. A series shorter than `window` has no score or flag.
        """
        rows = as_rows(data)
        inference, run, settings = self._inference(rows), self._ours.run, self._parts.settings
        scores = inference.scores(inference.errors(examples := self._examples(rows)))
        found = report(scores, run.threshold(settings), run.table, row_index(data, rows, settings.id_column))
        return without_short_series(found, examples)

    def top_examples(self, latent: int, data: ActivationDataset | None = None, count: int = 10) -> pd.DataFrame:
        """The `count` tokens on which a latent fires most, the strongest first.

        The columns are `activation`, `token`, `context` (the token and the eight before it), `text`, and that text's
        `row` and the token's `position` in it. `data` is by default the evaluation set, or else the training set.
        """
        if data is None:
            data = first_of(self.train_dataset if self.eval_dataset is None else self.eval_dataset)
        return top_examples(data, self._inference(data), latent, count)

    def sample(
        self, num_samples: int, *, data: Any = None, seed: int | None = None, conditions: Batch | None = None
    ) -> Tensor | pd.DataFrame:
        """Decode random latents.

        A variational model's, or one's trained with `MMD`, come from the standard normal prior. Any other model has
        no prior, so they come from a Gaussian fitted to the latents of up to 1,024 rows.

        Args:
            num_samples: How many to draw.
            data: The rows that show what latents look like. By default the training set, or the evaluation set.
            seed: Draw from this seed, and leave the global generator alone.
            conditions: The decoder's further arguments by name, each one value or a value for each sample.
        """
        if data is None and not isinstance(self._parts.module, VariationalAutoencoder):
            data = first_of(self.eval_dataset if self.train_dataset is None else self.train_dataset)
        inference = self._inference(data)
        drawn = inference.sample(num_samples, self._examples(data), seed, conditions or {})
        return self._ours.run.in_data_units(
            torch.from_numpy(inference.time_first(drawn)) if self._parts.settings.window else drawn
        )

    def interpolate(
        self, start: Any, end: Any, steps: int = 8, *, conditions: Batch | None = None
    ) -> Tensor | pd.DataFrame:
        """Decode `steps` evenly spaced points on the line between two rows' latents, both ends included.

        `conditions` are as for `sample`. By default they go from the one row's to the other's.
        """
        if self._parts.settings.window:
            raise SettingError("`interpolate` goes from one row to another, but this model's latents are of windows.")
        rows = [dict(row) if isinstance(row, pd.Series) else row for row in (start, end)]
        points = self._inference(rows).interpolate(rows, self.encode(rows), steps, conditions or {})
        return self._ours.run.in_data_units(points)

    def _inference(self, data: Any = None) -> Inference:
        self._meet(as_rows(data))
        model = self.model_wrapped if self._is_sharded else self.model
        calls = self.run_model, self.data_collator, self._to_device
        description = self._ours.run.description
        members = description.members or self._members
        return Inference(model, self._parts, *calls, self.accelerator, description, members)

    def _examples(self, data: Any) -> Any:
        return self._ours.run.examples(as_rows(data), self._parts)

    @property
    def _members(self) -> int:
        """How many folds cross-validate a table. Any code of the user's on the way might drop a row's member."""
        module: Any = self._parts.module
        is_routed = type(module) is Autoencoder and not any(overrides(self, name) for name in _SEE_THE_BATCH)
        return int(module.config.members) if is_routed and self._ours.run.table is not None else 1

    @property
    def _parts(self) -> Reconstructor:
        # Building this is slow enough to show in a small model's step, so it is kept until its inputs change.
        module, run = own_module(self.model), self._ours.run
        key = module, self._given_loss(), self._settings.output_activation, run, run.description.kl_weight
        if self._ours.known_parts is None or self._ours.known_parts[0] != key:
            parts = Reconstructor(module, self._given_loss(), run.settings(self._settings), run.description)
            self._ours.known_parts = key, parts
        return self._ours.known_parts[1]

    # ---- What a run knows about its data ----

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """As in `Trainer`, with all that is needed to use the model again: columns, scaling, sizes and threshold."""
        self._meet(None)
        if self.is_in_train:
            self._fitting.fit_threshold()
        super().save_model(output_dir, *args, **kwargs)
        if not self.args.should_save:
            return
        folder, run = Path(output_dir or str(self.args.output_dir)), self._ours.run
        run.save(folder, self._parts, self.data_collator, self.processing_class)
        if self._settings.ema_decay and (folder / MODEL_FOLDER).is_dir():
            with self._fitting.for_other_weights(self._averaged), self._averaged():
                run.save(folder / MODEL_FOLDER, self._parts, self.data_collator, self.processing_class)

    def load_model(self, folder: str | os.PathLike[str]) -> None:
        """Load the weights in a checkpoint or a `save_model` folder, and treat data as that run did.

        A model that came from `from_pretrained(folder)` doesn't need this.
        """
        super().load_model(folder)
        self._open(Path(folder))
        self._ours.run.remember(self._parts, self.data_collator)

    def _open(self, folder: Path | None, latest: Description | None = None) -> None:
        self._ours.run = Run(folder, latest)
        restore_input_scales(own_module(self.model), self._ours.run.description)
        if folder is not None and self.processing_class is None:
            self.processing_class = load_processor(self._ours.run.description.processor, folder)
        self._fit_collator()

    def _meet(self, rows: Any) -> None:
        self.train_dataset = replayed(self.train_dataset)
        move_language_models([first_of(self.train_dataset), rows], self.args.device)
        # A collator of the user's own gets the rows as they are.
        is_ours = isinstance(self.data_collator, AutoencoderCollator)
        if is_ours and self._ours.run.meet(first_of(self.train_dataset), rows, self._parts):
            self._fit_collator()

    def _fit_collator(self) -> None:
        self._ours.known_parts = None
        parts, processor, table = self._parts, self.processing_class, self._ours.run.table
        if isinstance(collator := self.data_collator, AutoencoderCollator):
            self.data_collator = fitted_collator(collator, parts.module, parts.settings, processor, table)
        self._ours.pixels = pixel_scale(self.data_collator, parts.settings, processor)

    # ---- Before and after training ----

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`. Then it fits the anomaly threshold, and warns if the model has learnt nothing."""
        try:
            output = super().train(*args, **kwargs)
        finally:
            self.pop_callback(StopAtPlateau)
        self._fitting.fit_threshold()
        self._ours.run.remember(self._parts, self.data_collator)
        if self._settings.run_checks:
            self._fitting.check_learning()
        return output

    def _before_run(self, resumed_from: Path | None) -> None:
        if resumed_from is not None:
            self._open(resumed_from)
        self._fitting.begin(afresh=resumed_from is None)
        self.pop_callback(StopAtPlateau)  # A run starts again when its batch size is lowered.
        if stopping := self._fitting.stopping(self._ours.noise):
            self.add_callback(stopping)
            if stopping.stopped_at is not None:  # The checkpoint is that of a run that had ended.
                self._ours.setting_up.enter_context(temporarily(self.args, max_steps=stopping.stopped_at))
        self._prepare_defaults()
        if isinstance(self.train_dataset, Replayed):
            self.train_dataset.keeps = False

    def _prepare_defaults(self) -> None:
        self._fitting.fit_defaults(self._has_own_terms())
        self._ours.known_parts = None  # The default loss follows the model's scale.

    @property
    def _fitting(self) -> Fitting:
        self._meet(None)
        rows = first_of(self.train_dataset), first_of(self.eval_dataset)
        return Fitting(self._ours.run, self._parts, self._inference, *rows, self._members)

    # ---- Data ----

    def get_train_dataloader(self) -> Any:
        with temporarily(self.args, **loader_settings(self.train_dataset)):
            return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if isinstance(eval_dataset, str | None) else eval_dataset
        with temporarily(self.args, **loader_settings(data)):
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        with temporarily(self.args, **loader_settings(test_dataset)):
            return super().get_test_dataloader(test_dataset)

    def _default_collator(self) -> Collator:
        return AutoencoderCollator()

    def _rows_to_use(self, dataset: Any, training: bool) -> Any:
        self._meet(dataset)
        if self._ours.set_name in self._ours.collators:
            self._fit_collator()
        if not training:
            return self._examples(dataset)
        if not isinstance(dataset, ActivationDataset):
            return self._fitting.split(dataset, is_first=self._ours.set_name is None).trained
        if self._ours.set_name is not None:
            return dataset  # Beside other sets it is read as a stream.
        shared = rows_in_all(self.accelerator, self._loader_batch_size(True)) if self.args.world_size > 1 else 1
        return TokenOrder(dataset, self.args.seed if self.args.data_seed is None else self.args.data_seed, shared)

    def _rows_to_load(self, dataset: Any, batch_size: int, training: bool) -> Any:
        cache_bytes = int(self._settings.decoded_cache_mb * 2**20) if training else 0
        rows = in_batches(dataset, self.data_collator, cache_bytes, self.args.dataloader_num_workers)
        return super()._rows_to_load(rows, batch_size, training)

    def _complete_batch(self, batch: Any) -> Batch:
        inputs = self._parts.inputs
        batch = inputs.complete(batch)
        if self.args.remove_unused_columns and not self._reads_all_columns():
            # A `compute_loss` written for `Trainer` calls `model(**inputs)`.
            narrow = inputs.only_arguments(batch, self.label_names)
            labels = self._parts.settings.label_names
            batch = narrow if self._ours.evaluation is None else with_labels(narrow, batch, labels)
        return batch if self._ours.noise is None else awaiting_noise(batch)

    def _hands_over_collated(self) -> bool:
        return self._ours.noise is None and super()._hands_over_collated()

    @property
    def _fast_paths(self) -> None:
        return None

    def _after_transfer(self, batch: Any) -> Any:
        return batch if self._ours.noise is None else with_noise(self._ours.noise, batch, self._parts.inputs)

    # ---- The loss ----

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """As in `LossTrainer`. A `compute_loss_func` gets the target as its labels."""
        if self.compute_loss_func is not None:
            inputs = {**inputs, "labels": self._parts.inputs.target(inputs)}
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _given_loss(self) -> Any:
        # The loss decides what the outputs mean, so outside any set it is that of the first.
        if isinstance(loss := self._whole_loss(), LossesBySet) and self._ours.set_name is None:
            return loss.by_name.get(next(iter(self.train_dataset or loss.by_name)))
        return super()._given_loss()

    def _default_terms(self, outputs: Any, batch: Batch) -> Terms:
        return self._parts.default_terms(outputs, batch, self._own_term)

    def _own_loss_per(self, batch: Batch) -> Per:
        return self._reduction.per or "example"

    def _for_probe(self, batch: Batch) -> Batch:
        return self._parts.for_probe(batch)

    def _run_probe(self, model: nn.Module, rows: Batch) -> Any:
        return self._parts.run(model, rows, has_own_terms=False)

    def _outputs_and_terms(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Any, dict[str, Term]]:
        batch.update(self._parts.for_loss(batch))
        trains = self._ours.evaluation is None and torch.is_grad_enabled()
        if self._driver.step is None or not trains or not self._parts.sparse_parts:
            return super()._outputs_and_terms(model, batch)
        with self._ours.idle_steps.watching(
            self._parts.sparse_parts, batch, self._driver.step.counts_now(self.accelerator)
        ):
            return super()._outputs_and_terms(model, batch)

    def _rehearse_step(self, *args: Any) -> dict[str, Any]:
        if not self.is_in_train:
            self._prepare_defaults()
        with temporarily(self._ours, idle_steps=IdleStepCounter()):
            return super()._rehearse_step(*args)

    def _end_step(self, skipped: bool) -> None:
        super()._end_step(skipped)
        self._ours.idle_steps.end_step(skipped)

    # ---- Evaluation ----

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """As in `Trainer`, but seeded, and with the built-in metrics and a picture."""
        if self.is_in_train and self._parts.settings.normal_label is not None:
            self._fitting.fit_threshold()  # Precision and recall need the threshold of the model as it is now.
        # Building a loader draws from the global generator too, so the seed goes around all of it.
        with seeded(self.args.seed, self.args.device):
            metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        # Only now has TensorBoard's callback opened its writer for certain.
        self._ours.picture.publish(
            Path(self.args.output_dir or ""), self.state.global_step, self.callback_handler.callbacks
        )
        return metrics

    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """As in `Trainer`, but seeded. The predictions are the reconstructions, and the labels are the targets.

        A time series gets them for each row, and a plot of its scores in `output_dir`.
        """
        with seeded(self.args.seed, self.args.device):
            output = super().predict(test_dataset, ignore_keys, metric_key_prefix)
        if self._parts.settings.window:
            self._plot_scores(test_dataset, self.detect_anomalies(test_dataset))
        evaluation: ReconstructionEvaluation = self._ours.last_evaluation
        return evaluation.as_predicted(output)

    def _plot_scores(self, data: Any, found: pd.DataFrame) -> None:
        if (settings := self._parts.settings).window and self.is_world_process_zero():
            plot_scores(found, with_places(as_rows(data), settings), self._ours.run.threshold(settings), settings)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        uses_average = self._settings.ema_decay and self._settings.eval_with_ema
        has_threshold = self._ours.run.description.threshold is not None
        with self._fitting.for_other_weights(self._averaged) if uses_average and has_threshold else nullcontext():
            output = super().evaluation_loop(dataloader, *args, **kwargs)
            evaluation: ReconstructionEvaluation = self._ours.last_evaluation
            weights = self._averaged if uses_average else nullcontext
            return evaluation.completed(output, getattr(dataloader, "dataset", None), weights, self._is_sharded)

    def _averaged(self) -> AbstractContextManager[None]:
        return self._companions.averaged(unwrap(self.model), self.optimizer)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """As in `Trainer`, with the reconstructions as predictions and the targets as labels."""
        evaluation = self._ours.evaluation
        with evaluation.watching_latents() if isinstance(evaluation, ReconstructionEvaluation) else nullcontext():
            result = super().prediction_step(model, inputs, *args, **kwargs)
        if "inputs" in self.args.include_for_metrics:
            # Upstream goes on to read the input under the model's `main_input_name`, and a plain module has none.
            batch = self._complete_batch(inputs)
            name = getattr(self.model, "main_input_name", "input_ids")
            inputs.setdefault(name, batch[self._parts.inputs.key(batch)])
        return result

    def _new_evaluation(self, request: Request) -> Evaluation:
        draws = not request.is_prediction and self.is_world_process_zero()
        self._ours.picture = Picture(self._settings.num_pictured if draws else 0, request.prefix)
        evaluation = ReconstructionEvaluation(
            request, self._inference(), self._ours.run, self._ours.pixels, self._ours.picture
        )
        self._ours.last_evaluation = evaluation
        return evaluation
