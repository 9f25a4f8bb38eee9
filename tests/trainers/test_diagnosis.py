"""`trainer.diagnose()`."""

import copy
import random

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from torch import nn

from trainersmith import (
    AutoencoderTrainer,
    CausalLMArguments,
    CausalLMTrainer,
    CustomGRPOTrainer,
    LossTrainer,
    Term,
    losses,
    models,
)
from trainersmith.core.checks import snapshot
from trainersmith.errors import LossError

import jobs
import policies
import tiny
from swaps import JOBS

X = jobs.vectors(6, 4)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.first, self.second, self.unused = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        return self.first(hidden := self.trunk(x)), self.second(hidden)


def terms(outputs, batch):
    return {"a": Term(outputs[0].square()), "b": Term(outputs[1].sin(), weight=0.3), "c": Term(outputs[0], weight=0)}


def flat(gradient):
    return torch.cat([each.flatten() for each in gradient.values()])


def test_it_gives_each_terms_value_norm_and_cosine_and_the_modules_that_it_reaches():
    report = LossTrainer(
        model := TwoHeads(), tiny.arguments(rows=4, accumulation=2), None, [{"x": x} for x in X], loss=terms
    ).diagnose()
    a = flat(tiny.gradient_of(lambda each: each(X)[0].square().mean(), model))
    b = flat(tiny.gradient_of(lambda each: 0.3 * each(X)[1].sin().mean(), model))

    assert report.terms.loc["b"].to_dict() == pytest.approx(
        {"value": model(X)[1].sin().mean().item(), "weight": 0.3, "gradient_norm": b.norm().item()}
    )
    assert report.terms["gradient_norm"].tolist() == pytest.approx([a.norm().item(), b.norm().item(), 0])
    assert report.cosines.loc["a", "b"] == pytest.approx(torch.cosine_similarity(a, b, 0).item(), abs=1e-6)
    assert report.modules == {"trunk": ("a", "b"), "first": ("a",), "second": ("b",), "unused": ()}
    assert "unused: no gradient" in str(report) and "<table" in report._repr_html_()


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_it_changes_nothing_and_reports_the_step_that_follows(job):
    trainer = job.trainer()
    weights, draws = copy.deepcopy(trainer.model.state_dict()), torch.get_rng_state()
    report = trainer.diagnose()

    assert report.caveat is None
    torch.testing.assert_close(trainer.model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), draws) and all(each.grad is None for each in trainer.model.parameters())
    gradient = tiny.trained_gradient(trainer)
    torch.testing.assert_close(gradient, job.gradient(), rtol=0, atol=0)
    if job.name != "TextLossTrainer":
        norms = torch.tensor(report.terms["gradient_norm"].to_numpy())
        total = (norms @ torch.tensor(report.cosines.to_numpy()).nan_to_num() @ norms).sqrt()
        assert total.item() == pytest.approx(flat(gradient).norm().item(), rel=1e-3)


class Stateful(nn.Module):
    """Its forward changes a buffer, a frozen weight, and a cache together with its length."""

    def __init__(self):
        super().__init__()
        self.layers, self.norm, self.length = jobs.Network(), nn.BatchNorm1d(4), 1
        self.centre = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, x):
        if self.length < 4:
            self.length, self.cache = 4, torch.arange(4.0)
        self.centre.data.lerp_(x.mean(0), 0.5)
        return self.layers(self.norm(x) - self.centre + self.cache)


class Running:
    def __init__(self):
        self.calls, self.total, self.seen, self.draws = 0, np.zeros(1), [], np.random.default_rng(0)

    def __call__(self, outputs, batch):
        self.calls, self.total[0] = self.calls + 1, self.total[0] + 1
        self.seen.append(None)
        return Term(outputs.square(), weight=(self.calls + self.total[0] + len(self.seen) + self.draws.random()) / 10)


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.draws = torch.Generator().manual_seed(0), random.Random(0), np.random.RandomState(0)

    def __len__(self):
        return len(X)

    def __getitem__(self, number):
        return {"x": X[number] * torch.rand(4, generator=self.draws[0]) + self.draws[1].random() * self.draws[2].rand()}


def squares(outputs, batch):
    return outputs.square()


def plain(model=None, loss=squares, rows=None, cls=LossTrainer, **settings):
    return cls(model or jobs.Network(), tiny.arguments(**settings), None, rows or [{"x": x} for x in X], loss=loss)


def masked_language_model():
    (tokenizer := tiny.tokenizer()).mask_token = "<unk>"
    model = transformers.BertForMaskedLM(tiny.lm_config("bert", num_hidden_layers=1))
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4, seed=3)
    return LossTrainer(model, tiny.arguments(), collator, list(map(tokenizer, jobs.WORDS)))


