import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from trainersmith import AutoencoderArguments, AutoencoderCollator, AutoencoderTrainer, losses, models
from trainersmith.errors import DataError, SettingError

import tiny
from tiny_autoencoders import trainer_for

NAN = np.nan
FRAME = pd.DataFrame(
    {
        "id": list("abcdefg"),
        "price": [1e9 + 1, 1e9 + 3, NAN, 1e9 + 2, 1e9 + 9, NAN, 1e9],
        "kind": ["x", "y", "x", None, "x", "y", "x"],
        "rate": [0.01, 0.02, 0.01, 0.03, NAN, 0.02, 0.05],
        "label": 0,
    }
)
LABELLED = FRAME.assign(label=[0, 0, 1, 0, 1, 0, 0])


def encoded(frame):
    """The vectors of `frame` under the statistics of FRAME, and which of their entries are there."""
    price, rate = ((frame[name] - FRAME[name].mean()) / FRAME[name].std(ddof=0) for name in ("price", "rate"))
    kinds = [(frame.kind == value).astype(float).where(frame.kind.notna()) for value in "xy"]
    values = torch.tensor(np.stack([price, *kinds, rate], 1), dtype=torch.float32)
    return torch.where(values.isnan(), torch.tensor([0, 4 / 6, 2 / 6, 0]), values), ~values.isnan()


def linear(width=4):
    torch.manual_seed(0)
    return nn.Linear(width, width)


def squared_errors(model, frame):
    inputs, present = encoded(frame)
    return (model(inputs) - inputs).square() * present, present


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


@pytest.mark.parametrize(("rows", "accumulation"), [(7, 1), (1, 7), (3, 3)])
@pytest.mark.parametrize("form", [pd.DataFrame.copy, records])
def test_missing_values_are_imputed_and_left_out_of_the_loss_in_any_split(rows, accumulation, form):
    def objective(model):
        errors, present = squared_errors(model, FRAME)
        return errors.sum() / present.sum()

    settings = {"rows": rows, "accumulation": accumulation, "per_device_eval_batch_size": rows}
    trainer = trainer_for(linear(), form(FRAME), settings=settings)
    metrics = trainer.evaluate()
    assert [metrics["eval_loss"], metrics["eval_mse"]] == pytest.approx([objective(linear()).item()] * 2, rel=1e-5)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), tiny.gradient_of(objective, linear()))


def test_cached_rows_and_a_subclass_of_the_collator_train_alike():
    class Collator(AutoencoderCollator):
        def __call__(self, rows):
            return super().__call__(rows)

    settings = {"rows": 1, "max_steps": 15, "learning_rate": 0.1}
    cached, plain = (trainer_for(linear(), FRAME, settings=settings, data_collator=each) for each in (None, Collator()))
    tiny.assert_same_gradient(tiny.trained_gradient(cached), tiny.trained_gradient(plain))


def test_each_row_gets_a_score_with_each_columns_share_whatever_the_order_of_the_columns():
    other = FRAME.assign(kind=["y", *FRAME.kind[1:]], rate=FRAME.rate * 3)
    errors, present = (each.detach().numpy() for each in squared_errors(linear(), other))
    found = trainer_for(linear(), FRAME).detect_anomalies(other[other.columns[::-1]])
    assert found.index.tolist() == list("abcdefg")
    np.testing.assert_allclose(found.score, errors.sum(1) / present.sum(1), rtol=1e-5)
    shares = np.stack([errors[:, 0], errors[:, 1:3].sum(1), errors[:, 3]], 1) / errors.sum(1, keepdims=True)
    np.testing.assert_allclose(found[["price_share", "kind_share", "rate_share"]], shares, atol=1e-6)


def test_a_reconstruction_is_in_the_tables_own_units():
    model = linear()
    model.load_state_dict({"weight": torch.eye(4), "bias": torch.zeros(4)})
    filled = FRAME.fillna({"price": FRAME.price.mean(), "rate": FRAME.rate.mean(), "kind": "x"})
    result = trainer_for(model, FRAME).reconstruct(FRAME)
    pd.testing.assert_frame_equal(result, filled[["price", "kind", "rate"]], atol=1e-5, rtol=0)


