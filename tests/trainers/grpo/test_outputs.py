"""A GRPO loss gets all that a language model's gets, with the sampled tokens as its labels."""

import copy
import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from trainersmith import CausalLMTrainer, CustomGRPOTrainer, EmbedsGRPOTrainer, Term, losses
from trainersmith.errors import LossError, ModelError, SettingError

import jobs
import policies
import tiny
from policies import logged, trainer

DOCS = Path(__file__).parents[3] / "docs"
SPLITS = pytest.mark.parametrize("split", [{"rows": 8}, {"rows": 2, "accumulation": 4}], ids=["8x1", "2x4"])


class Recording(CustomGRPOTrainer):
    def generate_completions(self, model, batch):
        completions = super().generate_completions(model, batch)
        self.rows = [{"prompt": prompt, "ids": ids} for prompt, ids in zip(batch["prompt"], completions, strict=True)]
        return completions


def grpo(loss=None, model=None, cls=Recording, split=(), rewards=None, **settings):
    split = dict(split)
    given = {"loss": loss, "reward_funcs": rewards}
    settings |= {"per_device_train_batch_size": split.pop("rows", 8)} | split
    return trainer(model or tiny.lm(), cls, [{"prompt": word} for word in jobs.WORDS], arguments=given, **settings)


def alone(model, row, **options):
    """The model's output on one row, and the positions that predict its completion."""
    tokens = torch.tensor([tiny.tokenizer()(row["prompt"])["input_ids"] + row["ids"]])
    return model(tokens, torch.ones_like(tokens), **options), (0, slice(-len(row["ids"]) - 1, -1))


def teacher(**settings):
    return tiny.lm(initializer_range=0.2, **settings)


def as_supervised(rows, loss):
    prompts = [tiny.tokenizer()(row["prompt"])["input_ids"] for row in rows]
    data = [
        {"input_ids": prompt + row["ids"], "labels": [-100] * len(prompt) + row["ids"]}
        for prompt, row in zip(prompts, rows, strict=True)
    ]
    return CausalLMTrainer(tiny.lm(), tiny.arguments(), train_dataset=data, loss=loss)


def on_hidden_states(outputs, batch):
    return Term(outputs.hidden(1).square().mean(-1) + outputs.hidden().mean(-1) + outputs["logsumexp"], "token")


LOSSES = {
    "NLL": lambda: losses.NLL(0.1),
    "Focal": losses.Focal,
    "DFT": losses.DFT,
    "EntropyBonus": losses.EntropyBonus,
    "Unlikelihood": losses.Unlikelihood,
    "ZLoss": losses.ZLoss,
    "Distillation": lambda: losses.Distillation(teacher(), divergence="jsd"),
    "hidden": lambda: on_hidden_states,
}


