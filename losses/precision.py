"""The precision in which losses are added up."""

import torch
from torch import Tensor


def widened(values: Tensor) -> Tensor:
    """`values` in at least single precision: a sum in half overflows, and stops growing long before that."""
    return values if values.dtype == torch.float64 else values.float()
