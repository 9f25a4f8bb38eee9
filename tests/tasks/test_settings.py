import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainingArguments

from trainersmith import CausalLMArguments, TaskTrainer, losses, register_task
from trainersmith.errors import SettingError
from trainersmith.tasks import registry
from trainersmith.tasks.config_file import dump_yaml, read_config
from trainersmith.tasks.values import converted

import tiny


def config(text, name="config.yaml"):
    Path(name).write_text(text)
    return Path(name)


@pytest.fixture(autouse=True)
def own_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_losses", raising=False)
    monkeypatch.setattr(registry, "_registered", {})


def test_yaml_values_mean_what_they_look_like():
    values = {"a": 1e-4, "b": "no", "c": "007", "d": "2024-01-02", "e": "1:30", "f": True, "g": None, "h": "1e-4"}
    assert read_config(config("a: 1e-4\nb: no\nc: 007\nd: 2024-01-02\ne: 1:30\nf: true\ng:\nh: '1e-4'\n")) == values
    assert read_config(config(dump_yaml(values))) == values
    assert read_config(config("a: &a {x: 1}\nb: {<<: *a, y: 2}"))["b"] == {"x": 1, "y": 2}


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
FAULTY = {
    "50,000 values": ALIASES,
    "aliases expanded": "a: &a [*a]",
    "32 levels": "a:\n" + "- " * 5000,
    "nested deeper": "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 40)),
    "1,048,576 bytes": "# " + "x" * 2**20,
    "line 2.*set twice": "a: 1\na: 2",
    "could not determine a constructor": "a: !!python/name:builtins.print",
    "invalid YAML": "a: !!int x",
    "not tabs": "a:\n\tb: 1",
    "key: value": "- a",
}


@pytest.mark.parametrize("message", FAULTY)
def test_a_faulty_config_is_refused(message):
    with pytest.raises(SettingError, match=message):
        read_config(config(FAULTY[message]))


def test_keywords_win_over_args_and_args_over_the_preset(saved):
    path = config(
        "task: text2text\nmodel: t5_small\nseed: 1\nmax_steps: 7\nsave_strategy: no\nlogging_first_step: no\n"
    )
    task = TaskTrainer(path, model_name=saved["t5"], seed=2)
    args = task.trainer.args
    assert (args.learning_rate, args.max_steps, args.seed) == (3e-4, 7, 2)
    assert (args.save_strategy, args.logging_first_step) == ("no", False)
    assert (task.task, task.model_name) == ("text2text", saved["t5"])


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        ("16", list[int] | None, [16]),
        (["8", 4], list[int], [8, 4]),
        ("1e3", int, 1000),
        ("10", float, 10),
        ("no", bool, False),
        ("no", str | bool, "no"),
        ("true", str | bool, True),
        (1, str | bool, "1"),
        ("null", str | None, None),
        ("{a: 1}", dict | str, {"a": 1}),
    ],
)
def test_a_value_takes_the_type_of_its_setting(value, annotation, expected):
    assert repr(converted("key", value, annotation)) == repr(expected)


def test_model_wins_over_model_name():
    model = tiny.lm()
    assert TaskTrainer(None, "text_generation", model, "gpt2", tiny.tokenizer()).trainer.model is model


@pytest.mark.parametrize("cls", [TrainingArguments, CausalLMArguments])
@pytest.mark.parametrize("task", ["text_generation", "grpo"])
def test_training_arguments_are_taken_whole_and_left_unchanged(saved, texts, cls, task):
    given = tiny.arguments(cls, learning_rate=5e-5)
    rewards = {"reward_funcs": lambda completions, **_: [0.0] * len(completions)} if task == "grpo" else {}
    args = TaskTrainer(given, task, saved["lm"], train_dataset=texts, seed=3, **rewards).trainer.args
    assert (args.learning_rate, args.optim, args.seed, given.seed) == (5e-5, "sgd", 3, 42)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lerning_rate": 1}, "Did you mean 'learning_rate'"),
        ({"learning_rate": "fast"}, "`learning_rate` is 'fast', but must be a number"),
        ({"max_steps": 1.5}, "whole number"),
        ({"save_strategy": "often"}, "often"),
        ({"pet_method": "lorra"}, "Did you mean 'lora'"),
        ({"pet_method": "lora", "pet_config": {"lora_alfa": 1}}, "Did you mean 'lora_alpha'"),
        ({"read_options": {"delimeter": ";"}}, "Did you mean 'delimiter'"),
        ({"model_config": {"hiden_size": 4}}, "Did you mean 'hidden_size'"),
        ({"loss": "Fokal"}, "Did you mean 'Focal'"),
        ({"loss": {"Focal": {"gama": 1}}}, "Did you mean 'gamma'"),
        ({"loss": "nowhere:f"}, "can't be imported"),
        ({"loss": "math:sqr"}, "Did you mean 'sqrt'"),
        ({"task": "grpo", "data_collator": "math:sqrt"}, "isn't a setting of the task 'grpo'"),
        ({"format_version": 2}, "newer"),
    ],
)
def test_a_wrong_setting_is_named(saved, settings, message):
    with pytest.raises(SettingError, match=message):
        _ = TaskTrainer({"task": "text_generation"} | settings, model=saved["lm"]).trainer


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"task": "text_generaton"}, "Did you mean 'text_generation'"),
        ({"task": "text_generation", "model_name": "distilgpt"}, "Did you mean 'distilgpt2'"),
        ({"task": "autoencoder", "model_name": "nobody/nothing"}, "plain, conv, vae"),
        ({"task": "text2text", "model": "./missing"}, "t5_small"),
    ],
)
def test_an_unknown_name_is_a_key_error(keywords, message):
    with pytest.raises(KeyError, match=message):
        TaskTrainer(**keywords)


