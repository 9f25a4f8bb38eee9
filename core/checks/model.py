"""Mistakes in a module that leave part of it untrained."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor, nn

from ...errors import ModelError
from ..graph import leaves
from ..upstream.tensors import base_of_view, buffer_table

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# A vocabulary kept on a module can hold millions of items, none of them a layer.
_MAX_ITEMS = 1000


def check_model(model: nn.Module) -> None:
    """Raise `ModelError` if part of `model` would be neither trained nor saved.

    It finds tensors computed from a parameter and kept, modules and parameters in a plain list or dict, and a model
    with nothing to train. It doesn't run the model or change it. Call it before the first forward pass, since an
    activation that `forward` leaves on the module also holds a graph.
    """
    check_registration(model)
    for path, tensor in _tensors_with_graph(model):
        raise _kept_graph(path, tensor)


def check_registration(model: nn.Module) -> None:
    """The checks of `check_model` that also hold after a forward pass: all but the one for kept graphs."""
    registered = {id(parameter) for parameter in model.parameters()}

    def lost(tensor: Tensor) -> bool:
        return tensor.requires_grad and id(tensor) not in registered

    for path, container, value in _attributes(model):
        if isinstance(value, nn.Module):
            # A frozen module in a list is the usual way to keep a teacher out of the checkpoint.
            if any(map(lost, value.parameters())):
                raise _unregistered(path, f"a module ({type(value).__name__})", container, "nn.Module")
        elif value.is_leaf:
            if lost(value):
                raise _unregistered(path, "a tensor that requires a gradient", container, "nn.Parameter")
        elif any(isinstance(leaf, nn.Parameter) and lost(leaf) for leaf in leaves(value)):
            raise ModelError(
                f"{path} is computed from a Parameter ({type(value.grad_fn).__name__}), so it is neither trained nor "
                "saved. Wrap the whole expression in nn.Parameter(...)."
            )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ModelError(
            f"{type(model).__name__} has no trainable parameter. Call requires_grad_(True) on the part to train. "
            "A saved PEFT adapter needs is_trainable=True."
        )


@contextmanager
def forbid_kept_graphs(model: nn.Module) -> Iterator[None]:
    """Fail by name if a backward pass in this block reaches a graph that `model` held before it."""

    def fail(error: ModelError, _: Tensor) -> None:
        raise error

    with ExitStack() as hooks:
        for path, tensor in _tensors_with_graph(model):
            hooks.callback(tensor.register_hook(partial(fail, _kept_graph(path, tensor))).remove)
        yield


def names_with_graph(model: nn.Module) -> list[str]:
    """The attributes that hold a graph now."""
    return [path for path, _ in _tensors_with_graph(model)]


def _kept_graph(path: str, tensor: Tensor) -> ModelError:
    return ModelError(
        f"{path} keeps a graph ({type(tensor.grad_fn).__name__}) from one step to the next, so a step would go "
        "backward through the graph a second time. Compute it inside forward, or store it with .detach()."
    )


def _unregistered(path: str, what: str, container: type | None, wrapper: str) -> ModelError:
    if container is None:
        return ModelError(
            f"{path} is {what}, but isn't registered, so it is neither trained nor saved. "
            f"Assign it to an attribute as an {wrapper}."
        )
    kind = "Dict" if issubclass(container, Mapping) else "List"
    return ModelError(
        f"{path} is {what} in a plain {container.__name__}, so it is neither trained nor saved. Use {wrapper}{kind}."
    )


def _tensors_with_graph(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, _, value in _attributes(model):
        # A view of a parameter follows it, and its graph saves nothing that backward frees.
        if isinstance(value, Tensor) and not value.is_leaf and not isinstance(base_of_view(value), nn.Parameter):
            yield path, value


def _attributes(model: nn.Module) -> Iterator[tuple[str, type | None, nn.Module | Tensor]]:
    """Each buffer, and each tensor or module held outside PyTorch's registries, with the container that holds it."""
    for prefix, module in model.named_modules(prefix=type(model).__name__):
        own = dict(module.named_parameters(recurse=False))
        for name, value in {**vars(module), **buffer_table(module)}.items():
            # Weight norm, spectral norm and pruning recompute their attribute before each call.
            recomputed = f"{name}_g" in own or f"{name}_orig" in own
            if name not in _MODULE_INTERNALS and not recomputed:
                yield from _contents(f"{prefix}.{name}", None, value, depth=3)


def _contents(path: str, container: type | None, value: Any, depth: int) -> Iterator[tuple[str, type | None, Any]]:
    if isinstance(value, Tensor | nn.Module):
        yield path, container, value
    elif depth and isinstance(value, dict | list | tuple | set):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in islice(items, _MAX_ITEMS):
            yield from _contents(f"{path}[{key!r}]", type(value), item, depth - 1)
