"""What counts as normal, and what can't."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from trainersmith import losses
from trainersmith.errors import DataError, SettingError

from tiny_autoencoders import trainer_for

STILL = {"learning_rate": 0.0, "rows": 500, "per_device_eval_batch_size": 500}


def zeros(width=2):
    """A model that reconstructs every row as the mean, so that a score is the row's mean square once standardised."""
    model = nn.Linear(width, width)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    return model


def numbers(rows, seed, shift=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(shift, size=(rows, 2)), columns=["a", "b"])


def scores_of(frame, train):
    return (((frame[["a", "b"]] - train.mean()) / train.std(ddof=0)) ** 2).mean(axis=1).to_numpy()


def with_faults(normal="normal", fault="fault"):
    frame = pd.concat([numbers(90, 0).assign(label=normal), numbers(10, 1, shift=8).assign(label=fault)])
    return frame.assign(id=range(100)).sample(frac=1, random_state=0)


def trained(model, data, settings=None, **keywords):
    """The trainer, and the ids of the rows that it trained on."""
    seen = set()

    def loss(outputs, batch):
        seen.update(batch["id"].tolist() if "id" in batch and torch.is_grad_enabled() else ())
        return losses.MSE()(outputs, batch)

    trainer = trainer_for(
        model, data, settings=STILL | (settings or {}), loss=loss, **{"eval_dataset": None} | keywords
    )
    trainer.train()
    return trainer, seen


def with_class_names(frame):
    return datasets.Dataset.from_pandas(frame, preserve_index=False).class_encode_column("label")


@pytest.mark.parametrize(
    ("labels", "settings", "form"),
    [
        (("normal", "fault"), {}, pd.DataFrame.copy),
        (("normal", "fault"), {}, with_class_names),
        ((False, True), {}, lambda frame: frame.to_dict("records")),
        (("A", "B"), {"normal_label": "A"}, pd.DataFrame.copy),
    ],
)
def test_known_anomalies_neither_train_nor_scale_nor_set_the_threshold(labels, settings, form):
    frame = with_faults(*labels)
    trainer, seen = trained(zeros(), form(frame), settings)
    assert len(seen) == 81 and max(seen) < 90

    new = pd.concat([numbers(50, 2).assign(label=labels[0]), numbers(20, 3, shift=8).assign(label=labels[1])])
    expected, threshold = scores_of(new, numbers(90, 0)), scores_of(numbers(90, 0).drop(seen), numbers(90, 0)).max()
    found = trainer.detect_anomalies(new)
    np.testing.assert_allclose(found.score, expected, rtol=1e-5)
    assert found.is_anomaly.tolist() == (expected > threshold).tolist() and found.is_anomaly[50:].all()
    assert trainer.evaluate(form(new))["eval_recall"] == 1


def test_an_iterator_trains_on_the_rows_that_its_labels_and_scaling_were_read_from():
    rows = iter(with_faults().to_dict("records"))
    trainer, seen = trained(zeros(), rows, {"feature_columns": ["a", "b"], "anomaly_score": "error"})
    assert seen == set(range(90))
    np.testing.assert_allclose(
        trainer.detect_anomalies(numbers(5, 2)).score, scores_of(numbers(5, 2), numbers(90, 0)), 1e-5
    )


def test_a_stream_and_a_set_of_vectors_lose_their_known_anomalies_too():
    frame = with_faults()
    stream = datasets.Dataset.from_pandas(frame, preserve_index=False).to_iterable_dataset()
    assert trained(zeros(), stream, {"feature_columns": ["a", "b"]})[1] == set(range(90))
    vectors = [{"x": [row.a, row.b], "label": row.label, "id": row.id} for row in frame.itertuples()]
    assert trained(zeros(), vectors, {"normal_label": "normal"})[1] == set(range(90))
    assert trained(zeros(), vectors)[1] == set(range(100))


