"""The batches that people's collators make, and the outputs that their models return."""

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForMaskedLM, Trainer, Wav2Vec2Config, Wav2Vec2ForCTC

import trainersmith as ts
from trainersmith import Term, models
from trainersmith.core.objective.own_loss import own_term
from trainersmith.core.objective.step import Step
from trainersmith.errors import ModelError, SettingError

import jobs
import tiny
from swaps import JOBS

BY_NAME = {job.name: job for job in JOBS}
supervised = pytest.mark.parametrize("job", [job for job in JOBS if not job.is_grpo], ids=lambda job: job.name)
IDS = [[3, 4, 5, 6, 7], [9, 8, 7], [5, 5, 6, 9], [11, 12]]
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]


def mean_nll(model, rows=IDS, **inputs):
    logits = [model(torch.tensor([ids]), **inputs).logits[0, :-1] for ids in rows]
    return F.cross_entropy(torch.cat(logits), torch.tensor([token for ids in rows for token in ids[1:]]))


# ---- Lists in a batch, and a leading 1 in a row ----


@supervised
def test_lists_in_a_batch_train_as_tensors_do(job):
    ours = job.trainer().data_collator

    def collator(rows):
        lists = {name: value.tolist() for name, value in ours(rows).items() if name in ("labels", "attention_mask")}
        return {"names": ["a"] * len(rows), **ours(rows), **lists, "unused": None}

    tiny.assert_same_gradient(tiny.trained_gradient(job.trainer(data_collator=collator)), job.gradient())


@pytest.mark.parametrize("name", ["AutoencoderTrainer", "CausalLMTrainer", "TextLossTrainer", "LossTrainer"])
def test_labels_that_are_all_none_count_as_no_labels(name):
    job = BY_NAME[name]
    ours = job.trainer().data_collator
    keywords = {"loss": lambda outputs, batch: outputs.logits.square().mean((1, 2))} if name == "LossTrainer" else {}

    def trainer(labels):
        def collator(rows):
            return labels(len(rows)) | {key: value for key, value in ours(rows).items() if key != "labels"}

        return job.trainer(data_collator=collator, **keywords)

    expected = tiny.trained_gradient(trainer(lambda count: {}))
    tiny.assert_same_gradient(
        tiny.trained_gradient(seeded := trainer(lambda count: {"labels": [None] * count})), expected
    )
    assert len(seeded.predict(seeded.eval_dataset).predictions) == 5


@pytest.mark.parametrize("cls", [ts.CausalLMTrainer, ts.LossTrainer])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_row_may_bring_a_mask_of_which_tokens_see_which(cls, attention):
    """Each row holds two documents, which must train as they would apart."""
    documents = [[3, 4, 5], [9, 8], [5, 6], [7, 7, 4]]
    rows = []
    for first, second in (documents[:2], documents[2:]):
        mask = torch.block_diag(*(torch.ones(len(ids), len(ids)).tril() for ids in (first, second))).long()
        row = {"input_ids": first + second, "labels": [*first, -100, *second[1:]]}
        rows.append({name: np.array([ids] if cls is ts.CausalLMTrainer else ids) for name, ids in row.items()})
        rows[-1]["attention_mask"] = mask[None].numpy()
    trainer = cls(tiny.lm(attn_implementation=attention), tiny.arguments(), train_dataset=rows)
    expected = tiny.gradient_of(lambda model: mean_nll(model, documents), tiny.lm())
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


