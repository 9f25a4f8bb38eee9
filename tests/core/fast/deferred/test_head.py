"""The chunked head, eager and compiled, against autograd on whole logits."""

import logging
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from trainersmith.core.fast.deferred import head
from trainersmith.core.fast.deferred.head import EagerKernels, LinearHead
from trainersmith.core.fast.fused import compiled_head
from trainersmith.core.fast.fused.compiled_head import CompiledKernels

import tiny

HIDDEN, VOCAB = 8, tiny.VOCAB
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
# One worker compiles each graph once.
pytestmark = pytest.mark.xdist_group("compiled_head")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(head.CHUNK_BYTES, "cpu", 4 * VOCAB * 3)
    monkeypatch.setattr(head, "ACCELERATOR_CHUNK_BYTES", 4 * VOCAB * 3)
    monkeypatch.setattr(compiled_head, "LEAST_CHUNK_BYTES", 4 * VOCAB * 3)
    monkeypatch.setattr(compiled_head, "CHUNKS_IN_MEMORY", 2**60)
    monkeypatch.setattr(compiled_head, "_UNCOMPILED", set())


def plain(linear, hidden, labels, extras):
    logits = torch.nn.functional.linear(*(each.to(linear.dtype) for each in (hidden, linear.weight, linear.bias)))
    # The third token may be ruled out, and is dropped so that no -inf reaches autograd.
    tokens = (linear.bias.isfinite() | (linear.cap is not None)).nonzero()[:, 0]
    logits, labels = logits[:, tokens].double() * linear.scale, torch.searchsorted(tokens, labels)
    logits = logits if linear.cap is None else linear.cap * torch.tanh(logits / linear.cap)
    distribution = torch.distributions.Categorical(logits=logits)
    values = {"log_probs": distribution.log_prob(labels), "logsumexp": logits.logsumexp(-1)}
    return values | {"entropy": distribution.entropy(), "is_top": logits.argmax(-1) == labels}


def assert_as_plain(
    device="cpu", rows=20, reads=("log_probs", "logsumexp", "entropy"), loss_scale=1.0, ruled_out=False, **fields
):
    fields = {"dtype": torch.float32, "kernels": CompiledKernels} | fields
    hidden, weight, bias = (torch.randn(shape, device=device) for shape in [(rows, HIDDEN), (VOCAB, HIDDEN), VOCAB])
    bias[2] = -torch.inf if ruled_out else 0
    leaves = {"hidden": hidden.requires_grad_(), "weight": weight.requires_grad_(), "bias": bias.requires_grad_()}
    linear = LinearHead(weight, bias, **fields)
    labels = torch.randint(3, VOCAB, [rows], device=device)
    labels[::2] = linear(hidden)[::2, 3:].argmax(-1) + 3
    weights = {name: torch.randn(rows, device=device) * loss_scale for name in reads}

    outcomes = []
    for statistics in LinearHead.statistics, plain:
        values = statistics(linear, hidden, labels, [*reads, "is_top"])
        gradients = torch.autograd.grad(
            sum(values[name] @ weights[name].type_as(values[name]) for name in reads), [*leaves.values()]
        )
        outcomes.append(
            ({name: values[name].float() for name in [*reads, "is_top"]}, dict(zip(leaves, gradients, strict=True)))
        )
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], rtol=1e-5, atol=1e-5)
    tiny.assert_same_gradient(outcomes[0][1], outcomes[1][1], max(1e-5, 2 * torch.finfo(linear.dtype).eps))


CASES = {
    "plain": {},
    "only log_probs": {"reads": ["log_probs"]},
    "only entropy": {"reads": ["entropy"]},
    "one row": {"rows": 1},
    "scale": {"scale": 0.4},
    "negative scale": {"scale": -2.0},
    "a token ruled out": {"ruled_out": True},
    "bf16": {"dtype": torch.bfloat16},
    "bf16 with a cap": {"dtype": torch.bfloat16, "cap": 3.0, "scale": 0.7},
    "bf16 with a cap on a token ruled out": {"dtype": torch.bfloat16, "cap": 3.0, "ruled_out": True},
    "fp16 with a scaled loss": {"dtype": torch.float16, "loss_scale": 256.0},
}


