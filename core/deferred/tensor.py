"""A tensor whose values aren't computed until an operation needs them, and then only where it needs them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from ..upstream import subclasses
from ..upstream.tensors import base_of_view, times_changed
from . import feature_rules
from .recipe import Recipe, current_modes
from .rules import ALIASING, METADATA, RULES


class Ledger:
    """The deferred tensors of one trainer. A subclass can follow what becomes of them."""

    def __init__(self) -> None:
        self._made: list[weakref.ref[Deferred]] = []

    def add(self, tensor: Deferred) -> None:
        self._made = [*(each for each in self._made if each() is not None), weakref.ref(tensor)]

    @contextmanager
    def settling(self) -> Iterator[None]:
        """After this block, compute those made in it that something still holds, before the weights can change."""
        earlier, self._made = self._made, []
        try:
            yield
            for reference in self._made:
                computed(reference(), "the model or the trainer keeps them")
        finally:
            self._made = earlier

    def on_computed(self, recipe: Recipe, reason: str) -> None:
        """A tensor is about to be computed whole."""

    def on_bypassed(self) -> None:
        """A gradient has arrived from a custom `autograd.Function`."""


@dataclass
class _State:
    """
    Attributes:
        make: Computes the real tensor. For a view, it computes the base and takes the same view of it.
        views: The deferred views of this tensor. They must see any change in place, so they become real with it.
    """

    recipe: Recipe
    ledger: Ledger
    make: Callable[[str], Tensor]
    views: list[weakref.ref[Deferred]] = field(default_factory=list)
    values: Tensor | None = None


class Deferred(Tensor):
    """The operations in `RULES` give another deferred tensor. Any other turns this object into the real one first."""

    deferred: _State

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _operate(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Only compiled code gets here. Autograd has already recorded the operation, so it gets bare values.
        args, kwargs = _mapped((args, kwargs or {}), lambda each: _values(each, f"{func} reads them").detach())
        return func(*args, **kwargs)


def can_defer() -> bool:
    """Whether a computation that is put off now can be done later with the same effect."""
    return not (subclasses.in_custom_function() or subclasses.is_transformed())


def recipe_of(tensor: Tensor) -> Recipe:
    """The recipe of a tensor that has its features last, whether it is deferred or not."""
    if isinstance(tensor, Deferred) and tensor.deferred.values is None and tensor.deferred.recipe.axis == -1:
        return tensor.deferred.recipe
    return Recipe.stored(computed(tensor, "their dimensions are in another order"))


def defer(
    recipe: Recipe,
    ledger: Ledger,
    function: Callable[..., Tensor],
    operands: Sequence[Tensor],
    strides: Sequence[int] | None = None,
) -> Deferred:
    """The tensor that `recipe` describes. It equals `function(*operands)`, which `_Link` may differentiate."""

    def make(reason: str) -> Tensor:
        ledger.on_computed(recipe, reason)
        return recipe.whole()

    blank = partial(subclasses.without_storage, Deferred, recipe.shape, recipe.sample, strides)
    if recipe.sample.requires_grad:
        held = [each.deferred.recipe if isinstance(each, Deferred) else each for each in operands]
        gradients = partial(_gradients, ledger, current_modes(recipe.sample.device), function, held)
        with torch.enable_grad():
            tensor: Deferred = _Link.apply(blank, gradients, *operands)  # type: ignore[no-untyped-call]
    else:
        tensor = blank()
    tensor.deferred = _State(recipe, ledger, make)
    ledger.add(tensor)
    return tensor


def computed(value: Any, reason: str) -> Any:
    """`value`, with real tensors for the deferred ones in it. `reason` completes "computed in full, because"."""
    return _mapped(value, partial(_made_real, reason=reason))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _operate(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in METADATA and all(each.deferred.values is None for each in args if isinstance(each, Deferred)):
        with subclasses.as_plain_tensors():
            return func(*args, **kwargs)
    if func in RULES and "out" not in kwargs and can_defer():
        # Arguments that a rule doesn't expect are left to the real operation, which may raise its own error.
        with suppress(TypeError, ValueError, IndexError, RuntimeError, AttributeError):
            if (result := _by_rule(func, args, kwargs)) is not None:
                return result
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    args, kwargs = computed((args, kwargs), f"`{name}` needs all their values")
    return func(*args, **kwargs)


def _by_rule(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    rule, values = RULES[func], [*args, *kwargs.values()]
    own = [each for each in values if isinstance(each, Deferred)]
    if len(own) < len(list(_deferred_in(values))) or any(each.deferred.values is not None for each in own):
        return None
    if rule is not feature_rules.elementwise and own[0] is not args[0]:
        return None
    if any(isinstance(each, Tensor) and type(each) not in (Tensor, torch.nn.Parameter, Deferred) for each in values):
        return None
    first, state, strides, is_view = own[0], own[0].deferred, None, False
    recipes, named = _mapped((args, kwargs), lambda each: each.deferred.recipe)
    result = rule(func, *recipes, **named)
    if not isinstance(result, Recipe):
        return result  # type: ignore[no-any-return]
    if not result.shape:
        return result.whole()

    if rule in ALIASING and not _indexes_by_tensor(values[1:]):
        # PyTorch itself says whether this is a view, on a tensor with the same strides and no memory.
        twin = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta")
        moved = func(twin, *args[1:], **kwargs)
        if moved is twin:
            return first
        is_view = rule is feature_rules.detach or base_of_view(moved) is not None
        strides = moved.stride() if is_view else None
    elif result is state.recipe:
        return first
    if result.sample.requires_grad and not (is_view or torch.is_grad_enabled()):
        result = feature_rules.detach(func, result)

    operands = list({id(each): each for each in values if isinstance(each, Tensor)}.values())
    slots = [next((i for i, each in enumerate(operands) if each is value), None) for value in values]
    constants = [value if slot is None else None for value, slot in zip(values, slots, strict=True)]
    function: Callable[..., Tensor] = partial(_call, func, len(args), list(kwargs), slots, constants)
    if rule is feature_rules.dropout:
        # Drawing again would give another mask.
        mask = result.columns[-1][0].rows(result.columns[-1][1].flatten()).view(result.shape)
        function, operands = torch.mul, [first, mask]
    tensor = defer(result, state.ledger, function, operands, strides)
    if is_view:
        tensor.deferred.make = partial(_view, first, function, torch.is_grad_enabled())
        state.views.append(weakref.ref(tensor))
    return tensor


def _indexes_by_tensor(values: Sequence[Any]) -> bool:
    return any(isinstance(part, Tensor) for value in values for part in (value if type(value) is tuple else [value]))


def _call(func: Any, count: int, names: list[str], slots: list[int | None], constants: list[Any], *given: Any) -> Any:
    values = [constant if slot is None else given[slot] for slot, constant in zip(slots, constants, strict=True)]
    return func(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _view(base: Tensor, function: Callable[[Tensor], Tensor], has_gradients: bool, reason: str) -> Tensor:
    values = _values(base, reason) if isinstance(base, Deferred) else base
    with torch.set_grad_enabled(has_gradients):
        return function(values)


def _values(tensor: Deferred, reason: str) -> Tensor:
    state = tensor.deferred
    if state.values is None:
        # Within the user's activation checkpoint, this graph must stay out of what is recomputed.
        own_graph = saved_tensors_hooks(Tensor.detach, _itself) if subclasses.is_transformed() else nullcontext()
        with own_graph:
            values = state.make(reason)
        if state.values is None:
            state.values = values
            for view in state.views:
                if isinstance(alive := view(), Deferred):
                    _made_real(alive, reason)
    return state.values


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _made_real(tensor: Deferred, reason: str) -> Tensor:
    values = _values(tensor, reason)
    if not isinstance(tensor, Deferred):
        return tensor
    if subclasses.in_custom_function():
        # The function identifies its inputs when it returns, so this one must stay what it is until then.
        return values
    with torch.enable_grad(), subclasses.as_plain_tensors():
        # A custom function that changed the tensor in place has put its own node on the deferred one.
        source = tensor if tensor.grad_fn is not None and times_changed(tensor) else values
        real = source.view_as(source)
    state = tensor.deferred
    vars(real).update({name: value for name, value in vars(tensor).items() if value is not state})
    subclasses.swap(tensor, real)
    return tensor


def _mapped(value: Any, function: Callable[[Deferred], Any]) -> Any:
    if isinstance(value, Deferred):
        return function(value)
    if isinstance(value, list):
        return [_mapped(each, function) for each in value]
    if isinstance(value, tuple) and any(True for _ in _deferred_in(value)):
        return tuple(_mapped(each, function) for each in value)
    return {name: _mapped(each, function) for name, each in value.items()} if type(value) is dict else value


def _deferred_in(value: Any) -> Iterator[Deferred]:
    if isinstance(value, Deferred):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _deferred_in(each)


class _Link(torch.autograd.Function):
    """Joins a deferred tensor to the graph, for the one kind of reader that `__torch_function__` isn't told about.

    A custom `autograd.Function` takes its inputs' gradient edges before it reads their values. Its gradient therefore
    arrives here, and is passed on by computing the operation again. Every other reader gets the graph of the recipe.
    """

    @staticmethod
    def forward(ctx: Any, blank: Callable[[], Tensor], gradients: Any, *operands: Tensor) -> Tensor:
        ctx.gradients = gradients
        return blank()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(grad)


def _gradients(
    ledger: Ledger, modes: Any, function: Callable[..., Tensor], held: Sequence[Recipe | Tensor], grad: Tensor
) -> list[Tensor | None]:
    ledger.on_bypassed()
    operands = [each.whole() if isinstance(each, Recipe) else each for each in held]
    operands = [each if each.is_leaf else each.detach().requires_grad_() for each in operands]
    with torch.enable_grad(), modes():
        result = function(*operands)
    found = iter(
        torch.autograd.grad(result, [each for each in operands if each.requires_grad], grad, allow_unused=True)
    )
    return [next(found) if each.requires_grad else None for each in operands]
