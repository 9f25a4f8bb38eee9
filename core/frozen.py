"""Keep fully frozen submodules in eval mode, so that they stay the same function throughout training."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


class FrozenModules:
    """The frozen parts of a model. It follows a callback that freezes or unfreezes parameters during the run."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parameters = list(model.parameters())
        self._trainable: list[bool] = []
        self._held: list[nn.Module] = []
        self._undo = ExitStack()

    def hold(self) -> None:
        """Undo `model.train()` for the frozen parts."""
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if trainable != self._trainable:
            self.release()
            self._trainable = trainable
            for part in frozen_parts(self._model):
                self._held += [module for module in part.modules() if not self._needs_train_mode(module)]
        for module in self._held:
            module.training = False

    def release(self) -> None:
        """Take back every change but the modes, which the next `model.train()` resets."""
        self._undo.close()
        self._trainable, self._held = [], []

    def _needs_train_mode(self, module: nn.Module) -> bool:
        """Whether a gradient can't pass through `module` in eval mode. If so, its dropout is stopped another way."""
        if isinstance(module, nn.RNNBase) and next(module.parameters()).is_cuda:
            # cuDNN has no backward pass in eval mode.
            self._replace(module, "dropout", 0.0)
            return True
        checkpoint = getattr(module, "_gradient_checkpointing_func", None)
        if checkpoint is None or not getattr(module, "gradient_checkpointing", False):
            return False
        if isinstance(module, GradientCheckpointingLayer):
            self._replace(module, "_gradient_checkpointing_func", partial(checkpoint_in_eval, checkpoint, module))
            # A pass without gradients bypasses that function.
            for name, value in list(vars(module).items()):
                if "dropout" in name and isinstance(value, float):
                    self._replace(module, name, 0.0)
            return True
        if getattr(getattr(module, "config", None), "use_cache", False):
            # Only train mode turns the cache off, and a layer that is recomputed would add to it twice.
            self._replace(module.config, "use_cache", False)
        # A model without such layers checkpoints in its own forward, and only in train mode.
        return not any(isinstance(child, GradientCheckpointingLayer) for child in module.modules())

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The largest submodules that have parameters, none of them trainable. The inside of a PEFT model is left out."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    if any(trainable):
        if not hasattr(module, "peft_config"):
            for child in module.children():
                yield from frozen_parts(child)
    elif trainable:
        yield module


def checkpoint_in_eval(
    checkpoint: Callable[..., Any], layer: nn.Module, forward: Callable[..., Any], *args: Any
) -> Any:
    """A layer checkpoints only in train mode, but may read the same flag for its dropout."""

    def forward_in_eval(*inputs: Any) -> Any:
        mode, layer.training = layer.training, False
        try:
            return forward(*inputs)
        finally:
            layer.training = mode

    return checkpoint(forward_in_eval, *args)