@every_device
@pytest.mark.parametrize("kernels", [EagerKernels, CompiledKernels], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_autograds(case, kernels, device):
    assert_as_plain(device, kernels=kernels, **CASES[case])
    assert compiled_head.can_compile(torch.device(device))


@every_device
def test_no_number_of_rows_temperature_or_choice_of_statistics_compiles_again(device):
    assert_as_plain(device)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in 1, 2, 7, VOCAB:
            assert_as_plain(device, rows, scale=1 / rows)
        with torch.autocast(device, torch.bfloat16, enabled=False):
            assert_as_plain(device, reads=["log_probs"])
    assert compiled_head.can_compile(torch.device(device))


@pytest.mark.parametrize("kernels", [EagerKernels, CompiledKernels], ids=["eager", "compiled"])
def test_a_second_backward_pass_is_not_misled_by_the_chunks_that_the_first_wrote_over(kernels):
    hidden, weight = torch.randn(8, HIDDEN, requires_grad=True), torch.randn(VOCAB, HIDDEN)
    total = (
        LinearHead(weight, None, torch.float32, kernels=kernels)
        .statistics(hidden, torch.arange(8), [])["log_probs"]
        .sum()
    )
    expected = weight[:8] - (hidden @ weight.T).softmax(-1) @ weight
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(total, hidden, retain_graph=True)[0], expected)


def test_weights_that_change_in_place_before_the_backward_pass_are_an_error_as_in_pytorch():
    hidden, weight = torch.randn(8, HIDDEN, requires_grad=True), torch.randn(VOCAB, HIDDEN)
    total = LinearHead(weight, None, torch.float32).statistics(hidden, torch.arange(8), [])["log_probs"].sum()
    weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_it_runs_where_compiling_is_switched_off():
    with torch.compiler.set_stance("force_eager"):
        assert_as_plain(cap=2.0)
    assert compiled_head.can_compile(torch.device("cpu"))


def test_without_a_compiler_it_says_so_once_and_runs_eagerly(monkeypatch, caplog):
    def no_compiler(graph, inputs):
        raise FileNotFoundError("g++")

    monkeypatch.setattr(compiled_head, "_compiled", cache(lambda kernel: torch.compile(kernel, backend=no_compiler)))
    with caplog.at_level(logging.WARNING, "trainersmith"):
        assert_as_plain()
        assert_as_plain()
    assert caplog.text.count("The head runs unfused, because torch.compile failed") == 1


@every_device
@pytest.mark.parametrize("cap", [None, 3.0])
def test_a_compiled_head_makes_no_wide_copy_of_a_chunk(cap, device, monkeypatch):
    rows = 4096
    monkeypatch.setitem(head.CHUNK_BYTES, "cpu", 2**30)
    monkeypatch.setattr(head, "ACCELERATOR_CHUNK_BYTES", 2**30)
    monkeypatch.setattr(compiled_head, "LEAST_CHUNK_BYTES", 2**30)
    hidden, weight = (torch.randn(n, HIDDEN, device=device).bfloat16().requires_grad_() for n in (rows, VOCAB))
    linear, labels = LinearHead(weight, None, torch.bfloat16, cap=cap), torch.randint(VOCAB, [rows], device=device)

    def step(linear):
        values = linear.statistics(hidden, labels, ["entropy"])
        (values["log_probs"] + values["entropy"]).sum().backward()

    def chunks_allocated(work, *arguments):
        """Each allocation of at least a chunk, in bytes for each logit."""
        # The first run may compile.
        for _ in range(2):
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
                work(*arguments)
        events = trace.profiler.kineto_results.events()
        return [size for event in events if (size := event.nbytes() // (rows * VOCAB)) >= 2]

    # On a CPU without bf16 arithmetic, the matrix product has a wide buffer of its own.
    product = chunks_allocated(linear.product, hidden)
    assert chunks_allocated(step, linear).count(4) > product.count(4)
    assert chunks_allocated(step, replace(linear, kernels=CompiledKernels)) == product


@pytest.mark.parametrize(("memory", "rows"), [(2**36, 2**12), (2**37, 2**13), (2**30, 2**9)])
def test_a_fused_chunk_is_a_share_of_the_devices_memory(memory, rows, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: type("GPU", (), {"total_memory": memory}))
    weight = type("OnAGpu", (torch.Tensor,), {"device": torch.device("cuda")})
    linear = LinearHead(torch.empty(2**16, 1).as_subclass(weight), None, torch.bfloat16)
    assert CompiledKernels(linear).chunks(2**15)[0] == slice(0, rows)
    assert EagerKernels(linear).chunks(2**15)[0] == slice(0, 2**11)
