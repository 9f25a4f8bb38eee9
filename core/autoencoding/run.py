"""What one autoencoder knows about its data: read from a saved run, or else learnt from the training rows."""

import copy
import itertools
import logging
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from ...collators.autoencoder import AutoencoderCollator
from ...collators.autoencoder_columns import MEMBER
from ...collators.autoencoder_table import Floats, Table
from ...errors import DataError, SettingError
from ...models.autoencoders import Autoencoder
from ...models.boundary.probes import remembered
from ..upstream.attributes import temporarily
from .activations import ActivationDataset, TokenOrder
from .anomalies import Labels, Scores, false_alarm_rate, label_text, threshold_for
from .calibration import as_new, scale_factors
from .description import Description, SavedSettings, processor_kind, read_description, was_trained, write_description
from .diffusers_models import save_for_diffusers
from .held_out import MOST_HELD_OUT, Split, cross_validate, enough_of, hold_out
from .inference import Inference
from .normal_rows import class_names, normal_rows
from .rarity import Rarity
from .reconstructor import Reconstructor
from .rows import is_indexable, is_plain_table
from .shapes import holds_signals
from .table_scores import RowErrors, typical_errors, unseen_values
from .tables import (
    LABEL_COLUMNS,
    constant_columns,
    encoded,
    fit_table,
    id_column_of,
    is_table,
    log_columns,
    unscaled_table,
)
from .time_order import check_series_settings, with_places
from .windows import Windows

logger = logging.getLogger(__name__)

_SCORES = ("error", "combined")
_SAVED = frozenset(each.name for each in fields(SavedSettings))


