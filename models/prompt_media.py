"""The images and sounds that a multimodal language model reads by itself, beside a prompt's embeddings."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..collators.columns import SIZES
from ..collators.media import PER_TOKEN
from ..errors import DataError
from .embeds_as_ids import MEDIA_INPUTS, keep_token_meaning, placeholder_ids, token_ids_of


def media_taken_by(lm: nn.Module) -> set[str]:
    """Those of `MEDIA_INPUTS` that `lm`, or the transformers model that it wraps, names in its forward."""
    inner = next((each for each in lm.modules() if isinstance(each, PreTrainedModel)), lm)
    return {name for each in (lm, inner) for name in inspect.signature(each.forward).parameters if name in MEDIA_INPUTS}


def media_arguments(lm: Any, batch: Mapping[str, Any], embeds: Tensor, is_default: bool = True) -> dict[str, Any]:
    """What `lm` needs beside `embeds`, the prompts of `batch`, to fill their placeholders.

    Args:
        is_default: Whether the default `embed_prompt` made `embeds`. An override that leaves no placeholder in them
            has read the images itself.
    """
    given = [name for name in MEDIA_INPUTS if isinstance(batch.get(name), Tensor) and batch[name].numel()]
    names = {name for name in given if f"{name}_position" not in batch}
    if not (names and names & media_taken_by(lm)):
        return {}
    names |= {name for row in batch.get(SIZES, ()) for name in row}
    arguments = {name: batch[name].to(embeds.device) for name in sorted(names & batch.keys())}
    per_token = [name for name in PER_TOKEN if isinstance(batch.get(name), Tensor)]
    if per_token or not is_default:
        ids = token_ids_of(embeds, lm, -1)
        if not is_default and not any((ids == token).any() for token in placeholder_ids(lm)):
            return {}
        arguments |= {name: _by_token(name, batch, ids) for name in per_token}
    keep_token_meaning(lm, arguments)
    return arguments


def _by_token(name: str, batch: Mapping[str, Any], ids: Tensor) -> Tensor:
    """A column that is aligned with `prompt_ids`, for `ids` instead. Vectors get 0, as text does."""
    values, tokens, real = (batch[column].to(ids.device) for column in (name, "prompt_ids", "prompt_mask"))
    if values.shape == tokens.shape:
        by_id: Tensor = values.new_zeros(int(torch.maximum(ids.max(), tokens.max())) + 2)
        by_id[tokens[real.bool()]] = values[real.bool()]
        if torch.equal(by_id[tokens] * real, values * real):
            return by_id[ids]
    raise DataError(
        f"The batch's {name!r} doesn't follow from its prompts' tokens alone, so it can't be carried over to their "
        "embeddings. Send the images through a slot, or use a trainer that works on token ids."
    )
