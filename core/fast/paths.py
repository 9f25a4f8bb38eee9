"""What one trainer's fast paths have in common. No result depends on what they remember."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..model.forward import transformers_models
from ..model.stock import why_not_stock
from ..upstream.attributes import temporarily
from ..upstream.engine import unwrap
from .cooldown import PASSES, Cooldown
from .deferred.tensor import real_afterwards
from .fused.kernels import FusedKernels
from .kernels import Kernels
from .learned_vectors import GradientWatch
from .report import Report

_SAMPLED_ENTRIES = 8
# With fewer weights times positions than this, a CPU runs the padding in less time than it takes to leave it out.
LEAST_WORK = 2**25
# These steps take the paths whatever they cost, so that a short trial on a small model runs what the real run will.
TRIAL_STEPS = 10


@dataclass(frozen=True)
class Pass:
    """A forward pass with its loss, or one generation.

    Attributes:
        phase: Passes with the same one run the same code, so what didn't pay in one won't in the next.
        runs_users_code: Whether a loss or an override of the user's runs in it, besides the model.
        weights: A few entries of each trained parameter as the pass began, by its id.
    """

    phase: str = ""
    runs_users_code: bool = True
    weights: dict[int, Tensor] = field(default_factory=dict)

    def has_other_weights(self, model: nn.Module) -> bool:
        """Whether weights have been swapped in, as for an averaged teacher. They may be gone again before long."""
        known = [each for each in model.parameters() if id(each) in self.weights] if self.weights else []
        differ = [(_entries(each) != self.weights[id(each)]).any().to(known[0].device) for each in known]
        return bool(differ) and bool(torch.stack(differ).any())


def _entries(parameter: Tensor) -> Tensor:
    return parameter.detach().flatten()[:: max(1, parameter.numel() // _SAMPLED_ENTRIES)]


class FastPaths:
    """
    Args:
        off: If given, why no fast path is to be taken.
        sharded: Whether each call of a layer is a collective, so that every process must make the same calls.
        fused: Whether to use fused and compiled kernels, and captured graphs.

    Attributes:
        keeps_draws: Whether a backbone with dropout is to run as it is called, so that it draws the same numbers.
        watch: Set in a pass that may share vectors which are being trained.
    """

    keeps_draws = False
    watch: GradientWatch | None = None

    def __init__(self, off: str | None = None, sharded: bool = False, fused: bool = False) -> None:
        self.off, self.sharded, self.report, self.cooldown = off, sharded, Report(off), Cooldown()
        self.kernels = (FusedKernels if fused else Kernels)(self.report)
        self._passes = [Pass()]

    @property
    def current(self) -> Pass:
        return self._passes[-1]

    @contextmanager
    def one_pass(self, phase: str, runs_users_code: bool = True, model: nn.Module | None = None) -> Iterator[None]:
        """Put this around a pass. Deferred tensors that outlive it become real.

        Args:
            model: The model whose weights the user's code might swap during the pass.
        """
        self.cooldown.count_pass(f"{phase}:")
        parameters = () if model is None or self.off or self.sharded else model.parameters()
        weights = {id(each): _entries(each).clone() for each in parameters if each.requires_grad and _is_plain(each)}
        self._passes.append(Pass(phase, runs_users_code, weights))
        try:
            with real_afterwards():
                yield
        finally:
            self._passes.pop()

    @contextmanager
    def watching(self, model: nn.Module, calls_model: bool, is_whole: bool) -> Iterator[None]:
        """Put this around a pass with gradients, to let it share trained vectors.

        Args:
            calls_model: Whether an override may give the model its inputs.
            is_whole: Whether all the user's code that runs between the forward and the backward pass is in this block.
        """
        models = [] if self.off or self.sharded or not torch.is_grad_enabled() else list(transformers_models(model))
        returns_vectors = any(getattr(each.config, "output_hidden_states", False) for each in models)
        is_in_reach = bool(models) and (calls_model or returns_vectors or why_not_stock(unwrap(model)) is not None)
        if not models or (is_in_reach and not is_whole):
            yield
            return
        with temporarily(self, watch=(watch := GradientWatch())), watch.over(model, is_in_reach):
            yield

    def off_if_small(self, model: nn.Module, batches: Sequence[Any], step: int) -> AbstractContextManager[None]:
        """Put this around a training pass on one of a step's `batches`."""
        ids = [batch.get("input_ids") for batch in batches]
        if (
            self.off
            or self.sharded
            or step < TRIAL_STEPS
            or not ids
            or not all(isinstance(each, Tensor) and each.is_cpu for each in ids)
        ):
            return nullcontext()
        weights = sum(each.numel() for each in model.parameters())
        is_small = weights * max(each.numel() for each in ids) < LEAST_WORK
        return temporarily(self, off="the model and its batches are too small to gain") if is_small else nullcontext()

    def with_sharding(self, sharded: bool) -> FastPaths:
        """The same paths, for a model whose parameters an engine may have gathered."""
        paths = copy.copy(self)
        paths.sharded = sharded
        return paths

    def why_resting(self, name: str, module: nn.Module) -> str | None:
        """Why this path is being left off for `module`, in passes like the present one, or None."""
        return self.cooldown.reason(self._key(name, module))

    def rest(self, name: str, module: nn.Module, reason: str, passes: int | None = PASSES) -> None:
        """This path was tried in vain on `module`."""
        self.cooldown.start(self._key(name, module), reason, passes)

    def _key(self, name: str, module: nn.Module) -> str:
        return f"{self.current.phase}: {name} of {type(module).__name__}"


def _is_plain(parameter: nn.Parameter) -> bool:
    return type(parameter) is nn.Parameter and not parameter.is_meta
