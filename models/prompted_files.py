"""The files of a saved `PromptedLM`.

prompted_lm.json               how to rebuild the parts, and the place and hash of the frozen weights
model.safetensors              the prompt encoders, and whatever of the language model can change in training
lm/                            the language model's configuration, and its adapters'
frozen-lm-<hash>.safetensors   its frozen parameters; the checkpoints of a run share one, in the run's folder
"""

import copy
import hashlib
import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.modeling_utils import local_torch_dtype
from transformers.trainer_utils import unwrap_peft_model
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME

from ..errors import CheckpointError
from .adapter_config import read_adapter_config
from .prompt_encoders import READY_MADE
from .prompt_slots import Encoders, by_slot
from .weight_files import read_weights, write_weights

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "prompted_lm.json"


def save(model: Any, folder: Path) -> None:
    write_weights(save_all_but_trained(model, folder), folder / SAFE_WEIGHTS_NAME)


def save_all_but_trained(
    model: Any, folder: Path, state_dict: Mapping[str, Tensor] | None = None, run_folder: Path | None = None
) -> dict[str, Tensor]:
    """Write everything but `model.safetensors`, and return the tensors that belong in it.

    Args:
        model: A `PromptedLM`.
        folder: Where to write.
        state_dict: The whole weights, where an engine has sharded the model's own.
        run_folder: For a checkpoint, the folder that will be its parent. The frozen weights go there.
    """
    own = _unique_tensors(model)
    values = own if state_dict is None else state_dict
    weights = {name: values[name].detach().contiguous() for name in own}
    fixed = [name for name, value in own.items() if isinstance(value, nn.Parameter) and not value.requires_grad]
    frozen = {name: weights.pop(name) for name in fixed if name.startswith("lm.")}

    folder.mkdir(parents=True, exist_ok=True)
    manifest = {
        "format_version": FORMAT_VERSION,
        "lm": _save_lm_config(model.lm, folder / "lm"),
        "prompt_encoder": _describe_encoder(model.prompt_encoder),
        "frozen": _save_frozen(frozen, folder, run_folder) if frozen else None,
        "embed_prompt_overrides": sorted(model.embed_prompt_overrides | overrides_in_class(model)),
        "trainable": [name for name, value in own.items() if value.requires_grad],
    }
    if (slots := by_slot(model.prompt_encoder)) is not None:
        manifest["slots"] = _describe_slots(slots)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return weights


def build_parts(folder: Path, lm: nn.Module | None, encoder: Encoders | None) -> tuple[nn.Module, Encoders | None]:
    """The language model and the prompt encoder that `folder` describes, without their weights."""
    manifest = _read_manifest(folder)
    if lm is None:
        frozen = manifest["frozen"]
        if frozen and not _find_frozen(folder, frozen):
            raise CheckpointError(
                f"{folder} needs its frozen language model, {folder / frozen['path']}, which is missing. Copy that "
                f"file from the run's folder into {folder}, or pass the same language model as `lm=`."
            )
        lm = _build_lm(manifest["lm"], folder / "lm")
    if "slots" in manifest and not isinstance(encoder, nn.Module):
        encoder = _build_slots(manifest["slots"], encoder or {}, folder)
    elif encoder is None and manifest["prompt_encoder"]:
        encoder = _build_encoder(manifest["prompt_encoder"], folder)
    return lm, encoder


