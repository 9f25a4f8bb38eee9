from pathlib import Path

import evaluate
import pytest
import torch
from torch import nn
from torchmetrics import MeanAbsoluteError, MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from trainersmith import LossTrainer
from trainersmith.errors import SettingError

import tiny

SCRIPT = """
import datasets
import evaluate


class Hits(evaluate.Metric):
    def _info(self):
        features = datasets.Features({"predictions": datasets.Value("int32"), "references": datasets.Value("int32")})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"hits": sum(p == r for p, r in zip(predictions, references))}
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    Path("hits.py").write_text(SCRIPT)
    return "./hits.py"


def trainer_with(metrics):
    args = tiny.arguments(per_device_eval_batch_size=3)
    return LossTrainer(nn.Identity(), args, loss=lambda scores, batch: scores, metrics=metrics)


def test_names_modules_and_torchmetrics_see_every_row_once_in_each_evaluation(script):
    scores, labels = torch.randn(11, 3), torch.randint(3, (11,))
    hits = int((scores.argmax(1) == labels).sum())
    accuracy = MulticlassAccuracy(3, average="micro")
    trainer = trainer_with({"by_name": script, "module": evaluate.load(script), "share": accuracy})

    for _ in range(2):
        metrics = trainer.evaluate(list(zip(scores, labels, strict=True)))
        assert (metrics["eval_by_name"], metrics["eval_module"]) == (hits, hits)
        assert metrics["eval_share"] == pytest.approx(hits / 11)


@pytest.mark.parametrize(
    ("metrics", "key"),
    [(MeanAbsoluteError(), "eval_mean_absolute_error"), (MetricCollection({"l1": MeanAbsoluteError()}), "eval_l1")],
)
def test_a_metric_is_logged_under_its_name(metrics, key):
    x, y = torch.randn(7, 2), torch.randn(7, 2)
    assert trainer_with(metrics).evaluate(list(zip(x, y, strict=True)))[key] == pytest.approx((x - y).abs().mean())


@pytest.mark.parametrize(("metric", "message"), [("./missing.py", "can't be loaded"), (len, "compute_metrics")])
def test_what_is_no_metric_fails_when_the_trainer_is_built(script, metric, message):
    with pytest.raises(SettingError, match=message):
        trainer_with([metric])
