"""The weights that `evaluate` and `predict` use when no checkpoint is named."""

import logging
from pathlib import Path

from torch import nn

from ..errors import CheckpointError
from .checkpoints import trained_model_in
from .recipes.base import Recipe
from .saved_task import TASK_NAME, read_saved

logger = logging.getLogger(__name__)


def run_to_use(recipe: Recipe, output_dir: Path) -> Path | None:
    """The model that was trained in `output_dir`, if any. An instance that the user passed keeps its own weights."""
    run = None if isinstance(recipe.settings.model, nn.Module) else trained_model_in(output_dir)
    if run is not None and not recipe.config.model_is_default and (other := other_origin(run, recipe)):
        raise CheckpointError(
            f"{run} was trained from {other!r}, but the model is now {recipe.config.model_name!r}. Name the one whose "
            "weights to use as the checkpoint, or choose another `output_dir`."
        )
    return run


def other_origin(run: Path, recipe: Recipe) -> str | None:
    """The model that `run` was trained from, if the settings name neither that nor the run."""
    origin = read_saved(run / TASK_NAME).get("trained_from")
    return origin if recipe.origin not in (None, origin, str(run.absolute())) else None


def require_trained(recipe: Recipe, output_dir: Path, source: Path | str | None) -> None:
    """Refuse to answer with random weights, and otherwise say which ones answer."""
    if part := recipe.random_part():
        cause = f"{source} lacks them" if source else f"{output_dir} holds no trained model"
        raise CheckpointError(
            f"The weights of {part} are random, as {cause}. Train first, or name a checkpoint or its `output_dir`. To "
            "see what the untrained model does, use `TaskTrainer(...).trainer`."
        )
    is_instance = source is None and isinstance(recipe.settings.model, nn.Module)
    name = (
        "the model that was passed" if is_instance else source or recipe.config.model_name or "the model as it is built"
    )
    logger.warning("Using the weights of %s%s.", name, "" if source else f", and none from {output_dir}")
