"""A decoding loop that runs each group's prompt once and drops finished rows.

It is passed to `generate` as `custom_generate`, so upstream still turns the generation config into logits processors
and stopping criteria. From the same seed it draws the same tokens as upstream's loop.

With a static cache it runs ahead of the device instead: it keeps every row, and looks at their state only now and then.
"""

import itertools
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, MinLengthLogitsProcessor, StoppingCriteriaList

from ...errors import ModelError
from ..devices import on_host, sent
from ..randomness import RandomState
from ..shortcuts.lookahead import TOKENS_BETWEEN_LOOKS, Lookahead, Misled
from .forward import ForwardOnly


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
        process, cached = _without_repeats(logits_processor, generation_config), model.prompts.cached
        decode = partial(self._decode, model, input_ids, process, stopping_criteria, generation_config)
        if cached is not None and cached.lookahead.is_on:
            self._plan(cached.lookahead, input_ids.shape[1], process, stopping_criteria)
            if cached.lookahead.is_on:
                # If a check fails, the tokens are drawn again from the same state, with a look at each one.
                draws = RandomState(input_ids.device)
                with suppress(Misled):
                    return decode(cached.lookahead)
                draws.restore()
        return decode(None)

    def _plan(self, ahead: Lookahead, start: int, process: LogitsProcessorList, criteria: StoppingCriteriaList) -> None:
        """Tell the lookahead how many tokens are to come, or why the loop can't run ahead."""
        assert criteria.max_length is not None
        ahead.tokens = max(criteria.max_length - start, 1)
        if self.synced:
            ahead.stop("the parameters are sharded")
        for each in (*process, *criteria):
            # One that keeps state would be misled by tokens that are thrown away.
            if not type(each).__module__.startswith(("transformers.", "trainersmith.")):
                ahead.stop(f"{type(each).__name__} is not one of transformers' logits processors or stopping criteria")
        if self.room is not None:
            ahead.tokens = min(ahead.tokens, int(on_host(self.room).max()))
            if on_host(self.room).min() < ahead.tokens:
                ahead.stop("a row could outgrow the model's context")

    def _decode(
        self,
        model: ForwardOnly,
        input_ids: Tensor,
        process: Any,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        ahead: Lookahead | None,
    ) -> Completions:
        batch_size, device, temperature = len(input_ids), input_ids.device, sampling_temperature(config)
        progress = _Progress(batch_size, device, criteria, self.room)
        # The rows that are still running, and the row of the last call that each continues. Both are on the host.
        running = torch.arange(batch_size)
        firsts, parents = map(torch.tensor, first_of_each(range(batch_size) if self.groups is None else self.groups))

        def next_logits(rows: Tensor, parents: Tensor | None) -> Tensor:
            new_ids = input_ids[sent(rows, device), model.start :]
            return model.prompts.logits(rows, new_ids, parents)[:, 0].to(device, torch.float32)

        logits = next_logits(firsts, None)[sent(parents, device)]
        draws: deque[RandomState] = deque(maxlen=TOKENS_BETWEEN_LOOKS)
        for count in itertools.count(1):
            if len(running) < batch_size:
                # Processors keep state for each row, so they always see the whole batch.
                logits = logits.new_zeros(batch_size, logits.shape[1]).index_copy_(0, sent(running, device), logits)
            scores = process(input_ids, logits.clone())
            tokens = _sample(scores, progress.unfinished, ahead) if config.do_sample else scores.argmax(dim=1)
            input_ids, scaled = torch.cat([input_ids, tokens[:, None]], dim=1), logits / temperature
            progress.add(input_ids, tokens, scaled.gather(1, tokens[:, None])[:, 0] - scaled.logsumexp(1))
            if ahead is not None:
                draws.append(RandomState(device))
                if count > 1:
                    # A finished row repeats an earlier token, since the forward might mask an EOS as padding.
                    input_ids[:, -1] = tokens.where(progress.unfinished, input_ids[:, -2])

            if ahead is None or ahead.looks_after(count):
                keep = progress.unfinished.cpu()[running].nonzero()[:, 0]
                if not (_any_process(len(keep), device) if self.synced else len(keep)):
                    break
                if len(keep) and (ahead is None or not ahead.is_on):
                    running, parents = running[keep], parents[keep]
            logits, parents = next_logits(running, parents), torch.arange(len(running))

        completions = progress.completions()
        if draws:
            # The draws that followed the end of the last row are taken back.
            draws[max(map(len, completions.ids)) - count - 1].restore()
        return completions


class _Progress:
    """What each row has got so far and whether it has finished, on the device."""

    def __init__(self, rows: int, device: torch.device, criteria: StoppingCriteriaList, room: Tensor | None) -> None:
        self._criteria, self._room = criteria, room
        self.unfinished = torch.ones(rows, dtype=torch.bool, device=device)
        self._lengths = torch.zeros(rows, dtype=torch.long, device=device)
        self._steps: list[tuple[Tensor, Tensor]] = []

    def add(self, input_ids: Tensor, tokens: Tensor, log_probs: Tensor) -> None:
        """Note one more token for each row. `input_ids` ends with them."""
        self._steps.append((tokens, log_probs))
        self._lengths += self.unfinished
        self.unfinished &= ~self._criteria(input_ids, None)
        if self._room is not None:
            self.unfinished &= self._lengths < self._room

    def completions(self) -> Completions:
        lengths = self._lengths.tolist()
        ids, log_probs = (
            [row[:end] for row, end in zip(torch.stack(each, dim=1).tolist(), lengths, strict=True)]
            for each in zip(*self._steps, strict=True)
        )
        return Completions(ids, log_probs)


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


def _sample(scores: Tensor, unfinished: Tensor, ahead: Lookahead | None) -> Tensor:
    probabilities = scores.softmax(dim=1)
    is_invalid = probabilities[:, 0].isnan()
    if ahead is not None:
        ahead.doubt("the logits are NaN or infinite", is_invalid & unfinished)
        # This is how `torch.multinomial` draws, less its checks, which on a GPU wait or else end the process.
        return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(dim=1)
    if is_invalid.any():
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