class Positionwise(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.masks = nn.Linear(5, 5), set()

    def forward(self, x, attention_mask):
        self.masks.add(tuple(attention_mask.shape[1:]))
        return self.layer(x)


@pytest.mark.parametrize(
    ("shape", "mask", "seen"),
    [
        ((1, 5, 5), (1, 5, 5), (1, 5, 5)),
        ((5, 5), (1, 5, 5), (1, 5, 5)),
        ((1, 5, 5), (1, 5), (5,)),
        ((5, 5), (1, 5), (5,)),
    ],
)
def test_an_autoencoders_rows_may_have_a_leading_one(shape, mask, seen):
    data = jobs.vectors(4, *shape)
    rows = [{"x": x.numpy(), "attention_mask": np.ones(mask)} for x in data]
    trainer = ts.AutoencoderTrainer(Positionwise(), tiny.arguments(rows=2, accumulation=2), train_dataset=rows)
    expected = tiny.gradient_of(lambda model: F.mse_loss(model.layer(data), data), Positionwise())
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert trainer.model.masks == {seen}


def test_shift_labels_are_the_labels_of_the_next_positions():
    rows = [{"input_ids": ids, "shift_labels": [-100, *ids[2:], -100]} for ids in IDS[:3]]
    same = [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in IDS[:3]]
    actual, expected = (
        tiny.trained_gradient(ts.CausalLMTrainer(tiny.lm(), tiny.arguments(), None, r)) for r in (rows, same)
    )
    tiny.assert_same_gradient(actual, expected)


@pytest.mark.parametrize("split", [(4, 1), (2, 2), (1, 4)])
@pytest.mark.parametrize("column", ["sample_weight", "token_weights"])
def test_a_row_without_a_weight_counts_once(column, split):
    rows = [{"input_ids": ids} for ids in IDS]
    rows[1][column] = 3.0 if column == "sample_weight" else [3.0] * 3
    trainer = ts.CausalLMTrainer(tiny.lm(), tiny.arguments(ts.LossArguments, *split), None, rows)
    expected = tiny.gradient_of(lambda model: mean_nll(model, [*IDS, IDS[1], IDS[1]]), tiny.lm())
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


# ---- What a model returns ----


class LossFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = tiny.lm()

    def forward(self, input_ids, attention_mask=None, labels=None):
        outputs = self.lm(input_ids, attention_mask, labels=labels)
        return 2 * outputs.loss, outputs.logits


@pytest.mark.parametrize("cls", [ts.CausalLMTrainer, ts.LossTrainer])
def test_a_tuple_that_starts_with_the_loss_is_read_as_trainer_reads_it(cls):
    trainer = cls(LossFirst(), tiny.arguments(), None, ROWS, loss=lambda outputs, batch: outputs.loss)
    assert trainer.predict(ROWS).predictions.shape == (4, 5, tiny.VOCAB)
    expected = tiny.gradient_of(lambda model: 2 * mean_nll(model.lm), LossFirst())
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x, age, height):
        ages, heights = self.layer(x).unbind(1)
        return {"loss": F.mse_loss(ages, age) + F.mse_loss(heights, height), "ages": ages, "heights": heights}


PEOPLE = [{"x": x, "age": float(row), "height": 2.0 * row} for row, x in enumerate(jobs.vectors(5, 4))]


def evaluated_with(compute_metrics, cls=ts.LossTrainer, model=None, rows=PEOPLE, **settings):
    torch.manual_seed(0)
    args = tiny.arguments(per_device_eval_batch_size=2, **settings)
    return cls(model or TwoHeads(), args, eval_dataset=rows, compute_metrics=compute_metrics).evaluate()


def received(*args, **kwargs):
    seen = []
    evaluated_with(lambda result: seen.append((result.predictions, result.label_ids)) or {}, *args, **kwargs)
    return seen[0]


def test_compute_metrics_gets_what_trainer_gives_it_for_label_names():
    np.testing.assert_equal(received(label_names=["age", "height"]), received(Trainer, label_names=["age", "height"]))


def test_compute_metrics_runs_without_labels_and_is_told_of_label_names(caplog):
    assert evaluated_with(lambda result: {"rows": len(result.predictions[0])})["eval_rows"] == 5
    assert "label_names" in caplog.text and "'age', 'height'" in caplog.text
    with pytest.raises(SettingError, match="label_names"):
        evaluated_with(lambda result: {"age": result.label_ids[0].mean()})


def test_the_trainer_says_why_compute_metrics_cannot_run_batch_by_batch(caplog):
    evaluated_with(lambda result, compute_result: {}, batch_eval_metrics=True)
    assert "compute_metrics was not called. No labels" in caplog.text


@supervised
def test_label_names_choose_the_labels_in_every_trainer(job):
    rows, seen = [row | {"group": number} for number, row in enumerate(job.rows[:5])], []
    trainer = job.trainer(
        {"label_names": ["group"]}, compute_metrics=lambda result: seen.append(result.label_ids) or {}
    )
    trainer.evaluate(rows)
    assert seen[0].tolist() == [0, 1, 2, 3, 4]


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, labels):
        boxes = self.layer(x)
        return {"loss": boxes.square().mean(), "boxes": boxes, "more": {"left": boxes[:, 0], "top": boxes[:, 1]}}


