"""The parts of transformers' generation that have no public form."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import GenerationConfig


class SelfContainedConfig(GenerationConfig):
    """A generation config that `generate` doesn't complete from the model's own, so no top-p or penalty slips in."""

    def update(self, defaults_only: bool = False, allow_custom_entries: bool = False, **kwargs: Any) -> Any:
        # `generate` sets both flags only when it merges the model's config.
        return {} if defaults_only and allow_custom_entries else super().update(defaults_only, **kwargs)  # type: ignore[no-untyped-call]


def writes_own_opening(model: Any) -> bool:
    """Whether the model's `generate` starts the decoder with tokens for a language and a task, as Whisper's does."""
    return hasattr(model, "_retrieve_init_tokens")


def whisper_opening(model: Any, features: Tensor, options: Mapping[str, Any]) -> Tensor:
    """Those tokens for each row. Where neither `options` nor the model's config names a language, it is detected."""
    config = copy.deepcopy(model.generation_config)
    config.return_timestamps = False
    model._set_language_and_task(options["language"], options["task"], None, config)
    features = features.to(model.dtype)
    opening: Tensor = model._retrieve_init_tokens(features, len(features), config, model.config, features.shape[-1], {})
    return opening
