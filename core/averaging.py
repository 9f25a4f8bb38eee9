"""An exponential moving average of a model's weights."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..errors import CheckpointError, SettingError
from ..losses.precision import widened
from ..models.weight_files import read_weights, write_weights
from .checks.buffers import is_state
from .checks.first_steps import abridged
from .processes import copy_from_first_process
from .upstream.engine import drop_autocast, shards_parameters
from .upstream.tensors import buffer_table, copy_all, times_changed

logger = logging.getLogger(__name__)

AVERAGES_NAME = "ema.safetensors"
MODEL_FOLDER = "ema"


def check_averaging(decay: float, model: nn.Module, accelerator: Accelerator) -> None:
    if not 0 <= decay < 1:
        raise SettingError(f"ema_decay is {decay}, but must be at least 0 and below 1. A usual value is 0.999.")
    if shards_parameters(accelerator, model):
        raise SettingError(
            "ema_decay needs a whole copy of the model, but ZeRO-3 and FSDP give each process only a shard. Use DDP "
            "or ZeRO-2, or unset ema_decay."
        )


class MovingAverage:
    """Averages as `torch.optim.swa_utils.AveragedModel` does: the first update copies, and buffers are always copied.

    Unlike that class, it shares frozen weights with `source`, and averages half-precision weights in single precision,
    where a slow average would otherwise round to no change.

    Attributes:
        model: A frozen copy of `source` in eval mode, which holds the average.
    """

    def __init__(self, source: nn.Module, accelerator: Accelerator) -> None:
        self.source, self._accelerator = source, accelerator
        self._pairs = {name: (parameter, _sharing(parameter)) for name, parameter in source.named_parameters()}
        copies: dict[int, Any] = {id(live): twin for live, twin in self._pairs.values()}
        self.model = copy.deepcopy(source, copies)
        drop_autocast(self.model)
        for module in self.model.modules():
            # Some modules merge weights in `eval()`, and these weights are still the source's.
            module.training = False
        modules = zip(source.modules(), self.model.modules(), strict=True)
        self._tables = [(table, buffer_table(twin)) for live, twin in modules if (table := buffer_table(live))]
        self._averages: dict[str, Tensor] = {}
        self._has_autocast = False
        self._versions_after_run: list[int] | None = None

    def fits(self, model: nn.Module) -> bool:
        """Whether `model` is still the module, with the parameters, that this is the average of."""
        known = [id(live) for live, _ in self._pairs.values()]
        return model is self.source and known == list(map(id, model.parameters()))

    def begin_run(self) -> None:
        """Follow the source to the device and the precision that the engine has given it."""
        self._versions_after_run = None
        for name, (live, twin) in self._pairs.items():
            if name in self._averages:
                self._hold(name, self._averages[name])
            elif twin is not live:
                twin.data = live.data
        self._copy_buffers()
        if self._accelerator.native_amp and not self._has_autocast:
            self._accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)
            self._has_autocast = True

    def end_run(self) -> None:
        self._versions_after_run = self._versions()

    @property
    def is_outdated(self) -> bool:
        """Whether the source's weights were written to after the run, as when another checkpoint is loaded."""
        return self._versions_after_run not in (None, self._versions())

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """Move the average towards the source's present weights. Every process must call this."""
        if self._averages:
            pairs = [self._pairs[name] for name in self._averages]
            averages = list(self._averages.values())
            get_ema_multi_avg_fn(decay)(averages, [widened(live) for live, _ in pairs], None)
            for (_, twin), average in zip(pairs, averages, strict=True):
                if twin.dtype != average.dtype:
                    twin.copy_(average)
        for name, (live, twin) in self._pairs.items():
            if live.requires_grad and twin is not live and name not in self._averages:
                self._hold(name, live.detach().clone())
        self._copy_buffers()

    @contextmanager
    def in_source(self) -> Iterator[None]:
        """In this block the source has the averaged weights, so everything that is built around it uses them."""
        pairs = [self._pairs[name] for name in self._averages]
        own = [live.detach().clone() for live, _ in pairs]
        # Writing to `data` doesn't count as a change of the source.
        if pairs:
            copy_all([live.data for live, _ in pairs], [twin for _, twin in pairs])
        try:
            yield
        finally:
            if pairs:
                copy_all([live.data for live, _ in pairs], own)

    def save(self, folder: Path) -> None:
        write_weights(self._averages, folder / AVERAGES_NAME)

    def load(self, folder: Path) -> None:
        """Load the average that was saved with the weights that the source has just loaded."""
        if (file := folder / AVERAGES_NAME).exists():
            saved = read_weights(file)
        else:
            saved = {}
            logger.warning(f"{folder} has no {AVERAGES_NAME}, so the moving average starts from its weights.")
        shapes = {name: live.shape for name, (live, _) in self._pairs.items()}
        if strange := [name for name, value in saved.items() if shapes.get(name) != value.shape]:
            raise CheckpointError(
                f"{file} doesn't fit the model at {abridged(strange)}. Build it as it was when saved."
            )
        self._averages = saved
        self.begin_run()

    def take_source(self) -> None:
        """Make the source's present weights the average."""
        self._averages = {name: live.detach().clone() for name, (live, twin) in self._pairs.items() if twin is not live}
        self.begin_run()

    def _versions(self) -> list[int]:
        return [times_changed(self._pairs[name][0]) for name in self._averages]

    def _hold(self, name: str, average: Tensor) -> None:
        live, twin = self._pairs[name]
        self._averages[name] = average.to(live.device, torch.promote_types(live.dtype, torch.float32))
        twin.data = self._averages[name].to(live.dtype)

    def _copy_buffers(self) -> None:
        copies = []
        for table, twins in self._tables:
            for name, buffer in table.items():
                twins[name] = buffer
                if buffer is not None and is_state(buffer):
                    twins[name] = copied = buffer.detach().clone()
                    copies.append(copied)
        # A checkpoint holds the first process's running statistics, so a teacher on any process must use those.
        copy_from_first_process(copies, self._accelerator)


def _sharing(parameter: nn.Parameter) -> nn.Parameter:
    """A frozen parameter on the same memory. A quantized one is never trained, and can serve as it is."""
    if not parameter.requires_grad and (type(parameter) is not nn.Parameter or not parameter.is_floating_point()):
        return parameter
    return nn.Parameter(parameter.data, requires_grad=False)
