"""Models and their processors from names, fresh weights, and adapters."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils.hub import cached_file

from ..core.checkpoints.weights import PROMPT_ENCODER_NAME, load_weights
from ..core.upstream.tensors import parameter_resetter
from ..errors import CheckpointError, ModelError, SettingError, TrainersmithError, UnknownNameError
from ..models import autoencoders  # noqa: F401  (registers them with `AutoConfig`)
from ..models.adapter_config import checked_adapter_settings, read_adapter_config
from .checkpoints import looks_like_path
from .names import require_known, suggestion
from .settings import TaskSettings, field_names

ADAPTER_CONFIG = "adapter_config.json"

_HUB_KEYWORDS = ("revision", "subfolder", "cache_dir", "local_files_only", "token")
_ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "lora": ("LoraConfig", {}),
    "prompt_tuning": ("PromptTuningConfig", {"num_virtual_tokens": 16}),
    "prefix_tuning": ("PrefixTuningConfig", {"num_virtual_tokens": 16}),
    "p_tuning": ("PromptEncoderConfig", {"num_virtual_tokens": 16, "encoder_hidden_size": 128}),
}


def hub_keywords(settings: TaskSettings) -> dict[str, Any]:
    keywords = {key: value for key, value in settings.model_kwargs.items() if key in _HUB_KEYWORDS}
    return {**keywords, "trust_remote_code": settings.trust_remote_code}


def require_model(name: str, presets: Collection[str], settings: TaskSettings) -> None:
    """Raise `UnknownNameError` unless `name` is a folder or is on the hub."""
    if os.path.isdir(name):
        return
    unknown = f"{name!r} isn't a preset's model, a folder or a model on the hub. {suggestion(name, presets)}".strip()
    if looks_like_path(name) or ("/" not in name and get_close_matches(name, presets, cutoff=0.85)):
        raise UnknownNameError(unknown)
    try:
        found, _ = PreTrainedConfig.get_config_dict(name, **hub_keywords(settings))
    except (OSError, ValueError) as error:
        raise UnknownNameError(f"{unknown} The hub said: {str(error).splitlines()[0]}") from error
    if not found:
        raise UnknownNameError(unknown)


@contextmanager
def loading(name: str | Path, **keywords: Any) -> Iterator[None]:
    """Surrounds every load of a model's files, and turns a failure into an error of ours.

    The `keywords` are those of `from_pretrained`, which say where on the hub the files are.
    """
    try:
        checked_adapter_settings(name, **keywords)
        yield
    except TrainersmithError:
        raise
    except (OSError, ValueError) as error:
        failure = f"{name} can't be loaded: {next(iter(str(error).splitlines()), ''):.400}"
        # transformers raises ValueError for code that isn't trusted, and OSError for missing files.
        if isinstance(error, ValueError) and _names_own_code(str(name)):
            advice = "It comes with code of its own. To run that, read it, then set `trust_remote_code: true`."
            raise SettingError(f"{failure} {advice}") from error
        raise ModelError(failure) from error


def _names_own_code(name: str) -> bool:
    """Whether a config of the model or of its processors has an `auto_map`. Nothing is downloaded to find out."""
    for file in ("config.json", "tokenizer_config.json", "preprocessor_config.json"):
        with suppress(OSError, ValueError, TypeError):
            if "auto_map" in json.loads(Path(cached_file(name, file, local_files_only=True) or "").read_bytes()):
                return True
    return False


def untrained(
    cls: Any, config: PreTrainedConfig, trusted: bool, dtype: Any, attn_implementation: str | None = None
) -> Any:
    """A model with fresh weights, from an auto class or a model class."""
    attention = {} if attn_implementation is None else {"attn_implementation": attn_implementation}
    if not issubclass(cls, PreTrainedModel):
        return cls.from_config(config, trust_remote_code=trusted, dtype=dtype, **attention)
    config.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    model = cls(config)
    # Buffers such as rotary frequencies keep their precision, as they do under `from_config`.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(config.dtype)
    if attention:
        model.set_attn_implementation(**attention)
    return model


def load_config(name: str | Path, settings: TaskSettings) -> PreTrainedConfig:
    with loading(name, **hub_keywords(settings)):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, **hub_keywords(settings))
    changes = dict(settings.model_config)
    require_known(changes, {*config.to_dict(), *config.attribute_map, "num_labels"}, "`model_config`")
    if "id2label" in changes:
        changes["id2label"] = {int(key): str(label) for key, label in changes["id2label"].items()}
        changes["label2id"] = {label: key for key, label in changes["id2label"].items()}
    config.update(changes)
    return config


def has_file(source: object, name: str) -> bool:
    return isinstance(source, str | Path) and os.path.isfile(os.path.join(source, name))


def adapter_base(folder: Path, required: bool) -> str | None:
    """The folder or hub id of the model that the adapter in `folder` was trained on, unless it can't be found."""
    base = checked_adapter_settings(folder).get("base_model_name_or_path")
    if base and isinstance(base, str) and (os.path.isdir(base) or not looks_like_path(base)):
        return base
    if required:
        raise CheckpointError(f"{folder} holds an adapter for {base!r}, which can't be found. Set `model`.")
    return None


