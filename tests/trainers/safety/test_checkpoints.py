import json
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptEncoderConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, Trainer

from trainersmith import LossTrainer
from trainersmith.core.checkpoints.manifest import last_whole_checkpoint
from trainersmith.core.checkpoints.weights import load_weights
from trainersmith.errors import CheckpointError

import faulty
import tiny

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "lr_scheduler_type": "linear"}
FILES = ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"]
VIRTUAL_TOKENS = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2, "encoder_hidden_size": 8}
TEXT = [{"input_ids": [3 + i, 4, 5], "labels": [3 + i, 4, 5]} for i in range(6)]


def truncate(file):
    os.truncate(file, os.path.getsize(file) // 2)


def folders():
    return sorted(os.listdir("out"))


@pytest.mark.parametrize("writer", [LossTrainer, Trainer])
@pytest.mark.parametrize("damage", [os.remove, truncate])
@pytest.mark.parametrize("name", FILES)
def test_a_broken_checkpoint_is_an_error_by_path_and_passed_over_otherwise(writer, damage, name, caplog):
    whole = faulty.trained(cls=writer, **SAVING)
    damage(f"out/checkpoint-4/{name}")
    with pytest.raises(CheckpointError, match=rf"checkpoint-4: {name} is (missing|truncated)"):
        faulty.trained(resume="out/checkpoint-4", **SAVING)
    faulty.assert_identical(faulty.trained(resume=True, **SAVING), whole)
    assert f"Passing over the checkpoint out/checkpoint-4: {name}" in caplog.text
    assert last_whole_checkpoint("out") == Path("out/checkpoint-4")


def test_resuming_with_no_whole_checkpoint_is_an_error():
    Path("out/checkpoint-2").mkdir(parents=True)
    with pytest.raises(CheckpointError, match="No valid checkpoint found in out"):
        faulty.trained(resume=True)


def test_the_stock_trainer_resumes_ours():
    whole = faulty.trained(**SAVING)
    faulty.assert_identical(faulty.trained(cls=Trainer, resume="out/checkpoint-2", **SAVING), whole)


def test_an_edited_json_file_is_no_fault():
    faulty.trained(**SAVING)
    file = Path("out/checkpoint-4/trainer_state.json")
    file.write_text(json.dumps(json.loads(file.read_text())))
    assert last_whole_checkpoint("out") == file.parent


def test_a_newer_format_is_refused_rather_than_passed_over():
    faulty.trained(**SAVING)
    file = Path("out/checkpoint-4/trainersmith.json")
    manifest = json.loads(file.read_text())
    assert manifest["format_version"] == 1
    file.write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(CheckpointError, match=r"format version 2.*Upgrade"):
        faulty.trained(resume=True, **SAVING)


def test_resuming_weights_alone_warns_that_the_schedule_restarts(caplog):
    faulty.trained(save_only_model=True, **SAVING)
    faulty.trained(resume="out/checkpoint-2", **SAVING)
    assert "no optimizer state" in caplog.text


def test_a_checkpoint_is_out_of_sight_until_whole_and_the_older_one_goes_after_it():
    seen = []

    class Looks(LossTrainer):
        def _save_run_files(self, folder):
            seen.append([name for name in folders() if name.startswith("checkpoint")])

    faulty.trained(cls=Looks, save_total_limit=1, **SAVING)
    assert seen == [[], ["checkpoint-2"]]
    assert folders() == ["checkpoint-4"]


def test_a_kill_while_replacing_the_only_checkpoint_loses_nothing():
    whole = faulty.trained(save_total_limit=1, **SAVING)
    os.renames("out/checkpoint-4", "out/_saving/checkpoint-4")
    faulty.assert_identical(faulty.trained(resume=True, **SAVING), whole)


def test_every_file_is_on_the_disk_before_the_checkpoint_has_its_name(monkeypatch):
    flushed, fsync = set(), os.fsync

    def noting(descriptor):
        if not Path("out/checkpoint-2").exists():
            flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    faulty.trained(**SAVING | {"max_steps": 2})
    assert {file.stat().st_ino for file in Path("out/checkpoint-2").iterdir()} <= flushed


def write_notes(*names):
    for name in names:
        Path("out", name).mkdir(parents=True)
        Path("out", name, "notes.txt").write_text(name)


@pytest.mark.parametrize("best", [False, True])
def test_rotation_leaves_folders_that_no_trainer_wrote(best):
    write_notes("checkpoint-2024", "_saving", "checkpoint-2")
    job = {"eval_data": faulty.rows(4), "eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    faulty.trained(save_total_limit=1, **SAVING, **job if best else {})

    assert sorted(file.read_text() for file in Path("out").glob("*/notes.txt")) == [
        "_saving",
        "checkpoint-2",
        "checkpoint-2024",
    ]
    assert len(list(Path("out").glob("*/trainer_state.json"))) == 1


@pytest.mark.parametrize("writer", [LossTrainer, Trainer])
def test_rotation_takes_the_oldest_first_whatever_was_removed_from_the_others(writer):
    faulty.trained(cls=writer, **SAVING | {"max_steps": 6})
    Path("out/checkpoint-4/optimizer.pt").unlink()
    Path("out/checkpoint-2/notes.txt").touch()
    faulty.trained(resume=True, save_total_limit=3, **SAVING | {"max_steps": 8})
    assert folders() == ["checkpoint-4", "checkpoint-6", "checkpoint-8"]


def test_a_run_that_saves_meanwhile_leaves_this_runs_save_alone():
    class Interrupted(LossTrainer):
        def _save_rng_state(self, output_dir):
            super()._save_rng_state(output_dir)
            if self.state.global_step == 4:
                faulty.trained(**SAVING | {"max_steps": 3, "save_steps": 3})

    faulty.trained(cls=Interrupted, **SAVING)
    assert folders() == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    assert last_whole_checkpoint("out") == Path("out/checkpoint-4")


def test_what_a_killed_run_was_writing_is_removed_by_the_next_save():
    write_notes("_saving-0123456789ab/checkpoint-2")
    faulty.trained(**SAVING)
    assert folders() == ["checkpoint-2", "checkpoint-4"]


def test_a_fresh_run_says_at_its_start_that_the_folder_holds_checkpoints(caplog):
    faulty.trained(**SAVING)
    faulty.trained(resume=True, **SAVING)
    assert "already holds" not in caplog.text
    said = []
    faulty.trained(callbacks=[faulty.on("on_train_begin", 0, lambda: said.append(caplog.text))], **SAVING)
    assert "out already holds checkpoint-4" in said[0]


@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors", "rng_state.pth", "trainer_state.json"])
def test_a_checkpoint_that_is_damaged_at_its_full_size_is_passed_over(name, caplog):
    whole = faulty.trained(**SAVING)
    file = Path("out/checkpoint-4", name)
    content = file.read_bytes()
    # The end of a safetensors file is numbers, so only a checksum can tell.
    file.write_bytes(content[:-40] + bytes(40))

    with pytest.raises(CheckpointError, match=f"{name} is damaged"):
        faulty.trained(resume="out/checkpoint-4", **SAVING)
    faulty.assert_identical(faulty.trained(resume=True, **SAVING), whole)
    assert f"checkpoint-4: {name} is damaged" in caplog.text


@pytest.mark.parametrize(
    ("change", "named"),
    [({"rows": 3}, "batch size (2 then, 3 now)"), ({"data": faulty.rows(11)}, "rows (12 then, 11 now)"), ({}, None)],
)
def test_resuming_in_the_first_epoch_with_other_sizes_warns(change, named, caplog):
    faulty.trained(**SAVING)
    faulty.trained(resume="out/checkpoint-2", **SAVING | change)
    assert named in caplog.text if named else "won't continue exactly" not in caplog.text


def lora_with_norm():
    model = get_peft_model(tiny.lm(), LoraConfig(target_modules=["q_proj"]))
    model.base_model.model.model.norm.requires_grad_()
    return model


def test_a_resume_names_trained_weights_that_an_adapters_checkpoint_lacks(caplog):
    faulty.trained(lora_with_norm(), TEXT, cls=Trainer, **SAVING)
    faulty.trained(lora_with_norm(), TEXT, resume="out/checkpoint-2", **SAVING)
    assert "holds an adapter without base_model.model.model.norm.weight" in caplog.text


@pytest.mark.parametrize("room", [100_000, 400_000], ids=["in the weights", "in the optimizer"])
def test_a_full_disk_loses_nothing_already_saved(room):
    def wide():
        torch.manual_seed(0)
        return faulty.Regressor(nn.Sequential(nn.Linear(4, 8000), nn.Linear(8000, 4)))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = faulty.on("on_step_end", 4, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])))
    try:
        with pytest.raises(CheckpointError, match=r"Couldn't write out/checkpoint-4.*intact"):
            faulty.trained(wide(), callbacks=[fill], save_total_limit=1, **SAVING)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert folders() == ["checkpoint-2"]
    faulty.assert_identical(faulty.trained(wide(), resume=True, **SAVING), faulty.trained(wide(), **SAVING))


