"""Running a model only to learn something about it, and remembering what was learnt."""

import copy
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from transformers import PreTrainedModel
from transformers.utils.generic import is_flash_attention_requested

from .hooks import hooks_replaced, is_users, silent
from .randomness import seeded
from .rounding import SINGLE_PRECISION, tolerance, tolerance_of

Answer = TypeVar("Answer")

# A model may refuse a probe with an error of any type. One that comes this often in a row is such a refusal.
_TRIES = 3
_MOST_ENTRIES, _MOST_ITEMS = 2**24, 1000
HALF = (torch.bfloat16, torch.float16)
_MODULE_STATE = frozenset(vars(nn.Module()))
_CASTS = (Tensor.to, Tensor.type_as, Tensor.type, Tensor.new_tensor)


@contextmanager
def probing(model: nn.Module, device: torch.device, with_hooks: bool = False) -> Iterator[None]:
    """For a pass that only inspects `model`. It is the same each time, and leaves no trace in training.

    The user's hooks don't run, unless `with_hooks`. A parameter that is all zeros holds other numbers meanwhile, since
    it would hide what the model will do once it has been trained.
    """
    with ExitStack() as undo, torch.no_grad(), seeded(0, device):
        # Weights that autocast has cached without a graph would get no gradient in the pass that follows.
        undo.callback(torch.clear_autocast_cache)
        torch.clear_autocast_cache()
        modules = list(model.modules())
        if not with_hooks:
            undo.enter_context(hooks_replaced([None, *modules], lambda hook: silent if is_users(hook) else hook))
        for module in modules:
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for module in users_modules(model):
            undo.enter_context(_with_state_restored(module))
        undo.enter_context(without_checkpointing(model))
        for parameter in filter(_is_zero, model.parameters()):
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = torch.rand_like(parameter) / 10
        yield


def users_modules(model: nn.Module) -> list[nn.Module]:
    libraries = "torch.", "transformers.", "peft."
    return [module for module in model.modules() if not type(module).__module__.startswith(libraries)]


@contextmanager
def _with_state_restored(module: nn.Module) -> Iterator[None]:
    """A forward of the user's may count its calls, keep statistics or stash a tensor, in eval mode too."""
    buffers = dict(module.named_buffers(recurse=False))
    state = {name: each for name, each in vars(module).items() if name not in _MODULE_STATE}
    frozen = {p: p.data for p in module.parameters(recurse=False) if type(p) is nn.Parameter and not p.requires_grad}
    try:
        for name, buffer in buffers.items():
            setattr(module, name, buffer.clone())
        for parameter, values in frozen.items():
            parameter.data = _scratch_copy(values)
        vars(module).update(_scratch_copy(state))
        yield
    finally:
        for parameter, values in frozen.items():
            parameter.data = values
        for name, buffer in buffers.items():
            setattr(module, name, buffer)
        # An attribute that was None may have become a submodule or a parameter, which it must stay.
        vars(module).update({name: each for name, each in state.items() if name in vars(module)})


def _scratch_copy(value: Any, depth: int = 3) -> Any:
    """A copy of what a forward may change in place. A large tensor, or what lies in a long container, is a constant."""
    if type(value) is Tensor and not value.requires_grad and value.numel() <= _MOST_ENTRIES:
        return value.clone()
    if isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState) or type(value) is random.Random:
        return copy.deepcopy(value)
    if type(value) not in (list, deque, set, dict, defaultdict, OrderedDict, Counter):
        return value
    result = copy.copy(value)
    if depth and type(value) is not set and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            result[key] = _scratch_copy(item, depth - 1)
    return result


@contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """Turn activation checkpointing off if gradients are. Activated LoRA would leave hooks for a backward pass."""
    layers = [] if torch.is_grad_enabled() else [m for m in model.modules() if vars(m).get("gradient_checkpointing")]
    try:
        for layer in layers:
            vars(layer)["gradient_checkpointing"] = False
        yield
    finally:
        for layer in layers:
            vars(layer)["gradient_checkpointing"] = True


