"""Room in `output_dir` for a run, with nothing of an earlier one lost or mixed into it."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..core.checkpoints.manifest import checkpoints_in
from ..errors import SettingError
from ..models.prompted_files import MANIFEST
from ..models.prompted_lm import PromptedLM
from .checkpoints import Start, has_weights

logger = logging.getLogger(__name__)

_ADAPTER_CONFIG = "adapter_config.json"
# What a run writes beside its checkpoints. Any other file may be the user's, and stays.
_RUN_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "pytorch_model*", "adapter_*", "training_args.bin", MANIFEST),
    *("config.json", "generation_config.json", "*processor_config.json", "chat_template.*", "*tokens*.json"),
    *("tokenizer.*", "tokenizer_config.json", "vocab.*", "merges.txt", "spiece.model", "autoencoder.json"),
    *("task.json", "task_labels.json", "task_config.yaml", "losses.png", "reconstructions-*.png"),
    *("samples/*-*.jsonl", "completions/completions_*.parquet"),
)


@contextmanager
def held(output_dir: Path) -> Iterator[None]:
    """Keep other runs out of `output_dir`."""
    output_dir.mkdir(parents=True, exist_ok=True)
    lock = FileLock(output_dir / "_training.lock", blocking=False)
    with suppress(NotImplementedError):  # Some network file systems have no locks.
        try:
            lock.acquire()
        except Timeout:
            raise SettingError(f"Another run is training in {output_dir}. Choose a new `output_dir`.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


def require_room(model: Any, output_dir: Path, start: Start) -> None:
    """Refuse an `output_dir` whose files the run needs but would move, or would later load instead of its own."""
    base = getattr(getattr(model, "active_peft_config", None), "base_model_name_or_path", None)
    if base and os.path.isdir(base) and is_run_or_checkpoint(Path(base), output_dir):
        raise SettingError(f"The adapter needs {base}, which this run would replace. Choose a new `output_dir`.")
    own = _ADAPTER_CONFIG if hasattr(model, "peft_config") else MANIFEST if isinstance(model, PromptedLM) else None
    kinds = {name for name in (_ADAPTER_CONFIG, MANIFEST) if (output_dir / name).is_file()}
    holds_another_kind = kinds - {own} or (own and not kinds and has_weights(output_dir))
    if holds_another_kind and _resumed_step(start, output_dir) is not None:
        raise SettingError(f"{output_dir} holds another kind of model than this run saves. Choose a new `output_dir`.")


def set_aside(output_dir: Path, start: Start) -> Start:
    """Move what another run left in `output_dir` to a folder inside it. The result says where the weights now are.

    A run that resumes there keeps its checkpoints up to that one. Any later ones belong to the run as it went before.
    """
    step, checkpoints = _resumed_step(start, output_dir), checkpoints_in(output_dir)
    paths = {folder for number, folder in checkpoints.items() if step is None or number > step}
    if not paths and (step is not None or not has_weights(output_dir)):
        return start
    paths.update(path for pattern in _RUN_FILES for path in output_dir.glob(pattern))
    paths.update(output_dir / file.name for folder in checkpoints.values() for file in folder.iterdir())
    for name, sign in ("README.md", _ADAPTER_CONFIG), ("lm", MANIFEST):
        paths.update([output_dir / name] if (output_dir / sign).exists() else [])
    # Uploads to the Hub leave out names that start with an underscore.
    target = next(folder for number in count(1) if not (folder := output_dir / f"_earlier-{number}").exists())
    target.mkdir()
    source = start.source if step is None and isinstance(start.source, Path) else None
    if source is not None and is_run_or_checkpoint(source, output_dir):
        start = Start(target if source.samefile(output_dir) else target / source.name, start.resumes)
    # The checkpoints go last, so that the next run finishes a move that was cut short.
    for path in sorted(filter(Path.exists, paths), key=lambda path: path in checkpoints.values()):
        # The checkpoints that stay share the frozen weights with those that move.
        move = _duplicate if step is not None and path.name.startswith("frozen-") else os.renames
        move(path, target / path.relative_to(output_dir))
    logger.warning("%s held an earlier run, which is now in %s.", output_dir, target)
    return start


def _resumed_step(start: Start, output_dir: Path) -> int | None:
    source = start.source.resolve() if start.resumes and isinstance(start.source, Path) else None
    return next((step for step, folder in checkpoints_in(output_dir).items() if folder.resolve() == source), None)


def is_run_or_checkpoint(folder: Path, output_dir: Path) -> bool:
    return folder.resolve() in [path.resolve() for path in (output_dir, *checkpoints_in(output_dir).values())]


def _duplicate(file: Path, target: Path) -> None:
    try:
        os.link(file, target)
    except OSError:
        shutil.copy2(file, target)
