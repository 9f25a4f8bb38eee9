"""The parts of transformers' generation that have no public form."""

from typing import Any

from transformers import GenerationConfig


class SelfContainedConfig(GenerationConfig):
    """A generation config that `generate` doesn't complete from the model's own, so no top-p or penalty slips in."""

    def update(self, defaults_only: bool = False, allow_custom_entries: bool = False, **kwargs: Any) -> Any:
        # `generate` sets both flags only when it merges the model's config.
        return {} if defaults_only and allow_custom_entries else super().update(defaults_only, **kwargs)  # type: ignore[no-untyped-call]
