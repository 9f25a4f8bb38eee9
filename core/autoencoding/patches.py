"""Masked autoencoders, whose outputs are patches: of an image as in ViTMAE, or of a video as in VideoMAE."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from ...errors import DataError
from ...losses.autoencoding import TARGET, TARGET_MASK
from ...losses.base import Batch

HIDDEN = "bool_masked_pos"

_HIDDEN_SHARE = 0.9  # Tong et al. (2022), VideoMAE.


class ImagePatches:
    """Every patch is predicted, and the model knows how to put them together."""

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, getattr(model, "config", None)

    @property
    def normalizes(self) -> bool:
        """Whether the model predicts each patch less its mean and over its deviation, and so never learns those."""
        return bool(getattr(self.config, "norm_pix_loss", False))

    def complete(self, batch: dict[str, Any], inputs: Tensor) -> dict[str, Any]:
        return batch

    def target(self, pixels: Tensor) -> Tensor:
        """`pixels` as the model is asked to predict them."""
        if not self.normalizes:
            return pixels
        patches = self.model.patchify(pixels, True)
        patches = (patches - patches.mean(-1, keepdim=True)) / (patches.var(-1, keepdim=True) + 1e-6).sqrt()
        image: Tensor = self.model.unpatchify(patches, pixels.shape[2:])
        return image

    def assemble(self, patches: Tensor, batch: Batch) -> Tensor:
        image: Tensor = self.model.unpatchify(patches) if batch[TARGET].ndim == 4 else patches
        return image


class VideoPatches(ImagePatches):
    """Only the hidden patches are predicted, so only they count in errors. The others are shown as they are."""

    config: Any

    def complete(self, batch: dict[str, Any], inputs: Tensor) -> dict[str, Any]:
        """Hide the same random patches in every frame, unless the rows say which to hide."""
        if inputs.ndim != 5:
            raise DataError(f"A video is (frames, channels, height, width), but a row is {tuple(inputs.shape[1:])}.")
        if TARGET_MASK in batch:
            return batch
        patches = self._cut(inputs)
        if (hidden := batch.get(HIDDEN)) is None:
            steps = inputs.shape[1] // self.config.tubelet_size
            places = patches.shape[1] // steps
            ranks = torch.rand(len(inputs), places, device=inputs.device).argsort(1)
            hidden = (ranks < max(1, int(_HIDDEN_SHARE * places))).repeat(1, steps)
        counted = hidden.bool()[..., None, None].expand(patches.shape)
        return batch | {HIDDEN: hidden.bool(), TARGET_MASK: self._join(counted, inputs.shape)}

    def target(self, pixels: Tensor) -> Tensor:
        if not self.normalizes:
            return pixels
        patches = self._cut(pixels)
        patches = (patches - patches.mean(2, keepdim=True)) / (patches.std(2, keepdim=True) + 1e-6)
        return self._join(patches, pixels.shape)

    def assemble(self, patches: Tensor, batch: Batch) -> Tensor:
        target = batch[TARGET]
        whole = self._cut(target)
        patches = patches.reshape(-1, *whole.shape[2:]).to(whole.dtype)
        if not self.normalizes:
            # The model undoes ImageNet's normalisation in its own target.
            patches = (patches - whole.new_tensor(IMAGENET_DEFAULT_MEAN)) / whole.new_tensor(IMAGENET_DEFAULT_STD)
        return self._join(whole.masked_scatter(batch[HIDDEN][..., None, None], patches), target.shape)

    def _grid(self, shape: torch.Size) -> tuple[int, ...]:
        (rows, frames, channels, height, width), span, side = shape, self.config.tubelet_size, self.config.patch_size
        return rows, frames // span, span, channels, height // side, side, width // side, side

    def _cut(self, video: Tensor) -> Tensor:
        """From `(B, T, C, H, W)` to `(B, patches, pixels, C)`."""
        return video.reshape(self._grid(video.shape)).permute(_BY_PATCH).flatten(4, 6).flatten(1, 3)

    def _join(self, patches: Tensor, shape: torch.Size) -> Tensor:
        grid = self._grid(shape)
        cut = patches.reshape([grid[axis] for axis in _BY_PATCH])
        return cut.permute([_BY_PATCH.index(axis) for axis in range(len(grid))]).reshape(shape)


_BY_PATCH = (0, 1, 4, 6, 2, 5, 7, 3)


def patches_of(model: nn.Module, arguments: frozenset[str]) -> ImagePatches | None:
    """How the model's patches lie in its input, or None if it is no masked autoencoder."""
    if HIDDEN in arguments and hasattr(getattr(model, "config", None), "tubelet_size"):
        return VideoPatches(model)
    return ImagePatches(model) if hasattr(model, "unpatchify") else None