class Run:
    """
    Args:
        folder: Where the model's weights came from, if anywhere.
        latest: The description of a run that has trained the model since.

    Attributes:
        is_new: False if the model was trained before, and so has to get its data as it did then.
    """

    def __init__(self, folder: Path | None = None, latest: Description | None = None) -> None:
        saved = latest or (None if folder is None else read_description(folder))
        self.description = saved or Description()
        self.is_new = saved is None and (folder is None or not was_trained(folder))
        # Before runs described themselves, a table's columns were taken in the order of their names.
        self._sorts_columns = saved is None and not self.is_new
        self._met_training_rows = self._warned_of_rate = False
        self._described_rows: Any = None
        self._fitted_rate = false_alarm_rate(self.description.settings, self.table)
        self._normal_rows: dict[bool, tuple[Any, Any]] = {}
        self._splits: dict[int, tuple[Any, object, Split]] = {}
        self._factors: tuple[Split | None, Floats | None] = None, None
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
        self._check(settings)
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

    def take_as_normal(self, rows: Any, parts: Reconstructor) -> None:
        """Learn what is normal from the rows on which a model trains further. Its weights need the old encoding."""
        table, description = self.table, self.description
        if rows is self._described_rows or table is None or not table.is_scaled or not is_table(rows, parts.settings):
            return
        normal, self._described_rows = self.normal_rows(rows, parts), rows
        is_new = unseen_values(encoded(normal, table), table, description).any(0)
        names, constant = list(itertools.compress(table.names, is_new)), description.constant_columns
        opened = [name for name in names if name not in constant]
        description.constant_columns = [name for name in constant if name not in names]
        description.open_columns = [*description.open_columns, *opened]
        if opened and parts.settings.should_log:
            logger.warning(
                f"The columns {opened} have categories that the model's encoding lacks. It can't tell those from any "
                "other new one, so none is flagged for being new from now on. For that, train a new model."
            )
        if description.rarity is not None:
            description.rarity = _rarity(self.examples(normal, parts), table)

    def normal_rows(self, rows: Any, parts: Reconstructor, trains: bool = True, fits_table: bool = False) -> Any:
        """`rows` without those that are labelled as anomalies. The run remembers which label it took for normal."""
        if trains not in self._normal_rows or self._normal_rows[trains][0] is not rows:
            has_table = fits_table or bool(self.table and self.table.is_scaled)
            placed = rows if rows is None or not parts.settings.window else with_places(rows, parts.settings)
            kept, label = normal_rows(placed, parts.settings, has_table, _conditions(parts), trains)
            self._normal_rows[trains], self.description.settings.normal_label = (rows, kept), label
            if trains and kept is not placed and parts.settings.should_log:
                count = f"{len(rows) - len(kept)} " if is_indexable(rows) else ""
                logger.warning(f"The {count}rows whose label isn't {label!r} are left out of training.")
        return self._normal_rows[trains][1]

    def examples(self, rows: Any, parts: Reconstructor) -> Any:
        """What the model gets one at a time: the rows, or the windows of a time series."""
        if isinstance(rows, ActivationDataset):
            return TokenOrder(rows)
        if rows is None or not parts.settings.window or isinstance(rows, Windows):
            return rows
        if self.table is None:
            raise SettingError(
                "`window` needs a table of single values, and `AutoencoderCollator` or a subclass of it to encode them."
            )
        return Windows.of(rows, self.table, parts.settings, _conditions(parts))

    def split(self, rows: Any, parts: Reconstructor, members: int, may_hold_out: bool) -> Split:
        """The normal examples to train on, and those that are held out from the model, or from one of its members."""
        settings = parts.settings
        may_hold_out = may_hold_out and not isinstance(rows, ActivationDataset)
        holds_out = may_hold_out and bool(false_alarm_rate(settings, self.table) or settings.patience_steps)
        key = members, holds_out, settings.seed
        if id(rows) in self._splits and self._splits[id(rows)][1] == key:
            return self._splits[id(rows)][2]
        split = Split(examples := self.examples(self.normal_rows(rows, parts), parts), None)
        if members > 1 and is_indexable(examples):
            split = cross_validate(examples, members, settings.seed)
        elif holds_out:
            split = hold_out(examples, settings.seed)
            if split.held is not None and settings.should_log:
                count = len(split.held.covered if isinstance(split.held, Windows) else split.held)
                logger.warning(f"With no `eval_dataset`, {count} rows are kept out of training to judge the model on.")
        if may_hold_out and split.held is None and false_alarm_rate(settings, self.table) and settings.should_log:
            logger.warning("No row will be flagged: the threshold needs an `eval_dataset`, or more training rows.")
        self._splits[id(rows)] = rows, key, split
        return split

    def held_out(self, split: Split, eval_rows: Any, parts: Reconstructor) -> Any:
        """Normal examples that the model isn't trained on, if any. The user's come first, unless they are too few."""
        rate = false_alarm_rate(parts.settings, self.table)
        if eval_rows is None or not (rate or parts.settings.patience_steps):
            return split.held
        if is_indexable(rows := self.normal_rows(eval_rows, parts, trains=False)):
            if not len(rows):
                raise DataError("`eval_dataset` has no normal row to fit the threshold on. Add some, or leave it out.")
            if split.held is not None and (len(rows) + 1) * rate < 1 and len(rows) < len(split.held):
                return split.held
        return enough_of(self.examples(rows, parts))

    def fit_threshold(self, inference: Inference, held: Any, split: Split) -> None:
        """Fit the score's units and its threshold to the model as it is now."""
        settings, description = inference.parts.settings, self.description
        wants_threshold = held is not None and bool(false_alarm_rate(settings, self.table))
        were_counted = held is split.held
        errors = list(inference.errors(held, None if were_counted else MOST_HELD_OUT)) if wants_threshold else []
        if self.table is not None and description.rarity is not None:
            usual = errors or inference.errors(split.trained if held is None else held, MOST_HELD_OUT)
            of_rows = [each for each in usual if isinstance(each, RowErrors)]
            description.typical_errors = typical_errors(of_rows, self.table) if of_rows else []
        if self.table is not None and (of_rows := [each for each in errors if isinstance(each, RowErrors)]):
            factors = self._scale_factors(split, self.table, inference.parts) if were_counted else None
            errors = [as_new(of_rows, self.table, factors, description.typical_errors)]
        scores = inference.scores(errors, were_counted)
        # A row that is flagged whatever the threshold says nothing about it.
        values = np.where(scores.has_unseen, np.nan, scores.values)[:MOST_HELD_OUT]
        description.normal_scores = sorted(values[np.isfinite(values)].tolist())
        description.threshold, self._fitted_rate = None, false_alarm_rate(settings, self.table)
        description.threshold = self.threshold(settings)

    def _scale_factors(self, split: Split, table: Table, parts: Reconstructor) -> Floats | None:
        # They take a pass over the whole table, and are the same at every checkpoint.
        if self._factors[0] is not split:
            has_columns = isinstance(split.held, Windows) or is_table(split.source, parts.settings)
            is_bounded = parts.scale.bounds is not None
            self._factors = split, scale_factors(split, table, is_bounded) if table.is_scaled and has_columns else None
        return self._factors[1]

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
                f"flagged, and not {rate:.2%}. That rate takes {math.ceil(1 / rate - 1)} normal rows "
                "that the model isn't trained on."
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
        frame = self.table.decode(values.double().reshape(-1, values.shape[-1]).numpy())
        if values.ndim == 3:
            frame.index = pd.MultiIndex.from_product(map(range, values.shape[:2]), names=["window", "step"])
        return values.new_tensor(frame.to_numpy().copy()) if has_names is False and self.table.is_numeric else frame

    @contextmanager
    def with_other_threshold(self) -> Iterator[None]:
        """The threshold and the units that are fitted in this block last only as long."""
        own = self.description
        with (
            temporarily(own, threshold=None, normal_scores=[], typical_errors=own.typical_errors),
            temporarily(self, _fitted_rate=self._fitted_rate),
        ):
            yield

    def remember(self, parts: Reconstructor, collator: Any) -> None:
        """Keep a table's description for another trainer of the same model, which would give it unscaled rows."""
        has_table = self.table is not None and self.table.is_scaled
        _memory_of(parts.module)[:] = [copy.deepcopy(self._described(parts, collator, None))] if has_table else []

    def _described(self, parts: Reconstructor, collator: Any, processor: Any) -> Description:
        values = {name: getattr(parts.settings, name) for name in _SAVED}
        if isinstance(collator, AutoencoderCollator):
            processor = collator.processing_class
            values |= {name: getattr(collator, name) for name in _SAVED if hasattr(collator, name)}
            values["input_argument"] = parts.settings.input_argument
        description = copy.copy(self.description)
        description.settings, description.processor = SavedSettings(**values), processor_kind(processor)
        description.logits_activation = parts.scale.activation  # type: ignore[assignment]
        description.input_scales = [(each.config.input_scale, each.config.input_mean) for each in parts.sparse_parts]
        return description

    def save(self, folder: Path, parts: Reconstructor, collator: Any, processor: Any) -> None:
        """Add the description to the weights in `folder`, and whatever the model's own `from_pretrained` needs."""
        write_description(self._described(parts, collator, processor), folder)
        save_for_diffusers(parts.module, folder)
        model: Any = parts.module
        is_whole = isinstance(model, Autoencoder) and not hasattr(model, "peft_config")
        if is_whole and (folder / "config.json").is_file() and model.config.output_activation != parts.scale.activation:
            config: Any = copy.deepcopy(model.config)
            config.output_activation = parts.scale.activation
            config.save_pretrained(folder)

    def _check(self, settings: Any) -> None:
        check_series_settings(settings)
        if settings.anomaly_score not in (None, *_SCORES):
            raise SettingError(f"anomaly_score={settings.anomaly_score!r} is unknown. Use one of {list(_SCORES)}.")
        saved = {"window": self.description.settings.window}
        saved["anomaly_score"] = _SCORES[self.description.rarity is not None]  # type: ignore[assignment]
        for name, value in () if self.is_new else saved.items():
            if getattr(settings, name) not in (None, value):
                raise SettingError(
                    f"`{name}` is {getattr(settings, name)!r}, but the model was trained with {value!r}. Leave it "
                    "unset, or train a new model."
                )

    def _learn(self, rows: Any, parts: Reconstructor) -> None:
        own, settings = self.description.settings, parts.settings
        # The model may go on training on other data, whose columns have other names.
        for name in ("input_column", "target_column", "id_column") if is_plain_table(rows) else ():
            if getattr(own, name) not in rows.column_names:
                setattr(own, name, None)
        if not is_table(rows, settings):
            if settings.anomaly_score == "combined":
                raise SettingError("anomaly_score='combined' is for a table, but the training rows aren't one.")
            if settings.input_type is None and holds_signals(rows, settings):
                own.input_type = "signal"
        elif self.is_new:
            normal = self.normal_rows(rows, parts, fits_table=True)
            table, left_out = fit_table(normal, settings, parts.scale.bounds, _conditions(parts))
            self.description.table, self.description.constant_columns = table, constant_columns(normal, table)
            own.id_column, self._described_rows = id_column_of(rows, settings.id_column), rows
            self._report(left_out, settings)
            if (settings.anomaly_score or _SCORES[bool(settings.window)]) == "combined":
                self.description.rarity = _rarity(self.examples(normal, parts), table)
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


def latest_description(module: nn.Module) -> Description | None:
    """That of the table on which `module` was last trained in this process, if any."""
    return copy.deepcopy(next(iter(_memory_of(module)), None))


def _memory_of(module: nn.Module) -> list[Description]:
    return remembered(module, "latest description", list[Description])


def _rarity(examples: Any, table: Table) -> Rarity:
    if isinstance(examples, Windows):
        return Rarity.of(table, examples.values[examples.covered], examples.movement())
    return Rarity.of(table, encoded(examples, table), None)


def _conditions(parts: Reconstructor) -> Collection[str]:
    return parts.inputs.accepts - {parts.inputs.argument, MEMBER}


def _require_same_columns(table: Table, settings: Any) -> None:
    chosen, ignored = settings.feature_columns or table.names, settings.ignore_columns or []
    if set(chosen) != set(table.names) or set(ignored) & set(table.names):
        raise SettingError(
            f"The model was trained on the columns {table.names}, so `feature_columns` and `ignore_columns` can't "
            "choose others. Leave them unset, or train a new model."
        )
