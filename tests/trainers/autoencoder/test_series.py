"""Tables as time series."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from trainersmith import AutoencoderCollator, losses, models
from trainersmith.errors import DataError, SettingError

import tiny
from tiny_autoencoders import trainer_for

SERIES = {"window": 4, "time_column": "time", "series_column": "machine", "anomaly_score": "error"}
SERIES |= {"rows": 500, "per_device_eval_batch_size": 5}
PLOT = "trainersmith.trainers.autoencoder.plot_scores"


def machines(*lengths):
    """Shuffled rows of several machines, with one missing value."""
    random = np.random.default_rng(0)
    parts = [pd.DataFrame({"machine": f"m{n}", "time": range(length)}) for n, length in enumerate(lengths)]
    frame = pd.concat(parts, ignore_index=True).assign(a=lambda f: 50 + 9 * random.normal(size=len(f)))
    frame = frame.assign(b=random.normal(size=len(frame)), id=range(len(frame)))
    frame.loc[2, "b"] = np.nan
    return frame.sample(frac=1, random_state=0).reset_index(drop=True)


def mlp(**settings):
    torch.manual_seed(0)
    config = {"input_shape": (4, 2), "hidden_sizes": (5,), "latent_size": 3} | settings
    return models.Autoencoder(models.AutoencoderConfig(**config))


def by_hand(frame):
    """Each window's rows, and its standardised values. A short series is filled up with missing ones."""
    values = (frame[["a", "b"]] - frame[["a", "b"]].mean()) / frame[["a", "b"]].std(ddof=0)
    rows = []
    for _, own in frame.sort_values("time").groupby("machine"):
        order = [*own.index, *[-1] * (4 - len(own))]
        rows += [order[first : first + 4] for first in range(len(order) - 3)]
    return np.array(rows), torch.tensor(np.stack([values.reindex(each) for each in rows]), dtype=torch.float32)


def for_rows(values, rows):
    return np.stack([values.detach().numpy()[rows == row].mean(0) for row in range(rows.max() + 1)])


class Collator(AutoencoderCollator):
    pass


@pytest.mark.parametrize(("rows", "accumulation", "collator"), [(20, 1, None), (3, 4, Collator())])
def test_training_takes_the_standardised_windows_of_each_machine_in_order_of_time(rows, accumulation, collator):
    frame = machines(9, 2, 6)
    windows = by_hand(frame)[1]
    settings = SERIES | {"rows": rows, "accumulation": accumulation}
    trainer = trainer_for(mlp(), frame, settings=settings, data_collator=collator)

    def objective(model):
        return (model(windows.nan_to_num()).logits - windows.nan_to_num())[~windows.isnan()].square().mean()

    tiny.assert_same_gradient(tiny.trained_gradient(trainer), tiny.gradient_of(objective, mlp()))


@pytest.mark.parametrize("kind", ["mlp", "conv1d", "wrapper"])
def test_each_row_gets_the_mean_of_its_results_in_the_windows_that_hold_it(kind, monkeypatch):
    if kind != "mlp":
        monkeypatch.setattr(PLOT, lambda *args: None)
    frame = machines(9, 2, 6).assign(label=lambda f: (f.time == 5).astype(int))
    model = mlp(input_shape=(2, 4), body="conv1d") if kind == "conv1d" else mlp()
    turn = (lambda values: values.mT) if kind == "conv1d" else (lambda values: values)
    rows, windows = by_hand(frame)
    outputs = model(turn(windows.nan_to_num()))
    squares, copies = for_rows((turn(outputs.logits) - windows).square(), rows), for_rows(turn(outputs.logits), rows)
    trainer = trainer_for(
        nn.Sequential(model) if kind == "wrapper" else model, frame.drop(columns="label"), settings=SERIES
    )

    found, is_short = trainer.detect_anomalies(frame), frame.machine == "m1"
    squares[is_short] = np.nan
    scores = pd.DataFrame(squares).mean(axis=1).to_numpy()
    assert found.index.tolist() == frame.id.tolist()
    np.testing.assert_allclose(found.score, scores, rtol=1e-4)
    np.testing.assert_allclose(found.a_share, squares[:, 0] / np.nansum(squares, 1), rtol=1e-3)
    np.testing.assert_allclose(trainer.reconstruct(frame).a, copies[:, 0] * frame.a.std(ddof=0) + frame.a.mean(), 1e-5)
    errors = np.where(is_short, np.nan, np.nanmean((copies - for_rows(windows, rows)) ** 2, 1))
    np.testing.assert_allclose(trainer.reconstruction_error(frame.to_dict("records")), errors, rtol=1e-4)
    ends = [np.argwhere(rows == row)[0, 0] for row in range(len(frame))]
    torch.testing.assert_close(trainer.encode(frame), outputs.latent[ends].detach())

    predicted, truth = trainer.predict(frame), frame.label == 1
    np.testing.assert_allclose(predicted.predictions, copies, atol=1e-5)
    np.testing.assert_allclose(predicted.label_ids, np.nan_to_num(for_rows(windows, rows), nan=-100), atol=1e-5)
    assert predicted.metrics["test_roc_auc"] == pytest.approx((scores[truth, None] > scores[~truth & ~is_short]).mean())
    assert kind != "mlp" or Image.open("out/scores.png").height == round(110 * (1 + 1.8 * 3))
    if kind != "wrapper":
        assert trainer.sample(2).index.tolist() == [(window, step) for window in range(2) for step in range(4)]


