"""Reconstruction of images, vectors, or the numeric columns of a table."""

import logging
import re
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ...collators.autoencoder import AutoencoderCollator
from ...collators.autoencoder_columns import Columns
from ...core.autoencoding.outputs import OutputScale
from ...core.randomness import seeded
from ...errors import DataError, SettingError
from ...models.autoencoders import Autoencoder, AutoencoderConfig, VariationalAutoencoderConfig
from ..data import first_rows
from ..names import require_known
from .base import Recipe

logger = logging.getLogger(__name__)

_NOT_FEATURES = ("id", "label", "labels", "sample_weight")
_COLLATOR_SETTINGS = ("input_column", "target_column", "input_type", "image_size", "num_channels")


class Autoencoding(Recipe):
    trainer_name, arguments_name = "AutoencoderTrainer", "AutoencoderArguments"

    _table_columns: list[str] | None = None

    def prepared(self, dataset: Any) -> Any:
        if not _is_plain(dataset):
            return dataset
        if dataset.column_names == ["features"] and _holds_byte_images(dataset.data.schema.field(0).type):
            return dataset.rename_column("features", "image")
        names = self._numeric_columns(dataset)
        if names and (left_out := [name for name in dataset.column_names if name not in (*names, *_NOT_FEATURES)]):
            logger.warning("The columns %s aren't numbers, so the autoencoder doesn't see them.", left_out)
        return dataset

    def _numeric_columns(self, dataset: Any) -> list[str]:
        """A table's numeric columns in the order of their names, which two files then agree on. Other data has none."""
        if not _is_plain(dataset) or self.arguments.input_column:
            return []
        if not all(isinstance(feature, datasets.Value | datasets.ClassLabel) for feature in dataset.features.values()):
            return []
        kinds = {name: feature.dtype for name, feature in dataset.features.items() if name not in _NOT_FEATURES}
        return sorted((name for name in kinds if re.match("u?int|float|bool", kinds[name])), key=_natural)

    def for_model(self, dataset: Any, model: Any) -> Any:
        """A table's numeric columns become one vector."""
        names = self._numeric_columns(dataset)
        shape = getattr(getattr(model, "config", None), "input_shape", None) or ()
        # A saved model that is as wide as the whole table was trained with the index, and still needs it.
        if names and list(shape) != [len(names)] and (index := _pandas_index(dataset)):
            names.remove(index)
            if model is not None:
                logger.warning("The column %r looks like pandas' row index, so the autoencoder doesn't see it.", index)
        self._table_columns = names
        if not names:
            return dataset

        def stack(batch: pa.Table, rows: list[int]) -> pa.Table:
            values = np.stack([batch[name].to_numpy() for name in names], axis=1).astype(np.float32)
            if (empty := np.argwhere(np.isnan(values))).size:
                raise DataError(
                    f"Row {rows[empty[0][0]]} has no value in {names[empty[0][1]]!r}. Fill it, or remove it."
                )
            return pa.table({"features": pa.FixedSizeListArray.from_arrays(values.reshape(-1), len(names))})

        return dataset.with_format("arrow").map(stack, batched=True, with_indices=True).with_format(None)

    def model_config(self, config_class: Any) -> dict[str, Any]:
        given = self.settings.model_config
        if "input_shape" in given or not issubclass(config_class, AutoencoderConfig):
            return given
        if (data := self.known_data()) is None:
            raise SettingError("The model takes its shape from the data. Set `train_dataset`, or name a checkpoint.")
        settings = {name: getattr(self.arguments, name) for name in _COLLATOR_SETTINGS}
        processor = self.processor(None, None)
        collator = AutoencoderCollator(input_argument="inputs", processing_class=processor, **settings)
        rows = first_rows(self.for_model(data, None), 64)
        batch = collator(Columns.of_rows(rows, list(range(len(rows)))))
        inputs = batch["inputs"]
        # The model takes a sequence one position at a time.
        found: dict[str, Any] = {"input_shape": list(inputs.shape[2 if "attention_mask" in batch else 1 :])}
        is_pixels = inputs.ndim == 4 and inputs.min() >= 0 and inputs.max() <= 1
        if is_pixels and issubclass(config_class, VariationalAutoencoderConfig) and not self.config.values.get("loss"):
            # The sigmoid makes BCE the default loss. A squared error on [0, 1] would be outweighed by the KL term.
            found["output_activation"] = "sigmoid"
        return found | given

    def before_training(self, trainer: Any) -> None:
        """Keep the sigmoid that BCE implies in the model's config, so that a checkpoint predicts without the loss."""
        if isinstance(model := trainer.model, Autoencoder) and model.config.output_activation is None:
            model.config.output_activation = OutputScale(trainer.loss, None, model).activation

    def is_one_example(self, array: Any, trainer: Any) -> bool:
        shape = getattr(getattr(trainer.model, "config", None), "input_shape", None)
        if shape is None or len(shape) != 3:
            return super().is_one_example(array, trainer)
        return tuple(array.shape) in (tuple(shape), (*shape[1:], shape[0]), tuple(shape[1:]))

    def predict(self, trainer: Any, rows: Any, **keywords: Any) -> dict[str, Any]:
        require_known(keywords, [], "`predict` in the task 'autoencoder'")
        with seeded(trainer.args.seed, trainer.args.device):
            outputs = trainer.reconstruct(rows)
        # The same seed, so that a variational model's errors are those of these reconstructions.
        with seeded(trainer.args.seed, trainer.args.device):
            errors = trainer.reconstruction_error(rows).tolist()
        predictions: Any = (
            [row.float().numpy() for row in outputs] if isinstance(outputs, list) else outputs.float().numpy()
        )
        if self._table_columns:
            predictions = [dict(zip(self._table_columns, row, strict=True)) for row in predictions.tolist()]
        return {"predictions": predictions, "errors": errors}


def _is_plain(dataset: Any) -> bool:
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"


def _pandas_index(table: datasets.Dataset) -> str | None:
    """The row numbers that pandas writes in a column without a name, which `read_dataset` calls `column_1`."""
    names = ["Unnamed: 0", "__index_level_0__", *(() if "column_2" in table.features else ["column_1"])]
    return next((name for name in names if name in table.features and table.features[name].dtype == "int64"), None)


def _holds_byte_images(kind: pa.DataType) -> bool:
    axes = 0
    while hasattr(kind, "value_type"):
        kind, axes = kind.value_type, axes + 1
    return axes >= 2 and kind == pa.uint8()


def _natural(name: str) -> list[Any]:
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"([0-9]+)", name))]
