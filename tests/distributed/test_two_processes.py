"""Two CPU processes on 127.0.0.1 against one. Each engine is launched once, and runs all the jobs that are selected."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import jobs
import tiny

HERE = Path(__file__).parent
LANGUAGE = [
    "own_loss",
    "causal_lm",
    "causal_lm_tied",
    "causal_lm_prefixes",
    "causal_lm_step_term",
    "wrapped_lm",
    "class_weighted_lm",
    "several_sets",
    "embeds",
    "embeds_slots",
    "grpo",
    "grpo_own_loss",
    "grpo_logits",
    "grpo_skipped_rows",
    "embeds_grpo",
]
ON_ZERO = ["loss", "nan_on_one_process", "autoencoder", "pictures", "grpo_pictures", *LANGUAGE]
ON_DDP = [
    "stream",
    "compiled",
    "causal_lm_compiled",
    "sparse_autoencoder",
    "table_autoencoder",
    "series_autoencoder",
    "activations",
    "encoder_decoder",
    "preferences",
    "grpo_dynamic",
    *ON_ZERO,
]
JOBS = {
    "ddp": [*ON_DDP, "learned_loss", "contrastive", "step_term_reads_the_model", "adversarial", "mean_teacher"],
    "zero2": [*ON_ZERO, "mean_teacher"],
    "zero3": ON_ZERO,
    "fsdp2": [*LANGUAGE, "causal_lm_learned_loss"],
}
# Two processes draw other random numbers than one, so these are only resumed.
RANDOM = ["sigterm_on_one_process", "noisy_vae", "quantized_autoencoder", "text_loss", "sampled_grpo"]
RANDOM_ON_DDP = ["contrastive_dropout", "adversarial_batch_norm", "batch_top_k"]
WRAPPERS = {
    "ddp": ["DistributedDataParallel", 2],
    "zero2": ["DeepSpeedEngine", 2, 2],
    "zero3": ["DeepSpeedEngine", 2, 3],
    "fsdp2": ["FSDP2", 2],
}


def cases(table):
    pairs = [
        pytest.param(engine, job, marks=[pytest.mark.xdist_group(engine), *[pytest.mark.engines] * (engine != "ddp")])
        for engine, names in table.items()
        for job in names
    ]
    return pytest.mark.parametrize(("engine", "job"), pairs)


def launch(engine, names, folder):
    for tied in True, False:
        jobs.new_lm(tied).save_pretrained(folder / f"lm-tied-{tied}")
    tiny.lm("gpt2").save_pretrained(folder / "gpt2-tiny")
    for name in "llava", "qwen2_vl":
        jobs.vision_model(jobs.new_lm, name).save_pretrained(folder / name)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", HERE / "worker.py", engine, *names]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONPATH": tiny.PYTHONPATH,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with (folder / "log.txt").open("w") as log:
        launcher = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            launcher.wait(timeout=1200)
        except subprocess.TimeoutExpired:
            print("Timed out.", file=log)
        finally:
            # Unlike SIGKILL, this lets torchrun end its workers.
            launcher.terminate()
            launcher.wait()
    (folder / names[0]).mkdir(exist_ok=True)
    for name in names:
        if (folder / name).exists():
            shutil.copy(folder / "log.txt", folder / name)


@pytest.fixture
def two(engine, job, request, tmp_path_factory):
    """The folder of the job on two processes, and the result from each."""
    folder = tmp_path_factory.getbasetemp() / engine
    folder.mkdir(exist_ok=True)
    if not (folder / job).exists():
        selected = [item.callspec.params for item in request.session.items if "two" in item.fixturenames]
        names = dict.fromkeys([job, *(case["job"] for case in selected if case["engine"] == engine)])
        launch(engine, [name for name in names if not (folder / name).exists()], folder)
    results = [pickle.loads(file.read_bytes()) for file in sorted((folder / job).glob("result-*"))]
    if len(results) < 2:
        pytest.fail((folder / job / "log.txt").read_text()[-20_000:], pytrace=False)
    return folder / job, results


@cases(JOBS)
def test_two_processes_train_and_evaluate_like_one(engine, job, two):
    folder, results = two
    getattr(jobs, job)(jobs.new_lm).save_model("start")
    expected = jobs.run(getattr(jobs, job), "one", resumes=False, save_strategy="no")
    start = jobs.weights_in("start")

    def change(folder):
        weights = jobs.weights_in(folder)
        return {name: (weights[name] - value).float() for name, value in start.items()}

    tiny.assert_same_gradient(change(folder / "trained"), change("one/trained"), tolerance=1e-3)
    for result in results:
        assert result["engine"] == WRAPPERS[engine]
        assert result["metrics"] == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-6)
        for log, expected_log in zip(result["logs"], expected["logs"], strict=True):
            # The first three depend on the micro-batches, and DeepSpeed reports a skipped step's norm as infinite.
            left_out = dict.fromkeys(["kl", "entropy", "tokens_saved", *["grad_norm"] * ("skipped_steps" in log)], 0)
            assert log | left_out == pytest.approx(expected_log | left_out, rel=1e-3, abs=1e-6, nan_ok=True)
        if job in ("causal_lm_tied", "grpo"):
            assert result["fast paths"] == expected["fast paths"]
        if "predictions" in expected:
            np.testing.assert_allclose(result["predictions"], expected["predictions"], atol=1e-5)


@cases({engine: [*JOBS[engine], *RANDOM, *RANDOM_ON_DDP * (engine == "ddp")] for engine in ("ddp", "zero2", "zero3")})
def test_two_processes_resume_to_the_same_bits(engine, job, two):
    folder, results = two
    torch.testing.assert_close(jobs.weights_in(folder / "resumed"), jobs.weights_in(folder / "trained"), rtol=0, atol=0)
    if job == "sigterm_on_one_process":
        assert [result["stopped_at"] for result in results] == [3, 3]


@cases({engine: ["half_precision"] for engine in ("ddp", "fsdp2")})
def test_half_precision_weights_end_where_their_gradients_take_single_precision_ones(engine, job, two):
    for start, gradients, ends in two[1]:
        weights = [each.float() for each in start]
        optimizer = torch.optim.AdamW(weights, weight_decay=0)
        for step, of_step in enumerate(gradients):
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / 4)
            for weight, gradient in zip(weights, of_step, strict=True):
                weight.grad = gradient.float()
            optimizer.step()
        assert len(gradients) == 4 and len(ends) == (2 if engine == "ddp" else 1)
        torch.testing.assert_close(ends, [[each.bfloat16() for each in weights]] * len(ends), rtol=0, atol=0)


@cases({"fsdp2": ["half_precision_checkpoints"]})
def test_under_accelerates_fsdp_half_precision_resumes_exactly_and_in_both_directions(engine, job, two):
    ours = "CausalLMTrainer"
    for ends in two[1][0]:
        torch.testing.assert_close(ends[ours, ours], ends[ours, None], rtol=0, atol=0)
        for first, second in ("Trainer", ours), (ours, "Trainer"):
            torch.testing.assert_close(ends[second, first][0], ends[first, None][0], rtol=0.02, atol=1e-3)
        # The last norm's weights are 1.0, which only their copies can leave by so little.
        weights, copies = ends[ours, "Trainer"]
        assert (weights[-2] == 1).all() and 0 < (copies[-1] - 1).abs().max() < 1e-3


@cases({engine: ["refused_losses"] for engine in ("zero2", "zero3", "fsdp2")})
def test_what_an_engine_cannot_train_exactly_is_refused_when_the_trainer_is_built(engine, job, two):
    causes = {
        "zero2": {"learned_loss": "DeepSpeed clips", "adversarial": "DeepSpeed clips"},
        "zero3": {"learned_loss": "DeepSpeed clips", "adversarial": "DeepSpeed clips", "ema": "only a shard"},
        "fsdp2": {"adversarial": "adaptive_weight=False", "ema": "only a shard"},
    }[engine]
    for messages in two[1]:
        assert messages.keys() == causes.keys()
        assert all(cause in messages[name] for name, cause in causes.items())


@cases({"ddp": ["two_means"]})
def test_rows_that_are_uneven_between_processes_stop_a_loss_of_two_means(engine, job, two):
    assert all("set loss_reduction" in message for message in two[1])


@cases({"fsdp2": ["refusals"]})
def test_what_sharding_at_load_cannot_do_is_refused_and_the_remedy_works(engine, job, two):
    expected = jobs.embeds(lambda: tiny.lm("gpt2"), save_strategy="no").train().training_loss
    assert two[1] == pytest.approx([expected, expected], rel=1e-4)
