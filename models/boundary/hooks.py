"""The hooks on a module, which PyTorch keeps private, and who wrote them."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

Hook = Callable[..., Any]

_LIBRARIES = ("accelerate.", "bitsandbytes.", "deepspeed.", "peft.", "torch.", "trainersmith.", "transformers.")


def home_of(function: Callable[..., Any]) -> str:
    """The module that holds a function's code. `functools.wraps` disguises `__module__`, but not this."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))


def is_users(hook: Hook) -> bool:
    # PyTorch wraps some hooks in an object of its own, and a user may decorate one with `torch.no_grad()`.
    own = getattr(hook, "hook", hook)
    return not all(home_of(each).startswith(_LIBRARIES) for each in (own, inspect.unwrap(own)))


def forward_tables(module: nn.Module | None) -> tuple[dict[Any, Hook], ...]:
    """The live dicts of the hooks around a module's forward. With None, of those on every module."""
    if module is None:
        return every_module._global_forward_pre_hooks, every_module._global_forward_hooks
    return module._forward_pre_hooks, module._forward_hooks


def hooks_of(module: nn.Module | None) -> list[Hook]:
    """The hooks on the forward and backward passes. With None, those that are registered on every module."""
    if module is None:
        backward = every_module._global_backward_pre_hooks, every_module._global_backward_hooks
    else:
        backward = module._backward_pre_hooks, module._backward_hooks
    return [hook for table in (*forward_tables(module), *backward) for hook in table.values()]


@contextmanager
def hooks_replaced(modules: Iterable[nn.Module | None], replace: Callable[[Hook], Hook]) -> Iterator[None]:
    """In this block, `replace(hook)` runs in place of each forward hook that `modules` have now."""
    tables = [table for module in modules for table in forward_tables(module)]
    hooks = [(table, key, hook) for table in tables for key, hook in table.items()]
    try:
        for table, key, hook in hooks:
            table[key] = replace(hook)
        yield
    finally:
        # A hook may have removed itself meanwhile.
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook


def silent(*_: Any) -> None:
    """A hook that does nothing."""
