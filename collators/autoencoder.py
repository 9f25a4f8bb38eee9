"""The collator for rows whose input is also their target."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerBase, SequenceFeatureExtractor

from ..errors import DataError, SettingError
from ..losses.autoencoding import MASK, TARGET
from .autoencoder_columns import MASKS, UNNAMED, Columns, find_input, first_value, is_data, require_column, shape_of
from .columns import as_tensor, collate_column, pad
from .images import Pixels, as_floats, is_image_path, is_stored_image, read_pixels, to_pil, with_channels

InputType: TypeAlias = Literal["image", "features", "sequence"]
Value = TypeVar("Value")


@dataclass
class Decoded:
    """A batch whose images may still be bytes, as a cache keeps them."""

    batch: dict[str, Any]
    sources: dict[str, str]  # the column that the input and the target each came from
    input_type: InputType


@dataclass
class AutoencoderCollator:
    """Batches images, feature vectors or sequences. A row is one of those, an `(input, label)` tuple, or a dict.

    Images become channels-first floats in [0, 1]. Sequences are padded on the right, and get an `attention_mask`. A
    separate target is put under `target`, and the other columns are kept. `AutoencoderTrainer` fills the arguments
    left at None from its settings and its model.

    Args:
        input_column: The column that holds the input. By default, the only one with images or arrays.
        target_column: The column to reconstruct, if that isn't the input.
        input_argument: The input's name in the batch. By default its column's name, or for rows without names,
            `pixel_values` for images and `inputs` otherwise.
        input_type: `"image"`, `"features"` (any fixed shape, left as it is) or `"sequence"`. By default PIL images,
            files and arrays with 3 axes are images. So are those with 2, if they hold bytes, or their column is called
            `image`, or `image_size` or `num_channels` is set. Otherwise they are sequences.
        image_size: Resize every image to this side, or `(height, width)`.
        num_channels: Convert every image to grey (1) or colour (3).
        processing_class: An image processor or an audio feature extractor, which then prepares the values.
        dtype: The type of the floats. By default, PyTorch's default type.
    """

    _: KW_ONLY
    input_column: str | None = None
    target_column: str | None = None
    input_argument: str | None = None
    input_type: InputType | None = None
    image_size: int | Sequence[int] | None = None
    num_channels: int | None = None
    processing_class: Any = None
    dtype: torch.dtype | None = None
    _model_takes_mask: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.input_type not in (None, "image", "features", "sequence"):
            raise SettingError(f"input_type={self.input_type!r} is unknown. Use 'image', 'features' or 'sequence'.")
        if (size := self._size) is not None and (len(size) != 2 or min(size) < 1):
            raise SettingError(f"image_size must be a side or (height, width), in pixels, not {self.image_size!r}.")

    def __call__(self, rows: Sequence[Any] | Columns | Decoded) -> dict[str, Any]:
        if not isinstance(rows, Decoded):
            rows = self._decode(rows if isinstance(rows, Columns) else Columns.of_rows(rows))
        batch = dict(rows.batch)
        for name in rows.sources:
            values = batch[name].to(self.dtype or torch.get_default_dtype())
            is_bytes = rows.input_type == "image" and batch[name].dtype == torch.uint8
            batch[name] = values.div_(255) if is_bytes else values
        return batch

    def _decode(self, columns: Columns) -> Decoded:
        values = columns.values
        source = find_input(values, self.input_column, self.input_argument, self.target_column)
        mask_shape = next((shape_of(first_value(values[name])) for name in MASKS if name in values), None)
        input_type = self._type_of(source, first_value(values[source]), mask_shape)
        name = self.input_argument or ("pixel_values" if (source, input_type) == (UNNAMED, "image") else source)
        sources = {name: source}
        if self.target_column is not None:
            sources[TARGET] = require_column(values, self.target_column, "target_column")
        elif source != TARGET and is_data(first_value(values.get(TARGET, ()))):
            sources[TARGET] = TARGET

        batch: dict[str, Any] = {}
        for key, column in sources.items():
            if input_type == "image":
                batch[key] = self._images(columns, column)
            elif input_type == "features":
                batch[key] = torch.stack(_same_shape(columns, column, self._arrays(columns, column), _FOR_FEATURES))
            else:
                batch[key], mask = self._sequences(columns, column)
                if not torch.equal(batch.setdefault(MASK, mask), mask):
                    raise DataError(f"The sequences in {column!r} must be as long as those in {source!r}, row by row.")
        for column in values:
            if column not in sources.values():
                # scikit-learn's name for the class is ours for what to reconstruct.
                key = "label" if column == TARGET else column
                batch.setdefault(key, collate_column(column, list(values[column]), dtype=self.dtype))
        return Decoded(batch, sources, input_type)

    def _type_of(self, column: str, value: Any, mask_shape: Sequence[int] | None) -> InputType:
        if self.input_type is not None:
            return self.input_type
        has_mask = mask_shape is not None
        is_stored = is_stored_image(value) or is_image_path(value)
        if mask_shape and math.prod(mask_shape) != mask_shape[-1] and not is_stored:
            return "features"  # Such a mask marks no padding, so it goes to the model as it is.
        axes = len(shape_of(value))
        is_bytes = str(getattr(value, "dtype", "")).endswith(("uint8", "uint16"))
        if is_stored or (axes == 3 and not has_mask):
            return "image"
        if axes == 2 and not has_mask and (is_bytes or column in ("image", "img") or self._size or self.num_channels):
            return "image"
        is_masked = has_mask or (axes == 1 and (self._model_takes_mask or self._has_audio_extractor))
        return "sequence" if axes == 2 or is_masked else "features"

    @property
    def _size(self) -> tuple[int, ...] | None:
        if self.image_size is None:
            return None
        size = (self.image_size,) if isinstance(self.image_size, int) else tuple(self.image_size)
        return size * 2 if len(size) == 1 else size

    @property
    def _has_audio_extractor(self) -> bool:
        return isinstance(self.processing_class, SequenceFeatureExtractor)

    @property
    def _image_processor(self) -> Any:
        processor = getattr(self.processing_class, "image_processor", self.processing_class)
        return None if isinstance(processor, PreTrainedTokenizerBase | SequenceFeatureExtractor) else processor

    def _images(self, columns: Columns, column: str) -> Tensor:
        size = self._size
        images = _each(columns, column, lambda value: read_pixels(value, self.num_channels, size))
        if {len(image) for image in images} == {1, 3}:
            images = [with_channels(image, 3) if len(image) == 1 else image for image in images]
        all_bytes = all(image.dtype == np.uint8 for image in images)
        # Floats under a processor's own output name have been through it already.
        if self._image_processor is not None and (all_bytes or column != "pixel_values"):
            images = self._process(images, column, all_bytes)
        elif not all_bytes:
            images = [as_floats(image) for image in images]
        return torch.from_numpy(np.stack(_same_shape(columns, column, images, _FOR_IMAGES))).contiguous()

    def _process(self, images: list[Pixels], column: str, all_bytes: bool) -> list[Pixels]:
        if all_bytes:
            result = self._image_processor([to_pil(image) for image in images], return_tensors="pt")
        else:
            images = [as_floats(image) for image in images]
            if any(image.min() < -1e-5 or image.max() > 1 + 1e-5 for image in images):
                raise DataError(
                    f"Column {column!r} holds floats outside [0, 1], which the processing_class can't take. If they "
                    "have been through it already, name the column 'pixel_values'."
                )
            options = {"do_rescale": False, "input_data_format": "channels_first"}
            result = self._image_processor([image.clip(0, 1) for image in images], return_tensors="pt", **options)
        return list(result["pixel_values"].numpy())

    def _arrays(self, columns: Columns, column: str) -> list[Tensor]:
        def read(value: Any) -> Tensor:
            tensor = as_tensor(value, self.dtype)
            if tensor is None or tensor.ndim == 0:
                raise DataError(f"it is a {type(value).__name__} that doesn't form an array of numbers")
            return tensor.detach()

        return _each(columns, column, read)

    def _sequences(self, columns: Columns, column: str) -> tuple[Tensor, Tensor]:
        sequences = self._arrays(columns, column)
        extractor = self.processing_class
        if self._has_audio_extractor and column not in extractor.model_input_names:
            # One at a time, so that a row's normalisation doesn't see another's padding.
            name, rate = extractor.model_input_names[0], extractor.sampling_rate
            sequences = [extractor(row.numpy(), sampling_rate=rate, return_tensors="pt")[name][0] for row in sequences]
        given = next((name for name in MASKS if name in columns.values), None)
        masks = self._arrays(columns, given) if given else [torch.ones(len(row)) for row in sequences]
        # A tokenizer or a feature extractor leaves a batch dimension of 1 in front of each row.
        sequences = [
            row[0] if m.ndim == 2 and row.shape[:2] == m.shape and len(m) == 1 else row
            for row, m in zip(sequences, masks, strict=True)
        ]
        masks = [mask[0] if mask.ndim == 2 and len(mask) == 1 else mask for mask in masks]
        _same_shape(columns, column, [row.new_empty(row.shape[1:]) for row in sequences if len(row)], _FOR_SEQUENCES)
        for position, (row, mask) in enumerate(zip(sequences, masks, strict=True)):
            if not len(row) or mask.shape != row.shape[:1]:
                raise DataError(
                    f"In {columns.row_name(position)}, {column!r} has {len(row)} positions and its mask has shape "
                    f"{tuple(mask.shape)}. A sequence needs at least one position, and its mask one entry for each."
                )
        return pad(sequences), pad(masks).ne(0).long()


_FOR_IMAGES = "Resize them with the setting `image_size`, or even out their channels with `num_channels`."
_FOR_FEATURES = "If they are sequences of varying length, set input_type='sequence'."
_FOR_SEQUENCES = "That is the shape of one position: only a sequence's first axis may vary."


def _each(columns: Columns, column: str, read: Callable[[Any], Value]) -> list[Value]:
    results: list[Value] = []
    try:
        for value in columns.values[column]:
            if value is None:
                raise DataError("it is missing")
            results.append(read(value))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"Column {column!r} can't be read in {columns.row_name(len(results))}: {error}.") from error
    return results


def _same_shape(columns: Columns, column: str, arrays: list[Any], fix: str) -> list[Any]:
    for position, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise DataError(
                f"Column {column!r} has shape {tuple(array.shape)} in {columns.row_name(position)}, but "
                f"{tuple(arrays[0].shape)} in {columns.row_name(0)}. {fix}"
            )
    return arrays
