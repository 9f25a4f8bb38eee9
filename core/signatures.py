"""The signatures of constructors and overrides."""

import functools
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


def by_name(init: Callable[..., None], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments given for a call of the constructor `init`, all as keywords."""
    return dict(list(inspect.signature(init).bind(None, *args, **kwargs).arguments.items())[1:])


def overrides(instance: object, name: str) -> bool:
    """Whether the user's code, rather than ours or `Trainer`'s, provides the method `name` of `instance`."""
    method = getattr(instance, name)
    method = getattr(method, "around", method)
    function = getattr(method, "__func__", method)
    ours = (
        cls for cls in type(instance).__mro__ if cls.__module__.startswith(("trainersmith.", "transformers.trainer"))
    )
    return not any(vars(cls).get(name) is function for cls in ours)


def tolerating(method: Callable[..., Any], name: str, position: int | None) -> Callable[..., Any]:
    """`method`, made to ignore a last argument that it was written without. `position` counts from `self`.

    Without a position, the argument is passed by name.
    """
    if not inspect.isfunction(method):
        return method
    parameters = inspect.signature(method, follow_wrapped=False).parameters.values()
    takes_it = any(p.name == name for p in parameters) if position is None else len(parameters) > position
    if takes_it or any(p.kind is p.VAR_KEYWORD for p in parameters):
        return method
    stop = None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else position

    @functools.wraps(method)
    def tolerant(*args: Any, **kwargs: Any) -> Any:
        return method(*args[:stop], **{key: value for key, value in kwargs.items() if key != name})

    vars(tolerant)["ignored_argument"] = name
    return tolerant
