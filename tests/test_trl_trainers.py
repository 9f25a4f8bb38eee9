"""Each of TRL's trainers, on top of our base class and on top of its own."""

import importlib
import re
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from trainersmith import CausalLMTrainer, CustomGRPOTrainer, LossTrainer

import jobs
import tiny

WORDS = jobs.WORDS[:8]
OTHERS = WORDS[3:] + WORDS[:3]
COMPLETIONS = {"prompt": WORDS, "completion": OTHERS}
PAIRS = {"prompt": WORDS, "chosen": OTHERS, "rejected": OTHERS[::-1]}
# Prompts of one length, because with left padding our GRPO trainer corrects TRL's positions.
PROMPTS = {"prompt": [word.ljust(5, "x")[:5] for word in WORDS]}
CHATS = {
    "messages": [
        [{"role": "user", "content": word}, {"role": "assistant", "content": other}]
        for word, other in zip(WORDS, OTHERS, strict=True)
    ]
}
GROUPS = {"num_generations": 2, "max_completion_length": 4}
# Our GRPO trainer takes the mean over the whole set, and TRL a mean of the batches' means.
ONE_BATCH = {"per_device_eval_batch_size": 16}
HINTED = PROMPTS | {"privileged_context": WORDS}


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def by_name(model, folder):
    """Some trainers load a model's config, its tokenizer or a copy of it by its name."""
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def other_lm():
    return by_name(tiny.lm(initializer_range=0.2), "other")


def rewarded():
    return {"reward_funcs": reward}


def referred():
    return {"ref_model": other_lm()}


def taught():
    return {"teacher_model": other_lm()}


def scorer():
    torch.manual_seed(0)
    return {"model": AutoModelForSequenceClassification.from_config(tiny.lm_config(num_labels=1))}


# For each trainer: its module, its rows, its arguments and its settings.
TRAINERS = {
    "SFT": ("trl", COMPLETIONS, dict, {}),
    "DPO": ("trl", PAIRS, referred, {}),
    "KTO": ("trl", COMPLETIONS | {"label": [True, False] * 4}, referred, {}),
    "Reward": ("trl", PAIRS, scorer, {}),
    "RLOO": ("trl", PROMPTS, rewarded, GROUPS | {"beta": 0.0}),
    "GRPO": ("trl", PROMPTS, rewarded, GROUPS | ONE_BATCH),
    "Distillation": ("trl", PROMPTS, taught, {"max_completion_length": 4}),
    "CPO": ("trl.experimental.cpo", PAIRS, dict, {}),
    "ORPO": ("trl.experimental.orpo", PAIRS, dict, {}),
    "GKD": ("trl.experimental.gkd", CHATS, taught, {"max_new_tokens": 4}),
    "GOLD": ("trl.experimental.gold", CHATS, taught, {"max_completion_length": 4}),
    "GMPO": ("trl.experimental.gmpo", PROMPTS, rewarded, GROUPS | ONE_BATCH),
    "IWOPD": ("trl.experimental.iw_opd", CHATS, taught, {"max_completion_length": 4}),
    "OnlineDPO": ("trl.experimental.online_dpo", PROMPTS, lambda: rewarded() | referred(), {"max_new_tokens": 4}),
    "SDFT": ("trl.experimental.sdft", HINTED, dict, GROUPS | {"distillation_topk": 5}),
    "SDPO": ("trl.experimental.sdpo", HINTED, rewarded, GROUPS),
}
NEED_A_SERVER = {"AsyncGRPO", "HarnessAsyncGRPO", "AsyncDistillation", "ServerDistillation"}


def run(name, base=None):
    """The weights' change over two steps of two micro-batches, the logged losses, an evaluation, and the trainer."""
    place, columns, arguments, settings = TRAINERS[name]
    cls, config = (getattr(importlib.import_module(place), name + kind) for kind in ("Trainer", "Config"))
    if base is not None:
        cls = base if issubclass(base, cls) else type(cls.__name__, (cls, base), {})
    args = tiny.arguments(config, 2, 2, max_steps=2, learning_rate=0.1, **{"per_device_eval_batch_size": 2} | settings)
    rows = Dataset.from_dict(columns)
    model, tokenizer = by_name(tiny.lm(), "model"), tiny.tokenizer()
    if name == "GOLD":  # It takes only byte-level tokenizers.
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    given = {"model": model, "train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer}
    trainer = cls(args=args, **given | arguments())
    change = tiny.trained_gradient(trainer)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    torch.manual_seed(0)
    return change, losses, trainer.evaluate() if name != "OnlineDPO" else {}, trainer


@pytest.fixture(autouse=True)
def without_trls_notice(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


def test_every_trainer_that_trl_ships_is_listed():
    sources = "".join(file.read_text(encoding="utf-8") for file in Path(trl.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"^class ([A-Z]\w*)Trainer\(", sources, re.MULTILINE)) == TRAINERS.keys() | NEED_A_SERVER


@pytest.mark.parametrize("name", TRAINERS)
def test_it_trains_and_evaluates_as_on_its_own_base(name):
    change, losses, figures, _ = run(name)
    bases = [CustomGRPOTrainer] if name in ("GRPO", "GMPO") else [LossTrainer, CausalLMTrainer]
    for base in bases[:1] if name == "Reward" else bases:
        our_change, our_losses, our_figures, _ = run(name, base)
        tiny.assert_same_gradient(our_change, change, 1e-3)
        assert our_losses == pytest.approx(losses, rel=1e-3, abs=1e-6)
        for figure in figures.keys() - {"eval_runtime", "eval_samples_per_second", "eval_steps_per_second"}:
            if "time" not in figure:
                assert our_figures[figure] == pytest.approx(figures[figure], rel=1e-3, abs=1e-6, nan_ok=True), figure


def test_the_reward_trainers_calls_of_the_model_leave_out_the_padding():
    assert run("Reward", LossTrainer)[-1].fast_path_report()["packing"].on
