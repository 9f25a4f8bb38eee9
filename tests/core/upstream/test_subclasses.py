"""Each of these fails if PyTorch changes a private name that deferred tensors rely on."""

import torch
from torch.utils.checkpoint import checkpoint

from trainersmith.core.upstream import subclasses


def test_a_custom_functions_forward_is_told_from_no_grad():
    seen = []

    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: seen.append(subclasses.in_custom_function()) or x + 1)

    Noting.apply(torch.ones(1))
    with torch.no_grad():
        assert seen == [True] and not subclasses.in_custom_function()


def test_checkpoints_and_transforms_are_told_from_other_hooks_on_saved_tensors():
    seen, x = [], torch.ones(1, requires_grad=True)

    def note(x):
        seen.append(subclasses.is_transformed())
        return x + 1

    checkpoint(note, x, use_reentrant=False)
    torch.func.vmap(note)(x)
    with torch.autograd.graph.save_on_cpu():
        note(x)
    assert seen == [True, True, False]


def test_a_tensor_without_storage_can_become_a_real_one_with_its_graph():
    class Blank(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_, **__: NotImplemented)

    leaf = torch.ones(2, requires_grad=True)
    tensor = subclasses.without_storage(Blank, (2,), leaf)
    subclasses.swap(tensor, 3 * leaf)
    tensor.sum().backward()
    assert type(tensor) is torch.Tensor and leaf.grad.tolist() == [3, 3]