@pytest.mark.parametrize(("name", "rows"), [("NLL", 8), *((name, 4) for name in LOSSES)])
def test_a_language_models_loss_treats_sampled_tokens_as_labels(name, rows):
    loss = LOSSES[name]
    gradient = tiny.trained_gradient(own := grpo(loss(), split={"rows": rows, "accumulation": 8 // rows}))
    tiny.assert_same_gradient(gradient, tiny.trained_gradient(as_supervised(own.rows, loss())))
    assert own.fast_path_report()["light_head"] and own.fast_path_report()["shared_prompt"]


# ---- On-policy distillation ----


def reverse_kl(model, rows, other, temperature=1.0):
    def log_probs(each, row):
        output, places = alone(each.eval(), row)
        return (output.logits[places][:, : tiny.VOCAB] / temperature).log_softmax(-1)

    pairs = [(log_probs(model, row), log_probs(other, row).detach()) for row in rows]
    return torch.cat([(own.exp() * (own - theirs)).sum(-1) for own, theirs in pairs]).mean()


@pytest.mark.parametrize(("samples", "padding", "temperature"), [(1, 0, 1.0), (4, 17, 0.7)])
def test_distillation_needs_no_reward_and_takes_a_teacher_with_a_padded_vocabulary(samples, padding, temperature):
    other = teacher(vocab_size=tiny.VOCAB + padding)
    # The dropout must stay off when the checkpointed layers run again.
    own = grpo(
        losses.Distillation(other, divergence="reverse_kl"),
        tiny.lm(attention_dropout=0.5),
        num_generations=samples,
        temperature=temperature,
        activation_checkpointing=True,
    )
    gradient = tiny.trained_gradient(own)
    expected = tiny.gradient_of(lambda model: reverse_kl(model, own.rows, other, temperature), tiny.lm())
    tiny.assert_same_gradient(gradient, expected)
    assert not [name for name in own.state.log_history[0] if "reward" in name]


def test_the_evaluation_of_a_distillation_leaves_out_no_row():
    other = teacher()
    own = grpo(losses.Distillation(other, divergence="reverse_kl"), num_generations=1)
    figures = own.evaluate([{"prompt": word} for word in jobs.WORDS[:3]])
    assert figures["eval_loss"] == pytest.approx(reverse_kl(own.model, own.rows, other).item(), rel=1e-4)


def test_a_padded_teacher_works_on_labels_too_and_another_vocabulary_is_refused():
    rows, other = [{"prompt": "abc", "ids": [5, 6, 7]}], teacher(vocab_size=64)
    gradient = tiny.trained_gradient(as_supervised(rows, losses.Distillation(other, divergence="reverse_kl")))
    tiny.assert_same_gradient(gradient, tiny.gradient_of(lambda model: reverse_kl(model, rows, other), tiny.lm()))
    with pytest.raises(ModelError, match="must share a tokenizer"):
        as_supervised(rows, losses.Distillation(teacher(vocab_size=61))).train()


@pytest.mark.parametrize("kind", ["bare", "reference"])
def test_a_teacher_reads_a_prompt_of_vectors(kind):
    """The teacher is the policy as it starts, so they agree only if it is given the same prompt."""

    def loss(outputs, batch):
        theirs = outputs.under(tiny.lm() if kind == "bare" else own.ref_model).log_probs
        torch.testing.assert_close(theirs, outputs.log_probs, atol=1e-5, rtol=0)
        return Term(-outputs.log_probs, "token")

    given = {"loss": loss, "prompt_encoder": jobs.projector()}
    own = trainer(tiny.lm(), EmbedsGRPOTrainer, jobs.with_vectors([{"prompt": "ab"}] * 2), arguments=given, beta=0.1)
    assert own.train().training_loss > 0


def test_what_needs_advantages_is_refused_without_them():
    with pytest.raises(SettingError, match="every advantage is 0"):
        grpo(lambda outputs, batch: outputs.policy_loss).train()
    with pytest.raises(SettingError, match="num_generations=1"):
        grpo(rewards=jobs.reward, num_generations=1)


# ---- A value head ----


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm, self.value = tiny.lm(), nn.Linear(16, 1)

    def forward(self, input_ids, attention_mask):
        outputs = self.lm(input_ids, attention_mask, output_hidden_states=True)
        return {"logits": outputs.logits, "values": self.value(outputs.hidden_states[-1])[..., 0]}


def recipe(title):
    """The first trainer that the manual defines under this heading."""
    text = (DOCS / "grpo.md").read_text(encoding="utf-8").split(f"## {title}\n")[1]
    source = re.search(r"^class \w+\(CustomGRPOTrainer\):\n(?:(?: .*)?\n)+", text, re.MULTILINE)[0]
    exec(source, names := {"torch": torch, "F": F, "Term": Term, "CustomGRPOTrainer": Recording})
    return list(names.values())[-1]


@SPLITS
def test_the_ppo_recipe_has_the_gradient_of_ppo_with_gae(split):
    model = ActorCritic()
    start, own = (
        copy.deepcopy(model),
        grpo(None, model, recipe("PPO with a value head"), split, jobs.reward, num_generations=1),
    )
    gradient = tiny.trained_gradient(own)

    def objective(model):
        terms = []
        for row in own.rows:
            output, places = alone(model, row)
            log_probs, values = (
                output["logits"][places].log_softmax(-1)[range(len(row["ids"])), row["ids"]],
                output["values"][places],
            )
            old = values.tolist()
            deltas = [after - now for now, after in zip(old, [*old[1:], *jobs.reward([row["ids"]])], strict=True)]
            advantages = torch.tensor(
                [sum(0.95**k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(old))]
            )
            terms.append(-advantages * log_probs + 0.5 * (values - advantages - values.detach()).square())
        return torch.cat(terms).mean()

    tiny.assert_same_gradient(gradient, tiny.gradient_of(objective, start))
    assert own.fast_path_report()["packing"]
    assert own.evaluate([{"prompt": "abc"}])["eval_value_loss"] > 0


# ---- prepare_batch and run_model ----


@SPLITS
@pytest.mark.parametrize("column", ["labels", "completion_mask"])
def test_a_token_that_prepare_batch_masks_is_seen_and_not_counted(column, split):
    class WithoutFirst(Recording):
        def prepare_batch(self, model, batch):
            assert not (model.training or torch.is_grad_enabled())
            batch[column][:, 0] = -100 if column == "labels" else 0
            return batch

    gradient = tiny.trained_gradient(own := grpo(None, None, WithoutFirst, split, policies.Reward()))
    expected = policies.policy_gradient(
        tiny.lm(), rows := own.reward_funcs[0].rows, lambda model, row: policies.log_probs_alone(model, row)[1:]
    )
    tokens = sum(len(row["ids"]) for row in rows)
    tiny.assert_same_gradient(gradient, {name: each * tokens / (tokens - 8) for name, each in expected.items()})


def test_trls_loss_reads_the_log_probs_that_run_model_returns():
    class Doubled(CustomGRPOTrainer):
        def run_model(self, model, batch):
            outputs = super().run_model(model, batch)
            outputs.log_probs = 2 * outputs.log_probs
            return outputs

    plain, doubled = (tiny.trained_gradient(grpo(cls=cls, rewards=jobs.reward)) for cls in (Recording, Doubled))
    tiny.assert_same_gradient(doubled, {name: 2 * each for name, each in plain.items()})


def test_a_loss_gets_whatever_run_model_returns():
    class Pair(Recording):
        def run_model(self, model, batch):
            return "first", super().run_model(model, batch).log_probs

    own = grpo(lambda outputs, batch: Term(-outputs[1], "token"), cls=Pair)
    tiny.assert_same_gradient(tiny.trained_gradient(own), tiny.trained_gradient(as_supervised(own.rows, None)))
    with pytest.raises(LossError, match="run_model returned a tuple"):
        grpo(cls=Pair, rewards=jobs.reward).train()


# ---- TRL's loss for each token ----

BY_SEQUENCE = {"importance_sampling_level": "sequence", "use_bias_correction_kl": False}
CAPPED = {"delta": 1.1, "top_entropy_quantile": 0.5, "use_bias_correction_kl": True}
MASKED = {"off_policy_mask_threshold": 0.001}
# The first five types share one formula, and differ in their reduction. Each formula meets each setting.
CASES = [
    *zip(["grpo", "bnpo", "dr_grpo", "dapo", "luspo"], [BY_SEQUENCE, CAPPED, MASKED, CAPPED, BY_SEQUENCE], strict=True),
    *itertools.product(["cispo", "sapo", "vespo"], [BY_SEQUENCE, CAPPED | MASKED]),
]


@pytest.mark.parametrize(("loss_type", "settings"), CASES)
def test_policy_loss_is_what_trl_reduces(loss_type, settings):
    def loss(outputs, batch):
        each, lengths = outputs.policy_loss.sum(1), batch["completion_mask"].sum(1)
        per_row = {"grpo": lengths, "sapo": lengths, "dr_grpo": 5, "luspo": 1}
        return Term(each / per_row[loss_type]) if loss_type in per_row else Term(outputs.policy_loss, "token")

    # The second step is off the policy that sampled, so ratios are clipped.
    settings = settings | {"beta": 0.1, "num_iterations": 2, "max_steps": 2, "learning_rate": 0.1, "epsilon_high": 0.1}
    settings |= {"rewards": jobs.reward, "loss_type": loss_type}
    expected = tiny.trained_gradient(trls := grpo(None, tiny.lm(num_hidden_layers=1), **settings))
    own = grpo(loss, tiny.lm(num_hidden_layers=1), **settings)
    tiny.assert_same_gradient(tiny.trained_gradient(own), expected)
    assert logged(own, "loss") == pytest.approx(logged(trls, "loss"), abs=1e-4)
