import copy
import os
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
from datasets import Dataset
from torch import nn
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from trainersmith import EmbedsGRPOTrainer
from trainersmith.errors import CheckpointError, ModelError, NonFiniteError

import policies
import tiny
from policies import PROMPTS, logged

SAVING = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 6, "save_strategy": "steps", "save_steps": 1}
VECTORS = [{"prompt_embeds": torch.eye(4)[: n + 1]} for n in range(4)]


def tied():
    model = policies.Recurrent()
    model.gru, model.head = nn.GRU(16, 16, batch_first=True), nn.Linear(16, tiny.VOCAB, bias=False)
    model.head.weight = model.embedding.weight
    return model


def one_layer():
    return tiny.lm(num_hidden_layers=1)


def trainer(build=one_layer, embeds=False, **settings):
    torch.manual_seed(0)
    if embeds:
        arguments = {"prompt_encoder": nn.Linear(4, 16)}
        settings |= {"cls": EmbedsGRPOTrainer, "rows": VECTORS, "arguments": arguments}
    return policies.trainer(build(), **(SAVING | {"max_completion_length": 3} | settings))


def assert_same_weights(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


# An epoch is two rounds of generation.
RUNS = {
    "later epochs": ({}, [2, 3, 5]),
    "mid-cycle": ({"num_iterations": 2, "beta": 0.1}, [1, 5]),
    "epochs that end on a short step": ({"accumulation": 3, "steps_per_generation": 1, "num_iterations": 2}, [2, 3]),
    "tied plain module": ({"build": tied, "steps_per_generation": 2, "per_device_train_batch_size": 4}, [5]),
    "lora": ({"build": lambda: policies.adapted(peft.LoraConfig), "beta": 0.1}, [3]),
    "moving reference": ({"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 2}, [3]),
    "stream": ({"rows": Dataset.from_dict({"prompt": PROMPTS * 3}).to_iterable_dataset(), "num_iterations": 2}, [3]),
    "embeds": (
        {"embeds": True, "build": lambda: one_layer().requires_grad_(False), "num_iterations": 2, "beta": 0.1},
        [5],
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_ends_with_the_same_weights(name):
    settings, steps = RUNS[name]
    whole = trainer(**settings)
    whole.train()
    for step in steps:
        resumed = trainer(output_dir=f"resumed-{step}", save_strategy="no", **settings)
        resumed.train(resume_from_checkpoint=f"out/checkpoint-{step}")
        assert_same_weights(resumed, whole)


def test_the_reference_is_restored_when_the_model_passed_is_the_trained_one():
    whole = trainer(beta=0.5, max_steps=3)
    whole.train()
    resumed = trainer(
        lambda: AutoModelForCausalLM.from_pretrained("out/checkpoint-2"), beta=0.5, max_steps=3, output_dir="again"
    )
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    assert_same_weights(resumed, whole)
    assert len({path.stat().st_ino for path in Path("out").glob("*/reference.safetensors")}) == 1


def test_a_checkpoint_of_trl_resumes_with_a_warning_for_what_it_lacks(caplog):
    one_layer().save_pretrained("initial")
    settings = {"num_iterations": 2, "beta": 0.1, "max_steps": 2, "rows": Dataset.from_dict({"prompt": PROMPTS})}
    trainer(lambda: "initial", cls=GRPOTrainer, config_class=GRPOConfig, **settings).train()
    resumed = trainer(output_dir="resumed", **settings)
    resumed.train(resume_from_checkpoint="out/checkpoint-1")
    assert resumed.state.global_step == 2
    assert "middle of a generation cycle" in caplog.text and "holds no reference" in caplog.text


def test_a_broken_checkpoint_is_passed_over_or_named():
    whole = trainer(num_iterations=2, max_steps=4)
    whole.train()
    shutil.rmtree("out/checkpoint-4")
    os.truncate("out/checkpoint-3/generation_cycle_0.pt", 100)
    with pytest.raises(CheckpointError, match="generation_cycle_0"):
        trainer(num_iterations=2, max_steps=4).train(resume_from_checkpoint="out/checkpoint-3")
    resumed = trainer(num_iterations=2, max_steps=4)
    resumed.train(resume_from_checkpoint=True)
    assert_same_weights(resumed, whole)


def test_sigterm_during_generation_resumes_exactly():
    def terminating(trainer_state, **kwargs):
        if trainer_state.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return policies.Reward()(trainer_state=trainer_state, **kwargs)

    settings = {"num_iterations": 2, "save_strategy": "no", "enable_jit_checkpoint": True}
    handler = signal.getsignal(signal.SIGTERM)
    try:
        whole = trainer(**settings)
        whole.train()
        stopped = trainer(arguments={"reward_funcs": terminating}, **settings)
        stopped.train()
        resumed = trainer(**settings)
        resumed.train(resume_from_checkpoint=True)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert stopped.state.global_step == 3
    assert_same_weights(resumed, whole)


def test_the_best_model_is_loaded_at_the_end():
    class Keep(TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            kept[state.global_step] = copy.deepcopy(model.state_dict())

    kept, best = {}, {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    arguments = {"eval_dataset": PROMPTS[:2], "callbacks": [Keep()]}
    grpo = trainer(tied, max_steps=2, eval_strategy="steps", arguments=arguments, **best)
    grpo.train()
    torch.testing.assert_close(grpo.model.state_dict(), kept[1], rtol=0, atol=0)


class NanGradient(policies.Recurrent):
    def __init__(self, passes):
        super().__init__()
        self.passes, self.count = passes, 0

    def forward(self, input_ids, attention_mask):
        logits = super().forward(input_ids)["logits"]
        self.count += logits.requires_grad
        if logits.requires_grad and self.count in self.passes:
            logits.register_hook(lambda gradient: gradient * torch.nan)
        return logits


def test_a_step_with_a_nan_gradient_is_skipped_and_several_stop_the_run():
    grpo = trainer(lambda: NanGradient({2}), max_steps=3, save_strategy="no")
    grpo.train()
    assert logged(grpo, "skipped_steps")[-1] == 1
    assert all(parameter.isfinite().all() for parameter in grpo.model.parameters())
    with pytest.raises(NonFiniteError):
        trainer(lambda: NanGradient({1, 2}), max_skipped_steps=2, save_strategy="no").train()


def test_mistakes_in_the_policy_are_named(caplog):
    model = policies.Recurrent()
    model.layers = [nn.Linear(2, 2)]
    with pytest.raises(ModelError, match="layers"):
        policies.trainer(model).train()
    with pytest.raises(ModelError, match="trainable"):
        policies.trainer(tiny.lm().requires_grad_(False)).train()
    model.layers = nn.ModuleList(model.layers)
    policies.trainer(model).train()
    assert "no gradient" in caplog.text and "layers.0.weight" in caplog.text


def test_a_frozen_encoders_statistics_do_not_drift():
    encoder = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(4), nn.Linear(4, 16), nn.Unflatten(0, (-1, 1)))
    encoder[1].requires_grad_(False)
    rows = [{"prompt_embeds": vector} for vector in torch.eye(4)]
    policies.trainer(tiny.lm(), EmbedsGRPOTrainer, rows, arguments={"prompt_encoder": encoder}).train()
    assert encoder[1].num_batches_tracked == 0
