"""Watching and steering the torch functions that a user's `forward` calls, which no module hook sees."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SIGMOIDS = (torch.sigmoid, Tensor.sigmoid, torch.sigmoid_, Tensor.sigmoid_, torch.special.expit)


class SigmoidWatch(TorchFunctionMode):
    """Notes the size and range of what each sigmoid returns, since those survive reshaping and casting."""

    def __init__(self) -> None:
        super().__init__()
        self._results: list[tuple[int, Tensor]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SIGMOIDS and result.numel():
            self._results.append((result.numel(), _range(result)))
        return result

    def produced(self, values: Tensor) -> bool:
        return any(size == values.numel() and torch.equal(ends, _range(values)) for size, ends in self._results)


class WithoutGaussianNoise(TorchFunctionMode):
    """Every normal draw is its mean, so a variational model decodes the mean of its posterior."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (torch.randn, torch.randn_like):
            return result.zero_()
        if func in (torch.normal, Tensor.normal_, torch.nn.init.normal_):
            # The two that work in place take their tensor before the mean.
            mean = kwargs.get("mean", next(iter(args[func is not torch.normal :]), 0.0))
            return result.copy_(mean) if isinstance(mean, Tensor) else result.fill_(mean)
        return result


def _range(values: Tensor) -> Tensor:
    return torch.stack(values.detach().float().aminmax())
