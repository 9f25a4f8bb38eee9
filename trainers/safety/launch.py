"""Refuse a launch whose result would not be that of one process."""

import logging
import os

from transformers import Trainer

from ...errors import SettingError

logger = logging.getLogger(__name__)

_SPLITS_ROWS = "it splits each row over processes, and a loss term needs whole rows"


def check_launch(trainer: Trainer) -> None:
    """Raise `SettingError` for a kind of parallelism that can't be exact, or one that didn't start."""
    sharding = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    refusals = {
        "Context parallelism": (trainer.get_cp_size(), _SPLITS_ROWS),
        "Sequence parallelism": (trainer.get_sp_size(), _SPLITS_ROWS),
        "Tensor parallelism": (trainer.get_tp_size(), "its processes share rows, which would be counted once for each"),
        "Pipeline parallelism": (getattr(sharding, "pp_size", None) or 1, "the loss needs the whole model's forward"),
    }
    for name, (size, reason) in refusals.items():
        if size > 1:
            raise SettingError(f"{name} (size {size}) isn't supported: {reason}. Use DDP, FSDP2 or DeepSpeed ZeRO.")

    launched = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    if launched > 1 and trainer.accelerator.num_processes == 1:
        raise SettingError(
            f"The launcher started {launched} processes, but they didn't join, so each would train alone and overwrite "
            'the checkpoints of the others. On a CPU, set use_cpu=True and ddp_backend="gloo".'
        )
    if trainer.args.fsdp and not (trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled):
        logger.warning(
            "fsdp is set, but accelerate runs plain DDP on this device. To shard the model, load it with "
            "from_pretrained(..., distributed_config=DistributedConfig(fsdp_size=...))."
        )
