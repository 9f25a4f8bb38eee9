"""What a language model's loss receives."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import LossError, ModelError
from ..deferred.feature_rules import cast, elementwise
from ..deferred.recipe import Recipe, in_chunks
from ..deferred.tensor import recipe_of
from ..devices import on_host, sent
from ..modes import evaluating

_EXTRAS = {"entropy", "is_top"}


def read_logits(output: Any) -> Tensor:
    """The logits in a model's output: bare, `.logits`, `["logits"]`, or the first sequence in a tuple."""
    if isinstance(output, tuple | list):
        logits = next((part for part in output if isinstance(part, Tensor) and part.ndim == 3), None)
    else:
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(output).__name__}"
        raise ModelError(
            f"The model's forward returned {found}. It must return logits shaped (batch, positions, vocabulary): "
            'bare, as `.logits` or as `["logits"]`.'
        )
    return logits


@dataclass(frozen=True)
class Forward:
    """A finished forward pass.

    Attributes:
        recipe: The logits, which may not have been computed.
        columns: `(B, T)`, the column of the logits for each position of the input.
        raw: What the model returned.
        hidden: Gives a layer's hidden states.
        padded: Calls the model again, where `raw` doesn't hold the true values at the padding.
    """

    recipe: Recipe
    columns: Tensor
    raw: Any
    hidden: Callable[[int], Tensor]
    padded: Callable[[], Any] | None


