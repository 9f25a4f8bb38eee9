"""What the optimizer holds and what counts as best: searches, directions, schedule-free weights, unfrozen layers."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback, TrainingArguments

from trainersmith import AutoencoderArguments, AutoencoderTrainer, LossTrainer, Term
from trainersmith.errors import SettingError

import jobs
import tiny

ROWS = [{"x": x} for x in jobs.vectors(8, 4)]


def squares(outputs, batch):
    return Term((outputs - batch["x"]).square().mean(1), per="example")


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_search_finds_the_rate_with_the_lowest_loss():
    import optuna

    rates = [1e-6, 0.3]
    trainer = AutoencoderTrainer(None, tiny.arguments(max_steps=5), None, ROWS, ROWS, model_init=lambda: jobs.Network())
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", rates)},
        n_trials=2,
        backend="optuna",
        sampler=optuna.samplers.GridSampler({"learning_rate": rates}),
    )
    assert best.hyperparameters == {"learning_rate": 0.3}


@pytest.mark.parametrize(
    ("cls", "chosen", "best"),
    [(TrainingArguments, None, 3), (AutoencoderArguments, None, 3), (AutoencoderArguments, True, 1)],
)
def test_the_best_checkpoint_has_the_lowest_error_unless_told_otherwise(cls, chosen, best):
    settings = {"max_steps": 3, "learning_rate": 0.1, "eval_strategy": "steps", "save_strategy": "steps"}
    args = tiny.arguments(cls, **settings, save_steps=1, metric_for_best_model="mse", greater_is_better=chosen)
    trainer = AutoencoderTrainer(jobs.Network(), args, None, ROWS, ROWS)
    trainer.train()
    assert trainer.state.best_global_step == best


def schedule_free(**settings):
    settings = {"max_steps": 4, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 2} | settings
    args = tiny.arguments(optim="schedule_free_adamw", **settings)
    return LossTrainer(jobs.Network(), args, None, ROWS, ROWS, loss=squares)


def test_a_schedule_free_run_saves_the_weights_that_it_evaluates_and_resumes_from_them():
    (trainer := schedule_free()).train()
    trainer.save_model("saved")
    loss = trainer.evaluate()["eval_loss"]
    for folder in "saved", "out/checkpoint-4":
        (model := jobs.Network()).load_state_dict(load_file(f"{folder}/model.safetensors"))
        x = torch.stack([row["x"] for row in ROWS])
        assert (model(x) - x).square().mean().item() == pytest.approx(loss)

    (resumed := schedule_free(output_dir="resumed")).train("out/checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())


class Unfreeze(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        model.requires_grad_()


def half_frozen():
    model = jobs.Network()
    model.layers[0].requires_grad_(False)
    return model


def unfreezing(model, optimizer=None, **settings):
    args = jobs.arguments(rows=8, accumulation=1, max_steps=3, lr_scheduler_type="constant", **settings)
    return LossTrainer(model, args, None, ROWS, callbacks=[Unfreeze()], optimizers=(optimizer, None), loss=squares)


def test_a_layer_that_a_callback_unfreezes_trains_from_then_on_and_resumes():
    expected, x = half_frozen(), torch.stack([row["x"] for row in ROWS])
    optimizer = torch.optim.Adam(expected.parameters(), lr=0.1, eps=1.0)
    for _ in range(3):
        optimizer.zero_grad()
        (expected(x) - x).square().mean().backward()
        optimizer.step()
        expected.requires_grad_()

    for folder, checkpoint in ("out", None), ("resumed", "out/checkpoint-2"):
        (trainer := unfreezing(half_frozen(), output_dir=folder)).train(checkpoint)
        torch.testing.assert_close(trainer.model.state_dict(), expected.state_dict())


def test_an_unfrozen_layer_that_the_users_optimizer_lacks_is_named():
    model = half_frozen()
    with pytest.raises(SettingError, match=r"layers\.0\.weight.*your optimizer lacks them"):
        unfreezing(model, torch.optim.SGD(model.layers[3].parameters(), lr=0.1)).train()
