"""A batch's slots: the encoder of each, and its place among the text's embeddings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..collators.columns import RowError
from ..collators.slots import BARE, ORDER, marker
from ..errors import ModelError
from .prompt_encoding import encode, idle_output, needs_vectors

Encoders = nn.Module | Mapping[str, nn.Module]
"""One module for every slot, or one for each by its name."""


class _Filling(NamedTuple):
    """A slot's embeddings and their mask. `position` tokens and `rank` other slots come before it in each row."""

    embeds: Tensor
    mask: Tensor
    position: Tensor
    rank: Tensor


def as_module(encoders: Encoders | None) -> nn.Module | None:
    """`encoders`, with a dict as an `nn.ModuleDict`."""
    parts = (
        {f"[{name!r}]": each for name, each in encoders.items()} if isinstance(encoders, Mapping) else {"": encoders}
    )
    for where, encoder in parts.items():
        if encoders is not None and not isinstance(encoder, nn.Module):
            raise ModelError(
                f"prompt_encoder{where} is a {type(encoder).__name__}, but must be an nn.Module, so that it is trained "
                "and saved. For a plain function, override the trainer's `embed_prompt`."
            )
    try:
        return nn.ModuleDict(encoders) if isinstance(encoders, Mapping) else encoders
    except (KeyError, TypeError) as error:
        raise ModelError(f"A key of prompt_encoder can't name a submodule: {error}. Rename that slot.") from error


def by_slot(encoder: Encoders | None) -> dict[str, nn.Module] | None:
    """Each slot's own encoder, or None where one serves them all."""
    return dict(cast(Any, encoder).items()) if isinstance(encoder, Mapping) or type(encoder) is nn.ModuleDict else None


def slots_to_fill(encoder: nn.Module | None, batch: Mapping[str, Any]) -> dict[str, nn.Module | None]:
    """The slots that the batch or the encoders name, each with its encoder. Raises for a row that doesn't fit them."""
    orders, own = _orders(batch), by_slot(encoder)
    marked = dict.fromkeys(name for order in orders for name in order)
    slots: dict[str, nn.Module | None] = dict.fromkeys(marked, encoder) if own is None else {**own}
    for name in slots | marked:
        for row, (order, is_filled) in enumerate(zip(orders, filled_rows(batch, name), strict=True)):
            if name not in slots and (is_filled if name == BARE else name in order):
                raise RowError(
                    f"uses {marker(name)}, but prompt_encoder has only {', '.join(map(repr, slots))}. Add the key "
                    f"{name!r}, with nn.Identity() if its vectors need no encoder.",
                    row,
                )
            if is_filled and name not in order:
                raise RowError(f"has {name!r}, but no {marker(name)} in its prompt. Add that, or leave it out.", row)
            if name in order and name != BARE and not is_filled and needs_vectors(slots[name]):
                raise RowError(f"has {marker(name)} in its prompt, but nothing in {name!r}. Give both or neither.", row)
    return slots


def embed_slots(encoder: nn.Module | None, batch: Mapping[str, Any], text: Tensor) -> tuple[Tensor, Tensor]:
    """`text`, the embeddings of the batch's `prompt_ids`, with each slot's embeddings in its place, and the mask."""
    orders, fillings = _orders(batch), []
    # With a dict, every process runs the same encoders in the same order, whatever its rows are.
    for name, own in slots_to_fill(encoder, batch).items():
        rank = torch.tensor([order.index(name) if name in order else -1 for order in orders], device=text.device)
        if not any(name in order for order in orders) or (needs_vectors(own) and not batch[name].shape[1]):
            text = text if own is None else text + idle_output(own, text).to(text.dtype)
            continue
        embeds, mask = batch[name].to(text.device), batch[f"{name}_mask"].to(text.device).bool()
        if own is not None:
            embeds, mask = encode(own, embeds, mask)
        _check_width(name, embeds, text.shape[-1], is_encoded=own is not None)
        position = batch[f"{name}_position"].to(text.device)
        fillings.append(_Filling(embeds.to(text.dtype), mask & (rank >= 0)[:, None], position, rank))
    return _interleaved(text, batch["prompt_mask"].to(text.device).bool(), fillings, max(map(len, orders)))


def filled_rows(batch: Mapping[str, Any], name: str) -> list[bool]:
    """Whether each row has anything in the column `name`."""
    if f"{name}_position" in batch:
        return list(batch[f"{name}_mask"].any(dim=1).tolist())
    # No marker in this batch names the column, so it was collated like any other.
    values = batch.get(name, [None] * len(batch["prompt_ids"]))
    shapes = [[len(value)] if isinstance(value, list) else getattr(value, "shape", ()) for value in values]
    return [value is not None and 0 not in shape for value, shape in zip(values, shapes, strict=True)]


def _orders(batch: Mapping[str, Any]) -> Sequence[Sequence[str]]:
    orders: Sequence[Sequence[str]] = batch.get(ORDER) or [[BARE]] * len(batch["prompt_ids"])
    return orders


def _check_width(name: str, embeds: Tensor, width: int, is_encoded: bool) -> None:
    if embeds.dim() != 3:
        raise ModelError(f"{name!r} holds pictures, which need a prompt_encoder that turns them into embeddings.")
    if embeds.shape[-1] != width:
        source = f"The prompt encoder's outputs for {marker(name)}" if is_encoded else f"The vectors in {name!r}"
        raise ModelError(
            f"{source} are {embeds.shape[-1]} wide, but the language model's embeddings are {width} wide. Use a "
            f"prompt_encoder that ends in that width, such as LinearProjector(d, {width})."
        )


def _interleaved(text: Tensor, text_mask: Tensor, fillings: Sequence[_Filling], slots: int) -> tuple[Tensor, Tensor]:
    # Each token is sorted after the slots that come just before it, of which there are at most `slots`.
    keys = [text_mask.cumsum(dim=1) * (slots + 1) - 1]
    keys += [(each.position * (slots + 1) + each.rank)[:, None].expand_as(each.mask) for each in fillings]
    order = torch.cat(keys, dim=1).argsort(dim=1, stable=True)
    embeds = torch.cat([text, *(each.embeds for each in fillings)], dim=1)
    mask = torch.cat([text_mask, *(each.mask for each in fillings)], dim=1)
    return embeds.take_along_dim(order[..., None], dim=1), mask.gather(1, order)
