"""The operations that a deferred tensor knows. Any other one computes the tensor first.

A rule takes the operation and its arguments, with a `PerToken` in place of each deferred tensor. It returns the
result's `PerToken`, the result itself, or None if these arguments need the real tensor.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import feature_rules, layout_rules, loss_rules

Rule = Callable[..., Any]


def _named(names: str) -> list[Callable[..., Any]]:
    found = [getattr(owner, name) for name in names.split() for owner in (Tensor, torch, F) if hasattr(owner, name)]
    # A property reaches `__torch_function__` as its getter.
    return [
        each if callable(each) else each.__get__ for each in found if not isinstance(each, torch.dtype | ModuleType)
    ]


_NAMES: dict[Rule, str] = {
    layout_rules.reshape: "view reshape flatten unflatten squeeze unsqueeze",
    layout_rules.permute: "transpose permute movedim swapaxes mT",
    layout_rules.getitem: "__getitem__",
    layout_rules.copy: "contiguous clone",
    feature_rules.detach: "detach",
    feature_rules.cast: "to float double half bfloat16 type_as",
    feature_rules.elementwise: (
        "add __add__ __radd__ sub __sub__ __rsub__ mul __mul__ __rmul__ multiply div __truediv__ __rtruediv__ "
        "true_divide neg __neg__ pow __pow__ square sqrt rsqrt abs exp log log1p tanh sigmoid logsigmoid softplus relu "
        "gelu silu clamp clip clamp_min clamp_max minimum maximum masked_fill where eq __eq__ ne __ne__ __and__ "
        "logical_and xlogy"
    ),
    feature_rules.along_features: "softmax log_softmax sum mean logsumexp amax argmax",
    feature_rules.normalize: "layer_norm rms_norm",
    loss_rules.gather: "gather",
    loss_rules.cross_entropy: "cross_entropy nll_loss",
}
RULES: dict[Callable[..., Any], Rule] = {func: rule for rule, names in _NAMES.items() for func in _named(names)}
# With `reduction="none"`. Their namesakes in `torch` take a number for that.
RULES |= dict.fromkeys((F.kl_div, F.mse_loss), feature_rules.elementwise)
# These are the work of `linear_rules`.
PRODUCTS = set(_named("linear matmul __matmul__"))
# These ask for a tensor's gradient, or are told of it.
WATCHING = {
    torch.autograd.grad,
    torch.autograd.backward,
    *_named("register_hook retain_grad retains_grad grad grad_fn backward"),
}

# The result of these may share its memory with their first argument.
ALIASING = {layout_rules.reshape, layout_rules.permute, layout_rules.getitem, layout_rules.copy, feature_rules.detach}
# These need no values.
METADATA = set(
    _named(
        "shape size dim ndim ndimension numel nelement __len__ stride is_contiguous dtype element_size itemsize "
        "is_floating_point is_complex get_device is_cuda is_cpu is_meta is_sparse is_nested requires_grad "
        "is_leaf __hash__"
    )
) | {Tensor.device.__get__, Tensor.layout.__get__}  # type: ignore[attr-defined]
