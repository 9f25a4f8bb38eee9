"""Run a trainer's own code inside the forward that a distributed engine wraps.

DDP decides which parameters were used from what its forward returns, and FSDP and ZeRO-3 hold whole parameters only
while it runs. A hook or a chunked head that touches parameters must therefore run as that forward.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

from torch import nn

from ...models.boundary.hooks import hooks_replaced, silent
from ...models.boundary.interception import Interception
from ..upstream.engine import compiled_like, has_engine, is_engine_hook, unwrap
from ..upstream.models import compiler_of

Result = TypeVar("Result")


def inside_forward(model: nn.Module, work: Callable[[nn.Module], tuple[Any, Result]]) -> tuple[Any, Result]:
    """Call `work(module)` as the forward of `model`, which an engine may have wrapped.

    `work` returns a pair: the tensors that the backward pass will start from, which the engine sees, and anything
    else, which it doesn't.
    """
    outer = compiler_of(model)[0]
    if isinstance(outer, nn.DataParallel) or not has_engine(outer):
        return work(model)

    module = unwrap(outer)
    rest: list[Result] = []

    def only(engine: bool) -> AbstractContextManager[None]:
        return hooks_replaced([module], lambda hook: hook if is_engine_hook(hook) == engine else silent)

    # The module is called twice, nested. The engine's hooks belong around the outer call, and the user's the inner.
    def forward(*_: Any) -> Any:
        outside.close()
        try:
            with only(engine=False):
                tensors, other = work(module if outer is model else compiled_like(model, module))
        finally:
            outside.enter_context(only(engine=True))
        rest.append(other)
        return tensors

    with ExitStack() as outside:
        outside.enter_context(only(engine=True))
        outside.enter_context(Interception(module, forward))
        # DDP can't scatter an empty argument list to a device.
        tensors = outer(None)
    return tensors, rest[0]
