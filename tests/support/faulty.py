"""A small regression job for the tests of the safeguards, which every trainer inherits."""

import random

import numpy as np
import torch
from torch import nn
from transformers import TrainerCallback

from trainersmith import LossTrainer
from trainersmith.trainers.arguments import LossArguments

import tiny


class Regressor(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        torch.manual_seed(1)
        self.body = body or nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.head = nn.Linear(4, 1)

    def features(self, x):
        return self.body(x)

    def forward(self, x, labels):
        return {"loss": (self.head(self.features(x)).squeeze(-1) - labels).square().mean()}


def rows(count=12, poisoned=()):
    values = torch.randn(count, 5, generator=torch.Generator().manual_seed(0))
    values[list(poisoned), 0] = torch.nan
    return [{"x": row[:4], "labels": row[4]} for row in values]


def noisy_collator(examples):
    """Draws from all three global generators."""
    batch = torch.utils.data.default_collate(examples)
    batch["x"] = batch["x"] + 0.1 * (torch.randn_like(batch["x"]) + random.random() + np.random.rand())
    return batch


def trainer(model=None, data=None, eval_data=None, collator=None, callbacks=None, cls=LossTrainer, **settings):
    defaults = {"rows": 2, "max_steps": 8, "optim": "adamw_torch", "learning_rate": 0.05}
    args = tiny.arguments(LossArguments, **(defaults | settings))
    data = rows() if data is None else data
    return cls(model or Regressor(), args, collator, data, eval_data, callbacks=callbacks)


def trained(*args, resume=None, **kwargs):
    run = trainer(*args, **kwargs)
    run.train(resume_from_checkpoint=resume)
    return run


def assert_identical(actual, expected):
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


def on(event, step, action):
    """A callback that calls `action` at `event`, while `step` steps are done."""

    def handler(self, args, state, control, **kwargs):
        if state.global_step == step:
            action()

    return type("On", (TrainerCallback,), {event: handler})()
