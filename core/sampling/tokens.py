"""Generate tokens from any module, each row as it would be alone and without dropout."""

import copy
import inspect
import logging
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.trainer_utils import unwrap_peft_model

from ...errors import DataError, SettingError
from ..modes import evaluating
from ..positions import context_length
from ..scoring.stock import why_not_stock
from ..upstream.engine import unwrap
from ..upstream.generation import SelfContainedConfig
from ..upstream.models import has_mixed_precision_forward
from .forward import ForwardOnly, Uncached, accepts, padded_right, prompt_key
from .loop import Completions as Completions
from .loop import DecodingLoop, sampling_temperature
from .own_generate import call_generate, through_first_eos

logger = logging.getLogger(__name__)

# Settings that change how upstream calls the model or what it keeps, which only its own loop honours.
_UPSTREAM_LOOP_SETTINGS = ("cache_implementation", "prefill_chunk_size", "token_healing")


def generate_tokens(
    model: nn.Module,
    inputs: Mapping[str, Tensor],
    config: GenerationConfig,
    *,
    groups: Sequence[Hashable] | Tensor | None = None,
    returns_prompt: bool | None = None,
    synced: bool = False,
    **generate_kwargs: Any,
) -> Completions:
    """Generate one completion for each row.

    Args:
        model: A transformers or PEFT model, a module with a `generate` of its own, or one with only `forward`.
        inputs: Left-padded `input_ids` or `inputs_embeds`, and `attention_mask`. For an encoder-decoder they are the
            encoder's, padded on either side.
        config: How to generate. What it leaves unset comes from the model's generation config, as upstream.
        groups: One key a row. Rows with the same key have the same prompt, which then runs once.
        returns_prompt: Whether the model's own `generate` returns the prompt too. By default, it is taken to if
            every row starts with its whole prompt.
        synced: Make the same number of calls on every process, as sharded parameters need.
        **generate_kwargs: Passed to `generate`, such as `tokenizer` or `logits_processor`.
    """
    module: Any = unwrap(model)
    config = with_model_defaults(config, module)
    encoder_decoder = is_encoder_decoder(module)
    key = prompt_key(inputs)
    prompts, mask = inputs[key], inputs.get("attention_mask")
    mask = prompts.new_ones(prompts.shape[:2], dtype=torch.long) if mask is None else mask.long()
    if not (filled := mask.any(dim=1)).all():
        raise DataError(f"The prompt in row {int(filled.int().argmin())} of the batch is empty. Give it a token.")
    if encoder_decoder:
        prompts, mask = padded_right(prompts, mask)
    used = mask.any(dim=0)
    inputs = {key: prompts[:, used], "attention_mask": mask[:, used]}
    loop = DecodingLoop(groups.tolist() if isinstance(groups, Tensor) else groups, synced, _room(module, mask))

    with torch.no_grad(), evaluating(module):
        base = unwrap_peft_model(module)
        adapter = getattr(module, "active_peft_config", None)
        if not hasattr(base, "generate"):
            return _from_forward(module, inputs, config, loop, generate_kwargs)
        if _innermost(base.generate) is not _innermost(GenerationMixin.generate):
            rows = [list(range(len(mask)))] if synced or encoder_decoder else _rows_of_equal_length(mask)
            extra = generate_kwargs | ({"synced_gpus": True} if synced else {})
            batches = [_without_padding(inputs, some) for some in rows]
            return _in_order(rows, call_generate(module, batches, config, returns_prompt, encoder_decoder, extra))

        if why_not_stock(module) is not None:
            # A process that fell back alone would leave the others waiting.
            completions = None if synced else _checked_with_cache(module, inputs, config, loop, generate_kwargs)
            return completions or _from_forward(module, inputs, config, loop, generate_kwargs)
        if adapter is not None and adapter.is_prompt_learning:
            return _with_virtual_tokens(module, inputs, config, loop, generate_kwargs)
        loop.whole_batch = bool(getattr(adapter, "alora_invocation_tokens", None))
        return _generate(module, inputs, config, loop, generate_kwargs)


