import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ["package", "collators", "core", "losses", "metrics", "models", "tasks", "trainers"]
SCRIPT = """
import sys

import losses, trainers, torch, trainersmith
from transformers import TrainingArguments

assert losses.MINE and trainers.MINE and "site" in trainersmith.__file__.split("/")
args = TrainingArguments("out", max_steps=1, use_cpu=True)
trainersmith.CausalLMTrainer, trainersmith.EmbedsTrainer, trainersmith.EncoderDecoderTrainer
trainersmith.TextLossTrainer, trainersmith.AutoencoderTrainer
trainersmith.LossTrainer(torch.nn.Linear(2, 1), args, None, torch.ones(4, 2), loss=lambda out, batch: out**2).train()
assert "trl" not in sys.modules
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, so that nothing left in the checkout by an earlier build gets in."""
    source = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    return next((source / "dist").glob("*.whl"))


@pytest.mark.xdist_group("wheel")
def test_the_wheel_holds_every_source_file_under_one_name(wheel):
    files = [file for name in FOLDERS for file in (ROOT / name).rglob("*") if file.is_file() and file.suffix != ".pyc"]
    expected = {"trainersmith/" + file.relative_to(ROOT).as_posix().removeprefix("package/") for file in files}

    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.xdist_group("wheel")
def test_it_trains_beside_a_users_own_losses_py_and_without_importing_trl(wheel, monkeypatch):
    zipfile.ZipFile(wheel).extractall("site")
    for name in ("losses", "trainers"):
        Path(f"{name}.py").write_text("MINE = True")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))

    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
