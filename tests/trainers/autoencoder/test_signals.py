import datasets
import numpy as np
import pytest
import torch
from torch import nn
from transformers import EncodecFeatureExtractor, Wav2Vec2FeatureExtractor, WhisperFeatureExtractor

from trainersmith import losses, models
from trainersmith.errors import DataError

import tiny
from tiny_autoencoders import trainer_for

SIGNALS = [torch.randn(2, length, generator=torch.Generator().manual_seed(length)) for length in (9, 2, 16, 5, 1)]


def conv1d(kind="Autoencoder", channels=2, **settings):
    torch.manual_seed(0)
    sizes = {"input_shape": (channels, 12), "body": "conv1d", "hidden_sizes": (4, 4), "latent_size": 3}
    return getattr(models, kind)(getattr(models, f"{kind}Config")(**sizes | settings))


def joined(model, name):
    """An output of each signal alone, without any padding."""
    return torch.cat([model(signal[None])[name].flatten() for signal in SIGNALS])


def mse(model):
    return (joined(model, "logits") - torch.cat([signal.flatten() for signal in SIGNALS])).square().mean()


def with_codebook(model):
    latent, quantized = joined(model, "latent"), joined(model, "quantized")
    return (
        mse(model) + (quantized - latent.detach()).square().mean() + (latent - quantized.detach()).square().mean() / 4
    )


def kl(model):
    mean, logvar = joined(model, "mean"), joined(model, "logvar")
    return 0.5 * (mean**2 + logvar.exp() - 1 - logvar).sum() / len(SIGNALS)


@pytest.mark.parametrize(("rows", "accumulation"), [(5, 1), (2, 3)])
@pytest.mark.parametrize(
    ("kind", "settings", "loss", "objective"),
    [
        ("Autoencoder", {}, None, mse),
        ("SparseAutoencoder", {"k": 2}, None, mse),
        ("VectorQuantizedAutoencoder", {}, None, with_codebook),
        ("VariationalAutoencoder", {}, 0 * losses.MSE() + losses.KL(), kl),
    ],
)
def test_padding_counts_for_nothing_in_any_split(rows, accumulation, kind, settings, loss, objective):
    model = conv1d(kind, **settings)
    run = {"rows": rows, "accumulation": accumulation, "per_device_eval_batch_size": rows}
    trainer, expected = trainer_for(model, SIGNALS, loss=loss, settings=run), tiny.gradient_of(objective, model)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(objective(model).item(), rel=1e-5)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_signals_come_back_at_their_own_lengths():
    model = conv1d()
    trainer, alone = trainer_for(model), [model(signal[None]).logits[0].detach() for signal in SIGNALS]
    torch.testing.assert_close(trainer.reconstruct(SIGNALS), alone)
    torch.testing.assert_close(trainer.encode(SIGNALS), [model.encode(signal[None])[0] for signal in SIGNALS])
    errors = [(output - signal).square().mean() for output, signal in zip(alone, SIGNALS, strict=True)]
    torch.testing.assert_close(trainer.reconstruction_error(SIGNALS), torch.stack(errors))
    padded = nn.utils.rnn.pad_sequence([output.T for output in alone], batch_first=True, padding_value=-100)
    torch.testing.assert_close(torch.tensor(trainer.predict(SIGNALS).predictions), padded.mT)
    assert trainer_for(conv1d("VariationalAutoencoder")).sample(5).shape == (5, 2, 12)


@pytest.mark.parametrize("form", [list, lambda rows: datasets.Dataset.from_dict({"x": [row.tolist() for row in rows]})])
def test_rows_whose_second_axis_varies_are_signals_for_any_model(form):
    model = nn.Conv1d(2, 2, 3, padding=1)
    expected = torch.cat([(model(signal) - signal).flatten() for signal in SIGNALS]).square().mean().item()
    assert trainer_for(model, form(SIGNALS)).evaluate()["eval_mse"] == pytest.approx(expected, rel=1e-5)


def test_dropped_spans_run_along_time():
    seen, settings = [], {"noise": "patches", "noise_level": 0.5, "noise_patch_size": 2}
    model = conv1d()
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["inputs"] == 0), with_kwargs=True)
    trainer_for(model, settings=settings).evaluate(torch.ones(1, 2, 40))
    assert torch.equal(seen[0], seen[0][:, [0, 0], ::2].repeat_interleave(2, 2)) and 0.1 < seen[0].float().mean() < 0.9


@pytest.mark.parametrize(
    ("extractor", "channels", "lengths"),
    [
        (Wav2Vec2FeatureExtractor(), 1, [800, 1600]),
        (EncodecFeatureExtractor(sampling_rate=16000), 1, [800, 1600]),
        (WhisperFeatureExtractor(feature_size=8, chunk_length=1), 8, [5, 10]),
    ],
    ids=["wav2vec2", "encodec", "whisper"],
)
def test_an_audio_extractor_gives_signals_and_is_saved_with_the_model(extractor, channels, lengths):
    waves = [np.random.default_rng(0).normal(size=size).astype(np.float32) for size in (800, 1600)]
    rows, model = [{"audio": {"array": wave, "sampling_rate": 16000}} for wave in waves], conv1d(channels=channels)
    trainer_for(model, processing_class=extractor).save_model("saved")
    trainer = trainer_for(models.Autoencoder.from_pretrained("saved"))
    targets = trainer.predict(rows).label_ids
    for target, wave, length in zip(targets, waves, lengths, strict=True):
        features = extractor(wave, sampling_rate=16000, return_tensors="np")[extractor.model_input_names[0]]
        np.testing.assert_allclose(target[:, :length], features.reshape(channels, -1)[:, :length], atol=1e-5)
        assert (target[:, length:] == -100).all()
    with pytest.raises(DataError, match="row 1: it is sampled at 8000 Hz"):
        trainer.predict([rows[0], {"audio": {"array": waves[0], "sampling_rate": 8000}}])