def saved_class(config: PreTrainedConfig) -> Any:
    """The model class of transformers that `config` was saved from, or else `AutoModel`."""
    name = (config.architectures or [""])[0]
    cls = getattr(transformers, name) if name in vars(transformers)["__all__"] else None  # `dir` is slow.
    return cls if isinstance(cls, type) and issubclass(cls, PreTrainedModel) else AutoModel


def fingerprint(model: Any) -> list[str]:
    """A few values of each parameter, which tell whether the weights have changed."""
    return [repr(each.detach().flatten()[:4].tolist()) for each in model.parameters() if not each.is_meta]


def reset_weights(model: nn.Module) -> None:
    """Initialise `model` afresh, in place, so that an optimizer that holds its parameters stays valid."""
    if isinstance(model, PreTrainedModel):
        model.load_state_dict(type(model)(model.config).state_dict())
        return
    for child in model.children():
        reset_weights(child)
    if (reset := parameter_resetter(model)) is not None:
        reset()
    elif names := [name for name, _ in model.named_parameters(recurse=False)]:
        raise ModelError(
            f"reset_model can't initialise {type(model).__name__}.{names[0]}. Give the class `reset_parameters`."
        )


def with_adapter(model: Any, settings: TaskSettings, task_type: str | None, defaults: dict[str, Any]) -> nn.Module:
    """`model` with the adapter that `pet_method` names, which alone then trains."""
    import peft

    if task_type is None and settings.pet_method != "lora":
        raise SettingError(f"{settings.pet_method} adds tokens to a text, but this task has no text. Use `lora`.")
    name, own_defaults = _ADAPTERS[str(settings.pet_method)]
    cls = getattr(peft, name)
    require_known(settings.pet_config, field_names(cls), "`pet_config`")
    if settings.pet_method == "lora":
        family = getattr(getattr(model, "config", None), "model_type", None)
        if family not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
            own_defaults = {"target_modules": _dense_layers(model, defaults.get("modules_to_save", ()))}
        elif any(isinstance(layer, Conv1D) for layer in model.modules()):
            own_defaults = {"fan_in_fan_out": True}  # peft would set it, with a warning
    try:
        config = cls(**{"task_type": task_type, **own_defaults, **defaults, **settings.pet_config})
        adapted: nn.Module = peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise SettingError(f"{settings.pet_method} can't be applied: {error} Change `pet_config`.") from error
    return adapted


def with_saved_adapter(model: Any, folder: Path) -> nn.Module:
    """`model` with the adapter in `folder`, ready to train on."""
    import peft

    with loading(folder):
        config = read_adapter_config(folder)
        adapted: Any
        if config.is_prompt_learning and not (folder / PROMPT_ENCODER_NAME).is_file():
            # Only the prompt itself was saved. peft calls that untrainable, but it trains like any other.
            adapted = peft.PeftModel.from_pretrained(model, folder, config=config)
            adapted.prompt_encoder.requires_grad_(True)
        else:
            config.inference_mode = False
            adapted = peft.get_peft_model(model, config)
            load_weights(adapted, folder)
    return cast(nn.Module, adapted)


def _dense_layers(model: nn.Module, trained_whole: Collection[str]) -> list[str]:
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    return [
        name
        for name, layer in model.named_modules()
        if (isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1))
        and layer is not head
        and name.partition(".")[0] not in trained_whole
    ]