@pytest.mark.parametrize("labels", [("A", "B"), (1, 0), (-1, 1)])
def test_labels_that_leave_the_normal_one_in_doubt_are_asked_about(labels):
    with pytest.raises(SettingError, match=r"90.*10.*Set `normal_label`"):
        trained(zeros(), with_faults(*labels))
    for settings in ({"false_alarm_rate": 0}, {"ignore_columns": ["label"]}):
        assert max(trained(zeros(), with_faults(*labels), settings)[1]) >= 90


def test_unclear_labels_of_the_evaluation_set_and_a_misspelt_label_stop_the_run_before_it_starts():
    trainer = trainer_for(zeros(), numbers(20, 0), eval_dataset=with_faults("A", "B"))
    with pytest.raises(SettingError, match="Set `normal_label`"):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises(SettingError, match=r"'nromal', but the training rows have only"):
        trained(zeros(), with_faults(), {"normal_label": "nromal"})


def test_what_training_never_showed_is_an_anomaly_with_its_column_named():
    train = numbers(100, 0).assign(site=["x", "y"] * 50, valve=5.0)
    trainer, _ = trained(zeros(5), train)
    new = pd.DataFrame(
        [[0, 0, "x", 5], [0, 0, "z", 5], [0, 0, "x", 5.01], [None, None, "x", None], [None] * 4, [None, 0, None, 5]],
        columns=train.columns,
    )
    found = trainer.detect_anomalies(new)
    assert found.is_anomaly.tolist() == [False, True, True, True, True, False]
    assert [reason.split()[-1] for reason in found.reason[1:3]] == ["site", "valve"]
    assert found.site_share[1] > 0.99 and found.valve_share[2] > 0.99
    assert found.score[3:5].isna().all() and set(found.reason[3:5]) == {"no measurement to score"}
    metrics = trainer.evaluate(new.assign(label=[0, 1, 1, 1, 1, 0]))
    assert metrics["eval_roc_auc"] == metrics["eval_recall"] == metrics["eval_precision"] == 1


def test_a_new_category_among_the_held_out_rows_does_not_raise_the_threshold():
    train, held = numbers(20, 0).assign(site="x"), numbers(9, 1).assign(site=["z", *"x" * 8])
    trainer, _ = trained(zeros(3), train, eval_dataset=held)
    assert trainer.detect_anomalies(numbers(5, 2, shift=8).assign(site="x")).is_anomaly.all()


@pytest.mark.parametrize("cell", ["?", "about 3", "$3.50"])
@pytest.mark.parametrize("values", [np.arange(300) / 7, np.arange(300) % 12])
def test_one_cell_that_is_no_number_is_named_and_never_costs_its_column(values, cell):
    frame = numbers(300, 0).assign(b=values.astype(str))
    frame.loc[41, "b"] = cell
    with pytest.raises(DataError) as error:
        trained(zeros(), frame)
    assert all(part in str(error.value) for part in ("'b'", "row 41", repr(cell)))


def test_results_line_up_with_a_dataframe_whose_rows_were_shuffled():
    train, new = numbers(60, 0), numbers(9, 1).sample(5, random_state=0)
    trainer, _ = trained(zeros(), train)
    np.testing.assert_allclose(new.assign(score=trainer.detect_anomalies(new).score).score, scores_of(new, train), 1e-5)
    pd.testing.assert_frame_equal(new - trainer.reconstruct(new), new - train.mean(), atol=1e-6)


@pytest.mark.parametrize("levels", [["row"], ["site", "row"]])
def test_a_dataframes_index_is_a_feature_only_where_it_is_asked_for(levels):
    train = with_faults().drop(columns="id").assign(row=np.arange(100.0), site=["x", "y"] * 50)
    train = train[["a", "b", "label", *levels]].set_index(levels)
    normal, new = train[train.label == "normal"], numbers(5, 2).assign(row=9000.0, site="z").set_index(levels)
    found = trained(zeros(), train)[0].detect_anomalies(new)
    np.testing.assert_allclose(found.score, scores_of(new, normal[["a", "b"]]), rtol=1e-5)
    assert found.index.equals(new.index)
    assert trained(zeros(), train, {"feature_columns": ["a", "row"]})[0].detect_anomalies(new).row_share.min() > 0.99


