import math

import pytest
import torch

from trainersmith.errors import NonFiniteError

import faulty

IN_ORDER = {"train_sampling_strategy": "sequential"}


class Averages(faulty.Regressor):
    """Without dropout, and with a buffer that is assigned anew as well as those that are updated in place.

    A plain attribute says whether that buffer has its first value yet.
    """

    def __init__(self):
        super().__init__()
        self.body[2].p, self.has_begun = 0.0, False
        self.register_buffer("average", torch.zeros(4))

    def features(self, x):
        self.average = self.average.lerp(x.mean(0), 0.1 if self.has_begun else 1.0)
        self.has_begun = True
        return self.body(x)


@pytest.mark.parametrize("settings", [{}, {"max_grad_norm": 1.0}, {"optim": "adamw_torch_fused"}, {"accumulation": 2}])
@pytest.mark.parametrize("bad_step", [1, 2])
def test_a_nan_batch_leaves_the_run_that_never_saw_it(settings, bad_step, caplog):
    size = 2 * settings.get("accumulation", 1)
    start = (bad_step - 1) * size
    data = faulty.rows(3 * size, poisoned=[start])
    job = IN_ORDER | settings | {"weight_decay": 0.1}
    ours = faulty.trained(Averages(), data, max_steps=3, **job)
    clean = faulty.trained(Averages(), data[:start] + data[start + size :], max_steps=2, **job)
    faulty.assert_identical(ours, clean)
    torch.testing.assert_close(ours.optimizer.state_dict()["state"], clean.optimizer.state_dict()["state"])
    assert f"Skipped step {bad_step} " in caplog.text


def test_the_log_counts_skipped_steps_and_averages_the_others():
    job = IN_ORDER | {"data": faulty.rows(8, poisoned=[2]), "max_steps": 4}
    each = faulty.trained(**job).state.log_history
    losses = [log["loss"] for log in each[:4]]
    assert math.isnan(losses.pop(1))
    assert [log.get("skipped_steps") for log in each] == [None, 1, 1, 1, 1]
    together = faulty.trainer(**job, logging_steps=4)
    assert together.train().training_loss == pytest.approx(sum(losses) / 3)
    assert together.state.log_history[0]["loss"] == pytest.approx(sum(losses) / 3)


def test_a_finite_loss_with_a_nan_gradient_is_skipped():
    class Kinked(faulty.Regressor):
        def features(self, x):
            return (self.body(x) * 0).sqrt()

    trainer = faulty.trainer(Kinked(), max_steps=1)
    trainer.train()
    faulty.assert_identical(trainer, faulty.trainer(Kinked()))


def test_several_in_a_row_stop_the_run_and_say_why():
    trainer = faulty.trainer(data=faulty.rows(poisoned=[0, 4, 6, 8]), max_skipped_steps=3, **IN_ORDER)
    with pytest.raises(
        NonFiniteError, match=r"step 5, after 3 .* The term 'loss' is not finite\. The column 'x' .* Check"
    ):
        trainer.train()
    assert all(value.isfinite().all() for value in trainer.model.state_dict().values())


def test_the_count_carries_over_a_resume():
    job = IN_ORDER | {"data": faulty.rows(poisoned=[2, 8]), "max_steps": 6, "save_strategy": "steps", "save_steps": 3}
    faulty.trained(**job)
    assert faulty.trained(**job, resume="out/checkpoint-3").state.log_history[-1]["skipped_steps"] == 2


def with_loss_scaling(trainer, scale):
    """What `fp16=True` sets up on a GPU. accelerate refuses it on a CPU, where the scaler itself works."""
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    trainer.accelerator.native_amp = True
    trainer.accelerator.state._mixed_precision = "fp16"
    return trainer


def test_overflows_of_the_loss_scaler_are_its_own_business(caplog):
    trainer = with_loss_scaling(faulty.trainer(Averages(), max_steps=30, max_skipped_steps=2), 2.0**24)
    trainer.train()
    assert 1 < trainer.accelerator.scaler.get_scale() < 2.0**20
    assert "Skipped" not in caplog.text
    assert not torch.equal(trainer.model.head.weight, Averages().head.weight)


def test_a_nan_batch_under_loss_scaling_is_skipped_and_counted():
    trainer = with_loss_scaling(faulty.trainer(data=faulty.rows(poisoned=[2]), max_steps=3, **IN_ORDER), 16.0)
    trainer.train()
    assert trainer.state.log_history[-1]["skipped_steps"] == 1
    assert all(value.isfinite().all() for value in trainer.model.state_dict().values())
