"""Weights in half precision keep every update."""

import peft
import pytest
import torch
from torch import nn
from transformers import Trainer, TrainerCallback

from trainersmith import CausalLMTrainer, LossArguments, LossTrainer

import jobs
import policies
import tiny

ROWS = [{"x": torch.ones(1)}] * 8


class Ones(nn.Module):
    """Each weight has the gradient 1."""

    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4, dtype=dtype))

    def forward(self, x, batch=None):
        return {"loss": self.weight.sum().float()}


def trainer(model, cls=LossTrainer, given=(), **settings):
    settings = {"optim": "adamw_torch", "learning_rate": 1e-4, "max_steps": 200, "logging_steps": 500} | settings
    return cls(model, tiny.arguments(LossArguments, **settings), None, ROWS, **dict(given))


def trained(model, **settings):
    trainer(model, **settings).train()
    return model.weight.detach()


def test_small_updates_add_up_where_trainer_loses_them():
    assert (trained(Ones(), cls=Trainer) == 1).all() and (trained(Ones(), master_weights=False) == 1).all()
    assert (trained(Ones()) == torch.tensor(0.98).bfloat16()).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "optim", ["adamw_torch_fused", "sgd", "adafactor", "adagrad", "rmsprop", "schedule_free_adamw"]
)
def test_each_optimizer_ends_where_it_does_in_single_precision(optim, dtype):
    settings = {"optim": optim, "max_steps": 40, "learning_rate": 4e-4, "weight_decay": 0.1}
    expected = trained(Ones(torch.float32), **settings).to(dtype)
    assert torch.equal(trained(Ones(dtype), **settings), expected) and (expected < 1).all()


def test_the_users_optimizer_and_a_losss_parameters_keep_their_updates_too():
    class Loss(Ones):
        def forward(self, outputs, batch):
            return outputs["loss"] + self.weight.sum()

    model, loss = Ones(), Loss()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    trainer(model, given={"optimizers": (optimizer, None), "loss": loss}, max_steps=20).train()
    assert all((each.weight == torch.tensor(0.98).bfloat16()).all() for each in (model, loss))
    assert optimizer.param_groups[0]["params"][0] is model.weight


def test_a_weight_that_a_callback_sets_goes_on_from_there():
    class Halve(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 10:
                model.weight.data.fill_(0.5)

    weight = trained(Ones(), given={"callbacks": [Halve()]}, max_steps=30, learning_rate=1e-3)
    assert (weight == torch.tensor(0.48).bfloat16()).all()


def language_model(cls=CausalLMTrainer, **settings):
    rows = [{"input_ids": [3 + row, 9, 5, 7], "labels": [3 + row, 9, 5, 7]} for row in range(8)]
    args = jobs.arguments(learning_rate=3e-4, adam_epsilon=1e-8, **settings)
    return cls(tiny.lm().bfloat16(), args, train_dataset=rows)


@pytest.mark.parametrize("optim", ["adamw_torch", "schedule_free_adamw"])
def test_a_run_resumes_exactly(optim):
    (whole := language_model(optim=optim)).train()
    (resumed := language_model(optim=optim, output_dir="resumed")).train("out/checkpoint-2")
    for states in (
        [each.model.state_dict() for each in (resumed, whole)],
        [each.optimizer.state_dict()["state"] for each in (resumed, whole)],
    ):
        torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("order", [(Trainer, CausalLMTrainer), (CausalLMTrainer, Trainer)])
def test_checkpoints_open_in_both_directions(order):
    language_model(order[0]).train()
    (resumed := language_model(order[1], output_dir="resumed")).train("out/checkpoint-2")
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {4}


def test_an_adapter_in_half_precision_keeps_its_updates_under_grpo():
    model = policies.adapted(peft.LoraConfig, init_lora_weights=False).bfloat16()
    start = {name: each.detach().float() for name, each in model.named_parameters() if each.requires_grad}
    (grpo := policies.trainer(model, optim="adamw_torch", learning_rate=1e-6)).train()
    for name, before in start.items():
        change = grpo.optimizer.state[model.get_parameter(name)]["master_weight"] - before
        assert change.abs().median().item() == pytest.approx(1e-6, rel=0.05)


def test_training_goes_on_after_a_step_that_failed():
    class Failing(torch.optim.SGD):
        fails = True

        def step(self, closure=None):
            if self.fails:
                self.fails = False
                raise KeyboardInterrupt
            return super().step(closure)

    model = Ones()
    own = trainer(model, given={"optimizers": (Failing(model.parameters(), lr=1e-3), None)}, max_steps=20)
    with pytest.raises(KeyboardInterrupt):
        own.train()
    model.zero_grad()
    own.train()
    assert (model.weight == torch.tensor(0.98).bfloat16()).all()
