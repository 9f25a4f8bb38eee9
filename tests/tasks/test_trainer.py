import shutil
from pathlib import Path

import datasets
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torchmetrics.regression import MeanAbsoluteError
from transformers import AutoModelForCausalLM, TrainerCallback

from trainersmith import TaskTrainer
from trainersmith.errors import CheckpointError, ModelError, SettingError
from trainersmith.tasks.plot import curves

import tiny

ROWS = [{"x": [n / 10], "labels": [n / 5], "number": n} for n in range(10)]


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        self.seen = []

    def forward(self, x, number=None):
        self.seen += number.tolist() if self.training else []
        return self.layer(x)


def squared(outputs, batch):
    return {"squared": (outputs - batch["labels"]) ** 2}


@pytest.fixture
def line(quick):
    """Makes a task of 7 steps, at 5 an epoch, that saves after each."""

    def make(**keywords):
        torch.manual_seed(0)
        settings = {"max_steps": 7, "per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 1}
        defaults = {"model": Line(), "train_dataset": ROWS, "loss": squared, "learning_rate": 0.1}
        return TaskTrainer(quick | settings, **(defaults | keywords))

    return make


@pytest.fixture(scope="module")
def first_run():
    return {}


@pytest.fixture
def whole(line, first_run, tmp_path_factory):
    """The model of such a task, and its run in `run`. It is trained once, and each test gets a copy of the folder."""
    if first_run:
        shutil.copytree(first_run["folder"], "run")
    else:
        (task := line()).train()
        first_run.update(
            model=task.trainer.model, folder=shutil.copytree("run", tmp_path_factory.mktemp("whole") / "run")
        )
    return first_run["model"]


@pytest.mark.parametrize(
    ("method", "keywords"),
    [
        ("train", {"resume_from_checkpoint": "run/checkpoint-3"}),
        ("train", {"train_checkpoint": Path("run/checkpoint-3"), "resume_training": True}),
        ("finetune", {"finetune_checkpoint": "run", "resume_training": "checkpoint-3"}),
        (
            "finetune",
            {
                "finetune_checkpoint": "run/checkpoint-3",
                "resume_from_checkpoint": "run/checkpoint-1",
                "resume_training": True,
            },
        ),
    ],
)
def test_resuming_goes_on_exactly(line, whole, method, keywords):
    task = line(output_dir="second")
    getattr(task, method)(**keywords)
    assert task.trainer.model.seen == whole.seen[6:]
    torch.testing.assert_close(task.trainer.model.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "keywords",
    [
        {"train_checkpoint": "run/checkpoint-3", "resume_from_checkpoint": "run/checkpoint-1"},
        {"resume_from_checkpoint": "run/checkpoint-3", "resume_training": False},
    ],
)
def test_weights_alone_start_a_new_run(line, whole, keywords):
    plain = Line()
    plain.load_state_dict(load_file("run/checkpoint-3/model.safetensors"))
    line(model=plain, output_dir="plain", save_strategy="no").train()
    task = line(output_dir="second", save_strategy="no")
    task.train(**keywords)
    assert task.trainer.model.seen == whole.seen
    torch.testing.assert_close(task.trainer.model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_second_run_on_the_same_object_has_a_new_optimizer(line):
    first = line()
    first.train()
    second = line(output_dir="second")
    second.finetune("run/checkpoint-3")
    first.finetune("run/checkpoint-3")
    torch.testing.assert_close(first.trainer.model.state_dict(), second.trainer.model.state_dict(), rtol=0, atol=0)


def test_true_is_the_newest_whole_checkpoint(line, whole):
    Path("run/checkpoint-7/model.safetensors").write_bytes(b"cut")
    saved = load_file("run/checkpoint-6/model.safetensors")
    result = line().predict(True, input_data=[{"x": [2.0]}])
    assert result["predictions"].item() == pytest.approx((2 * saved["layer.weight"] + saved["layer.bias"]).item())
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
        line().evaluate(ROWS, "run/checkpoint-7")
    for missing in (True, "run/checkpoint-9"):
        with pytest.raises(CheckpointError, match=r"no (whole )?checkpoint"):
            line(output_dir="empty").train(missing)


def test_a_checkpoint_may_be_a_models_name(saved, texts, quick):
    model = tiny.lm(initializer_range=1.0)
    TaskTrainer(quick, "text_generation", model, tokenizer=tiny.tokenizer()).evaluate(texts, saved["lm"])
    torch.testing.assert_close(model.state_dict(), AutoModelForCausalLM.from_pretrained(saved["lm"]).state_dict())
    with pytest.raises(KeyError, match="distilgpt2"):
        TaskTrainer(quick, "text_generation").evaluate(texts, "distilgpt")


@pytest.mark.parametrize(("skipped", "accumulation"), [(0, 1), (2, 1), (6, 1), (6, 2)])
def test_data_skip_steps_starts_later_in_the_same_order(line, skipped, accumulation):
    settings = {"gradient_accumulation_steps": accumulation, "per_device_train_batch_size": 2 // accumulation}
    long, late = line(max_steps=13, save_strategy="no", **settings), line(save_strategy="no", **settings)
    long.train()
    late.train(data_skip_steps=skipped)
    assert late.trainer.model.seen == long.trainer.model.seen[2 * skipped :][:14]


def test_data_skip_steps_replaces_the_resumed_position_unless_ignored(line, whole):
    task = line(output_dir="second")
    assert task.train(resume_from_checkpoint="run/checkpoint-3", data_skip_steps=1).global_step == 7
    assert task.trainer.model.seen == whole.seen[2:10]
    task = line(output_dir="third")
    task.train(resume_from_checkpoint="run/checkpoint-3", data_skip_steps=1, ignore_data_skip=True)
    assert task.trainer.model.seen == whole.seen[:8]


def test_data_skip_steps_applies_to_a_stream(line):
    task = line(train_dataset=iter(ROWS), max_steps=3)
    task.train(data_skip_steps=3)
    assert task.trainer.model.seen == [6, 7, 8, 9, 0, 1]


@pytest.mark.parametrize("max_steps", [-1, 10])
@pytest.mark.parametrize(
    "make", [iter, datasets.Dataset.from_list, lambda rows: torch.utils.data.Subset(rows, range(10))]
)
def test_every_kind_of_data_set_gives_each_row_once_an_epoch(line, make, max_steps):
    task = line(train_dataset=make(ROWS), max_steps=max_steps, num_train_epochs=2, save_strategy="no")
    task.train()
    assert sorted(task.trainer.model.seen) == sorted([*range(10)] * 2)


@pytest.mark.parametrize(("settings", "steps"), [({}, [5, 7]), ({"eval_steps": 3}, [3, 6, 7])])
def test_do_eval_evaluates_during_training_and_the_plot_shows_it(line, settings, steps):
    task = line(eval_dataset=ROWS, save_strategy="no", **settings)
    task.train(do_eval=True)
    panels = curves(task.trainer.state.log_history)
    assert list(panels) == ["loss", "squared_loss"]
    assert [step for step, _ in panels["squared_loss"]["evaluation"]] == steps
    assert Image.open("run/losses.png").width > 800
    with pytest.raises(SettingError, match="eval_dataset"):
        line().train(do_eval=True)


def test_eval_callbacks_see_evaluation_only(line):
    class Events(TrainerCallback):
        def __init__(self):
            self.seen = []
            for name in ("on_step_end", "on_evaluate", "on_prediction_step", "on_train_begin"):
                setattr(self, name, lambda *args, name=name, **kwargs: self.seen.append(name))

    always, evaluating = Events(), Events()
    task = line(callbacks=always, eval_callbacks=evaluating, eval_dataset=ROWS[:2], max_steps=1)
    task.train(do_eval=True)
    task.predict(input_data=ROWS)
    task.evaluate()
    assert evaluating.seen == ["on_prediction_step", "on_evaluate"] * 2
    assert "on_step_end" in always.seen


def largest(prediction):
    return prediction.label_ids.max()


@pytest.mark.parametrize(
    ("metrics", "names"),
    [
        (lambda prediction: {"largest": largest(prediction)}, ["largest"]),
        ({"largest": largest, "mean_absolute_error": MeanAbsoluteError()}, ["largest", "mean_absolute_error"]),
        ({largest, "MeanAbsoluteError"}, ["largest", "mean_absolute_error"]),
    ],
)
def test_compute_metrics_is_a_function_a_dict_or_a_set(line, metrics, names):
    task = line(compute_metrics=metrics)
    results = task.evaluate(ROWS)
    x = torch.arange(10.0)[:, None] / 10
    expected = {"largest": 1.8, "mean_absolute_error": (task.trainer.model.layer(x) - 2 * x).abs().mean().item()}
    assert [results[f"eval_{name}"] for name in names] == pytest.approx([expected[name] for name in names])


def test_one_optimizer_is_used_if_it_holds_the_model(line):
    model = Line()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    line(model=model, optimizers=optimizer, max_steps=1).train()
    assert "momentum_buffer" in optimizer.state[model.layer.weight]
    with pytest.raises(SettingError, match="none of the parameters"):
        line(optimizers=optimizer).train()


def test_reset_model_changes_every_matrix_or_says_why_not(saved, line):
    pretrained = AutoModelForCausalLM.from_pretrained(saved["lm"])
    for model in (saved["lm"], AutoModelForCausalLM.from_pretrained(saved["lm"])):
        fresh = TaskTrainer(task="text_generation", model=model, reset_model=True).trainer.model
        assert not any(
            torch.equal(a, b) for a, b in zip(fresh.parameters(), pretrained.parameters(), strict=True) if a.ndim == 2
        )
    model = Line()
    nn.init.constant_(model.layer.weight, 9)
    assert line(model=model, reset_model=True).trainer.model.layer.weight.abs() <= 1
    model.scale = nn.Parameter(torch.ones(1))
    with pytest.raises(ModelError, match=r"Line\.scale"):
        line(model=model, reset_model=True)


def test_reset_model_initialises_attention_as_torch_does_and_calls_a_users_method(line):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(1))
            self.body = nn.Transformer(64, 2, 1, 1, 64, batch_first=True)
            self.attention = nn.MultiheadAttention(64, 2)

        def _reset_parameters(self):
            nn.init.ones_(self.scale)

    model, fresh = Scaled(), Scaled()
    for parameter in model.parameters():
        nn.init.constant_(parameter, 9)
    line(model=model, reset_model=True)
    for ours, torchs in zip(model.parameters(), fresh.parameters(), strict=True):
        assert ours.abs().max().item() == pytest.approx(torchs.abs().max().item(), rel=0.15)


def test_reset_model_builds_the_saved_class_with_its_keywords(saved, quick):
    keywords = {"dtype": "bfloat16", "attn_implementation": "eager"}
    model = TaskTrainer(quick, model=saved["lm"], reset_model=True, model_kwargs=keywords).trainer.model
    expected = AutoModelForCausalLM.from_config(tiny.lm_config(), **keywords)
    assert type(model) is type(expected)
    assert model.config._attn_implementation == "eager"
    for tensors in (nn.Module.parameters, nn.Module.buffers):
        assert [each.dtype for each in tensors(model)] == [each.dtype for each in tensors(expected)]


@pytest.mark.parametrize(
    ("method", "keywords"),
    [
        ("train", {"train_checkpoint": 3}),
        ("train", {"resume_from_checkpoint": ["a"]}),
        ("finetune", {"finetune_checkpoint": 0.5}),
        ("evaluate", {"eval_checkpoint": {}}),
        ("predict", {"predict_checkpoint": 1, "input_data": "a"}),
        ("predict", {"input_data": 3}),
        ("predict", {"input_data": None}),
    ],
)
def test_an_argument_of_another_type_is_a_type_error(line, method, keywords):
    with pytest.raises(TypeError, match=next(iter(keywords))):
        getattr(line(), method)(**keywords)


def test_layout_arguments_only_draw_a_warning(line, caplog):
    assert (
        line().evaluate(ROWS, src_strategy="a", transform_process_num=2)["eval_loss"]
        == line().evaluate(ROWS)["eval_loss"]
    )
    assert caplog.text.count("aren't needed") == 1


def test_making_another_task_leaves_this_one_working(line):
    first = line()
    before = first.evaluate(ROWS)["eval_loss"]
    line()
    assert first.evaluate(ROWS)["eval_loss"] == before


def test_an_adapter_returns_to_the_model_that_it_was_trained_on(saved, quick, texts):
    settings = quick | {"task": "text_generation", "model": saved["lm"], "train_dataset": texts, "learning_rate": 0.05}
    TaskTrainer(settings).train()
    for start in ("run", True):
        with pytest.raises(SettingError, match="new `output_dir`"):
            TaskTrainer(settings, pet_method="lora").finetune(start)

    settings |= {"output_dir": "tuned", "pet_method": "lora", "finetune_checkpoint": "run"}
    tuned = TaskTrainer(settings, save_strategy="steps", save_steps=1)
    tuned.finetune()
    expected = pytest.approx(tuned.evaluate(texts)["eval_loss"], rel=1e-6)
    assert TaskTrainer(settings).evaluate(texts, True)["eval_loss"] == expected
    resumed = TaskTrainer(settings, output_dir="again", resume_from_checkpoint="tuned/checkpoint-1")
    resumed.finetune()
    assert resumed.evaluate(texts)["eval_loss"] == expected

    TaskTrainer(quick, "text_generation", saved["lm"], train_dataset=texts).train()  # This takes the base's folder.
    assert TaskTrainer(settings).evaluate(texts)["eval_loss"] == expected
    shutil.rmtree("run/_earlier-1")
    with pytest.raises(CheckpointError, match="an earlier model"):
        TaskTrainer(settings).evaluate(texts)


def test_training_after_evaluating_a_checkpoint_still_adds_the_adapter(saved, quick, texts):
    task = TaskTrainer(quick, "text_generation", train_dataset=texts, pet_method="lora")
    task.evaluate(texts, saved["lm"])
    task.train()
    assert task.trainer.model.active_peft_config.base_model_name_or_path == saved["lm"]