class TokenOutputs:
    """A language model's predictions, each aligned with the label that it is for.

    Every tensor is shaped like `batch["labels"]`, is 0 where the label is -100, and is computed when first read.
    Other attributes, such as `hidden_states`, are those of the model's own output.
    """

    def __init__(
        self,
        forward: Forward,
        labels: Tensor,
        scored: Tensor,
        places: Tensor,
        temperature: float,
        usual_extras: set[str],
        rescore: Callable[[nn.Module], TokenOutputs],
    ) -> None:
        self._forward, self._scored, self._places = forward, scored, places
        self._usual_extras, self._rescore = usual_extras, rescore
        self._statistics: dict[str, Tensor] = {}
        self._recipe = _tempered(forward.recipe, temperature)
        self._own_rows = torch.arange(len(labels))
        self.token_shape = labels.shape
        self._labels = sent(on_host(labels).flatten()[on_host(scored)], scored.device)

    @cached_property
    def log_probs(self) -> Tensor:
        """The log-probability of each label."""
        return self._statistic("log_probs")

    @cached_property
    def entropy(self) -> Tensor:
        """The entropy of the distribution that each label is predicted from."""
        return self._statistic("entropy")

    @cached_property
    def logsumexp(self) -> Tensor:
        """The log of the softmax's denominator."""
        return self._statistic("logsumexp")

    @cached_property
    def is_top(self) -> Tensor:
        """Whether each label is the most likely token."""
        return self._statistic("is_top")

    @cached_property
    def logits(self) -> Tensor:
        """The model's logits, `(B, T, vocabulary)` and not shifted."""
        logits, columns = read_logits(self._exact), self._forward.columns[self._own_rows]
        if logits.shape[:2] == columns.shape and (columns == torch.arange(columns.shape[1])).all():
            return logits
        return logits[self._own_rows[:, None], columns]

    @property
    def aux_loss(self) -> Tensor | None:
        """A mixture of experts' load-balancing loss, where the model returns one."""
        aux_loss = self._raw("aux_loss")
        return aux_loss if isinstance(aux_loss, Tensor) else None

    def hidden(self, layer: int = -1) -> Tensor:
        """The hidden state that predicts each label, `(B, T, features)`. Layer 0 is the embeddings."""
        states, (rows, width) = recipe_of(self._forward.hidden(layer)), self._forward.recipe.positions
        if len(states.positions) != 2 or states.positions[0] != rows:
            raise LossError(f"The hidden states have shape {tuple(states.shape)}, but the logits have {rows} rows.")
        # Counted from the end, as the logits are, because a soft prompt may lengthen only one of the two.
        own_width = states.positions[1]
        columns = self._places % width + own_width - width
        if (columns < 0).any():
            raise LossError(f"The hidden states have {own_width} positions, too few for logits with {width}.")
        return self._spread(states.rows(self._places // width * own_width + columns))

    def map_logits(self, fn: Callable[..., Tensor], *tensors: Tensor | TokenOutputs) -> Tensor:
        """Apply a per-token function to the logits, a chunk of supervised positions at a time.

        Args:
            fn: Takes logits shaped `(n, vocabulary)` and the matching `n` rows of each of `tensors`, and returns
                `(n, ...)`. It runs again in the backward pass.
            *tensors: Each is `(B, T, ...)`, aligned with the labels. The outputs of `under` arrive as their logits.
        """
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.shape[:2] != self.token_shape:
                raise LossError(
                    f"map_logits got a tensor of shape {tuple(tensor.shape)}, which must start with the labels' shape, "
                    f"{tuple(self.token_shape)}."
                )
        inputs = [self._select(each) if isinstance(each, Tensor) else each._rows for each in (self, *tensors)]
        return self._spread(in_chunks(lambda *rows: (fn(*rows),), inputs)[0])

    def under(self, model: nn.Module) -> TokenOutputs:
        """The outputs of another model, such as a teacher, for the same batch. It runs without dropout or gradient."""
        with torch.no_grad(), evaluating(model):
            return self._rescore(model)

    def part(self, rows: range, width: int, rescore: Callable[[nn.Module], TokenOutputs]) -> TokenOutputs:
        """The outputs of some rows, for labels that are lengthened in front to `width`."""
        scored, device = on_host(self._scored), self._scored.device
        row, column = scored // self.token_shape[1], scored % self.token_shape[1]
        kept = ((row >= rows.start) & (row < rows.stop)).nonzero()[:, 0]
        part = copy.copy(self)
        part._scored = sent(((row - rows.start) * width + column + width - self.token_shape[1])[kept], device)
        part._places, part._labels = self._places[kept], sent(on_host(self._labels)[kept], device)
        part._own_rows, part.token_shape = torch.tensor(rows), torch.Size((len(rows), width))
        part._statistics, part._rescore = {}, rescore
        return part

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name) or (value := self._raw(name)) is None:
            raise AttributeError(
                f"The outputs have no {name!r}. They offer log_probs, entropy, logsumexp, is_top, logits, hidden "
                "and map_logits, and what the model returns."
            )
        return value

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def _raw(self, name: str) -> Any:
        raw = self._forward.raw
        if name not in ("loss", "aux_loss") and isinstance(raw, Mapping) and name in raw:
            raw = self._exact
        if isinstance(raw, Mapping):
            return raw.get(name)
        if name == "loss" and isinstance(raw, tuple | list) and not hasattr(raw, name):
            # As `Trainer` reads a tuple: the loss comes first.
            return raw[0] if isinstance(raw[0], Tensor) and raw[0].ndim < 3 else None
        return None if isinstance(raw, Tensor) else getattr(raw, name, None)

    @cached_property
    def _exact(self) -> Any:
        return self._forward.raw if self._forward.padded is None else self._forward.padded()

    @property
    def _rows(self) -> tuple[Recipe, Tensor]:
        return self._recipe, self._places

    def _statistic(self, name: str) -> Tensor:
        if name not in self._statistics:
            # A loss reads the same things at every step, so one pass can compute them all. The first computes
            # everything: a second pass would round the gradient differently, and a resumed run would show it.
            extras = {name, *(self._usual_extras or _EXTRAS)} & _EXTRAS
            values = self._recipe.statistics(self._places, self._labels, sorted(extras))
            self._statistics = values | self._statistics
        self._usual_extras.add(name)
        return self._spread(self._statistics[name])

    def _select(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._scored.device).flatten(0, 1).index_select(0, self._scored)

    def _spread(self, values: Tensor) -> Tensor:
        spread = values.new_zeros(self.token_shape.numel(), *values.shape[1:]).index_copy(0, self._scored, values)
        return spread.view(*self.token_shape, *values.shape[1:])


def _tempered(logits: Recipe, temperature: float) -> Recipe:
    """The logits in at least single precision, divided by the temperature."""
    with torch.enable_grad():
        result = cast(Tensor.to, logits, torch.promote_types(logits.sample.dtype, torch.float32))
        result = result if temperature == 1 else elementwise(Tensor.div, result, temperature)
    assert result is not None
    # Logits that are in memory already gain nothing from chunks.
    return result if logits.widest else replace(result, widest=0)
