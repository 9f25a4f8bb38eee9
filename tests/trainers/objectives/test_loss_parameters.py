import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import trainersmith as ts
from trainersmith import Term, losses
from trainersmith.errors import CheckpointError, LossError

import objectives
import tiny
from objectives import ADAM, SPLITS, Network, adam, assert_close, assert_identical, rows, trained, trainer, whole

SAVING = {"save_strategy": "steps", "save_steps": 1}


class Learned(nn.Module):
    """A projection, and a term whose weight is learned and starts at exactly 0."""

    def __init__(self, *layers):
        super().__init__()
        torch.manual_seed(2)
        self.project = nn.Sequential(nn.Linear(4, 4), *layers)
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, outputs, batch):
        return {"fit": (self.project(outputs) - batch["y"]) ** 2, "size": Term(outputs.abs(), weight=self.weight)}

    def plainly(self, model, batch):
        outputs = model(batch["x"])
        return (self.project(outputs) - batch["y"]).square().mean() + self.weight * outputs.abs().mean()


def plain_loop(new_optimizer, steps=3, limit=None, schedule=lambda step: 1.0):
    model, loss = Network(), Learned()
    optimizer, norms = new_optimizer(model, loss), []
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    for _ in range(steps):
        optimizer.zero_grad()
        loss.plainly(model, whole(rows())).backward()
        norms.append(nn.utils.clip_grad_norm_([*model.parameters(), *loss.parameters()], limit or torch.inf).item())
        optimizer.step()
        scheduler.step()
    return (model, loss), norms


def one_adam(model, loss):
    return adam([*model.parameters(), *loss.parameters()])


def parts(run):
    return run.model, run.loss


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("limit", [0.0, 0.2])
def test_they_are_trained_and_clipped_with_the_model(split, limit):
    run = trained(Network(), Learned(), split, max_steps=3, max_grad_norm=limit, **ADAM)
    expected, norms = plain_loop(one_adam, limit=limit)
    assert_close(parts(run), expected)
    assert [log["grad_norm"] for log in run.state.log_history[:3]] == pytest.approx(norms, rel=1e-4)
    assert min(norms) > limit and run.loss.weight != 0


def test_loss_learning_rate_follows_the_schedule():
    settings = ADAM | {"max_steps": 4, "lr_scheduler_type": "linear", "warmup_steps": 2, "loss_learning_rate": 0.3}
    expected, _ = plain_loop(
        lambda model, loss: adam([{"params": model.parameters()}, {"params": loss.parameters(), "lr": 0.3}]),
        steps=4,
        schedule=lambda step: step / 2 if step < 2 else (4 - step) / 2,
    )
    assert_close(parts(trained(Network(), Learned(), **settings)), expected)


@pytest.mark.parametrize("holds_them", [True, False])
def test_a_users_optimizer_steps_them_or_is_said_to_lack_them(holds_them, caplog):
    model, loss = Network(), Learned()
    optimizer = one_adam(model, loss) if holds_them else adam(model.parameters())
    settings = ADAM | {"learning_rate": 7.0, "max_steps": 3, "max_grad_norm": 0.2}
    run = trained(model, loss, (3, 3), keywords={"optimizers": (optimizer, None)}, **settings)
    assert_close(parts(run), plain_loop(one_adam, limit=0.2)[0])
    assert ("Your optimizer lacks" in caplog.text) != holds_them


@pytest.mark.parametrize("given", [lambda loss: 0 * losses.MSE() + loss, lambda loss: loss.forward])
def test_they_are_found_in_a_sum_and_behind_a_method(given):
    loss, data = Learned(), [row | {"target": row["y"]} for row in rows()]
    run = trained(Network(), given(loss), data=data, max_steps=3, **ADAM)
    assert_close((run.model, loss), plain_loop(one_adam)[0])


