"""The one rule for telling rounding from a real difference."""

import math

import torch
from torch import Tensor, nn

# The products that PyTorch may be told to take in place of single precision, by the type that has as many digits.
_REDUCED = {"tf32": torch.float16, "bf16": torch.bfloat16}


def tolerance_for(dtype: torch.dtype) -> float:
    """The relative error up to which two results count as equal: half of this type's digits.

    It comes to 0.03% in single precision, 3% in fp16 or TF32, and 9% in bf16.
    """
    # Models do some of their work in single precision even where their weights are wider.
    return math.sqrt(max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps))


SINGLE_PRECISION = tolerance_for(torch.float32)


def tolerance(device: torch.device, *dtypes: torch.dtype) -> float:
    """That of the coarsest among `dtypes`, autocast's, and the one that the device's matrix products use."""
    kind, backends = device.type, torch.backends
    products = backends.cuda.matmul if kind == "cuda" else backends.mkldnn.matmul  # type: ignore[attr-defined]
    in_use = [*dtypes, _REDUCED.get(products.fp32_precision, torch.float32)]
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        in_use.append(torch.get_autocast_dtype(kind))
    return max(tolerance_for(each) for each in in_use if each.is_floating_point)


def tolerance_of(model: nn.Module, device: torch.device) -> float:
    """The same for two ways to compute a model's outputs."""
    # Quantized weights are computed with in half precision, as is a forward that accelerate has wrapped in autocast.
    is_half = "_original_forward" in vars(model) or any(each.itemsize < 2 for each in model.parameters())
    dtypes = {each.dtype for each in model.parameters() if each.itemsize >= 2}
    return tolerance(device, *dtypes, *[torch.bfloat16] * is_half)


def is_close(actual: Tensor, expected: Tensor, within: float | None = None) -> Tensor:
    """Whether the two differ by rounding alone. The verdict stays on their device.

    Args:
        within: The tolerance, where their own type doesn't show how they were computed.
    """
    within = tolerance(expected.device, expected.dtype) if within is None else within
    actual, expected = actual.detach().float(), expected.detach().float()
    # Models rule a token out with an infinite logit or the lowest that there is, which would swamp the rest.
    counts = (expected.abs() < 1e4) | (actual != expected)
    close: Tensor = (actual - expected).where(counts, 0).norm() <= within * expected.where(counts, 0).norm()
    return close
