"""GRPO with advantages, a loss or metrics of the user's own."""

import numpy as np
import pytest
import torch
from torch import nn

from trainersmith import CustomGRPOTrainer, StepTerm, Term
from trainersmith.errors import LossError, SettingError

import policies
import tiny
from policies import PROMPTS, log_probs_alone, logged, trainer
from swaps import JOBS

SPLITS = pytest.mark.parametrize("split", [{"rows": 8}, {"rows": 2, "accumulation": 4}], ids=["8x1", "2x4"])
ROWS = [{"prompt": prompt, "bonus": float(number)} for number, prompt in enumerate(PROMPTS)]


def grpo(cls=CustomGRPOTrainer, split=(), model=None, arguments=None, **settings):
    split = dict(split)
    return trainer(
        model or tiny.lm(),
        cls,
        ROWS,
        arguments=arguments,
        per_device_train_batch_size=split.pop("rows", 8),
        **split,
        **settings,
    )


def sampled(grpo):
    return grpo.reward_funcs[0].rows


def token_mean(model, rows, formula):
    return torch.cat([formula(log_probs_alone(model, row), place) for place, row in enumerate(rows)]).mean()


# ---- Advantages ----


class LeaveOneOut(CustomGRPOTrainer):
    def compute_advantages(self, rewards, batch):
        bonus = torch.tensor(batch["bonus"]).view_as(rewards)
        return rewards - (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1) + bonus


@SPLITS
def test_advantages_of_ones_own_weigh_each_completion(split):
    gradient = tiny.trained_gradient(own := grpo(LeaveOneOut, split, reward_weights=[2.0]))
    rows = sampled(own)

    def advantage(place):
        others = [row["reward"] for other, row in enumerate(rows) if other // 4 == place // 4 and other != place]
        return 2 * (rows[place]["reward"] - np.mean(others)) + rows[place]["bonus"]

    expected = tiny.gradient_of(
        lambda model: token_mean(model, rows, lambda lp, place: -advantage(place) * lp), tiny.lm()
    )
    tiny.assert_same_gradient(gradient, expected)
    assert list(own._logs["advantages"]) == pytest.approx([advantage(place) for place in range(8)], abs=1e-5)


@SPLITS
@pytest.mark.parametrize("settings", [{}, {"top_entropy_quantile": 0.9999}], ids=["regrouped", "as TRL cuts them"])
def test_advantages_may_be_per_token(split, settings):
    class Discounted(CustomGRPOTrainer):
        def compute_advantages(self, rewards, batch):
            return rewards[..., None] * 0.5 ** torch.arange(batch["completion_mask"].shape[1])

        def get_high_entropy_mask(self, entropies, mask, threshold):
            return mask

    gradient = tiny.trained_gradient(own := grpo(Discounted, split, **settings))

    def formula(log_probs, place):
        return -sampled(own)[place]["reward"] * 0.5 ** torch.arange(len(log_probs)) * log_probs

    tiny.assert_same_gradient(
        gradient, tiny.gradient_of(lambda model: token_mean(model, sampled(own), formula), tiny.lm())
    )


def test_advantages_are_computed_from_the_rewards_of_an_override():
    class Both(LeaveOneOut):
        def _calculate_rewards(self, *args):
            return 0 * super()._calculate_rewards(*args)

    (own := grpo(Both)).train()
    assert list(own._logs["advantages"]) == [row["bonus"] for row in sampled(own)]


@pytest.mark.parametrize(
    ("formula", "message"),
    [(torch.flatten, r"returned shape \(8,\).*here \(2, 4\)"), (lambda rewards: rewards / 0, "NaN or infinity")],
)
def test_advantages_that_cannot_be_used_are_refused(formula, message):
    class Faulty(CustomGRPOTrainer):
        def compute_advantages(self, rewards, batch):
            return formula(rewards)

    with pytest.raises(LossError, match=message):
        grpo(Faulty).train()


# ---- The loss ----


def reinforce(outputs, batch):
    return {
        "reinforce": -batch["advantages"][:, None] * outputs.log_probs,
        "likelihood": Term(-outputs.log_probs.sum(1) * batch["bonus"], weight=0.1),
    }


def plain_reinforce(model, rows):
    advantages = policies.advantages(rows)
    likelihood = torch.stack([-log_probs_alone(model, row).sum() * row["bonus"] for row in rows]).mean()
    return token_mean(model, rows, lambda log_probs, place: -advantages[place] * log_probs), likelihood


@SPLITS
def test_terms_per_token_and_per_example_are_means_over_the_step(split):
    gradient = tiny.trained_gradient(own := grpo(split=split, arguments={"loss": reinforce}))
    first, second = (term.item() for term in plain_reinforce(tiny.lm(), sampled(own)))

    def objective(model):
        terms = plain_reinforce(model, sampled(own))
        return terms[0] + 0.1 * terms[1]

    tiny.assert_same_gradient(gradient, tiny.gradient_of(objective, tiny.lm()))
    figures = [logged(own, name)[0] for name in ("loss", "reinforce_loss", "likelihood_loss")]
    assert figures == pytest.approx([first + 0.1 * second, first, second], rel=1e-4)


@pytest.mark.parametrize("size", [4, 12])
def test_evaluation_adds_the_terms_up_over_the_whole_set(size):
    own = grpo(arguments={"loss": reinforce}, per_device_eval_batch_size=size)
    metrics = own.evaluate(ROWS)
    first, second = (term.item() for term in plain_reinforce(tiny.lm(), sampled(own)))
    figures = [metrics[f"eval_{name}"] for name in ("loss", "reinforce_loss", "likelihood_loss")]
    assert figures == pytest.approx([first + 0.1 * second, first, second], rel=1e-4)


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "luspo"])
def test_a_pass_through_keeps_trls_result_for_every_reduction(loss_type):
    """sapo is reduced like grpo, and cispo and vespo like dapo."""

    class Same(CustomGRPOTrainer):
        def compute_advantages(self, rewards, batch):
            return super().compute_advantages(rewards, batch)

        def loss_terms(self, outputs, batch):
            return super().loss_terms(outputs, batch)

    def result(cls):
        settings = {"loss_type": loss_type, "beta": 0.1, "num_iterations": 2, "max_steps": 2, "learning_rate": 0.1}
        model = tiny.lm(num_hidden_layers=1)
        own = grpo(cls, {"rows": 4, "accumulation": 2}, model, per_device_eval_batch_size=12, **settings)
        return tiny.trained_gradient(own), own.evaluate(ROWS)["eval_loss"]

    (gradient, loss), (expected, expected_loss) = result(Same), result(CustomGRPOTrainer)
    tiny.assert_same_gradient(gradient, expected)
    assert loss == pytest.approx(expected_loss, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(("job", "level"), [(JOBS[-2], "token"), (JOBS[-1], "sequence")])
def test_the_token_mean_of_policy_loss_is_trls_default_loss(job, level):
    settings = {"importance_sampling_level": level, "num_iterations": 2, "max_steps": 2, "learning_rate": 0.1}
    own = job.trainer(settings, loss=lambda outputs, batch: outputs.policy_loss)
    tiny.assert_same_gradient(tiny.trained_gradient(own), tiny.trained_gradient(job.trainer(settings)))


def test_the_old_and_reference_log_probs_and_the_entropy_are_those_of_their_models():
    seen = []

    def loss(outputs, batch):
        seen.append((outputs, batch))
        return outputs.policy_loss

    reference = tiny.lm(initializer_range=0.2)
    own = grpo(arguments={"loss": loss, "ref_model": reference}, beta=0.1, num_iterations=2, max_steps=2)
    own.train()
    outputs, batch = seen[1]
    for place, row in enumerate(sampled(own)):
        length = len(row["ids"])
        assert batch["prompt"][place] == row["prompt"] and not outputs.entropy[place, length:].any()
        torch.testing.assert_close(outputs.old_log_probs[place, :length], log_probs_alone(tiny.lm(), row))
        torch.testing.assert_close(outputs.ref_log_probs[place, :length], log_probs_alone(reference, row))
        first = tiny.lm()(torch.tensor([tiny.tokenizer()(row["prompt"])["input_ids"]])).logits[0, -1]
        torch.testing.assert_close(
            seen[0][0].entropy[place, 0], torch.distributions.Categorical(logits=first).entropy()
        )
    assert not torch.allclose(outputs.log_probs, outputs.old_log_probs)


@SPLITS
def test_a_step_term_sees_every_completion_of_the_step(split):
    own = grpo(split=split, arguments={"loss": lambda outputs, batch: StepTerm(torch.var, outputs.log_probs.sum(1))})
    gradient = tiny.trained_gradient(own)

    def spread(model):
        return torch.stack([log_probs_alone(model, row).sum() for row in sampled(own)]).var()

    tiny.assert_same_gradient(gradient, tiny.gradient_of(spread, tiny.lm()))


class Baseline(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.tensor(3.0))

    def forward(self, outputs, batch):
        return {"policy": outputs.policy_loss, "value": (batch["bonus"] - self.value).square()}


def test_a_loss_with_parameters_trains_them_and_resumes():
    def run(resume=None, **settings):
        saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "shuffle_dataset": False}
        own = grpo(arguments={"loss": Baseline()}, loss_learning_rate=0.25, **saving, **settings)
        own.train(resume)
        return own.loss.value.item()

    # The steps see the bonuses 0 and 1, and then 2 and 3. Each takes the value halfway to their mean.
    assert run() == run("out/checkpoint-1", output_dir="again") == pytest.approx(((3 + 0.5) / 2 + 2.5) / 2)


