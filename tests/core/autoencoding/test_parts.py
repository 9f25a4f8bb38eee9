from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from trainersmith.collators.autoencoder_columns import Columns
from trainersmith.collators.autoencoder_table import Category, Number, Table
from trainersmith.core.autoencoding.anomalies import threshold_for
from trainersmith.core.autoencoding.description import Description, SavedSettings, read_description, write_description
from trainersmith.core.autoencoding.held_out import hold_out
from trainersmith.core.autoencoding.torch_modes import WithoutGaussianNoise

TABLE = Table([Number('=a "ü"\n', 0.1, 1 / 3, 0.0), Category("b", ["1", "os:system"], [0.25, 0.75])])


def test_a_description_comes_back_as_it_was_written():
    description = Description(SavedSettings(image_size=[4, 6]), "sigmoid", 0.1, "pil", TABLE, ["b"], 1e-9, [0.1])
    write_description(description, Path())
    assert read_description(Path()) == description


def test_a_category_is_the_same_however_a_file_typed_it():
    cells = {TABLE.names[0]: [1.1] * 5, "b": [1, 1.0, " 1", "other", ""]}
    expected = [[3, 1, 0]] * 3 + [[3, 0, 0], [3, np.nan, np.nan]]
    np.testing.assert_allclose(TABLE.encode(cells, Columns(cells)), expected)


@pytest.mark.parametrize(("rate", "expected"), [(0.25, 15), (0.1, 18), (0.001, 19)])
def test_the_threshold_leaves_a_new_normal_row_the_chosen_chance_of_a_flag(rate, expected):
    # A 20th normal row is equally likely to fall in each of the 20 gaps that 19 scores leave.
    assert threshold_for(range(19, 0, -1), rate) == expected


def test_held_out_rows_are_a_tenth_that_is_never_trained_on():
    kept, held, *_ = hold_out(list(range(60)), seed=0)
    assert len(held) == 6 and sorted([*kept, *held]) == list(range(60))
    assert hold_out(list(range(49)), seed=0)[1] is None


def test_without_noise_each_way_to_draw_gives_the_mean():
    mean = torch.tensor([1.0, 2.0])
    with WithoutGaussianNoise():
        draws = [mean + torch.randn_like(mean), mean + torch.randn(2), Normal(mean, 3.0).rsample()]
        draws += [torch.normal(mean, 2.0), torch.normal(mean=mean, std=mean), mean + torch.normal(0.0, 1.0, (2,))]
        draws += [mean * torch.empty(2).normal_(1, 0.1), mean * torch.nn.init.normal_(torch.empty(2), 1.0)]
        draws += [Normal(mean, 3.0).sample(), mean + torch.empty(2).normal_(std=2)]
    assert torch.stack(draws).tolist() == [[1, 2]] * 10
