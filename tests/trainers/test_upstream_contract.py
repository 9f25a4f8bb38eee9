"""A subclass written for upstream gets upstream's arguments and batches, and what it returns is what counts."""

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from torch import nn
from transformers import Trainer
from trl import GRPOConfig, GRPOTrainer

from trainersmith import CausalLMTrainer, CustomGRPOTrainer, LossTrainer, Term

import jobs
import policies
import tiny

LENGTHS = [3, 9, 4, 12]
BOTH = pytest.mark.parametrize("ours", [LossTrainer, CausalLMTrainer])


def token_rows(**columns):
    generator = torch.Generator().manual_seed(0)
    ids = [torch.randint(3, tiny.VOCAB, (length,), generator=generator).tolist() for length in LENGTHS]
    return Dataset.from_dict({"input_ids": ids, **columns})


def padded(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != tiny.PAD).long(), "labels": ids.masked_fill(ids == 0, -100)}


def built(base, methods=None, model=tiny.lm, rows=None, collator=padded, **settings):
    settings = {"train_sampling_strategy": "sequential", "per_device_eval_batch_size": 2} | settings
    rows = token_rows() if rows is None else rows
    cls = type("Subclass", (base,), {}) if methods is None else methods(base)
    return cls(model(), tiny.arguments(rows=2, accumulation=2, **settings), collator, rows, rows)


def assert_trains_as_upstream(ours, *args, **kwargs):
    stock, swapped = (built(base, *args, **kwargs) for base in (Trainer, ours))
    tiny.assert_same_gradient(tiny.trained_gradient(swapped), tiny.trained_gradient(stock))
    return stock, swapped


@BOTH
def test_the_count_reaches_an_override_that_has_no_return_outputs(ours):
    def methods(base):
        class Subclass(base):
            def compute_loss(self, model, inputs, num_items_in_batch=None):
                logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
                losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:], reduction="sum")
                return losses / num_items_in_batch

        return Subclass

    assert_trains_as_upstream(ours, methods)


