"""What `AutoencoderTrainer` measures, predicts and draws."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput

from ...collators.autoencoder import AutoencoderCollator
from ...core.autoencoding.measuring import bound_sums, latent_sums, unpadded
from ...core.autoencoding.outputs import has_reconstruction
from ...core.autoencoding.pictures import Picture, PixelScale
from ...core.objective.evaluation import Evaluation
from ...core.randomness import seeded
from ...core.upstream.engine import inside_forward
from ...losses.autoencoding import TARGET, mask_for, reconstruction_and_target
from ...losses.base import Batch, components
from ...losses.sparsity import DeadLatents, L1Sparsity
from ...losses.term import IGNORE_INDEX
from ...metrics.autoencoding import error_sums, image_sums, summarise
from ...metrics.tally import Sums
from .fitting import FittingTrainer


class EvaluatingTrainer(FittingTrainer):
    """A trainer whose predictions are reconstructions."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        collator = self.data_collator
        if not isinstance(collator, AutoencoderCollator):
            collator = AutoencoderCollator(processing_class=self.processing_class)
        self._may_be_images = (collator.input_type or self._settings.input_type) in (None, "image")
        self._pixels = PixelScale(self._settings.pixel_range, collator._image_processor)
        self._picture = Picture(0, "eval")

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

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        draws = description != "Prediction" and self.is_world_process_zero()
        self._picture = Picture(self._settings.num_pictured if draws else 0, metric_key_prefix)
        return super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """As in `Trainer`, with the reconstructions as predictions and the targets as labels."""
        result = super().prediction_step(model, inputs, *args, **kwargs)
        if "inputs" in self.args.include_for_metrics:
            # Upstream goes on to read the input under the model's `main_input_name`, and a plain module has none.
            batch = self._complete_batch(inputs)
            inputs.setdefault(getattr(self.model, "main_input_name", "input_ids"), batch[self._inputs.key(batch)])
        return result

    def _loss_if_any(self, model: nn.Module, batch: Batch, evaluation: Evaluation) -> tuple[Tensor | None, Any]:
        # Measuring here, and not beside the terms, also covers `compute_loss_func` and a `compute_loss` override.
        loss, outputs = super()._loss_if_any(model, batch, evaluation)
        if has_reconstruction(outputs) and not self.args.prediction_loss_only:
            _, sums = inside_forward(model, lambda _: (None, self._sums(outputs, self._for_loss(batch))))
            evaluation.add_sums(sums)
        return loss, outputs

    def _sums(self, outputs: Any, batch: Batch) -> Sums:
        reconstruction, target = reconstruction_and_target(outputs, batch)
        is_sparse = any(isinstance(part, L1Sparsity | DeadLatents) for part in components(self.loss))
        sums = {
            **error_sums(unpadded(reconstruction, batch), unpadded(target, batch)),
            **bound_sums(outputs, batch, self._scale, self._settings.nll_samples),
            **latent_sums(self._module, outputs, batch, is_sparse),
        }
        if not self._may_be_images or target.ndim != 4 or mask_for(target, batch) is not None:
            return sums
        self._pixels.check(target)
        lines = {"input": self._pixels(target), "reconstruction": self._pixels(reconstruction)}
        sums |= image_sums(lines["reconstruction"], lines["input"])
        if self._picture.room:
            inputs = batch[self._inputs.key(batch)]
            if inputs is not batch[TARGET] and inputs.ndim == 4:
                lines |= {"input": self._pixels(inputs), "target": lines["input"]}
            self._picture.add(lines)
        return sums

    def _summarise(self, means: Mapping[str, Tensor]) -> dict[str, float]:
        return summarise(means)

    def _predictions(self, outputs: Any, batch: Batch, ignore_keys: list[str]) -> tuple[Any, Any]:
        if not has_reconstruction(outputs):
            return None, self._inputs.target(batch)
        reconstruction, target = reconstruction_and_target(outputs, self._for_loss(batch))
        if (mask := mask_for(target, batch)) is None:
            return reconstruction, target
        # Upstream joins batches of different lengths with this value, so all padding looks the same.
        padding = (mask == 0).reshape(*mask.shape, *[1] * (target.ndim - 2))
        return reconstruction.masked_fill(padding, IGNORE_INDEX), target.masked_fill(padding, IGNORE_INDEX)

    def _metric_inputs(self, outputs: Any, batch: Batch) -> tuple[Any, Any] | None:
        reconstruction, target = reconstruction_and_target(outputs, self._for_loss(batch))
        return unpadded(reconstruction, batch).contiguous(), unpadded(target, batch).contiguous()