def test_numbers_that_are_held_as_text_are_numbers():
    train = numbers(60, 0)
    found = trained(zeros(), train.astype(str))[0].detect_anomalies(train.astype(str))
    np.testing.assert_allclose(found.score, scores_of(train, train), rtol=1e-5)


def test_precision_and_recall_are_those_of_the_flags_during_training_too():
    train, held = numbers(50, 0), pd.concat([numbers(99, 1).assign(label=0), numbers(30, 2, 1.5).assign(label=1)])
    settings = {"false_alarm_rate": 0.1, "eval_strategy": "steps", "eval_steps": 1}
    trainer, _ = trained(zeros(), train, settings, eval_dataset=held)
    scores = scores_of(held, train)
    hits = (scores[99:] > np.sort(scores[:99])[89]).sum()
    (logged,) = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    for metrics in (logged, trainer.evaluate()):
        assert (metrics["eval_precision"], metrics["eval_recall"]) == pytest.approx((hits / (hits + 9), hits / 30))
    assert 0 < hits < 30


@pytest.mark.parametrize("settings", [{}, {"window": 2, "anomaly_score": "error"}])
def test_the_threshold_comes_from_all_over_a_large_evaluation_set(settings):
    held = pd.concat([numbers(10_000, 1), 3 * numbers(10_000, 2)])
    settings = settings | {"false_alarm_rate": 0.1, "per_device_eval_batch_size": 10_000}
    trainer, _ = trained(zeros(), numbers(50, 0), settings, eval_dataset=held)
    assert trainer.detect_anomalies(held[::10]).is_anomaly.mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("reloads", [False, True])
def test_further_training_makes_its_own_rows_the_normal_ones(reloads, caplog):
    def table(seed, shift, **columns):
        return numbers(900, seed, shift).assign(**{"site": "x", "valve": 5.0, "fixed": 1.0} | columns)

    trainer, _ = trained(zeros(5), table(0, 0), {"anomaly_score": "combined", "false_alarm_rate": 0.1})
    if reloads:
        trainer.save_model("saved")
        (trainer := trainer_for(zeros(5), settings=STILL)).load_model("saved")
    trainer.train_dataset = table(1, 5, site="z", valve=6.0)
    trainer.train()
    assert trainer.detect_anomalies(table(2, 5, site="z", valve=6.0)).is_anomaly.mean() < 0.2
    # A model of zeros reconstructs these better, so only their rarity among the new rows can flag them.
    assert trainer.detect_anomalies(table(2, 0, site="z", valve=6.0)).is_anomaly.mean() > 0.99
    assert trainer.detect_anomalies(table(2, 5, fixed=2.0)).reason.str.endswith("never had in fixed").all()
    assert "['site'] have categories" in caplog.text


def test_a_saved_run_flags_at_any_rate_or_says_that_it_cannot():
    held = numbers(99, 1)
    trained(zeros(), numbers(50, 0), eval_dataset=held)[0].save_model("saved")

    def flagged(rate):
        (trainer := trainer_for(zeros(), settings=STILL | {"false_alarm_rate": rate})).load_model("saved")
        return trainer.detect_anomalies(held).is_anomaly.sum()

    assert [flagged(rate) for rate in (None, 0.1, 0.3)] == [0, 9, 29]
    # The released format has the threshold alone.
    content = json.loads((file := Path("saved/autoencoder.json")).read_text())
    file.write_text(json.dumps({key: content[key] for key in content.keys() - {"normal_scores", "constant_columns"}}))
    assert flagged(None) == flagged(0.01) == 0
    with pytest.raises(SettingError, match=r"`false_alarm_rate` is 0\.3"):
        flagged(0.3)