@pytest.mark.parametrize("members", [1, 3])
def test_the_threshold_comes_from_whole_stretches_that_no_training_window_touches(members):
    frame = pd.DataFrame({"a": np.arange(200.0), "b": np.sin(np.arange(200)), "label": np.arange(200) // 2 == 20})
    seen = {True: set(), False: set()}

    def watch(model, args, kwargs):
        steps = (kwargs["inputs"][..., 0] * frame.a[~frame.label].std(ddof=0) + frame.a[~frame.label].mean()).round()
        for window, member in zip(steps.tolist(), kwargs.get("member_index", [0] * len(steps)), strict=True):
            seen[model.training].update((step, int(member)) for step in window if step != 100)  # 100 is the mean.

    (model := mlp(members=members)).register_forward_pre_hook(watch, with_kwargs=True)
    settings = {"window": 4, "rows": 999, "per_device_eval_batch_size": 999, "run_checks": False, "learning_rate": 0.0}
    trainer_for(model, frame, eval_dataset=None, settings=settings).train()
    trained, held = ({step for step, _ in pairs} for pairs in seen.values())
    assert not seen[True] & seen[False] and set(range(200)) - trained - held == {40, 41, 100}
    assert len(held) == (20 if members == 1 else 197)


def test_the_false_alarm_rate_holds_on_a_series_whose_neighbours_resemble_each_other():
    def drifting(rows, seed):
        return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows + 200, 24))).ewm(alpha=0.03).mean()[200:]

    settings = {"window": 8, "learning_rate": 0.0, "false_alarm_rate": 0.2, "per_device_eval_batch_size": 9999}
    model = mlp(input_shape=(8, 24), members=5)
    (trainer := trainer_for(model, drifting(2000, 0), eval_dataset=None, settings=settings)).train()
    assert 0.1 < trainer.detect_anomalies(drifting(4000, 1)).is_anomaly.mean() < 0.35


def test_a_series_shorter_than_a_window_gets_no_flag_and_changes_neither_the_threshold_nor_other_rows():
    frame, settings = machines(30, 3, 4), SERIES | {"anomaly_score": "combined", "learning_rate": 0.0}
    is_short, found = (frame.machine == "m1").to_numpy(), []
    for rows in (frame, frame[~is_short]):
        own = settings | {"false_alarm_rate": 0.3, "per_device_eval_batch_size": 99}
        (trainer := trainer_for(mlp(), machines(40), eval_dataset=rows, settings=own)).train()
        found.append(trainer.detect_anomalies(rows))
    pd.testing.assert_frame_equal(found[0][~is_short].astype({"is_anomaly": bool}), found[1], rtol=1e-4)
    short = found[0][is_short]
    assert short.drop(columns="reason").isna().all(axis=None) and short.reason.str.contains("window of 4").all()
    with pytest.raises(DataError, match=r"longest series has only 3\..*pass the 3 before them"):
        trainer.detect_anomalies(frame[is_short])


