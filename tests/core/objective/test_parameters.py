from functools import partial

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from transformers import Trainer

from trainersmith.core.objective.parameters import LossParameters
from trainersmith.core.objective.side_optimizer import SideOptimizer, optimizer_like_the_models
from trainersmith.losses import Adversarial, InfoNCE

import tiny


def test_a_discriminator_is_clipped_alone_and_the_rest_with_the_model():
    model, critic = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    info_nce = InfoNCE(learn_temperature=True)
    parameters = LossParameters(info_nce + Adversarial(critic), Accelerator(cpu=True))
    parameters.begin_run(model, torch.optim.SGD(model.parameters()), torch.optim.SGD, afresh=False)
    gradients = {model.weight: 3.0, info_nce.log_temperature: 4.0, critic.weight: 100.0}
    for parameter, value in gradients.items():
        parameter.grad = torch.full_like(parameter, value)

    assert parameters.clip(model.parameters(), torch.tensor(3.0), limit=1.0) == 5
    assert [parameter.grad.item() for parameter in gradients] == pytest.approx([0.6, 0.8, 1.0])


@pytest.mark.parametrize(
    "schedule",
    [
        partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.5, total_steps=10, cycle_momentum=False),
        partial(torch.optim.lr_scheduler.LinearLR, start_factor=0.2),
        torch.optim.lr_scheduler.ReduceLROnPlateau,
    ],
)
def test_its_rate_is_the_same_share_of_its_peak_as_the_models(schedule):
    leader = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.5)
    schedule(leader)
    parameter = nn.Parameter(torch.zeros(()))
    parameter.grad = torch.ones(())

    SideOptimizer([parameter], torch.optim.SGD).step(leader, peak_rate=2.0)

    assert -parameter.item() == pytest.approx(4 * leader.param_groups[0]["lr"])


def test_only_matrices_decay_and_an_optimizer_for_matrices_alone_gives_way_to_adamw():
    parameters, args = list(nn.Linear(2, 2).parameters()), tiny.arguments(weight_decay=0.1)

    chosen = optimizer_like_the_models(parameters, args, partial(Trainer.get_optimizer_cls_and_kwargs, args))

    assert type(chosen) is torch.optim.SGD
    assert [(group["params"][0].ndim, group["weight_decay"]) for group in chosen.param_groups] == [(2, 0.1), (1, 0)]
    assert type(optimizer_like_the_models(parameters, args, lambda: (torch.optim.Muon, {}))) is torch.optim.AdamW
