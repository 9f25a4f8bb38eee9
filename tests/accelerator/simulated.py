"""An accelerator made of host memory, which is as strict as a GPU about devices, and notes where a GPU would wait.

Its tensors are real ones on the device `sim`, and each operation on them runs PyTorch's CPU kernel. It shows what a
program asks of a device, never how fast it is. Importing this changes the whole process, so tests start a new one.
"""

import ctypes
import os
import sys
import types
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_waits = []


class _Module(_DummyBackendModule):
    """It draws from the CPU's generator, so that a run can be compared with one on the CPU."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_device_properties(self, device=None):
        return types.SimpleNamespace(total_memory=2**34)


_setup_privateuseone_for_python_backend("sim", _Module())
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)  # Otherwise moving a model unties its weights.
torch.accelerator.empty_cache = lambda: None  # It has no allocator of its own.
os.environ["ACCELERATE_TORCH_DEVICE"] = "sim:0"
DEVICE = torch.device("sim", 0)


@contextmanager
def waits():
    """Counts the lines that make the host wait for the device, as `torch.cuda.set_sync_debug_mode` would find them."""
    _waits.append(found := Counter())
    try:
        yield found
    finally:
        _waits.pop()


def _wait():
    frame = sys._getframe()
    while (file := frame.f_code.co_filename) == __file__ or "/torch/" in file or file.endswith("core/devices.py"):
        frame = frame.f_back
    for found in _waits:
        found[f"{frame.f_code.co_filename}:{frame.f_lineno}"] += 1


def _on_host(tensor):
    """A CPU tensor on the same memory."""
    if tensor.device.type != "sim":
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_ANY_DEVICE = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _on_device(tensor):
    """A `sim` tensor on the same memory. DLPack's device type 12 is the one that PyTorch reads as ours."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    whole = tensor.detach().as_strided([count], [1], 0) if count else torch.empty(1, dtype=tensor.dtype)
    capsule = torch.utils.dlpack.to_dlpack(whole)
    (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)[:] = 12, 0
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return aten.as_strided.default.redispatch(_ANY_DEVICE, torch.utils.dlpack.from_dlpack(capsule), *layout).data


def _run(op, *args, **kwargs):
    if op.is_view:
        return op.redispatch(_ANY_DEVICE, *args, **kwargs)
    _check(op, args, kwargs)
    named = dict(zip((each.name for each in op._schema.arguments), args, strict=False), **kwargs)
    given = {id(each): (each, _on_host(each)) for each in tree_leaves(named) if isinstance(each, torch.Tensor)}

    def moved(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return given[id(value)][1] if isinstance(value, torch.Tensor) else value

    written = [named.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    for each in tree_leaves(written):
        if each is not None and not each.numel():
            given[id(each)] = each, torch.empty(each.shape, dtype=each.dtype)  # The kernel may resize it.
    # Through the packet, since a number that stands for a tensor fits only another overload.
    result = op.overloadpacket(*tree_map(moved, args), **tree_map(moved, kwargs))
    for each, host in given.values():
        if each.shape != host.shape:
            each.data = _on_device(host)
    originals = {id(host): each for each, host in given.values()}
    return tree_map_only(
        torch.Tensor, lambda each: originals[id(each)] if id(each) in originals else _on_device(each), result
    )


_INDEXING = ("index", "index_put_", "index_put", "_index_put_impl_")


def _check(op, args, kwargs):
    name = op.overloadpacket.__name__
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    on_host = [each for each in tensors if each.device.type == "cpu" and each.ndim]
    if name in _INDEXING:
        if args[0].device.type == "cpu":
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if on_host or any(each is not None and each.dtype == torch.bool for each in args[1]):
            _wait()
    elif on_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found sim:0 and cpu")
    elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
        _wait()


def _copy(source, target, non_blocking=False):
    if source.device != target.device and source.numel() and (target.device.type == "cpu" or not non_blocking):
        _wait()
    _on_host(target).copy_(_on_host(source))
    return target


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_kernels.impl("_copy_from", _copy, "PrivateUse1")
_kernels.impl("convolution_overrideable", lambda *args: _run(aten.convolution.default, *args), "PrivateUse1")
