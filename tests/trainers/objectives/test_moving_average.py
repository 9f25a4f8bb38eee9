import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import TrainerCallback

import trainersmith as ts
from trainersmith.errors import SettingError

import faulty
import jobs
import objectives
import tiny
from objectives import ADAM, Network, assert_close, assert_identical, rows, trained, trainer, whole

SETTINGS = ADAM | {"ema_decay": 0.8, "max_steps": 4}
SAVING = {"save_strategy": "steps", "save_steps": 1}


def fit(outputs, batch):
    return (outputs - batch["y"]) ** 2


class ByTorch(TrainerCallback):
    """PyTorch's own average, kept beside the trainer's."""

    def __init__(self, dtype=torch.float32, decay=0.8):
        self.dtype, self.decay = dtype, decay

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(self.decay)).to(self.dtype).eval()

    def on_step_end(self, args, state, control, model, **kwargs):
        self.averaged.update_parameters(copy.deepcopy(model).to(self.dtype))


def beside_torch(run, **keywords):
    run.add_callback(by_torch := ByTorch(**keywords))
    run.train()
    return by_torch.averaged.module


def test_it_is_pytorchs_average_and_leaves_training_alone():
    run = trainer(Network(nn.BatchNorm1d(8)), fit, (2, 2), eval_strategy="steps", **SETTINGS)
    expected = beside_torch(run)
    assert_identical([run.ema_model], [expected])
    assert not any(module.training for module in run.ema_model.modules())
    assert not any(parameter.requires_grad for parameter in run.ema_model.parameters())
    without = trained(Network(nn.BatchNorm1d(8)), fit, (2, 2), **SETTINGS | {"ema_decay": None})
    assert_identical([run.model], [without.model])
    assert without.ema_model is None


@pytest.mark.parametrize("eval_with_ema", [True, False])
def test_evaluation_and_prediction_use_it_unless_told_not_to(eval_with_ema):
    run, batch = trainer(Network(), fit, eval_with_ema=eval_with_ema, **SETTINGS), whole(rows())
    averaged = beside_torch(run)
    expected = (averaged if eval_with_ema else run.model)(batch["x"]).detach()
    assert run.evaluate()["eval_loss"] == pytest.approx(fit(expected, batch).mean().item(), rel=1e-5)
    torch.testing.assert_close(torch.from_numpy(run.predict(rows()).predictions), expected)


def test_weights_that_are_loaded_after_training_are_the_ones_that_are_evaluated(caplog):
    run = trained(Network(), fit, **SETTINGS)
    average = copy.deepcopy(run.ema_model)
    assert run.evaluate()["eval_loss"] == run.evaluate()["eval_loss"] and "not their average" not in caplog.text
    run.model.load_state_dict(Network().state_dict())
    expected = fit(Network()(whole(rows())["x"]), whole(rows())).mean().item()
    assert run.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5) and "not their average" in caplog.text
    assert_identical([run.ema_model], [average])


class MeanTeacher(ts.LossTrainer):
    def loss_terms(self, outputs, batch):
        return {"fit": fit(outputs, batch), "consistency": (outputs - self.ema_model(batch["x"])) ** 2}


def test_a_resumed_run_with_a_teacher_ends_with_the_same_bits():
    def run(**settings):
        done = trained(Network(nn.BatchNorm1d(8), nn.Dropout(0.3)), None, (2, 2), cls=MeanTeacher, **settings)
        return done.model, done.ema_model

    expected = run(**SETTINGS, **SAVING)
    assert_identical(run(resume="out/checkpoint-2", **SETTINGS), expected)


def test_a_checkpoint_without_an_average_starts_one(caplog):
    trained(Network(), fit, **ADAM, **SAVING)
    run = trained(Network(), fit, resume=True, **SETTINGS | {"max_steps": 2})
    assert_identical([run.ema_model], [run.model])
    assert "has no ema.safetensors" in caplog.text


