"""A batch of prompts: the tokens that generation continues, and whatever else the model reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from ...collators.columns import SIZES, Side
from ...collators.media import PER_TOKEN
from ...errors import ModelError
from ...models.boundary.probes import probing, remembered
from ..batches import count_rows, is_right_padded, part_sizes, take_rows
from ..devices import on_host, sent
from ..model.forward import forward_arguments, is_encoder_decoder, transformers_models
from ..upstream.engine import has_sharded_parameters

DECODER_IDS = "decoder_input_ids"
TOKEN_COMPANIONS = ("position_ids", *PER_TOKEN)
"""The columns that describe `input_ids` in any model."""
# These read their prompt in both directions, and tell the answer from it by a token type of 1.
_PREFIX_MODELS = ("paligemma",)


@dataclass(frozen=True)
class Prompt:
    """
    Attributes:
        key: The argument that new tokens extend: `input_ids`, `inputs_embeds` or `decoder_input_ids`.
        tokens: That argument, and any other with an entry for each of its tokens.
        real: Which of those are no padding, on the host.
        conditions: The other arguments, such as images or an encoder's input, as a batch whose `SIZES` names them all.
    """

    key: str
    tokens: dict[str, Tensor]
    real: Tensor
    conditions: dict[str, Any]

    @classmethod
    def of(cls, inputs: Mapping[str, Any], model: nn.Module | None = None) -> Prompt:
        """From a model's arguments. With `decoder_input_ids`, all the others are conditions.

        A vector may be as long as the prompts by chance. `model` is asked about such a column, if it is given and can
        tell. Otherwise integers belong to the tokens, and floats don't.
        """
        key = next(name for name in (DECODER_IDS, "inputs_embeds", "input_ids") if inputs.get(name) is not None)
        alike = [
            name
            for name, value in inputs.items()
            if key != DECODER_IDS and name not in (key, "attention_mask") and part_sizes(inputs, name) is None
            if isinstance(value, Tensor) and value.shape[:2] == inputs[key].shape[:2]
        ]
        found = None if model is None else _asked_of(model, inputs, key, alike)
        return cls._split(inputs, key, found if found is not None else [n for n in alike if _is_ids(inputs[n])])

    @classmethod
    def _split(cls, inputs: Mapping[str, Any], key: str, per_token: Sequence[str]) -> Prompt:
        given = {name: value for name, value in inputs.items() if value is not None and name != SIZES}
        shape, tokens = given[key].shape[:2], {name: given.pop(name) for name in (key, *per_token)}
        real = torch.ones(shape, dtype=torch.bool)
        if key != DECODER_IDS:
            real = on_host(given.pop("attention_mask", real)).bool()
        sizes = {name: part_sizes(inputs, name) or [1] * shape[0] for name in given}
        rows = [{name: each[row] for name, each in sizes.items()} for row in range(shape[0])]
        return cls(key, tokens, real, given | {SIZES: rows})

    def __len__(self) -> int:
        return count_rows(self.conditions)

    @property
    def values(self) -> Tensor:
        return self.tokens[self.key]

    @property
    def mask(self) -> Tensor:
        return sent(self.real.long(), self.values.device)

    def inputs(self) -> dict[str, Any]:
        """The model's arguments, and `SIZES`."""
        return self.conditions | self.tokens | ({} if self.key == DECODER_IDS else {"attention_mask": self.mask})

    def take(self, rows: Sequence[int]) -> Prompt:
        tokens = take_rows(self.tokens, rows)
        return Prompt(self.key, tokens, self.real[list(rows)], take_rows(self.conditions, rows))

    def padded(self, side: Side) -> Prompt:
        """With the least padding, all of it on one side."""
        order = (self.real if side == "left" else ~self.real).byte().argsort(dim=1, stable=True)
        width = int(self.real.sum(1).max())
        order = order[:, order.shape[1] - width :] if side == "left" else order[:, :width]
        if torch.equal(order, torch.arange(self.real.shape[1]).expand_as(self.real)):
            return self
        places = sent((torch.arange(len(order))[:, None] * self.real.shape[1] + order).flatten(), self.values.device)
        tokens = {
            name: each.flatten(0, 1).index_select(0, places).unflatten(0, order.shape)
            for name, each in self.tokens.items()
        }
        return replace(self, tokens=tokens, real=self.real.gather(1, order))

    def followed_by(self, model: nn.Module, ids: Tensor, real: Tensor | None = None) -> Prompt:
        """These left-padded prompts and `ids`, of which those in `real` are no padding."""
        real = torch.ones(ids.shape, dtype=torch.bool) if real is None else on_host(real).bool()
        tokens = {
            name: torch.cat([each, _continuation(model, name, each, ids)], dim=1) for name, each in self.tokens.items()
        }
        return replace(self, tokens=tokens, real=torch.cat([self.real, real], dim=1))

    def scoring_inputs(self, model: nn.Module, ids: Tensor, real: Tensor) -> dict[str, Any]:
        """The arguments with which a `Scorer` scores `ids` as the completions. A decoder isn't shown the last."""
        return self.followed_by(model, *((ids[:, :-1],) if self.key == DECODER_IDS else (ids, real))).inputs()


