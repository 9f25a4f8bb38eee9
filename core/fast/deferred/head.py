"""The vocabulary projection, a chunk of positions at a time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....losses.precision import widened
from ...graph import with_gradient_to
from ...upstream.tensors import keeps_graph, times_changed
from .local_graph import placeholder

# Each chunk rereads the head's weights and adds to their gradient, so small chunks are slow.
CHUNK_BYTES = {"cpu": 2**27}
ACCELERATOR_CHUNK_BYTES = 2**29
# These chunks wait for the backward pass. The others are computed again there, which costs a fourth matrix product.
KEPT_CHUNKS = 2
# Its exponential is 0. It stands in for the -inf of a token that is ruled out, so that 0 · inf never arises.
LEAST_LOG_PROB = -1e4
_NAMES = ("log_probs", "logsumexp", "entropy", "is_top")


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

    @classmethod
    def available(cls, device: torch.device) -> type[EagerKernels]:
        """These kernels, or those that stand in for them on this device."""
        return cls

    def chunks(self, positions: int) -> list[slice]:
        return chunks(positions, len(self.head.weight), self.head.weight.device)

    def forward(self, hidden: Tensor, labels: Tensor, extras: Collection[str]) -> tuple[dict[str, Tensor], Tensor]:
        """The statistics, and what `backward` needs of the chunk."""
        logits = self.head(hidden)
        # The difference is taken at the largest logit. At one that is banned, it would cancel.
        largest = logits.amax(-1)
        log_probs = torch.log_softmax(logits, -1, out=logits)
        values = {"log_probs": pick(log_probs, labels), "logsumexp": largest - log_probs.amax(-1)}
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

    @staticmethod
    def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
        """`total + left @ right` in at least single precision, without first filling a buffer with zeros."""
        if total is None:
            return widened(left @ right)
        return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)


@dataclass(frozen=True)
class LinearHead:
    """`logits = cap · tanh(scale · (hidden · weightᵀ + bias) / cap)`, or the same without the cap.

    The product is taken in `dtype`, and everything after it in at least single precision.
    """

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None
    kernels: type[EagerKernels] = EagerKernels

    def tempered(self, temperature: float) -> LinearHead:
        cap = None if self.cap is None else self.cap / temperature
        return replace(self, scale=self.scale / temperature, cap=cap)

    def is_same(self, other: LinearHead) -> bool:
        return (
            self.weight is other.weight
            and self.bias is other.bias
            and (self.scale, self.cap) == (other.scale, other.cap)
        )

    def product(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            return F.linear(hidden.to(self.dtype), self.weight.to(self.dtype), bias)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = widened(self.product(hidden))
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def statistics(self, hidden: Tensor, labels: Tensor, extras: Collection[str]) -> dict[str, Tensor]:
        """`log_probs` and `logsumexp` for each position, and of `entropy` and `is_top` at least those in `extras`."""
        keep = torch.is_grad_enabled()
        # Saved tensors last until the node's backward pass ends, and a copy of the weights needn't.
        blank = with_gradient_to(self.weight, partial(placeholder, self.weight)) if keep else None
        values = _Statistics.apply(hidden, blank, self.bias, labels, self, extras, keep)  # type: ignore[no-untyped-call]
        return {name: value for name, value in zip(_NAMES, values, strict=True) if value is not None}


def plain_statistics(logits: Tensor, labels: Tensor, extras: Collection[str]) -> dict[str, Tensor]:
    """The plain twin of `LinearHead.statistics`, from logits that are all in memory."""
    logsumexp = logits.logsumexp(-1)
    values = {"log_probs": pick(logits, labels) - logsumexp, "logsumexp": logsumexp}
    if "entropy" in extras:
        log_probs = logits.log_softmax(-1).clamp(min=LEAST_LOG_PROB)
        values["entropy"] = -(log_probs.exp() * log_probs).sum(-1)
    if "is_top" in extras:
        values["is_top"] = logits.argmax(-1) == labels
    return values


def chunks(positions: int, vocabulary: int, device: torch.device, limit: int | None = None) -> list[slice]:
    """Equal chunks of at most `limit` logits. There is always one, so that the head stays in the graph."""
    most = max(1, (limit or chunk_bytes(device) // torch.float32.itemsize) // vocabulary)
    count = max(1, -(-positions // most))
    return [slice(positions * i // count, positions * (i + 1) // count) for i in range(count)]


def chunk_bytes(device: torch.device) -> int:
    return CHUNK_BYTES.get(device.type, ACCELERATOR_CHUNK_BYTES)


class _Statistics(torch.autograd.Function):
    """One pass over the logits in each direction, however many statistics the loss reads."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        labels: Tensor,
        head: LinearHead,
        extras: Collection[str],
        keep: bool,
    ) -> tuple[Tensor | None, ...]:
        ctx.kernels = head.kernels.available(hidden.device)(replace(head, weight=head.weight.detach().to(head.dtype)))
        ctx.kept, ctx.chunks = {}, ctx.kernels.chunks(len(hidden))
        parts = []
        for index, chunk in enumerate(ctx.chunks):
            part, ctx.kept[index] = ctx.kernels.forward(hidden[chunk], labels[chunk], extras)
            parts.append(part)
            if not keep or index < len(ctx.chunks) - KEPT_CHUNKS:
                del ctx.kept[index]
        values = tuple(torch.cat([part[name] for part in parts]) if name in parts[0] else None for name in _NAMES)
        ctx.save_for_backward(hidden, weight, bias, labels, values[1], values[2])
        ctx.version = times_changed(ctx.kernels.head.weight) if keep else None
        ctx.set_materialize_grads(False)
        return values

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            ctx.kept.clear()
            return (None,) * 7
        hidden, weight, bias, labels, logsumexp, entropy = ctx.saved_tensors
        kernels, ctx.kernels = ctx.kernels, ctx.kernels if keeps_graph() else None
        if times_changed(kernels.head.weight) != ctx.version:
            raise RuntimeError("The head's weights were modified by an inplace operation before the backward pass.")
        if torch.is_grad_enabled():
            inputs = [hidden, with_gradient_to(weight, kernels.head.weight.to(weight.dtype).detach), bias]
            return *_differentiable_gradients(kernels.head, inputs, labels, grads), None, None, None, None
        d_log_prob, d_logsumexp = (torch.zeros_like(logsumexp) if grad is None else grad for grad in grads[:2])
        rows = Rows(labels, logsumexp, entropy, d_log_prob, d_logsumexp, grads[2])
        d_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        d_weight = d_bias = None
        add_product, are_all_kept, waiting = kernels.add_product, len(ctx.kept) == len(ctx.chunks), []

        # Last first: those are the kept chunks, and using them frees them.
        for index, chunk in reversed(list(enumerate(ctx.chunks))):
            d_logits = kernels.backward(hidden[chunk], ctx.kept.pop(index, None), rows.at(chunk))
            if ctx.needs_input_grad[2]:
                d_bias = widened(d_logits.sum(0)) + (0 if d_bias is None else d_bias)
            d_logits = d_logits.to(kernels.head.dtype)
            if d_hidden is not None:
                d_hidden[chunk] = d_logits @ kernels.head.weight
            if ctx.needs_input_grad[1]:
                waiting.append((d_logits.T, hidden[chunk].to(d_logits.dtype)))
            del d_logits
            if not index:
                del kernels  # Where the chunks have waited, the weights' gradient takes the memory of their copy.
            while waiting and not (index and are_all_kept):
                d_weight = add_product(d_weight, *waiting.pop(0))
        return d_hidden, None if d_weight is None else d_weight.to(weight.dtype), d_bias, None, None, None, None


def _differentiable_gradients(
    head: LinearHead, inputs: list[Any], labels: Tensor, grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The backward pass for `create_graph=True`, by plain autograd on whole logits."""
    # Through a view, a tied weight gets only this use's gradient, and not its use in `hidden` as well.
    inputs = [None if each is None else each.view_as(each) for each in inputs]
    values = plain_statistics(replace(head, weight=inputs[1], bias=inputs[2])(inputs[0]), labels, ["entropy"])
    total = sum((value * grad).sum() for value, grad in zip(values.values(), grads, strict=False) if grad is not None)
    wanted = [each is not None and each.requires_grad for each in inputs]
    found = iter(torch.autograd.grad(total, list(compress(inputs, wanted)), create_graph=True))  # type: ignore[arg-type]
    return [next(found) if want else None for want in wanted]
