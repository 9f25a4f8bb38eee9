"""Losses that compare images by structure or by a network's features, not pixel by pixel."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import LossError, SettingError
from .autoencoding import reconstruction_and_target
from .base import Batch, Loss
from .precision import widened
from .term import Term

# The 11×11 window reflects 5 pixels at each edge.
SSIM_SMALLEST_SIDE = 6


def structural_similarity(images: Tensor, targets: Tensor, data_range: float = 1.0) -> Tensor:
    """The SSIM of each image, by torchmetrics."""
    # torchmetrics takes seconds to import, which a run without images shouldn't pay.
    from torchmetrics.functional.image import structural_similarity_index_measure

    # Local variances are differences of nearly equal numbers, which half precision loses.
    with torch.autocast(images.device.type, enabled=False):
        similarity = structural_similarity_index_measure(images, targets, data_range=data_range, reduction="none")
    assert isinstance(similarity, Tensor)
    return similarity


class SSIM(Loss):
    """One minus the structural similarity of each image, with an 11×11 Gaussian window.

    Wang et al. (2004), Image Quality Assessment: From Error Visibility to Structural Similarity.

    Args:
        data_range: The distance from black to white: 1 for images in [0, 1], 2 for [-1, 1].
    """

    def __init__(self, data_range: float = 1.0) -> None:
        if data_range <= 0:
            raise SettingError(f"SSIM's data_range must be positive, not {data_range}.")
        self.data_range = data_range

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        reconstruction, target = reconstruction_and_target(outputs, batch)
        if target.ndim != 4 or min(target.shape[2:]) < SSIM_SMALLEST_SIDE:
            raise LossError(
                f"SSIM needs images shaped (batch, channels, height, width), at least {SSIM_SMALLEST_SIDE} pixels a "
                f"side, but the target has shape {tuple(target.shape)}."
            )
        return {"ssim": Term(1 - structural_similarity(reconstruction, target, self.data_range))}


class FeatureLoss(Loss):
    """The mean squared distance between a frozen network's features of the reconstruction and of the target.

    Johnson et al. (2016), Perceptual Losses for Real-Time Style Transfer and Super-Resolution. With several
    features, their distances are added.

    Args:
        network: Takes a batch on the data's scale. It is frozen, kept in eval mode, and moved to the batch's device.
        layers: Names of the submodules whose outputs are the features. By default they are what the network returns:
            a tensor, a list or dict of them, or a transformers model's `feature_maps` or `last_hidden_state`.
    """

    def __init__(self, network: nn.Module, layers: Sequence[str] = ()) -> None:
        self.layers = [layers] if isinstance(layers, str) else list(layers)
        known = [name for name, _ in network.named_modules() if name]
        if unknown := [name for name in self.layers if name not in known]:
            raise SettingError(f"FeatureLoss's network has no layers {unknown}. It has {known}.")
        self.network = network.requires_grad_(False).eval()

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        reconstruction, target = reconstruction_and_target(outputs, batch)
        self.network.to(target.device).eval()
        with torch.no_grad():
            expected = self._features(target)
        distances = [
            (widened(actual) - wanted).square().reshape(len(target), -1).mean(1)
            for actual, wanted in zip(self._features(reconstruction), expected, strict=True)
        ]
        return {"feature": Term(torch.stack(distances).sum(0))}

    def _features(self, images: Tensor) -> list[Tensor]:
        features: list[Tensor] = []

        def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
            # An in-place activation may follow.
            features.extend(tensor.clone() for tensor in _tensors(output))

        dtype = next((p.dtype for p in self.network.parameters() if p.is_floating_point()), images.dtype)
        with ExitStack() as hooks:
            for name in self.layers:
                hooks.enter_context(self.network.get_submodule(name).register_forward_hook(keep))
            result = self.network(images.to(dtype))
        features = features if self.layers else _tensors(result)
        if not features:
            raise LossError("FeatureLoss's network gave no tensor. Name layers that its forward runs in `layers`.")
        return features


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping):
        named = [output[name] for name in ("feature_maps", "last_hidden_state") if name in output]
        output = named[:1] or list(output.values())
    if isinstance(output, tuple | list):
        return [tensor for item in output for tensor in _tensors(item)]
    return [output] if isinstance(output, Tensor) else []
