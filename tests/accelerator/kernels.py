"""Plain stand-ins for the attention kernels that only a GPU has. Each refuses what the real one refuses."""

import itertools
from contextlib import contextmanager

import pytest
import torch
from torch.nn.attention import flex_attention
from transformers import modeling_flash_attention_utils as flash
from transformers.integrations import flex_attention as flex

from trainersmith.core.fast.fused import compiled_head, varlen


def weights(q, k, scale):
    """One segment's attention `(heads, queries, keys)`, in which the last query sees every key."""
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


def segments(q, k, v, starts_q, starts_k, most_q, most_k):
    """For each segment, its places among the queries and the keys, and its tensors with the shared heads repeated."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in varlen.VARLEN_DTYPES
    assert q.shape[-1] == k.shape[-1] == v.shape[-1] and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert starts_q.dtype == starts_k.dtype == torch.int32 and (starts_q[-1], starts_k[-1]) == (len(q), len(k))
    assert starts_q.diff().max() <= most_q and starts_k.diff().max() <= most_k
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    bounds = (itertools.starmap(slice, itertools.pairwise(each.tolist())) for each in (starts_q, starts_k))
    for own, seen in zip(*bounds, strict=True):
        yield own, seen, q[own].float(), k[seen].float(), v[seen].float()


def attend(q, k, v, *layout, scale):
    with torch.autocast("cpu", enabled=False):
        scale = scale or q.shape[-1] ** -0.5
        parts = [torch.einsum("hqk,khd->qhd", weights(a, b, scale), c) for _, _, a, b, c in segments(q, k, v, *layout)]
        return torch.cat(parts).to(q.dtype)


def gradients(grad, q, k, v, *layout, scale):
    """Written out, since autograd records nothing inside a kernel."""
    scale = scale or q.shape[-1] ** -0.5
    dq, dk, dv = (torch.zeros(len(each), *q.shape[1:]) for each in (q, k, v))
    for own, seen, a, b, c in segments(q, k, v, *layout):
        p, dp = weights(a, b, scale), torch.einsum("qhd,khd->hqk", grad[own].float(), c)
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * scale
        dq[own], dk[seen] = torch.einsum("hqk,khd->qhd", ds, b), torch.einsum("hqk,qhd->khd", ds, a)
        dv[seen] = torch.einsum("hqk,qhd->khd", p, grad[own].float())
    return dq.to(q.dtype), *(each.unflatten(1, (k.shape[1], -1)).sum(2).to(q.dtype) for each in (dk, dv))


@contextmanager
def standing_in(single_precision=False):
    """Yields the shapes of the queries and the keys of each call of a variable-length kernel.

    Args:
        single_precision: Whether the kernels take that too, so that a test can tell a fault from rounding.
    """
    calls = []

    def forward(q, k, v, starts_q, starts_k, most_q, most_k, dropout, causal, debug, scale=None, **window):
        assert causal and q.shape[-1] % 8 == 0
        calls.append((q.shape, k.shape))
        output = attend(q, k, v, starts_q, starts_k, most_q, most_k, scale=scale)
        return output, torch.zeros(q.shape[1], len(q)), *(torch.empty(0) for _ in range(3))

    def backward(grad, q, k, v, output, logsumexp, starts_q, starts_k, most_q, most_k, *_, scale=None, **window):
        return gradients(grad, q, k, v, starts_q, starts_k, most_q, most_k, scale=scale)

    def flash_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal):
        layout, window = (cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)), (-1, 0 if causal else -1)
        return varlen.varlen_attn(q, k, v, *layout, scale=softmax_scale, window_size=window, enable_gqa=True)

    def flash_rows(q, k, v, softmax_scale, causal):
        starts = [torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * each.shape[1] for each in (q, k)]
        flat = (each.flatten(0, 1) for each in (q, k, v))
        return flash_varlen(*flat, *starts, q.shape[1], k.shape[1], softmax_scale, causal).view(q.shape)

    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        patch.setattr(varlen, "VARLEN_DEVICES", dict.fromkeys(("cpu", "sim"), lambda params: True))
        if single_precision:
            patch.setattr(varlen, "VARLEN_DTYPES", {*varlen.VARLEN_DTYPES, torch.float32})
        patch.setattr(compiled_head, "_UNCOMPILED", {"cpu", "sim"})  # Compiling takes long, and is tested elsewhere.
        functions = flash_rows, flash_varlen, None, flash._pad_input, flash._unpad_input
        patch.setattr(flash, "_lazy_imports", lambda *args, **kwargs: functions)
        patch.setattr(flash, "_loaded_implementation", None)
        yield calls


@contextmanager
def uncompiled_flex_attention():
    """torch's own reference for the kernel, which unlike the compiled one has a backward pass on a CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex_attention, "_validate_device", lambda *args: None)
        patch.setattr(flex.WrappedFlexAttention, "__call__", lambda self: flex_attention.flex_attention)
        patch.setattr(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
        patch.setattr(torch, "compile", lambda function, **options: function)
        yield
