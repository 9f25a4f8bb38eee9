"""The evaluation of an autoencoder: its errors, its latents and a picture."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ...losses.autoencoding import TARGET, mask_for, reconstruction_and_target
from ...losses.base import Batch, components
from ...losses.sparsity import DeadLatents, L1Sparsity
from ...losses.term import IGNORE_INDEX
from ...metrics.autoencoding import error_sums, image_sums, summarise
from ...metrics.tally import Sums
from ..objective.evaluation import Evaluation, Request
from ..upstream.engine import inside_forward
from .measuring import bound_sums, latent_sums, unpadded
from .outputs import has_reconstruction
from .pictures import Picture, PixelScale
from .reconstructor import Reconstructor


class ReconstructionEvaluation(Evaluation):
    """An evaluation whose predictions are reconstructions. `pixels` is None where the inputs can't be images."""

    def __init__(self, request: Request, parts: Reconstructor, pixels: PixelScale | None, picture: Picture) -> None:
        super().__init__(request)
        self._parts, self._pixels, self._picture = parts, pixels, picture

    def add_outputs(self, model: nn.Module, loss: Tensor | None, outputs: Any, batch: Batch) -> None:
        super().add_outputs(model, loss, outputs, batch)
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
        padding = (mask == 0).reshape(*mask.shape, *[1] * (target.ndim - 2))
        return reconstruction.masked_fill(padding, IGNORE_INDEX), target.masked_fill(padding, IGNORE_INDEX)

    def metric_inputs(self, outputs: Any, batch: Batch) -> tuple[Any, Any] | None:
        reconstruction, target = reconstruction_and_target(outputs, self._parts.for_loss(batch))
        return unpadded(reconstruction, batch).contiguous(), unpadded(target, batch).contiguous()

    def _sums(self, outputs: Any, batch: Batch) -> Sums:
        parts, pixels = self._parts, self._pixels
        reconstruction, target = reconstruction_and_target(outputs, batch)
        is_sparse = any(isinstance(part, L1Sparsity | DeadLatents) for part in components(parts.loss))
        sums = {
            **error_sums(unpadded(reconstruction, batch), unpadded(target, batch)),
            **bound_sums(outputs, batch, parts.scale, parts.settings.nll_samples),
            **latent_sums(parts.module, outputs, batch, is_sparse),
        }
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
