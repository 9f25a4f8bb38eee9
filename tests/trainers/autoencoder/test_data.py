import io

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset, default_collate
from transformers import ViTImageProcessorPil

from trainersmith import AutoencoderCollator, losses
from trainersmith.collators import autoencoder as collating
from trainersmith.errors import DataError, LossError, ModelError, SettingError

import tiny
from tiny_autoencoders import Bare, OwnLoss, Sequences, trainer_for

BYTES = np.random.default_rng(0).integers(0, 256, (7, 8, 8, 3), dtype=np.uint8)
IMAGES = torch.tensor(BYTES).permute(0, 3, 1, 2) / 255


def pil():
    return [Image.fromarray(pixels) for pixels in BYTES]


def table(**columns):
    return datasets.Dataset.from_dict({"image": pil(), "label": list(range(7)), "name": list("abcdefg")} | columns)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(pil())


FORMS = {
    "tensor": lambda: IMAGES,
    "bytes": lambda: BYTES,
    "channels_last_doubles": lambda: BYTES / 255,
    "tuples": lambda: TensorDataset(IMAGES, torch.arange(7)),
    "pil_tuples": lambda: [(image, "cat") for image in pil()],
    "pil": pil,
    "table": table,
    "torch_table": lambda: table().with_format("torch"),
    "table_of_lists": lambda: datasets.Dataset.from_dict({"pixels": IMAGES.tolist()}),
    "frame": lambda: pd.DataFrame({"image": pil(), "name": list("abcdefg")}),
    "frame_of_arrays": lambda: pd.DataFrame({"pixels": list(IMAGES.numpy())}),
    "stream": Stream,
    "iterable": lambda: dict(enumerate(pil())).values(),
    "table_stream": lambda: table().to_iterable_dataset(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_pixels_give_the_same_loss_and_gradient(form):
    model = Bare(3)
    expected = tiny.gradient_of(lambda model: (model(IMAGES) - IMAGES).square().mean(), model)
    trainer = trainer_for(model, FORMS[form](), settings={"rows": 4, "accumulation": 2})
    assert trainer.evaluate()["eval_loss"] == pytest.approx((model(IMAGES) - IMAGES).square().mean().item(), rel=1e-5)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@pytest.mark.parametrize(
    ("rows", "collator"),
    [
        (TensorDataset(IMAGES, torch.arange(7)), default_collate),
        ([{"image": image, "label": 0} for image in IMAGES], default_collate),
        (pil(), AutoencoderCollator()),
    ],
)
def test_a_users_collator_works(rows, collator):
    model = Bare(3)
    trainer = trainer_for(model, rows, data_collator=collator)
    assert trainer.evaluate()["eval_mse"] == pytest.approx((model(IMAGES) - IMAGES).square().mean().item(), rel=1e-5)
    expected = tiny.gradient_of(lambda model: (model(IMAGES) - IMAGES).square().mean(), model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@pytest.mark.parametrize("rows", [BYTES[..., 0], BYTES[..., 0] / 255, BYTES[..., 0].astype(np.uint16) * 257])
def test_grey_arrays_get_their_channel_axis(rows):
    torch.testing.assert_close(trainer_for(Bare()).reconstruct(rows), Bare()(IMAGES[:, :1]))


def test_images_get_the_channels_that_the_model_takes_in_any_batch():
    rows = [image.convert(mode) for image, mode in zip(pil(), ["L", "RGB", "P"], strict=False)]
    expected = torch.tensor(np.stack([image.convert("RGB") for image in rows])).permute(0, 3, 1, 2) / 255
    trainer = trainer_for(Bare(3), settings={"per_device_eval_batch_size": 1})
    torch.testing.assert_close(torch.tensor(trainer.predict(rows).label_ids), expected)


def test_a_palette_image_in_a_torch_formatted_table_keeps_its_colours():
    rows = datasets.Dataset.from_dict({"image": [pil()[0].convert("P")]}).with_format("torch")
    expected = np.asarray(pil()[0].convert("P").convert("RGB")).transpose(2, 0, 1) / 255
    np.testing.assert_allclose(trainer_for(Bare(3)).predict(rows).label_ids[0], expected, atol=1e-6)


def test_mixed_sizes_are_refused_with_the_row_named_or_resized_on_request():
    rows = table(image=[*pil()[:5], Image.new("RGB", (6, 4), "white"), pil()[6]])
    with pytest.raises(DataError, match=r"\(3, 4, 6\) in row 5\b.*image_size"):
        trainer_for(Bare(3), rows).evaluate()
    with pytest.raises(DataError, match=r"\(3, 4, 6\) in row 5\b.*image_size"):
        trainer_for(Bare(3), rows).train()
    targets = trainer_for(Bare(3), settings={"image_size": 8}).predict(rows).label_ids
    np.testing.assert_allclose(targets[4:6], np.stack([IMAGES[4], np.ones((3, 8, 8))]), atol=1e-6)


def test_a_truncated_file_is_named_by_its_row():
    file = io.BytesIO()
    pil()[0].save(file, "PNG")
    files = [{"bytes": file.getvalue()[: 90 if row == 4 else None], "path": None} for row in range(6)]
    rows = datasets.Dataset.from_dict({"image": files}, features=datasets.Features(image=datasets.Image()))
    with pytest.raises(DataError, match="'image' can't be read in row 4"):
        trainer_for(Bare(3), rows).train()


@pytest.mark.parametrize("form", ["table", "tensor", "processed"])
def test_a_processor_prepares_the_images_once_and_psnr_undoes_it(form):
    processor = ViTImageProcessorPil(do_resize=False, image_mean=[0.5, 0.4, 0.3], image_std=[0.25] * 3)
    model, inputs = Bare(3), (IMAGES - torch.tensor([0.5, 0.4, 0.3])[:, None, None]) / 0.25
    rows = [{"pixel_values": row} for row in inputs] if form == "processed" else FORMS[form]()
    metrics = trainer_for(model, rows, processing_class=processor).evaluate()
    mse = (model(inputs) - inputs).square().mean().item()
    assert metrics["eval_mse"] == pytest.approx(mse, rel=1e-4)
    assert metrics["eval_psnr"] == pytest.approx(-10 * np.log10(mse * 0.25**2), rel=1e-4)


class TwoInputs(Bare):
    def forward(self, left=None, right=None):
        return super().forward(right) if left is None else 0 * super().forward(left)


def test_an_ambiguous_forward_argument_is_listed_with_the_setting():
    with pytest.raises(ModelError, match=r"\['left', 'right'\].*`input_argument`"):
        trainer_for(TwoInputs(3), IMAGES).evaluate()
    with pytest.raises(SettingError, match=r"'middle'.*\['left', 'right'\]"):
        trainer_for(TwoInputs(3), settings={"input_argument": "middle"})
    chosen = trainer_for(TwoInputs(3), settings={"input_argument": "right"}).reconstruct(IMAGES)
    by_column = trainer_for(TwoInputs(3)).reconstruct([{"right": image} for image in IMAGES])
    torch.testing.assert_close([chosen, by_column], [Bare(3)(IMAGES)] * 2)


def test_a_conditional_model_gets_its_class_column():
    class Conditional(Bare):
        def forward(self, x, label):
            return super().forward(x) + label[:, None, None, None]

    expected = Bare(3)(IMAGES) + torch.arange(7)[:, None, None, None]
    torch.testing.assert_close(trainer_for(Conditional(3)).reconstruct(table()), expected)


@pytest.mark.parametrize(("rows", "accumulation"), [(7, 1), (1, 7), (3, 3)])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_padding_counts_for_nothing_in_any_split(rows, accumulation, reduction):
    model, sequences = Sequences(), [torch.randn(length, 3) for length in (1, 5, 2, 2, 2, 7, 4)]

    def objective(model):
        errors = torch.cat([model(x[None], torch.ones(1, len(x)))[0] - x for x in sequences]).square()
        return errors.mean() if reduction == "mean" else errors.sum() / 7

    settings = {"rows": rows, "accumulation": accumulation, "per_device_eval_batch_size": rows}
    trainer = trainer_for(model, sequences, settings=settings, loss=losses.MSE(reduction))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(objective(model).item(), rel=1e-5)
    expected = tiny.gradient_of(objective, model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_vectors_of_uneven_length_are_sequences_for_a_model_that_takes_a_mask():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = nn.Parameter(torch.tensor(2.0))

        def forward(self, x, attention_mask=None):
            return self.factor * x + 1

    metrics = trainer_for(Scale(), [[1.0], [2.0, 3.0], [0.0], [1.0]]).evaluate()
    assert metrics["eval_loss"] == metrics["eval_mse"] == pytest.approx((4 + 9 + 16 + 1 + 4) / 5)


# ---- Denoising ----


def seen_in_training(data, settings, **keywords):
    """Each batch that the loss saw."""
    batches = []

    def loss(outputs, batch):
        batches.append(batch)
        return losses.MSE()(outputs, batch)

    settings = {"train_sampling_strategy": "sequential", "learning_rate": 0.01, "run_checks": False} | settings
    trainer_for(Bare(3), data, settings=settings, loss=loss, **keywords).train()
    return batches


@pytest.mark.parametrize("noise", ["gaussian", "dropout", "patches"])
def test_noise_has_its_level_and_the_target_stays_clean(noise):
    images = 0.5 + torch.rand(200, 3, 8, 8) / 2
    (batch,) = seen_in_training(images, {"rows": 200, "noise": noise, "noise_level": 0.3, "noise_patch_size": 3})
    assert torch.equal(batch["target"], images)
    dropped = batch["x"] == 0
    if noise == "gaussian":
        assert (batch["x"] - images).std().item() == pytest.approx(0.3, abs=0.01)
    else:
        assert dropped.float().mean().item() == pytest.approx(0.3, abs=0.03)
        assert torch.equal(batch["x"][~dropped], images[~dropped])
        corners = torch.arange(8) // 3 * 3
        assert torch.equal(dropped, dropped[:, [0, 0, 0]][:, :, corners][..., corners]) == (noise == "patches")


def test_a_noise_function_that_works_in_place_leaves_the_target_clean():
    (batch,) = seen_in_training(IMAGES, {}, noise=lambda x: x.neg_())
    torch.testing.assert_close((batch["x"], batch["target"]), (-IMAGES, IMAGES))


def test_a_separate_column_is_the_target():
    (batch,) = seen_in_training(table(clean=pil()[::-1]), {"target_column": "clean"})
    torch.testing.assert_close((batch["x"], batch["target"]), (IMAGES, IMAGES.flip(0)))


def test_a_models_own_loss_must_see_the_clean_target():
    class TakesLabels(Bare):
        def forward(self, x, labels=None):
            return {"loss": (super().forward(x) - labels).square().mean()}

    with pytest.raises(LossError, match="`target` argument"):
        trainer_for(OwnLoss(3), IMAGES, noise=torch.neg).train()
    expected = (Bare(3)(-IMAGES) - IMAGES).square().mean().item()
    assert trainer_for(TakesLabels(3), table(), noise=torch.neg).evaluate()["eval_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("settings", [{"noise": "salt"}, {"noise_level": 2, "noise": "dropout"}])
def test_bad_noise_settings_are_named(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        trainer_for(Bare(), settings=settings)


# ---- The cache of decoded rows ----

EPOCHS = {"rows": 3, "max_steps": 9, "train_sampling_strategy": "random"}
ROW_MB = (3 * 8 * 8 + 8) / 2**20


@pytest.mark.parametrize(("rows_in_budget", "decodes"), [(99, 7), (4, 4 + 3 * 3), (0.5, None)])
def test_the_cache_keeps_to_its_budget_and_changes_no_batch(rows_in_budget, decodes, monkeypatch):
    rows = table(box=[[1.0] * n for n in range(1, 8)])
    plain = seen_in_training(rows, EPOCHS | {"decoded_cache_mb": 0, "input_column": "image"})
    calls, decode = [], collating.read_pixels
    monkeypatch.setattr(collating, "read_pixels", lambda file, *rest: calls.append(file) or decode(file, *rest))
    cached = seen_in_training(rows, EPOCHS | {"decoded_cache_mb": rows_in_budget * ROW_MB, "input_column": "image"})
    assert len(calls) == decodes if decodes else len(calls) >= 21
    for ours, theirs in zip(cached, plain, strict=True):
        assert ours["name"] == theirs["name"]
        assert all(torch.equal(ours[name], theirs[name]) for name in ("x", "label", "box"))


def test_a_random_transform_is_never_frozen():
    rows = table().with_transform(lambda batch: {"x": torch.rand(len(batch["image"]), 3, 8, 8)})
    first, second = seen_in_training(rows, {"max_steps": 2})
    assert (first["x"] != second["x"]).all()


def test_a_random_processor_is_never_frozen():
    def processor(images, return_tensors):
        return {"pixel_values": torch.rand(len(images), 3, 8, 8)}

    processor.save_pretrained = lambda *_: None
    first, second = seen_in_training(table(), {"max_steps": 2}, processing_class=processor)
    assert (first["x"] != second["x"]).all()


def test_workers_give_the_same_batches():
    (batch,) = seen_in_training(table(), {"dataloader_num_workers": 1})
    torch.testing.assert_close(batch["x"], IMAGES)
