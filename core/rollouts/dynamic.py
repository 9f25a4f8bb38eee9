"""Dynamic sampling (Yu et al., 2025): a group whose rewards are all equal teaches nothing, so another replaces it."""

import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .advantages import weighted_rewards


class Rollout(NamedTuple):
    """All that is known of one completion once it has its rewards.

    Attributes:
        row: The data set's row, with its number.
        added: The columns that were set while it was sampled.
        prompt: The prompt as TRL saw it.
        generated: Its part of each thing that TRL's generation returns, or None.
        log_probs: Those at sampling, as far as they are known.
        logged: What the reward functions asked to have logged beside it.
    """

    row: dict[str, Any]
    added: dict[str, Any]
    prompt: Any
    generated: tuple[Any, ...]
    log_probs: list[float]
    logged: dict[str, Any]
    rewards: list[float]


def rewards_of(rollouts: Sequence[Rollout], weights: Tensor) -> Tensor:
    return weighted_rewards(torch.tensor([each.rewards for each in rollouts]), weights)


def are_flat(rewards: Tensor) -> Tensor:
    """For each row of `(groups, samples)`, whether no two of its scored completions differ."""
    return rewards.nan_to_num(-math.inf).amax(1) <= rewards.nan_to_num(math.inf).amin(1)


def fresh_numbers(size: int, used: Collection[int], seed: str) -> Iterator[int]:
    """Random rows of a data set. None comes twice, or is one of `used`, while there are others."""
    draws, seen = random.Random(seed), set(used)
    while True:
        seen = seen if len(seen) < size else set()
        if (number := draws.randrange(size)) not in seen:
            seen.add(number)
            yield number


def with_flat_groups_replaced(
    first: Sequence[Rollout],
    sample: Callable[[list[int]], Sequence[Rollout]],
    fresh: Iterator[int],
    weights: Tensor,
    *,
    group_size: int,
    processes: int,
    rounds: int,
) -> tuple[list[Rollout], float]:
    """The rollouts to train on, and the share of groups that was replaced. Each list covers all processes.

    Args:
        sample: From the data set's row for each completion to the rollouts.
    """

    def groups_of(rollouts: Sequence[Rollout]) -> list[tuple[Sequence[Rollout], bool]]:
        is_flat = are_flat(rewards_of(rollouts, weights).view(-1, group_size)).tolist()
        return [(rollouts[place * group_size :][:group_size], flat) for place, flat in enumerate(is_flat)]

    kept, flags = map(list, zip(*groups_of(first), strict=True))
    empty = [place for place, is_flat in enumerate(flags) if is_flat]
    wanted, tried, useful = len(empty), len(kept), len(kept) - len(empty)
    # Every process samples the same number of completions.
    unit = processes // math.gcd(processes, group_size)
    for _ in range(rounds):
        if not empty:
            break
        # As many are drawn as should suffice, going by the share that was of use so far.
        count = math.ceil(min(len(kept), len(empty) * tried / useful if useful else math.inf) / unit) * unit
        numbers = [number for number in islice(fresh, count) for _ in range(group_size)]
        found = [group for group, is_flat in groups_of(sample(numbers)) if not is_flat]
        for place, group in zip(empty, found, strict=False):
            kept[place] = group
        empty, tried, useful = empty[len(found) :], tried + count, useful + len(found)
    return [rollout for group in kept for rollout in group], (wanted - len(empty)) / len(kept)
