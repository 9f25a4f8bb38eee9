import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Wav2Vec2FeatureExtractor

from trainersmith import AutoencoderCollator
from trainersmith.errors import DataError, SettingError


def test_the_only_array_column_is_the_input_and_the_others_are_kept():
    batch = AutoencoderCollator()(
        [{"x": [1, 2], "target": 7, "file": "a.png"}, {"x": [3, 4], "target": 8, "file": "b"}]
    )
    torch.testing.assert_close(batch["x"], torch.tensor([[1.0, 2], [3, 4]]))
    assert batch.keys() == {"x", "label", "file"}
    assert (batch["label"].tolist(), batch["file"]) == ([7, 8], ["a.png", "b"])


def test_several_candidates_are_listed_with_the_setting():
    with pytest.raises(DataError, match=r"\['noisy', 'clean'\].*`input_column`"):
        AutoencoderCollator()([{"noisy": [1.0], "clean": [2.0], "label": 3}])


def test_no_candidate_is_an_error():
    with pytest.raises(DataError, match=r"\['age', 'height'\].*feature_columns"):
        AutoencoderCollator()([{"age": 30, "height": 1.7}])


@pytest.mark.parametrize("setting", ["input_column", "target_column"])
def test_a_named_column_that_is_absent_is_an_error(setting):
    with pytest.raises(DataError, match=rf"`{setting}` is 'y'.*\['x'\]"):
        AutoencoderCollator(**{setting: "y"})([{"x": [1.0]}])


def test_a_separate_target_is_decoded_like_the_input():
    black, white = Image.new("L", (2, 2)), Image.new("L", (2, 2), 255)
    named = AutoencoderCollator(target_column="clean", input_argument="x")([{"noisy": black, "clean": white}])
    paired = AutoencoderCollator(input_argument="x")([(black, white)])
    for batch in (named, paired):
        torch.testing.assert_close(batch, {"x": torch.zeros(1, 1, 2, 2), "target": torch.ones(1, 1, 2, 2)})


def test_sequences_are_padded_and_masked():
    batch = AutoencoderCollator()([[[1.0, 2.0]], np.array([[3.0, 4.0], [5.0, 6.0]])])
    assert batch["inputs"].tolist() == [[[1, 2], [0, 0]], [[3, 4], [5, 6]]]
    assert batch["attention_mask"].tolist() == [[1, 0], [1, 1]]


def test_a_rows_own_mask_is_kept():
    batch = AutoencoderCollator()([{"x": [1.0, 2.0], "mask": [0, 1]}, {"x": [3.0], "mask": [1]}])
    assert batch["attention_mask"].tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1.0, 2.0], [3.0]], r"\(1,\) in row 1 of the batch.*input_type='sequence'"),
        ([torch.ones(2, 3), torch.ones(2, 4)], r"\(4,\) in row 1 of the batch.*first axis"),
        ([{"x": [1.0]}, {"x": None}], "row 1 of the batch: it is missing"),
        ([{"x": [1.0, 2.0], "attention_mask": [1]}], "2 positions and its mask has shape"),
        ([(torch.ones(2), 1, 2)], "tuple of 3 parts"),
    ],
)
def test_a_bad_row_is_named(rows, message):
    with pytest.raises(DataError, match=message):
        AutoencoderCollator()(rows)


@pytest.mark.parametrize("settings", [{"input_type": "video"}, {"image_size": (1, 2, 3)}, {"image_size": 0}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        AutoencoderCollator(**settings)


def test_the_rows_are_left_unchanged():
    rows = torch.full((2, 1, 5, 5), 255, dtype=torch.uint8)
    assert AutoencoderCollator()(list(rows))["pixel_values"].eq(1).all()
    assert rows.eq(255).all()


def test_an_audio_extractor_normalises_each_row_alone():
    rows = [torch.randn(5) + 3, torch.randn(9)]
    batch = AutoencoderCollator(processing_class=Wav2Vec2FeatureExtractor())(rows)
    torch.testing.assert_close(batch["inputs"][0, :5], (rows[0] - rows[0].mean()) / rows[0].std(correction=0))
    assert batch["attention_mask"].sum(1).tolist() == [5, 9]
