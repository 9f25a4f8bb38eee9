"""From a trainer's settings and prompts to generated tokens, and the samples that an evaluation saves."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ...errors import DataError
from ..batches import count_rows, take_rows
from ..model.positions import context_length
from ..upstream.generation import SelfContainedConfig
from .tokens import generate_tokens

DEFAULT_NEW_TOKENS = 64
SAVED_SAMPLES = 8


class GenerationSettings(Protocol):
    """The generation settings of `Seq2SeqTrainingArguments`."""

    generation_config: str | GenerationConfig | None
    generation_max_length: int | None
    generation_num_beams: int | None


def generation_config(
    settings: GenerationSettings, defaults: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[GenerationConfig, dict[str, Any]]:
    """The config, and those of `overrides` that are arguments of `generate` instead."""
    overrides = dict(overrides)
    given = overrides.pop("generation_config", None) or settings.generation_config or GenerationConfig()
    if not isinstance(given, GenerationConfig):
        path = Path(given)
        given = GenerationConfig.from_pretrained(*((path.parent, path.name) if path.is_file() else (given,)))
    config = copy.deepcopy(given)
    from_settings = {"max_new_tokens": settings.generation_max_length, "num_beams": settings.generation_num_beams}
    if "max_length" in overrides:
        from_settings["max_new_tokens"] = config.max_new_tokens = None
    values = {name: value for name, value in from_settings.items() if value is not None} | overrides
    values |= {
        name: value
        for name, value in {"do_sample": False, "use_cache": True, **defaults}.items()
        if name not in values and getattr(config, name) is None
    }
    for name in [name for name in values if hasattr(config, name)]:
        setattr(config, name, values.pop(name))
    if config.max_new_tokens is None and config.max_length is None:
        config.max_new_tokens = DEFAULT_NEW_TOKENS
    return config, values


def generate_within_context(
    model: nn.Module,
    inputs: Mapping[str, Any],
    config: GenerationConfig,
    continues: bool,
    groups: Sequence[int] | None = None,
    model_defaults: bool = True,
    **options: Any,
) -> list[list[int]]:
    """New tokens for each row, as many as it could have had alone.

    Args:
        continues: Whether the new tokens share the prompt's context, which they don't in an encoder-decoder.
        model_defaults: Whether what `config` leaves unset comes from the model's own generation config.

    The other arguments are those of `generate_tokens`.
    """
    if not model_defaults:
        config = SelfContainedConfig(**config.to_diff_dict())  # type: ignore[no-untyped-call]
    lengths = inputs["attention_mask"].sum(1).tolist() if continues else [1] * count_rows(inputs)
    limits = [context_length(model), config.max_length if config.max_new_tokens is None else None]
    limit = min((each for each in limits if each is not None), default=None)
    rows_by_room: dict[int, list[int]] = {}
    for row, length in enumerate(lengths):
        room = config.max_new_tokens if limit is None else min(config.max_new_tokens or limit, limit - length)
        if room < 1:
            raise DataError(f"A prompt has {length} tokens, which leaves no room for a new one within {limit}.")
        rows_by_room.setdefault(room, []).append(row)
    if options.get("synced"):  # every process must make the same calls
        rows_by_room = {min(rows_by_room): list(range(len(lengths)))}

    generated: dict[int, list[int]] = {}
    for room, rows in rows_by_room.items():
        shortened = copy.deepcopy(config)
        shortened.max_new_tokens, shortened.max_length = room, None
        some = take_rows(inputs, rows)
        shared = None if groups is None else [groups[row] for row in rows]
        generated.update(zip(rows, generate_tokens(model, some, shortened, groups=shared, **options).ids, strict=True))
    return [generated[row] for row in range(len(lengths))]


def padded(rows: list[list[int]], width: int, fill: int, device: torch.device) -> Tensor:
    return torch.tensor([row + [fill] * (width - len(row)) for row in rows], dtype=torch.long, device=device)


def save_samples(path: Path, samples: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples[:SAVED_SAMPLES]]
    path.write_text("".join(lines), encoding="utf-8")
