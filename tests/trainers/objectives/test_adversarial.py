import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainersmith as ts
from trainersmith.errors import LossError, SettingError
from trainersmith.losses import L1, Adversarial

import objectives
from objectives import ADAM, SPLITS, Network, adam, assert_close, assert_identical, rows, whole

DATA = whole(rows())["x"]


def critic(*middle):
    torch.manual_seed(3)
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 2))


def trainer(model, loss, split=(8, 1), data=DATA, **settings):
    args = objectives.arguments(split, ts.AutoencoderArguments, **ADAM | {"max_steps": 4} | settings)
    return ts.AutoencoderTrainer(model, args, train_dataset=data, eval_dataset=data, loss=loss)


def trained(discriminator, split=(8, 1), model=None, resume=None, settings=None, **options):
    run = trainer(model or Network(), L1() + 0.5 * Adversarial(discriminator, **options), split, **settings or {})
    run.train(resume_from_checkpoint=resume)
    return run


def two_optimizers(form="hinge", start_step=0, adaptive_weight=False, layer=-1, limit=torch.inf, rate=0.05):
    """The loop that one would write by hand. It returns both networks, and the logs."""
    model, discriminator, logs = Network(), critic(), []
    for_model, for_discriminator = adam(model.parameters()), adam(discriminator.parameters(), rate)
    for step in range(4):
        fake = model(DATA)
        error = (fake - DATA).abs().mean()
        fooling = -discriminator(fake).mean() if form == "hinge" else -discriminator(fake).sigmoid().log().mean()
        weight = 0.5 * (step >= start_step)
        if adaptive_weight:
            last = model.layers[layer].weight
            first, second = (torch.autograd.grad(each, last, retain_graph=True)[0].norm() for each in (error, fooling))
            weight *= (first / (second + 1e-4)).item()
        for_model.zero_grad()
        (error + weight * fooling).backward()
        nn.utils.clip_grad_norm_(model.parameters(), limit)
        for_model.step()

        real, made = discriminator(DATA), discriminator(fake.detach())
        if form == "hinge":
            telling = ((1 - real).clamp(min=0).mean() + (1 + made).clamp(min=0).mean()) / 2
        else:
            labels = torch.cat([torch.ones_like(real), torch.zeros_like(made)])
            telling = F.binary_cross_entropy_with_logits(torch.cat([real, made]), labels)
        if step >= start_step:
            for_discriminator.zero_grad()
            telling.backward()
            nn.utils.clip_grad_norm_(discriminator.parameters(), limit)
            for_discriminator.step()
        logs += [each.item() for each in (error + weight * fooling, fooling, telling)]
    return (model, discriminator), logs


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "options", [{}, {"form": "non_saturating", "adaptive_weight": True}, {"start_step": 2, "adaptive_weight": True}]
)
def test_it_trains_as_a_loop_with_two_optimizers_does(split, options):
    settings = {"max_grad_norm": 0.1, "loss_learning_rate": 0.2}
    run = trained(discriminator := critic(), split, settings=settings, **options)
    expected, logs = two_optimizers(limit=0.1, rate=0.2, **options)
    assert_close((run.model, discriminator), expected)
    logged = [
        log[name] for log in run.state.log_history[:4] for name in ("loss", "adversarial_loss", "discriminator_loss")
    ]
    assert logged == pytest.approx(logs, rel=1e-3, abs=1e-5)


def test_the_last_layer_can_be_named():
    run = trained(discriminator := critic(), (3, 3), adaptive_weight=True, last_layer="layers.0")
    assert_close((run.model, discriminator), two_optimizers(adaptive_weight=True, layer=0)[0])
    with pytest.raises(SettingError, match=r"\['layers.0', 'layers.2'\]"):
        trained(critic(), adaptive_weight=True, last_layer="decoder")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_finds_the_same_weight(precision):
    loss = L1() + 0.5 * Adversarial(discriminator := critic(), adaptive_weight=True)
    run = trainer(Network(), loss, (3, 3), bf16=precision == "bf16")
    (objectives.with_loss_scaling(run, 256.0) if precision == "fp16" else run).train()
    expected = objectives.state(*two_optimizers(adaptive_weight=True)[0])
    torch.testing.assert_close(objectives.state(run.model, discriminator), expected, rtol=0, atol=0.01)


def test_a_resumed_run_ends_with_the_same_bits():
    def run(resume=None, **settings):
        discriminator = critic(nn.BatchNorm1d(6), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)))
        model = Network(nn.Dropout(0.3))
        trained(discriminator, (2, 2), model, resume, settings, start_step=1, adaptive_weight=True)
        return model, discriminator

    expected = run(save_strategy="steps", save_steps=1)
    for step in 1, 3:
        assert_identical(run(f"out/checkpoint-{step}"), expected)


def test_a_discriminator_whose_gradient_is_not_finite_skips_both_sides():
    discriminator = critic()
    discriminator[0].weight.register_hook(lambda gradient: gradient * torch.inf)
    run = trained(discriminator, settings={"max_steps": 1})
    assert_identical((run.model, discriminator), (Network(), critic()))


@pytest.mark.parametrize("adaptive_weight", [False, True])
def test_eval_loss_leaves_out_the_discriminators_loss_and_a_weight_that_needs_gradients(adaptive_weight):
    figures = trainer(Network(), L1() + 0.5 * Adversarial(critic(), adaptive_weight=adaptive_weight)).evaluate()
    fake = Network()(DATA)
    error, fooling = (fake - DATA).abs().mean().item(), -critic()(fake).mean().item()
    assert figures["eval_loss"] == pytest.approx(error if adaptive_weight else error + 0.5 * fooling, rel=1e-5)
    assert figures["eval_adversarial_loss"] == pytest.approx(fooling, rel=1e-5)
    assert figures["eval_discriminator_loss"] > 0


def test_the_adaptive_weight_is_refused_where_the_last_layers_gradient_is_out_of_reach():
    class Reentrant(Network):
        def forward(self, x):
            return checkpoint(self.layers, x.clone().requires_grad_(), use_reentrant=True)

    with pytest.raises(SettingError, match="use_reentrant=False"):
        trained(critic(), model=Reentrant(), adaptive_weight=True, last_layer="layers.2")


def test_the_adaptive_weight_is_refused_for_a_compiled_model():
    with pytest.raises(SettingError, match="Unset torch_compile"):
        trainer(Network(), L1() + Adversarial(critic(), adaptive_weight=True), torch_compile=True)


def test_mistakes_are_named(caplog):
    with pytest.raises(LossError, match="there are none"):
        trainer(Network(), Adversarial(critic(), adaptive_weight=True)).train()
    with pytest.raises(SettingError, match="non_saturating"):
        Adversarial(critic(), form="wasserstein")
    hidden = Adversarial(critic(), start_step=100)
    trainer(Network(), L1() + (lambda outputs, batch: hidden(outputs, batch)), max_steps=1).train()
    assert "neither trained nor saved" in caplog.text
