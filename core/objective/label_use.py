"""What a model's own loss does with its labels: which it ignores, and how it weighs their classes."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX, Per
from ..devices import on_host, sent
from .step import next_tokens

_TAKE_INDICES = frozenset({"embedding", "one_hot", "gather", "take_along_dim", "index_select", "scatter", "scatter_"})


@dataclass(frozen=True, eq=False)
class LabelWeights:
    """The `per` of a cross-entropy that has these arguments."""

    ignored: int = IGNORE_INDEX
    classes: Tensor | None = None
    skips_first: bool = False

    def __call__(self, batch: Batch) -> Tensor:
        labels: Tensor = batch["labels"][..., 1:] if self.skips_first else batch["labels"]
        counted = (labels != self.ignored) & (labels != IGNORE_INDEX)
        if self.classes is None:
            return counted
        return sent(self.classes, labels.device)[labels.clamp(0, len(self.classes) - 1)] * counted

    def simplified(self) -> Per:
        if self.ignored == IGNORE_INDEX and self.classes is None:
            return next_tokens if self.skips_first else "token"
        return self


class LabelUse(TorchFunctionMode):
    """Reads those arguments from the loss's calls of `cross_entropy` and `nll_loss`.

    A made-up label that an operation can't take raises `IndexError` here. On a GPU, it would end the process.

    Attributes:
        classes_vary: Whether the class weights have differed between passes, as those computed from a batch do.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ignored, self.classes_vary = IGNORE_INDEX, False
        self._classes: dict[int, Tensor] = {}
        self._calls = 0

    @property
    def classes(self) -> Tensor | None:
        return next(iter(self._classes.values()), None)

    def __enter__(self) -> "LabelUse":
        self._calls = 0
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
            self._note(kwargs["ignore_index"], kwargs["weight"])
        if _is_out_of_range(func, args, kwargs):
            raise IndexError(f"{func.__name__} can't take these labels.")
        return func(*args, **kwargs)

    def _note(self, ignored: int, classes: Tensor | None) -> None:
        self._calls += 1
        self.ignored = ignored if self.ignored == IGNORE_INDEX else self.ignored
        if classes is not None:
            classes = on_host(classes).float()
            self.classes_vary |= not torch.equal(self._classes.setdefault(self._calls, classes), classes)


def _is_out_of_range(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name, given = getattr(func, "__name__", ""), [*args, *kwargs.values()]
    if func is F.binary_cross_entropy:
        return bool((args[1] < 0).any())
    if func in (F.cross_entropy, F.nll_loss):
        labels, classes = args[1], args[0].shape[args[0].ndim > 1]
        return bool((((labels < 0) | (labels >= classes)) & (labels != kwargs["ignore_index"])).any())
    if name == "ctc_loss" and len(args) > 3:
        rows = args[1] if args[1].ndim > 1 else args[1].split(list(map(int, args[3])))
        return any((row[: int(length)] < 0).any() for row, length in zip(rows, args[3], strict=False))
    if name in ("__getitem__", "__setitem__"):
        indices, lowest = args[1] if isinstance(args[1], tuple) else args[1:2], -max(args[0].shape, default=0)
    elif name in _TAKE_INDICES:
        indices, lowest = given if name in ("embedding", "one_hot") else given[1:3], 0
    else:
        return False
    return any(isinstance(each, Tensor) and each.dtype == torch.long and (each < lowest).any() for each in indices)
