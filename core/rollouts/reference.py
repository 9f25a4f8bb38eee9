"""The reference policy of the KL term."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainerCallback

from ...errors import CheckpointError, ModelError
from ..model.modes import evaluating
from ..upstream.tensors import is_saved_buffer, name_without_wrappers

_OF_THE_POLICY = ("config", "generation_config", "device", "dtype")


class FrozenPolicy(nn.Module):
    """The policy as it was when this was made.

    It copies only what can change, the trainable parameters and the saved buffers, under the policy's names. A call
    swaps them into the policy for one forward. A deep copy would hold a frozen backbone twice, can't be made of a
    sharded model, and would still reach the policy's weights through any lambda or hook.
    """

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        # The tuple keeps the policy from becoming a submodule, whose parameters would count as this module's.
        self._policy = (policy,)
        self._copy_new_weights()
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), self.swapped_in() as policy, evaluating(policy):
            return policy(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The policy's `generate`, with the reference's weights."""
        with torch.no_grad(), self.swapped_in() as policy, evaluating(policy):
            return policy.generate(*args, **kwargs)  # type: ignore[operator]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy[0], name) if name in _OF_THE_POLICY else super().__getattr__(name)

    @contextmanager
    def swapped_in(self) -> Iterator[nn.Module]:
        """The policy, holding the reference's weights for the length of a block."""
        self._copy_new_weights()
        held: dict[str, Tensor] = {}
        try:
            for name, own, theirs in self._pairs():
                held[name] = _values_to_restore(theirs)
                _put(theirs, own)
            torch.clear_autocast_cache()
            yield self._policy[0]
        finally:
            self._restore(held)

    def move_towards_policy(self, share: float) -> None:
        """Mix `share` of the policy's weights into the reference's."""
        for _, own, theirs in self._pairs():
            own.lerp_(_local(theirs.data), share)

    def whole_weights(self) -> dict[str, Tensor]:
        """The weights, unsharded and on the CPU. Every process must call this."""
        return {name: _whole(own).cpu().contiguous() for name, own in self.state_dict().items()}

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Take on what `whole_weights` returned."""
        shapes = {name: getattr(tensor, "ds_shape", tensor.shape) for name, tensor in self._policy_tensors().items()}
        for name, weight in weights.items():
            if shapes.get(name) != weight.shape:
                raise CheckpointError(
                    f"The checkpoint's reference has {name} of shape {tuple(weight.shape)}, which the policy lacks. "
                    "Resume with the model that the run began with."
                )
            self._keep(name, weight)

    def _policy_tensors(self) -> dict[str, Tensor]:
        policy = self._policy[0]
        for module in policy.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        tensors: dict[str, Tensor] = dict(policy.named_parameters())
        for prefix, module in policy.named_modules():
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if buffer.is_floating_point() and is_saved_buffer(module, name.rpartition(".")[2]):
                    tensors[name] = buffer
        return {name_without_wrappers(name): value for name, value in tensors.items()}

    def _copy_new_weights(self) -> None:
        """This runs again before each use, for parameters that a callback has unfrozen since."""
        known = self.state_dict().keys()
        for name, tensor in self._policy_tensors().items():
            if name not in known and (tensor.requires_grad or not isinstance(tensor, nn.Parameter)):
                with _gathered(tensor):
                    self._keep(name, tensor.detach().clone())

    def _keep(self, name: str, weight: Tensor) -> None:
        *path, leaf = name.split(".")
        holder: Any = self
        for part in path:
            if part not in dict(holder.named_children()):
                holder.add_module(part, nn.Module())
            holder = holder.get_submodule(part)
        holder.register_parameter(leaf, nn.Parameter(weight, requires_grad=False))

    def _pairs(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each weight, as a local tensor of the same type, beside the policy's."""
        tensors = self._policy_tensors()
        for name, own in self.state_dict().items():
            theirs = tensors[name]
            with _gathered(theirs):
                # An engine may have moved, cast or sharded the policy since. FSDP may load it on one process only.
                own = torch.empty_like(own, device=theirs.device) if own.is_meta else own
                own = own.to(theirs.device, theirs.dtype)
                if isinstance(theirs, DTensor) and not isinstance(own, DTensor):
                    own = distribute_tensor(own, theirs.device_mesh, theirs.placements)
                yield name, _local(own), theirs
            self._keep(name, own.cpu() if hasattr(theirs, "ds_id") else own)

    def _restore(self, held: dict[str, Tensor]) -> None:
        """Give the policy its weights back. Doing so twice does no harm, so an interrupt makes it start again."""

        def restore() -> None:
            for name, tensor in self._policy_tensors().items():
                if name in held:
                    with _gathered(tensor):
                        _put(tensor, held[name])
            torch.clear_autocast_cache()

        try:
            restore()
        except BaseException:
            restore()
            raise


def _is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) or hasattr(tensor, "ds_id")


def _values_to_restore(tensor: Tensor) -> Tensor:
    if hasattr(tensor, "ds_id"):
        return tensor.data.to("cpu", copy=True)
    return _local(tensor.data).clone() if _is_sharded(tensor) else tensor.data


def _put(tensor: Tensor, values: Tensor) -> None:
    """An engine knows its shards by their memory. Any other tensor is only pointed at the values."""
    if _is_sharded(tensor):
        _local(tensor.data).copy_(values)
    else:
        tensor.data = values


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@contextmanager
def _gathered(tensor: Tensor) -> Iterator[None]:
    """Make a parameter that ZeRO-3 has partitioned whole, and keep what is written to it."""
    if not hasattr(tensor, "ds_id"):
        yield
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters([tensor], modifier_rank=0):
        yield


class FollowPolicy(TrainerCallback):
    """`sync_ref_model` for a `FrozenPolicy`."""

    def __init__(self, reference: FrozenPolicy) -> None:
        self.reference = reference

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            self.reference.move_towards_policy(args.ref_model_mixup_alpha)


def freeze_given_reference(reference: nn.Module, policy: nn.Module) -> None:
    """Freeze the user's `ref_model`, unless that would freeze the policy."""
    trained = {id(parameter): name for name, parameter in policy.named_parameters() if parameter.requires_grad}
    for parameter in reference.parameters():
        if id(parameter) in trained:
            raise _dependent(trained[id(parameter)])
    reference.requires_grad_(False).eval()


def check_independent(log_probs: Tensor, policy: nn.Module) -> None:
    """Raise if the reference's `log_probs`, computed with gradients on, depend on a weight that trains."""
    trained = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    if log_probs.requires_grad and trained:
        gradients = torch.autograd.grad(log_probs.sum(), list(trained.values()), allow_unused=True)
        for name, gradient in zip(trained, gradients, strict=True):
            if gradient is not None:
                raise _dependent(name)


def _dependent(name: str) -> ModelError:
    return ModelError(
        f"ref_model uses the policy's own {name}, so it would move as the policy trains. A deep copy does this through "
        "a lambda or a hook. Build it anew, or leave ref_model= out to get a frozen copy of the policy."
    )
