"""A decoding loop that runs each group's prompt once and drops finished rows.

It is passed to `generate` as `custom_generate`, so upstream still turns the generation config into logits processors
and stopping criteria. From the same seed it draws the same tokens as upstream's loop.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    MaxTimeCriteria,
    MinLengthLogitsProcessor,
    StoppingCriteriaList,
)

from ...errors import ModelError
from .forward import ForwardOnly

_LIMITS_AND_EOS = (MaxLengthCriteria, MaxTimeCriteria, EosTokenCriteria)


@dataclass
class Completions:
    """What was generated for each row.

    Attributes:
        ids: The new tokens, through the first EOS.
        log_probs: Their log-probabilities at the sampling temperature, before top-k and the like, where known.
        stopped: Whether a stop string or another criterion ended the row, where known. EOS alone doesn't count, and
            neither does a limit on length or time.
    """

    ids: list[list[int]]
    log_probs: list[list[float]] | None = None
    stopped: list[bool] | None = None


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
    """

    groups: Sequence[Hashable] | None = None
    synced: bool = False
    room: Tensor | None = None

    def __call__(
        self,
        model: ForwardOnly,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Completions:
        batch_size, start = input_ids.shape
        device, temperature = input_ids.device, sampling_temperature(generation_config)
        process: Any = _without_repeats(logits_processor, generation_config)
        ends = StoppingCriteriaList(each for each in stopping_criteria if type(each) in _LIMITS_AND_EOS)
        stops = StoppingCriteriaList(each for each in stopping_criteria if type(each) not in _LIMITS_AND_EOS)
        # The rows that are still running, and the row of the last call that each continues. Both are on the host.
        running = torch.arange(batch_size)
        firsts, parents = map(torch.tensor, first_of_each(range(batch_size) if self.groups is None else self.groups))

        def next_logits(rows: Tensor, parents: Tensor | None) -> Tensor:
            new_ids = input_ids[rows.to(device), model.start :]
            return model.prompts.logits(rows, new_ids, parents)[:, 0].to(device, torch.float32)

        logits = next_logits(firsts, None)[parents.to(device)]
        unfinished = torch.ones(batch_size, dtype=torch.bool, device=device)
        stopped = torch.zeros_like(unfinished)
        lengths, log_probs = torch.zeros(batch_size, dtype=torch.long, device=device), []
        while True:
            if len(running) < batch_size:
                # Processors keep state for each row, so they always see the whole batch.
                logits = logits.new_zeros(batch_size, logits.shape[1]).index_copy_(0, running.to(device), logits)
            tokens = _choose(process(input_ids, logits.clone()), generation_config.do_sample)
            scaled = logits / temperature
            log_probs.append(scaled.gather(1, tokens[:, None])[:, 0] - scaled.logsumexp(1))
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            lengths += unfinished
            if stops:
                stopped |= unfinished & stops(input_ids, None)
            unfinished &= ~(stopped | ends(input_ids, None))
            if self.room is not None:
                unfinished &= lengths < self.room

            keep = unfinished.cpu()[running].nonzero()[:, 0]
            if not (_any_process(len(keep), device) if self.synced else len(keep)):
                break
            if len(keep):
                running, parents = running[keep], parents[keep]
            logits, parents = next_logits(running, parents), torch.arange(len(running))

        counts = lengths.tolist()
        return Completions(
            [row[:end] for row, end in zip(input_ids[:, start:].tolist(), counts, strict=True)],
            [row[:end] for row, end in zip(torch.stack(log_probs, dim=1).tolist(), counts, strict=True)],
            stopped.tolist(),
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
