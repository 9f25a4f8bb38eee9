"""Training on the simulated device gives the CPU's result, and its micro-batches don't make the host wait."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from transformers import TrainerCallback

import tiny
from accelerator import kernels, runs


def on_the_simulated_device():
    """For each run, how far the weights moved and which lines waited."""
    environment = os.environ | {"PYTHONPATH": tiny.PYTHONPATH}
    command = [sys.executable, "-m", "accelerator.training", "results.pt"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    return torch.load("results.pt")


def test_the_weights_move_as_on_the_cpu_and_only_the_known_runs_wait():
    results = on_the_simulated_device()
    assert {name: waits for name, (_, waits) in results.items() if waits and name in runs.NEVER_WAIT} == {}
    for name in ("even rows", "encoder-decoder"):
        assert {Path(line).name.partition(":")[0] for line in results[name][1]} == {"masking_utils.py"}
    assert results["changes its mask"][1], "The host's copy of a mask must be renewed."
    with kernels.standing_in(single_precision=True):
        for name, build in (runs.NEVER_WAIT | runs.WAIT).items():
            tiny.assert_same_gradient(results[name][0], runs.train_watched(build({})))


def test_the_filter_for_non_finite_losses_is_the_users_again_after_each_step():
    seen = []

    class Watching(TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 1

        def on_step_end(self, args, state, control, **kwargs):
            seen.append(args.logging_nan_inf_filter)

    trainer = runs.any_module({"max_steps": 2})
    trainer.add_callback(Watching())
    trainer.train()
    assert seen == [True] and trainer.args.logging_nan_inf_filter