def _innermost(method: Any) -> Any:
    """The function behind any decorators, such as the one that FSDP puts on `generate`."""
    function = inspect.unwrap(method)
    return getattr(function, "__func__", function)


def _room(module: Any, mask: Tensor) -> Tensor | None:
    """How many tokens can follow each prompt."""
    if (context := context_length(module, strict=True)) is None:
        return None
    room: Tensor = context - mask.sum(dim=1)
    if (room < 1).any():
        row = int(room.argmin())
        raise DataError(
            f"The prompt in row {row} of the batch has {int(mask[row].sum())} tokens, which leaves no room in the "
            f"model's context of {context}. Shorten it."
        )
    return room


def is_encoder_decoder(module: Any) -> bool:
    """Whether the module's config says so, or its forward names `decoder_input_ids`."""
    stated = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    return bool(stated) or accepts(module.forward, "decoder_input_ids", by_name=True)


def with_model_defaults(config: GenerationConfig, module: Any) -> GenerationConfig:
    """A copy of `config` in which what it leaves unset comes from the module's own generation config."""
    if (config.num_return_sequences or 1) > 1:
        raise SettingError("num_return_sequences must be 1: each row gets one completion. Repeat the row instead.")
    config = copy.deepcopy(config)
    defaults = getattr(module, "generation_config", None)
    if isinstance(defaults, GenerationConfig) and not isinstance(config, SelfContainedConfig):
        # Upstream fills in the lengths itself, and warns if it is given both kinds.
        for name, value in defaults.to_dict().items():
            if getattr(config, name, "unknown") is None and name not in ("max_length", "min_length"):
                setattr(config, name, getattr(defaults, name, value))
    config.num_return_sequences = 1
    if config.decoder_start_token_id is None and is_encoder_decoder(module):
        config.decoder_start_token_id = config.bos_token_id
        if config.bos_token_id is None:
            raise SettingError(f"{type(module).__name__} is an encoder-decoder, so set decoder_start_token_id.")
    return config


def _generate(
    model: Any, inputs: Mapping[str, Tensor], config: GenerationConfig, loop: DecodingLoop, extra: dict[str, Any]
) -> Completions:
    """Upstream's `generate`, with our loop wherever that honours the whole config."""
    plain_mode = config.get_generation_mode(extra.get("assistant_model")) in ("greedy_search", "sample")
    if plain_mode and not any(getattr(config, name, None) for name in _UPSTREAM_LOOP_SETTINGS):
        if config.stop_strings and "tokenizer" in extra:
            # `generate` forgets its tokenizer when it is given a loop.
            stop = StopStringCriteria(extra["tokenizer"], config.stop_strings)
            extra = extra | {"stopping_criteria": StoppingCriteriaList([stop, *extra.get("stopping_criteria", [])])}
            config = copy.deepcopy(config)
            config.stop_strings = None
        completions: Completions = model.generate(**inputs, generation_config=config, custom_generate=loop, **extra)
        return completions

    output = model.generate(**inputs, generation_config=config, synced_gpus=loop.synced, **extra)
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
    sequences = getattr(output, "sequences", output)
    return Completions([through_first_eos(row, config) for row in sequences[:, start:].tolist()])


def _from_forward(
    module: Any, inputs: Mapping[str, Tensor], config: GenerationConfig, loop: DecodingLoop, extra: dict[str, Any]
) -> Completions:
    adapter = ForwardOnly(Uncached(module, inputs, is_encoder_decoder(module)))
    config = copy.deepcopy(config)
    config.use_cache, config.cache_implementation, config.prefill_chunk_size = False, None, None
    return _generate(adapter, adapter.generation_inputs(config), config, loop, extra)


