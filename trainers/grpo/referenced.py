"""How a GRPO trainer comes by its reference, and keeps it through a resume."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from trl.models.utils import prepare_deepspeed, prepare_fsdp
from trl.trainer.callbacks import SyncRefModelCallback

from ...core.checkpoints.staging import final_path
from ...core.checkpoints.weights import unshared
from ...core.rollouts.policy import expected_attributes
from ...core.rollouts.reference import FollowPolicy, FrozenPolicy, check_independent, freeze_given_reference
from ...core.rollouts.scores import Sequences
from ...core.upstream.engine import shards_parameters, unwrap
from ...core.upstream.stand_ins import lent
from ...errors import CheckpointError
from .bridge import Bridge

logger = logging.getLogger(__name__)

_FILE = "reference.safetensors"
_FORMAT_VERSION = 1


class ReferencedTrainer(Bridge):
    """Sets `ref_model`, which TRL would reload by name."""

    ref_model: Any
    _reference_is_checked = False
    # Where the reference was last saved, and how many weights it had then.
    _saved_reference: tuple[Path, int] | None = None

    def _set_reference(self, given: nn.Module | None) -> None:
        if given is None:
            self.ref_model = FrozenPolicy(self.model)
            if self.args.sync_ref_model:
                self.add_callback(FollowPolicy(self.ref_model))
            return

        freeze_given_reference(given, self.model)
        if self.is_deepspeed_enabled:
            with lent(given, **expected_attributes(given)):
                self.ref_model = prepare_deepspeed(given, self.accelerator)
        elif self.is_fsdp_enabled:
            self.ref_model = prepare_fsdp(given, self.accelerator)
        else:
            self.ref_model = self.accelerator.prepare_model(given, evaluation_mode=True)
        if self.args.sync_ref_model:
            self.add_callback(SyncRefModelCallback(ref_model=self.ref_model, accelerator=self.accelerator))

    def _check_reference(self, model: nn.Module, sequences: Sequences) -> None:
        """The first time that the user's reference scores, see whether it reaches the policy's weights."""
        if model is self.ref_model and not self._reference_is_checked and not shards_parameters(self):
            self._reference_is_checked = True
            with torch.enable_grad():
                scores = self._score(unwrap(model), next(sequences.chunks(1)), False, False)
                check_independent(scores.log_probs, unwrap(self.model))

    def _reference_weights(self) -> dict[str, Tensor] | None:
        """What a resume couldn't make again. The model passed to a resumed run may already be the trained one."""
        if isinstance(self.ref_model, FrozenPolicy):
            return self.ref_model.whole_weights()
        if self.ref_model is not None and self.args.sync_ref_model and not shards_parameters(self):
            return unshared(unwrap(self.ref_model).state_dict())
        return None

    def _save_extra(self, folder: Path) -> None:
        super()._save_extra(folder)
        if self.args.save_only_model or (weights := self._reference_weights()) is None or not self.args.should_save:
            return
        path = folder / _FILE
        if self._saved_reference and self._saved_reference[1] == len(weights) and not self.args.sync_ref_model:
            # It hasn't changed, so every checkpoint can hold the same bytes on disk.
            with suppress(OSError):
                os.link(self._saved_reference[0], path)
        if not path.exists():
            save_file(weights, path, metadata={"format_version": str(_FORMAT_VERSION)})
        self._saved_reference = final_path(folder) / _FILE, len(weights)

    def _load_extra(self, folder: Path) -> None:
        super()._load_extra(folder)
        self._saved_reference, path = None, folder / _FILE
        is_frozen_policy = isinstance(self.ref_model, FrozenPolicy)
        if self.ref_model is None or not (is_frozen_policy or self.args.sync_ref_model):
            return
        if not path.exists() or (shards_parameters(self) and not is_frozen_policy):
            logger.warning(
                f"{folder} holds no reference for the KL term, so the reference is the model as it was passed to this "
                "trainer. For an exact resume that must be the run's initial model, and sync_ref_model must be off."
            )
            return
        weights = _read(path)
        if isinstance(self.ref_model, FrozenPolicy):
            self.ref_model.load_weights(weights)
        else:
            unwrap(self.ref_model).load_state_dict(weights)


def _read(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        if int(file.metadata()["format_version"]) > _FORMAT_VERSION:
            raise CheckpointError(f"{path} was written by a newer trainersmith. Upgrade to resume from it.")
        # Copied, because these are changed in place and the file is mapped.
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
