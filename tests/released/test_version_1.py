"""Runs that the release with format version 1 wrote, which every later one must open. See `write_runs.py`."""

import json
import re
import tarfile
from pathlib import Path

import pytest
import torch

import trainersmith as ts
from trainersmith import models

import jobs
import tiny

JOBS = ["dropout", "noisy_vae", "causal_lm_tied", "encoder_decoder", "text_loss", "embeds", "grpo", "sampled_grpo"]
TASKS = {"autoencoder": "table.csv", "text_generation": "lines.txt"}


@pytest.fixture(autouse=True)
def unpacked(in_empty_folder):
    with tarfile.open(Path(__file__).with_name("version-1.tar.xz")) as archive:
        archive.extractall(".", filter="data")


def assert_ends_as_it_did(folder, expected, first_checkpoint):
    start = jobs.weights_in(first_checkpoint)

    def change(weights):
        return {name: (value - start.get(name, 0)).float() for name, value in weights.items() if name in start}

    assert jobs.weights_in(folder).keys() == expected.keys()
    tiny.assert_same_gradient(change(jobs.weights_in(folder)), change(expected), 1e-3)


@pytest.mark.parametrize("name", JOBS)
def test_a_checkpoint_resumes_to_the_weights_that_its_run_reached(name, caplog):
    checkpoint = f"{name}/checkpoint-1"
    # A frozen model must be the same to the bit, which one built from a seed isn't on every CPU.
    lm = (lambda: models.PromptedLM.from_pretrained(checkpoint).lm) if name == "embeds" else jobs.new_lm
    trainer = getattr(jobs, name)(lm, output_dir=name, save_strategy="no")
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model("resumed")

    assert_ends_as_it_did("resumed", jobs.weights_in(f"{name}/trained"), checkpoint)
    assert "exact" not in caplog.text
    saved = torch.load(f"{checkpoint}/training_args.bin", weights_only=False)
    assert type(saved) is type(trainer.args) and saved.max_steps == 4


@pytest.mark.parametrize(
    ("name", "cls"),
    [("noisy_vae", models.VariationalAutoencoder), ("embeds", models.PromptedLM), ("sampled_grpo", models.PromptedLM)],
)
def test_a_saved_model_opens_whole(name, cls):
    saved, loaded = jobs.weights_in(f"{name}/trained"), cls.from_pretrained(f"{name}/trained").state_dict()
    torch.testing.assert_close(dict(loaded), saved, rtol=0, atol=0)


@pytest.mark.parametrize("task", TASKS)
def test_a_task_folder_predicts_what_it_did(task):
    expected = json.loads(Path(f"{task}.json").read_text())
    predicted = ts.TaskTrainer(task=task).predict(task, input_data=TASKS[task])
    for name, values in expected.items():
        for value, earlier in zip(predicted[name], values, strict=True):
            assert value == (earlier if isinstance(earlier, str) else pytest.approx(earlier, rel=1e-4))


@pytest.mark.parametrize("task", TASKS)
def test_a_tasks_config_resumes_its_run(task):
    expected = jobs.weights_in(task)
    ts.TaskTrainer(f"{task}/task_config.yaml").train(resume_from_checkpoint=True)
    assert_ends_as_it_did(task, expected, f"{task}/checkpoint-1")


def test_every_line_of_the_released_surface_still_holds():
    """A signature may have gained optional arguments, as long as every call that worked means what it did."""

    def parsed(file):
        for line in file.read_text().splitlines():
            name, inside, rest = re.fullmatch(r"([\w.]+)(?:\((.*)\))?(.*)", line).groups()
            positional, _, keywords = (inside or "").partition("*, ")
            yield name, (re.findall(r"[^, ]+", positional), set(re.findall(r"[^, ]+", keywords)), rest)

    now = dict(parsed(Path(__file__).parents[1] / "public_api.txt"))
    for name, (positional, keywords, rest) in parsed(Path(__file__).with_name("public_api_1.txt")):
        positional_now, keywords_now, rest_now = now[name]
        assert (positional_now[: len(positional)], rest_now) == (positional, rest) and keywords <= keywords_now, name
        assert all("=" in added for added in [*positional_now[len(positional) :], *keywords_now - keywords]), name