def _is_zero(parameter: nn.Parameter) -> bool:
    is_whole = type(parameter) is nn.Parameter and parameter.numel() and not parameter.is_meta
    # Most are told by their last entry, without reading the rest.
    return bool(is_whole and parameter.requires_grad and not parameter[(-1,) * parameter.ndim] and not parameter.any())


def as_probed(values: Tensor) -> Tensor:
    """A model's input in the precision that it is being probed in: single within `SinglePrecision`, else as it is."""
    return handle_torch_function(as_probed, (values,), values) if has_torch_function((values,)) else values


class SinglePrecision(TorchFunctionMode):
    """Runs a half-precision model in single precision, a weight at a time, so that rounding neither hides a difference
    nor passes for one. It is for use within `probing`.

    Attributes:
        roundings: The half-precision types that the model has rounded to all the same.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.roundings = device, set[torch.dtype]()

    def __enter__(self) -> "SinglePrecision":
        self._autocast = torch.is_autocast_enabled(self.device.type)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        torch.set_autocast_enabled(self.device.type, self._autocast)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The model's own code may have turned it on again.
        torch.set_autocast_enabled(self.device.type, False)
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        given = (*args, *kwargs.values())
        is_single = any(isinstance(each, Tensor) and each.ndim and each.dtype == torch.float32 for each in given)
        writes = name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set")))
        if is_single and not writes and func not in _CASTS and "out" not in kwargs:
            args, kwargs = map(_single, args), {key: _single(value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        written = given[0] if writes and given else result
        if is_single and isinstance(written, Tensor) and written.dtype in HALF:
            self.roundings.add(written.dtype)
        return _single(result) if func in (F.embedding, as_probed) else result

    @property
    def tolerance(self) -> float:
        with torch.autocast(self.device.type, enabled=False):
            return tolerance(self.device, *self.roundings)


def _single(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value


def precisely(
    model: nn.Module, device: torch.device, probe: Callable[[], Answer], with_hooks: bool = False
) -> tuple[Answer, float]:
    """What `probe` gives within `probing`, in single precision if the model allows it, and the tolerance for that."""
    usual = tolerance_of(model, device)
    configs = [each.config for each in model.modules() if isinstance(each, PreTrainedModel)]
    with probing(model, device, with_hooks):
        if usual > SINGLE_PRECISION and not any(map(is_flash_attention_requested, configs)):
            try:
                with SinglePrecision(device) as precision:
                    return probe(), precision.tolerance
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception:
                pass  # A custom kernel may take only its own type. Any other fault is raised again below.
        return probe(), usual


@dataclass
class _Facts:
    answers: dict[Hashable, tuple[Any, Any]] = field(default_factory=dict)
    failures: Counter[Hashable] = field(default_factory=Counter)


_FACTS: WeakKeyDictionary[nn.Module, _Facts] = WeakKeyDictionary()


def remembered(model: nn.Module, question: Hashable, probe: Callable[[], Answer], state: Any = None) -> Answer:
    """The answer that `probe` gave to this question about `model`. It is asked again once `state` has changed."""
    answers = _FACTS.setdefault(model, _Facts()).answers
    if question not in answers or answers[question][0] != state:
        answers[question] = state, probe()
    answer: Answer = answers[question][1]
    return answer


def attempted(model: nn.Module, question: Hashable, probe: Callable[[], Answer], state: Any = None) -> Answer | None:
    """The same, or None if the probe fails. A failure that may pass, such as lack of memory, isn't remembered."""
    failures = _FACTS.setdefault(model, _Facts()).failures
    try:
        answer: Answer | None = remembered(model, question, probe, state)
    except (torch.OutOfMemoryError, MemoryError):
        return None
    except Exception:
        failures[question] += 1
        if failures[question] < _TRIES:
            return None
        remembered(model, question, lambda: None, state)
        answer = None
    failures.pop(question, None)
    return answer
