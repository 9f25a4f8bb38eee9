"""A run's folder: a checkpoint is written out of sight, and gets its name once all of it is on the disk."""

import errno
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from filelock import FileLock
from safetensors import SafetensorError

from ...errors import CheckpointError
from ..checks.origin import raised_in
from .manifest import MANIFEST_NAME, checkpoints_in, find_fault, last_whole_checkpoint, saved_at, write_manifest

logger = logging.getLogger(__name__)

# Uploads to the Hub leave out names that start with an underscore. Format version 1 also allows a bare `_saving`.
_STAGING = re.compile(r"_saving(-[0-9a-f]{12})?")
_LOCK_NAME = "in-use.lock"


def final_path(folder: str | os.PathLike[str]) -> Path:
    """Where the files written to `folder` will end up, which is elsewhere for a checkpoint that is being written."""
    path = Path(folder)
    return path.parent.parent / path.name if _STAGING.fullmatch(path.parent.name) else path


class RunFolder:
    """The checkpoints in `path`. Every process must call each method."""

    def __init__(self, path: str | os.PathLike[str], accelerator: Accelerator) -> None:
        self.path, self._accelerator = Path(path), accelerator

    @contextmanager
    def saving(self, step: int, **state: Any) -> Iterator[Path]:
        """A folder to write a checkpoint to. It is published, with `state` in its manifest, if the block succeeds."""
        staging = self._new_staging()
        staged = staging / f"checkpoint-{step}"
        try:
            with ExitStack() as lock:
                self._on_each_disk(self._remove_abandoned)
                staged.mkdir(parents=True, exist_ok=True)
                # The first process on each disk gets the lock, which tells other runs that the folder is in use.
                with suppress(OSError, NotImplementedError):
                    lock.enter_context(FileLock(staging / _LOCK_NAME, blocking=False))
                yield staged
                self._accelerator.wait_for_everyone()
                self._on_each_disk(lambda: _publish(staged, state))
        except (OSError, SafetensorError, RuntimeError) as error:
            # `torch.save` reports a failed write as a RuntimeError.
            if isinstance(error, RuntimeError) and not raised_in(error, "torch.serialization"):
                raise
            raise CheckpointError(
                f"Couldn't write {final_path(staged)}: {error}. The earlier checkpoints are intact. Check the free "
                "space and the folder's permissions, then pass resume_from_checkpoint=True."
            ) from error
        finally:
            # An interrupt between two renames must not take the only whole copy with it.
            if final_path(staged).exists() or not (staged / MANIFEST_NAME).exists():
                shutil.rmtree(staging, ignore_errors=True)

    def rotate(self, limit: int | None, keep: list[Path]) -> None:
        """Delete the oldest checkpoints beyond `limit`. Those in `keep` stay, and so does any other kind of folder."""
        if limit is None or limit <= 0:
            return
        names = {path.name for path in keep if path.parent.resolve() == self.path.resolve()}
        trash = self._new_staging()

        def delete() -> None:
            written = self._written()
            surplus = [folder for folder in written if folder.name not in names][: max(len(written) - limit, 0)]
            for folder in surplus:
                # Renamed first, so that a kill leaves no half-deleted checkpoint in view.
                trash.mkdir(exist_ok=True)
                with suppress(FileNotFoundError):  # Another run in this folder may have been quicker.
                    folder.rename(trash / f"deleted-{folder.name}")
            shutil.rmtree(trash, ignore_errors=True)

        self._on_each_disk(delete)

    def newest(self) -> Path:
        """The newest checkpoint that is whole on every node."""
        self._on_each_disk(self._finish_publishing)
        own = last_whole_checkpoint(self.path)
        names: list[Any] = gather_object([own and own.name])
        if None in names:
            raise CheckpointError(
                f"No valid checkpoint found in {self.path}. Call train() without resume_from_checkpoint to start anew."
            )
        # Nodes with disks of their own may be one checkpoint apart.
        return self.path / str(min(names, key=lambda name: int(name.rpartition("-")[2])))

    def warn_of_earlier_run(self) -> None:
        """For a run that starts afresh."""
        if self._accelerator.is_main_process and (written := self._written()):
            logger.warning(
                f"{self.path} already holds {written[-1].name} of another run. This run starts at step 0 and may "
                "replace or rotate out those checkpoints, and resume_from_checkpoint=True takes the highest step of "
                "either run. To continue that run, pass resume_from_checkpoint=True. To keep it, change output_dir."
            )

    def _written(self) -> list[Path]:
        """The checkpoints that this library or `Trainer` wrote, oldest first. An earlier run's may have later steps."""
        times = ((saved_at(folder), step, folder) for step, folder in checkpoints_in(self.path).items())
        return [folder for _, _, folder in sorted(entry for entry in times if entry[0] is not None)]

    def _new_staging(self) -> Path:
        """Each save has a folder of its own, because two runs may share `output_dir`."""
        return self.path / f"_saving-{gather_object([uuid.uuid4().hex[:12]])[0]}"

    def _abandoned(self) -> Iterator[Path]:
        """The staging folders of runs that were killed."""
        for staging in self.path.glob("_saving*"):
            if not (match := _STAGING.fullmatch(staging.name)):
                continue
            if match[1]:
                try:
                    with FileLock(staging / _LOCK_NAME, blocking=False):
                        pass
                except (OSError, NotImplementedError):
                    continue
            yield staging

    def _remove_abandoned(self) -> None:
        for staging in self._abandoned():
            # A bare `_saving` may as well be the user's.
            if staging.name != "_saving":
                shutil.rmtree(staging, ignore_errors=True)

    def _finish_publishing(self) -> None:
        """Publish a checkpoint that was whole when its run was killed. The one it replaces may be gone already."""
        for staged in (each for staging in self._abandoned() for each in checkpoints_in(staging).values()):
            if (staged / MANIFEST_NAME).exists() and not final_path(staged).exists() and find_fault(staged) is None:
                staged.rename(final_path(staged))

    def _on_each_disk(self, action: Callable[[], object]) -> None:
        """Run `action` on the first node, then on the others, where a shared disk leaves it nothing to do."""
        if self._accelerator.is_main_process:
            action()
        self._accelerator.wait_for_everyone()
        if self._accelerator.is_local_main_process and not self._accelerator.is_main_process:
            action()
        self._accelerator.wait_for_everyone()


def _publish(staged: Path, state: dict[str, Any]) -> None:
    """Move a staged checkpoint into the run's folder, in place of any of the same name."""
    if not staged.exists():
        return  # Another node has published it on a disk that they share.
    write_manifest(staged, **state)
    for path in [*staged.rglob("*"), staged]:
        _flush(path)
    target = final_path(staged)
    if target.exists() and saved_at(target) is None and any(target.iterdir()):
        aside = target.rename(target.with_name(f"{target.name}-moved-{uuid.uuid4().hex[:6]}"))
        logger.warning(f"{target} was no checkpoint, but a checkpoint needs that name. Its files are now in {aside}.")
    elif target.exists():
        target.rename(staged.with_name("replaced"))
    staged.rename(target)
    _flush(target.parent)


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
