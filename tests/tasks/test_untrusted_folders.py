"""A model, adapter or checkpoint folder is data: nothing that it holds or names is imported."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM

from trainersmith import TaskTrainer
from trainersmith.errors import CheckpointError, SettingError
from trainersmith.models import PromptedLM
from trainersmith.tasks.objects import Builder
from trainersmith.tasks.sharded import joined

import tiny

PATHS = ["x.mark:go", "x/mark.py:go"]


@pytest.fixture(autouse=True)
def nothing_runs(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("x").mkdir()
    Path("x/mark.py").write_text("open('ran', 'w').close()\ndef go(): pass\n")
    yield
    for name in ("x", "x.mark", "mark"):
        sys.modules.pop(name, None)
    assert not Path("ran").exists()


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


@pytest.fixture
def adapter(saved):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(saved["lm"]), lora)
    model.save_pretrained("x")
    return model


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "load",
    [
        lambda settings: TaskTrainer(settings).predict("x", input_data="a"),
        lambda settings: TaskTrainer(settings).evaluate(["a"], "x"),
        lambda settings: TaskTrainer(settings, train_dataset=["a"]).finetune("x"),
        lambda settings: TaskTrainer(settings, model="x").trainer,
    ],
    ids=["predict", "evaluate", "finetune", "model"],
)
def test_an_adapters_base_is_never_an_import_path(adapter, quick, path, load):
    edit("x/adapter_config.json", base_model_name_or_path=path)
    with pytest.raises(CheckpointError, match="Set `model`"):
        load(quick | {"task": "text_generation"})


def test_an_adapter_loads_on_the_users_model_whatever_else_its_folder_names(adapter, saved, quick):
    mapping = {"parent_library": "x.mark", "base_model_class": "go"}
    edit("x/adapter_config.json", base_model_name_or_path=PATHS[0], auto_mapping=mapping)
    Path("x/task_config.yaml").write_text(f"model: {PATHS[0]}\ncallbacks: {PATHS[0]}\n")
    task = TaskTrainer(quick, "text_generation", saved["lm"])
    task.predict("x", input_data="a", max_new_tokens=1)
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(task.trainer.model.eval()(ids).logits, adapter.eval()(ids).logits)


def test_an_adapter_cannot_have_peft_import_a_module(adapter, quick):
    edit("x/adapter_config.json", megatron_config={"a": 1}, megatron_core="megatron.mark")
    with pytest.raises(CheckpointError, match="megatron_config"):
        TaskTrainer(quick, "text_generation").predict("x", input_data="a")


def test_an_adapter_cannot_have_peft_load_further_adapters(adapter, quick):
    edit("x/adapter_config.json", peft_type="XLORA", adapters={"0": "elsewhere"})
    with pytest.raises(CheckpointError, match="X-LoRA"):
        TaskTrainer(quick, "text_generation").predict("x", input_data="a")


def test_a_prompted_models_adapter_cannot_have_peft_import_a_module(adapter):
    PromptedLM(adapter).save_pretrained("prompted")
    edit("prompted/lm/adapters/default/adapter_config.json", megatron_config={"a": 1}, megatron_core="x.mark")
    sys.path.insert(0, os.getcwd())
    with pytest.raises(CheckpointError, match="megatron_config"):
        PromptedLM.from_pretrained("prompted")


def test_an_adapter_on_the_hub_cannot_have_peft_import_a_module(adapter, saved, quick):
    """The hub is offline, and the adapter lies in its cache under a revision of its own."""
    edit("x/adapter_config.json", megatron_config={"a": 1}, megatron_core="x.mark")
    shutil.copy(Path(saved["lm"], "config.json"), "x")
    shutil.copytree("x", Path("cache/models--someone--adapter/snapshots", commit := "a" * 40))
    sys.path.insert(0, os.getcwd())
    place = {"cache_dir": "cache", "revision": commit}
    with pytest.raises(CheckpointError, match="megatron_config"):
        _ = TaskTrainer(quick, "text_generation", "someone/adapter", model_kwargs=place).trainer


class Marker:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_fsdp_metadata_cannot_name_a_function():
    Path("x/.metadata").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(CheckpointError, match=r"\.metadata.*names \w+\.mkdir"), joined(Path("x")):
        pass


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_fsdp_shards_cannot_hold_a_pickle():
    dcp.save({"model": {"weight": torch.ones(2), "extra": Marker()}}, checkpoint_id="x")
    with pytest.raises(CheckpointError, match=r"'model\.extra' isn't a tensor"), joined(Path("x")):
        pass


@pytest.mark.parametrize("kind", ["optim", "model"])
@pytest.mark.parametrize(("latest", "place"), [("global_step1", "global_step1"), ("[a]", "a")])
@pytest.mark.parametrize("form", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_zero_shards_cannot_name_a_function(kind, latest, place, form):
    for folder in {"global_step1", latest, place}:
        Path("x", folder).mkdir()
        torch.save({}, f"x/{folder}/0_optim_states.pt")
    Path("x/latest").write_text(latest)
    torch.save(Marker(), f"x/{place}/0_{kind}_states.pt", **form)
    with pytest.raises(CheckpointError, match=f"{kind}_states.pt.*could run code"), joined(Path("x")):
        pass


def test_a_saved_prompt_does_not_load_the_tokenizer_that_it_names(saved, quick):
    first = TaskTrainer(quick, "text_generation", saved["lm"], train_dataset=["ab"], pet_method="prompt_tuning")
    first.train()
    Path("x/tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["mark.go", None]}}))
    text = {"prompt_tuning_init": "TEXT", "prompt_tuning_init_text": "a", "tokenizer_name_or_path": "x"}
    edit("run/adapter_config.json", **text)
    loss = TaskTrainer(quick, "text_generation").evaluate(["ab"], "run")["eval_loss"]
    assert loss == pytest.approx(first.evaluate(["ab"])["eval_loss"])


@pytest.mark.parametrize("architecture", ["pipeline", "AutoTokenizer", PATHS[0]])
def test_a_config_can_name_only_a_model_class(quick, architecture):
    tiny.lm().save_pretrained("x")
    edit("x/config.json", architectures=[architecture], _name_or_path=PATHS[0])
    assert type(TaskTrainer(quick, model="x").trainer.model) is type(tiny.lm().base_model)


def test_a_presets_model_leaves_the_working_folder_off_the_import_path(quick):
    before = list(sys.path)
    _ = TaskTrainer(quick, "autoencoder", train_dataset=[[0.5, 1.0]]).trainer
    assert sys.path == before


@pytest.mark.parametrize("path", PATHS)
def test_only_a_path_that_the_user_gave_is_imported(path):
    builder = Builder({"loss": [{"math:sqrt": None}]})
    assert builder.imported("math:sqrt")(9) == 3
    for route in (lambda: builder.several(path, "callbacks"), lambda: builder.call(lambda f: f, {"f": path})):
        with pytest.raises(SettingError, match="your own settings"):
            route()
