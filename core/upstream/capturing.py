"""What a captured graph needs to know about a model's operations, which PyTorch and transformers keep private."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# The first brings a Python value to the device. The second reads its offsets on the host, on most devices and dtypes.
_ON_THE_HOST = ("lift_fresh", "_grouped_mm", "grouped_mm_fallback")
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def takes_static_cache(model: Any) -> bool:
    """Whether a transformers model says that it works with a cache of fixed size."""
    return bool(model._can_compile_fullgraph)


class HostWatch(TorchDispatchMode):
    """In this block, `on_host` first gets the name of each operation that takes values to or from the host."""

    def __init__(self, on_host: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_host = on_host

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _needs_host(op, args, kwargs or {}):
            self._on_host(str(op.overloadpacket))
        return op(*args, **kwargs or {})


def _needs_host(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name, tensors = (
        op.overloadpacket.__name__,
        [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)],
    )
    devices = {each.device.type for each in tensors} | ({kwargs["device"].type} if kwargs.get("device") else set())
    if name in _ON_THE_HOST or len(devices) > 1:
        return True
    if name in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _READS_VALUES.isdisjoint(op.tags) and kwargs.get("output_size") is None
