"""Settings and state of our own beside upstream's, and how a trainer reads the settings from plain arguments."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

Arguments_co = TypeVar("Arguments_co", covariant=True)


def setting(default: Any, help: str, kw_only: bool = False) -> Any:
    """A dataclass field that `HfArgumentParser` can describe. A `kw_only` one moves no subclass's positional fields."""
    return field(default=default, metadata={"help": help}, kw_only=kw_only)


@dataclass
class SafetySettings:
    """The fields that `LossArguments` and `CustomGRPOConfig` share."""

    run_checks: bool = setting(True, "Check the model, the data and the first steps for mistakes that train nothing.")
    keep_frozen_in_eval: bool = setting(True, "Keep fully frozen submodules in eval mode during training.")
    max_skipped_steps: int = setting(5, "Stop after this many steps in a row with a NaN or infinite gradient.")
    master_weights: bool = setting(
        True, "Keep single-precision copies of half-precision weights, so that no update is lost.", kw_only=True
    )

    def __post_init__(self) -> None:
        self.chose_direction = getattr(self, "greater_is_better", None) is not None
        super().__post_init__()  # type: ignore[misc]


def fused_kernels_setting() -> Any:
    return setting(False, "Use variable-length attention, a compiled head and CUDA graphs for decoding.", kw_only=True)


class ArgsWithDefaults(Generic[Arguments_co]):
    """A descriptor that reads as its owner's `args`, with any setting that they lack taken from the class `defaults`.

    This is what lets every trainer take a plain `TrainingArguments` or `GRPOConfig`.
    """

    def __init__(self, defaults: type[Arguments_co]) -> None:
        self._defaults = defaults

    def __get__(self, instance: Any, owner: type | None = None) -> Arguments_co:
        return cast(Arguments_co, _View(getattr(instance, "args", None), self._defaults))


class _View:
    def __init__(self, args: object, defaults: type) -> None:
        self._args, self._defaults = args, defaults

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._args if hasattr(self._args, name) else self._defaults, name)


class OwnState(Generic[Arguments_co]):
    """A descriptor that gives each instance one object of the class `kind`, made when it is first read.

    A trainer keeps all its state there, so that a subclass may use any other name.
    """

    def __init__(self, kind: type[Arguments_co]) -> None:
        self._kind = kind

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Arguments_co:
        state = self._kind()
        return state if instance is None else vars(instance).setdefault(self._name, state)
