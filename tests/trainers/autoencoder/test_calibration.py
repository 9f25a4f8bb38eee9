"""The threshold comes from the scores that the held-out rows would get as new ones."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from trainersmith import losses

from tiny_autoencoders import trainer_for

STILL = {"learning_rate": 0.0, "rows": 999, "per_device_eval_batch_size": 7, "run_checks": False}


def long_tailed(rows, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).lognormal(0, 1.5, (rows, 2)), columns=["a", "b"]).assign(
        id=range(rows)
    )


def trained(data, width=2, settings=None, **keywords):
    """A model that gives only zeros, and the ids of the rows that it trained on."""
    model, seen = nn.Linear(width, width), set()
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)

    def loss(outputs, batch):
        seen.update(batch["id"].tolist() if torch.is_grad_enabled() else ())
        return losses.MSE()(outputs, batch)

    keywords = {"eval_dataset": None, "loss": losses.MSE() if "window" in (settings or {}) else loss} | keywords
    (trainer := trainer_for(model, data, settings=STILL | (settings or {}), **keywords)).train()
    return trainer, seen


def normal_scores(trainer):
    trainer.save_model("saved")
    return json.loads(Path("saved/autoencoder.json").read_text())["normal_scores"]


@pytest.mark.parametrize("is_bounded", [False, True])
def test_a_held_out_row_is_measured_in_the_scale_of_the_other_rows(is_bounded):
    settings, frame = {"output_activation": "sigmoid"} if is_bounded else {}, long_tailed(60)
    held = frame.index.difference(trained(frame, settings=settings)[1])
    frame.loc[held[0], "a"], frame.loc[held[1], "b"], frame.loc[held[2], "b"] = 500, -90, None
    values = frame[["a", "b"]]
    centre = (values.min() + values.max()) / 2 if is_bounded else values.mean()

    def score(row):
        others = values.drop(row)
        scale = others.max() - others.min() if is_bounded else others.std(ddof=0)
        return (((values.loc[row] - centre) / scale) ** 2).mean()

    trainer, _ = trained(frame, settings=settings)
    np.testing.assert_allclose(normal_scores(trainer), sorted(map(score, held)), rtol=1e-4)

    # The scale that a model keeps when it trains further owes nothing to the new rows.
    trainer.train_dataset = later = frame.assign(a=2 * frame.a, b=2 * frame.b)
    trainer.train()
    np.testing.assert_allclose(normal_scores(trainer), sorted(trainer.detect_anomalies(later).score[held]), rtol=1e-4)


def test_a_held_out_row_that_would_be_flagged_for_a_value_of_its_own_does_not_raise_the_threshold():
    frame = long_tailed(60).assign(b=0.0, site="x")
    held = frame.index.difference(trained(frame, 3)[1])
    frame.loc[held[0], "b"], frame.loc[held[1], "site"], frame.loc[held[2:4], "site"] = 1.0, "y", "z"
    assert len(normal_scores(trained(frame, 5)[0])) == len(held) - 2
    frame["site"] = frame.id.astype(str)
    assert len(normal_scores(trained(frame, 62, {"feature_columns": ["a", "b", "site"]})[0])) == len(held)


def test_a_held_out_rows_error_is_in_the_units_of_the_other_rows():
    train, held = long_tailed(60), long_tailed(20, 1)
    trainer, _ = trained(train, settings={"anomaly_score": "combined"}, eval_dataset=held)
    squares = (((held - train.mean()) / train.std(ddof=0)) ** 2)[["a", "b"]]

    def error(row, others):
        return (squares.loc[row] / (others.mean() + 0.1 * others.mean().mean())).mean()

    gains = [error(row, squares.drop(row)) - error(row, squares) for row in held.index]
    np.testing.assert_allclose(normal_scores(trainer), sorted(trainer.detect_anomalies(held).score + gains), rtol=1e-4)


def test_a_held_out_stretch_is_measured_in_the_scale_of_the_other_stretches_and_a_short_series_not_at_all():
    """Of 20 stretches of 10 rows, the sixth and the sixteenth are held out."""
    frame = long_tailed(200).assign(machine="long")
    frame = pd.concat([frame, long_tailed(9, 1).assign(machine=[*"rrrsssttt"])], ignore_index=True)
    values, expected = frame[["a", "b"]], []
    for first in (50, 150):
        own = values[first : first + 10]
        expected += (((own - values.mean()) / values.drop(own.index).std(ddof=0)) ** 2).mean(axis=1).tolist()
    trainer, _ = trained(frame, settings={"window": 4, "series_column": "machine", "anomaly_score": "error"})
    np.testing.assert_allclose(normal_scores(trainer), sorted(expected), rtol=1e-4)
