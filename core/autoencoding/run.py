"""What one autoencoder knows about its data: read from a saved run, or else learnt from the training rows."""

import copy
import logging
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from ...collators.autoencoder import AutoencoderCollator
from ...collators.autoencoder_table import Table
from ...errors import SettingError
from ...models.autoencoders import Autoencoder
from .anomalies import MOST_HELD_OUT, Scores, false_alarm_rate, fit_threshold, hold_out
from .description import Description, SavedSettings, processor_kind, read_description, was_trained, write_description
from .diffusers_models import save_for_diffusers
from .inference import Inference
from .reconstructor import Reconstructor
from .rows import is_plain_table
from .shapes import holds_signals
from .tables import fit_table, id_column_of, is_table, log_columns, unscaled_table

logger = logging.getLogger(__name__)

_SAVED = frozenset(each.name for each in fields(SavedSettings))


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
        self._met_training_rows = self._warned_of_rate = False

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

    def without_held_out(self, rows: Any, settings: Any) -> Any:
        """The rows to train on, where there is no evaluation set to fit a threshold on."""
        if not false_alarm_rate(settings, self.table):
            return rows
        kept, held = hold_out(rows, settings.seed)
        if held is None and settings.should_log:
            logger.warning("No row will be flagged: the threshold needs an `eval_dataset`, or more training rows.")
        elif settings.should_log:
            logger.warning(f"With no `eval_dataset`, {len(held)} rows are kept out of training to fit the threshold.")
        return kept

    def fit_threshold(self, inference: Inference, train_rows: Any, eval_rows: Any) -> None:
        """Fit the threshold to the model as it is now, on rows that it wasn't trained on."""
        settings, self.description.threshold = inference.parts.settings, None
        if rate := false_alarm_rate(settings, self.table):
            rows = hold_out(train_rows, settings.seed)[1] if eval_rows is None else eval_rows
            scores = Scores() if rows is None else inference.scores(rows, MOST_HELD_OUT)
            self.description.threshold = fit_threshold(scores, rate, settings.normal_label)
            if 0 < (count := len(scores.values)) < 1 / rate - 1 and settings.should_log and not self._warned_of_rate:
                self._warned_of_rate = True
                logger.warning(
                    f"The threshold comes from only {count} rows, so about 1 normal row in {count + 1} will be "
                    f"flagged, and not {rate:.2%}. Give a larger `eval_dataset`."
                )

    def in_data_units(self, values: Any, has_names: bool | None = None) -> Tensor | pd.DataFrame:
        """A table's reconstructions as a DataFrame, or as a tensor if they answer rows that had no column names."""
        if self.table is None or (has_names is None and not self.table.is_scaled):
            return values
        frame = self.table.decode(values.double().numpy())
        return values.new_tensor(frame.to_numpy().copy()) if has_names is False and self.table.is_numeric else frame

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
