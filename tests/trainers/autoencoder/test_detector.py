"""Ensembles and their folds, the combined score, and stopping."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from trainersmith import AutoencoderCollator, AutoencoderTrainer, losses, models
from trainersmith.errors import ModelError, SettingError

import tiny
from tiny_autoencoders import trainer_for

WHOLE = {"rows": 500, "per_device_eval_batch_size": 500}


def numbers(rows, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 2)), columns=["a", "b"])


def scaled(frame, train):
    return torch.tensor(((frame - train.mean()) / train.std(ddof=0)).to_numpy(), dtype=torch.float32)


def ensemble(cls=models.Autoencoder):
    torch.manual_seed(0)
    return cls(models.AutoencoderConfig(input_shape=(2,), hidden_sizes=(4,), latent_size=2, members=3))


def errors_by_member(model, inputs):
    pairs = zip(model.encoder, model.decoder, strict=True)
    return torch.stack([(decoder(encoder(inputs)) - inputs).square().mean(1) for encoder, decoder in pairs], 1)


def watching(pairs):
    def loss(outputs, batch):
        if torch.is_grad_enabled():
            pairs.extend(zip(batch["id"].tolist(), batch["member_index"].tolist(), strict=True))
        return losses.MSE()(outputs, batch)

    return loss


class Collator(AutoencoderCollator):
    pass


@pytest.mark.parametrize(
    ("rows", "accumulation", "form", "collator"),
    [(60, 1, pd.DataFrame.copy, None), (7, 9, lambda frame: frame.to_dict("records"), Collator())],
)
def test_each_member_trains_on_all_folds_but_its_own_which_sets_the_threshold(rows, accumulation, form, collator):
    train, pairs = numbers(30), []
    settings = {"rows": rows, "accumulation": accumulation, "false_alarm_rate": 0.1}
    keywords = {"eval_dataset": None, "loss": watching(pairs), "data_collator": collator}
    trainer = trainer_for(model := ensemble(), form(train.assign(id=range(30))), settings=settings, **keywords)
    gradient, seen = tiny.trained_gradient(trainer), torch.zeros(30, 3, dtype=torch.bool)
    seen[tuple(zip(*pairs, strict=True))] = True
    assert len(pairs) == 60 and seen.sum(1).tolist() == [2] * 30 and seen.sum(0).tolist() == [20] * 3
    inputs = scaled(train, train)
    expected = tiny.gradient_of(lambda each: errors_by_member(each, inputs)[seen].mean(), ensemble())
    tiny.assert_same_gradient(gradient, expected)

    threshold = errors_by_member(model, inputs)[~seen].sort().values[27]  # 28 = ⌈31 × 0.9⌉
    scores = errors_by_member(model, scaled(numbers(40, 1), train)).mean(1).detach()
    found = trainer.detect_anomalies(numbers(40, 1))
    np.testing.assert_allclose(found.score, scores, rtol=1e-4)
    assert found.is_anomaly.tolist() == (scores > threshold).tolist() and found.is_anomaly.any()


def test_an_ensemble_reconstructs_with_the_mean_of_its_members_and_reloads():
    ensemble().save_pretrained("saved")
    model, inputs = models.Autoencoder.from_pretrained("saved"), torch.randn(5, 2)
    members = zip(ensemble().encoder, ensemble().decoder, strict=True)
    expected = torch.stack([decoder(encoder(inputs)) for encoder, decoder in members])
    torch.testing.assert_close(model(inputs).logits, expected.mean(0))
    torch.testing.assert_close(model.decode(model.encode(inputs)), expected.mean(0))
    chosen = torch.tensor([2, 0, 2, 0, 0])
    torch.testing.assert_close(model(inputs, chosen).logits, expected[chosen, range(5)])
    with pytest.raises(SettingError, match="members=2 is for a plain"):
        models.VariationalAutoencoderConfig(members=2)


class Subclass(models.Autoencoder):
    def forward(self, inputs):
        return super().forward(inputs)


class OwnRun(AutoencoderTrainer):
    def run_model(self, model, batch):
        return model(batch["inputs"])


class OwnLoss(AutoencoderTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, {name: inputs[name] for name in ("inputs", "id")}, *args, **kwargs)


class OwnBatch(AutoencoderTrainer):
    def prepare_batch(self, model, batch):
        return {name: batch[name] for name in ("inputs", "id")}


@pytest.mark.parametrize(
    ("cls", "build"),
    [
        (AutoencoderTrainer, lambda: nn.Sequential(ensemble())),
        (AutoencoderTrainer, lambda: ensemble(Subclass)),
        *((cls, ensemble) for cls in (OwnRun, OwnLoss, OwnBatch)),
    ],
)
def test_code_that_might_drop_a_rows_member_gets_rows_that_no_member_has_seen(cls, build):
    def loss(outputs, batch):
        seen.update(batch["id"].tolist())
        return losses.MSE()(outputs, batch)

    model, frame, seen = build(), numbers(60).assign(id=range(60)), set()
    (
        trainer := cls(model, tiny.arguments(rows=200, per_device_eval_batch_size=60), train_dataset=frame, loss=loss)
    ).train()
    found, inputs = trainer.detect_anomalies(frame), scaled(numbers(60), numbers(60))
    squares, table = (model(inputs).logits - inputs).square().detach().numpy(), numbers(60)
    held = [(squares[n] * table.var(ddof=0) / table.drop(n).var(ddof=0)).mean() for n in {*range(60)} - seen]
    assert len(seen) == 54 and found.is_anomaly.tolist() == (found.score > max(held)).tolist()
    np.testing.assert_allclose(found.score, squares.mean(1), rtol=1e-4)
    if build is ensemble:
        trainer.save_model("saved")
        stock = trainer_for(models.Autoencoder.from_pretrained("saved"), settings=WHOLE)
        pd.testing.assert_frame_equal(stock.detect_anomalies(frame), found)


def test_members_that_were_trained_apart_are_scored_apart_or_not_at_all():
    class PassesOn(AutoencoderTrainer):
        def run_model(self, model, batch):
            return super().run_model(model, batch)

    (trainer := trainer_for(ensemble(), numbers(9), settings=WHOLE)).train()
    trainer.save_model("saved")
    model = models.Autoencoder.from_pretrained("saved")
    expected = errors_by_member(model, scaled(numbers(5, 1), numbers(9))).mean(1).detach()
    np.testing.assert_allclose(PassesOn(model, tiny.arguments()).detect_anomalies(numbers(5, 1)).score, expected, 1e-4)
    with pytest.raises(ModelError, match="`member_index` didn't reach"):
        OwnRun(model, tiny.arguments()).detect_anomalies(numbers(5, 1))


def test_too_few_rows_for_the_rate_say_what_can_be_had_and_a_small_eval_set_gives_way_to_the_folds(caplog):
    trainer_for(ensemble(), numbers(30), eval_dataset=numbers(4, 1), settings=WHOLE).train()
    assert "only 30 rows, so about 1 normal row in 31" in caplog.text and "takes 99 normal rows" in caplog.text


def zeros(width):
    model = nn.Linear(width, width)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    return model


def test_the_combined_score_is_the_error_in_its_usual_units_plus_the_rarity_of_each_value():
    train = numbers(2000).assign(b=lambda frame: 0.4 * frame.b + np.sign(frame.a), kind=[*"xxxy"] * 500)
    held, settings = train.sample(300, random_state=0), WHOLE | {"learning_rate": 0.0, "anomaly_score": "combined"}
    (trainer := trainer_for(zeros(4), train, eval_dataset=held, settings=settings)).train()
    new = pd.DataFrame({"a": [0, 0, 2, 0, None], "b": [1, 0, 1, 1, 1], "kind": [*"xxxyx"]})

    columns = train[["a", "b"]]
    usual = np.array([*scaled(held[["a", "b"]], columns).square().mean(0), 1])
    errors = np.c_[scaled(new[["a", "b"]], columns).square(), np.ones(5)] / (usual + 0.1 * usual.mean())

    def rarity(name):
        width = 0.25 * train[name].clip(*train[name].quantile([0.05, 0.95])).std() / 0.9
        points = np.r_[new[name], np.linspace(-3, 3, 200)]
        density = np.exp(-0.5 * ((points[:, None] - train[name].to_numpy()) / width) ** 2).sum(1)
        return -2 * np.log(density[:5] / density[5:].max())

    parts = errors + 1.5 * np.c_[rarity("a"), rarity("b"), np.where(new.kind == "y", -2 * np.log(1 / 3), 0)]
    found = trainer.detect_anomalies(new)
    # The histogram's bins make the difference.
    np.testing.assert_allclose(found.score, np.nanmean(parts, 1), rtol=0.04)
    assert found.b_share[1] > 0.6 and found.a_share[4] == 0  # Row 1 lies in the gap, where its error is nil.

    trainer.save_model("saved")
    (again := trainer_for(zeros(4), settings=WHOLE)).load_model("saved")
    pd.testing.assert_frame_equal(again.detect_anomalies(new), found)
    (again := trainer_for(zeros(4), settings={"anomaly_score": "error"})).load_model("saved")
    with pytest.raises(SettingError, match="'error', but the model was trained with 'combined'"):
        again.detect_anomalies(new)


def test_the_false_alarm_rate_holds_on_small_tables():
    """With 24 columns, most rows hold some column's extreme, which must not vouch for itself."""
    flagged, random = [], np.random.default_rng(0)
    for _ in range(5):
        model = models.Autoencoder(models.AutoencoderConfig(input_shape=(24,), hidden_sizes=(4,), members=5))
        settings = WHOLE | {"learning_rate": 0.0, "anomaly_score": "combined", "false_alarm_rate": 0.1}
        frame = pd.DataFrame(random.normal(size=(399, 24)))
        (trainer := trainer_for(model, frame[:99], eval_dataset=None, settings=settings)).train()
        flagged.append(trainer.detect_anomalies(frame[99:]).is_anomaly.mean())
    assert 0.05 < np.mean(flagged) < 0.15


