import io
import random

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from trainersmith import AutoencoderCollator
from trainersmith.collators.images import read_pixels
from trainersmith.errors import DataError

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def palette():
    image = Image.fromarray(GREY % 2).convert("P")
    image.putpalette([255, 0, 0, 0, 0, 255])
    return image


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise to view
    return encoded(Image.fromarray(np.rot90(RGB)), exif=exif)


def unit(pixels):
    return torch.tensor(np.atleast_3d(pixels) / 255).permute(2, 0, 1).float()


ALPHA = GREY[..., None] / 255
FILES = {
    "grey": (encoded(Image.fromarray(GREY)), unit(GREY)),
    "colour": (encoded(Image.fromarray(RGB)), unit(RGB)),
    "one_bit": (encoded(Image.fromarray(GREY > 99)), unit(255 * (GREY > 99))),
    "palette": (encoded(palette()), unit(np.array([[255, 0, 0], [0, 0, 255]])[GREY % 2])),
    "clear_palette": (encoded(palette(), transparency=0), unit(np.array([[255, 255, 255], [0, 0, 255]])[GREY % 2])),
    "rgba": (encoded(Image.fromarray(np.dstack([RGB, GREY]))), unit(RGB * ALPHA + 255 * (1 - ALPHA))),
    "cmyk": (encoded(Image.frombytes("CMYK", (10, 6), np.dstack([255 - RGB, 0 * GREY]).tobytes()), "TIFF"), unit(RGB)),
    "rotated": (rotated(), unit(RGB)),
    "sixteen_bit": (encoded(Image.fromarray(GREY.astype(np.uint16) * 257)), unit(GREY)),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_comes_out_as_a_viewer_shows_it(kind, tmp_path):
    data, expected = FILES[kind]
    (path := tmp_path / "image.png").write_bytes(data)
    stored = {"bytes": data, "path": None}
    forms = [Image.open(io.BytesIO(data)), path, str(path), stored, {"bytes": None, "path": str(path)}]
    batch = AutoencoderCollator()([{"image": form} for form in [*forms, datasets.Image().decode_example(stored)]])
    torch.testing.assert_close(batch["image"], expected.expand(6, -1, -1, -1), atol=0.6 / 255, rtol=0)


def test_grey_among_colour_becomes_colour():
    batch = AutoencoderCollator()([Image.open(io.BytesIO(data)) for data, _ in FILES.values()])
    expected = torch.stack([pixels.expand(3, -1, -1) for _, pixels in FILES.values()])
    torch.testing.assert_close(batch["pixel_values"], expected, atol=0.6 / 255, rtol=0)


def test_colour_becomes_grey_as_in_pil():
    batch = AutoencoderCollator(num_channels=1)([RGB])
    expected = unit(np.asarray(Image.fromarray(RGB).convert("L")))
    torch.testing.assert_close(batch["pixel_values"][0], expected, atol=1.1 / 255, rtol=0)


def test_resizing_matches_pil():
    batch = AutoencoderCollator(image_size=(4, 5))([Image.fromarray(RGB), Image.new("RGB", (7, 7))])
    expected = unit(np.asarray(Image.fromarray(RGB).resize((5, 4), Image.Resampling.BILINEAR)))
    torch.testing.assert_close(batch["pixel_values"][0], expected, atol=1.1 / 255, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"num_channels": 1}, {"image_size": 4}])
def test_stored_files_and_opened_ones_give_the_same_batch(settings):
    collator, (data, _) = AutoencoderCollator(**settings), FILES["colour"]
    stored, opened = ({"image": image} for image in ({"bytes": data, "path": None}, Image.open(io.BytesIO(data))))
    torch.testing.assert_close(collator([stored]), collator([opened]), rtol=0, atol=0)


def test_a_damaged_png_is_an_error_or_reads_as_it_does_in_pil():
    rng, (data, _) = random.Random(0), FILES["colour"]
    for position in range(len(data)):
        damaged = data[:position] + bytes([data[position] ^ rng.randrange(1, 256)]) + data[position + 1 :]
        try:
            batch = AutoencoderCollator()([{"image": {"bytes": damaged, "path": None}}])
        except DataError:
            continue
        torch.testing.assert_close(
            batch["image"][0], unit(read_pixels(Image.open(io.BytesIO(damaged))).transpose(1, 2, 0))
        )


def test_integers_beyond_a_byte_are_refused():
    with pytest.raises(DataError, match=r"row 1 of the batch.*uint16"):
        AutoencoderCollator()([RGB, RGB.astype(np.int64) * 4])
