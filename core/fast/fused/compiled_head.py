"""A chunk's statistics and its gradient, each from one compiled kernel."""

import logging
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ....losses.precision import widened
from ...upstream.compiling import compiled_for_any_rows
from ..deferred.head import LEAST_LOG_PROB, EagerKernels, LinearHead, Rows, chunk_bytes, chunks, pick

logger = logging.getLogger(__name__)

# A chunk takes this share of the device's whole memory. Free memory would make the rounding vary.
CHUNKS_IN_MEMORY, LEAST_CHUNK_BYTES = 128, 2**26
# The kinds of device for which compiling has failed.
_UNCOMPILED: set[str] = set()


class CompiledKernels(EagerKernels):
    """One compiled kernel in each direction, which widens each number as it reads it. It keeps the bare product.

    Every statistic is computed whether or not it is read, so that one graph serves every loss, and rounds alike.
    """

    def __init__(self, head: LinearHead) -> None:
        super().__init__(head)
        # As tensors, these are inputs of the graph, so a new temperature needs no new one.
        one = widened(head.weight.new_ones((), dtype=head.dtype))
        self.constants = one * head.scale, None if head.cap is None else one * head.cap

    @classmethod
    def available(cls, device: torch.device) -> type[EagerKernels]:
        return cls if can_compile(device) else EagerKernels

    def chunks(self, positions: int) -> list[slice]:
        device = self.head.weight.device
        limit = chunk_bytes(device)
        if properties := getattr(torch.get_device_module(device), "get_device_properties", None):
            limit = max(LEAST_CHUNK_BYTES, properties(device).total_memory // CHUNKS_IN_MEMORY)
        return chunks(positions, len(self.head.weight), device, limit // self.head.dtype.itemsize)

    @staticmethod
    def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
        if left.itemsize != 2 or not left.is_cuda or torch.cuda.get_device_capability(left.device) < (8, 0):
            return EagerKernels.add_product(total, left, right)
        # cuBLAS can add half-precision factors to a single-precision total, with no temporary as large as the weights.
        if total is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)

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
