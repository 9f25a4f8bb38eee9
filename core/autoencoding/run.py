"""What one autoencoder knows about its data: read from a saved run, or else learnt from the training rows."""

import copy
import logging
from dataclasses import fields
from pathlib import Path
from typing import Any

from ...collators.autoencoder import AutoencoderCollator
from ...collators.autoencoder_columns import shape_of
from ...collators.autoencoder_table import Table
from ...errors import SettingError
from ...models.autoencoders import Autoencoder
from .description import Description, SavedSettings, processor_kind, read_description, was_trained, write_description
from .diffusers_models import save_for_diffusers
from .reconstructor import Reconstructor
from .rows import is_plain_table
from .tables import fit_table, id_column_of, is_table, log_columns, unscaled_table

logger = logging.getLogger(__name__)

_SAVED = frozenset(each.name for each in fields(SavedSettings))
_ROWS_TO_TELL_SIGNALS = 64


class Run:
    """
    Args:
        folder: Where the model's weights came from, if anywhere.

    Attributes:
        is_new: False if the model was trained before, and so has to get its data as it did then.
    """

    def __init__(self, folder: Path | None = None) -> None:
        saved = None if folder is None else read_description(folder)
        self.description = saved or Description()
        self.is_new = folder is None or not was_trained(folder)
        # Before runs described themselves, a table's columns were taken in the order of their names.
        self._sorts_columns = saved is None and not self.is_new
        self._met_training_rows = False

    @property
    def table(self) -> Table | None:
        return self.description.table

    def settings(self, given: Any) -> Any:
        """The trainer's settings, with the run's own in place of those that aren't set."""
        return _Filled(given, self.description.settings)

    def meet(self, train_rows: Any, rows: Any, parts: Reconstructor) -> bool:
        """Learn what is still unknown from the training rows, or failing that from `rows`. Say if anything was."""
        before, settings = (self.table, copy.copy(self.description.settings)), parts.settings
        if train_rows is not None and not self._met_training_rows:
            self._learn(train_rows, parts)
            self._met_training_rows = True
        if self.table is None and is_table(rows, settings):
            self._take_unscaled(rows, parts)
        if self.table is not None:
            _require_same_columns(self.table, settings)
        return before != (self.table, self.description.settings)

    def save(self, folder: Path, parts: Reconstructor, collator: Any, processor: Any) -> None:
        """Add the description to the weights in `folder`, and whatever the model's own `from_pretrained` needs."""
        values = {name: getattr(parts.settings, name) for name in _SAVED}
        if isinstance(collator, AutoencoderCollator):
            processor = collator.processing_class
            values |= {name: getattr(collator, name) for name in _SAVED if hasattr(collator, name)}
            values["input_argument"] = parts.settings.input_argument
        description = copy.copy(self.description)
        description.settings, description.processor = SavedSettings(**values), processor_kind(processor)
        description.logits_activation = parts.scale.activation  # type: ignore[assignment]
        write_description(description, folder)
        save_for_diffusers(parts.module, folder)
        model: Any = parts.module
        is_whole = isinstance(model, Autoencoder) and not hasattr(model, "peft_config")
        if is_whole and (folder / "config.json").is_file() and model.config.output_activation != parts.scale.activation:
            config: Any = copy.deepcopy(model.config)
            config.output_activation = parts.scale.activation
            config.save_pretrained(folder)

    def _learn(self, rows: Any, parts: Reconstructor) -> None:
        own, settings = self.description.settings, parts.settings
        # The model may go on training on other data, whose columns have other names.
        for name in ("input_column", "target_column", "id_column") if is_plain_table(rows) else ():
            if getattr(own, name) not in rows.column_names:
                setattr(own, name, None)
        if not is_table(rows, settings):
            if settings.input_type is None and holds_signals(rows, settings):
                own.input_type = "signal"
        elif self.is_new:
            conditions = parts.inputs.accepts - {parts.inputs.argument}
            self.description.table, left_out = fit_table(rows, settings, parts.scale.bounds, conditions)
            own.id_column = id_column_of(rows, settings.id_column)
            self._report(left_out, settings)
        elif self.table is None:
            self._take_unscaled(rows, parts)

    def _take_unscaled(self, rows: Any, parts: Reconstructor) -> None:
        shape = getattr(getattr(parts.module, "config", None), "input_shape", None) or [None]
        self.description.table, left_out = unscaled_table(rows, parts.settings, shape[0], self._sorts_columns)
        self._report(left_out, parts.settings)

    def _report(self, left_out: dict[str, str], settings: Any) -> None:
        if self.table is not None and settings.should_log:
            log_columns(self.table, left_out)


def holds_signals(data: Any, settings: Any) -> bool:
    """Whether the first rows are arrays with two axes, of which only the second differs in length."""
    if is_plain_table(data):
        # Only nested lists can be that, and any other column may be slow to decode.
        names = [field.name for field in data.data.schema if hasattr(field.type, "value_type")]
        data = data.select_columns(names) if names else []
    elif not isinstance(data, list | tuple):
        return False
    if settings.image_size or settings.num_channels or not len(data):
        return False
    column = None
    if isinstance(data[0], dict):
        candidates = [name for name, value in data[0].items() if len(shape_of(value)) == 2]
        column = settings.input_column or next(iter(candidates), None)
        if column not in candidates or column in ("image", "img"):
            return False
    rows = [
        data[row] if column is None else data[row].get(column) for row in range(min(len(data), _ROWS_TO_TELL_SIGNALS))
    ]
    shapes = {shape_of(row) for row in rows if not str(getattr(row, "dtype", "")).endswith(("uint8", "uint16"))}
    return len(shapes) > 1 and all(len(shape) == 2 for shape in shapes) and len({shape[0] for shape in shapes}) == 1


class _Filled:
    def __init__(self, given: Any, saved: SavedSettings) -> None:
        self._given, self._saved = given, saved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._given, name)
        return getattr(self._saved, name) if value is None and name in _SAVED else value


def _require_same_columns(table: Table, settings: Any) -> None:
    chosen, ignored = settings.feature_columns or table.names, settings.ignore_columns or []
    if set(chosen) != set(table.names) or set(ignored) & set(table.names):
        raise SettingError(
            f"The model was trained on the columns {table.names}, so `feature_columns` and `ignore_columns` can't "
            "choose others. Leave them unset, or train a new model."
        )
