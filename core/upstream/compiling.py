"""What `torch.compile` keeps private about dynamic shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Each dtype and width has a graph of its own, and past the limit PyTorch would stop compiling.
_MOST_GRAPHS = 64


def compiled_for_any_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with one graph for any number of rows above 1. Other sizes are constants, for faster kernels."""
    compiled = torch.compile(function, dynamic=False)

    def call(*arguments: Tensor | None) -> Any:
        for each in arguments:
            if each is not None and each.ndim:
                torch._dynamo.mark_dynamic(each, 0)
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            return compiled(*arguments)

    return call
