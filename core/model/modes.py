"""Run a model, or its frozen parts, without dropout, and keep its activation checkpointing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ...models.boundary.probes import without_checkpointing
from ..upstream.attributes import temporarily
from ..upstream.layers import checkpointing_through
from ..upstream.models import has_neftune


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, then give each submodule back the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    # Flags are set directly, because some modules merge weights in `train()`.
    for module, _ in modes:
        module.training = False
    try:
        with without_checkpointing(model):
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def without_dropout(model: nn.Module, neftune: bool = False) -> Iterator[None]:
    """Make `model` the function that it is in eval mode, in a way that a backward pass can go through.

    With `neftune`, an embedding that NEFTune is adding noise to goes on doing so.
    """
    noisy = [module for module in model.modules() if neftune and module.training and has_neftune(module)]
    with evaluating(model), ExitStack() as undo:
        for module in model.modules():
            # Without gradients a layer doesn't checkpoint, so it has no use for train mode.
            if torch.is_grad_enabled() or not isinstance(module, GradientCheckpointingLayer):
                module.training = _needs_train_mode(module, undo) or module in noisy
        yield


@dataclass(frozen=True)
class Modes:
    """Whether gradients were on at one moment, and the type that autocast used, if it was on."""

    device_type: str
    has_gradients: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device: torch.device) -> "Modes":
        kind = device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return cls(kind, torch.is_grad_enabled(), dtype)

    @contextmanager
    def restored(self) -> Iterator[None]:
        casts = torch.autocast(self.device_type, self.autocast, self.autocast is not None, cache_enabled=False)
        with torch.set_grad_enabled(self.has_gradients), casts:
            yield


class FrozenModules:
    """Keeps a model's fully frozen submodules in eval mode, so that they stay one function throughout training."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._trainable: list[bool] = []
        self._held: list[nn.Module] = []
        self._undo = ExitStack()

    def hold(self) -> None:
        """Undo `model.train()` for the parts that are frozen now. A callback may have changed which they are."""
        trainable = [parameter.requires_grad for parameter in self._model.parameters()]
        if trainable != self._trainable:
            self.release()
            self._trainable = trainable
            modules = (module for part in _frozen_parts(self._model) for module in part.modules())
            self._held = [module for module in modules if not _needs_train_mode(module, self._undo)]
        for module in self._held:
            # NEFTune's noise is there for the layers that train, and it too goes by the mode.
            module.training = module.training and has_neftune(module)

    def release(self) -> None:
        """Take back every change but the modes, which the next `model.train()` resets."""
        self._undo.close()
        self._trainable, self._held = [], []


def _frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The largest submodules that have parameters, none of them trainable. The inside of a PEFT model is left out."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    if any(trainable):
        if not hasattr(module, "peft_config"):
            for child in module.children():
                yield from _frozen_parts(child)
    elif trainable:
        yield module


def _needs_train_mode(module: nn.Module, undo: ExitStack) -> bool:
    """Whether the backward pass needs `module` in train mode. If so, its dropout is off until `undo` is closed."""
    if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing:
        # The layer checkpoints only in train mode. Both of its passes run in eval mode, the second whenever it comes.
        undo.enter_context(checkpointing_through(module, evaluating(module)))
    elif isinstance(module, nn.RNNBase) and next(module.parameters()).is_cuda:
        pass  # cuDNN has no backward pass in eval mode.
    else:
        if isinstance(module, PreTrainedModel) and getattr(module, "gradient_checkpointing", False):
            # The model turns its cache off only in train mode, and a layer that runs twice would fill it twice.
            undo.enter_context(temporarily(module.config, use_cache=False))
        return False
    # An RNN, and a layer in a pass without gradients, read these rates in train mode.
    rates = [name for name, value in vars(module).items() if "dropout" in name and isinstance(value, float)]
    undo.enter_context(temporarily(module, **dict.fromkeys(rates, 0.0)))
    return True
