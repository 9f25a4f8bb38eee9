import pytest
import torch
from torch import nn

import trainersmith as ts
from trainersmith import Term

import jobs
import tiny
from objectives import ADAM, SPLITS, Network, assert_identical, rows, trained, trainer, whole


def kept_error(outputs, batch):
    return Term((outputs - batch["y"]) ** 2, per="kept")


class Selecting(ts.LossTrainer):
    """It trains on the entries that the model gets most wrong, which differ in number from row to row."""

    def prepare_batch(self, model, batch):
        self.calls.append((torch.is_grad_enabled(), any(module.training for module in model.modules())))
        return {**batch, "kept": (model(batch["x"]) - batch["y"]).abs() > 0.7}


class Masking(ts.LossTrainer):
    def prepare_batch(self, model, batch):
        kept = torch.rand_like(batch["y"]) < 0.5
        return {**batch, "x": batch["x"] + model(batch["x"]) * ~kept, "kept": kept}


@pytest.mark.parametrize("split", SPLITS)
def test_it_runs_once_a_micro_batch_without_gradients_or_dropout_and_before_the_count(split):
    def plainly(model):
        error = model(whole(rows())["x"]) - whole(rows())["y"]
        return error[error.abs() > 0.7].square().mean()

    run = trainer(Network(), kept_error, split, cls=Selecting)
    run.calls = []
    tiny.assert_same_gradient(tiny.trained_gradient(run), tiny.gradient_of(plainly, Network()))
    assert run.calls == [(False, False)] * split[1]


def test_its_draws_repeat_in_evaluation_but_differ_between_batches():
    run = trainer(Network(), kept_error, data=rows(1) * 8, cls=Masking, per_device_eval_batch_size=4)
    first, _, second = run.evaluate(), torch.rand(3), run.evaluate()
    assert first["eval_loss"] == second["eval_loss"]
    predictions = run.predict(run.eval_dataset).predictions
    assert (predictions[:4] != predictions[4:]).any()


def test_a_resumed_run_ends_with_the_same_bits_although_the_model_was_last_evaluated():
    def run(**settings):
        model = Network(nn.BatchNorm1d(8), nn.Dropout(0.3))
        return trained(model, kept_error, (2, 2), cls=Masking, max_steps=4, eval_strategy="steps", **ADAM, **settings)

    expected = run(save_strategy="steps", save_steps=1)
    assert_identical([run(resume="out/checkpoint-1").model], [expected.model])


@pytest.mark.parametrize("split", [(4, 1), (1, 4)])
def test_a_language_model_trains_on_the_labels_that_it_leaves(split):
    class OddTokens(ts.CausalLMTrainer):
        def prepare_batch(self, model, batch):
            return {**batch, "labels": batch["labels"].masked_fill(batch["labels"] % 2 == 0, -100)}

    def plainly(model):
        ids = [torch.tensor([*tiny.tokenizer()(text)["input_ids"], tiny.EOS]) for text in jobs.WORDS[:4]]
        each = [nn.functional.cross_entropy(model(x[None]).logits[0, :-1], x[1:], reduction="none") for x in ids]
        return torch.cat([nll[x[1:] % 2 == 1] for nll, x in zip(each, ids, strict=True)]).mean()

    run = trainer(tiny.lm(), None, split, jobs.WORDS[:4], OddTokens, {"processing_class": tiny.tokenizer()})
    tiny.assert_same_gradient(tiny.trained_gradient(run), tiny.gradient_of(plainly, tiny.lm()))
