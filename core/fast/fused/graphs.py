"""Repeating a computation as a CUDA graph, which launches all its kernels at once and runs none of its Python."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

from ...upstream.capturing import HostWatch
from ..call import Unsupported

Result = TypeVar("Result")


def captured(step: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """A function that does what `step` does, to the present values of the tensors that `step` reads.

    `step` is run here too, so running it twice must do no harm. Each result may overwrite the last. Any other device
    than a CUDA GPU gets `step` itself, after the same check.

    Raises:
        Unsupported: If the step takes a value to or from the host, which a graph would freeze.
    """
    kind = device.type
    # A graph would go on reading a cached cast of a weight after autocast has freed it.
    with torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False):
        with HostWatch(_refuse):
            step()
        return _CAPTURES[kind](step, device) if kind in _CAPTURES else step


def _refuse(operation: str) -> None:
    raise Unsupported(f"the backbone's step needs the host for {operation}")


def _cuda_graph(step: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    graph, side, main = torch.cuda.CUDAGraph(), _side_stream(device), torch.cuda.current_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            step()  # Libraries set up their workspaces for a stream on first use, which a capture doesn't allow.
            # A data loader's thread may pin memory meanwhile.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                result = step()
    finally:
        main.wait_stream(side)

    # The graph knows the step's tensors only by their addresses, so this keeps them alive.
    def replay(_: object = step) -> Result:
        graph.replay()
        return result

    return replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


_CAPTURES = {"cuda": _cuda_graph}
