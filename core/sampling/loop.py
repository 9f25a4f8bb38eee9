"""A decoding loop that runs each group's prompt once and drops finished rows.

It is passed to `generate` as `custom_generate`, so upstream still turns the generation config into logits processors
and stopping criteria. From the same seed it draws the same tokens as upstream's loop.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationConfig,
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    StoppingCriteriaList,
)
from transformers.modeling_outputs import BaseModelOutput

from ...errors import ModelError
from ..scoring.outputs import read_logits
from ..upstream.generation import arguments_for_next_step
from .cache import grow_in_place

_ROW_TENSORS = {"attention_mask": 2, "position_ids": 2, "inputs_embeds": 3, "rows": 1}
_CACHES = ("cache", "past_key_values")


@dataclass
class Completions:
    """What was generated for each row.

    Attributes:
        ids: The new tokens, through the first EOS.
        log_probs: Their log-probabilities at the sampling temperature, before top-k and the like, where known.
    """

    ids: list[list[int]]
    log_probs: list[list[float]] | None = None


def sampling_temperature(config: GenerationConfig) -> float:
    """What the logits are divided by."""
    return float(config.temperature or 1.0) if config.do_sample else 1.0


@dataclass
class DecodingLoop:
    """Greedy or sampled decoding, as a `custom_generate` callable.

    Attributes:
        groups: One key a row. Rows with the same key have the same prompt.
        synced: Keep calling the model until every process has finished.
        room: The most tokens that fit after each prompt.
        whole_batch: Never run a subset of the rows, because the model holds something for each.
    """

    groups: Sequence[Hashable] | None = None
    synced: bool = False
    room: Tensor | None = None
    whole_batch: bool = False

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Completions:
        batch_size, start = input_ids.shape
        device, temperature = input_ids.device, sampling_temperature(generation_config)
        can_select = not self.whole_batch and all(_has_known_rows(*item) for item in model_kwargs.items())
        process: Any = _without_repeats(logits_processor, generation_config)
        running = torch.arange(batch_size, device=device)

        if can_select and self.groups is not None and len(set(self.groups)) < batch_size:
            firsts, copies = (torch.tensor(rows, device=device) for rows in first_of_each(self.groups))
            logits, model_kwargs = _step(model, input_ids[firsts], _select(model_kwargs, firsts), first=True)
            logits, model_kwargs = logits[copies], _select(model_kwargs, copies)
        else:
            logits, model_kwargs = _step(model, input_ids, model_kwargs, first=True)

        for name in _CACHES:
            grow_in_place(model_kwargs.get(name))

        unfinished = torch.ones(batch_size, dtype=torch.bool, device=device)
        lengths, log_probs = torch.zeros_like(running), []
        while True:
            if len(running) < batch_size:
                # Processors keep state for each row, so they always see the whole batch.
                logits = logits.new_zeros(batch_size, logits.shape[1]).index_copy_(0, running, logits)
            tokens = _choose(process(input_ids, logits.clone()), generation_config.do_sample)
            scaled = logits / temperature
            log_probs.append(scaled.gather(1, tokens[:, None])[:, 0] - scaled.logsumexp(1))
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            lengths += unfinished
            unfinished &= ~stopping_criteria(input_ids, None)
            if self.room is not None:
                unfinished &= lengths < self.room

            remaining = int(unfinished.sum())
            if not (_any_process(remaining, device) if self.synced else remaining):
                break
            if can_select and 0 < remaining < len(running):
                keep = unfinished[running].nonzero()[:, 0]
                running, model_kwargs = running[keep], _select(model_kwargs, keep)
            logits, model_kwargs = _step(model, input_ids[running], model_kwargs, first=False)

        ends = lengths.tolist()
        return Completions(
            [row[:end] for row, end in zip(input_ids[:, start:].tolist(), ends, strict=True)],
            [row[:end] for row, end in zip(torch.stack(log_probs, dim=1).tolist(), ends, strict=True)],
        )


def first_of_each(groups: Sequence[Hashable]) -> tuple[list[int], list[int]]:
    """The first row of each group, and for each row the place of its group in that list."""
    firsts: dict[Hashable, int] = {}
    for row, group in enumerate(groups):
        firsts.setdefault(group, row)
    places = {group: place for place, group in enumerate(firsts)}
    return list(firsts.values()), [places[group] for group in groups]


def _without_repeats(processors: LogitsProcessorList, config: GenerationConfig) -> LogitsProcessorList:
    """Upstream enforces `min_new_tokens` a second time as a `min_length`, with another pass over the vocabulary."""
    repeats = [each for each in processors if config.min_new_tokens and type(each) is MinLengthLogitsProcessor]
    return LogitsProcessorList(
        each for each in processors if each not in repeats or each.min_length != config.min_length
    )


def _step(model: Any, input_ids: Tensor, model_kwargs: dict[str, Any], first: bool) -> tuple[Tensor, dict[str, Any]]:
    """The logits of each row's next token, and the arguments for the step after."""
    length = 1 if model_kwargs["use_cache"] and not first else None
    inputs = model.prepare_inputs_for_generation(
        input_ids, next_sequence_length=length, is_first_iteration=first, **model_kwargs
    )
    outputs = model(**inputs, return_dict=True)
    model_kwargs = arguments_for_next_step(model, outputs if isinstance(outputs, Mapping) else {}, model_kwargs)
    if model_kwargs["use_cache"] and not model.config.is_encoder_decoder:
        model_kwargs.pop("inputs_embeds", None)
    return read_logits(outputs)[:, -1].to(input_ids.device, torch.float32), model_kwargs


def _choose(scores: Tensor, do_sample: bool | None) -> Tensor:
    if not do_sample:
        return scores.argmax(dim=1)
    probabilities = scores.softmax(dim=1)
    if probabilities[:, 0].isnan().any():
        raise ModelError(
            "The model's logits are NaN or infinite, or the generation config rules out every token, so nothing can "
            "be sampled. Check the weights and the prompt for NaN, and prefer bf16 to fp16."
        )
    return torch.multinomial(probabilities, num_samples=1)[:, 0]


def _any_process(remaining: int, device: torch.device) -> bool:
    if not torch.distributed.is_initialized():
        return bool(remaining)
    total = torch.tensor(remaining, device=device)
    torch.distributed.all_reduce(total)
    return bool(total)


def _has_known_rows(name: str, value: Any) -> bool:
    """Whether `_select` knows how to take rows of this model argument."""
    if value is None or isinstance(value, bool | int):
        return True
    if name in _CACHES:
        return type(value) in (DynamicCache, EncoderDecoderCache)
    if name == "encoder_outputs":
        return list(value) == ["last_hidden_state"]
    return isinstance(value, Tensor) and value.ndim == _ROW_TENSORS.get(name)


def _select(model_kwargs: dict[str, Any], rows: Tensor) -> dict[str, Any]:
    """The model's arguments for `rows`. The cache is changed in place."""
    selected = dict(model_kwargs)
    for name, value in model_kwargs.items():
        if isinstance(value, Tensor):
            selected[name] = value[rows]
        elif value is not None and name in _CACHES:
            value.reorder_cache(rows)
        elif value is not None and name == "encoder_outputs":
            selected[name] = BaseModelOutput(last_hidden_state=value["last_hidden_state"][rows])
    return selected
