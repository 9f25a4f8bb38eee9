"""An adapter's `adapter_config.json`, which may come from a stranger and must not make peft run any code."""

import json
from pathlib import Path
from typing import Any

from transformers.utils.peft_utils import find_adapter_config_file

from ..errors import CheckpointError

_LOCATING_KEYWORDS = ("revision", "subfolder", "cache_dir", "local_files_only", "token")


def checked_adapter_settings(name: str | Path, **keywords: Any) -> dict[str, Any]:
    """The settings of the adapter in a folder or on the hub. They are empty if `name` isn't an adapter.

    Call this before `from_pretrained`, with the same keywords, since that loads any adapter that it finds.
    """
    file = find_adapter_config_file(str(name), **{key: keywords[key] for key in _LOCATING_KEYWORDS if key in keywords})
    if file is None:
        return {}
    try:
        settings = dict(json.loads(Path(file).read_bytes()))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{file} is damaged ({error}). Restore it.") from error
    if settings.get("megatron_config"):
        # peft would import the module that the same file names in `megatron_core`.
        raise CheckpointError(f"{name} holds an adapter for Megatron, which isn't supported. Remove `megatron_config`.")
    if settings.get("peft_type") == "XLORA":
        # peft would load the further adapters that this one names, and they would escape the check above.
        raise CheckpointError(f"{name} holds an X-LoRA adapter, which isn't supported. Load it with peft yourself.")
    return settings


def read_adapter_config(folder: Path) -> Any:
    """The `PeftConfig` in `folder`, for an adapter whose saved weights will replace its initial ones."""
    import peft  # slow to import, and only needed here

    if not checked_adapter_settings(folder):
        raise CheckpointError(f"{folder} lacks the settings of its adapter. Restore its adapter_config.json.")
    config: Any = peft.PeftConfig.from_pretrained(str(folder))
    if hasattr(config, "prompt_tuning_init"):
        # Starting from a text would load the tokenizer that the folder names.
        config.prompt_tuning_init = "RANDOM"
    return config
