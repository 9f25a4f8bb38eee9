"""How a run comes by the reference of its KL term, and keeps it through a resume."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedType
from torch import nn
from transformers import TrainerCallback
from trl.models.utils import prepare_deepspeed, prepare_fsdp
from trl.trainer.callbacks import SyncRefModelCallback

from ...errors import CheckpointError
from ...models.weight_files import read_metadata, read_weights, write_weights
from ..checkpoints.run_folder import final_path
from ..model.stand_ins import as_transformers_model
from ..upstream.engine import unwrap
from .reference import FollowPolicy, FrozenPolicy, freeze_given_reference

logger = logging.getLogger(__name__)

_FILE = "reference.safetensors"
_FORMAT_VERSION = 1


def prepare_reference(given: Any, policy: nn.Module, accelerator: Accelerator) -> tuple[nn.Module, TrainerCallback]:
    """The reference, and the callback that moves it towards the policy under `sync_ref_model`."""
    if given is None:
        frozen = FrozenPolicy(policy)
        return frozen, FollowPolicy(frozen)
    freeze_given_reference(given, policy)
    reference: Any
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        with as_transformers_model(given):
            reference = prepare_deepspeed(given, accelerator)
    elif accelerator.distributed_type == DistributedType.FSDP:
        reference = prepare_fsdp(given, accelerator)
    else:
        reference = accelerator.prepare_model(given, evaluation_mode=True)
    return reference, SyncRefModelCallback(ref_model=reference, accelerator=accelerator)


class ReferenceFile:
    """Saves what a resume couldn't make again: the model passed to a resumed run may already be the trained one."""

    def __init__(self) -> None:
        # Where the reference was last saved, and how many weights it had then.
        self._saved: tuple[Path, int] | None = None

    def save(self, reference: nn.Module | None, folder: Path, args: Any, is_sharded: bool) -> None:
        """Every process must call this."""
        if isinstance(reference, FrozenPolicy):
            weights = reference.whole_weights()
        elif reference is not None and args.sync_ref_model and not is_sharded:
            weights = unwrap(reference).state_dict()
        else:
            return
        if not args.should_save:
            return
        if self._saved and self._saved[1] == len(weights) and not args.sync_ref_model:
            # It hasn't changed, so every checkpoint can hold the same bytes on disk.
            with suppress(OSError):
                os.link(self._saved[0], folder / _FILE)
        if not (folder / _FILE).exists():
            write_weights(weights, folder / _FILE, format_version=str(_FORMAT_VERSION))
        self._saved = final_path(folder) / _FILE, len(weights)

    def load(self, reference: nn.Module | None, folder: Path, args: Any, is_sharded: bool) -> None:
        self._saved, path = None, folder / _FILE
        is_frozen_policy = isinstance(reference, FrozenPolicy)
        if reference is None or not (is_frozen_policy or args.sync_ref_model):
            return
        if not path.exists() or (is_sharded and not is_frozen_policy):
            logger.warning(
                f"{folder} holds no reference for the KL term, so the reference is the model as it was passed to this "
                "trainer. For an exact resume that must be the run's initial model, and sync_ref_model must be off."
            )
            return
        # The weights are copied, because they are changed in place and the file is mapped.
        weights = {name: value.clone() for name, value in read_weights(path).items()}
        if int(read_metadata(path)["format_version"]) > _FORMAT_VERSION:
            raise CheckpointError(f"{path} was written by a newer trainersmith. Upgrade to resume from it.")
        if isinstance(reference, FrozenPolicy):
            reference.load_weights(weights)
        else:
            unwrap(reference).load_state_dict(weights)
