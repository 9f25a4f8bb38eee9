import logging
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import explained_variance_score
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torchmetrics import MeanSquaredError
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

from trainersmith import losses, models
from trainersmith.errors import ModelError

import tiny
from tiny_autoencoders import Bare, OwnLoss, Sequences, trainer_for

IMAGES = torch.rand(7, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def figures(metrics):
    return {name: value for name, value in metrics.items() if "runtime" not in name and "second" not in name}


def vae(**settings):
    return models.VariationalAutoencoder(models.VariationalAutoencoderConfig(input_shape=(1, 8, 8), **settings))


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_built_in_metrics_match_the_libraries_at_any_batch_size(rows):
    model = Bare()
    output = model(IMAGES).detach()
    metrics = trainer_for(model, IMAGES, settings={"per_device_eval_batch_size": rows}).evaluate()
    expected = {
        "eval_mse": F.mse_loss(output, IMAGES),
        "eval_mae": F.l1_loss(output, IMAGES),
        "eval_explained_variance": explained_variance_score(
            IMAGES.flatten(1), output.flatten(1), multioutput="variance_weighted"
        ),
        "eval_psnr": peak_signal_noise_ratio(output, IMAGES, data_range=1.0),
        "eval_ssim": structural_similarity_index_measure(output, IMAGES, data_range=1.0),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx({k: float(v) for k, v in expected.items()}, 1e-4)


def test_explained_variance_survives_data_far_from_zero():
    rows, model = 1e4 + torch.randn(50, 3), nn.Linear(3, 3)
    model.load_state_dict({"weight": torch.eye(3) / 2, "bias": torch.full((3,), 5e3)})
    metrics = trainer_for(model, rows).evaluate()
    assert metrics["eval_explained_variance"] == pytest.approx(0.75, abs=1e-3)
    assert "eval_psnr" not in metrics and not list(Path().rglob("*.png"))


def test_sequence_metrics_and_predictions_leave_out_padding():
    model, sequences = Sequences(), [torch.randn(length, 3) for length in (2, 4, 1, 3)]
    alone = [model(x[None], torch.ones(1, len(x)))[0].detach() for x in sequences]
    result = trainer_for(model, metrics=MeanSquaredError()).predict(sequences)
    expected = F.mse_loss(torch.cat(alone), torch.cat(sequences)).item()
    assert [result.metrics[name] for name in ("test_mse", "test_mean_squared_error")] == pytest.approx([expected] * 2)
    padded = nn.utils.rnn.pad_sequence(alone, batch_first=True, padding_value=-100)
    torch.testing.assert_close(torch.tensor(result.predictions), padded)


class Both(Bare):
    def forward(self, x):
        return {"logits": super().forward(x), "reconstruction": super().forward(x).tanh()}


@pytest.mark.parametrize(
    ("model", "keywords", "activation"),
    [
        (Bare, {}, torch.clone),
        (Bare, {"loss": losses.BCE()}, torch.sigmoid),
        (OwnLoss, {}, torch.clone),
        (OwnLoss, {"settings": {"output_activation": "sigmoid"}}, torch.sigmoid),
        (Both, {"loss": losses.BCE()}, torch.tanh),
    ],
)
def test_everything_uses_the_reconstruction_on_the_datas_scale(model, keywords, activation):
    expected = activation(Bare()(IMAGES)).detach()
    trainer = trainer_for(model(), metrics=MeanSquaredError(), **keywords)
    result = trainer.predict(IMAGES)
    torch.testing.assert_close([torch.tensor(result.predictions), trainer.reconstruct(IMAGES)], [expected] * 2)
    mse = F.mse_loss(expected, IMAGES).item()
    assert [result.metrics[name] for name in ("test_mse", "test_mean_squared_error")] == pytest.approx([mse] * 2)


def test_bce_hidden_in_a_function_draws_a_warning_about_the_scale(caplog):
    bce = losses.BCE()
    with caplog.at_level(logging.WARNING):
        trainer_for(Bare(), IMAGES, loss=lambda outputs, batch: bce(outputs, batch)).evaluate()
    assert caplog.text.count("output_activation='sigmoid'") == 1


def test_images_beyond_black_and_white_need_a_pixel_range(caplog):
    model, images = Bare(), 2 * IMAGES - 1
    psnr = trainer_for(model, images, settings={"pixel_range": [-1, 1]}).evaluate()["eval_psnr"]
    assert psnr == pytest.approx(peak_signal_noise_ratio(model(images), images, data_range=2.0).item(), rel=1e-4)
    assert "pixel_range" not in caplog.text
    trainer_for(model, images).evaluate()
    assert caplog.text.count("pixel_range") == 1


def test_compute_metrics_gets_the_inputs_of_a_plain_module_on_request():
    settings, seen = {"include_for_metrics": ["inputs"]}, []
    trainer_for(Bare(), IMAGES, settings=settings, compute_metrics=lambda p: seen.append(p.inputs) or {}).evaluate()
    np.testing.assert_array_equal(seen[0], IMAGES)


def test_a_half_precision_model_is_measured_against_the_exact_target():
    expected = F.mse_loss(Bare().bfloat16()(IMAGES.bfloat16()).float(), IMAGES).item()
    metrics = trainer_for(Bare(), IMAGES, settings={"bf16_full_eval": True}).evaluate()
    assert metrics["eval_mse"] == pytest.approx(expected, rel=1e-5)


def test_evaluation_repeats_itself_and_leaves_the_random_stream_alone():
    trainer = trainer_for(vae(), IMAGES, settings={"noise": "gaussian"})
    first = trainer.evaluate()
    state = torch.manual_seed(5).get_state()
    assert figures(trainer.evaluate()) == figures(first)
    assert torch.equal(torch.get_rng_state(), state)


def test_evaluating_during_training_changes_no_weight():
    weights = []
    for strategy in ("no", "steps"):
        torch.manual_seed(0)
        settings = {"rows": 2, "max_steps": 5, "learning_rate": 0.01, "eval_strategy": strategy}
        weights.append(tiny.trained_gradient(trainer_for(vae(), IMAGES, settings=settings)))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_negative_elbo_ignores_beta_and_free_bits():
    class Fixed(Bare):
        def forward(self, x):
            mean = x.flatten(1)[:, :3] * torch.tensor([3.0, 2.0, 0.01])
            return {"logits": super().forward(x), "mean": mean, "logvar": -mean}

    outputs = Fixed()(IMAGES)
    kl = kl_divergence(Normal(outputs["mean"], (outputs["logvar"] / 2).exp()), Normal(0, 1)).sum()
    expected = (F.binary_cross_entropy_with_logits(outputs["logits"], IMAGES, reduction="sum") + kl) / 7
    metrics = trainer_for(Fixed(), IMAGES, loss=losses.BCE() + losses.KL(beta=4, free_bits=1)).evaluate()
    assert metrics["eval_negative_elbo"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["eval_active_units"] == 2


def test_importance_sampled_nll_finds_the_exact_likelihood_of_a_linear_model():
    config = models.VariationalAutoencoderConfig(input_shape=(3,), hidden_sizes=(), latent_size=2)
    model, rows = models.VariationalAutoencoder(config), torch.randn(8, 3)
    weight, bias = model.decoder[0].weight, model.decoder[0].bias
    exact = -MultivariateNormal(bias, weight @ weight.T + torch.eye(3) / 2).log_prob(rows).mean().item()
    metrics = trainer_for(model, rows, settings={"nll_samples": 1000, "per_device_eval_batch_size": 8}).evaluate()
    assert metrics["eval_nll"] == pytest.approx(exact, abs=0.06)
    assert metrics["eval_negative_elbo"] > exact + 0.2


def test_nll_of_a_model_without_a_posterior_is_refused():
    with pytest.raises(ModelError, match="nll_samples"):
        trainer_for(Bare(), IMAGES, settings={"nll_samples": 2}).evaluate()


def test_codebook_perplexity_and_use_span_the_whole_set():
    config = models.VectorQuantizedAutoencoderConfig(input_shape=(1, 8, 8), codebook_size=40, latent_size=4)
    model = models.VectorQuantizedAutoencoder(config)
    _, counts = np.unique(model(IMAGES).codes, return_counts=True)
    metrics, shares = trainer_for(model, IMAGES).evaluate(), counts / counts.sum()
    assert metrics["eval_codebook_perplexity"] == pytest.approx(np.exp(-(shares * np.log(shares)).sum()))
    assert metrics["eval_codebook_use"] == pytest.approx(len(counts) / 40)


@pytest.mark.parametrize("is_codebook", [False, True])
def test_an_embedding_is_a_codebook_only_if_the_codes_index_it(is_codebook):
    class Coded(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 2)

        def forward(self, x):
            codes = (x[:, 0] > 0).long()
            quantized = self.table(codes) if is_codebook else x.round()
            return {"logits": quantized + self.table.weight[0], "quantized": quantized, "codes": codes}

    metrics = trainer_for(Coded(), torch.tensor([[3.0, 9.0], [-4.0, 9.0]])).evaluate()
    assert metrics.get("eval_codebook_use") == (0.4 if is_codebook else None)


def test_l0_and_dead_share_span_the_whole_set():
    model = models.SparseAutoencoder(models.SparseAutoencoderConfig(input_shape=(5,), latent_size=20, k=9))
    rows = torch.randn(4, 5)
    fired, metrics = model(rows).latent.detach().numpy() != 0, trainer_for(model, rows).evaluate()
    assert metrics["eval_l0"] == pytest.approx(fired.sum(1).mean())
    assert 0 < metrics["eval_dead_latent_share"] == pytest.approx(1 - fired.any(0).mean())


def test_the_picture_shows_inputs_reconstructions_and_targets():
    trainer = trainer_for(Bare(), IMAGES, settings={"num_pictured": 5}, loss=losses.BCE(), noise=lambda x: 1 - x)
    trainer.evaluate()
    grid = np.asarray(Image.open("out/reconstructions-eval-0.png"))[..., 0] / 255
    assert grid.shape == (4 + 3 * 68, 84 + 5 * 68)
    for line, images in enumerate([1 - IMAGES, Bare()(1 - IMAGES).sigmoid().detach(), IMAGES]):
        last_tile = grid[4 + 68 * line :, 84 + 68 * 4 :][:64:8, :64:8]
        np.testing.assert_allclose(last_tile, images[4, 0], atol=0.6 / 255)


def test_each_evaluation_saves_a_picture_and_sends_it_to_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"max_steps": 2, "eval_strategy": "steps", "report_to": "tensorboard"}
    trainer = trainer_for(Bare(), IMAGES, settings=settings, eval_dataset={"a": IMAGES, "b": IMAGES[:2]})
    trainer.train()
    trainer.predict(IMAGES)
    trainer.log({"note": 1.0})
    names = {f"reconstructions-eval_{name}-{step}.png" for name in "ab" for step in (1, 2)}
    assert {path.name for path in Path("out").glob("*.png")} == names
    events = EventAccumulator(str(next(Path("out").rglob("events.*")).parent)).Reload()
    assert [event.step for event in events.Images("eval_b/reconstructions")] == [1, 2]


def test_evaluation_keeps_no_earlier_batch_alive():
    class Watched(Bare):
        def forward(self, x):
            alive.append(sum(reference() is not None for reference in storages))
            output = super().forward(x)
            storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in (x, output))
            return output

    storages, alive = [], []
    trainer_for(Watched(), torch.rand(60, 1, 8, 8), metrics=MeanSquaredError()).evaluate()
    assert len(alive) >= 20 and max(alive) <= 2