def _is_ids(column: Tensor) -> bool:
    return not column.is_floating_point()


def _asked_of(model: nn.Module, inputs: Mapping[str, Any], key: str, names: Sequence[str]) -> list[str] | None:
    """The fewest of `names` that must grow with the tokens for the forward to run, or None if it can't be asked."""
    certain, doubtful = ([name for name in names if (name in TOKEN_COMPANIONS) == known] for known in (True, False))
    if not doubtful:
        return certain
    tokens = inputs[key]
    # A single entry would broadcast over any number of tokens.
    if has_sharded_parameters(model) or is_encoder_decoder(model) or tokens.shape[1] == 1:
        return None

    def fewest() -> list[str] | None:
        for chosen in (each for count in range(len(doubtful) + 1) for each in combinations(doubtful, count)):
            prompt = Prompt._split(inputs, key, [*certain, *chosen]).take([0])
            try:
                with probing(model, tokens.device):
                    longer = prompt.followed_by(model, torch.zeros(1, 1, dtype=torch.long, device=tokens.device))
                    model(**forward_arguments(model, longer.inputs()))
                return list(chosen)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, IndexError, ValueError, AssertionError):
                continue
        return None

    chosen = remembered(model, ("columns that follow the tokens", *sorted(doubtful)), fewest)
    return None if chosen is None else [*certain, *chosen]


def _continuation(model: Any, name: str, earlier: Tensor, ids: Tensor) -> Tensor:
    """What an argument holds for new tokens, as in upstream's `generate`."""
    if name == "inputs_embeds":
        return embed_tokens(model, ids).to(earlier.dtype)
    if name in ("input_ids", DECODER_IDS):
        return ids
    last = earlier[:, -1:].expand(*ids.shape, *earlier.shape[2:])
    if name == "position_ids":
        return last + torch.arange(1, ids.shape[1] + 1, device=ids.device)
    if name == "token_type_ids" and any(
        each.config.model_type in _PREFIX_MODELS for each in transformers_models(model)
    ):
        return torch.ones_like(last)
    return torch.zeros_like(last) if name == "mm_token_type_ids" else last


def embed_tokens(module: Any, ids: Tensor) -> Tensor:
    """The vectors that follow an embedding prompt."""
    if not hasattr(module, "get_input_embeddings"):
        raise ModelError(
            f"{type(module).__name__} is given its prompt as inputs_embeds, so the tokens that follow must be embedded "
            "too. Give it a get_input_embeddings() method that returns its token embedding."
        )
    vectors: Tensor = module.get_input_embeddings()(ids)
    return vectors


def with_source_padded_right(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """An encoder with absolute positions counts them from the first column."""
    mask = inputs.get("attention_mask")
    if not {"input_ids", "inputs_embeds"} & inputs.keys() or (mask is not None and mask.ndim != 2):
        return dict(inputs)
    source = Prompt.of({name: value for name, value in inputs.items() if not name.startswith("decoder_")})
    source = source if is_right_padded(source.real) else source.padded("right")
    return {**inputs, **source.tokens, "attention_mask": source.mask}
