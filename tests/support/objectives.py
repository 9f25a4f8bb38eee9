"""What the tests of losses with parameters, step terms, adversaries and averages have in common."""

import copy

import torch
from torch import nn

import trainersmith as ts

import tiny

ADAM = {"optim": "adamw_torch", "adam_epsilon": 0.1, "learning_rate": 0.05}
SPLITS = [(8, 1), (3, 3), (1, 8)]
"""Rows and accumulation that each put the eight rows of `rows()` into one step."""


def rows(count=8):
    values = torch.randn(count, 2, 4, generator=torch.Generator().manual_seed(1))
    return [{"x": x, "y": y} for x, y in values]


def whole(data):
    return torch.utils.data.default_collate(data)


class Network(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *middle, nn.Linear(8, 4))

    def forward(self, x):
        return self.layers(x)


def arguments(split=(8, 1), cls=ts.LossArguments, **settings):
    return tiny.arguments(cls, *split, **{"train_sampling_strategy": "sequential"} | settings)


def trainer(model, loss, split=(8, 1), data=None, cls=ts.LossTrainer, keywords=None, **settings):
    data = rows() if data is None else data
    return cls(model, arguments(split, **settings), None, data, data, loss=loss, **(keywords or {}))


def trained(*args, resume=None, **kwargs):
    run = trainer(*args, **kwargs)
    run.train(resume_from_checkpoint=resume)
    return run


def adam(parameters, rate=ADAM["learning_rate"]):
    return torch.optim.AdamW(parameters, rate, eps=ADAM["adam_epsilon"], weight_decay=0.0)


def state(*modules):
    return copy.deepcopy(nn.ModuleList(modules).state_dict())


def assert_close(actual, expected):
    torch.testing.assert_close(state(*actual), state(*expected), rtol=1e-4, atol=1e-5)


def assert_identical(actual, expected):
    torch.testing.assert_close(state(*actual), state(*expected), rtol=0, atol=0)


def with_loss_scaling(run, scale):
    """What `fp16=True` sets up on a GPU. accelerate refuses it on a CPU, where the scaler itself works."""
    run.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    run.accelerator.native_amp = True
    run.accelerator.state._mixed_precision = "fp16"
    return run
