"""What one autoencoder knows about its data: read from a saved run, or else learnt from the training rows."""

import copy
import logging
from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ...collators.autoencoder import AutoencoderCollator
from ...collators.autoencoder_table import Table
from ...errors import DataError, SettingError
from ...models.autoencoders import Autoencoder
from .anomalies import MOST_HELD_OUT, Labels, Scores, false_alarm_rate, hold_out, label_text, threshold_for
from .description import Description, SavedSettings, processor_kind, read_description, was_trained, write_description
from .diffusers_models import save_for_diffusers
from .inference import Inference
from .normal_rows import class_names, normal_rows
from .reconstructor import Reconstructor
from .rows import is_indexable, is_plain_table
from .shapes import holds_signals
from .tables import LABEL_COLUMNS, constant_columns, fit_table, id_column_of, is_table, log_columns, unscaled_table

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
        self._fitted_rate = false_alarm_rate(self.description.settings, self.table)
        self._normal_rows: dict[bool, tuple[Any, Any]] = {}
        self._class_names: dict[str | None, str | None] = {}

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
        if rows is not None:
            columns = [*(settings.label_names or ()), *LABEL_COLUMNS]
            self._class_names = class_names(rows, columns, label_text(settings.normal_label))
        return before != (self.table, self.description.settings)

    def normal_rows(self, rows: Any, parts: Reconstructor, trains: bool = True, fits_table: bool = False) -> Any:
        """`rows` without those that are labelled as anomalies. The run remembers which label it took for normal."""
        if trains not in self._normal_rows or self._normal_rows[trains][0] is not rows:
            has_table = fits_table or bool(self.table and self.table.is_scaled)
            kept, label = normal_rows(rows, parts.settings, has_table, _conditions(parts), trains)
            self._normal_rows[trains], self.description.settings.normal_label = (rows, kept), label
            if trains and kept is not rows and parts.settings.should_log:
                count = f"{len(rows) - len(kept)} " if is_indexable(rows) else ""
                logger.warning(f"The {count}rows whose label isn't {label!r} are left out of training.")
        return self._normal_rows[trains][1]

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

    def rows_for_threshold(self, train_rows: Any, eval_rows: Any, parts: Reconstructor) -> Any:
        """Normal rows that the model isn't trained on. None if there are none, or no threshold is wanted."""
        if not false_alarm_rate(parts.settings, self.table):
            return None
        train_rows = self.normal_rows(train_rows, parts)
        if eval_rows is None:
            return hold_out(train_rows, parts.settings.seed)[1]
        if is_indexable(rows := self.normal_rows(eval_rows, parts, trains=False)) and not len(rows):
            raise DataError("`eval_dataset` has no normal row to fit the threshold on. Add some, or leave it out.")
        return rows

    def fit_threshold(self, inference: Inference, rows: Any) -> None:
        """Fit the threshold to the model as it is now."""
        settings, description = inference.parts.settings, self.description
        scores = Scores() if rows is None else inference.scores(rows, MOST_HELD_OUT)
        # A row that is flagged whatever the threshold says nothing about it.
        values = np.where(scores.has_unseen, np.nan, scores.values)[:MOST_HELD_OUT]
        description.normal_scores = sorted(values[np.isfinite(values)].tolist())
        description.threshold, self._fitted_rate = None, false_alarm_rate(settings, self.table)
        description.threshold = self.threshold(settings)

    def threshold(self, settings: Any) -> float | None:
        """The score above which a row is flagged, at the rate that is asked for now."""
        rate, scores = false_alarm_rate(settings, self.table), self.description.normal_scores
        if not rate:
            return None
        if not scores:
            if not self.is_new and rate != self._fitted_rate:
                raise SettingError(
                    f"`false_alarm_rate` is {rate}, but the run saved no scores of normal rows to fit a threshold on. "
                    "Leave it unset, or train the model again with it."
                )
            return self.description.threshold
        if len(scores) < 1 / rate - 1 and settings.should_log and not self._warned_of_rate:
            self._warned_of_rate = True
            logger.warning(
                f"The threshold comes from only {len(scores)} rows, so about 1 normal row in {len(scores) + 1} will be "
                f"flagged, and not {rate:.2%}. Give a larger `eval_dataset`."
            )
        return threshold_for(scores, rate)

    def judged(self, scores: Scores, settings: Any) -> Scores:
        """`scores` of the rows that were met last, with their flags, and their classes by name."""
        threshold = self.threshold(settings)
        flags = [None] * len(scores.values) if threshold is None else scores.flags(threshold).tolist()
        given = (self._class_names.get(labels.given, labels.given) for labels in scores.labels)
        return replace(scores, labels=[*map(Labels, given, flags)])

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
            normal = self.normal_rows(rows, parts, fits_table=True)
            table, left_out = fit_table(normal, settings, parts.scale.bounds, _conditions(parts))
            self.description.table, self.description.constant_columns = table, constant_columns(normal, table)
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


def _conditions(parts: Reconstructor) -> Collection[str]:
    return parts.inputs.accepts - {parts.inputs.argument}


def _require_same_columns(table: Table, settings: Any) -> None:
    chosen, ignored = settings.feature_columns or table.names, settings.ignore_columns or []
    if set(chosen) != set(table.names) or set(ignored) & set(table.names):
        raise SettingError(
            f"The model was trained on the columns {table.names}, so `feature_columns` and `ignore_columns` can't "
            "choose others. Leave them unset, or train a new model."
        )
