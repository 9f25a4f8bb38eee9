"""Attention over a pack that never looks at the blocks between its rows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from ..deferred.rules import METADATA
from ..devices import sent
from ..upstream.subclasses import as_plain_tensors
from . import varlen
from .call import Call
from .packing import Pack
from .parts import uses_flash_attention

OnVarlen = Callable[[str | None], None]

# Elsewhere a kernel launch costs more than some padding, so the segments are batched.
ONE_BY_ONE_DEVICES = {"cpu"}
# cuDNN is left out: it builds a plan for each new shape, which takes far longer than the step itself.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]


def run_pack(packed: Call, pack: Pack, on_varlen: OnVarlen | None = None) -> Any:
    """The backbone's output for a call on the tokens of `pack`.

    Args:
        on_varlen: If given, a variable-length kernel is used where it can be. This is told None, or else why not.
    """
    if uses_flash_attention(packed.backbone):
        output = varlen.run_with_flash_attention(packed, pack)
        if on_varlen is not None:
            on_varlen(None)
        return output
    mask = PackedMask.of(pack, packed.prompt.device)
    if on_varlen is not None:
        mask.on_varlen, mask.key_repeats = on_varlen, varlen.key_repeats(packed.backbone)
    return packed.run(attention_mask=mask, **no_cache(packed))


def no_cache(call: Call) -> dict[str, bool]:
    return {"use_cache": False} if call.cache_name else {}


class _Batch(NamedTuple):
    """Segments side by side: where their queries and keys are in the pack, and the mask if it isn't plainly causal."""

    queries: Tensor
    keys: Tensor
    visible: Tensor | None


class PackedMask(Tensor):
    """A pack's attention mask, which makes `scaled_dot_product_attention` skip the blocks that it hides.

    Its square of values is built only if another operation reads it. Being an argument of each layer, it still applies
    when activation checkpointing runs the layer again, and nothing in the model has to be changed.
    """

    pack: Pack
    on_varlen: OnVarlen | None = None
    key_repeats = 1

    @classmethod
    def of(cls, pack: Pack, device: torch.device) -> "PackedMask":
        tokens = sum(pack.sizes)
        mask = torch.zeros((), dtype=torch.bool, device=device).expand(1, 1, tokens, tokens).as_subclass(cls)
        mask.pack = pack
        return mask

    @cached_property
    def spans(self) -> varlen.Spans:
        return varlen.Spans(self.pack, self.device)

    @cached_property
    def batches(self) -> tuple[list[_Batch], Tensor]:
        return _batches(self.pack, self.device)

    @cached_property
    def dense(self) -> Tensor:
        if self.on_varlen is not None:
            self.on_varlen("the model reads the mask's values itself")
        sizes = torch.tensor(self.pack.sizes)
        parents = torch.tensor([-1 if segment.parent is None else segment.parent for segment in self.pack.segments])
        own, parent = (sent(each.repeat_interleave(sizes), self.device) for each in (torch.arange(len(sizes)), parents))
        return (own[:, None] == own).logical_or_(parent[:, None] == own).tril_()[None, None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        with as_plain_tensors():
            if func in METADATA:
                return func(*args, **kwargs)
            if func is not F.scaled_dot_product_attention or not isinstance(kwargs.get("attn_mask"), cls):
                return func(*_dense(args), **dict(zip(kwargs, _dense(list(kwargs.values())), strict=True)))
            kwargs.pop("is_causal", None)
            return kwargs.pop("attn_mask").attend(*args, **kwargs)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if self.on_varlen is not None:
            self.on_varlen(reason := varlen.why_not_varlen(query, key, value, options.get("dropout_p", 0.0)))
            if reason is None:
                return varlen.attend(self.spans, self.key_repeats, query, key, value, options.get("scale"))
        if self.device.type in ONE_BY_ONE_DEVICES:
            return _attend_one_by_one(self.pack, query, key, value, **options)
        return _attend_in_batches(*self.batches, query, key, value, **options)


def _dense(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_dense, value))
    return value.dense if isinstance(value, PackedMask) else value


def _attend_one_by_one(pack: Pack, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    # `split` has one backward step for all its parts, where each slice would fill a whole tensor with zeros.
    queries, keys, values = (each.split(pack.sizes, dim=-2) for each in (query, key, value))
    outputs = []
    for segment, q, k, v in zip(pack.segments, queries, keys, values, strict=True):
        if segment.parent is None:
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
        else:
            k, v = torch.cat([keys[segment.parent], k], -2), torch.cat([values[segment.parent], v], -2)
            own, seen = q.shape[-2], k.shape[-2]
            visible = torch.ones(own, seen, dtype=torch.bool, device=q.device).tril_(seen - own)
            output = F.scaled_dot_product_attention(q, k, v, attn_mask=visible, **options)
        outputs.append(output.transpose(1, 2))
    # Joined in the layout that the attention layer asks for next, which saves it a copy.
    return torch.cat(outputs, 1).transpose(1, 2)


def _attend_in_batches(batches: list[_Batch], order: Tensor, *qkv: Tensor, **options: Any) -> Tensor:
    query, key, value = (each[0].transpose(0, 1) for each in qkv)
    outputs = []
    for queries, keys, visible in batches:
        q, k, v = (
            _take(tokens, places, has_parents=visible is not None).transpose(1, 2)
            for tokens, places in ((query, queries), (key, keys), (value, keys))
        )
        with sdpa_kernel(_BACKENDS):
            output = F.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None, **options)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, order)[None].transpose(1, 2)


def _take(tokens: Tensor, places: Tensor, has_parents: bool) -> Tensor:
    if has_parents:
        # Slower than `index_select`, but it adds up a shared prompt's gradients in a fixed order.
        return tokens[places]
    return tokens.index_select(0, places.flatten()).view(*places.shape, *tokens.shape[1:])


def _batches(pack: Pack, device: torch.device) -> tuple[list[_Batch], Tensor]:
    """One batch of the segments with no parent and one of the rest, and where each token is in their outputs."""
    tokens = sum(pack.sizes)
    segments = list(zip(torch.arange(tokens).split(pack.sizes), pack.keys(), strict=True))
    roots = [(own, keys) for own, keys in segments if len(own) == len(keys)]
    children = [(own, keys) for own, keys in segments if len(own) < len(keys)]
    batches, outputs = [], []
    for pairs in filter(None, (roots, children)):
        queries, keys = (pad_sequence(list(each), True, -1) for each in zip(*pairs, strict=True))
        visible = None
        if pairs is children:
            # A parent comes before its children in the pack. A padded query sees every key, and its output is dropped.
            query, key = sent(queries, device)[:, None, :, None], sent(keys, device)[:, None, None, :]
            visible = (key >= 0) & ((key <= query) | (query < 0))
        batches.append(_Batch(sent(_filled(queries, tokens), device), sent(_filled(keys, tokens), device), visible))
        outputs.append(queries.flatten())
    # The padding, at -1, sorts first.
    return batches, sent(torch.cat(outputs).argsort()[-tokens:], device)


def _filled(places: Tensor, tokens: int) -> Tensor:
    """The padding may read any token. It is spread over them all, since the backward pass takes repeats in turn."""
    return torch.where(places < 0, torch.arange(places.numel()).view_as(places) % tokens, places)
