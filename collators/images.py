"""Images, however they were stored, as channels-first arrays."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from ..errors import DataError

Pixels: TypeAlias = NDArray[Any]
"""`(C, H, W)`: bytes, or floats on which 1 is white. Bytes are kept as long as possible, being a quarter the size."""

_CHANNEL_COUNTS = (1, 3, 4)
_GREY_MODES = ("1", "L", "LA", "La")
_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)  # ITU-R BT.601, as in PIL


class DiffusersProcessor:
    """A `VaeImageProcessor` that is called and saved like an image processor of transformers."""

    # diffusers would save it as `config.json`, over the model's own.
    FILE = "vae_image_processor.json"
    image_mean = image_std = 0.5

    def __init__(self, wrapped: Any) -> None:
        self.wrapped, self.do_normalize = wrapped, wrapped.config.do_normalize

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "wrapped":
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __call__(self, images: list[Any], **_: Any) -> dict[str, list[Tensor]]:
        rows = [image if isinstance(image, Image.Image) else torch.tensor(image)[None] for image in images]
        # One at a time, or all would get the size of the batch's first.
        return {"pixel_values": [self.wrapped.preprocess(row)[0] for row in rows]}

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        self.wrapped.to_json_file(Path(folder, self.FILE))

    @classmethod
    def from_pretrained(cls, folder: Path) -> "DiffusersProcessor":
        from diffusers.image_processor import VaeImageProcessor

        saved = json.loads((folder / cls.FILE).read_bytes())
        return cls(VaeImageProcessor(**{name: value for name, value in saved.items() if not name.startswith("_")}))


def as_processor(processor: Any) -> Any:
    """`processor`, adapted if it is one of diffusers'."""
    is_diffusers = any(cls.__module__.startswith("diffusers.") for cls in type(processor).__mro__)
    return DiffusersProcessor(processor) if is_diffusers else processor


def is_stored_image(value: Any) -> bool:
    """Whether `value` is a PIL image, or the undecoded form that `datasets.Image(decode=False)` gives."""
    return isinstance(value, Image.Image) or (isinstance(value, Mapping) and value.keys() == {"bytes", "path"})


def is_image_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.splitext(value)[1].lower() in Image.registered_extensions()


def read_pixels(value: Any, channels: int | None = None, size: Sequence[int] | None = None) -> Pixels:
    """A PIL image, file, array or tensor as `Pixels`, with `channels` channels and resized to `size` if given."""
    if isinstance(value, Image.Image):
        pixels = _from_pil(value)
    elif isinstance(value, str | os.PathLike | Mapping):
        pixels = _from_file(value)
    else:
        pixels = _from_array(value, channels)
    if channels is not None and len(pixels) != channels:
        pixels = with_channels(pixels, channels)
    if size is not None and pixels.shape[1:] != tuple(size):
        resized = F.interpolate(torch.tensor(as_floats(pixels))[None], tuple(size), mode="bilinear", antialias=True)
        pixels = resized[0].numpy()
    return pixels


def as_floats(pixels: Pixels) -> Pixels:
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


def with_channels(pixels: Pixels, channels: int) -> Pixels:
    """Grey as colour, or colour as grey."""
    if (len(pixels), channels) == (1, 3):
        return pixels.repeat(3, axis=0)
    if (len(pixels), channels) == (3, 1):
        grey = np.tensordot(_LUMA, pixels, axes=1)[None]
        return (grey.round() if pixels.dtype == np.uint8 else grey).astype(pixels.dtype)
    raise DataError(f"it has {len(pixels)} channels, which can't be made into {channels}. Set `num_channels`")


def to_pil(pixels: Pixels) -> Image.Image:
    if pixels.dtype != np.uint8:
        pixels = (np.nan_to_num(pixels).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[:3].transpose(1, 2, 0) if len(pixels) >= 3 else pixels[0])


def _from_file(source: Any) -> Pixels:
    if isinstance(source, Mapping):
        if source["bytes"] is None:
            # Only `datasets` can follow the paths that it writes into archives.
            return _from_pil(datasets.Image().decode_example(dict(source)))
        source = io.BytesIO(source["bytes"])
    with Image.open(source) as image:
        return _from_pil(image)


def _from_pil(image: Image.Image) -> Pixels:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # `convert` would clip 16-bit values at 255, which leaves the image almost white.
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise DataError("its pixels go beyond 16 bits, so white is unknown. Convert it to floats in [0, 1]")
        return values.astype(np.float32)[None] / np.float32(65535)
    if image.mode == "F":
        return np.asarray(image)[None]
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary, so show the image on white, as a viewer does.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == mode else image.convert(mode)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1).transpose(2, 0, 1)


def _from_array(value: Any, channels: int | None) -> Pixels:
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    pixels: Pixels = np.asarray(value)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "biuf":
        raise DataError(f"it has shape {pixels.shape} and type {pixels.dtype}, but an image has 2 or 3 numeric axes")
    counts = (*_CHANNEL_COUNTS, channels)
    if pixels.ndim == 2:
        pixels = pixels[None]
    elif pixels.shape[2] in counts and pixels.shape[0] not in counts:
        pixels = pixels.transpose(2, 0, 1)

    if pixels.dtype.kind == "f":
        return pixels
    if pixels.dtype.kind == "b":
        return pixels.astype(np.float32)
    if pixels.dtype == np.uint16:
        return pixels.astype(np.float32) / 65535
    if pixels.dtype != np.uint8 and (pixels.min() < 0 or pixels.max() > 255):
        raise DataError(
            f"its integers run from {pixels.min()} to {pixels.max()}, outside a byte's range. Store it as uint16 or as "
            "floats, or set input_type='features' if it isn't an image"
        )
    pixels = pixels.astype(np.uint8, copy=False)
    if len(pixels) == 4 and channels != 4:
        return _from_pil(Image.fromarray(pixels.transpose(1, 2, 0)))
    return pixels
