"""Other sampling settings for a `GRPOTrainer`, for the length of a block."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from ..core.sampling.loop import sampling_temperature
from ..core.upstream.attributes import temporarily
from ..errors import SettingError


@contextmanager
def sampling_with(trainer: Any, options: Mapping[str, Any]) -> Iterator[None]:
    """`options` are like `generation_kwargs`. Scoring follows their temperature, and truncation their EOS."""
    if trainer.use_vllm:
        engine = trainer.vllm_generation
        for_engine = temporarily(engine, generation_kwargs={**engine.generation_kwargs, **options})
        attributes = {"temperature": options.get("temperature", trainer.temperature) or 1.0}
    else:
        config = copy.deepcopy(trainer.generation_config)
        if unknown := [name for name in options if not hasattr(config, name)]:
            raise SettingError(f"eval_generation_kwargs has {unknown[0]!r}, which is no setting of a GenerationConfig.")
        vars(config).update(options)
        ends = config.eos_token_id
        attributes = {
            "generation_config": config,
            "generation_kwargs": {**trainer.generation_kwargs, **options},
            "temperature": sampling_temperature(config),
            "max_completion_length": config.max_new_tokens,
            "eos_token_ids": [ends] if isinstance(ends, int) else list(ends),
        }
    with temporarily(trainer, **attributes), for_engine if trainer.use_vllm else nullcontext():
        yield
