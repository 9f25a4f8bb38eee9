import pytest
import torch
from tokenizers import processors

from trainersmith import EncoderDecoderCollator
from trainersmith.errors import DataError

import tiny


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
