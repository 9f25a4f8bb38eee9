"""Refuse a launch whose result would not be that of one process."""

import logging
import os
from typing import Any

from accelerate import Accelerator, ParallelismConfig
from torch.distributed.fsdp import FSDPModule
from transformers import TrainingArguments

from ...errors import SettingError
from ..settings import SafetySettings
from ..upstream.engine import is_sharded_at_load

logger = logging.getLogger(__name__)

_SPLITS_ROWS = "it splits each row over processes, and a loss term needs whole rows"


def check_settings(args: TrainingArguments | None, settings: SafetySettings) -> None:
    if settings.max_skipped_steps < 1:
        raise SettingError(f"max_skipped_steps is {settings.max_skipped_steps}. Set it to 1 or more.")
    if args is not None and args.enable_jit_checkpoint and args.save_only_model:
        raise SettingError("enable_jit_checkpoint needs the optimizer's state to resume. Unset save_only_model.")


def check_launch(model: Any, accelerator: Accelerator, args: TrainingArguments, tensor_parallel_size: int = 1) -> None:
    """Raise `SettingError` for a kind of parallelism that can't be exact, or one that didn't start."""
    sharding = getattr(getattr(model, "config", None), "distributed_config", None)
    sizes = accelerator.parallelism_config or ParallelismConfig()
    tensor_parallel_size = max(tensor_parallel_size, sizes.tp_size or 1)
    refusals = {
        "Context parallelism": (sizes.cp_size or 1, _SPLITS_ROWS),
        "Sequence parallelism": (sizes.sp_size or 1, _SPLITS_ROWS),
        "Tensor parallelism": (tensor_parallel_size, "its processes share rows, which would be counted once for each"),
        "Pipeline parallelism": (getattr(sharding, "pp_size", None) or 1, "the loss needs the whole model's forward"),
    }
    for name, (size, reason) in refusals.items():
        if size > 1:
            raise SettingError(f"{name} (size {size}) isn't supported: {reason}. Use DDP, FSDP2 or DeepSpeed ZeRO.")

    if is_sharded_at_load(model):
        _check_sharded(model, args.load_best_model_at_end)

    launched = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    if launched > 1 and accelerator.num_processes == 1:
        raise SettingError(
            f"The launcher started {launched} processes, but they didn't join, so each would train alone and overwrite "
            'the checkpoints of the others. On a CPU, set use_cpu=True and ddp_backend="gloo".'
        )
    if args.fsdp and getattr(accelerator.state, "fsdp_plugin", None) is None and not _is_xla(args):
        logger.warning(
            "fsdp is set, but accelerate runs plain DDP on this device. To shard the model, load it with "
            "from_pretrained(..., distributed_config=DistributedConfig(fsdp_size=...))."
        )


def refuse_fsdp1(accelerator: Accelerator) -> None:
    """For GRPO, which reads parameters outside a training step."""
    if getattr(getattr(accelerator.state, "fsdp_plugin", None), "fsdp_version", None) == 1:
        raise SettingError(
            "GRPO can't run under FSDP1, whose flattened parameters can't be sampled from or swapped with the "
            'reference. Use FSDP2: set fsdp_config={"version": 2}, or run `accelerate launch --use_fsdp '
            "--fsdp_version 2 train.py`."
        )


def _is_xla(args: Any) -> bool:
    return bool((args.fsdp_config or {}).get("xla"))


def _check_sharded(model: Any, loads_best_model: bool) -> None:
    if loads_best_model:
        raise SettingError(
            "load_best_model_at_end can't load into a model sharded by DistributedConfig. Unset it, keep "
            "metric_for_best_model, and pass trainer.state.best_model_checkpoint to from_pretrained afterwards."
        )
    if hasattr(model, "embed_prompt") and not isinstance(table := model.get_input_embeddings(), FSDPModule):
        # For a tied embedding, transformers reads the head's entry.
        ends = (table, model.lm.get_output_embeddings())
        plan = {name: "keep_full_weight" for name, module in model.lm.named_modules() if module in ends}
        raise SettingError(
            "A prompt is embedded before the language model runs, but this one's embedding is whole only while it "
            f"runs. Shard it apart: DistributedConfig(..., fsdp_plan={plan})."
        )
