import copy
import logging
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from torch import nn
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    BertForTokenClassification,
    DataCollatorWithPadding,
    Trainer,
)
from transformers.modeling_outputs import CausalLMOutput

from trainersmith import LossArguments, LossTrainer, Term
from trainersmith.errors import DataError, LossError, SettingError

import jobs
import tiny

SPLITS = [(8, 1), (2, 4), (3, 3)]


class Tagger(nn.Module):
    def __init__(self, wrap=lambda scores: scores):
        super().__init__()
        self.linear = nn.Linear(3, 4)
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(self.linear(x))


def uneven_rows(count=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for index in range(count):
        length = int(torch.randint(1, 9, (), generator=generator))
        labels = torch.randint(4, (length,), generator=generator)
        labels[torch.rand(length, generator=generator) < 0.3] = -100
        weights = torch.rand(length, generator=generator) * (torch.rand(length, generator=generator) < 0.7)
        x = torch.randn(length, 3, generator=generator)
        rows.append({"x": x, "labels": labels, "weights": weights, "name": f"row {index}"})
    return rows


def three_terms(scores, batch):
    return {
        "tag": Term(F.cross_entropy(scores.transpose(1, 2), batch["labels"], reduction="none"), per="token"),
        "first": Term(scores[:, 0] ** 2, weight=0.5),
        "size": Term(scores.sum(-1).abs(), per="weights", weight=0.25),
    }


def terms_by_hand(model, rows):
    scores = torch.cat([model(row["x"]) for row in rows])
    labels, weights = (torch.cat([row[name] for row in rows]) for name in ("labels", "weights"))
    return {
        "tag": F.cross_entropy(scores, labels),
        "first": torch.stack([model(row["x"][0]).pow(2).mean() for row in rows]).mean(),
        "size": (scores.sum(-1).abs() * weights).sum() / weights.sum(),
    }


def objective_by_hand(model, rows):
    terms = terms_by_hand(model, rows)
    return terms["tag"] + 0.5 * terms["first"] + 0.25 * terms["size"]


@pytest.mark.parametrize(("size", "accumulation"), SPLITS)
def test_terms_with_different_denominators_give_the_exact_gradient_and_logs(size, accumulation):
    model, rows = Tagger(), uneven_rows()
    expected = tiny.gradient_of(lambda m: objective_by_hand(m, rows), model)
    logs = {f"{name}_loss": value.item() for name, value in terms_by_hand(model, rows).items()}
    logs["loss"] = objective_by_hand(model, rows).item()

    args = tiny.arguments(rows=size, accumulation=accumulation)
    trainer = LossTrainer(model, args, train_dataset=rows, loss=three_terms)

    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert {name: trainer.state.log_history[0][name] for name in logs} == pytest.approx(logs, rel=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_any_split_of_any_masks_gives_the_same_gradient(seed):
    draw = random.Random(seed)
    count = draw.randint(4, 14)
    size = draw.randint(1, count)
    model, rows = Tagger(), uneven_rows(count, seed)
    rows[0]["labels"].fill_(-100)
    expected = tiny.gradient_of(lambda m: objective_by_hand(m, rows), model)

    args = tiny.arguments(rows=size, accumulation=-(-count // size) + draw.randint(0, 2), seed=seed)
    trainer = LossTrainer(model, args, train_dataset=rows, loss=three_terms)
    trainer.loss_is_scaled_for_ga = draw.choice([None, True, False])

    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@pytest.mark.parametrize("size", [1, 3, 8])
def test_evaluation_does_not_depend_on_the_batch_size(size):
    model, rows = Tagger(), uneven_rows()
    metrics = LossTrainer(model, tiny.arguments(per_device_eval_batch_size=size), loss=three_terms).evaluate(rows)

    assert metrics["eval_loss"] == pytest.approx(objective_by_hand(model, rows).item())
    for name, value in terms_by_hand(model, rows).items():
        assert metrics[f"eval_{name}_loss"] == pytest.approx(value.item())


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda scores: scores, lambda outputs: outputs),
        (lambda scores: (scores, scores.mean()), lambda outputs: outputs[0]),
        (lambda scores: {"kl": scores.mean(), "scores": scores}, lambda outputs: outputs["scores"]),
        (lambda scores: CausalLMOutput(logits=scores), lambda outputs: outputs.logits),
    ],
    ids=["tensor", "tuple", "dict", "ModelOutput"],
)
def test_unlabelled_rows_get_a_loss_and_one_prediction_each(wrap, unwrap):
    model, x = Tagger(wrap), torch.randn(7, 3)
    args = tiny.arguments(per_device_eval_batch_size=3)
    trainer = LossTrainer(model, args, loss=lambda outputs, batch: unwrap(outputs).pow(2).mean())

    result = trainer.predict([{"x": row} for row in x])

    # As under `Trainer`, a scalar is gathered too, with a value for each batch.
    parts = result.predictions if isinstance(result.predictions, tuple) else [result.predictions]
    np.testing.assert_allclose(max(parts, key=np.ndim), model.linear(x).detach(), atol=1e-6)
    assert result.metrics["test_loss"] == pytest.approx(model.linear(x).pow(2).mean().item())


def test_predict_goes_on_without_the_targets_but_evaluate_does_not():
    model, rows = Tagger(), [{"x": torch.randn(3)} for _ in range(3)]
    trainer = LossTrainer(model, tiny.arguments(), loss=lambda scores, batch: (scores - batch["y"]) ** 2)

    result = trainer.predict(rows)

    assert result.predictions.shape == (3, 4)
    assert "test_loss" not in result.metrics
    with pytest.raises(KeyError, match="y"):
        trainer.evaluate(rows)


def test_tuples_and_doubles_train_as_they_are():
    model, x, y = Tagger(), np.random.default_rng(0).normal(size=(5, 3)), np.arange(5) % 4
    expected = tiny.gradient_of(lambda m: F.cross_entropy(m(torch.tensor(x).float()), torch.tensor(y)), model)

    trainer = LossTrainer(
        model,
        tiny.arguments(rows=2, accumulation=3),
        train_dataset=list(zip(x, y, strict=True)),
        loss=lambda scores, batch: F.cross_entropy(scores, batch["labels"]),
    )

    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def bert(cls=BertForSequenceClassification, dropout=0.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return cls(BertConfig(vocab_size=tiny.VOCAB, **sizes, **dropouts))


def reviews():
    texts = ["good", "very bad", "fine by me", "no", "rather good", "awful", "yes", "not at all"]
    data = Dataset.from_dict({"text": texts, "label": [1, 0, 1, 0, 1, 0, 1, 0]})
    tokenizer = tiny.tokenizer()
    return data.map(lambda row: tokenizer(row["text"]))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_bert_classification_gives_the_weights_that_trainer_gives(smoothing):
    weights = []
    for cls in (Trainer, LossTrainer):
        args = tiny.arguments(
            rows=4, max_steps=5, learning_rate=0.1, max_grad_norm=1.0, label_smoothing_factor=smoothing
        )
        trainer = cls(bert(dropout=0.1), args, train_dataset=reviews(), processing_class=tiny.tokenizer())
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


@pytest.mark.parametrize("collator", [None, DataCollatorWithPadding(tiny.tokenizer())], ids=["ours", "stock"])
@pytest.mark.parametrize("container", [lambda data: data, list, Dataset.to_iterable_dataset])
def test_columns_that_forward_does_not_take_reach_the_loss(collator, container):
    seen = []

    def loss(outputs, batch):
        seen.extend(zip(batch["text"], batch["attention_mask"].sum(1).tolist(), strict=True))
        return outputs.loss

    LossTrainer(bert(), tiny.arguments(), collator, container(reviews()), loss=loss).train()

    assert sorted(seen) == sorted((text, len(text)) for text in reviews()["text"])


def token_rows():
    return [{"input_ids": ids, "labels": ids} for ids in (list(range(3, 3 + n)) for n in (2, 9, 3, 12, 5, 2, 7, 4))]


def token_mean(model, rows):
    losses = []
    for row in rows:
        ids = torch.tensor(row["input_ids"])
        losses.append(F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none"))
    return torch.cat(losses).mean()


def summed_nll(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].transpose(1, 2)
    return F.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch


@pytest.mark.parametrize("func", [None, summed_nll], ids=["own", "compute_loss_func"])
def test_a_language_models_loss_stays_a_token_mean(func):
    model, rows = tiny.lm(), token_rows()
    expected, truth = tiny.gradient_of(lambda m: token_mean(m, rows), model), token_mean(model, rows).item()
    args = tiny.arguments(rows=3, accumulation=3, per_device_eval_batch_size=3)
    trainer = LossTrainer(model, args, train_dataset=rows, compute_loss_func=func)

    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(truth)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_a_model_that_ignores_the_count_it_accepts_is_exact_too():
    model = bert(BertForTokenClassification)
    rows = [{**row, "labels": [token % 2 for token in row["input_ids"]]} for row in token_rows()]

    def by_hand(m):
        logits = torch.cat([m(torch.tensor([row["input_ids"]])).logits[0] for row in rows])
        return F.cross_entropy(logits, torch.tensor([label for row in rows for label in row["labels"]]))

    expected = tiny.gradient_of(by_hand, model)
    trainer = LossTrainer(model, tiny.arguments(rows=2, accumulation=4), train_dataset=rows)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_an_override_that_is_right_under_trainer_stays_right_and_draws_one_warning(caplog):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        scores = model(**inputs)
        return (scores.pow(2).mean(), scores) if return_outputs else scores.pow(2).mean()

    model, x = Tagger(), torch.randn(8, 3)
    rows = [{"x": row, "name": "unused"} for row in x]
    expected, truth = tiny.gradient_of(lambda m: m(x).pow(2).mean(), model), model(x).pow(2).mean().item()
    args = tiny.arguments(rows=2, accumulation=4, per_device_eval_batch_size=3)
    with caplog.at_level(logging.WARNING):
        trainer = type("Mine", (LossTrainer,), {"compute_loss": compute_loss})(model, args, train_dataset=rows)
        assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(truth)
        tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert sum("loss_terms" in record.message for record in caplog.records) == 1


def test_run_model_may_call_the_model_twice():
    class Consistency(LossTrainer):
        def run_model(self, model, batch):
            return model(batch["x"]), model(-batch["x"])

        def loss_terms(self, outputs, batch):
            return (outputs[0] - outputs[1]) ** 2

    model, x = Tagger(), torch.randn(8, 3)
    expected = tiny.gradient_of(lambda m: F.mse_loss(m(x), m(-x)), model)
    trainer = Consistency(model, tiny.arguments(rows=3, accumulation=3), train_dataset=[{"x": row} for row in x])
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_a_weight_follows_the_trainer_state():
    model, x = Tagger(), torch.randn(4, 3)
    twin = copy.deepcopy(model)
    for step in range(3):
        gradient = tiny.gradient_of(lambda m, step=step: step / 10 * m(x).pow(2).mean(), twin)
        twin.load_state_dict({name: p - gradient[name] for name, p in twin.named_parameters()})

    def loss(scores, batch):
        return Term(scores**2, weight=lambda state: state.global_step / 10)

    LossTrainer(model, tiny.arguments(max_steps=3), train_dataset=[{"x": row} for row in x], loss=loss).train()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_masked_nan_is_left_out_and_an_empty_mask_gives_zero():
    def loss(scores, batch):
        poisoned = scores + torch.where(batch["mask"], 0, torch.nan)
        return {"some": Term(poisoned, per="mask"), "none": Term(poisoned, per="nothing")}

    model, x = Tagger(), torch.randn(4, 3)
    rows = [{"x": row, "mask": [True, False, True, False], "nothing": [0] * 4} for row in x]
    expected = tiny.gradient_of(lambda m: m(x)[:, ::2].mean(), model)
    trainer = LossTrainer(model, tiny.arguments(), train_dataset=rows, loss=loss)

    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert trainer.state.log_history[0]["none_loss"] == 0


def test_nan_in_evaluation_is_reported():
    rows = [{"x": torch.full((3,), value)} for value in (1.0, torch.nan, 2.0)]
    trainer = LossTrainer(Tagger(), tiny.arguments(per_device_eval_batch_size=1), loss=lambda scores, batch: scores)
    assert np.isnan(trainer.evaluate(rows)["eval_loss"])


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda scores, batch: {"a": scores, "hits": scores.argmax(-1) + 1.0}, "'hits' has no gradient.*TextLoss"),
        (lambda scores, batch: {"a": scores.mean().item()}, "'a' is a float.*TextLossTrainer"),
        (lambda scores, batch: {"a": scores.flatten()}, "'a' is per example.*8 rows"),
        (lambda scores, batch: {"a": Term(scores, per="token")}, "'a' has shape"),
        (lambda scores, batch: Term(scores, per="mask"), "numeric column 'mask'"),
        (lambda scores, batch: {}, "empty dict"),
        (None, "Tagger returned no loss"),
    ],
)
def test_a_loss_that_cannot_train_is_named(loss, message):
    with pytest.raises(LossError, match=message):
        LossTrainer(Tagger(), tiny.arguments(), train_dataset=uneven_rows(), loss=loss).train()


