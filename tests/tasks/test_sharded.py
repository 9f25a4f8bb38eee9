"""Checkpoints that two processes sharded, used by one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM

from trainersmith import TaskTrainer
from trainersmith.errors import CheckpointError

import tiny

FSDP_SCRIPT = """
import sys, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM
dist.init_process_group("gloo")
model = fully_shard(AutoModelForCausalLM.from_pretrained(sys.argv[1]), mesh=init_device_mesh("cpu", (2,)))
dcp.save({"model": model.state_dict()}, checkpoint_id="sharded/pytorch_model_fsdp_0")
dist.destroy_process_group()
"""


def on_two_processes(*words):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "PATH": path}
    return subprocess.check_output([sys.executable, *launch.split(), *words], env=environment, text=True, timeout=600)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.engines)])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_fsdp_shards_are_joined_on_request(saved, quick, texts, processes):
    """The layout is the one that accelerate writes for SHARDED_STATE_DICT, which has no config beside it."""
    expected = AutoModelForCausalLM.from_pretrained(saved["lm"]).state_dict()
    if processes == 1:
        dcp.save({"model": expected}, checkpoint_id="sharded/pytorch_model_fsdp_0")
    else:
        Path("shard.py").write_text(FSDP_SCRIPT)
        on_two_processes("shard.py", saved["lm"])
    task = TaskTrainer(quick, "text_generation", saved["lm"], reset_model=True, tokenizer=tiny.tokenizer())
    with pytest.raises(CheckpointError, match="auto_trans_ckpt"):
        task.evaluate(texts, "sharded")
    task.evaluate(texts, "sharded", auto_trans_ckpt=True)
    torch.testing.assert_close(task.trainer.model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.engines
def test_a_zero3_checkpoint_of_two_processes_serves_one(saved, quick, texts, caplog):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000}
    automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    settings = quick | {"task": "text_generation", "model": saved["lm"], "train_dataset": texts, "eval_dataset": texts}
    deepspeed = {"zero_optimization": zero, **dict.fromkeys(automatic, "auto")}
    Path("config.yaml").write_text(json.dumps(settings | {"deepspeed": deepspeed, "learning_rate": 0.03}))
    trained = json.loads(on_two_processes("-m", "trainersmith", "train", "config.yaml", "--do_eval"))
    assert len(list(Path("run/checkpoint-2").glob("global_step*/*optim_states.pt"))) == 2
    assert not Path("run/checkpoint-2/model.safetensors").exists()

    task = TaskTrainer(settings)
    assert task.trainer.evaluate()["eval_loss"] > trained["eval_loss"] + 0.1
    for checkpoint in {}, {"eval_checkpoint": True}:
        with pytest.raises(CheckpointError, match="auto_trans_ckpt"):
            TaskTrainer(settings).evaluate(**checkpoint)
    assert task.evaluate(None, True, auto_trans_ckpt=True)["eval_loss"] == pytest.approx(trained["eval_loss"], rel=1e-5)

    task = TaskTrainer(settings, output_dir="second", learning_rate=0.0)
    task.train(resume_from_checkpoint="run/checkpoint-2", auto_trans_ckpt=True)
    assert "only its weights are restored" in caplog.text
    assert task.evaluate()["eval_loss"] == pytest.approx(trained["eval_loss"], rel=1e-5)
