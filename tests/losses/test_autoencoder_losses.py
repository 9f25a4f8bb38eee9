import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch import nn
from torch.distributions import Bernoulli, Normal, kl_divergence

from trainersmith import AutoencoderTrainer, losses
from trainersmith.errors import LossError, ModelError, SettingError

import tiny

ROWS = 6


class Everything(nn.Module):
    """Returns every output that a ready-made loss reads, with no random draw."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(64, 6), nn.Sequential(nn.Linear(3, 64), nn.Unflatten(1, (1, 8, 8)))
        self.entry, self.revived = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(1, 8, 8))

    def forward(self, x):
        mean, logvar = self.encoder(4 * x.flatten(1) - 2).chunk(2, dim=1)
        return {
            "logits": self.decoder(mean),
            "mean": mean,
            "logvar": logvar,
            "latent": mean,
            "quantized": self.entry.expand_as(mean),
            "dead": torch.tensor([False, True, False]),
            "dead_reconstruction": self.revived.expand_as(x),
        }


def kl(o):
    return kl_divergence(Normal(o.mean, (o.logvar / 2).exp()), Normal(0, 1))


def bce(logits, x):
    return -Bernoulli(logits=logits, validate_args=False).log_prob(x)


def huber(error, delta):
    return torch.where(error.abs() < delta, error**2 / 2, delta * (error.abs() - delta / 2))


def ssim(a, b):
    window = torch.exp(-(torch.arange(-5.0, 6) ** 2) / (2 * 1.5**2))
    window = torch.outer(window, window) / window.sum() ** 2

    def local(x):
        return (nn.functional.pad(x, (5, 5, 5, 5), "reflect").unfold(2, 11, 1).unfold(3, 11, 1) * window).sum((-1, -2))

    ma, mb = local(a), local(b)
    spread, shared = local(a * a) - ma**2 + local(b * b) - mb**2, local(a * b) - ma * mb
    return ((2 * ma * mb + 1e-4) * (2 * shared + 9e-4) / ((ma**2 + mb**2 + 1e-4) * (spread + 9e-4))).mean()


FORMULAS = {
    "mse": (losses.MSE(), lambda o, x: ((o.logits - x) ** 2).mean()),
    "mse_sum": (losses.MSE(reduction="sum"), lambda o, x: ((o.logits - x) ** 2).sum() / ROWS),
    "l1": (losses.L1(), lambda o, x: (o.logits - x).abs().mean()),
    "l1_sum": (losses.L1(reduction="sum"), lambda o, x: (o.logits - x).abs().sum() / ROWS),
    "huber": (losses.Huber(0.4), lambda o, x: huber(o.logits - x, 0.4).mean()),
    "huber_sum": (losses.Huber(reduction="sum"), lambda o, x: huber(o.logits - x, 1).sum() / ROWS),
    "bce": (losses.BCE(), lambda o, x: bce(o.logits, x).sum() / ROWS),
    "bce_mean": (losses.BCE(reduction="mean"), lambda o, x: bce(o.logits, x).mean()),
    "kl": (losses.KL(beta=3), lambda o, x: 3 * kl(o).sum() / ROWS),
    "kl_mean": (losses.KL(reduction="mean"), lambda o, x: kl(o).mean()),
    "free_bits": (losses.KL(free_bits=0.2), lambda o, x: torch.where(kl(o) > 0.2, kl(o), 0.2).sum() / ROWS),
    "elbo": (losses.BCE() + losses.KL(), lambda o, x: (bce(o.logits, x).sum() + kl(o).sum()) / ROWS),
    "ssim": (losses.SSIM(), lambda o, x: 1 - ssim(o.logits, x)),
    "ssim_sees_the_sigmoid": (
        losses.SSIM() + losses.BCE(reduction="mean"),
        lambda o, x: 1 - ssim(o.logits.sigmoid(), x) + bce(o.logits, x).mean(),
    ),
    "codebook": (losses.Codebook(), lambda o, x: ((o.quantized - o.latent.detach()) ** 2).mean()),
    "commitment": (losses.Commitment(), lambda o, x: 0.25 * ((o.quantized.detach() - o.latent) ** 2).mean()),
    "sparsity": (0.1 * losses.L1Sparsity(), lambda o, x: 0.1 * o.latent.abs().sum() / ROWS),
    "dead": (losses.DeadLatents(), lambda o, x: ((x - o.logits.detach() - o.dead_reconstruction) ** 2).mean() / 32),
}


@pytest.fixture
def images():
    return torch.rand(ROWS, 1, 8, 8)


def check_against(loss, formula, images, rows=4, accumulation=2):
    model = Everything()

    def objective(model):
        return formula(SimpleNamespace(**model(images)), images)

    value, expected = objective(model).item(), tiny.gradient_of(objective, model)
    args = tiny.arguments(rows=rows, accumulation=accumulation, train_sampling_strategy="sequential")
    trainer = AutoencoderTrainer(model, args, train_dataset=images, loss=loss)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(value, rel=1e-4)


@pytest.mark.parametrize("name", FORMULAS)
def test_value_and_gradient_follow_the_formula_on_uneven_micro_batches(name, images):
    check_against(*FORMULAS[name], images)


def test_the_reference_ssim_agrees_with_scipy(images):
    a, b = images[0, 0].double().numpy(), images[1, 0].double().numpy()
    ma, mb, aa, bb, ab = (gaussian_filter(x, 1.5, mode="mirror", radius=5) for x in (a, b, a * a, b * b, a * b))
    upper = (2 * ma * mb + 1e-4) * (2 * (ab - ma * mb) + 9e-4)
    expected = np.mean(upper / ((ma**2 + mb**2 + 1e-4) * (aa - ma**2 + bb - mb**2 + 9e-4)))
    assert ssim(images[:1], images[1:2]).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("layers", [(), ("0", "3")])
def test_feature_loss_compares_the_features_of_a_frozen_network(images, layers):
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Conv2d(2, 2, 3))
    loss = losses.FeatureLoss(network, layers)

    def formula(o, x):
        parts = [network[:1], network] if layers else [network]
        return sum(((part(o.logits) - part(x)) ** 2).mean() for part in parts)

    check_against(loss, formula, images)
    assert not network.training and all(p.grad is None for p in network.parameters())


@pytest.fixture
def fixed_draws(monkeypatch):
    """Standard normal draws that the formula can read too."""
    draws = torch.randn(3, ROWS, 3)
    remaining = iter(draws)
    monkeypatch.setattr(torch, "randn_like", lambda _: next(remaining))
    return draws


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_importance_weighted_bound_follows_its_formula(images, fixed_draws, likelihood):
    model = Everything()

    def objective(model):
        o = SimpleNamespace(**model(images))
        posterior = Normal(o.mean, (o.logvar / 2).exp())
        z = o.mean + posterior.scale * fixed_draws
        decoded = torch.stack([model.decoder(each) for each in z])
        fit = -bce(decoded, images) if likelihood == "bernoulli" else Normal(decoded, 0.5**0.5).log_prob(images)
        weights = fit.sum((2, 3, 4)) + (Normal(0, 1).log_prob(z) - posterior.log_prob(z)).sum(2)
        return -weights.double().exp().mean(0).log().mean()

    value, expected = objective(model).item(), tiny.gradient_of(objective, model)
    args = tiny.arguments(train_sampling_strategy="sequential")
    trainer = AutoencoderTrainer(model, args, train_dataset=images, loss=losses.ImportanceWeighted(3, likelihood))
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(value, rel=1e-4)


@pytest.mark.parametrize("kernel", ["imq", "rbf"])
def test_mmd_is_the_unbiased_estimate(images, fixed_draws, kernel):
    def k(a, b):
        distance = ((a - b) ** 2).sum()
        return 6 / (6 + distance) if kernel == "imq" else (-distance / 6).exp()

    def formula(o, x):
        z, prior, pairs = o.latent, fixed_draws[0], [(i, j) for i in range(ROWS) for j in range(ROWS)]
        within = sum(k(z[i], z[j]) + k(prior[i], prior[j]) for i, j in pairs if i != j) / (ROWS * (ROWS - 1))
        return within - 2 * sum(k(z[i], prior[j]) for i, j in pairs) / ROWS**2

    check_against(losses.MMD(kernel), formula, images, rows=ROWS, accumulation=1)


def test_mmd_of_one_row_is_zero():
    assert losses.MMD()({"latent": torch.ones(1, 3)}, {})["mmd"].values == 0


def test_kl_warms_up_linearly_to_beta():
    term = losses.KL(beta=2, warmup_steps=4)({"mu": torch.ones(1, 2), "log_var": torch.zeros(1, 2)}, {})["kl"]
    assert [term.weight_at(SimpleNamespace(global_step=step)) for step in (0, 1, 4, 9)] == [0, 0.5, 2, 2]


def test_kl_takes_a_divergence_that_the_model_computed():
    assert losses.KL()({"kl": torch.tensor([1.0, 2.0])}, {})["kl"].values.tolist() == [1, 2]


@pytest.mark.parametrize("from_logits", [True, False])
def test_bce_reads_probabilities_from_a_reconstruction_or_on_request(images, from_logits):
    logits = torch.randn_like(images)
    outputs = {"reconstruction": logits.sigmoid()} if from_logits else logits.sigmoid()
    term = losses.BCE(from_logits)(outputs, {"target": images})["bce"]
    torch.testing.assert_close(term.values, bce(logits, images).sum((1, 2, 3)))


def test_bce_refuses_values_outside_the_unit_range(images):
    with pytest.raises(LossError, match=r"target in \[0, 1\].*use MSE"):
        losses.BCE()(images, {"target": 255 * images})
    with pytest.raises(LossError, match=r"reconstruction in \[0, 1\].*logits"):
        losses.BCE()({"reconstruction": images - 1}, {"target": images})


def test_half_precision_outputs_are_summed_in_single():
    term = losses.BCE()(torch.zeros(1, 200_000, dtype=torch.float16), {"target": torch.ones(1, 200_000)})["bce"]
    assert term.values.item() == pytest.approx(200_000 * math.log(2), rel=1e-5)


@pytest.mark.parametrize("loss", [losses.MSE(), losses.L1(), losses.Huber(), losses.BCE(), losses.SSIM()])
def test_a_shape_that_would_broadcast_is_an_error(loss, images):
    with pytest.raises(ModelError, match=r"\(6, 8, 8\), but the target has \(6, 1, 8, 8\)"):
        loss(images[:, 0], {"target": images})


def test_a_missing_output_is_named():
    with pytest.raises(ModelError, match=r"KL needs an output named 'mean' or 'mu'.*\['logits'\]"):
        losses.KL()({"logits": torch.ones(2, 2)}, {})


@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        (losses.MSE, {"reduction": "none"}),
        (losses.Huber, {"delta": 0}),
        (losses.KL, {"beta": -1}),
        (losses.MMD, {"kernel": "linear"}),
        (losses.ImportanceWeighted, {"num_samples": 0}),
        (losses.FeatureLoss, {"layers": ["conv9"], "network": nn.Identity()}),
    ],
)
def test_a_bad_argument_is_named(loss, settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        loss(**settings)
