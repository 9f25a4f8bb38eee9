"""Learning to tell each example's partner from those of the other examples."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ModelError, SettingError
from .autoencoding import require
from .base import Batch, Loss
from .term import StepTerm, Term

_LOWEST_LEARNED_TEMPERATURE = 0.01


class InfoNCE(nn.Module, Loss):
    """The cross-entropy of finding each query's key, by cosine similarity, among all the keys of an optimizer step.

    van den Oord et al. (2018), Representation Learning with Contrastive Predictive Coding. The symmetric form and the
    learned temperature are those of CLIP (Radford et al., 2021).

    Args:
        temperature: What the similarities are divided by.
        symmetric: Also find each key's query, and average the two losses.
        learn_temperature: Train the temperature, as the parameter `log_temperature`. It acts as 0.01 at the least.
        names: The outputs that hold the queries and the keys, each shaped `(B, d)`. A model may also return them as
            a pair.
    """

    def __init__(
        self,
        temperature: float = 0.07,
        *,
        symmetric: bool = False,
        learn_temperature: bool = False,
        names: tuple[str, str] = ("query", "key"),
    ) -> None:
        super().__init__()
        if temperature <= 0 or (learn_temperature and temperature < _LOWEST_LEARNED_TEMPERATURE):
            raise SettingError(
                f"InfoNCE's temperature is {temperature}. Make it positive, or 0.01 or more to learn it."
            )
        self.symmetric, self.names, self._given_temperature = symmetric, names, temperature
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature))) if learn_temperature else None

    @property
    def temperature(self) -> Tensor | float:
        """The present temperature."""
        if self.log_temperature is None:
            return self._given_temperature
        return self.log_temperature.exp().clamp_min(_LOWEST_LEARNED_TEMPERATURE)

    def forward(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        is_pair = isinstance(outputs, tuple | list) and len(outputs) == 2
        queries, keys = outputs if is_pair else (require(outputs, name, "InfoNCE") for name in self.names)
        if queries.ndim != 2 or queries.shape != keys.shape:
            raise ModelError(
                f"InfoNCE needs queries and keys of one shape, (batch, features), but got {tuple(queries.shape)} and "
                f"{tuple(keys.shape)}. Pool each example to one vector."
            )
        return {"info_nce": StepTerm(self._cross_entropy, queries, keys)}

    def _cross_entropy(self, queries: Tensor, keys: Tensor) -> Tensor:
        logits = F.normalize(queries, dim=1) @ F.normalize(keys, dim=1).T / self.temperature
        partners = torch.arange(len(logits), device=logits.device)
        loss = F.cross_entropy(logits, partners)
        return (loss + F.cross_entropy(logits.T, partners)) / 2 if self.symmetric else loss