def _with_virtual_tokens(
    module: Any, inputs: Mapping[str, Tensor], config: GenerationConfig, loop: DecodingLoop, extra: dict[str, Any]
) -> Completions:
    """PEFT puts its virtual tokens in front of the padding, and can't continue an embedding prompt."""
    if is_encoder_decoder(module) or loop.synced or prompt_key(inputs) == "inputs_embeds":
        return _from_forward(module, inputs, config, loop, extra)
    rows = _rows_of_equal_length(inputs["attention_mask"])
    parts = []
    for some in rows:
        own_loop = DecodingLoop(room=None if loop.room is None else loop.room[some])
        parts.append(_generate(module, _without_padding(inputs, some), config, own_loop, extra))
    log_probs = [row for part in parts for row in part.log_probs or []]
    return _in_order(rows, Completions([row for part in parts for row in part.ids], log_probs or None))


def _checked_with_cache(
    module: Any, inputs: Mapping[str, Tensor], config: GenerationConfig, loop: DecodingLoop, extra: dict[str, Any]
) -> Completions | None:
    """Generate through an altered forward with a cache, or return None if that isn't the function it computes whole.

    The check runs on every call: an addition that starts at zero agrees at first.
    """
    mask, encoder_decoder = inputs["attention_mask"], is_encoder_decoder(module)
    positions = {}
    if not encoder_decoder and accepts(module.forward, "position_ids"):
        positions["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)
    try:
        completions = _generate(module, {**inputs, **positions}, config, loop, extra)
    except (TypeError, ValueError, RuntimeError, IndexError, AttributeError) as error:
        # If the fault isn't the cache's, the plain forward raises it again.
        _say_once(f"{type(module).__name__}.forward fails with a cache ({type(error).__name__})")
        return None
    if completions.log_probs is None:
        return None

    whole = Uncached(module, inputs, encoder_decoder)
    start = [config.decoder_start_token_id] if encoder_decoder else []
    lengths = [len(ids) for ids in completions.ids]
    for row in {int(mask.sum(dim=1).argmin()), lengths.index(max(lengths))}:
        ids = mask.new_tensor([start + completions.ids[row]])
        logits = whole.logits(mask.new_tensor([row]), ids[:, :-1], lengths[row])[0]
        expected = (logits.float() / sampling_temperature(config)).log_softmax(1).gather(1, ids[0, len(start) :, None])
        gap = (expected[:, 0] - expected.new_tensor(completions.log_probs[row])).abs().mean()
        if not gap <= (1e-3 if is_full_precision(module, mask.device) else 0.05):
            _say_once(f"{type(module).__name__}.forward gives other logits with a cache or padding than without")
            return None
    return completions


def is_full_precision(module: nn.Module, device: torch.device) -> bool:
    """Whether two ways to compute the module's logits should agree to rounding in fp32."""
    autocast = torch.is_autocast_enabled(device.type) or has_mixed_precision_forward(module)
    return not autocast and all(parameter.element_size() >= 4 for parameter in module.parameters())


@cache
def _say_once(reason: str) -> None:
    logger.warning("%s, so each new token runs the whole sequence. This is exact, but slower.", reason)


def _rows_of_equal_length(mask: Tensor) -> list[list[int]]:
    rows: dict[int, list[int]] = {}
    for row, length in enumerate(mask.sum(dim=1).tolist()):
        rows.setdefault(length, []).append(row)
    return list(rows.values())


def _without_padding(inputs: Mapping[str, Tensor], rows: list[int]) -> dict[str, Tensor]:
    used = inputs["attention_mask"][rows].any(dim=0)
    return {name: values[rows][:, used] for name, values in inputs.items()}


def _in_order(rows: list[list[int]], completions: Completions) -> Completions:
    """Undo the grouping of rows by length."""
    flat = [row for some in rows for row in some]
    order = sorted(range(len(flat)), key=flat.__getitem__)
    log_probs = completions.log_probs
    return Completions([completions.ids[i] for i in order], log_probs and [log_probs[i] for i in order])
