import copy

import peft
import pytest
import torch
from torch import nn
from transformers import TrainerCallback

from trainersmith.errors import ModelError, SettingError

import policies
import tiny
from policies import PROMPTS, logged, trainer


class WithLambda(policies.Recurrent):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(tiny.VOCAB))
        self.shift = lambda logits: logits + self.bias

    def forward(self, input_ids, attention_mask):
        return self.shift(super().forward(input_ids)["logits"])


def seeded(build):
    torch.manual_seed(0)
    return build()


def assert_reference_is(grpo, expected):
    grpo.reward_funcs[0].rows.clear()
    kl = grpo.evaluate(PROMPTS[:2])["eval_kl"]
    rows = grpo.reward_funcs[0].rows
    behind = torch.cat([policies.log_probs_alone(expected, r) - policies.log_probs_alone(grpo.model, r) for r in rows])
    assert kl == pytest.approx((behind.exp() - behind - 1).mean().item(), rel=1e-3) and kl > 1e-4


@pytest.mark.parametrize(
    "build",
    [WithLambda, tiny.lm, lambda: policies.adapted(peft.LoraConfig, init_lora_weights=False)],
    ids=["lambda", "built in memory", "trained adapter"],
)
def test_the_reference_is_the_policy_as_it_was_passed(build):
    grpo = trainer(seeded(build), beta=0.1, max_steps=2, use_bias_correction_kl=False)
    grpo.train()
    assert abs(logged(grpo, "kl")[0]) < 1e-6
    assert_reference_is(grpo, seeded(build))


def test_the_reference_can_be_called_and_leaves_the_policy_as_it_was():
    grpo, ids = trainer(seeded(WithLambda), beta=0.1), torch.tensor([[5, 6, 7]])
    grpo.train()
    trained = copy.deepcopy(grpo.model.state_dict())
    torch.testing.assert_close(grpo.ref_model(ids, None), seeded(WithLambda).eval()(ids, None))
    torch.testing.assert_close(grpo.model.state_dict(), trained, rtol=0, atol=0)


def test_a_parameter_that_is_unfrozen_later_keeps_its_initial_value_in_the_reference():
    class Unfreeze(TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            if state.global_step == 1:
                optimizer.param_groups[0]["params"].append(model.bias.requires_grad_())

    model = seeded(WithLambda)
    model.bias.requires_grad_(False)
    grpo = trainer(model, beta=0.1, max_steps=3, use_bias_correction_kl=False, arguments={"callbacks": [Unfreeze()]})
    grpo.train()
    assert model.bias.any()
    assert_reference_is(grpo, seeded(WithLambda))


@pytest.mark.parametrize("given", [False, True])
def test_sync_ref_model_mixes_the_policy_into_the_reference(given):
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.25}
    arguments = {"ref_model": tiny.lm()} if given else {}
    grpo = trainer(tiny.lm(), beta=0.1, use_bias_correction_kl=False, arguments=arguments, **settings)
    grpo.train()
    mixed, trained = tiny.lm(), grpo.model.state_dict()
    mixed.load_state_dict({name: 0.75 * value + 0.25 * trained[name] for name, value in mixed.state_dict().items()})
    assert_reference_is(grpo, mixed)


@pytest.mark.parametrize("make_reference", [copy.deepcopy, lambda model: model])
def test_a_given_reference_that_reaches_the_policy_is_refused(make_reference):
    model = WithLambda()
    with pytest.raises(ModelError, match="uses the policy's own bias"):
        trainer(model, beta=0.1, arguments={"ref_model": make_reference(model)}).train()
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_reference_without_beta_is_refused():
    with pytest.raises(SettingError, match="beta is 0"):
        trainer(tiny.lm(), arguments={"ref_model": tiny.lm()})