def load(model: Any, folder: Path) -> None:
    """Give a newly built model all the saved weights, with their dtypes and `requires_grad`."""
    manifest = _read_manifest(folder)
    weights = read_weights(folder / SAFE_WEIGHTS_NAME)
    if manifest["frozen"] and (path := _find_frozen(folder, manifest["frozen"])):
        frozen = read_weights(path)
        if _digest(frozen) != manifest["frozen"]["sha256"]:
            raise CheckpointError(f"{path} doesn't have the hash that {folder / MANIFEST} records. Restore that file.")
        weights |= frozen
    else:
        _check_rest_is_frozen_lm(model, weights, manifest, folder)
    own = _fitting_tensors(model, weights, folder)
    for name, value in weights.items():
        own[name].data = value.to(own[name].device, copy=True)
    trainable = set(manifest["trainable"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trainable)
    model.embed_prompt_overrides = set(manifest.get("embed_prompt_overrides", ())) - overrides_in_class(model)
    if model.embed_prompt_overrides:
        logger.warning(
            f"{folder} was trained with prompts built by {', '.join(sorted(model.embed_prompt_overrides))}. An "
            "override of embed_prompt isn't saved with the model, which will answer differently without it. Use the "
            "model through the same class, or build inputs_embeds as the override did and pass them to generate."
        )


def overrides_in_class(model: Any) -> set[str]:
    """The name of the model's `embed_prompt`, if a subclass of `PromptedLM` defines it."""
    method = type(model).embed_prompt
    return set() if method.__module__.startswith("trainersmith.") else {method.__qualname__}


def load_trained(model: Any, folder: Path) -> None:
    """Put a checkpoint's weights into a model that is being trained, and already holds the frozen ones."""
    manifest = _read_manifest(folder)
    weights = read_weights(folder / SAFE_WEIGHTS_NAME)
    own = _fitting_tensors(model, weights, folder)
    _check_rest_is_frozen_lm(model, weights, manifest, folder)
    with torch.no_grad():
        for name, value in weights.items():
            own[name].copy_(value)


def _unique_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with tied weights under their first name only."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def _fitting_tensors(model: nn.Module, weights: Mapping[str, Tensor], folder: Path) -> dict[str, Tensor]:
    own = _unique_tensors(model)
    faults = [f"the model has no {name}" for name in weights if name not in own]
    faults += [f"{name} wasn't saved" for name in own if name not in weights and not name.startswith("lm.")]
    faults += [
        f"{name} was saved as {tuple(value.shape)} but is {tuple(own[name].shape)} in the model"
        for name, value in weights.items()
        if name in own and own[name].shape != value.shape
    ]
    if faults:
        raise CheckpointError(f"{folder} doesn't fit: {'; '.join(faults[:3])}. Build the model as it was when saved.")
    return own


def _check_rest_is_frozen_lm(model: nn.Module, weights: Mapping[str, Tensor], manifest: Any, folder: Path) -> None:
    rest = {name: value for name, value in _unique_tensors(model).items() if name not in weights}
    found = _digest(rest) if rest else "none"
    recorded = manifest["frozen"]["sha256"] if manifest["frozen"] else "none"
    if found != recorded:
        raise CheckpointError(
            f"{folder} was trained on another frozen language model: it records the hash {recorded[:12]}, and this "
            f"one has {found[:12]}. Use the same weights, dtype and adapters, or get the whole model from "
            f"PromptedLM.from_pretrained({str(folder)!r})."
        )


def _digest(tensors: Mapping[str, Tensor]) -> str:
    def of_one(name: str) -> bytes:
        tensor = tensors[name].detach()
        digest = hashlib.sha256(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.digest()

    with ThreadPoolExecutor(4) as pool:
        return hashlib.sha256(b"".join(pool.map(of_one, sorted(tensors)))).hexdigest()


def _save_frozen(frozen: dict[str, Tensor], folder: Path, run_folder: Path | None) -> dict[str, str]:
    digest = _digest(frozen)
    path = (run_folder or folder) / f"frozen-lm-{digest[:12]}.safetensors"
    if not path.exists():
        write_weights(frozen, path)
    return {"path": f"../{path.name}" if run_folder else path.name, "sha256": digest}


def _find_frozen(folder: Path, frozen: Mapping[str, str]) -> Path | None:
    recorded = folder / frozen["path"]
    return next((path for path in (recorded, folder / recorded.name) if path.is_file()), None)


def _read_manifest(folder: Path) -> Any:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"Can't read {folder / MANIFEST}: {error}. Give a local folder that EmbedsTrainer, EmbedsGRPOTrainer or "
            "PromptedLM.save_pretrained wrote."
        ) from error
    if manifest.get("format_version") != FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has format version {manifest.get('format_version')}, and this trainersmith reads version "
            f"{FORMAT_VERSION}. Upgrade trainersmith."
        )
    return manifest


def _describe_encoder(encoder: Any) -> dict[str, Any] | None:
    if encoder is None:
        return None
    arguments = None
    if type(encoder) in READY_MADE.values():
        arguments = encoder.sizes
    elif type(encoder) is nn.Linear:
        arguments = {"in_features": encoder.in_features, "out_features": encoder.out_features}
        arguments["bias"] = encoder.bias is not None
    elif type(encoder) is nn.Identity:
        arguments = {}
    return {"class": type(encoder).__name__, "arguments": arguments}


