import datasets
import numpy as np
import pytest
import torch
import transformers
from tokenizers import processors

from trainersmith import EncoderDecoderCollator
from trainersmith.collators.columns import SIZES
from trainersmith.errors import DataError

import multimodal
import tiny
from multimodal import RATE, picture, sound


def closing_tokenizer():
    """Adds an EOS by itself, as T5's does."""
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A <eos>", special_tokens=[("<eos>", 1)]
    )
    return tokenizer


def test_every_spelling_of_a_row_gives_the_same_batch():
    rows = [
        {"prompt": "ab", "completion": "c"},
        {"source": "ab", "target": "c<eos>"},
        {"text": "ab", "target": [5, 1]},
        {"input_ids": torch.tensor([[0, 3, 4]]), "attention_mask": torch.tensor([[0, 1, 1]]), "labels": [5, 1]},
        {"prompt": "a", "completion": "", "labels": None},
    ]
    batch = EncoderDecoderCollator(tiny.tokenizer())(rows)
    assert batch["input_ids"].tolist() == [[3, 4]] * 4 + [[3, 0]]
    assert batch["attention_mask"].tolist() == [[1, 1]] * 4 + [[1, 0]]
    assert batch["labels"].tolist() == [[5, 1]] * 4 + [[1, -100]]


def test_a_cut_source_keeps_its_closing_token_and_a_cut_target_does_not_end():
    rows = [
        {"prompt": "abcd", "completion": "a"},
        {"prompt": "a", "completion": "abc"},
        {"prompt": "ab", "completion": "a"},
    ]
    batch = EncoderDecoderCollator(closing_tokenizer(), max_length=3, max_target_length=2)(rows)
    assert batch["input_ids"].tolist() == [[3, 4, 1], [3, 1, 0], [3, 4, 1]]
    assert batch["labels"].tolist() == [[3, 1], [3, 4], [3, 1]]
    assert batch["truncated"].tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "completion": "b"}, "only 'question', 'completion'.*rename"),
        ({"prompt": "a"}, "Other rows have a target"),
        ({"prompt": "", "completion": "b"}, "no tokens"),
        ({"prompt": 3, "completion": "b"}, "'prompt' must hold text"),
        ({"prompt": "a", "completion": 3}, "'completion' must hold one number for each token"),
        ({"prompt": "a", "labels": [0.5]}, "'labels' must hold one number for each token"),
        ({"prompt": "a", "completion": "b", "token_weights": [1.0]}, "target's 2 tokens"),
    ],
)
def test_a_faulty_row_is_described(row, message):
    with pytest.raises(DataError, match=message):
        EncoderDecoderCollator(tiny.tokenizer())([{"prompt": "a", "completion": "b"}, row])


class Decoder:
    """What an audio column of `datasets` gives."""

    def __init__(self, audio):
        self.audio = audio

    def __getitem__(self, key):
        return self.audio[key]

    def get_all_samples(self):
        raise NotImplementedError


def test_every_spelling_of_a_transcribed_sound_gives_whispers_inputs():
    processor, audio = multimodal.whisper_processor(), sound(0, seconds=0.5)
    ready = processor(audio["array"], sampling_rate=RATE, return_attention_mask=True, return_tensors="pt")
    labels = processor.tokenizer("a b").input_ids
    rows = [
        {"audio": audio, "text": "a b", "source": "radio"},
        {"audio": audio["array"], "completion": "a b", "prompt": None, "text": "a note"},
        {"audio": audio["array"].tolist(), "sampling_rate": RATE, "target": "a b", "prompt": ""},
        {"audio": Decoder(audio), "labels": labels[1:]},
        {**ready, "labels": [labels], "text": "a b"},
        {**ready, "audio": sound(1), "text": "a b"},
        *datasets.Dataset.from_list([{name: ready[name][0].tolist() for name in ready} | {"labels": labels}]),
    ]

    batch = EncoderDecoderCollator(processor)(rows)

    assert "input_ids" not in batch and SIZES not in batch and "truncated" not in batch
    assert processor.decode(batch["labels"][0]) == "<|en|><|transcribe|><|notimestamps|>a b<|endoftext|>"
    assert batch["labels"].tolist() == [labels[1:]] * len(rows)
    for name, values in ready.items():
        assert batch[name].tolist() == values.tolist() * len(rows)
    assert batch["audio"][0] is audio


