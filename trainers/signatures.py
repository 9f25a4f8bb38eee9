"""Constructors that add keywords to their parent's."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Init = TypeVar("Init", bound=Callable[..., None])


def extends(parent_init: Callable[..., None]) -> Callable[[Init], Init]:
    """Show an `__init__(self, *args, own=..., **kwargs)` with the parent's arguments spelled out."""

    def decorate(init: Any) -> Any:
        signature = inspect.signature(init)
        own = {name: p for name, p in signature.parameters.items() if p.kind is p.KEYWORD_ONLY}
        parameters = {**inspect.signature(parent_init).parameters, **own}
        init.__signature__ = signature.replace(parameters=list(parameters.values()))
        return init

    return decorate
