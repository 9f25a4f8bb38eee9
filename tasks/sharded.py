"""Checkpoints that DeepSpeed or FSDP split over processes, joined by the engine's own converter."""

import glob
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers.utils import SAFE_WEIGHTS_NAME

from ..core.checkpoints.weights import weight_files
from ..errors import CheckpointError
from ..models.weight_files import read_weights, write_weights
from .pickles import check_fsdp_metadata, check_zero_shard

logger = logging.getLogger(__name__)


def is_sharded(folder: Path) -> bool:
    return _is_zero(folder) or _fsdp_shards(folder) is not None


def needs_joining(folder: Path) -> bool:
    """Whether the shards are the only weights. An engine often saves whole ones beside them."""
    return is_sharded(folder) and not weight_files(folder) and not any(folder.glob("adapter_model.*"))


def fits(folder: Path, processes: int, converts: bool) -> bool:
    """Whether so many processes can restore all of the checkpoint. Each one that wrote it left its random state."""
    if not is_sharded(folder) or (saved_by := len(list(folder.glob("rng_state*.pth")))) == processes:
        return True
    require_conversion(folder, converts)
    note = "%s was sharded for %d processes, not %d, so only its weights are restored."
    logger.warning(note, folder, saved_by, processes)
    return False


def require_conversion(folder: Path, converts: bool) -> None:
    if not converts:
        raise CheckpointError(f"{folder} is sharded over processes. Set `auto_trans_ckpt` to join its weights.")


@contextmanager
def joined(folder: Path) -> Iterator[Path]:
    """A temporary folder with the checkpoint's config and tokenizer, and its weights whole."""
    with TemporaryDirectory() as name:
        target = Path(name)
        for file in folder.iterdir():
            if file.is_file() and file.suffix in (".json", ".txt", ".model", ".jinja"):
                shutil.copy(file, target)
        weights = _from_fsdp(shards, target) if (shards := _fsdp_shards(folder)) else _from_zero(folder)
        write_weights(weights, target / SAFE_WEIGHTS_NAME)
        del weights
        yield target


def _is_zero(folder: Path) -> bool:
    return any(folder.glob("global_step*/*optim_states.pt"))


def _fsdp_shards(folder: Path) -> Path | None:
    return next((place for place in (folder / "pytorch_model_fsdp_0", folder) if (place / ".metadata").is_file()), None)


def _from_zero(folder: Path) -> dict[str, Tensor]:
    if not (folder / "latest").is_file():
        raise CheckpointError(f"{folder} lacks the file `latest`, which names the folder of its shards. Restore it.")
    tag = (folder / "latest").read_text().strip()
    # The converter takes the whole path for a pattern, so the same pattern finds every file that it may load.
    for file in glob.glob(str(folder / tag / "*_states.pt")):
        check_zero_shard(Path(file))
    try:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    except ImportError:
        raise CheckpointError(f"{folder} was sharded by DeepSpeed. Install deepspeed to join its weights.") from None
    weights: dict[str, Tensor] = get_fp32_state_dict_from_zero_checkpoint(str(folder), tag)
    return weights


def _from_fsdp(shards: Path, scratch: Path) -> dict[str, Tensor]:
    check_fsdp_metadata(shards / ".metadata")
    file = scratch / "joined.pt"
    dcp_to_torch_save(shards, file)
    saved: dict[str, Any] = read_weights(file)
    file.unlink()
    weights: dict[str, Tensor] = saved["model"] if isinstance(saved.get("model"), dict) else saved
    return weights