@pytest.mark.parametrize(("weight", "checks"), [(0, True), (1, False)])
def test_a_term_without_gradient_is_logged_at_weight_zero_or_without_checks(weight, checks):
    def loss(scores, batch):
        return {"a": scores, "constant": Term(torch.full((len(scores),), 3.0), weight=weight)}

    args = tiny.arguments(LossArguments, run_checks=checks)
    trainer = LossTrainer(Tagger(), args, train_dataset=uneven_rows(), loss=loss)
    trainer.train()
    assert trainer.state.log_history[0]["constant_loss"] == 3


def test_a_missing_input_column_is_named():
    with pytest.raises(DataError, match=r"Tagger\.forward needs 'x'.*'features'"):
        LossTrainer(Tagger(), tiny.arguments(), train_dataset=[{"features": [1.0]}], loss=three_terms).train()


def test_two_losses_are_refused():
    with pytest.raises(SettingError, match="compute_loss_func"):
        LossTrainer(Tagger(), tiny.arguments(), compute_loss_func=summed_nll, loss=three_terms)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(tiny.VOCAB, 2)

    def forward(self, input_ids):
        return self.table(input_ids).mean()


@pytest.mark.parametrize("build", [bert, Bag])
def test_a_token_outside_the_vocabulary_names_its_row(build):
    rows = [{"input_ids": [3, token], "label": 0} for token in (4, 5, 999, 6)]
    with pytest.raises(DataError, match="Row 2 of train_dataset has the token id 999"):
        LossTrainer(build(), tiny.arguments(), train_dataset=rows).train()


