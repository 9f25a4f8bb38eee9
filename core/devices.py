"""Moving masks, labels and indices between the host and a device, without making the host wait."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .upstream.tensors import times_changed

_HOST_COPIES = WeakTensorKeyDictionary()


def on_host(tensor: Tensor) -> Tensor:
    """The tensor's values on the host, which must not be changed in place.

    This waits for the device only if the tensor wasn't `sent` or read before, or has changed since.
    """
    if tensor.device.type == "cpu" or tensor.is_inference():
        return tensor.cpu()
    version, host = _HOST_COPIES.get(tensor, (None, tensor))
    if version != times_changed(tensor):
        _HOST_COPIES[tensor] = times_changed(tensor), (host := tensor.detach().cpu())
    copy: Tensor = host
    return copy


def copied(tensor: Tensor) -> Tensor:
    """A copy that keeps the present values. `on_host` knows them if it knows the original's."""
    copy = tensor.clone()
    version, host = _HOST_COPIES.get(tensor, (None, None))
    if host is not None and version == times_changed(tensor) and not copy.is_inference():
        _HOST_COPIES[copy] = times_changed(copy), host
    return copy


def keep_on_host(values: Iterable[Any]) -> None:
    """Read the masks, ids and labels among `values` now, so that `on_host` won't wait for them later."""
    for value in values:
        if isinstance(value, Tensor) and value.ndim <= 2 and not value.is_floating_point():
            on_host(value)


def sent(host: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. It must not be changed in place afterwards, since `on_host` gives it back."""
    if host.device.type != "cpu" or device.type == "cpu":
        return host.to(device)
    # CUDA may wait to copy from memory that isn't pinned. MPS would read the host's memory after it was freed.
    source = host.contiguous().pin_memory() if device.type == "cuda" else host
    tensor = source.to(device, non_blocking=device.type != "mps")
    if not tensor.is_inference():
        _HOST_COPIES[tensor] = times_changed(tensor), host
    return tensor
