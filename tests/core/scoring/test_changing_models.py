"""No decision about a fast path outlives a change of the model."""

import peft
import pytest
import torch

from trainersmith import CausalLMTrainer

import tiny

ROWS = [[5, 6, 7, 8, 9, 10, 11], [12, 13, 14], [15, 16, 17, 18]]


def nll(model):
    rows = [torch.tensor([row]) for row in ROWS]
    return sum(model(row, labels=row).loss * (row.shape[1] - 1) for row in rows) / sum(len(row) - 1 for row in ROWS)


def evaluated():
    trainer = CausalLMTrainer(tiny.lm(), tiny.arguments(), train_dataset=ROWS, eval_dataset=ROWS)
    trainer.evaluate()
    return trainer


def test_another_attention_kernel_after_an_evaluation_gives_the_same_loss():
    trainer = evaluated()
    trainer.model.set_attn_implementation("eager")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(nll(trainer.model).item(), rel=1e-5)


def test_an_adapter_added_to_the_head_after_an_evaluation_trains():
    trainer = evaluated()
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["lm_head"]), trainer.model)
    expected = tiny.gradient_of(nll, trainer.model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
