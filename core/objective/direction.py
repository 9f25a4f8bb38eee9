"""Whether the best checkpoint is the one with the highest figure or the lowest."""

import logging
from collections.abc import Iterable
from typing import Any

logger = logging.getLogger(__name__)


def choose_direction(args: Any, lower_is_better: Iterable[str]) -> None:
    """`TrainingArguments` takes anything but a loss to be better when higher. Correct that for the figures we know."""
    name = args.metric_for_best_model or ""
    is_known = any(name == each or name.endswith(f"_{each}") for each in lower_is_better)
    # Only our own arguments remember whether the user chose. Upstream's replace None with their guess.
    if is_known and args.greater_is_better and not getattr(args, "chose_direction", False):
        args.greater_is_better = False
        logger.info(f"The best model is the one with the lowest {name}.")
