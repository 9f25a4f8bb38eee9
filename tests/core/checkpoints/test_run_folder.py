import pytest
from accelerate import Accelerator

from trainersmith.core.checkpoints.run_folder import RunFolder
from trainersmith.errors import CheckpointError


@pytest.fixture
def run(tmp_path):
    folder = RunFolder(tmp_path / "run", Accelerator(cpu=True))
    for step in (1, 2, 3):
        with folder.saving(step) as staged:
            (staged / "optimizer.pt").write_bytes(b"state")
    return folder


def names(run):
    return sorted(path.name for path in run.path.iterdir())


def test_a_failed_save_leaves_nothing(run):
    with pytest.raises(CheckpointError, match="earlier checkpoints are intact"), run.saving(4) as staged:
        (staged / "no such folder" / "optimizer.pt").write_bytes(b"state")
    assert names(run) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]


def test_damage_at_full_size_is_passed_over(run):
    (run.path / "checkpoint-3/optimizer.pt").write_bytes(bytes(5))
    assert run.newest().name == "checkpoint-2"


def test_rotation_spares_what_is_kept_and_what_is_not_ours(run):
    (run.path / "checkpoint-0").mkdir()
    (run.path / "checkpoint-0/notes.txt").write_text("mine")
    run.rotate(2, keep=[run.path / "checkpoint-1"])
    assert names(run) == ["checkpoint-0", "checkpoint-1", "checkpoint-3"]