def test_a_parameter_that_the_model_owns_is_stepped_once():
    class Holding(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.layer = model.layers[0]

        def forward(self, outputs, batch):
            return outputs.square().mean() + self.layer.weight.square().sum()

    model = Network()
    expected = tiny.gradient_of(lambda m: Holding(m)(m(whole(rows())["x"]), None), model)
    run = trainer(model, Holding(model), **SAVING)
    tiny.assert_same_gradient(tiny.trained_gradient(run), expected)
    assert not Path("out/checkpoint-1/loss.safetensors").exists()


@pytest.mark.parametrize("freeze", [nn.Module.eval, lambda teacher: teacher.requires_grad_(False)])
def test_a_feature_network_stays_as_it_is_and_is_not_saved(freeze, caplog):
    loss = Learned()
    teacher = freeze(loss.project)
    before = copy.deepcopy(teacher)
    trained(Network(), loss, **SAVING)
    assert_identical([teacher], [before])
    assert list(load_file("out/checkpoint-1/loss.safetensors")) == ["weight"]
    assert ("taken for a teacher's" in caplog.text) == (freeze is nn.Module.eval)


def test_parameters_that_nothing_trains_draw_a_warning(caplog):
    loss = Learned()
    trained(Network(), loss)
    assert "neither trained nor saved" not in caplog.text
    trained(Network(), lambda outputs, batch: loss(outputs, batch), eval_on_start=True, max_steps=2)
    assert caplog.text.count("neither trained nor saved") == 1


def stateful(**settings):
    settings = ADAM | SAVING | {"max_steps": 4, "lr_scheduler_type": "linear", "max_grad_norm": 0.5} | settings
    return trained(Network(), Learned(nn.BatchNorm1d(4), nn.Dropout(0.3)), (2, 2), **settings)


def test_a_resumed_run_ends_with_the_same_bits_and_the_model_is_saved_without_them():
    run = stateful(loss_learning_rate=0.2)
    assert_identical(parts(stateful(loss_learning_rate=0.2, resume="out/checkpoint-1", output_dir="again")), parts(run))
    run.save_model("saved")
    assert load_file("saved/model.safetensors").keys() == run.model.state_dict().keys()
    torch.testing.assert_close(load_file("saved/loss.safetensors"), dict(run.loss.state_dict()))


def test_a_checkpoint_without_them_resumes_with_a_warning_and_one_with_others_is_refused(caplog):
    trained(Network(), lambda outputs, batch: outputs**2, **ADAM, **SAVING)
    assert trained(Network(), Learned(), resume=True, max_steps=2, **ADAM, **SAVING).loss.weight != 0
    assert "has no loss.safetensors" in caplog.text
    with pytest.raises(CheckpointError, match=r"lacks the loss's project\.1\.weight"):
        trained(Network(), Learned(nn.Linear(4, 4)), resume=True, max_steps=3, **ADAM)


def test_the_best_checkpoint_brings_its_own():
    best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    run = trained(Network(), Learned(), max_steps=3, eval_strategy="steps", **best, **ADAM, **SAVING)
    assert_close(parts(run), plain_loop(one_adam, steps=1)[0])


def test_evaluation_runs_the_loss_in_eval_mode_and_weighs_by_the_learned_weight():
    run = stateful(per_device_eval_batch_size=3)
    expected = copy.deepcopy(run.loss).eval().plainly(run.model, whole(rows())).item()
    assert run.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert run.loss.project.training


def test_a_skipped_step_leaves_no_trace_in_them():
    def run(data):
        return trained(Network(), Learned(nn.BatchNorm1d(4)), (4, 1), data, max_steps=len(data) // 4, **ADAM)

    poisoned = [row | {"x": row["x"] * torch.nan} for row in rows(4)]
    assert_identical(parts(run(rows()[:4] + poisoned + rows()[4:])), parts(run(rows())))


def test_a_gradient_that_is_not_finite_in_the_loss_alone_skips_the_step():
    class Root(Learned):
        def forward(self, outputs, batch):
            return outputs.square().mean() + self.weight.sqrt()

    run = trained(Network(), Root())
    assert_identical(parts(run), (Network(), Root()))
    assert run.state.log_history[-1]["skipped_steps"] == 1


def test_model_init_starts_them_anew_and_a_second_run_without_it_goes_on():
    run = trainer(None, Learned(), keywords={"model_init": lambda: Network()}, max_steps=3, **ADAM)
    run.train(), run.train()
    assert_close(parts(run), plain_loop(one_adam)[0])
    run = trained(Network(), Learned(), max_steps=2, **ADAM)
    run.train()
    assert_close(parts(run), plain_loop(one_adam, steps=4)[0])


def test_loss_scaling_is_taken_off_their_gradient():
    run = objectives.with_loss_scaling(trainer(Network(), Learned(), (3, 3), max_grad_norm=0.2), 256.0)
    run.train()
    expected, _ = plain_loop(lambda *both: torch.optim.SGD(nn.ModuleList(both).parameters(), 1.0), 1, limit=0.2)
    torch.testing.assert_close(objectives.state(*parts(run)), objectives.state(*expected), rtol=0, atol=1e-3)


@pytest.mark.parametrize("optim", ["sgd", "adamw_torch_fused"])
def test_an_overflow_in_them_alone_lowers_the_loss_scale(optim):
    class Steep(Learned):
        def forward(self, outputs, batch):
            return outputs.square().mean() + 1e38 * self.weight

    run = objectives.with_loss_scaling(trainer(Network(), Steep(), optim=optim), 256.0)
    run.train()
    assert run.accelerator.scaler.get_scale() == 128
    assert_identical(parts(run), (Network(), Steep()))


def test_a_language_model_trains_a_learned_weight():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor(0.5))

        def forward(self, outputs, batch):
            return Term(-outputs.log_probs, per="token", weight=self.weight)

    model, texts = tiny.lm(), ["to be or", "not to be"]
    ids = [torch.tensor([[*tiny.tokenizer()(text)["input_ids"], tiny.EOS]]) for text in texts]
    nll = sum(model(row, labels=row).loss * (row.numel() - 1) for row in ids) / sum(row.numel() - 1 for row in ids)
    keywords = {"processing_class": tiny.tokenizer()}
    run = trained(model, Tempered(), (1, 2), texts, ts.CausalLMTrainer, keywords)
    assert 0.5 - run.loss.weight.item() == pytest.approx(nll.item(), rel=1e-5)


def test_a_weight_for_each_row_is_refused():
    with pytest.raises(LossError, match="must be one number"):
        trained(Network(), lambda outputs, batch: Term(outputs**2, weight=torch.ones(8)))