def test_bare_arrays_are_the_columns_in_their_order():
    frame = FRAME[["price", "rate"]] - [1e9, 0]
    trainer = trainer_for(linear(2), frame)
    np.testing.assert_allclose(trainer.reconstruct(frame.to_numpy()), trainer.reconstruct(frame), rtol=1e-5)
    with pytest.raises(DataError, match=r"shape \(3,\).*\['price', 'rate'\]"):
        trainer.reconstruct(np.ones((2, 3)))


def test_a_bounded_output_gets_columns_scaled_to_its_range():
    frame = FRAME[["rate"]].dropna()
    trainer = trainer_for(linear(1), frame, loss=losses.BCE())
    np.testing.assert_allclose(trainer.predict(frame * 2).label_ids, (frame * 2 - 0.01) / 0.04, atol=1e-6)


def test_the_log_says_which_columns_are_used_and_why_the_others_are_not(caplog):
    others = {"customerId": range(7), "note": list("tuvwxyz"), "empty": NAN, "site": 1}
    frame = FRAME.assign(**others, day=pd.date_range("2020-01-01", periods=7), code=range(7))
    trainer = trainer_for(linear(), frame, settings={"ignore_columns": ["site"], "id_column": "code"})
    assert trainer.detect_anomalies(frame).index.tolist() == list(range(7))
    assert "4 values for each row, from the columns ['price', 'rate'] (scaled) and ['kind'] (one-hot)" in caplog.text
    reasons = {"customerId": "it identifies", "code": "it identifies", "note": "it is text with 7", "label": "it holds"}
    reasons |= {"empty": "it has no values", "site": "it is in `ignore", "day": "its values are of the kind 'datetime"}
    for name, reason in reasons.items():
        assert f"{name!r} is left out: {reason}" in caplog.text


def test_feature_columns_choose_the_columns_and_their_order_in_a_stream_too():
    stream = datasets.Dataset.from_pandas(FRAME).to_iterable_dataset()
    result = trainer_for(linear(2), stream, settings={"feature_columns": ["rate", "price"]}).predict(stream)
    inputs, present = encoded(FRAME)
    np.testing.assert_allclose(result.label_ids, inputs.masked_fill(~present, -100)[:, [3, 0]], atol=1e-6)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.rename(columns={"rate": "Rate"}), r"lack the columns \['rate'\].*'Rate'"),
        (FRAME.assign(rate=[*"1234", "n/a", *"12"]), "'rate' holds numbers, but row 4 has 'n/a'"),
        (FRAME.assign(rate=[1, 2, 3, 4, np.inf, 1, 1]), "'rate' has an infinite value in row 4"),
    ],
)
def test_a_bad_table_is_named(frame, message):
    with pytest.raises(DataError, match=message):
        trainer_for(linear(), FRAME).detect_anomalies(frame)


@pytest.mark.parametrize(
    "settings",
    [{"feature_columns": ["cost"]}, {"ignore_columns": ["cost"]}, {"id_column": "key"}, {"false_alarm_rate": 5}],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        trainer_for(linear(), FRAME, settings=settings).train()


@pytest.mark.parametrize(("labels", "settings"), [({0: 0, 1: 1}, {}), ({0: "A", 1: "B"}, {"normal_label": "A"})])
def test_labels_give_roc_auc_and_average_precision_of_scores_without_noise(labels, settings):
    errors, present = squared_errors(linear(), FRAME)
    scores, truth = (errors.sum(1) / present.sum(1)).detach().numpy(), LABELLED.label.to_numpy() == 1
    frame, settings = FRAME.assign(label=LABELLED.label.map(labels)), settings | {"noise": "gaussian", "noise_level": 9}
    metrics = trainer_for(linear(), FRAME.drop(columns="label"), settings=settings).evaluate(frame)
    assert metrics["eval_roc_auc"] == pytest.approx((scores[truth, None] > scores[~truth]).mean())
    precisions = [truth[scores >= score].mean() for score in scores[truth]]
    assert metrics["eval_average_precision"] == pytest.approx(np.mean(precisions))


def test_a_compute_loss_override_gets_no_label_and_keeps_the_ranking():
    class Overriding(AutoencoderTrainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            outputs = model(**inputs)
            return (outputs.sum(), outputs) if return_outputs else outputs.sum()

    frame = LABELLED.ffill()
    metrics = Overriding(linear(), tiny.arguments(), train_dataset=FRAME).evaluate(frame)
    errors, truth = squared_errors(linear(), frame)[0].mean(1).detach().numpy(), frame.label.to_numpy() == 1
    assert metrics["eval_roc_auc"] == pytest.approx((errors[truth, None] > errors[~truth]).mean())


def test_an_override_of_run_model_is_what_is_scored():
    class Zeros(AutoencoderTrainer):
        def run_model(self, model, batch):
            return 0 * super().run_model(model, batch)

    inputs, present = encoded(FRAME)
    found = Zeros(linear(), tiny.arguments(), train_dataset=FRAME).detect_anomalies(FRAME)
    np.testing.assert_allclose(found.score, (inputs.square() * present).sum(1) / present.sum(1), rtol=1e-5)


def test_labels_that_dont_say_what_is_normal_draw_a_warning(caplog):
    assert "eval_roc_auc" not in trainer_for(linear(), FRAME).evaluate(FRAME.assign(label=LABELLED.label * 2 - 1))
    assert "Set `normal_label` to the one of ['-1', '1']" in caplog.text


def numbers(rows, seed):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 2)), columns=["a", "b"])


