"""Scoring both completions of each pair in one pass, in which their prompt runs once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...collators.pairs import REJECTED
from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from .outputs import TokenOutputs
from .scorer import Scorer


@dataclass(frozen=True)
class PairOutputs:
    """The outputs for each side of a batch of pairs. Any other attribute is that of `chosen`."""

    chosen: TokenOutputs
    rejected: TokenOutputs
    under: Callable[[nn.Module], "PairOutputs"]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.chosen, name)


def score_pairs(
    scorer: Scorer, model: nn.Module, inputs: Mapping[str, Any], batch: Batch, under: Callable[[nn.Module], Any]
) -> PairOutputs:
    """Score the chosen sequences in `inputs`, and the rejected ones of `batch`. `under` does so for another model."""
    pairs, width = batch["labels"].shape

    def both(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return value * 2
        if not isinstance(value, Tensor) or not value.ndim:
            return value
        return torch.cat([value, batch[REJECTED[name]] if name in REJECTED else value])

    labels = both("labels", batch["labels"])
    # The prompt is all that comes before the first label, or the first difference if `prepare_batch` made one.
    differs = (batch["input_ids"] != batch[REJECTED["input_ids"]]).any(dim=0) | (labels != IGNORE_INDEX).any(dim=0)
    prompt_width = int(differs.byte().argmax())
    joined = {name: both(name, value) for name, value in inputs.items() if name not in REJECTED.values()}
    outputs = scorer(model, joined, labels[:, prompt_width:], groups=[*range(pairs)] * 2)
    chosen = outputs.part(range(pairs), width, lambda other: under(other).chosen)
    return PairOutputs(chosen, outputs.part(range(pairs, 2 * pairs), width, lambda other: under(other).rejected), under)
