"""The settings that every trainer adds to upstream's."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from transformers import TrainingArguments

Arguments = TypeVar("Arguments")


def setting(default: Any, help: str) -> Any:
    """A dataclass field that `HfArgumentParser` can describe."""
    return field(default=default, metadata={"help": help})


@dataclass
class SafetySettings:
    """The fields that `LossArguments` and `CustomGRPOConfig` share."""

    run_checks: bool = setting(True, "Check the model, the data and the first steps for mistakes that train nothing.")
    keep_frozen_in_eval: bool = setting(True, "Keep fully frozen submodules in eval mode during training.")
    max_skipped_steps: int = setting(5, "Stop after this many steps in a row with a NaN or infinite gradient.")


@dataclass
class LossArguments(SafetySettings, TrainingArguments):
    """`TrainingArguments` with the settings of `LossTrainer`."""


class _WithDefaults:
    def __init__(self, args: object, defaults: type) -> None:
        self._args, self._defaults = args, defaults

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._args if hasattr(self._args, name) else self._defaults, name)


def with_defaults(args: object, defaults: type[Arguments]) -> Arguments:
    """A live view of `args` in which a setting that it lacks has its default from the class `defaults`.

    This is what lets every trainer take a plain `TrainingArguments` or `GRPOConfig`.
    """
    return cast(Arguments, _WithDefaults(args, defaults))
