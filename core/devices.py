"""Moving masks, labels and indices between the host and a device, without making the host wait."""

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


def sent(host: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. It must not be changed in place afterwards, since `on_host` gives it back."""
    if host.device.type != "cpu" or device.type == "cpu":
        return host.to(device)
    tensor = host.to(device, non_blocking=True)
    if not tensor.is_inference():
        _HOST_COPIES[tensor] = times_changed(tensor), host
    return tensor