def test_a_sound_that_the_extractor_cuts_is_marked():
    batch = EncoderDecoderCollator(multimodal.whisper_processor())([{"audio": sound(0, s)} for s in (1, 1.5)])
    assert batch["truncated"].tolist() == [False, True]


def test_features_get_a_mask_only_where_they_are_padded():
    collator = EncoderDecoderCollator(decoder_start_token_id=2)
    rows = [{"input_values": [[0.5] * length], "labels": [2, 5, 1]} for length in (3, 2)]
    batch = collator(rows)
    assert batch["input_values"].tolist() == [[0.5, 0.5, 0.5], [0.5, 0.5, 0]]
    assert (batch["attention_mask"].tolist(), batch["labels"].tolist()) == ([[1, 1, 1], [1, 1, 0]], [[5, 1]] * 2)
    assert "attention_mask" not in collator(rows[:1])


@pytest.mark.parametrize("is_whole_processor", [True, False])
def test_a_picture_is_a_source(is_whole_processor):
    images = multimodal.llava_processor().image_processor
    if is_whole_processor:
        collator = EncoderDecoderCollator(transformers.TrOCRProcessor(images, tiny.tokenizer()))
    else:
        collator = EncoderDecoderCollator(images, target_tokenizer=tiny.tokenizer())
    pixels = images(picture(0), return_tensors="pt")["pixel_values"]
    rows = [{"image": picture(0)}, {"pixel_values": pixels}, {"pixel_values": pixels[0].tolist()}]

    batch = collator([row | {"text": "ab"} for row in rows])

    assert not {"input_ids", "attention_mask", SIZES} & batch.keys()
    assert torch.equal(batch["pixel_values"], pixels.repeat(3, 1, 1, 1))
    assert batch["labels"].tolist() == [[3, 4, 1]] * 3
    with pytest.raises(DataError, match=r"no text beside|pass the model's processor"):
        collator([{"image": picture(0), "prompt": "hm", "completion": "ab"}])


def test_pictures_beside_a_text_source_are_joined():
    processor, images = multimodal.llava_processor(), [picture(0), picture(1)]
    rows = [{"source": "a<image>b<image>", "images": images, "target": "c"}, {"text": "ab", "completion": "d"}]
    expected = processor(text=["a<image>b<image>", "ab"], images=images, padding=True, return_tensors="pt")
    ready = {**processor(text=rows[0]["source"], images=images, return_tensors="pt"), "target": "c"}
    for first in (rows[0], ready):
        batch = EncoderDecoderCollator(processor)([first, rows[1]])
        assert all(torch.equal(batch[name], values) for name, values in expected.items())
        assert batch[SIZES] == [{"pixel_values": 2}, {"pixel_values": 0}]
    with pytest.raises(DataError, match="ends at token 10"):
        EncoderDecoderCollator(processor, max_length=9)(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"audio": sound(0) | {"sampling_rate": 8000}}, "Row 1 .* sampled at 8000 Hz, but the extractor needs 16000"),
        ({"audio": sound(0)["array"], "sampling_rate": 8000}, "sampled at 8000 Hz"),
        ({"audio": np.zeros((2, 100))}, "one channel"),
        ({"audio": np.zeros(100, np.int16)}, "integers"),
        ({"audio": "clip.wav"}, "cast the column to datasets.Audio"),
        ({"audio": [sound(0), sound(1)]}, "several"),
        ({"audio": sound(0), "prompt": "hm"}, "no text beside"),
        ({"prompt": "hm"}, "Other rows have text in their source"),
    ],
)
def test_a_faulty_sound_is_described(row, message):
    with pytest.raises(DataError, match=message):
        EncoderDecoderCollator(multimodal.whisper_processor())([{"audio": sound(0)}, row])


def test_audio_without_a_processor_asks_for_one():
    with pytest.raises(DataError, match="processor as processing_class"):
        EncoderDecoderCollator(tiny.tokenizer())([{"audio": sound(0), "completion": "a"}])
