import numpy as np
import pytest
import torch

from trainersmith import CausalLMCollator
from trainersmith.errors import DataError

import tiny

CHAT = [
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "hi"},
    {"role": "user", "content": "more"},
    {"role": "assistant", "content": "bye"},
]


def shown(row, tokenizer=None):
    """The row's text, and the part of it that is supervised."""
    tokenizer = tokenizer or tiny.tokenizer()
    batch = CausalLMCollator(tokenizer)([row, "a row that is longer than any of the others here"])
    real, supervised = batch["attention_mask"][0].bool(), batch["labels"][0] != -100
    assert torch.equal(batch["labels"][0][supervised], batch["input_ids"][0][supervised])
    return tokenizer.decode(batch["input_ids"][0][real]), tokenizer.decode(batch["labels"][0][supervised])


@pytest.mark.parametrize("pad_token", ["<pad>", "<eos>", None])
@pytest.mark.parametrize("row", ["abc", {"text": "abc"}, "abc<eos>", {"text": "abc", "prompt": None}])
def test_text_gets_one_supervised_eos(row, pad_token):
    assert shown(row, tiny.tokenizer(pad_token)) == ("abc<eos>", "bc<eos>")


@pytest.mark.parametrize(
    ("row", "text", "supervised"),
    [
        ({"prompt": "q: ", "completion": "yes"}, "q: yes<eos>", "yes<eos>"),
        ({"prompt": "q: "}, "q: ", ""),
        ({"messages": CHAT}, "u:hi<eos>\na:hi<eos>\nu:more<eos>\na:bye<eos>\n", "hi<eos>bye<eos>"),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, "u:hi<eos>\na:hi<eos>\nu:more<eos>\na:bye<eos>\n", "bye<eos>"),
        ({"prompt": CHAT[:1], "completion": "yo"}, "u:hi<eos>\na:yo<eos>\n", "yo<eos>"),
        ([3, 4, 5], "abc", "bc"),
        (np.array([3, 4, 5], dtype=np.uint16), "abc", "bc"),
        ({"input_ids": [3, 4, 5], "labels": [3, -100, 5]}, "abc", "c"),
        ({"input_ids": [3, 4, 5], "completion_mask": [0, 0, 1]}, "abc", "c"),
        ({"input_ids": [0, 0, 3, 4], "attention_mask": [0, 0, 1, 1]}, "ab", "b"),
    ],
)
def test_each_kind_of_row_supervises_what_it_should(row, text, supervised):
    assert shown(row) == (text, supervised)


def test_turns_are_found_when_the_template_rewrites_earlier_ones():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace(":{{", ":{% if loop.last %}???{% endif %}{{")
    assert shown({"messages": CHAT}, tokenizer)[1] == "hi<eos>???bye<eos>"


def test_tokenizer_output_with_a_batch_dimension_and_flags_is_a_row():
    tokenizer = tiny.tokenizer()
    extras = {"use_cache": True, "past_key_values": None, "labels": None}
    rows = [{**tokenizer(text, return_tensors="pt"), **extras} for text in ("abc", "d")]

    batch = CausalLMCollator()(rows)

    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[3, 4, 5], [6, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "labels": [[-100, 4, 5], [-100, -100, -100]],
    }


def test_per_token_columns_are_cut_with_the_tokens_and_the_rows_are_left_alone():
    labels = torch.tensor([3, 4, 5, 6])
    rows = [
        {"input_ids": labels, "labels": labels, "tag": [1, 2, 3, 4], "id": "a"},
        {"input_ids": [7, 8], "labels": [7, 8], "tag": [5, 6], "id": "b"},
    ]

    batch = CausalLMCollator(max_length=3)(rows)

    assert batch["tag"].tolist() == [[1, 2, 3], [5, 6, 0]]
    assert (batch["id"], batch["truncated"].tolist()) == (["a", "b"], [True, False])
    assert labels.tolist() == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"body": "abc"}, "only 'body'"),
        ({"text": 7}, "'text' must hold a string"),
        ({"input_ids": [3, 4], "labels": [4]}, "'labels' must have a value for each"),
        ({"input_ids": [[3, 4], [5, 6]]}, "one sequence of token ids"),
        ({"input_ids": []}, "no tokens"),
        ({"text": "abc", "token_weights": [1, 1]}, "each of the row's 4 tokens"),
    ],
)
def test_a_bad_row_is_explained(row, message):
    with pytest.raises(DataError, match=message):
        CausalLMCollator(tiny.tokenizer())([row])