def _describe_slots(slots: Mapping[str, nn.Module]) -> dict[str, Any]:
    """`owner` is the first slot that has the same module, under whose name the weights are saved."""
    owners = {encoder: name for name, encoder in reversed(list(slots.items()))}
    return {name: {**(_describe_encoder(encoder) or {}), "owner": owners[encoder]} for name, encoder in slots.items()}


def _build_slots(saved: Mapping[str, Any], given: Mapping[str, nn.Module], folder: Path) -> dict[str, nn.Module]:
    if unknown := given.keys() - saved.keys():
        raise CheckpointError(f"{folder} has no slot {min(unknown)!r}. Its slots are {', '.join(map(repr, saved))}.")
    built = {saved[name]["owner"]: encoder for name, encoder in given.items()}
    for name, slot in saved.items():
        if slot["owner"] not in built:
            built[slot["owner"]] = _build_encoder(slot, folder, name)
    return {name: built[slot["owner"]] for name, slot in saved.items()}


def _build_encoder(saved: Mapping[str, Any], folder: Path, slot: str | None = None) -> nn.Module:
    if saved["arguments"] is None:
        new = f"{saved['class']}(...)" if slot is None else f"{{{slot!r}: {saved['class']}(...)}}"
        raise CheckpointError(
            f"The prompt encoder in {folder} is a {saved['class']}, which can't be rebuilt from its weights. Pass a "
            f"new one: PromptedLM.from_pretrained(..., prompt_encoder={new})."
        )
    classes: dict[str, type[nn.Module]] = {**READY_MADE, "Linear": nn.Linear, "Identity": nn.Identity}
    return classes[saved["class"]](**saved["arguments"])


def _save_lm_config(lm: Any, folder: Path) -> dict[str, Any]:
    base = unwrap_peft_model(lm)
    rebuildable = type(base).__module__.startswith("transformers.") and not getattr(base, "is_quantized", False)
    adapters = getattr(lm, "peft_config", {})
    if rebuildable:
        config = copy.deepcopy(base.config)
        config.dtype = base.dtype
        config.save_pretrained(folder)
        if base.can_generate():
            # Unlike `save_pretrained`, this doesn't refuse settings that merely go unused.
            base.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
        for name, adapter in adapters.items():
            adapter.save_pretrained(str(folder / "adapters" / name))
    active = getattr(lm, "active_adapters", []) if adapters else []
    return {
        "class": type(base).__name__,
        "rebuildable": rebuildable,
        "adapters": list(adapters),
        "active_adapters": list(active() if callable(active) else active),
        "peft_wrapper": base is not lm,
    }


def _build_lm(saved: Mapping[str, Any], folder: Path) -> nn.Module:
    if not saved["rebuildable"]:
        raise CheckpointError(
            f"The language model in {folder.parent} is a {saved['class']} that is quantized or not one of "
            "transformers' classes. Build it as you did for training: PromptedLM.from_pretrained(..., lm=model)."
        )
    cls: Any = getattr(transformers, saved["class"], None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise CheckpointError(f"{folder.parent / MANIFEST} names {saved['class']!r}, which is no transformers model.")
    config = cls.config_class.from_pretrained(folder)  # type: ignore[union-attr]
    with no_init_weights(), local_torch_dtype(cast(torch.dtype, config.dtype or torch.float32)):
        lm: Any = cls(config)
    lm.tie_weights()
    if (folder / GENERATION_CONFIG_NAME).exists():
        lm.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    for name in saved["adapters"]:
        lm = _add_adapter(lm, name, folder / "adapters" / name, saved["peft_wrapper"])
    if len(saved["adapters"]) > 1:
        tuner = lm.base_model if saved["peft_wrapper"] else lm
        tuner.set_adapter(saved["active_adapters"])
    module: nn.Module = lm
    return module


def _add_adapter(lm: Any, name: str, folder: Path, wrap: bool) -> Any:
    import peft  # slow to import, and only needed here

    config = read_adapter_config(folder)
    # Initialisations that read the base weights would fail here, and the saved weights replace them.
    if getattr(config, "init_lora_weights", None) not in (None, True, False):
        config.init_lora_weights = True
    config.base_model_name_or_path = None
    if isinstance(lm, peft.PeftModel):
        lm.add_adapter(name, config)
    elif wrap:
        return peft.get_peft_model(lm, config, adapter_name=name)
    else:
        lm.add_adapter(config, name)
    return lm
