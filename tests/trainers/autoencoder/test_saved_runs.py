import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from transformers import AutoModel, ViTImageProcessorPil

from trainersmith import losses, models
from trainersmith.errors import CheckpointError, DataError, SettingError

import tiny
from tiny_autoencoders import Bare, trainer_for

BYTES = np.random.default_rng(0).integers(0, 256, (7, 16, 16, 3), dtype=np.uint8)
PICTURES = [Image.fromarray(pixels) for pixels in BYTES]
FRAME = pd.DataFrame({"x10": np.arange(9.0) * 100, "x2": np.arange(9.0) % 4, "kind": list("abaababba")})
SAVING = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 0.01}


def ready_made(shape, kind="Autoencoder"):
    torch.manual_seed(0)
    return getattr(models, kind)(getattr(models, f"{kind}Config")(input_shape=shape, hidden_sizes=(), latent_size=2))


@pytest.mark.parametrize("folder", ["saved", "out/checkpoint-1"])
def test_a_model_reloads_with_its_sigmoid_and_its_image_size(folder):
    model, settings = ready_made((1, 8, 8), "VariationalAutoencoder"), SAVING | {"image_size": 8}
    trainer = trainer_for(model, PICTURES, loss=losses.BCE() + losses.KL(), settings=settings)
    trainer.train()
    trainer.save_model("saved")
    reloaded, latents = AutoModel.from_pretrained(folder), torch.randn(3, 2)
    torch.testing.assert_close(reloaded.decode(latents), model.decoder(latents).sigmoid())
    torch.testing.assert_close(trainer_for(reloaded).reconstruct(PICTURES), trainer.reconstruct(PICTURES))


def test_any_module_reloads_with_its_activation_processor_and_range():
    processor = ViTImageProcessorPil(size={"height": 4, "width": 4}, do_normalize=False)
    settings = {"pixel_range": [0, 2], "learning_rate": 0.01}
    trainer = trainer_for(Bare(3), PICTURES, loss=losses.BCE(), processing_class=processor, settings=settings)
    trainer.train()
    trainer.save_model("saved")
    (reloaded := trainer_for(Bare(3))).load_model("saved")
    inputs = processor(PICTURES, return_tensors="pt").pixel_values
    expected = trainer.model(inputs).sigmoid()
    torch.testing.assert_close(reloaded.reconstruct(PICTURES), expected)
    psnr = 10 * np.log10(4 / F.mse_loss(expected, inputs).item())
    assert reloaded.evaluate(PICTURES)["eval_psnr"] == pytest.approx(psnr, rel=1e-4)


@pytest.mark.parametrize("folder", ["saved", "out/checkpoint-1"])
def test_a_table_reloads_with_its_columns_scaling_and_threshold(folder):
    trainer, other = trainer_for(ready_made((4,)), FRAME, settings=SAVING), FRAME.assign(x2=FRAME.x2 * 2)
    trainer.train()
    trainer.save_model("saved")
    reloaded, expected = trainer_for(AutoModel.from_pretrained(folder), other), trainer.detect_anomalies(other)
    pd.testing.assert_frame_equal(reloaded.detect_anomalies(other[["kind", "x2", "x10"]]), expected)
    assert 0 < expected.is_anomaly.sum() < 9
    with pytest.raises(SettingError, match=r"trained on the columns \['x10', 'x2', 'kind'\]"):
        trainer_for(AutoModel.from_pretrained(folder), settings={"ignore_columns": ["x2"]}).evaluate(FRAME)


def test_another_trainer_of_the_same_model_scales_and_flags_as_the_one_that_trained_it():
    settings, other = {"learning_rate": 0.01}, FRAME.assign(x2=FRAME.x2 * 2)
    (trainer := trainer_for(model := ready_made((4,)), FRAME, settings=settings)).train()
    pd.testing.assert_frame_equal(trainer_for(model).detect_anomalies(other), trainer.detect_anomalies(other))