@BOTH
@pytest.mark.parametrize("removes", [False, True])
def test_an_override_gets_the_columns_that_the_collator_made_and_no_others(ours, removes):
    def collator(rows):
        batch = {name: value for name, value in padded(rows).items() if name != "labels"}
        return batch | {"weight": torch.tensor([row.get("score", 1.0) for row in rows])}

    def methods(base):
        class Subclass(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                assert list(inputs) == ["input_ids", "attention_mask", "weight"]
                weight = inputs.pop("weight")
                return (model(**inputs).logits[:, :3].square().mean((1, 2)) * weight).mean()

        return Subclass

    rows = token_rows(score=[0.5, 2.0, 1.0, 3.0], weight=[9.0] * 4)
    assert_trains_as_upstream(ours, methods, rows=rows, collator=collator, remove_unused_columns=removes)


@BOTH
@pytest.mark.parametrize("form", [lambda a, b: {"forget": a, "retain": b}, lambda a, b: (a, b)], ids=["dict", "tuple"])
@pytest.mark.parametrize("through", ["the model", "super"])
def test_a_batch_may_hold_several_batches(ours, form, through):
    def methods(base):
        class Subclass(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                parts = inputs.values() if isinstance(inputs, dict) else inputs
                loss_of = super().compute_loss if through == "super" else lambda model, part: model(**part).loss
                forget, retain = (loss_of(model, part) for part in parts)
                return retain - 0.3 * forget

        return Subclass

    assert_trains_as_upstream(ours, methods, collator=lambda rows: form(padded(rows[:1]), padded(rows[1:])))


@BOTH
def test_a_subclass_may_use_any_name_that_upstream_leaves_free(ours):
    def methods(base):
        class Subclass(base):
            def __init__(self, *args):
                super().__init__(*args)
                self.loss, self._step, self._metrics, self._evaluation = "jsd", 0, {}, None

            def training_step(self, *args):
                self._step += 1
                return super().training_step(*args)

        return Subclass

    stock, swapped = assert_trains_as_upstream(ours, methods)
    assert (swapped.loss, swapped._step) == ("jsd", 2)
    swapped.evaluate()
    assert vars(swapped).keys() - vars(stock).keys() <= {"_ours", "_given_settings"}


def test_an_override_reaches_the_given_loss():
    class Doubled(CausalLMTrainer):
        def loss_terms(self, outputs, batch):
            return Term(2 * self.loss(outputs, batch).values, per="token")

    def trainer(cls, factor):
        def loss(outputs, batch):
            return Term(-factor * outputs.log_probs, per="token")

        return cls(tiny.lm(), tiny.arguments(), padded, token_rows(), loss=loss)

    tiny.assert_same_gradient(*map(tiny.trained_gradient, (trainer(Doubled, 1), trainer(CausalLMTrainer, 2))))


@BOTH
def test_eval_loss_is_made_of_what_prediction_step_returns(ours):
    def methods(base):
        class Subclass(base):
            def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
                loss, *rest = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
                return 2 * loss, *rest

        return Subclass

    assert built(ours, methods).evaluate()["eval_loss"] == pytest.approx(2 * built(ours).evaluate()["eval_loss"])


def test_terms_are_logged_once_if_training_step_runs_twice():
    class Twice(CausalLMTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            super().training_step(model, inputs, num_items_in_batch)
            return super().training_step(model, inputs, num_items_in_batch)

    def loss(outputs, batch):
        return {"nll": Term(-outputs.log_probs, "token"), "entropy": Term(outputs.entropy, "token", 0.1)}

    trainers = [
        cls(tiny.lm(), tiny.arguments(rows=2, accumulation=2), padded, token_rows(), loss=loss)
        for cls in (CausalLMTrainer, Twice)
    ]
    for trainer in trainers:
        trainer.train()
    once, twice = (trainer.state.log_history[0] for trainer in trainers)
    for name in "loss", "nll_loss", "entropy_loss":
        assert twice[name] == pytest.approx(once[name])


def test_a_term_is_logged_as_its_mean_over_the_steps_that_have_it():
    def loss(outputs, batch):
        rare = Term(outputs[:, 0] * 0 + 7, per="is_rare")
        return {"main": Term(outputs.square().mean(1), per="example"), "rare": rare}

    rows = [{"x": x, "is_rare": place == 2} for place, x in enumerate(jobs.vectors(5, 4))]
    trainer = LossTrainer(jobs.Network(), tiny.arguments(rows=1, max_steps=5, logging_steps=5), None, rows, loss=loss)
    trainer.train()
    assert trainer.state.log_history[0]["rare_loss"] == pytest.approx(7)


class Graphs(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.node = nn.Linear(3, 1)

    def forward(self, x, graph, y):
        pooled = torch.zeros_like(y).index_add(0, graph, self.node(x)[:, 0])
        return {"loss": F.mse_loss(pooled, y), "logits": pooled}


def test_graphs_count_as_the_rows_that_were_collated():
    def collator(rows):
        graph = torch.cat([torch.full((len(row["x"]),), place) for place, row in enumerate(rows)])
        return {"x": torch.cat([row["x"] for row in rows]), "graph": graph, "y": torch.stack([r["y"] for r in rows])}

    rows = [{"x": jobs.vectors(nodes, 3), "y": torch.tensor(nodes / 4)} for nodes in (1, 2, 9, 12)]
    trainer = built(LossTrainer, model=Graphs, rows=rows, collator=collator, label_names=["y"])
    whole = Graphs()(**collator(rows))["loss"].item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(whole)
    expected = tiny.gradient_of(lambda model: model(**collator(rows))["loss"], trainer.model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@BOTH
def test_arguments_that_a_collator_fills_with_lists_mean_what_they_list(ours):
    def collator(rows):
        return padded(rows) | {"position_ids": [None] * len(rows), "use_cache": [True] * len(rows)}

    gradients = [tiny.trained_gradient(built(ours, collator=each)) for each in (collator, padded)]
    tiny.assert_same_gradient(*gradients)


def test_labels_that_a_collator_fills_with_none_are_left_out():
    def collator(rows):
        return padded(rows) | {"labels": [None] * len(rows)}

    gradients = [tiny.trained_gradient(built(CausalLMTrainer, collator=each)) for each in (collator, padded)]
    tiny.assert_same_gradient(*gradients)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 6)

    def forward(self, x, labels):
        logits, boxes = self.layer(x).split([2, 4], 1)
        parts = {"class": logits.square().mean(), "box": (boxes - labels).abs().mean()}
        return {"loss": sum(parts.values()), "loss_dict": parts, "logits": logits, "boxes": boxes}


def test_predictions_hold_what_upstreams_hold_in_its_order():
    rows = [{"x": x, "labels": y} for x, y in jobs.vectors(4, 2, 4)]
    stock, ours = (built(base, None, Detector, rows, None).predict(rows).predictions for base in (Trainer, LossTrainer))
    torch.testing.assert_close(ours, stock)


def test_a_language_models_predictions_hold_its_other_outputs_too():
    def model():
        return tiny.lm(output_hidden_states=True)

    rows = Dataset.from_dict({"input_ids": [[4, 5, 6], [7, 8, 9]]})
    stock, ours = (built(base, model=model).predict(rows).predictions for base in (Trainer, CausalLMTrainer))
    torch.testing.assert_close(ours, stock)


@BOTH
@pytest.mark.parametrize("reads", ["loss", "logits"])
def test_an_override_that_calls_the_model_leaves_out_the_padding(ours, reads):
    def methods(base):
        class Subclass(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                outputs = model(**inputs)
                if reads == "loss":
                    return outputs.loss
                return F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten())

        return Subclass

    assert assert_trains_as_upstream(ours, methods)[1].fast_path_report()["packing"].on


# ---- GRPO ----


def grpo(cls):
    rows = Dataset.from_dict({"prompt": ["abc", "def"]})
    return policies.trainer(tiny.lm(), cls, rows, GRPOConfig, generation_kwargs=None, arguments={"eval_dataset": rows})


def test_grpo_evaluates_rollouts_that_an_override_made_without_super():
    def evaluated(base):
        class Fixed(base):
            def _generate_and_score_completions(self, inputs):
                ids = torch.arange(len(inputs) * 6).view(-1, 6) % 20 + 3
                batch = {"prompt_ids": ids[:, :3], "completion_ids": ids[:, 3:]}
                batch |= {"prompt_mask": torch.ones_like(ids[:, :3]), "completion_mask": torch.ones_like(ids[:, 3:])}
                count = batch["completion_mask"].sum()
                return batch | {"advantages": torch.arange(len(ids)) - 1.0, "num_items_in_batch": count}

        trainer = grpo(Fixed)
        return tiny.trained_gradient(trainer), trainer.evaluate()["eval_loss"]

    (gradient, loss), (our_gradient, our_loss) = evaluated(GRPOTrainer), evaluated(CustomGRPOTrainer)
    tiny.assert_same_gradient(our_gradient, gradient)
    assert our_loss == pytest.approx(loss) != 0


def test_a_grpo_override_may_ask_for_trls_head():
    def gradient(base):
        class Own(base):
            def _compute_loss(self, model, inputs):
                ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
                mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
                labels = ids.masked_fill(mask == 0, -100)
                outputs = model(input_ids=ids, attention_mask=mask, labels=labels, fused_lm_head=True)
                return -(outputs.log_probs.sum(1) * inputs["advantages"]).mean()

        return tiny.trained_gradient(grpo(Own))

    tiny.assert_same_gradient(gradient(CustomGRPOTrainer), gradient(GRPOTrainer), 1e-3)


def test_each_evaluation_set_of_grpo_has_its_own_reward():
    def length(prompts, **_):
        return [float(len(prompt)) for prompt in prompts]

    sets = {name: Dataset.from_dict({"prompt": [name] * 2}) for name in ("ab", "abcde")}
    trainer = policies.trainer(tiny.lm(), arguments={"eval_dataset": sets, "reward_funcs": length})
    logged = trainer.evaluate(), {name: value for entry in trainer.state.log_history for name, value in entry.items()}
    for figures in logged:
        assert (figures["eval_ab_reward"], figures["eval_abcde_reward"]) == (2, 5)
