"""Reconstruction of images, vectors, signals, the rows of a table, or a language model's activations."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ...core.autoencoding.activations import ActivationDataset, TokenOrder
from ...core.autoencoding.description import read_description
from ...core.autoencoding.normal_rows import normal_rows
from ...core.autoencoding.rows import is_indexable, is_plain_table
from ...core.autoencoding.shapes import config_for
from ...core.autoencoding.tables import is_table, natural_order
from ...errors import SettingError
from ...models.autoencoders import AutoencoderConfig, SparseAutoencoder, SparseAutoencoderConfig
from ..data import first_rows, names_a_file
from ..names import require_known
from ..saved_task import form_of
from .activations import TextActivations, fired_latents
from .autoencoder_defaults import activation_settings, detector_config, table_settings
from .base import Recipe, Source

_LATENTS_PER_FEATURE = 8


class Autoencoding(Recipe):
    trainer_name, arguments_name = "AutoencoderTrainer", "AutoencoderArguments"
    takes = (*Recipe.takes, "activations")
    _activations: TextActivations | None = None

    def prepared(self, dataset: Any) -> Any:
        if not is_plain_table(dataset):
            return dataset
        if dataset.column_names == ["features"] and _holds_byte_images(dataset.data.schema.field(0).type):
            return dataset.rename_column("features", "image")
        # Two files with their columns in different orders then train the same model.
        names = sorted(dataset.column_names, key=natural_order)
        return dataset.select_columns(names) if is_table(dataset, self.arguments) else dataset

    def parts(self, checkpoint: Source, for_training: bool) -> dict[str, Any]:
        saved = form_of(checkpoint) if isinstance(checkpoint, Path) else None
        options = (saved.activations if saved else {}) | self.settings.activations
        self._activations = TextActivations(options, self.settings) if options else None
        if self._is_sparse_by_default:
            self.config.values["model"] = self.settings.model = self.config.task.models["sparse"]["model"]
        if for_training and self.train_dataset is not None:
            chosen = self._training_settings(checkpoint)
            self.config.values.update(chosen)  # The saved config then repeats the run.
            vars(self.arguments).update(chosen)
        return super().parts(checkpoint, for_training)

    def _training_settings(self, checkpoint: Source) -> dict[str, Any]:
        if self._has_activations:
            return activation_settings(self.config)
        saved = read_description(checkpoint) if isinstance(checkpoint, Path) else None
        # A model that was trained without these settings goes on as it began, and a stream has no rows to hold out.
        suits = checkpoint is None or (saved is not None and bool(saved.held_out_errors or saved.rarity))
        return table_settings(self.config, self.arguments) if suits and self._trains_on_whole_table else {}

    @property
    def _has_activations(self) -> bool:
        return self._activations is not None or isinstance(self.known_data(), ActivationDataset)

    @property
    def _is_sparse_by_default(self) -> bool:
        return self.config.model_is_default and self._has_activations

    def _unadapted(self, spec: Any) -> Any:
        # The builder imports only what the config named when it was read.
        return super()._unadapted(SparseAutoencoder if self._is_sparse_by_default else spec)

    @property
    def _trains_on_whole_table(self) -> bool:
        data = self.known_data()
        return self.train_dataset is not None and is_indexable(data) and is_table(data, self.arguments)

    def for_model(self, dataset: Any, model: Any) -> Any:
        is_done = self._activations is None or dataset is None or isinstance(dataset, ActivationDataset)
        return dataset if is_done else self._activations.of(dataset)  # type: ignore[union-attr]

    def save(self, folder: Path, **values: Any) -> None:
        if self._activations is not None:
            values["activations"] = self._activations.options.model_dump(exclude_none=True)
        super().save(folder, **values)

    def model_config(self, config_class: Any) -> dict[str, Any]:
        given = self.settings.model_config
        if "input_shape" in given or not issubclass(config_class, AutoencoderConfig):
            return given
        if (data := self.known_data()) is None:
            raise SettingError("The model takes its shape from the data. Set `train_dataset`, or name a checkpoint.")
        if self._has_activations:
            width = self.for_model(data, None)._sample.shape[1]
            is_sparse = issubclass(config_class, SparseAutoencoderConfig)
            return (
                {"input_shape": [width]} | ({"latent_size": _LATENTS_PER_FEATURE * width} if is_sparse else {}) | given
            )
        has_loss, trains = bool(self.config.values.get("loss")), self.train_dataset is not None
        if trains and is_table(data, self.arguments):
            data, _ = normal_rows(data, self.arguments, is_table=True)  # Only their categories count.
        rows, processor = first_rows(data, 64), self.processor(None, None)
        found = config_for(config_class, given, data, rows, self.arguments, processor, has_loss, trains)
        if self.config.model_name == "plain" and given.get("body", "mlp") == "mlp" and self._trains_on_whole_table:
            chosen = detector_config(math.prod(found["input_shape"]), len(data), self.arguments) | given
            self.config.values["model_config"] = chosen
            return found | chosen
        return found

    def restore(self, trainer: Any, checkpoint: Path) -> None:
        trainer._open(checkpoint)

    def is_path(self, input_data: Any) -> bool:
        has_texts = self._activations or self.settings.activations or self.form.activations
        return names_a_file(input_data) if has_texts else super().is_path(input_data)

    def rows(self, input_data: Any, trainer: Any) -> Any:
        return [input_data] if isinstance(input_data, str) else super().rows(input_data, trainer)

    def is_one_example(self, array: Any, trainer: Any) -> bool:
        shape = getattr(getattr(trainer.model, "config", None), "input_shape", None)
        if shape is None or len(shape) != 3:
            return super().is_one_example(array, trainer)
        return tuple(array.shape) in (tuple(shape), (*shape[1:], shape[0]), tuple(shape[1:]))

    def predict(self, trainer: Any, rows: Any, **keywords: Any) -> dict[str, Any]:
        require_known(keywords, [], "`predict` in the task 'autoencoder'")
        if isinstance(rows, ActivationDataset):
            return {"predictions": fired_latents(rows, trainer._inference(rows).latents(TokenOrder(rows)))}
        outputs, found = trainer.reconstruct(rows), trainer.detect_anomalies(rows)
        trainer._plot_scores(rows, found)
        if isinstance(outputs, pd.DataFrame):
            result = {"predictions": outputs.to_dict("records")}
        else:
            result = {"predictions": [row.numpy() for row in outputs] if isinstance(outputs, list) else outputs.numpy()}
        result |= {"errors": trainer.reconstruction_error(rows).tolist(), "scores": found.pop("score").tolist()}
        if "is_anomaly" in found:
            result["is_anomaly"] = found.pop("is_anomaly").to_numpy(object, na_value=None).tolist()
        if "reason" in found:
            result["reasons"] = found.pop("reason").tolist()
        if len(found.columns):
            result["shares"] = found.rename(columns=lambda name: name.removesuffix("_share")).to_dict("records")
        return result if found.index.name is None else {"ids": found.index.tolist(), **result}


def _holds_byte_images(kind: pa.DataType) -> bool:
    axes = 0
    while hasattr(kind, "value_type"):
        kind, axes = kind.value_type, axes + 1
    return axes >= 2 and kind == pa.uint8()