def test_what_a_loss_of_ones_own_cannot_have_is_named():
    with pytest.raises(SettingError, match="multiple of gradient_accumulation_steps"):
        grpo(split={"rows": 4, "accumulation": 2}, arguments={"loss": reinforce}, steps_per_generation=1)
    with pytest.raises(SettingError, match="no reference while beta is 0"):
        grpo(arguments={"loss": lambda outputs, batch: outputs.ref_log_probs}).train()


# ---- Metrics ----


@pytest.mark.parametrize("job", [job for job in JOBS if job.is_grpo], ids=lambda job: job.name)
def test_compute_metrics_gets_every_prompt_completion_and_reward(job):
    reward, seen = policies.Reward(), []

    def compute_metrics(result):
        seen.append(result)
        return {"best": result.rewards.reshape(-1, 4).max(1).mean()}

    own = job.trainer({"per_device_eval_batch_size": 8}, reward_funcs=reward, compute_metrics=compute_metrics)
    metrics = own.evaluate()

    (result,), rewards = seen, [row["reward"] for row in reward.rows]
    assert result.prompts == result.columns["prompt"] == [row["prompt"] for row in reward.rows] and len(rewards) == 20
    assert result.completions == [row["completions"] for row in reward.rows]
    assert result.rewards == pytest.approx(rewards) and result.rewards_by_function["recorded"] == pytest.approx(rewards)
    assert metrics["eval_best"] == pytest.approx(np.reshape(rewards, (5, 4)).max(1).mean())
