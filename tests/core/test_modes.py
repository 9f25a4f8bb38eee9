import torch
import torch.nn.functional as F
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from trainersmith.core.model.modes import without_dropout
from trainersmith.models.boundary.probes import probing


class Layer(GradientCheckpointingLayer):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout, self.passes = nn.Linear(8, 8), nn.Dropout(0.5), 0
        self.gradient_checkpointing = True
        self._gradient_checkpointing_func = lambda *args: torch.utils.checkpoint.checkpoint(*args, use_reentrant=False)

    def forward(self, x):
        self.passes += 1
        return F.dropout(self.dropout(self.linear(x)), 0.5, self.training).square()


def test_a_checkpointed_layer_has_no_dropout_when_it_runs_again_after_the_block():
    layer, x = Layer(), torch.randn(4, 8)
    expected = torch.autograd.grad(layer.linear(x).square().sum(), layer.linear.weight)
    with without_dropout(layer):
        loss = layer(x).sum()

    torch.testing.assert_close(torch.autograd.grad(loss, layer.linear.weight), expected)
    assert layer.passes == 2 and layer.training and layer.dropout.training


def test_a_probe_leaves_the_random_state_and_the_next_passs_gradient_alone():
    layer, x, state = nn.Linear(4, 4), torch.ones(2, 4), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        with probing(layer, x.device):
            layer(torch.rand(2, 4))
        layer(x).sum().backward()

    assert torch.equal(torch.get_rng_state(), state)
    assert layer.weight.grad.eq(2).all()
