"""What a saved autoencoder says about itself: all that turned data into tensors, and outputs into answers."""

import json
import logging
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter
from transformers import AutoFeatureExtractor, BaseImageProcessor, SequenceFeatureExtractor
from transformers.trainer import TRAINING_ARGS_NAME

from ...collators.autoencoder_table import Table
from ...collators.images import DiffusersProcessor
from ...errors import CheckpointError
from .rarity import Rarity

logger = logging.getLogger(__name__)

DESCRIPTION_NAME = "autoencoder.json"
FORMAT_VERSION = 2

Activation = Literal["sigmoid", "tanh"]
ProcessorKind = Literal["pil", "torchvision", "audio", "diffusers", "custom"]


@dataclass
class SavedSettings:
    """The trainer's settings that a model can't be used again without."""

    input_column: str | None = None
    target_column: str | None = None
    input_argument: str | None = None
    input_type: str | None = None
    image_size: int | list[int] | None = None
    num_channels: int | None = None
    pixel_range: list[float] | None = None
    output_activation: Activation | None = None
    id_column: str | None = None
    label_names: list[str] | None = None
    normal_label: str | None = None
    false_alarm_rate: float | None = None
    anomaly_score: str | None = None
    window: int | None = None
    time_column: str | None = None
    series_column: str | None = None


@dataclass
class Description:
    """
    Attributes:
        logits_activation: What the loss or the model implied for the logits, where no setting said.
        kl_weight: The weight of the KL term in the default loss.
        processor: The kind of `processing_class`, which is saved in a file of its own.
        table: The encoding of a table's columns.
        constant_columns: The table's numeric columns that had one value throughout training.
        open_columns: Its text columns in which later training had categories that the encoding lacks.
        threshold: The anomaly score above which a row is flagged, at the run's own `false_alarm_rate`.
        normal_scores: The scores of held-out normal rows, from which the threshold for any other rate follows.
        rarity: The histograms of a table's columns, if its score is the combined one.
        typical_errors: The unit of each column's error in that score.
        held_out_errors: The errors that `patience_steps` has measured, by step.
        members: How many members were trained apart, each without its own fold. None before training.
        input_scales: The `input_scale` and `input_mean` of each sparse autoencoder, since a wrapper saves no config.
    """

    settings: SavedSettings = field(default_factory=SavedSettings)
    logits_activation: Activation | None = None
    kl_weight: float = 1.0
    processor: ProcessorKind | None = None
    table: Table | None = None
    constant_columns: list[str] = field(default_factory=list)
    threshold: float | None = None
    normal_scores: list[float] = field(default_factory=list)
    rarity: Rarity | None = None
    typical_errors: list[float] = field(default_factory=list)
    held_out_errors: dict[int, float] = field(default_factory=dict)
    input_scales: list[tuple[float | None, list[float] | None]] = field(default_factory=list)
    members: int | None = None
    open_columns: list[str] = field(default_factory=list)


def write_description(description: Description, folder: Path) -> None:
    content = {"format_version": FORMAT_VERSION, **asdict(description)}
    (folder / DESCRIPTION_NAME).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_description(folder: Path) -> Description | None:
    """None if `folder` holds no description."""
    file = folder / DESCRIPTION_NAME
    if not file.is_file():
        return None
    try:
        content = json.loads(file.read_bytes())
        if content["format_version"] <= FORMAT_VERSION:
            return _reader().validate_python(content)
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{file} is damaged. Restore it. {error!s:.300}") from error
    raise CheckpointError(
        f"{file} has format version {content['format_version']}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade trainersmith."
    )


@cache
def _reader() -> TypeAdapter[Description]:
    return TypeAdapter(Description)


def was_trained(folder: Path) -> bool:
    """Whether a trainer wrote `folder`. One without a description then gave its model the data as it was."""
    return (folder / TRAINING_ARGS_NAME).is_file() or (folder / DESCRIPTION_NAME).is_file()


def processor_kind(processor: Any) -> ProcessorKind | None:
    if isinstance(processor, DiffusersProcessor):
        return "diffusers" if type(processor.wrapped).__name__ == "VaeImageProcessor" else "custom"
    if not type(processor).__module__.startswith("transformers."):
        return None if processor is None else "custom"
    if isinstance(processor, BaseImageProcessor):
        return "pil" if getattr(processor, "backend", None) == "pil" else "torchvision"
    return "audio" if isinstance(processor, SequenceFeatureExtractor) else "custom"


def load_processor(kind: ProcessorKind | None, folder: Path) -> Any:
    """The processor in `folder`. It is always a class of transformers or diffusers, never code from the folder."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        if kind == "diffusers":
            return DiffusersProcessor.from_pretrained(folder)
        if kind == "audio":
            return AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        if kind in ("pil", "torchvision"):
            return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, backend=kind)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"The processor in {folder} can't be loaded: {error} Pass `processing_class`.") from error
    if kind == "custom":
        logger.warning(f"The model in {folder} was trained with a `processing_class` of your own. Pass it again.")
    return None
