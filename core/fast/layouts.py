"""Ways to run a backbone on less than the padded batch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ...models.boundary.rounding import is_close, tolerance
from ..devices import on_host, sent
from ..graph import gradients_without_hooks
from ..upstream.models import has_neftune
from .call import Call
from .packed_attention import PackedAttention, no_cache
from .packing import Pack
from .states import PartialOutput


def run_as_given(call: Call, real: Tensor) -> PartialOutput:
    """The padded call, without its padding."""
    output = call.run()
    return PartialOutput(output, call.states(output), torch.arange(real.numel()).view_as(real).masked_fill(~real, -1))


def run_packed(call: Call, pack: Pack, attention: PackedAttention) -> PartialOutput:
    """The pack as one row, in which each token keeps the position id that it has in the batch."""
    sources, width = pack.sources(call.shape[1])[None], call.shape[1]
    packed = call.with_positions().at(sources // width, sources % width, None)
    with _noise_as_when_padded(call, sources // width, sources % width):
        output = attention.run(packed, pack)
    return PartialOutput(output, packed.states(output), pack.index(call.shape))


def run_trimmed(call: Call, real: Tensor, rows: Sequence[int]) -> PartialOutput:
    """Some rows, without the columns that follow their last token."""
    chosen = torch.tensor(rows)[:, None]
    columns = torch.arange(max(1, int(extents(real)[chosen].max())))
    own = real[chosen, columns]
    trimmed = call.at(chosen, columns, None if call.mask is None else own)
    with _noise_as_when_padded(call, chosen, columns):
        output = trimmed.run(**no_cache(call))
    index = torch.full(call.shape, -1)
    index[chosen, columns] = torch.arange(own.numel()).view_as(own).masked_fill(~own, -1)
    return PartialOutput(output, trimmed.states(output), index)


def extents(real: Tensor) -> Tensor:
    """For each row, the number of columns up to its last token."""
    return (real * torch.arange(1, real.shape[1] + 1)).amax(1)


def noisy_embedding(call: Call) -> nn.Module | None:
    """The embedding to which NEFTune will add noise during this call, if there is one."""
    if "input_ids" not in call.tokens:
        return None
    return next((each for each in call.backbone.modules() if has_neftune(each) and each.training), None)


@contextmanager
def _noise_as_when_padded(call: Call, rows: Tensor, columns: Tensor) -> Iterator[None]:
    """NEFTune's noise shrinks with the width of its input, so the embedding is given the padded batch."""
    with ExitStack() as hooks:
        if (embedding := noisy_embedding(call)) is not None:
            places = sent(rows, call.prompt.device), sent(columns, call.prompt.device)
            hooks.enter_context(embedding.register_forward_pre_hook(lambda *_: (call.prompt,)))
            hooks.enter_context(embedding.register_forward_hook(lambda _, __, vectors: vectors[places]))
        yield


def common_prompts(call: Call, real: Tensor, groups: Sequence[int], limits: Tensor) -> Iterator[tuple[list[int], int]]:
    """The rows of each group, and how many of their first `limits` columns reach the backbone equal."""
    firsts = torch.tensor([groups.index(group) for group in groups])
    same = real == real[firsts]
    for tokens in call.tokens.values():
        # Ids are on the host already. Of embeddings, only the verdict is brought there.
        values = tokens if tokens.is_floating_point() else on_host(tokens)
        same &= (values == values[sent(firsts, values.device)]).reshape(*real.shape, -1).all(-1).cpu() | ~real
    widths = same.cumprod(1).sum(1).minimum(limits)
    for first in firsts.unique().tolist():
        rows = (firsts == first).nonzero()[:, 0]
        if len(rows) > 1 and (width := int(widths[rows].min())) > 0:
            yield rows.tolist(), width


def have_one_gradient(embeds: Tensor, shared: Sequence[tuple[list[int], int]]) -> bool:
    """Whether prompts with equal embeddings are the same function of the parameters, too.

    An addition that starts at zero leaves rows equal that it will tell apart. Sharing would train it on one row alone.
    """
    generator = torch.Generator(embeds.device).manual_seed(0)
    own = torch.randn(embeds.shape, generator=generator, device=embeds.device, dtype=embeds.dtype)
    moved = own.clone()
    for rows, width in shared:
        moved[rows, :width] = 0
        moved[rows[0], :width] = own[rows, :width].sum(0)
    first, second = (gradients_without_hooks(embeds, each) for each in (own, moved))
    if first is None or second is None:
        return False
    agree = [is_close(second[leaf], each, tolerance(embeds.device, embeds.dtype)) for leaf, each in first.items()]
    return not agree or bool(torch.stack([each.to(embeds.device) for each in agree]).all())
