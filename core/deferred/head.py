"""The vocabulary projection, a chunk of positions at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...losses.precision import widened
from .head_kernels import LEAST_LOG_PROB, CompiledKernels, EagerKernels, Rows, can_compile, pick

# Each chunk rereads the head's weights and adds to their gradient, so small chunks are slow.
CHUNK_BYTES = {"cpu": 2**27}
ACCELERATOR_CHUNK_BYTES = 2**29
# A fused head's chunk takes this share of the device's whole memory. Free memory would make the rounding vary.
CHUNKS_IN_MEMORY, LEAST_CHUNK_BYTES = 128, 2**26
# These chunks wait for the backward pass. The others are computed again there, which costs a fourth matrix product.
KEPT_CHUNKS = 2
_NAMES = ("log_probs", "logsumexp", "entropy", "is_top")


@dataclass(frozen=True)
class LinearHead:
    """`logits = cap · tanh(scale · (hidden · weightᵀ + bias) / cap)`, or the same without the cap.

    The product is taken in `dtype`, and everything after it in at least single precision. If `fused`, the
    statistics come from compiled kernels.
    """

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None
    fused: bool = False

    def tempered(self, temperature: float) -> "LinearHead":
        cap = None if self.cap is None else self.cap / temperature
        return replace(self, scale=self.scale / temperature, cap=cap)

    def is_same(self, other: "LinearHead") -> bool:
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
        values = _Statistics.apply(hidden, self.weight, self.bias, labels, self, extras, keep)  # type: ignore[no-untyped-call]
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


def chunks(positions: int, vocabulary: int, device: torch.device, fused_in: torch.dtype | None = None) -> list[slice]:
    """Equal chunks within the size limit. There is always one, so that the head stays in the graph.

    Args:
        fused_in: The dtype in which a fused head holds its chunks. Any other holds them in single precision.
    """
    limit = CHUNK_BYTES.get(device.type, ACCELERATOR_CHUNK_BYTES)
    if fused_in is not None and (properties := getattr(torch.get_device_module(device), "get_device_properties", None)):
        limit = max(LEAST_CHUNK_BYTES, properties(device).total_memory // CHUNKS_IN_MEMORY)
    most = max(1, limit // ((fused_in or torch.float32).itemsize * vocabulary))
    count = max(1, -(-positions // most))
    return [slice(positions * i // count, positions * (i + 1) // count) for i in range(count)]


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
        fused = head.fused and can_compile(hidden.device)
        head = replace(head, weight=weight.detach().to(head.dtype), bias=bias, fused=fused)
        ctx.kernels = CompiledKernels(head) if fused else EagerKernels(head)
        ctx.kept, ctx.chunks = {}, chunks(len(hidden), len(weight), hidden.device, head.dtype if fused else None)
        parts = []
        for index, chunk in enumerate(ctx.chunks):
            part, ctx.kept[index] = ctx.kernels.forward(hidden[chunk], labels[chunk], extras)
            parts.append(part)
            if not keep or index < len(ctx.chunks) - KEPT_CHUNKS:
                del ctx.kept[index]
        values = tuple(torch.cat([part[name] for part in parts]) if name in parts[0] else None for name in _NAMES)
        ctx.save_for_backward(hidden, weight, bias, labels, values[1], values[2])
        ctx.set_materialize_grads(False)
        return values

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, logsumexp, entropy = ctx.saved_tensors
        head: LinearHead = ctx.kernels.head
        if torch.is_grad_enabled():
            return *_differentiable_gradients(head, [hidden, weight, bias], labels, grads), None, None, None, None
        d_log_prob, d_logsumexp = (torch.zeros_like(logsumexp) if grad is None else grad for grad in grads[:2])
        rows = Rows(labels, logsumexp, entropy, d_log_prob, d_logsumexp, grads[2])
        d_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        d_weight = d_bias = None

        # Last first: those are the kept chunks, and using them frees them.
        for index, chunk in reversed(list(enumerate(ctx.chunks))):
            d_logits = ctx.kernels.backward(hidden[chunk], ctx.kept.pop(index, None), rows.at(chunk))
            if ctx.needs_input_grad[2]:
                d_bias = widened(d_logits.sum(0)) + (0 if d_bias is None else d_bias)
            d_logits = d_logits.to(head.dtype)
            if d_hidden is not None:
                d_hidden[chunk] = d_logits @ head.weight
            if ctx.needs_input_grad[1]:
                d_weight = _add_product(d_weight, d_logits.T, hidden[chunk].to(head.dtype), head.fused)
            del d_logits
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


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, fused: bool) -> Tensor:
    """`total + left @ right` in at least single precision, without first filling a buffer with zeros."""
    if fused and left.itemsize == 2 and left.is_cuda and torch.cuda.get_device_capability(left.device) >= (8, 0):
        # cuBLAS can add half-precision factors to a single-precision total, with no temporary as large as the weights.
        if total is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    if total is None:
        return widened(left @ right)
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)
