"""Collectives for tensors that no distributed engine looks after. Every process must make the same calls."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn


@torch.no_grad()
def copy_from_first_process(tensors: Sequence[Tensor], accelerator: Accelerator) -> None:
    """Overwrite `tensors` with those of process 0."""
    if accelerator.num_processes == 1:
        return
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.flatten().to(accelerator.device) for tensor in alike])
        dist.broadcast(flat, src=0)
        if not accelerator.is_main_process:
            for tensor, values in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
                tensor.copy_(values.view(tensor.shape))


@torch.no_grad()
def average_gradients(parameters: Sequence[nn.Parameter], accelerator: Accelerator) -> None:
    """Average the gradients over the processes. A parameter that has one on no process still has none afterwards."""
    if accelerator.num_processes == 1:
        return
    parts = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten().to(accelerator.device) for p in parameters]
    has_gradient = torch.tensor([float(p.grad is not None) for p in parameters], device=accelerator.device)
    flat = accelerator.reduce(torch.cat([*parts, has_gradient]), "mean")
    *means, has_gradient = flat.split([*map(len, parts), len(parameters)])
    # Reading the flags waits for the device, so that is left until a gradient is missing here.
    is_complete = all(parameter.grad is not None for parameter in parameters)
    flags = [True] * len(parameters) if is_complete else has_gradient.tolist()
    for parameter, mean, flag in zip(parameters, means, flags, strict=True):
        if flag:
            parameter.grad = torch.empty_like(parameter).copy_(mean.view(parameter.shape))


def gather_uneven(tensors: Sequence[Tensor], accelerator: Accelerator) -> list[list[Tensor]]:
    """The `tensors` of each process, without their graphs. They have one dtype, and any shapes."""
    shapes = gather_object([[tuple(tensor.shape) for tensor in tensors]])
    sizes = [[math.prod(shape) for shape in theirs] for theirs in shapes]
    own = torch.cat([tensor.detach().flatten() for tensor in tensors]).to(accelerator.device)
    padding = own.new_zeros(max(1, *map(sum, sizes)) - len(own))
    everyone = accelerator.gather(torch.cat([own, padding])[None]).to(tensors[0].device)
    return [
        [part.view(shape) for part, shape in zip(flat[: sum(counts)].split(counts), theirs, strict=True)]
        for flat, counts, theirs in zip(everyone, sizes, shapes, strict=True)
    ]
