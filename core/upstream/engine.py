"""Run a trainer's own code inside the forward that a distributed engine wraps.

DDP decides which parameters were used from what its forward returns, and FSDP and ZeRO-3 hold whole parameters only
while it runs. A hook or a chunked head that touches parameters must therefore run as that forward.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from accelerate import Accelerator
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

Result = TypeVar("Result")

_ENGINE_PACKAGES = ("torch.distributed", "deepspeed")


def unwrap(model: nn.Module | None) -> nn.Module:
    """The user's module, without DDP, DeepSpeed or `torch.compile` around it."""
    module: nn.Module = extract_model_from_parallel(model, keep_torch_compile=False)
    return module


def shards_parameters(accelerator: Accelerator, model: nn.Module | None) -> bool:
    """Whether each call of a layer is a collective, so that every process must make the same calls."""
    if (deepspeed := getattr(accelerator.state, "deepspeed_plugin", None)) is not None:
        return bool(deepspeed.zero_stage == 3)
    return getattr(accelerator.state, "fsdp_plugin", None) is not None or is_sharded_at_load(model)


def has_sharded_parameters(model: nn.Module) -> bool:
    """The same, told from the model alone."""
    parts = (*model.modules(), *model.parameters())
    return any(isinstance(each, FSDPModule) or hasattr(each, "ds_id") or is_sharded_at_load(each) for each in parts)


def inside_forward(model: nn.Module, work: Callable[[nn.Module], tuple[Any, Result]]) -> tuple[Any, Result]:
    """Call `work(module)` as the forward of `model`, which an engine may have wrapped.

    `work` returns a pair: the tensors that the backward pass will start from, which the engine sees, and anything
    else, which it doesn't.
    """
    outer = getattr(model, "_orig_mod", model)
    if isinstance(outer, nn.DataParallel) or not _has_engine(outer):
        return work(model)

    module = unwrap(outer)
    own_forward = vars(module).get("forward")
    rest: list[Result] = []

    def restore() -> None:
        vars(module).pop("forward", None)
        if own_forward is not None:
            module.forward = own_forward

    def forward(_: Tensor | None) -> Any:
        restore()
        with hooks.of_user():
            tensors, other = work(module if outer is model else _compiled_like(model, module))
        rest.append(other)
        return tensors

    hooks = _RootHooks(module)
    module.forward = forward
    try:
        with hooks.of_engine():
            # DDP can't scatter an empty argument list to a device.
            tensors = outer(None)
    finally:
        restore()
    return tensors, rest[0]


def _has_engine(model: nn.Module) -> bool:
    return isinstance(model, FSDPModule) or type(model).__module__.startswith(("torch.nn.parallel", *_ENGINE_PACKAGES))


def _compiled_like(compiled: Any, module: nn.Module) -> nn.Module:
    """`module` compiled as `compiled` is. Tracing the engine's forward would trace the trainer's code with it."""
    if "_compiled_module" not in vars(compiled):
        vars(compiled)["_compiled_module"] = compiled.dynamo_ctx(module)
    twin: nn.Module = vars(compiled)["_compiled_module"]
    return twin


class _RootHooks:
    """The module is called twice, nested. The engine's hooks belong around the outer call, the user's the inner."""

    def __init__(self, module: nn.Module) -> None:
        self._tables = [(table, dict(table)) for table in (module._forward_pre_hooks, module._forward_hooks)]

    def of_engine(self) -> Any:
        return self._only(engine=True)

    def of_user(self) -> Any:
        return self._only(engine=False)

    @contextmanager
    def _only(self, engine: bool) -> Iterator[None]:
        before = [dict(table) for table, _ in self._tables]
        for table, hooks in self._tables:
            table.clear()
            table.update({key: hook for key, hook in hooks.items() if is_engine_hook(hook) == engine})
        try:
            yield
        finally:
            for (table, _), hooks in zip(self._tables, before, strict=True):
                table.clear()
                table.update(hooks)


def is_engine_hook(hook: Callable[..., Any]) -> bool:
    """Whether FSDP or DeepSpeed registered this forward hook."""
    return (getattr(hook, "__module__", None) or "").startswith(_ENGINE_PACKAGES)


def drop_autocast(module: nn.Module) -> None:
    """Take accelerate's mixed precision off the forward of a copied module, where it may still call the original's."""
    if "_original_forward" in vars(module):
        module.forward = vars(module).pop("_original_forward")


def is_sharded_at_load(model: object) -> bool:
    """Whether `from_pretrained(distributed_config=...)` has sharded the model."""
    return bool(getattr(model, "is_distributed_loading_by_transformers", False))