def test_the_best_checkpoint_brings_its_own():
    best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    run = trained(Network(), fit, eval_strategy="steps", eval_steps=2, **best, **SETTINGS, **SAVING | {"save_steps": 2})
    assert_identical([run.ema_model], [trained(Network(), fit, **SETTINGS | {"max_steps": 2}).ema_model])


def test_a_skipped_step_does_not_move_it():
    poisoned = [row | {"x": row["x"] * torch.nan} for row in rows(4)]
    runs = [
        trained(Network(), fit, (4, 1), data, **SETTINGS | {"max_steps": len(data) // 4})
        for data in (rows(), rows() + poisoned)
    ]
    assert_identical([runs[0].ema_model], [runs[1].ema_model])


def test_model_init_starts_it_anew():
    run = trainer(None, fit, keywords={"model_init": lambda: Network()}, **SETTINGS)
    run.train()
    expected = beside_torch(run)
    assert_identical([run.ema_model], [expected])


def test_a_layer_that_is_unfrozen_later_is_averaged_from_then_on():
    model = Network()
    optimizers, first = (objectives.adam(model.parameters()), None), model.layers[0].requires_grad_(False)
    run = trainer(model, fit, keywords={"optimizers": optimizers}, **SETTINGS)
    seen = []
    run.add_callback(faulty.on("on_step_begin", 2, first.requires_grad_))
    run.add_callback(faulty.on("on_step_end", 3, lambda: seen.append(first.weight.detach().clone())))
    run.train()
    torch.testing.assert_close(run.ema_model.layers[0].weight, 0.8 * seen[0] + 0.2 * first.weight)


def test_half_precision_weights_are_averaged_in_single_precision():
    data = [{name: value.bfloat16() for name, value in row.items()} for row in rows()]
    run = trainer(Network().bfloat16(), fit, data=data, **SETTINGS | {"ema_decay": 0.999}, **SAVING)
    expected = beside_torch(run, decay=0.999)
    torch.testing.assert_close(load_file("out/checkpoint-4/ema.safetensors"), dict(expected.state_dict()))
    assert_identical([run.ema_model], [expected.bfloat16()])


def test_under_mixed_precision_the_teacher_runs_its_own_weights_in_that_precision():
    run, x = trainer(Network(), fit, bf16=True, **SETTINGS), whole(rows())["x"]
    run.train()
    plain = Network()
    plain.load_state_dict(run.ema_model.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        expected = plain(x).float()
    torch.testing.assert_close(run.ema_model(x), expected, rtol=0, atol=0)
    assert not torch.equal(run.model(x), expected)


def test_with_lora_it_shares_the_frozen_weights_and_is_saved_as_an_adapter():
    model = get_peft_model(tiny.lm(), LoraConfig(r=2, target_modules=["q_proj"]))
    run = jobs.causal_lm(lambda: model, ema_decay=0.8, save_strategy="no")
    expected = beside_torch(run)
    assert run.ema_model.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    run.save_model("saved")
    assert_close([PeftModel.from_pretrained(tiny.lm(), "saved/ema")], [expected])
    assert_close([PeftModel.from_pretrained(tiny.lm(), "saved")], [model])


@pytest.mark.parametrize("name", ["autoencoder", "causal_lm_tied", "encoder_decoder", "text_loss", "embeds"])
def test_every_trainer_evaluates_and_saves_it(name):
    job = getattr(jobs, name)
    run = job(jobs.new_lm, ema_decay=0.8, save_strategy="no", max_steps=2)
    expected = beside_torch(run)
    holder = job(jobs.new_lm)
    holder.model.load_state_dict(expected.state_dict())
    assert run.evaluate()["eval_loss"] == pytest.approx(holder.evaluate()["eval_loss"], rel=1e-5)
    run.save_model("saved"), holder.save_model("expected")
    torch.testing.assert_close(jobs.weights_in("saved/ema"), jobs.weights_in("expected"))


def test_a_decay_of_one_is_refused():
    with pytest.raises(SettingError, match="ema_decay is 1"):
        trainer(Network(), fit, ema_decay=1.0)
