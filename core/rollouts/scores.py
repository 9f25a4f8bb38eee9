"""Completions to score, and their scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ...losses.term import IGNORE_INDEX
from .rows import Prompts


@dataclass
class Sequences:
    """Left-padded prompts and right-padded completions, with the data set's row and the group of each."""

    prompt_ids: Tensor
    prompt_mask: Tensor
    completion_ids: Tensor
    completion_mask: Tensor
    rows: list[dict[str, Any]]
    groups: list[int]

    @classmethod
    def split(
        cls, ids: Tensor, mask: Tensor, completion_width: int, prompts: Prompts | None, places: Tensor | None
    ) -> Self:
        """From whole sequences, which are the rows of `prompts` or those at `places`. Otherwise no row is known."""
        cut = ids.shape[1] - completion_width
        rows, groups = (prompts.rows, prompts.groups) if prompts else ([], [])
        if prompts and places is not None:
            order = places.tolist()
            rows, groups = [rows[place] for place in order], [groups[place] for place in order]
        if len(rows) != len(ids):
            rows, groups = [], []
        return cls(ids[:, :cut], mask[:, :cut], ids[:, cut:], mask[:, cut:], rows, groups)

    @property
    def labels(self) -> Tensor:
        return self.completion_ids.masked_fill(self.completion_mask == 0, IGNORE_INDEX)

    def chunks(self, size: int) -> Iterator[Self]:
        for start in range(0, len(self.prompt_ids), size):
            yield type(self)(**{name: values[start : start + size] for name, values in vars(self).items()})


class Scores(NamedTuple):
    """Log-probabilities and entropies shaped like the completions, and a mixture of experts' auxiliary loss."""

    log_probs: Tensor
    entropy: Tensor | None
    aux_loss: Tensor | None

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        entropies = [part.entropy for part in parts if part.entropy is not None]
        aux_losses = [part.aux_loss for part in parts if part.aux_loss is not None]
        return cls(
            torch.cat([part.log_probs for part in parts]),
            torch.cat(entropies) if entropies else None,
            torch.stack(aux_losses).mean() if aux_losses else None,
        )