def test_a_models_own_code_runs_only_when_asked_for():
    Path("custom").mkdir()
    Path("custom/config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    Path("custom/mine.py").write_text("open('ran', 'w')")
    with pytest.raises(SettingError, match="trust_remote_code: true"):
        _ = TaskTrainer(task="text_generation", model="custom").trainer
    assert not Path("ran").exists()


def test_a_registered_task_extends_another(saved):
    preset = {"base": "text_generation", "seed": 5, "model_name": "mine", "models": {"mine": {"model": saved["lm"]}}}
    register_task("poems", preset)
    for name in ("poems", config(dump_yaml(preset), "poems.yaml")):
        task = TaskTrainer(task=name)
        assert (task.model_name, task.trainer.args.seed, task.trainer.args.output_dir) == ("mine", 5, "outputs/poems")
    with pytest.raises(SettingError, match="built-in"):
        register_task("grpo", {})


def test_yaml_names_losses_and_finds_files_beside_itself(saved):
    Path("project").mkdir()
    config("abc\n", "project/data.txt")
    config("def sure(outputs, batch, power):\n    return outputs.log_probs.exp() ** power\n", "project/my_losses.py")
    text = "eval_dataset: data.txt\nloss:\n- NLL\n- ZLoss: {weight: 1e-2}\n- my_losses:sure: {power: 2, weight: -3}\n"
    metrics = TaskTrainer(config(text, "project/config.yaml"), "text_generation", saved["lm"]).evaluate()

    ids = torch.tensor([*tiny.tokenizer()("abc")["input_ids"], tiny.EOS])
    logits = AutoModelForCausalLM.from_pretrained(saved["lm"])(ids[None]).logits[0, :-1]
    log_probs = logits.log_softmax(-1)[range(3), ids[1:]]
    expected = (-log_probs + 1e-2 * logits.logsumexp(-1) ** 2 - 3 * log_probs.exp() ** 2).mean()
    assert metrics["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert "eval_sure_loss" in metrics


@pytest.mark.parametrize("as_object", [False, True])
def test_the_saved_config_repeats_the_run_from_another_folder(saved, quick, texts, monkeypatch, as_object):
    args = TrainingArguments(**quick, seed=7) if as_object else quick | {"seed": 7}
    loss = losses.Focal(gamma=3.0) + 0.5 * losses.NLL(label_smoothing=0.1)
    first = TaskTrainer(
        args, "text_generation", saved["lm"], train_dataset=texts, loss=loss, save_config=True, reset_model=True
    )
    first.train(data_skip_steps=1)
    path = Path("run/task_config.yaml").absolute()
    Path("other").mkdir()
    monkeypatch.chdir("other")
    second = TaskTrainer(path)
    second.train()
    torch.testing.assert_close(second.trainer.model.state_dict(), first.trainer.model.state_dict(), rtol=0, atol=0)


def test_the_saved_config_lists_what_it_cannot_name_and_holds_no_token(saved, quick, caplog):
    TaskTrainer(
        quick,
        "text_generation",
        saved["lm"],
        train_dataset=["ab"],
        save_config=True,
        hub_token="secret",
        loss=lambda outputs, batch: -outputs.log_probs,
    ).train()
    text = Path("run/task_config.yaml").read_text()
    assert text.splitlines()[0].endswith("loss.") and "incomplete" in caplog.text
    assert "secret" not in text
