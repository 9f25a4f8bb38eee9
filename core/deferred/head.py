"""The vocabulary projection, a chunk of positions at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...losses.precision import widened

# Each chunk rereads the head's weights and adds to their gradient, so small chunks are slow.
CHUNK_BYTES = {"cpu": 2**27}
ACCELERATOR_CHUNK_BYTES = 2**29
# These chunks wait for the backward pass. The others are computed again there, which costs a fourth matrix product.
KEPT_CHUNKS = 2
# Its exponential is 0. It stands in for the -inf of a token that is ruled out, so that 0 · inf never arises.
_LEAST_LOG_PROB = -1e4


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

    def tempered(self, temperature: float) -> "LinearHead":
        cap = None if self.cap is None else self.cap / temperature
        return LinearHead(self.weight, self.bias, self.dtype, self.scale / temperature, cap)

    def is_same(self, other: "LinearHead") -> bool:
        return (
            self.weight is other.weight
            and self.bias is other.bias
            and (self.scale, self.cap) == (other.scale, other.cap)
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            logits = widened(F.linear(hidden.to(self.dtype), self.weight.to(self.dtype), bias))
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def statistics(self, hidden: Tensor, labels: Tensor, extras: Collection[str]) -> dict[str, Tensor]:
        """`log_probs` and `logsumexp` for each position, and of `entropy` and `is_top` those named in `extras`."""
        keep = torch.is_grad_enabled()
        values = _Statistics.apply(hidden, self.weight, self.bias, labels, self, extras, keep)  # type: ignore[no-untyped-call]
        named = zip(("log_probs", "logsumexp", "entropy", "is_top"), values, strict=True)
        return {name: value for name, value in named if value is not None}


def plain_statistics(logits: Tensor, labels: Tensor, extras: Collection[str]) -> dict[str, Tensor]:
    """The plain twin of `LinearHead.statistics`, from logits that are all in memory."""
    logsumexp = logits.logsumexp(-1)
    values = {"log_probs": _pick(logits, labels) - logsumexp, "logsumexp": logsumexp}
    if "entropy" in extras:
        log_probs = logits.log_softmax(-1).clamp(min=_LEAST_LOG_PROB)
        values["entropy"] = -(log_probs.exp() * log_probs).sum(-1)
    if "is_top" in extras:
        values["is_top"] = logits.argmax(-1) == labels
    return values


def chunks(positions: int, vocabulary: int, device: torch.device) -> list[slice]:
    """Equal chunks within the size limit. There is always one, so that the head stays in the graph."""
    most = max(1, CHUNK_BYTES.get(device.type, ACCELERATOR_CHUNK_BYTES) // (4 * vocabulary))
    count = max(1, -(-positions // most))
    return [slice(positions * i // count, positions * (i + 1) // count) for i in range(count)]


def _pick(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.gather(-1, labels[:, None])[:, 0]


class _Statistics(torch.autograd.Function):
    """One pass over the logits in each direction, however many statistics the loss reads."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        head: LinearHead,
        extras: Collection[str],
        keep: bool,
    ) -> tuple[Tensor | None, ...]:
        head = LinearHead(weight.detach().to(head.dtype), bias, head.dtype, head.scale, head.cap)
        ctx.head, ctx.kept, ctx.chunks = head, {}, chunks(len(hidden), len(weight), hidden.device)
        parts: list[list[Tensor]] = [[], [], [], []]
        for index, chunk in enumerate(ctx.chunks):
            logits = head(hidden[chunk])
            label_logits = _pick(logits, labels[chunk])
            log_probs = torch.log_softmax(logits, -1, out=logits)
            parts[0].append(_pick(log_probs, labels[chunk]))
            parts[1].append(label_logits - parts[0][-1])
            if "entropy" in extras:
                parts[2].append(-log_probs.exp().mul_(log_probs.clamp_(min=_LEAST_LOG_PROB)).sum(-1))
            if "is_top" in extras:
                parts[3].append(log_probs.argmax(-1) == labels[chunk])
            if keep and index >= len(ctx.chunks) - KEPT_CHUNKS:
                ctx.kept[index] = log_probs
            del logits, log_probs
        values = tuple(torch.cat(part) if part else None for part in parts)
        ctx.save_for_backward(hidden, weight, bias, labels, values[1], values[2])
        ctx.set_materialize_grads(False)
        return values

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, logsumexp, entropy = ctx.saved_tensors
        head: LinearHead = ctx.head
        if torch.is_grad_enabled():
            return *_differentiable_gradients(head, [hidden, weight, bias], labels, grads), None, None, None, None
        d_label, d_logsumexp = (torch.zeros_like(logsumexp) if grad is None else grad for grad in grads[:2])
        d_entropy = grads[2]
        d_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        d_weight = d_bias = None

        # Last first: those are the kept chunks, and using them frees them.
        for index, chunk in reversed(list(enumerate(ctx.chunks))):
            log_probs = ctx.kept.pop(index, None)
            if log_probs is None:
                log_probs = head(hidden[chunk]).sub_(logsumexp[chunk, None])
            slope = None
            if head.cap is not None:
                slope = (log_probs + logsumexp[chunk, None]).div_(head.cap).square_().neg_().add_(1)

            # ∂log p_y = onehot − p,  ∂logsumexp = p,  ∂entropy = −p · (log p + entropy)
            factor = (d_logsumexp[chunk] - d_label[chunk])[:, None] * head.scale
            if d_entropy is not None:
                surprise = (log_probs + entropy[chunk, None]).clamp_(min=_LEAST_LOG_PROB)
                factor = surprise.mul_(-head.scale * d_entropy[chunk, None]).add_(factor)
            d_logits = log_probs.exp_().mul_(factor)
            d_logits.scatter_add_(-1, labels[chunk, None], head.scale * d_label[chunk, None])
            if slope is not None:
                d_logits.mul_(slope)

            if ctx.needs_input_grad[2]:
                d_bias = d_logits.sum(0) + (0 if d_bias is None else d_bias)
            d_logits = d_logits.to(head.dtype)
            if d_hidden is not None:
                d_hidden[chunk] = d_logits @ head.weight
            if ctx.needs_input_grad[1]:
                d_weight = _add_product(d_weight, d_logits.T, hidden[chunk].to(head.dtype))
            del log_probs, d_logits, factor, slope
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


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right` in at least single precision, without first filling a buffer with zeros."""
    if total is None:
        return widened(left @ right)
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)
