import pytest
import torch
from accelerate import Accelerator

from trainersmith.core.rollouts.advantages import own_advantages, weighted_rewards
from trainersmith.errors import LossError

NAN = torch.nan
SCORED = {"completion_mask": torch.tensor([[1, 1], [1, 0], [1, 1]]), "advantages": torch.zeros(3)}


def advantages(compute):
    return own_advantages(compute, torch.tensor([[1.0, 2.0, NAN]]), SCORED, {}, Accelerator(cpu=True))


def test_a_reward_is_missing_only_if_every_function_left_it_out():
    rewards = weighted_rewards(torch.tensor([[1.0, 2.0], [NAN, 2.0], [NAN, NAN]]), torch.tensor([1.0, 3.0]))
    torch.testing.assert_close(rewards, torch.tensor([7.0, 6.0, NAN]), equal_nan=True)


def test_advantages_per_token_are_zero_at_padding_and_without_a_reward():
    own, logged = advantages(lambda rewards, batch: rewards[..., None] * torch.tensor([1.0, 3.0]))
    assert own.tolist() == [[1, 3], [2, 0], [0, 0]]
    assert logged.tolist() == [2, 2, 0]


def test_a_missing_reward_that_spreads_to_its_group_is_an_error():
    with pytest.raises(LossError, match="use nanmean"):
        advantages(lambda rewards, batch: rewards - rewards.mean(1, keepdim=True))
