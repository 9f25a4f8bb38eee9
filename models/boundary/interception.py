"""Standing in for a module's method, which is the one way in which we change what a user's model runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, Self

from torch import nn

Handler = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Interception:
    """From now until `remove`, or the end of its block, a call runs `handler(module, method, args, kwargs)`.

    It runs between the module's hooks. Of several blocks on one method, only the innermost is in force.

    Args:
        lasts: Whether it is part of the model: later interceptions then go around it, and copies of the model keep it.
    """

    def __init__(self, module: nn.Module, handler: Handler, method: str = "forward", lasts: bool = False) -> None:
        self.module, self.handler, self.method, self.lasts = module, handler, method, lasts
        self.own = assigned(module, method)
        self._replaced = self.own if lasts else vars(module).get(method)
        vars(module)[method] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or MethodType(getattr(type(self.module), self.method), self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self.module, self.__wrapped__, args, kwargs)

    def remove(self) -> None:
        # Whatever has been assigned since is the user's, and stays.
        if vars(self.module).get(self.method) is self:
            _put_back(self.module, self.method, self._replaced)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.lasts:
            return super().__reduce_ex__(protocol)
        # A copy of the model that is taken meanwhile must run its own weights.
        return partial, (self.own,) if self.own else (getattr(type(self.module), self.method), self.module)


def assigned(module: nn.Module, method: str = "forward") -> Callable[..., Any] | None:
    """What was assigned to this module in place of its class's method, apart from an interception for a block."""
    own = vars(module).get(method)
    return own.own if isinstance(own, Interception) and not own.lasts else own


@contextmanager
def forward_restored(module: nn.Module) -> Iterator[None]:
    """After this block the module has the forward that it had before, although TRL has replaced it meanwhile."""
    before = vars(module).get("forward")
    try:
        yield
    finally:
        _put_back(module, "forward", before)


def _put_back(module: nn.Module, method: str, before: Callable[..., Any] | None) -> None:
    vars(module).pop(method, None)
    vars(module).update({} if before is None else {method: before})