def classifier_without_a_pad_token():
    model = transformers.LlamaForSequenceClassification(tiny.lm_config(pad_token_id=None, num_hidden_layers=1))
    rows = [{"input_ids": [5] * length, "label": length % 2} for length in (1, 2, 3)]
    return LossTrainer(model, tiny.arguments(), None, rows, processing_class=tiny.tokenizer())


def autoencoder(model, rows):
    return AutoencoderTrainer(model, tiny.arguments(learning_rate=0.01), None, rows)


class Baseline(CustomGRPOTrainer):
    mean = 0.0

    def compute_advantages(self, rewards, batch):
        advantages, self.mean = rewards - self.mean, rewards.mean()
        return advantages


SPARSE = {"input_shape": (4,), "latent_size": 16, "k": 2, "activation": "batch_top_k"}
WITH_STATE = {
    "model": lambda: plain(Stateful()),
    "loss": lambda: plain(loss=Running()),
    "data set": lambda: plain(rows=Noisy()),
    "collator": masked_language_model,
    "config": classifier_without_a_pad_token,
    "trainer": lambda: policies.trainer(policies.Recurrent(), Baseline),
    "fitted scale": lambda: autoencoder(
        models.SparseAutoencoder(models.SparseAutoencoderConfig(**SPARSE)), [{"x": 5 * x} for x in X]
    ),
    "fitted table": lambda: autoencoder(jobs.Network(), pd.DataFrame(5 * X.numpy() + 3, columns=list("abcd"))),
}


@pytest.mark.parametrize("build", WITH_STATE.values(), ids=WITH_STATE)
def test_a_run_is_the_same_after_it_wherever_the_user_keeps_state(build):
    weights = []
    for diagnoses in False, True:
        torch.manual_seed(0)
        trainer = build()
        if diagnoses:
            trainer.diagnose()
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_large_buffer_is_put_back_and_a_large_weight_is_not_copied_but_watched(monkeypatch, caplog):
    class Writing(Stateful):
        def forward(self, x):
            self.centre += 1
            return self.layers(self.norm(x))

    monkeypatch.setattr(snapshot, "MOST_BYTES", 0)
    plain(model := Writing()).diagnose()
    assert not model.norm.running_mean.any() and (model.centre == 1).all()
    assert caplog.text.count("in place") == 1 and "a tensor of shape (4,)" in caplog.text


