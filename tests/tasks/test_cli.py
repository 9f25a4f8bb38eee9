import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from trainersmith.tasks.cli import main, parse_options


def run(capsys, line, *more):
    code = main([*line.split(), *more])
    out, err = capsys.readouterr()
    return code, [json.loads(row) for row in out.splitlines()], err


@pytest.fixture
def config(saved, texts):
    lines = ["task: text_generation", f"model_name: {saved['lm']}", f"train_dataset: {texts}", f"eval_dataset: {texts}"]
    Path("config.yaml").write_text("\n".join([*lines, "output_dir: run", "max_steps: 9", "learning_rate: 1e-2"]))


def test_help_and_the_tasks_need_no_torch():
    script = (
        "import sys; from trainersmith.tasks.cli import main; main(['--help']); main(['tasks']);"
        "assert main(['train', '--task', 'nope']) == 2; assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert out.startswith("usage: trainersmith")
    assert len([json.loads(line) for line in out.splitlines() if line.startswith("{")]) == 8


def test_options_stay_text_unless_they_are_written_as_yaml():
    words = ["a.yaml", "--do-eval", "--output_dir=007", "--pet_config.r", "16", "--read_options.delimiter", ","]
    words += ["--metrics", "[f1, recall]", "--input_data", "[a: b", "-1", "--input_data", "c"]
    assert parse_options(words) == (
        "a.yaml",
        {
            "do_eval": True,
            "output_dir": "007",
            "pet_config": {"r": 16},
            "read_options": {"delimiter": ","},
            "metrics": ["f1", "recall"],
            "input_data": ["[a: b", "-1", "c"],
        },
    )


def test_each_command_prints_json_and_nothing_else(config, capsys):
    code, (trained,), progress = run(capsys, "train config.yaml --max_steps 2 --do_eval")
    assert (code, trained["global_step"]) == (0, 2) and "'loss'" in progress

    _, (evaluated,), _ = run(capsys, "evaluate config.yaml --eval_checkpoint")
    assert evaluated["eval_loss"] == pytest.approx(trained["eval_loss"])

    _, (tuned,), _ = run(
        capsys, "finetune config.yaml --finetune_checkpoint run --output_dir 2 --max_steps 1 --do_eval"
    )
    assert tuned["eval_loss"] < trained["eval_loss"]

    line = "predict --task text_generation --predict_checkpoint run --max_new_tokens 2 --batch_size 5 --input_data"
    _, rows, _ = run(capsys, line, "texts.txt")
    assert len(rows) == 12 and len(rows[3]["prediction"]) <= 2
    assert run(capsys, line, "row 3 of text")[1] == [rows[3]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train missing.yaml", "missing.yaml"),
        ("train config.yaml extra", "--key value"),
        ("train config.yaml --max_step 1", "Did you mean 'max_steps'"),
        ("train config.yaml --max_steps", "whole number"),
        ("train config.yaml --train_dataset", "must be a path"),
        ("train config.yaml --train_dataset gone.csv", "no file or folder 'gone.csv'"),
        ("train config.yaml --columns.text txet", "Did you mean 'text'"),
        ("train config.yaml --model", "must be an nn.Module"),
        ("train config.yaml --output_dir texts.txt", "texts.txt"),
        ("train config.yaml --resume_from_checkpoint", "no whole checkpoint"),
        ("train config.yaml --resume_from_checkpoint a b", "must be"),
        ("train --task text_generation", "train_dataset"),
        ("train config.yaml --task general", "takes 'input_ids'"),
        ("predict config.yaml --input_data a --do_sample --temperature 0", "temperature"),
        ("predict config.yaml", "--input_data"),
        ("predict config.yaml --input_data gone.csv", "gone.csv"),
        ("predict config.yaml --input_data a --batch_size x", "whole number"),
        ("train config.yaml --train_dataset \x1b[31mred.csv", "[31mred.csv"),
        ("predict config.yaml --input_data a --temperature 0.5", "`temperature` has no effect"),
        ("predict config.yaml --input_data a --learning_rate 1", "--learning_rate has no effect on `predict`"),
        ("predict config.yaml --input_data a --metrics f1", "--metrics has no effect on `predict`"),
        ("evaluate config.yaml --max_steps 1", "--max_steps has no effect on `evaluate`"),
        ("evaluate config.yaml --pet_method lora", "--pet_method has no effect on `evaluate`"),
        ("evaluate config.yaml --input_data a --eval_dataset b", "Give one"),
        ("evaluate . --eval_checkpoint b", "Give one"),
        ("train config.yaml --eval_steps 1", "without --do_eval"),
        ("train config.yaml --freeze_lm", "`freeze_lm` has no effect on the task"),
        ("train --task autoencoder --max_length 5", "`max_length` has no effect on the task"),
        ("predict config.yaml --input_data texts.txt --read_options.decimal ,", "`decimal` has no effect"),
        ("predict config.yaml --input_data texts.txt texts.txt", "one file or several texts"),
        ("predict config.yaml --input_data a --output a.xls", "must end in"),
        ("predict config.yaml --input_data config.yaml", "config.yaml isn't in a known format"),
        ("tasks --task grpo", "no options"),
        ("train config.yaml --loss \x1b[31m.py:f", "[31m"),
    ],
)
def test_a_mistake_is_a_short_message_and_exit_code_2(config, capsys, line, message):
    code, results, err = run(capsys, line)
    last = err.splitlines()[-1]
    assert (code, results) == (2, [])
    assert last.startswith("trainersmith: ") and message in last and len(last) < 500 and "\x1b" not in last


# The imports take most of the time, so torchrun does them once and forks its workers.
TORCHRUN = """
import gc; gc.disable()
import transformers.models.llama.modeling_llama, trainersmith.tasks.trainer, trainersmith.trainers.causal_lm
from torch.distributed.run import main
main()
"""
WORKER = """
import runpy
try:
    runpy.run_module("trainersmith", run_name="__main__")
except SystemExit as end:
    assert end.code == 0
"""


def test_two_processes_train_like_one_and_print_once(config, capsys):
    settings = "config.yaml --max_steps 2 --optim sgd --save_strategy no"
    run(capsys, f"train {settings} --output_dir alone")
    Path("worker.py").write_text(WORKER)
    launch = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --start-method fork --run-path worker.py train"
    command = [sys.executable, "-c", TORCHRUN, *f"{launch} {settings} --per_device_train_batch_size 4".split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    out = subprocess.check_output(command, env=environment, text=True, timeout=300)
    assert json.loads(out)["global_step"] == 2
    torch.testing.assert_close(load_file("run/model.safetensors"), load_file("alone/model.safetensors"))
