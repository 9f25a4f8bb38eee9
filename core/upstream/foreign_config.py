"""Let a plain module have a `config` of its own kind: a dataclass, a dict or anything else."""

import json
from contextlib import AbstractContextManager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedConfig

from .stand_ins import lent

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def config_for_upstream(model: Any, processing_class: Any) -> AbstractContextManager[None]:
    """`Trainer` and its loggers take any `model.config` for one of transformers'. In this block, it passes for one."""
    config = getattr(model, "config", PreTrainedConfig)
    if hasattr(config, "get_text_config"):
        return nullcontext()
    return lent(model, config=_StandIn(config, getattr(processing_class, "tokenizer", processing_class)))


class _StandIn:
    """Reads as the user's config, since the model or a callback may look at it meanwhile."""

    def __init__(self, config: Any, tokenizer: Any) -> None:
        vars(self).update(_config=config, _tokenizer=tokenizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def __getitem__(self, key: Any) -> Any:
        return self._config[key]

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self._config, name):
            with suppress(AttributeError, TypeError, ValueError):
                setattr(self._config, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of the model gets the real thing."""
        return _same, (self._config,)

    def get_text_config(self) -> SimpleNamespace:
        """Upstream aligns the special tokens here with the tokenizer's. This leaves it nothing to change."""
        return SimpleNamespace(**{name: getattr(self._tokenizer, name, None) for name in _TOKEN_IDS})

    def to_dict(self) -> dict[str, Any]:
        return dict(self._config if isinstance(self._config, dict) else getattr(self._config, "__dict__", {}))

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)


def _same(config: Any) -> Any:
    return config
