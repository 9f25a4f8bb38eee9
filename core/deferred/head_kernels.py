"""What the head computes from one chunk's matrix product: its statistics, and the product's gradient."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ...losses.precision import widened
from ..upstream.compiling import compiled_for_any_rows

if TYPE_CHECKING:
    from .head import LinearHead

logger = logging.getLogger(__name__)

# Its exponential is 0. It stands in for the -inf of a token that is ruled out, so that 0 · inf never arises.
LEAST_LOG_PROB = -1e4
# The kinds of device for which compiling has failed.
_UNCOMPILED: set[str] = set()


class Rows(NamedTuple):
    """What the backward pass knows about each position. `d_x` is the gradient of `x`."""

    labels: Tensor
    logsumexp: Tensor
    entropy: Tensor | None
    d_log_prob: Tensor
    d_logsumexp: Tensor
    d_entropy: Tensor | None

    def at(self, chunk: slice) -> Rows:
        parts: list[Any] = [None if each is None else each[chunk] for each in self]
        return Rows(*parts)


def pick(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.gather(-1, labels[:, None])[:, 0]


class EagerKernels:
    """PyTorch's own operations, in place on a single-precision copy of the chunk. It keeps the log-probabilities."""

    def __init__(self, head: LinearHead) -> None:
        self.head = head

    def forward(self, hidden: Tensor, labels: Tensor, extras: Collection[str]) -> tuple[dict[str, Tensor], Tensor]:
        """The statistics, and what `backward` needs of the chunk."""
        logits = self.head(hidden)
        label_logits = pick(logits, labels)
        log_probs = torch.log_softmax(logits, -1, out=logits)
        values = {"log_probs": pick(log_probs, labels)}
        values["logsumexp"] = label_logits - values["log_probs"]
        if "entropy" in extras:
            values["entropy"] = -log_probs.exp().mul_(log_probs.clamp_(min=LEAST_LOG_PROB)).sum(-1)
        if "is_top" in extras:
            values["is_top"] = log_probs.argmax(-1) == labels
        return values, log_probs

    def backward(self, hidden: Tensor, kept: Tensor | None, rows: Rows) -> Tensor:
        """The product's gradient, written over `kept`. Without that, the chunk is computed again."""
        head, logsumexp = self.head, rows.logsumexp[:, None]
        log_probs = head(hidden).sub_(logsumexp) if kept is None else kept
        slope = None if head.cap is None else (log_probs + logsumexp).div_(head.cap).square_().neg_().add_(1)

        # ∂log p_y = onehot − p,  ∂logsumexp = p,  ∂entropy = −p · (log p + entropy)
        factor = (rows.d_logsumexp - rows.d_log_prob)[:, None] * head.scale
        if rows.entropy is not None and rows.d_entropy is not None:
            surprise = (log_probs + rows.entropy[:, None]).clamp_(min=LEAST_LOG_PROB)
            factor = surprise.mul_(-head.scale * rows.d_entropy[:, None]).add_(factor)
        gradient = log_probs.exp_().mul_(factor)
        gradient.scatter_add_(-1, rows.labels[:, None], head.scale * rows.d_log_prob[:, None])
        return gradient if slope is None else gradient.mul_(slope)


class CompiledKernels:
    """One compiled kernel in each direction, which widens each number as it reads it. It keeps the bare product.

    Every statistic is computed whether or not it is read, so that one graph serves every loss, and rounds alike.
    """

    def __init__(self, head: LinearHead) -> None:
        self.head = head
        # As tensors, these are inputs of the graph, so a new temperature needs no new one.
        one = widened(head.weight.new_ones((), dtype=head.dtype))
        self.constants = one * head.scale, None if head.cap is None else one * head.cap

    def forward(self, hidden: Tensor, labels: Tensor, extras: Collection[str]) -> tuple[dict[str, Tensor], Tensor]:
        product = self.head.product(hidden)
        log_probs, logsumexp, entropy, top = _run(_statistics, product, pick(product, labels), *self.constants)
        return {"log_probs": log_probs, "logsumexp": logsumexp, "entropy": entropy, "is_top": top == labels}, product

    def backward(self, hidden: Tensor, kept: Tensor | None, rows: Rows) -> Tensor:
        product = self.head.product(hidden) if kept is None else kept
        # A slice's offset and strides would each need a graph of their own.
        columns = [torch.zeros_like(rows.logsumexp) if each is None else each.clone() for each in rows]
        _run(_overwrite_with_gradient, product, *self.constants, *columns)
        return product


def can_compile(device: torch.device) -> bool:
    return device.type not in _UNCOMPILED


def _logits(product: Tensor, scale: Tensor, cap: Tensor | None) -> Tensor:
    logits = widened(product) * scale
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _statistics(product: Tensor, at_label: Tensor, scale: Tensor, cap: Tensor | None) -> tuple[Tensor, ...]:
    # The compiler would store a tanh that is read twice, so the top is found before the cap, which keeps the order.
    peak, top = _logits(product, scale, None).max(-1)
    peak = _logits(peak, torch.ones_like(scale), cap)
    shifted = (_logits(product, scale, cap) - peak[:, None]).clamp(min=LEAST_LOG_PROB)
    weights = shifted.exp()
    total = weights.sum(-1)
    entropy = total.log() - (weights * shifted).sum(-1) / total
    return _logits(at_label, scale, cap) - peak - total.log(), peak + total.log(), entropy, top


def _overwrite_with_gradient(product: Tensor, scale: Tensor, cap: Tensor | None, *columns: Tensor) -> None:
    labels, logsumexp, entropy, d_log_prob, d_logsumexp, d_entropy = (each[:, None] for each in columns)
    logits = _logits(product, scale, cap)
    log_probs = (logits - logsumexp).clamp(min=LEAST_LOG_PROB)
    gradient = log_probs.exp() * (d_logsumexp - d_log_prob - d_entropy * (log_probs + entropy))
    gradient += torch.where(torch.arange(product.shape[1], device=product.device) == labels, d_log_prob, 0)
    product.copy_(gradient * scale if cap is None else gradient * scale * (1 - (logits / cap).square()))


_compiled = cache(compiled_for_any_rows)


def _run(kernel: Callable[..., Any], product: Tensor, *arguments: Tensor | None) -> Any:
    """The kernel's result, compiled if it can be."""
    # A single row isn't worth a graph of its own.
    if len(product) > 1 and can_compile(product.device):
        try:
            with torch.autocast(product.device.type, enabled=False):
                return _compiled(kernel)(product, *arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _UNCOMPILED.add(product.device.type)
            cause = str(error).strip().partition("\n")[0]
            logger.warning(f"The head runs unfused, because torch.compile failed: {type(error).__name__}: {cause}")
    return kernel(product, *arguments)
