import functools
import os
import signal

import pytest
import torch

from trainersmith.errors import SettingError

import faulty


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(faulty.rows(10))


EVALUATED = {"eval_data": faulty.rows(4), "eval_strategy": "epoch"}
JOBS = {
    "dropout and warm-up": {},
    "a random collator": {"collator": faulty.noisy_collator},
    "a short last step": {"collator": faulty.noisy_collator, "accumulation": 2},
    "evaluation after each epoch": {"collator": faulty.noisy_collator, **EVALUATED},
    "a rate that follows evaluation": {
        **EVALUATED,
        "accumulation": 2,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "mode": "max"},
        "metric_for_best_model": "loss",
    },
    "an order from the global generator": {"accelerator_config": {"use_seedable_sampler": False}},
    "a stream that starts over": {"data": Stream(), "collator": faulty.noisy_collator, "accumulation": 2},
    "randomness in workers": {"collator": faulty.noisy_collator, "dataloader_num_workers": 2, "save_steps": 3},
}
BASE = {"data": faulty.rows(10), "lr_scheduler_type": "linear", "warmup_steps": 3, "max_steps": 7}


@pytest.mark.parametrize("name", JOBS)
def test_every_checkpoint_resumes_to_the_same_bits(name):
    job = BASE | {"save_strategy": "steps", "save_steps": 1} | JOBS[name]
    whole = faulty.trained(**job)
    for folder in sorted(os.listdir("out")):
        resumed = faulty.trained(**job | {"save_strategy": "no"}, output_dir="again", resume=f"out/{folder}")
        assert resumed.state.global_step == 7, folder
        faulty.assert_identical(resumed, whole)


@pytest.mark.parametrize("data", [faulty.rows(6), Stream()], ids=["rows", "stream"])
def test_a_checkpoint_from_an_epochs_end_resumes_to_the_same_bits(data):
    job = BASE | EVALUATED | {"data": data, "collator": faulty.noisy_collator, "save_strategy": "epoch"}
    whole = faulty.trained(**job)
    faulty.assert_identical(faulty.trained(**job, resume=f"out/{min(os.listdir('out'))}"), whole)


def test_a_resumed_runs_own_checkpoint_resumes_too():
    job = BASE | {"collator": faulty.noisy_collator, "save_strategy": "steps", "save_steps": 1}
    whole = faulty.trained(**job)
    faulty.trained(**job, output_dir="again", resume="out/checkpoint-1")
    faulty.assert_identical(faulty.trained(**job, output_dir="third", resume="again/checkpoint-3"), whole)


def test_another_batch_size_draws_a_warning(caplog):
    faulty.trained(**BASE, save_strategy="steps", save_steps=6)
    faulty.trained(**BASE, rows=5, resume="out/checkpoint-6")
    assert "won't continue exactly" in caplog.text


PREEMPTIBLE = BASE | EVALUATED | {"collator": faulty.noisy_collator, "accumulation": 2, "save_strategy": "epoch"}
PREEMPTIBLE |= {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 1}


@functools.cache
def uninterrupted():
    return faulty.trained(**PREEMPTIBLE, output_dir="whole")


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("event", "step"),
    [
        ("on_train_begin", 0),
        ("on_step_begin", 1),
        ("on_substep_end", 1),
        ("on_pre_optimizer_step", 1),
        ("on_optimizer_step", 2),
        ("on_step_end", 3),
        ("on_epoch_end", 3),
        ("on_evaluate", 3),
        ("on_save", 3),
        ("on_epoch_begin", 3),
    ],
)
def test_sigterm_at_any_point_resumes_exactly(event, step):
    job, whole = PREEMPTIBLE, uninterrupted()
    handler = signal.getsignal(signal.SIGTERM)
    stopped = faulty.trained(**job, enable_jit_checkpoint=True, callbacks=[faulty.on(event, step, terminate)])
    assert stopped.state.global_step in (step, step + 1)
    assert f"checkpoint-{stopped.state.global_step}" in os.listdir("out")
    assert signal.getsignal(signal.SIGTERM) == handler
    resumed = faulty.trained(**job, resume=True)
    faulty.assert_identical(resumed, whole)
    assert evaluations(resumed) == evaluations(whole)


def evaluations(trainer):
    return [(log["step"], log["eval_loss"]) for log in trainer.state.log_history if "eval_loss" in log]


def test_a_jit_checkpoint_without_the_optimizer_is_refused():
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SettingError, match="Unset save_only_model"):
        faulty.trainer(enable_jit_checkpoint=True, save_only_model=True)
    assert signal.getsignal(signal.SIGTERM) == handler
