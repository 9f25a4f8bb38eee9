"""Products with a matrix. One with the vocabulary is put off, and any other is taken at once."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ....models.boundary.rounding import is_close, tolerance
from ...model.modes import Modes
from ...model.replay import changed_in_place
from .head import LinearHead
from .per_token import PerToken, deferred, narrowed
from .projection import HeadPolicy, Projection


def linear(
    policy: HeadPolicy, x: PerToken, weight: Tensor, bias: Tensor | None
) -> tuple[PerToken, Callable[..., Tensor], list[Tensor]] | None:
    """The result's rows, the plain operation, and the weights that it takes after `x`. None if no rule applies."""
    if x.axis != -1 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    if x.formula is not None and len(weight) >= x.width:
        return None
    bias = None if bias is None else bias.clone()
    biases = [] if bias is None else [bias]
    if x.formula is None and defers(policy, len(weight), len(x.known_places), x.positions):
        # The logits are read later, when the user's code may have changed or frozen the head. Autocast would copy too.
        dtype = Modes.now(weight.device).autocast if weight.dtype != torch.float64 else None
        kept = _alias(weight.to(dtype or weight.dtype, copy=policy.copies_weights))
        result = deferred(partial(F.linear, weight=kept, bias=bias), [x])
        sizes = len(weight), x.width, x.positions.numel()
        projection = Projection(policy, *sizes, result.sample.requires_grad)
        head = LinearHead(kept, bias, result.sample.dtype, kernels=policy.kernels)
        return replace(result, projections=(projection,), head=head), F.linear, [kept, *biases]

    # A view keeps the memory and the flag of today. A copy would double the cost of decoding.
    kept = _alias(weight) if torch.is_grad_enabled() else weight.detach()
    result = narrowed(policy.product, [x, kept, bias], (*x.positions, len(weight)))
    witness = int(result.known_places[0]) if len(result.known_places) else None
    row = None if witness is None else result.columns[0].rows[0].detach().clone()
    return result, partial(_as_before, witness, row), [kept, *biases]


def _alias(weight: Tensor) -> Tensor:
    """Unlike `view_as`, this passes the gradient on as it is, so autograd can add a tied table's to it in place."""
    return weight[...]


def defers(policy: HeadPolicy, width: int, known: int, positions: torch.Size) -> bool:
    """With one position to a row, as in decoding, the product costs less than a copy of the weights."""
    return policy.defers and width in policy.vocabularies and known > (positions[0] if len(positions) > 1 else 1)


def _as_before(place: int | None, row: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The product for every position, which must still give `row` at `place`."""
    result = F.linear(x, weight, bias)
    if row is not None and not _is_same(result.flatten(0, -2)[place], row, x.flatten(0, -2)[place], weight):
        raise changed_in_place("a linear layer's outputs at positions")
    return result


def _is_same(actual: Tensor, expected: Tensor, x: Tensor, weight: Tensor) -> bool:
    # A single output may be near 0 by chance, so rounding is judged by the size of the terms that it is the sum of.
    size = (x.detach().float().norm() * weight[:64].detach().float().square().mean().sqrt()).expand(1)
    now, then = (torch.cat([each.detach().float(), size]) for each in (actual, expected))
    return bool(is_close(now, then, tolerance(expected.device, expected.dtype)) or not expected.isfinite().all())
