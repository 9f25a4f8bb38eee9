"""The trainer for models whose input is their target."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import PredictionOutput

from ..collators.autoencoder import AutoencoderCollator
from ..core.autoencoding.dead_latents import IdleStepCounter
from ..core.autoencoding.evaluation import ReconstructionEvaluation
from ..core.autoencoding.inference import Inference
from ..core.autoencoding.inputs import fitted_collator
from ..core.autoencoding.noise import Noise, awaiting_noise, noise_function, with_noise
from ..core.autoencoding.pictures import Picture, pixel_scale
from ..core.autoencoding.reconstructor import Reconstructor
from ..core.autoencoding.rows import in_batches
from ..core.forward import own_module
from ..core.objective.evaluation import Evaluation, Request
from ..core.randomness import seeded
from ..core.settings import ArgsWithDefaults, setting
from ..core.signatures import extends, overrides
from ..core.upstream.trainer import Collator
from ..losses.base import Batch
from ..losses.term import Term, Terms
from ..models.autoencoders import VariationalAutoencoder
from .arguments import LossArguments
from .loss import LossTrainer

# A `training_args.bin` of format version 1 names this module as the home of `AutoencoderArguments`.
sys.modules[f"{__name__}.arguments"] = sys.modules[__name__]


@dataclass
class AutoencoderArguments(LossArguments):
    """`TrainingArguments` with the settings of `AutoencoderTrainer`."""

    input_column: str | None = setting(None, "The column that holds the input, where several could.")
    target_column: str | None = setting(None, "The column to reconstruct, if that isn't the input.")
    input_argument: str | None = setting(None, "The argument of `forward` that takes the input, where several could.")
    input_type: str | None = setting(None, "'image', 'features' or 'sequence'. By default it is told from the data.")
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


class AutoencoderTrainer(LossTrainer):
    """A `Trainer` for autoencoders, which needs no labels.

    The model returns its own loss, or only a reconstruction. `loss_terms` and `loss=` find what to reconstruct in
    `batch["target"]`. It takes `LossTrainer`'s arguments, with the settings of `AutoencoderArguments`, and this:

    Args:
        noise: A function that corrupts a batch of inputs, for denoising. The target stays clean.
    """

    _settings = ArgsWithDefaults(AutoencoderArguments)

    @extends(LossTrainer.__init__)
    def __init__(self, *args: Any, noise: Noise | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = self._settings
        self._noise = noise_function(noise or settings.noise, settings.noise_level, settings.noise_patch_size)
        self._known_parts: tuple[Any, Reconstructor] | None = None
        if isinstance(self.data_collator, AutoencoderCollator):
            self.data_collator = fitted_collator(
                self.data_collator, self._parts.module, settings, self.processing_class
            )
        self._pixels = pixel_scale(self.data_collator, self._parts.settings, self.processing_class)
        self._idle_steps, self._picture = IdleStepCounter(), Picture(0, "eval")

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Call the model on the input, and on any other column that its `forward` accepts."""
        return self._parts.run(model, batch, overrides(self, "loss_terms"))

    # ---- Using the model ----

    def encode(self, data: Any) -> Tensor | list[Tensor]:
        """The latents of each row of `data`, which is anything that could be a data set.

        They come from the model's `encode`, else from its output `mean`, `quantized` or `latent`, else from its
        `encoder`. Where they differ in length, they are a list.
        """
        return self._inference.encode(data)

    def reconstruct(self, data: Any) -> Tensor | list[Tensor]:
        """The reconstruction of each row, on the data's scale. No noise is added. Uneven sequences give a list."""
        return self._inference.reconstruct(data)

    def reconstruction_error(self, data: Any) -> Tensor:
        """Each row's mean squared error: an anomaly score. No noise is added."""
        return self._inference.reconstruction_error(data)

    def sample(self, num_samples: int, *, data: Any = None, seed: int | None = None) -> Tensor:
        """Decode random latents.

        A variational model's, or one's trained with `MMD`, come from the standard normal prior. Any other model has
        no prior, so they come from a Gaussian fitted to the latents of up to 1,024 rows.

        Args:
            num_samples: How many to draw.
            data: The rows that show what latents look like. By default the training set, or the evaluation set.
            seed: Draw from this seed, and leave the global generator alone.
        """
        if data is None and not isinstance(self._parts.module, VariationalAutoencoder):
            data = self.eval_dataset if self.train_dataset is None else self.train_dataset
            data = next(iter(data.values())) if isinstance(data, dict) else data
        return self._inference.sample(num_samples, data, seed)

    def interpolate(self, start: Any, end: Any, steps: int = 8) -> Tensor:
        """Decode `steps` evenly spaced points on the line between two rows' latents, both ends included."""
        return self._inference.interpolate(start, self.encode([start, end]), steps)

    @property
    def _inference(self) -> Inference:
        model = self.model_wrapped if self._is_sharded else self.model
        return Inference(model, self._parts, self.run_model, self.data_collator, self._to_device, self.accelerator)

    @property
    def _parts(self) -> Reconstructor:
        # Building this is slow enough to show in a small model's step, so it is kept until its inputs change.
        key = own_module(self.model), self.loss, self._settings.output_activation
        if self._known_parts is None or self._known_parts[0] != key:
            self._known_parts = key, Reconstructor(key[0], self.loss, self._settings)
        return self._known_parts[1]

    # ---- Data ----

    def _default_collator(self) -> Collator:
        return AutoencoderCollator()

    def _rows_to_load(self, dataset: Any, batch_size: int, training: bool) -> Any:
        cache_bytes = int(self._settings.decoded_cache_mb * 2**20) if training else 0
        rows = in_batches(dataset, self.data_collator, cache_bytes, self.args.dataloader_num_workers)
        return super()._rows_to_load(rows, batch_size, training)

    def _complete_batch(self, batch: Any) -> Batch:
        inputs = self._parts.inputs
        batch = inputs.complete(batch)
        if self.args.remove_unused_columns and not self._reads_all_columns():
            # A `compute_loss` written for `Trainer` calls `model(**inputs)`.
            batch = inputs.only_arguments(batch, self.label_names)
        return batch if self._noise is None else awaiting_noise(batch)

    def _after_transfer(self, batch: Any) -> Any:
        return batch if self._noise is None else with_noise(self._noise, batch, self._parts.inputs)

    # ---- The loss ----

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """As in `LossTrainer`. A `compute_loss_func` gets the target as its labels."""
        if self.compute_loss_func is not None:
            inputs = {**inputs, "labels": self._parts.inputs.target(inputs)}
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _default_terms(self, outputs: Any, batch: Batch) -> Terms:
        return self._parts.default_terms(outputs, batch)

    def _outputs_and_terms(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Any, dict[str, Term]]:
        batch.update(self._parts.for_loss(batch))
        outputs, terms = super()._outputs_and_terms(model, batch)
        if self._step is not None and self._evaluation is None and torch.is_grad_enabled():
            self._idle_steps.observe(self._parts.module, outputs, batch, self._step.counts_now(self.accelerator))
        return outputs, terms

    def _end_step(self, skipped: bool) -> None:
        super()._end_step(skipped)
        self._idle_steps.end_step(skipped)

    # ---- Evaluation ----

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """As in `Trainer`, but seeded, and with the built-in metrics and a picture."""
        # Building a loader draws from the global generator too, so the seed goes around all of it.
        with seeded(self.args.seed, self.args.device):
            metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        # Only now has TensorBoard's callback opened its writer for certain.
        self._picture.publish(Path(self.args.output_dir or ""), self.state.global_step, self.callback_handler.callbacks)
        return metrics

    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """As in `Trainer`, but seeded. The predictions are the reconstructions, and the labels are the targets."""
        with seeded(self.args.seed, self.args.device):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """As in `Trainer`, with the reconstructions as predictions and the targets as labels."""
        result = super().prediction_step(model, inputs, *args, **kwargs)
        if "inputs" in self.args.include_for_metrics:
            # Upstream goes on to read the input under the model's `main_input_name`, and a plain module has none.
            batch = self._complete_batch(inputs)
            name = getattr(self.model, "main_input_name", "input_ids")
            inputs.setdefault(name, batch[self._parts.inputs.key(batch)])
        return result

    def _new_evaluation(self, request: Request) -> Evaluation:
        draws = not request.is_prediction and self.is_world_process_zero()
        self._picture = Picture(self._settings.num_pictured if draws else 0, request.prefix)
        return ReconstructionEvaluation(request, self._parts, self._pixels, self._picture)