def test_the_threshold_flags_the_chosen_share_of_the_normal_held_out_rows():
    held = pd.concat([numbers(99, 1).assign(label=0), (numbers(5, 2) + 99).assign(label=1)])
    settings = {"false_alarm_rate": 0.1, "learning_rate": 0.0, "per_device_eval_batch_size": 50}
    trainer = trainer_for(linear(2), numbers(20, 0), eval_dataset=held, settings=settings)
    trainer.train()
    flags = trainer.detect_anomalies(held).is_anomaly
    assert (flags[:99].sum(), flags[99:].sum()) == (9, 5)


def test_without_an_eval_dataset_the_threshold_comes_from_rows_that_are_not_trained_on(caplog):
    frame, seen = numbers(100, 0).assign(id=range(100)), set()

    def loss(outputs, batch):
        seen.update(batch["id"].tolist())
        return losses.MSE()(outputs, batch)

    trainer = trainer_for(linear(2), frame, eval_dataset=None, loss=loss, settings={"rows": 100, "learning_rate": 0.1})
    trainer.train()
    found = trainer.detect_anomalies(frame)
    assert len(seen) == 90 and found.is_anomaly.any() and "1 normal row in 11" in caplog.text
    assert found.is_anomaly.tolist() == (found.score > found.score.drop(seen).max()).tolist()


@pytest.mark.parametrize("rows", [1, 7])
def test_a_variational_models_score_has_no_random_draw(rows):
    model = models.VariationalAutoencoder(models.VariationalAutoencoderConfig(input_shape=(4,)))
    errors, present = squared_errors(lambda inputs: model.decode(model.encode(inputs)), FRAME)
    found = trainer_for(model, FRAME, settings={"per_device_eval_batch_size": rows}).detect_anomalies(FRAME)
    np.testing.assert_allclose(found.score, (errors.sum(1) / present.sum(1)).detach(), rtol=1e-5)


def test_an_anomaly_in_a_small_column_is_found_beside_a_large_one():
    def rows(count, seed, shift):
        base = numbers(count, seed)
        return pd.DataFrame({"large": 5000 + 1000 * base.a, "small": 0.01 + 0.001 * (base.a + 0.1 * base.b + shift)})

    model = models.Autoencoder(models.AutoencoderConfig(input_shape=(2,), hidden_sizes=(), latent_size=1))
    args = tiny.arguments(AutoencoderArguments, rows=64, max_steps=60, learning_rate=0.1, logging_steps=99)
    trainer = AutoencoderTrainer(model, args, train_dataset=rows(200, 0, 0))
    trainer.train()
    test = pd.concat([rows(40, 1, 0).assign(label=0), rows(10, 2, 2).assign(label=1)])
    assert trainer.evaluate(test)["eval_roc_auc"] == 1
    assert list(trainer.sample(2)) == list(trainer.interpolate(test.iloc[0], test.iloc[1])) == ["large", "small"]