def tied():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    body[2].weight = body[0].weight
    body.register_buffer("strided", torch.rand(3, 2).t())
    return faulty.Regressor(body)


def test_tied_weights_save_resume_and_reload_the_best():
    job = SAVING | {"eval_data": faulty.rows(4), "eval_strategy": "steps", "eval_steps": 2, "max_steps": 6}
    whole = faulty.trained(tied(), **job)
    faulty.assert_identical(faulty.trained(tied(), resume="out/checkpoint-2", **job), whole)
    worst = max((log for log in whole.state.log_history if "eval_loss" in log), key=lambda log: log["eval_loss"])
    assert worst["step"] < 6
    shutil.rmtree("out")
    best = faulty.trained(tied(), load_best_model_at_end=True, greater_is_better=True, save_total_limit=1, **job)
    assert folders() == [f"checkpoint-{worst['step']}"]
    assert best.evaluate()["eval_loss"] == worst["eval_loss"]
    assert best.model.body[2].weight is best.model.body[0].weight
    tied().load_state_dict(load_file(f"{best.state.best_model_checkpoint}/model.safetensors"), strict=True)


def test_a_tied_weight_may_be_saved_under_one_of_its_names():
    saved = {name: value.contiguous() + 1 for name, value in tied().state_dict().items() if name != "body.0.weight"}
    save_file(saved, "model.safetensors")
    load_weights(model := tied(), ".")
    assert torch.equal(model.body[0].weight, saved["body.2.weight"])


