"""What the task `autoencoder` chooses for a table and for activations, so that neither needs tuning."""

from typing import Any

from transformers import IntervalStrategy
from transformers.trainer_utils import SaveStrategy

from ..registry import find_task
from ..settings import Config

_BUDGET = {"max_steps": 3000, "patience_steps": 200, "per_device_train_batch_size": 512}
# An epoch of a small table is a step or two, which is too often to save or evaluate.
_INTERVALS = {"save_strategy": SaveStrategy.STEPS, "save_steps": 500, "eval_steps": 100, "logging_steps": 50}
_FOR_READY_MADE = {
    "anomaly_score": "combined",
    "learning_rate": 3e-3,
    "per_device_eval_batch_size": 512,
}
# Noise keeps a wide model from copying its input, and an anomaly with it.
_FOR_PLAIN = {"noise": "gaussian", "noise_level": 0.5}
_FOR_ACTIVATIONS = {
    "num_train_epochs": 1,
    "learning_rate": 3e-3,
    "per_device_train_batch_size": 512,
    "per_device_eval_batch_size": 512,
}
_MEMBERS = 5
# A tenth of the rows sets a threshold well enough if this many of all the rows are to be flagged.
_AMPLE_FALSE_ALARMS = 50


def table_settings(config: Config, arguments: Any) -> dict[str, Any]:
    """The trainer's settings, less those that the user or a preset of theirs has chosen."""
    values: dict[str, Any] = {}
    if not _is_chosen(config, "num_train_epochs") and not _is_chosen(config, "max_steps"):
        values |= _BUDGET
        # The best checkpoint can be found only if the run saves when it evaluates.
        values |= {} if arguments.load_best_model_at_end else _INTERVALS
        if arguments.eval_strategy == IntervalStrategy.STEPS:
            values.pop("eval_steps", None)
    if config.model_name in config.task.models:
        values |= _FOR_READY_MADE | (_FOR_PLAIN if config.model_name == "plain" else {})
    if _is_chosen(config, "noise"):
        values.pop("noise_level", None)
    return {name: value for name, value in values.items() if not _is_chosen(config, name)}


def activation_settings(config: Config) -> dict[str, Any]:
    return {name: value for name, value in _FOR_ACTIVATIONS.items() if not _is_chosen(config, name)}


def detector_config(width: int, rows: int, arguments: Any) -> dict[str, Any]:
    """The plain model's config, for `rows` normal rows, which give it `width` values at a time."""
    rate = 0.01 if arguments.false_alarm_rate is None else arguments.false_alarm_rate
    # The rows of one window say little more about the threshold than one of them.
    is_small = 0 < rows / (arguments.window or 1) * rate < _AMPLE_FALSE_ALARMS
    config: dict[str, Any] = {"hidden_sizes": [min(max(128, 2 * width), 512)], "hidden_act": "silu"}
    has_noise = arguments.noise is not None and arguments.noise_level
    return config | {"members": _MEMBERS if is_small else 1} | ({"latent_size": 64} if has_noise else {})


def _is_chosen(config: Config, name: str) -> bool:
    usual = find_task("autoencoder").settings
    return name in config.given or config.values.get(name, ...) != usual.get(name, ...)