def test_a_streams_short_last_step_leaks_nothing_into_the_next():
    rows = jobs.Stream([{"input": torch.ones(1)}] * 3)
    args = tiny.arguments(rows=1, accumulation=2, max_steps=3)
    trainer = LossTrainer(nn.Linear(1, 1, bias=False), args, train_dataset=rows, loss=lambda outputs, batch: outputs)
    trainer.train()
    assert [log["grad_norm"] for log in trainer.state.log_history[:3]] == pytest.approx([1, 1, 1])


def test_a_term_that_is_only_logged_may_be_nan():
    def loss(outputs, batch):
        return {"fit": outputs.square(), "watched": Term(outputs * torch.nan, weight=0)}

    rows = jobs.regression_rows()[:4]
    trainer = LossTrainer(jobs.Network(), tiny.arguments(), train_dataset=rows, loss=loss)
    expected = tiny.gradient_of(
        lambda model: model(torch.stack([row["x"] for row in rows])).square().mean(), jobs.Network()
    )
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_a_skipped_step_is_left_out_of_each_terms_log():
    rows = [{"input": torch.tensor([x])} for x in (1.0, torch.nan, 3.0)]
    args = tiny.arguments(rows=1, max_steps=3, logging_steps=3, learning_rate=0.0, train_sampling_strategy="sequential")
    model = nn.Linear(1, 1, bias=False)
    trainer = LossTrainer(model, args, train_dataset=rows, loss=lambda outputs, batch: {"fit": outputs})
    trainer.train()
    assert trainer.state.log_history[0]["fit_loss"] == pytest.approx(2 * model.weight.item())