def test_a_callback_may_call_it_while_the_run_is_set_up():
    class Diagnosing(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            trainer.diagnose()

    (model := jobs.Network()).config = config = {"width": 8}
    expected = tiny.gradient_of(lambda each: each(X).square().mean(), model)
    (trainer := plain(model)).add_callback(Diagnosing)
    torch.testing.assert_close(tiny.trained_gradient(trainer), expected)
    assert model.config is config


def test_a_lazy_layer_still_trains():
    (trainer := plain(nn.Sequential(nn.LazyLinear(2)), rows=[{"input": x} for x in X])).diagnose()
    expected = tiny.gradient_of(lambda each: each(X).square().mean(), trainer.model)
    torch.testing.assert_close(tiny.trained_gradient(trainer), expected)


def test_a_new_adapters_gradient_of_zero_is_told_from_none():
    model = policies.adapted(peft.LoraConfig, target_modules=["v_proj"])
    report = CausalLMTrainer(model, tiny.arguments(), None, jobs.pairs(), processing_class=tiny.tokenizer()).diagnose()
    layers = "base_model.model.model.layers"
    assert report.zero_gradient == [f"{layers}.{layer}.self_attn.v_proj.lora_A" for layer in (0, 1)]
    assert f"\n{layers}.0.self_attn.v_proj.lora_A: nll, but it is 0 in this step\n" in str(report)


@pytest.mark.parametrize("factor", [0, 10])
def test_what_an_override_adds_is_a_term_if_it_has_a_gradient_though_its_value_is_zero(factor):
    class Surrogate(LossTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            added = factor * model(inputs["x"]).mean()
            return super().compute_loss(model, inputs, *args, **kwargs) + (added - added.detach())

    norms = plain(cls=Surrogate, accumulation=3, per_device_train_batch_size=2).diagnose().terms["gradient_norm"]
    expected = {"loss": lambda each: each(X).square().mean(), "override": lambda each: 10 * each(X).mean()}
    expected = {name: flat(tiny.gradient_of(each, jobs.Network())).norm().item() for name, each in expected.items()}
    assert norms.to_dict() == pytest.approx(expected if factor else {"loss": expected["loss"]}, rel=1e-5)


def test_a_nan_shows_in_its_own_term_alone():
    report = plain(loss=lambda outputs, batch: {"a": outputs.square(), "b": (outputs - 9).log()}).diagnose()
    assert report.terms["value"].isna().to_dict() == {"a": False, "b": True}


def test_a_weights_schedule_reads_the_length_of_the_run():
    def loss(outputs, batch):
        return Term(outputs.square(), weight=lambda state: state.max_steps + state.num_train_epochs / 10)

    report = plain(loss=loss, max_steps=-1, num_train_epochs=5, per_device_train_batch_size=2).diagnose()
    assert report.terms["weight"].tolist() == [15.5]


def test_complex_and_sparse_gradients_count():
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.table = nn.Parameter(torch.randn(4, dtype=torch.cfloat)), nn.Embedding(3, 4, sparse=True)

        def forward(self, x):
            return (x * self.weight).abs() + self.table(torch.tensor(1))

    report = plain(model := Spectral()).diagnose()
    gradient = tiny.gradient_of(lambda each: each(X).square().mean(), model)
    expected = sum(each.to_dense().abs().square().sum() for each in gradient.values()).sqrt()
    assert report.terms["gradient_norm"].tolist() == pytest.approx([expected.item()])


def test_a_language_models_report_shows_a_row_the_shares_the_sets_and_the_fast_paths():
    rows = [{"prompt": "a <b>", "completion": "cd"}, {"prompt": "e", "completion": "a very long one"}]
    args = tiny.arguments(CausalLMArguments, rows=2, max_length=12, train_sampling_strategy="sequential")
    data, loss = {"keep": rows, "forget": rows}, {"forget": -1 * losses.NLL()}
    report = CausalLMTrainer(tiny.lm(), args, None, data, processing_class=tiny.tokenizer(), loss=loss).diagnose()

    assert report.row == "a <b>⟦cd<eos>⟧" and "&lt;b&gt;" in report._repr_html_()
    assert report.shares == pytest.approx({"padding": 4 / 24, "truncated": 0.5})
    assert report.cosines.loc["keep_nll", "forget_nll"] == pytest.approx(-1)
    assert {"packing", "light_head"} <= set(report.fast_paths)


def test_a_compute_loss_override_is_one_term():
    class Override(LossTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs)[0].square().mean()

    report = Override(
        model := TwoHeads(), tiny.arguments(rows=3, accumulation=2), None, [{"x": x} for x in X]
    ).diagnose()
    assert report.terms["value"].to_dict() == pytest.approx({"loss": model(X)[0].square().mean().item()})


@pytest.mark.parametrize("job", [JOBS[0], JOBS[-2]], ids=lambda job: job.name)
def test_it_says_that_a_training_step_override_wasnt_run(job):
    class Stepping(job.trainer_class):
        def training_step(self, *args, **kwargs):
            raise AssertionError

    assert "Stepping.training_step wasn't run" in str(job.trainer({}, Stepping).diagnose())


def test_it_says_so_too_where_only_that_override_has_a_loss():
    class Stepping(LossTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(loss := model(inputs["input"]).sum())
            return loss.detach()

    with pytest.raises(LossError, match=r"Stepping\.training_step wasn't run"):
        Stepping(nn.Linear(1, 1), tiny.arguments(), train_dataset=[{"input": torch.ones(1)}]).diagnose()


def test_grpos_report_shows_a_group():
    def loss(outputs, batch):
        return {"policy": outputs.policy_loss, "entropy": Term(-outputs.entropy, "token", 0.1)}

    def recorded(completion_ids, **_):
        rows.extend({"reward": float(sum(ids))} for ids in completion_ids[:4])
        return list(map(sum, completion_ids))

    rows = []
    report = policies.trainer(tiny.lm(), arguments={"loss": loss, "reward_funcs": recorded}).diagnose()
    assert list(report.terms.index) == ["policy", "entropy"]
    assert report.group["reward recorded"].tolist() == pytest.approx([row["reward"] for row in rows])
    assert report.group["advantage"].tolist() == pytest.approx(policies.advantages(rows).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"bf16": True}, {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}],
    ids=str,
)
def test_it_agrees_with_the_next_step_on_an_overrides_addition_and_a_scheduled_weight(settings):
    class Penalised(CausalLMTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return super().compute_loss(model, inputs, *args, **kwargs) + model.lm_head.weight.square().sum() / 2

    def loss(outputs, batch):
        spread = (outputs.hidden() + 30) @ torch.eye(16)
        return {"spread": Term(spread.var(-1), "token", lambda state: 1 + 0 * state.global_step / state.max_steps)}

    args = tiny.arguments(rows=5, accumulation=2, learning_rate=0.0, **settings)
    trainer = Penalised(tiny.lm(), args, None, jobs.pairs(), processing_class=tiny.tokenizer(), loss=loss)
    before = trainer.diagnose()
    trainer.train()
    for report in before, trainer.diagnose():
        assert list(report.terms.index) == ["spread", "override"]
        assert report.terms["value"].sum() == pytest.approx(trainer.state.log_history[0]["loss"], rel=1e-3)
        assert report.terms["value"]["spread"] == pytest.approx(trainer.state.log_history[0]["spread_loss"], rel=1e-2)
