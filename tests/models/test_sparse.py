"""The ways in which a sparse autoencoder's latents fire, against the papers' formulas."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from trainersmith import losses, models
from trainersmith.errors import ModelError, SettingError

import tiny
from tiny_autoencoders import trainer_for

INPUTS = torch.randn(256, 6, generator=torch.Generator().manual_seed(0))


def sae(activation, **settings):
    torch.manual_seed(0)
    config = {"input_shape": (6,), "latent_size": 48, "k": 3, "activation": activation, "input_scale": 1.0} | settings
    return models.SparseAutoencoder(models.SparseAutoencoderConfig(**config))


def decoded(model, latents):
    return latents @ F.normalize(model.decoder[0].weight, dim=0).T + model.decoder[0].bias


def cutoff(values):
    return values.flatten().sort(descending=True).values[3 * len(values) - 1]


def test_batch_top_k_keeps_the_largest_of_each_micro_batch_and_infers_with_their_running_cutoff():
    def objective(model):
        values = model.encoder(INPUTS[:16]).relu()
        latents = torch.cat([half * (half >= cutoff(half)) for half in values.split(8)])
        return (decoded(model, latents) - INPUTS[:16]).square().mean()

    settings = {"rows": 8, "accumulation": 2, "train_sampling_strategy": "sequential"}
    trainer = trainer_for(model := sae("batch_top_k"), INPUTS[:16], settings=settings)
    first, second = (cutoff(half) for half in model.encoder(INPUTS[:16]).detach().split(8))
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), tiny.gradient_of(objective, sae("batch_top_k")))

    trainer.save_model("saved")
    values = model.encoder(INPUTS).detach()
    expected = values * (values > 0.9 * first + 0.1 * second)
    torch.testing.assert_close(trainer.encode(INPUTS[:9]), expected[:9])
    torch.testing.assert_close(models.SparseAutoencoder.from_pretrained("saved").encode(INPUTS), expected)


def test_padding_takes_no_share_of_a_batchs_latents():
    padded = torch.cat([INPUTS[:8].reshape(2, 4, 6), torch.zeros(2, 5, 6)], dim=1)
    latents = sae("batch_top_k").encode(padded)
    torch.testing.assert_close(latents[:, :4].flatten(0, 1), sae("batch_top_k").encode(INPUTS[:8]))
    assert latents.count_nonzero() == 24


@pytest.mark.parametrize(("rows", "accumulation"), [(64, 1), (5, 13)])
def test_jump_relu_has_the_straight_through_gradient_in_any_split(rows, accumulation):
    model, inputs = sae("jump_relu", bandwidth=0.4), INPUTS[:64]
    values, threshold = model.encoder(inputs).relu(), model.activation.log_threshold.exp().detach()
    fired, kernel = values > threshold, ((values - threshold).abs() < 0.2) / 0.4
    (latents := values * fired).retain_grad()
    by_count = 2 * (fired.sum(1, keepdim=True) / 3 - 1) / 3 / 64 * kernel
    ((decoded(model, latents) - inputs).square().mean() + (by_count * values).sum()).backward()
    expected = {name: each.grad for name, each in model.named_parameters()}
    expected["activation.log_threshold"] = -(latents.grad * threshold * kernel + by_count).sum(0) * threshold

    settings, loss = {"rows": rows, "accumulation": accumulation}, losses.MSE() + losses.TargetL0(3)
    trainer = trainer_for(sae("jump_relu", bandwidth=0.4), inputs, settings=settings, loss=loss)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@pytest.mark.parametrize("activation", ["batch_top_k", "jump_relu"])
def test_about_k_latents_fire_after_training_on_inputs_of_any_size(activation):
    settings = {"rows": 64, "max_steps": 60, "optim": "adamw_torch", "learning_rate": 0.02, "logging_steps": 99}
    settings |= {"per_device_eval_batch_size": 256, "lr_scheduler_type": "linear"}
    (trainer := trainer_for(sae(activation, input_scale=None), 300 + 50 * INPUTS, settings=settings)).train()
    metrics = trainer.evaluate()
    assert metrics["eval_l0"] == pytest.approx(3, abs=0.5) and metrics["eval_explained_variance"] > 0.8


def test_an_iterator_trains_on_the_rows_that_the_scale_was_measured_on():
    inputs = (INPUTS - INPUTS.mean(0)) / INPUTS.var(0, correction=0).mean().sqrt()
    settings = {"rows": 256, "per_device_eval_batch_size": 256}
    trainer = trainer_for(sae("jump_relu", input_scale=None), iter(5 * inputs), eval_dataset=None, settings=settings)
    expected = tiny.trained_gradient(trainer_for(sae("jump_relu"), inputs, settings=settings))
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_a_wrapper_that_hides_the_count_of_a_jump_relu_is_refused():
    class Bare(nn.Sequential):
        def forward(self, x):
            return self[0](x).logits

    with pytest.raises(ModelError, match="needs an output named 'l0'"):
        trainer_for(Bare(sae("jump_relu")), INPUTS).train()


@pytest.mark.parametrize("activation", ["top_k", "batch_top_k"])
def test_leaving_out_the_products_with_zeros_changes_no_output_or_gradient(activation):
    def run(is_hooked):
        model = sae(activation, dead_k=2, dead_after_steps=1, input_scale=0.5, input_mean=[1.0] * 6)
        model.idle_steps[::3], calls, inputs = 1, [], INPUTS.clone().requires_grad_()
        if is_hooked:
            model.decoder.register_forward_hook(lambda *_: calls.append(None))
        with torch.profiler.profile() as profile:
            outputs = model(inputs)
        (
            outputs.logits.sin().sum() + outputs.latent.square().sum() + outputs.dead_reconstruction.cos().sum()
        ).backward()
        assert any("embedding_bag" in event.name for event in profile.events()) != is_hooked == bool(calls)
        return dict(outputs), [each.grad for each in (inputs, *model.parameters())]

    torch.testing.assert_close(run(False), run(True), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{"activation": "relu"}, {"bandwidth": 0}, {"input_mean": [0.0]}])
def test_a_bad_config_is_named(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        sae(**{"activation": "top_k"} | settings)