def test_dicts_in_the_labels_and_the_outputs_reach_compute_metrics_as_under_trainer():
    rows = [{"x": x, "labels": {"boxes": torch.ones(row + 1, 4)}} for row, x in enumerate(jobs.vectors(4, 4))]

    def collator(rows):
        return {"x": torch.stack([row["x"] for row in rows]), "labels": [row["labels"] for row in rows]}

    def seen_by(cls):
        torch.manual_seed(0)
        seen, args = [], tiny.arguments(per_device_eval_batch_size=2, eval_do_concat_batches=False)
        cls(
            Detector(), args, collator, eval_dataset=rows, compute_metrics=lambda r: seen.append(tuple(r)) or {}
        ).evaluate()
        return seen[0]

    np.testing.assert_equal(ours := seen_by(ts.LossTrainer), seen_by(Trainer))
    assert ours[0][0][1].keys() == {"left", "top"} and ours[1][1][1]["boxes"].shape == (4, 4)


# ---- A model that can see its labels ----


def bert(**settings):
    torch.manual_seed(0)
    return AutoModelForMaskedLM.from_config(tiny.lm_config("bert", initializer_range=0.02, **settings))


class Unmasked(nn.Module):
    """Each position adds the mean of all the others."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(tiny.VOCAB, 8), nn.Linear(8, tiny.VOCAB)

    def get_input_embeddings(self):
        return self.table

    def forward(self, input_ids=None, attention_mask=None, inputs_embeds=None, decoder_input_ids=None):
        ids = input_ids if decoder_input_ids is None else decoder_input_ids
        hidden = self.table(ids) if inputs_embeds is None else inputs_embeds
        return self.head(hidden + hidden.mean(1, keepdim=True))


@pytest.mark.parametrize("action", ["train", "evaluate"])
@pytest.mark.parametrize(
    ("cls", "model"),
    [
        (ts.CausalLMTrainer, bert),
        *((cls, Unmasked) for cls in (ts.CausalLMTrainer, ts.EmbedsTrainer, ts.EncoderDecoderTrainer)),
    ],
)
def test_a_model_that_can_see_its_labels_is_refused(cls, model, action):
    args = tiny.arguments(ts.EncoderDecoderArguments, decoder_start_token_id=tiny.PAD)
    trainer = cls(model(), args, None, jobs.pairs(), jobs.pairs(), tiny.tokenizer())
    with pytest.raises(ModelError, match="can see the tokens that it is to predict"):
        getattr(trainer, action)()


def test_a_model_may_read_in_both_directions_if_its_labels_are_hidden_from_it():
    rows = [{"input_ids": [3, 2, 5, 2], "labels": [-100, 4, -100, 6]}]
    assert ts.CausalLMTrainer(bert(), tiny.arguments(), None, rows).train().global_step == 1


# ---- An override of embed_prompt ----


@pytest.mark.parametrize("name", ["EmbedsTrainer", "EmbedsGRPOTrainer"])
def test_loading_a_model_says_that_an_override_built_its_prompts(name, caplog):
    job = BY_NAME[name]

    class Doubling(job.trainer_class):
        def embed_prompt(self, model, batch):
            embeds, mask = model.embed_prompt(batch)
            return 2 * embeds, mask

    for cls, folder in ((None, "plain"), (Doubling, "doubled")):
        trainer = job.trainer(cls=cls)
        trainer.train()
        trainer.save_model(folder)
    models.PromptedLM.from_pretrained("plain")
    assert "embed_prompt" not in caplog.text
    models.PromptedLM.from_pretrained("doubled").save_pretrained("copy")
    caplog.clear()
    reloaded = models.PromptedLM.from_pretrained("copy")
    assert "Doubling.embed_prompt" in caplog.text

    job.trainer(model=reloaded, prompt_encoder=None).train()
    assert "this trainer doesn't override embed_prompt" in caplog.text


class Halving(models.PromptedLM):
    def embed_prompt(self, batch):
        embeds, mask = super().embed_prompt(batch)
        return embeds / 2, mask


def test_a_subclass_of_the_model_loads_quietly_only_through_itself(caplog):
    Halving(tiny.lm()).save_pretrained("saved")
    Halving.from_pretrained("saved")
    assert "embed_prompt" not in caplog.text
    models.PromptedLM.from_pretrained("saved")
    assert "Halving.embed_prompt" in caplog.text


# ---- Where swapping in must not change the result ----


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_label_smoothing_shifts_a_causal_models_labels_as_trainer_does(family):
    def gradient(cls):
        args = tiny.arguments(rows=1, accumulation=4, label_smoothing_factor=0.1)
        return tiny.trained_gradient(cls(tiny.lm(family), args, None, ROWS))

    tiny.assert_same_gradient(gradient(ts.LossTrainer), gradient(Trainer))


@pytest.mark.parametrize("cls", [ts.LossTrainer, ts.CausalLMTrainer])
@pytest.mark.parametrize(
    "config",
    [
        peft.PolyConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj"], n_tasks=2, n_skills=1, r=2, init_weights=False
        ),
        peft.MultitaskPromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, num_tasks=2),
    ],
    ids=["poly", "multitask"],
)
def test_the_columns_that_an_adapter_reads_reach_it(cls, config):
    rows = [{"input_ids": [3 + task, 4, 5], "labels": [-100, 4, 5], "task_ids": task} for task in (0, 1, 1)]
    model = peft.get_peft_model(tiny.lm(), config)
    expected = tiny.gradient_of(lambda model: model(**torch.utils.data.default_collate(tensors(rows))).loss, model)
    tiny.assert_same_gradient(tiny.trained_gradient(cls(model, tiny.arguments(), None, rows)), expected)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("split", [(3, 1), (2, 2), (1, 3)])
def test_a_ctc_loss_is_reduced_over_the_step_as_the_model_reduces_it_over_a_batch(reduction, split):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}
    no_dropout = {name: 0.0 for name in Wav2Vec2Config().to_dict() if "drop" in name}
    config = Wav2Vec2Config(vocab_size=9, apply_spec_augment=False, ctc_loss_reduction=reduction, **sizes, **no_dropout)
    model, labels = Wav2Vec2ForCTC(config), [[1, 2, 3, 4, 5, 6], [7], [2, 8]]
    rows = [{"input_values": x, "labels": ids} for x, ids in zip(jobs.vectors(3, 64), labels, strict=True)]

    def whole_batch(model):
        return model(**ts.TensorCollator()(rows)).loss

    loss, expected = whole_batch(model).item(), tiny.gradient_of(whole_batch, model)
    trainer = ts.LossTrainer(
        model, tiny.arguments(ts.LossArguments, *split, per_device_eval_batch_size=split[0]), None, rows
    )
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss / 3 if reduction == "sum" else loss, rel=1e-5)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(loss, rel=1e-5)


def tensors(rows):
    return [{name: torch.tensor(value) for name, value in row.items()} for row in rows]


def test_the_means_of_data_parallel_replicas_are_weighed_by_their_labels():
    labels = torch.tensor([[1, 2, 3], [1, -100, -100], [-100, 2, -100]])
    losses = torch.rand(3, 3).masked_fill(labels == -100, 0)
    # As `nn.DataParallel` deals them, the first replica has two rows and the second has one.
    means = torch.stack([losses[:2].sum() / 4, losses[2:].sum() / 1])
    term = own_term(nn.Identity(), {"loss": means}, batch := {"labels": labels}, "token", replicas=2)
    assert Step([batch]).shares({"loss": term}, batch)["loss"] == pytest.approx(losses.sum() / 5)


# ---- Terms that only some batches have ----


def sometimes(outputs, batch):
    errors = (outputs - batch["labels"]).square().mean(1)
    return {"fit": errors} | ({"extra": errors * batch["flag"]} if batch["flag"].any() else {})


FLAGGED = [row | {"flag": number < 2} for number, row in enumerate(jobs.regression_rows()[:4])]


def flagged_error(model):
    batch = torch.utils.data.default_collate(FLAGGED)
    return ((model(batch["x"]) - batch["labels"]).square().mean(1) * batch["flag"]).mean()


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_term_that_only_some_batches_have_is_a_mean_over_all_rows(size):
    trainer = ts.LossTrainer(jobs.Network(), tiny.arguments(per_device_eval_batch_size=size), loss=sometimes)
    assert trainer.evaluate(FLAGGED)["eval_extra_loss"] == pytest.approx(flagged_error(jobs.Network()).item())


def test_a_constant_zero_for_one_micro_batch_adds_nothing():
    def loss(outputs, batch):
        return Term(sometimes(outputs, batch)["extra"]) if batch["flag"].any() else torch.tensor(0.0)

    trainer = ts.LossTrainer(jobs.Network(), tiny.arguments(rows=1, accumulation=4), None, FLAGGED, loss=loss)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), tiny.gradient_of(flagged_error, jobs.Network()))
