"""The evaluation of an autoencoder: its errors, its latents and a picture."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput

from ...losses.autoencoding import TARGET, TARGET_MASK, mask_for, reconstruction_and_target
from ...losses.base import Batch, components
from ...losses.sparsity import DeadLatents, L1Sparsity
from ...losses.term import IGNORE_INDEX
from ...metrics.autoencoding import image_sums, sparsity_sums, summarise
from ...metrics.tally import Sums
from ..model.engines import inside_forward
from ..objective.evaluation import Evaluation, Request
from .activations import TokenOrder
from .anomalies import KEPT_LABELS, Scores, labels_in_table, labels_of, ranking_figures
from .inference import Inference
from .inputs import is_signal
from .interpreting import loss_recovered
from .measuring import bound_sums, latent_sums, reconstruction_sums, unpadded
from .noise import without_noise
from .outputs import has_reconstruction, recording
from .pictures import Picture, PixelScale
from .rows import ColumnBatches
from .run import Run
from .windows import Windows


class ReconstructionEvaluation(Evaluation):
    """An evaluation whose predictions are reconstructions.

    Args:
        pixels: None where the inputs can't be images.
    """

    def __init__(
        self, request: Request, inference: Inference, run: Run, pixels: PixelScale | None, picture: Picture
    ) -> None:
        super().__init__(request)
        parts = inference.parts
        self._parts, self._inference, self._run, self._picture = parts, inference, run, picture
        # Otherwise the labels aren't known to mark anomalies.
        self._detects, self._scores = run.table is not None or parts.settings.normal_label is not None, Scores()
        # Normalised patches have no black or white.
        self._pixels = None if parts.inputs.patches and parts.inputs.patches.normalizes else pixels
        self._has_signals = False
        self._sparse_calls: list[tuple[Any, Any]] = []

    def begin_batch(self, batch: Batch, counts: bool) -> Batch:
        self._has_signals = is_signal(batch)
        if self._detects and labels_of(batch, self._parts.settings.label_names) is not None:
            # This takes a pass of its own, because a score includes neither the noise nor a posterior's draw.
            scores = self._run.judged(self._inference.score_batch(without_noise(batch)), self._parts.settings)
            self._scores.add(Scores(scores.values, scores.labels) if counts else Scores())
        return super().begin_batch({name: value for name, value in batch.items() if name != KEPT_LABELS}, counts)

    @contextmanager
    def watching_latents(self) -> Iterator[None]:
        """Record the latents of a sparse autoencoder whose wrapper may not return them."""
        sparse = self._parts.sparse_parts
        is_wrapped = len(sparse) == 1 and sparse[0] is not self._parts.module
        with recording(sparse[0].fired if is_wrapped else None) as self._sparse_calls:
            yield
        self._sparse_calls = []

    def figures(self, upstream: Mapping[str, float]) -> dict[str, float]:
        scores = Scores()
        for theirs in gather_object([self._scores]) if self._detects else ():
            scores.add(theirs)
        ranking = ranking_figures(scores, self._parts.settings.normal_label) if scores.values else {}
        return self._prefixed(ranking) | super().figures(upstream)

    def add_outputs(self, model: nn.Module, outputs: Any, batch: Batch) -> None:
        super().add_outputs(model, outputs, batch)
        # Measuring here, and not beside the terms, also covers `compute_loss_func` and a `compute_loss` override.
        if has_reconstruction(outputs) and not self._parts.settings.prediction_loss_only:
            self.add_sums(inside_forward(model, lambda _: (None, self._sums(outputs, self._parts.for_loss(batch))))[1])

    def summarise(self, means: Mapping[str, Tensor]) -> dict[str, float]:
        return summarise(means)

    def predictions(self, outputs: Any, batch: Batch, ignore_keys: Sequence[str]) -> tuple[Any, Any]:
        if not has_reconstruction(outputs):
            return None, self._parts.inputs.target(batch)
        reconstruction, target = reconstruction_and_target(outputs, self._parts.for_loss(batch))
        if (mask := mask_for(target, batch)) is None:
            return reconstruction, target
        # Upstream joins batches of different lengths with this value, so all padding looks the same.
        padding = (mask == 0).reshape(*mask.shape, *[1] * (target.ndim - mask.ndim))
        target = target.masked_fill(padding, IGNORE_INDEX)
        if TARGET_MASK in batch and not is_signal(batch):
            return reconstruction, target  # What is missing from a target has a reconstruction all the same.
        reconstruction = reconstruction.masked_fill(padding, IGNORE_INDEX)
        # Only the second axis may differ between the batches that upstream joins.
        return (reconstruction.mT, target.mT) if is_signal(batch) else (reconstruction, target)

    def metric_inputs(self, outputs: Any, batch: Batch) -> tuple[Any, Any] | None:
        reconstruction, target = reconstruction_and_target(outputs, self._parts.for_loss(batch))
        return unpadded(reconstruction, batch).contiguous(), unpadded(target, batch).contiguous()

    def completed(
        self, output: EvalLoopOutput, rows: Any, weights: Callable[[], AbstractContextManager[Any]], is_sharded: bool
    ) -> EvalLoopOutput:
        """The loop's `output`, with what takes all the `rows` at once: a series' results, or the loss recovered.

        Within `weights`, the model is the one that the loop evaluated.
        """
        rows = rows.dataset if isinstance(rows, ColumnBatches) else rows
        if isinstance(rows, Windows):
            with weights():
                return self._for_rows(output, rows)
        if not isinstance(rows, TokenOrder) or self.request.is_prediction or self._parts.settings.prediction_loss_only:
            return output
        with weights():
            figures = self._prefixed(loss_recovered(rows, self._inference, is_sharded))
        return output._replace(metrics=(output.metrics or {}) | figures)

    def as_predicted(self, output: PredictionOutput) -> PredictionOutput:
        """Predicted signals as `(rows, channels, time)` again."""
        if not self._has_signals:
            return output
        return output._replace(
            predictions=_with_time_last(output.predictions), label_ids=_with_time_last(output.label_ids)
        )

    def _sums(self, outputs: Any, batch: Batch) -> Sums:
        parts, pixels = self._parts, self._pixels
        reconstruction, target = reconstruction_and_target(outputs, batch)
        is_sparse = any(isinstance(part, L1Sparsity | DeadLatents) for part in components(parts.loss))
        sums = {
            **reconstruction_sums(reconstruction, target, batch),
            **bound_sums(outputs, batch, parts.scale, parts.settings.nll_samples),
            **latent_sums(parts.module, outputs, batch, is_sparse),
        }
        if self._sparse_calls and "l0" not in sums:
            sums |= sparsity_sums(unpadded(self._sparse_calls[-1][1], batch, ndim=3))
        if pixels is None or target.ndim != 4 or mask_for(target, batch) is not None:
            return sums
        pixels.check(target)
        lines = {"input": pixels(target), "reconstruction": pixels(reconstruction)}
        sums |= image_sums(lines["reconstruction"], lines["input"])
        if self._picture.room:
            inputs = batch[parts.inputs.key(batch)]
            if inputs is not batch[TARGET] and inputs.ndim == 4:
                lines |= {"input": pixels(inputs), "target": lines["input"]}
            self._picture.add(lines)
        return sums

    def _for_rows(self, output: EvalLoopOutput, windows: Windows) -> EvalLoopOutput:
        """An evaluation of windows, with the figures and predictions of the table's rows."""
        inference, settings, figures = self._inference, self._parts.settings, {}
        if labels_in_table(windows.source, settings.label_names) is not None:
            scores = self._run.judged(inference.scores(inference.errors(windows)), settings)
            figures = self._prefixed(ranking_figures(scores, settings.normal_label))

        def by_row(values: Any) -> Any:
            if values is None or not self.request.is_prediction:
                return values
            batches = values if isinstance(values, list) else [values]
            return windows.by_row(map(inference.time_first, batches)).astype(batches[0].dtype)

        metrics = figures | (output.metrics or {})
        return output._replace(
            predictions=by_row(output.predictions), label_ids=by_row(output.label_ids), metrics=metrics
        )


def _with_time_last(values: Any) -> Any:
    if isinstance(values, list):
        return [_with_time_last(each) for each in values]
    return values.swapaxes(1, 2) if getattr(values, "ndim", None) == 3 else values