def test_a_moving_average_is_evaluated_and_saved_with_the_encoding_and_a_threshold_of_its_own():
    random, settings = np.random.default_rng(0), {"ema_decay": 0.99, "max_steps": 8, "learning_rate": 0.5, "rows": 99}
    train, new = (pd.DataFrame(random.normal(50, 9, (99, 2)), columns=["b", "a"]) for _ in range(2))
    settings |= {"false_alarm_rate": 0.1, "per_device_eval_batch_size": 99}
    (trainer := trainer_for(ready_made((2,)), train, settings=settings)).train()

    def flags(model):
        inputs = torch.tensor(((pd.concat([train, new]) - train.mean()) / train.std(ddof=0)).to_numpy()).float()
        held, scores = (model(inputs).logits - inputs).square().mean(1).split(99)
        return (scores > held.sort().values[89]).tolist()  # 90 = 100 × 0.9

    metrics = trainer.evaluate(new.assign(label=[0, *[1] * 98]))
    assert metrics["eval_recall"] == pytest.approx(np.mean(flags(trainer.ema_model)[1:]))
    trainer.save_model("saved")
    for folder, model in (("saved", trainer.model), ("saved/ema", trainer.ema_model)):
        assert trainer_for(AutoModel.from_pretrained(folder)).detect_anomalies(new).is_anomaly.tolist() == flags(model)
    assert trainer.detect_anomalies(new).is_anomaly.tolist() == flags(trainer.model)


def test_a_table_resumes_exactly_with_its_held_out_rows():
    frame, states = pd.concat([FRAME] * 8), []
    for checkpoint in (None, "out/checkpoint-2"):
        model, settings = ready_made((4,), "VariationalAutoencoder"), SAVING | {"max_steps": 4, "save_steps": 2}
        trainer = trainer_for(model, frame, eval_dataset=None, settings=settings)
        trainer.train(resume_from_checkpoint=checkpoint)
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_run_without_a_description_keeps_its_unscaled_meaning_and_its_kl_weight():
    model, rows = (
        ready_made((2,), "VariationalAutoencoder"),
        torch.tensor(FRAME[["x2", "x10"]].to_numpy().copy()).float() / 999,
    )
    frame, settings = pd.DataFrame(rows.numpy(), columns=["x2", "x10"])[["x10", "x2"]], {"learning_rate": 0.1}
    trainer_for(model).save_model("old")
    Path("old/autoencoder.json").unlink()
    trainer = trainer_for(AutoModel.from_pretrained("old"), frame, settings=settings)
    actual = tiny.trained_gradient(trainer)
    plain = trainer_for(model, rows, loss=losses.MSE(reduction="sum") + losses.KL(), settings=settings)
    tiny.assert_same_gradient(actual, tiny.trained_gradient(plain))
    with pytest.raises(DataError, match="'x2' has no value in row 0"):
        trainer.reconstruct(frame.assign(x2=np.nan))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 3}, "Upgrade"), ({"processor": "os:system"}, "damaged"), ({"table": [1]}, "damaged")],
)
def test_a_description_that_cant_be_read_is_named(change, message):
    trainer_for(nn.Linear(2, 2)).save_model("saved")
    file = Path("saved/autoencoder.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(CheckpointError, match=rf"autoencoder\.json.*{message}"):
        trainer_for(nn.Linear(2, 2)).load_model("saved")


@pytest.mark.parametrize("folder", ["saved", "out/checkpoint-1"])
def test_a_diffusers_model_and_its_processor_reload(folder):
    from diffusers import AutoencoderKL
    from diffusers.image_processor import VaeImageProcessor

    model = AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, latent_channels=2)
    trainer = trainer_for(model, PICTURES[:2], processing_class=VaeImageProcessor(), settings=SAVING)
    trainer.train()
    trainer.save_model("saved")
    inputs = torch.tensor(BYTES).permute(0, 3, 1, 2) / 127.5 - 1
    reloaded = trainer_for(AutoencoderKL.from_pretrained(folder))
    for rows in (PICTURES, BYTES / 255):
        torch.testing.assert_close(reloaded.reconstruct(rows), model(inputs).sample, atol=1e-4, rtol=1e-4)
    psnr = 10 * np.log10(4 / F.mse_loss(model(inputs).sample, inputs).item())
    assert reloaded.evaluate(PICTURES)["eval_psnr"] == pytest.approx(psnr, rel=1e-4)
