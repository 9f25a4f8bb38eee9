"""What only a GPU can show. Each trainer's gradient there is compared with its own on the CPU."""

from contextlib import contextmanager

import pytest
import torch
from transformers.utils import is_flash_attn_2_available

from trainersmith import CausalLMArguments, CausalLMTrainer
from trainersmith.core.fast import packing
from trainersmith.core.scoring.scorer import Scorer

import jobs
import tiny
from accelerator import runs
from accelerator.runs import afresh
from swaps import JOBS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
every_trainer = pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
ON_GPU = {"use_cpu": False}
PRECISIONS = [("bf16", 0.1), ("fp16", 0.02)]
needs_flash = pytest.mark.skipif(not is_flash_attn_2_available(), reason="needs the flash-attn package")
needs_ampere = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs compute capability 8.0"
)
every_kernel = pytest.mark.parametrize(
    "attention", [pytest.param("sdpa", marks=needs_ampere), pytest.param("flash_attention_2", marks=needs_flash)]
)


def gradient(job, **settings):
    """GRPO gets set completions, since each device has its own random stream."""
    afresh()
    if job.is_grpo:
        trainer = job.trainer(settings | {"top_k": 1}, jobs.with_set_completions(job.trainer_class))
    else:
        trainer = job.trainer(settings)
    assert next(trainer.model.parameters()).is_cuda == (settings.get("use_cpu") is False)
    return tiny.trained_gradient(trainer)


@pytest.mark.parametrize("job", [job for job in JOBS if job.name != "TextLossTrainer"], ids=lambda job: job.name)
def test_the_gradient_is_the_cpus(job):
    tiny.assert_same_gradient(gradient(job, **ON_GPU), gradient(job), 1e-3)


@every_trainer
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_trains_evaluates_and_resumes(job, precision):
    # fp16's loss scale starts too high, and takes some steps to come down.
    settings = ON_GPU | {precision: True, "max_steps": 12, "learning_rate": 0.01, "max_grad_norm": 1.0}
    settings |= {"save_strategy": "steps", "save_steps": 9}
    whole = job.trainer(settings)
    moved = tiny.trained_gradient(whole)
    resumed = job.trainer(settings | {"output_dir": "again"})
    resumed.train("out/checkpoint-9")

    assert 0 < sum(step.abs().sum() for step in moved.values()) < torch.inf
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=1e-4)
    assert abs(whole.evaluate()["eval_loss"]) < torch.inf


@pytest.mark.parametrize(("precision", "tolerance"), PRECISIONS)
def test_the_fast_path_agrees_with_single_precision(precision, tolerance):
    def trained(**settings):
        afresh()
        args = tiny.arguments(CausalLMArguments, 3, 3, **ON_GPU, **settings)
        trainer = CausalLMTrainer(tiny.lm(), args, None, jobs.WORDS, None, tiny.tokenizer(), loss=jobs.focal)
        if trainer.accelerator.scaler is not None:
            trainer.accelerator.scaler._init_scale = 256.0
        return tiny.trained_gradient(trainer)

    tiny.assert_same_gradient(trained(**{precision: True}), trained(fast_path=False), tolerance)


def test_the_chunked_head_needs_a_fraction_of_the_logits_memory():
    model = tiny.lm(vocab_size=2**17, max_position_embeddings=1024).cuda()
    ids = torch.randint(3, 2**17, (16, 1024), device="cuda")
    results = {}
    for reason in (None, "it is the twin"):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        outputs = Scorer(reason)(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, ids)
        (outputs.log_probs + outputs.entropy).mean().backward()
        results[reason] = torch.cuda.max_memory_allocated(), {name: p.grad for name, p in model.named_parameters()}
        del outputs

    assert results[None][0] < 0.4 * ids.numel() * 2**17 * 4
    tiny.assert_same_gradient(results[None][1], results["it is the twin"][1], 1e-3)


@every_kernel
@pytest.mark.parametrize("work", runs.WORK)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), PRECISIONS)
def test_variable_length_attention_gives_what_each_row_gives(attention, work, checkpointing, precision, tolerance):
    settings = ON_GPU | {precision: True, "activation_checkpointing": checkpointing}
    report = runs.assert_as_each_row_alone(work, attention, settings, tolerance)
    assert report["varlen_attention"] and report["shared_prompt"].on == (work == "pairs")


@every_kernel
def test_grpo_shares_its_prompts_through_variable_length_attention(attention):
    report = runs.assert_grpo_as_plain(attention, ON_GPU | {"bf16": True}, 0.1)
    assert report["varlen_attention"] and report["shared_prompt"]


def test_flex_attention_gives_what_each_row_gives(monkeypatch):
    monkeypatch.setitem(packing.CALL_COST, "cuda", 2)
    report = runs.assert_as_each_row_alone("rows", "flex_attention", ON_GPU, 1e-2)
    assert "Rows of similar length run together" in report["packing"].reason


@contextmanager
def forbidding_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_flash] * (name == "FlashAttention")) for name in runs.NEVER_WAIT]
)
def test_no_micro_batch_waits_for_the_gpu(name):
    moved = runs.train_watched(runs.NEVER_WAIT[name](ON_GPU | {"bf16": True}), forbidding_waits)
    assert 0 < sum(step.abs().sum() for step in moved.values()) < torch.inf
