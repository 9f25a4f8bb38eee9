"""Write a checkpoint out of sight, and give it its name once all of it is on the disk."""

import errno
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from .manifest import MANIFEST_NAME, checkpoints_in, find_fault

# Uploads to the Hub leave out names that start with an underscore.
STAGING_NAME = "_saving"


def is_staged(folder: str | os.PathLike[str]) -> bool:
    """Whether `folder` is a checkpoint that is being written."""
    return Path(folder).parent.name == STAGING_NAME


def final_path(folder: str | os.PathLike[str]) -> Path:
    """Where the files written to `folder` will end up."""
    path = Path(folder)
    return path.parent.parent / path.name if is_staged(path) else path


def clear_staging(run_folder: Path) -> None:
    shutil.rmtree(run_folder / STAGING_NAME, ignore_errors=True)


def publish(staged: Path) -> None:
    """Move a staged checkpoint into the run's folder, in place of any of the same name."""
    for path in [*staged.rglob("*"), staged]:
        _flush(path)
    target = final_path(staged)
    if target.exists():
        target.rename(staged.with_name("replaced"))
    staged.rename(target)
    _flush(target.parent)


def finish_publishing(run_folder: Path) -> None:
    """Publish a checkpoint that was whole when its run was killed. The one it replaces may be gone already."""
    for staged in checkpoints_in(run_folder / STAGING_NAME).values():
        if (staged / MANIFEST_NAME).exists() and not final_path(staged).exists() and find_fault(staged) is None:
            publish(staged)


def rotate(run_folder: Path, limit: int | None, keep: Collection[Path]) -> None:
    """Delete all but `limit` checkpoints: the broken ones first, then the oldest, and never those in `keep`."""
    if limit is None or limit <= 0:
        return
    names = {path.name for path in keep if path.parent.resolve() == run_folder.resolve()}
    folders = checkpoints_in(run_folder)
    others = [step for step, folder in folders.items() if folder.name not in names]
    # By time before step, as upstream does: a folder may hold later steps of an earlier run.
    others.sort(key=lambda step: (find_fault(folders[step]) is None, folders[step].stat().st_mtime, step))
    (run_folder / STAGING_NAME).mkdir(exist_ok=True)
    for step in others[: max(len(folders) - limit, 0)]:
        # Renamed first, so that a kill leaves no half-deleted checkpoint in view.
        shutil.rmtree(folders[step].rename(run_folder / STAGING_NAME / f"deleted-{step}"), ignore_errors=True)


def _flush(path: Path) -> None:
    """Without this, a power cut can keep the rename and lose the contents."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and object-store mounts have no fsync.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)