def stopping_trainer(**settings):
    torch.manual_seed(0)
    settings = WHOLE | {"max_steps": 200, "learning_rate": 0.5, "patience_steps": 8, "logging_steps": 99} | settings
    return trainer_for(nn.Linear(2, 2), numbers(60), eval_dataset=None, settings=settings | {"noise": "gaussian"})


def test_a_run_stops_once_the_held_out_error_has_not_fallen_for_its_patience_and_resumes_to_the_same_end():
    (whole := stopping_trainer(save_strategy="steps", save_steps=9)).train()
    end = whole.state.global_step
    errors = json.loads(Path(f"out/checkpoint-{end}/autoencoder.json").read_text())["held_out_errors"]
    assert list(errors) == [str(step) for step in range(2, end + 1, 2)] and 9 < end < 100
    *_, best, a, b, c, d = errors.values()
    assert min(a, b, c, d) >= 0.99 * best and best < errors["2"] / 2
    for step in (9, end):
        (resumed := stopping_trainer()).train(f"out/checkpoint-{step}")
        assert resumed.state.global_step == end and torch.equal(resumed.model.weight, whole.model.weight)
    (slow := stopping_trainer(learning_rate=0.02, max_steps=30)).train()
    assert slow.state.global_step == 30


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (numbers(9), {"anomaly_score": "best"}, "anomaly_score='best' is unknown"),
        (torch.ones(9, 2), {"anomaly_score": "combined"}, "is for a table"),
        (numbers(9), {"patience_steps": -1}, "`patience_steps` is -1"),
        (iter(torch.ones(9, 2)), {"patience_steps": 5}, "needs an `eval_dataset`"),
        (iter([{"a": 1, "b": 2}]), {"anomaly_score": "combined", "feature_columns": ["a", "b"]}, "an iterator can't"),
    ],
)
def test_a_bad_setting_is_named(data, settings, message):
    with pytest.raises(SettingError, match=message):
        trainer_for(nn.Linear(2, 2), data, eval_dataset=None, settings=settings).train()