def test_a_missing_key_is_named():
    faulty.trained(**SAVING)
    grown = faulty.Regressor()
    grown.gate = nn.Parameter(torch.ones(1))
    with pytest.raises(CheckpointError, match="checkpoint-4 lacks the keys gate of Regressor"):
        faulty.trained(grown, resume=True, **SAVING)


def undeclared_tie():
    model = tiny.lm()
    model.model.layers[1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny.lm("gpt2"),
        lambda: tiny.lm("mixtral", num_local_experts=2),
        undeclared_tie,
        lora_with_norm,
        lambda: get_peft_model(tiny.lm(), LoraConfig(target_modules=["q_proj"], lora_dropout=0.2)),
        lambda: get_peft_model(tiny.lm(), PromptEncoderConfig(**VIRTUAL_TOKENS)),
        lambda: get_peft_model(tiny.lm(), PrefixTuningConfig(**VIRTUAL_TOKENS, prefix_projection=True)),
    ],
    ids=["tied head", "renamed on saving", "undeclared tie", "lora and a norm", "lora", "p-tuning", "projected prefix"],
)
def test_pretrained_models_resume_and_load(build, caplog):
    whole = faulty.trained(build(), TEXT, **SAVING)
    faulty.assert_identical(faulty.trained(build(), TEXT, resume="out/checkpoint-2", **SAVING), whole)
    load_weights(fresh := build(), "out/checkpoint-4")
    if not hasattr(fresh, "peft_config"):
        loaded = AutoModelForCausalLM.from_pretrained("out/checkpoint-4")
        torch.testing.assert_close(loaded.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(fresh.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert "keys" not in caplog.text and "adapter without" not in caplog.text


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_weights_run_no_code():
    torch.save({"head.weight": Payload()}, "pytorch_model.bin")
    with pytest.raises(Exception, match="Weights only load failed"):
        load_weights(faulty.Regressor(), ".")
    assert not Path("ran").exists()
