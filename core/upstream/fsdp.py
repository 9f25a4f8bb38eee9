"""What a model sharded by `from_pretrained(distributed_config=...)` needs in order to train as it would whole."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from .engine import is_sharded_at_load


def shard_with_its_part(model: Any) -> None:
    """Make a module that holds a model sharded by `DistributedConfig` the root of that sharding.

    `Trainer` would otherwise wrap it in DDP, and the part's layers could be called only through the part's forward.
    """
    if not isinstance(model, nn.Module) or is_sharded_at_load(model):
        return
    part = next(filter(is_sharded_at_load, model.modules()), None)
    if not isinstance(part, FSDPModule):
        return
    # Experts may be on a mesh of their own, but the first parameter is an embedding.
    first = next(parameter for parameter in part.parameters() if isinstance(parameter, DTensor))
    fully_shard(model, mesh=first.device_mesh)
    # With the second flag, `Trainer` would look for the part's `distributed_config` on this module.
    vars(model).update(is_distributed_loading_by_transformers=True, _is_fsdp_managed_module=False)


def share_tied_shards(model: nn.Module) -> None:
    """Keep a tied weight tied where its rows don't divide evenly among the processes.

    transformers puts an embedding and its head in two FSDP groups. Each pads a copy of the short shard for itself, and
    the optimizer then updates only one of them.
    """
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for module in sharded:
        module.reshard()
    owners: dict[int, Any] = {}
    states = dict.fromkeys(module._get_fsdp_state() for module in sharded)
    for group in (group for state in states for group in _parameter_groups(state)):
        for shard in group.fsdp_params:
            owner = owners.setdefault(id(getattr(shard._module_info.module, shard._module_info.param_name)), shard)
            if owner is not shard:
                with torch.no_grad():
                    owner.reset_sharded_param()
                shard._sharded_param_data = owner._sharded_param_data


def _parameter_groups(state: Any) -> list[Any]:
    # Earlier releases of PyTorch have at most one.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]