def test_a_series_too_short_for_folds_has_the_same_scores_at_any_batch_size():
    frame, settings = machines(6), SERIES | {"anomaly_score": "combined", "learning_rate": 0.0}
    scores = []
    for size in (1, 99):
        own = settings | {"per_device_eval_batch_size": size}
        (trainer := trainer_for(mlp(members=3), frame, eval_dataset=None, settings=own)).train()
        scores.append(trainer.detect_anomalies(frame).score)
    np.testing.assert_allclose(*scores, rtol=1e-5)


def test_a_sensor_that_sticks_at_its_mean_is_found_though_it_is_easy_to_reconstruct():
    random = np.random.default_rng(0)
    train, new = (pd.DataFrame(random.normal(size=(rows, 2)), columns=["a", "b"]) for rows in (600, 200))
    new.loc[100:129, "b"] = 0.01
    model, settings = nn.Linear(2, 2), {"window": 16, "learning_rate": 0.0, "per_device_eval_batch_size": 999}
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    (trainer := trainer_for(model, train, eval_dataset=train, settings=settings)).train()
    trainer.save_model("saved")
    (again := trainer_for(nn.Linear(2, 2), settings={"per_device_eval_batch_size": 99})).load_model("saved")
    found = again.detect_anomalies(new)
    assert found.is_anomaly[100:130].all() and found.is_anomaly.sum() < 36
    assert found.b_share[100:130].min() > 0.7


def test_a_column_that_forward_names_comes_in_windows_too(monkeypatch):
    monkeypatch.setattr(PLOT, lambda *args: None)

    class Conditional(nn.Linear):
        def forward(self, x, shift):
            return super().forward(x) * 0 + shift[..., None]

    frame = machines(9, 6).assign(shift=lambda f: f.time * 2.0)
    trainer = trainer_for(Conditional(2, 2), frame, settings=SERIES | {"input_argument": "x"}, loss=losses.MSE())
    np.testing.assert_allclose(trainer.predict(frame).predictions[:, 0], frame["shift"])


@pytest.mark.parametrize(
    "spelt",
    [
        lambda days: days,
        lambda days: days.dt.strftime("%d/%m/%Y"),
        lambda days: days.dt.strftime("%m/%d/%Y %H:%M"),
        lambda days: days.dt.strftime("%Y-%m-%dT%H:%M:%S+01:00"),
        lambda days: days.dt.day_of_year.astype(str),
        lambda days: days.dt.strftime("%-m:%d"),
    ],
)
def test_times_are_ordered_as_times_however_they_are_spelt(spelt):
    frame = machines(12)
    dated = frame.assign(time=spelt(pd.Timestamp("2024-01-03") + pd.to_timedelta(27 * frame.time, "D")))
    trainer = trainer_for(mlp(), frame, settings=SERIES)
    pd.testing.assert_frame_equal(trainer.detect_anomalies(dated), trainer.detect_anomalies(frame))


FRAME = machines(4, 4)


@pytest.mark.parametrize(
    ("frame", "settings", "message"),
    [
        (FRAME, {"window": 1}, "`window` is 1"),
        (FRAME, {"window": None}, "`time_column` has no effect without `window`"),
        (FRAME, {"time_column": "when"}, "`time_column` is 'when'"),
        (FRAME, {"series_column": None}, "share their time in 'time'.*`series_column`"),
        (FRAME.assign(time=[*range(7), None]), {}, "'time' has no value in row 7"),
        (FRAME.assign(time=["2024-01-01"] * 7 + ["soon"]), {}, "row 7 has 'soon'"),
        (FRAME.assign(time=[f"0{1 + n % 3}/0{n + 1}/2024" for n in range(8)]), {}, "one order if the day comes first"),
        (torch.ones(8, 2), {}, "`window` cuts a whole table"),
    ],
)
def test_a_series_that_cant_be_ordered_is_named(frame, settings, message):
    with pytest.raises((DataError, SettingError), match=message):
        trainer_for(mlp(), frame, settings=SERIES | settings).train()


def test_a_folder_that_cant_be_written_costs_only_the_plot(caplog):
    trainer = trainer_for(mlp(), FRAME, settings=SERIES)
    Path("out/scores.png").mkdir(parents=True)
    assert len(trainer.predict(FRAME).predictions) == 8 and "plot of the scores wasn't saved" in caplog.text
