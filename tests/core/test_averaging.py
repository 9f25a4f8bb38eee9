from functools import partial
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from torch import nn

from trainersmith.core.averaging import MovingAverage
from trainersmith.errors import CheckpointError


def after_weights(model, *values):
    average = MovingAverage(model, Accelerator(cpu=True))
    for value in values:
        nn.init.constant_(model.weight, value)
        average.update(decay=0.75)
    return average


def test_the_source_gets_its_own_weights_back_after_an_error():
    model = nn.Linear(1, 1)
    average = after_weights(model, 4.0, 8.0)
    with pytest.raises(KeyError), average.in_source():
        assert model.weight == average.model.weight == 5
        raise KeyError
    assert (model.weight, average.model.weight) == (8, 5)


def test_the_copy_of_a_model_that_accelerate_has_prepared_runs_its_own_weights():
    model = nn.Linear(1, 1, bias=False)
    model.forward = partial(nn.Linear.forward, model)  # as the hooks of `device_map` leave it
    Accelerator(cpu=True, mixed_precision="bf16").prepare_model(model)
    assert after_weights(model, 4.0, 8.0).model(torch.ones(1)) == 5


def test_the_average_of_another_model_is_refused():
    after_weights(nn.Linear(1, 1), 1.0).save(Path())
    with pytest.raises(CheckpointError, match="doesn't fit the model at weight"):
        after_weights(nn.Linear(2, 1)).load(Path())
