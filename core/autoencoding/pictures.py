"""A grid of inputs and their reconstructions."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ...collators.autoencoder import AutoencoderCollator
from ...collators.images import to_pil
from ...errors import SettingError

logger = logging.getLogger(__name__)

_SMALLEST_TILE, _LARGEST_TILE, _GAP, _CAPTION = 64, 256, 4, 84


class PixelScale:
    """Takes images from the data's scale to the one on which 0 is black and 1 is white."""

    def __init__(self, pixel_range: Sequence[float] | None, processor: Any) -> None:
        self._black: Any = 0.0
        self._span: Any = 1.0
        self._checked = False
        if pixel_range is not None:
            if len(pixel_range) != 2 or pixel_range[0] >= pixel_range[1]:
                raise SettingError(f"pixel_range must be black and then white, such as [-1, 1], not {pixel_range}.")
            self._black, self._span = pixel_range[0], pixel_range[1] - pixel_range[0]
        elif processor is not None:
            white = 255 * (getattr(processor, "rescale_factor", 1 / 255) if getattr(processor, "do_rescale", 1) else 1)
            normalizes = getattr(processor, "do_normalize", False) and hasattr(processor, "image_mean")
            mean, std = (np.array(processor.image_mean), np.array(processor.image_std)) if normalizes else (0, 1)
            self._black, self._span = -mean / std, white / std

    def __call__(self, images: Tensor) -> Tensor:
        black, span = (images.new_tensor(value).reshape(-1, 1, 1) for value in (self._black, self._span))
        return (images - black) / span

    def check(self, targets: Tensor) -> None:
        """Warn if the first batch doesn't lie between black and white."""
        if not self._checked and (self(targets) - 0.5).abs().max() > 0.51:
            logger.warning(
                f"The images run from {targets.min():.3g} to {targets.max():.3g}, beyond black and white, so PSNR, "
                "SSIM and the pictures are off. Give those two values in the setting `pixel_range`, or set "
                "input_type='features' if these aren't images."
            )
        self._checked = True


def pixel_scale(collator: Any, settings: Any, processing_class: Any) -> PixelScale | None:
    """The scale of the images that `collator` makes, or None if its inputs are known to be no images."""
    if not isinstance(collator, AutoencoderCollator):
        collator = AutoencoderCollator(processing_class=processing_class)
    scale = PixelScale(settings.pixel_range, collator._image_processor)
    return scale if (collator.input_type or settings.input_type) in (None, "image") else None


class Picture:
    """The first `count` examples of an evaluation: a column for each, and a captioned line for each kind of image."""

    def __init__(self, count: int, prefix: str) -> None:
        self.room, self._prefix = count, prefix
        self._lines: dict[str, list[Image.Image]] = {}

    def add(self, lines: dict[str, Tensor]) -> None:
        """Take images on which 0 is black and 1 is white, while there is room."""
        for caption, images in lines.items():
            pixels = images[: self.room].to("cpu", torch.float32).numpy()
            self._lines.setdefault(caption, []).extend(_tile(to_pil(image)) for image in pixels)
        self.room = max(0, self.room - min(map(len, lines.values())))

    def publish(self, folder: Path, step: int, callbacks: Iterable[object]) -> None:
        """Save the grid, once, and send it to TensorBoard if one of `callbacks` writes there."""
        if not self._lines:
            return
        grid, self._lines = self._grid(), {}
        folder.mkdir(parents=True, exist_ok=True)
        grid.save(folder / f"reconstructions-{self._prefix.replace('/', '_')}-{step}.png")
        for callback in callbacks:
            if (writer := getattr(callback, "tb_writer", None)) is not None:
                writer.add_image(f"{self._prefix}/reconstructions", np.asarray(grid), step, dataformats="HWC")
                writer.flush()

    def _grid(self) -> Image.Image:
        tiles = [tile for line in self._lines.values() for tile in line]
        width, height = (max(tile.size[axis] for tile in tiles) + _GAP for axis in (0, 1))
        columns = max(map(len, self._lines.values()))
        grid = Image.new("RGB", (_CAPTION + columns * width, _GAP + len(self._lines) * height), "white")
        for row, (caption, line) in enumerate(self._lines.items()):
            ImageDraw.Draw(grid).text((_GAP, row * height + height // 2 - 4), caption, fill="black")
            for column, tile in enumerate(line):
                grid.paste(tile, (_CAPTION + column * width, _GAP + row * height))
        return grid


def _tile(image: Image.Image) -> Image.Image:
    """Small images grow by whole pixels, so that nothing is blurred which the model drew sharp."""
    zoom = -(-_SMALLEST_TILE // max(image.size))
    image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    image.thumbnail((_LARGEST_TILE, _LARGEST_TILE))
    return image
