import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from tokenizers import processors

from trainersmith import EmbedsCollator
from trainersmith.errors import DataError, SettingError

import tiny


def texts(batch, tokenizer):
    """Each prompt, with a | where the vectors go."""
    rows = zip(batch["prompt_ids"], batch["prompt_mask"], batch["prompt_embeds_position"], strict=True)
    halves = [(ids[mask.bool()][:place], ids[mask.bool()][place:]) for ids, mask, place in rows]
    return [f"{tokenizer.decode(before)}|{tokenizer.decode(after)}" for before, after in halves]


def test_vectors_go_at_the_marker_or_in_front():
    tokenizer = tiny.tokenizer()
    prompts = [
        None,
        "say",
        "see <embeds> ok",
        [{"role": "user", "content": "x<embeds>y"}],
        [{"role": "user", "content": "x"}],
    ]
    batch = EmbedsCollator(tokenizer)([{"prompt": prompt, "prompt_embeds": [1.0, 2.0]} for prompt in prompts])
    assert texts(batch, tokenizer) == ["|", "|say", "see | ok", "u:x|y<eos>\na:", "|u:x<eos>\na:"]


def test_a_named_slot_has_its_vectors_mask_position_and_order():
    rows = [{"prompt": "a<embeds:y><embeds:x>", "x": [[1.0], [2.0]], "y": [3.0]}, {"prompt": "<embeds:x>b", "x": [4.0]}]
    batch = EmbedsCollator(tiny.tokenizer())(rows)
    assert [batch[name].tolist() for name in ("x", "x_mask", "x_position", "y_mask")] == [
        [[[1], [2]], [[4], [0]]],
        [[1, 1], [1, 0]],
        [1, 0],
        [[1], [0]],
    ]
    assert batch["prompt_slots"] == [["prompt_embeds", "y", "x"], ["prompt_embeds", "x"]]
    bare = EmbedsCollator(tiny.tokenizer())([{"prompt": "<embeds>", "prompt_embeds": [1.0]}])
    assert bare.keys() == {"prompt_ids", "prompt_mask", "prompt_embeds", "prompt_embeds_mask", "prompt_embeds_position"}


def test_every_spelling_of_a_picture_gives_the_same_batch():
    pixels = np.arange(30, dtype=np.uint8).reshape(5, 6)
    Image.fromarray(pixels).save("a.png")
    floats = torch.tensor(pixels)[None] / 255
    spellings = [
        Image.open("a.png"),
        "a.png",
        pixels,
        [pixels],
        pixels[..., None],
        floats,
        floats[None],
        floats.tolist(),
    ]
    rows = [{"prompt": "<embeds:a>", "a": value} for value in spellings]
    torch.testing.assert_close(EmbedsCollator(tiny.tokenizer())(rows)["a"], floats.expand(8, 1, 1, 5, 6))
    with pytest.raises(DataError, match=r"Row 8 .*\(1, 5, 5\) in a, but other rows have pictures of shape \(1, 5, 6\)"):
        EmbedsCollator(tiny.tokenizer())([*rows, {"prompt": "<embeds:a>", "a": pixels[:, :5]}])


def test_the_bos_stays_first_and_single():
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<pad>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<pad> $A", special_tokens=[("<pad>", 0)]
    )
    tokenizer.chat_template = "<pad>" + tiny.CHAT_TEMPLATE
    prompts = [None, "b", "a<embeds>b", [{"role": "user", "content": "x"}]]
    batch = EmbedsCollator(tokenizer)([{"prompt": prompt, "prompt_embeds": [1.0]} for prompt in prompts])
    assert texts(batch, tokenizer) == ["<pad>|", "<pad>|b", "<pad>a|b", "<pad>|u:x<eos>\na:"]


def test_every_spelling_of_vectors_gives_the_same_batch():
    vectors = torch.arange(6.0).view(2, 3)
    nested = np.empty(2, dtype=object)
    nested[:] = list(vectors.numpy())
    from_arrow = Dataset.from_dict({"v": [vectors.tolist()]})[0]["v"]
    spellings = [vectors, vectors[None], vectors.double().numpy(), vectors.int(), list(vectors), nested, from_arrow]
    batch = EmbedsCollator(tiny.tokenizer())([{"prompt_embeds": value} for value in [*spellings, vectors[1], None]])
    assert batch["prompt_embeds"].tolist() == [vectors.tolist()] * 7 + [[[3, 4, 5], [0, 0, 0]], [[0, 0, 0]] * 2]
    assert batch["prompt_embeds_mask"].tolist() == [[1, 1]] * 7 + [[1, 0], [0, 0]]


def test_labels_hold_the_completion_and_one_eos_without_a_pad_token():
    tokenizer = tiny.tokenizer(pad_token=None)
    chat = [{"role": "user", "content": "x"}]
    rows = [
        {"prompt": "p", "completion": "ab"},
        {"prompt": "p", "completion": "ab<eos>"},
        {"prompt": chat, "completion": "ab"},
        {"prompt": chat, "completion": [{"role": "assistant", "content": "ab"}]},
        {"prompt": "p", "completion": [3]},
    ]
    assert EmbedsCollator(tokenizer)(rows)["labels"].tolist() == [[3, 4, tiny.EOS]] * 4 + [[3, -100, -100]]


TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.name }}?{% endfor %}{{ mood }}{% for message in messages %}"
    "{{ message.role[0] }}:{{ message.content }}{% for call in message.tool_calls %}{{ call.name }}.{% endfor %}<eos>\n"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
QUESTION = [{"role": "user", "content": "<embeds>q"}]
ANSWER = [
    {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]},
    {"role": "tool", "content": "7"},
    {"role": "assistant", "content": "ok"},
]


@pytest.mark.parametrize("chat", [{"prompt": QUESTION, "completion": ANSWER}, {"messages": QUESTION + ANSWER}])
def test_a_chat_has_its_tools_and_options_and_a_tools_result_is_not_supervised(chat):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TOOL_TEMPLATE
    row = {"prompt_embeds": [1.0], "tools": '[{"name": "add"}]', "chat_template_kwargs": {"mood": "calm "}}
    batch = EmbedsCollator(tokenizer)([row | chat])
    assert texts(batch, tokenizer) == ["add?calm u:|q<eos>\na:"]
    labels = batch["labels"][0]
    assert tokenizer.decode(labels.where(labels >= 0, tiny.TOKENS.index(","))) == "add.<eos>,,,,,,,,ok<eos>"


def test_other_columns_are_kept_under_their_own_names():
    batch = EmbedsCollator(tiny.tokenizer())([{"prompt": "a", "label": 7, "name": "seven"}])
    assert (batch["label"].tolist(), batch["name"], "labels" in batch) == ([7], ["seven"], False)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"prompt_embeds": [1.0, 2.0, 3.0]}, r"shape \(1, 3\).*width 2"),
        ({"prompt_embeds": [[1.0, 2.0], [1.0, float("nan")]]}, "NaN or infinity in vector 1"),
        ({"prompt_embeds": [[1.0, 2.0], [1.0]]}, "aren't numbers"),
        ({"prompt_embeds": "cat.png"}, "aren't numbers"),
        ({"prompt_embeds": torch.zeros(2, 2, 2)}, r"shape \(2, 2, 2\)"),
        ({"prompt": "<embeds><embeds>"}, "2 times"),
        ({"prompt": "<embeds:a><embeds:a>"}, "<embeds:a> 2 times"),
        ({"prompt": "<embeds:labels>"}, "the name 'labels'"),
        ({"prompt": "<embeds:a>", "a": [1.0], "a_mask": 1}, "the name 'a_mask'"),
        ({"prompt": "<embeds:a>", "a": "missing.png"}, "picture in a that can't be read"),
        ({"prompt": "<embeds:a>", "a": [torch.ones(1, 2, 2), torch.ones(1, 5, 5)]}, "same shape"),
        ({"prompt": [{"role": "user", "content": [{"type": "image", "url": "a.png"}]}]}, "nothing would read"),
        ({"prompt": 3}, "must be text"),
        ({"completion": None}, "completion None"),
        ({"completion": 7}, "completion 7"),
    ],
)
def test_a_faulty_row_is_named(fault, message):
    good = {"prompt_embeds": [1.0, 2.0], "completion": "a"}
    with pytest.raises(DataError, match=f"Row 1 of this batch .*{message}"):
        EmbedsCollator(tiny.tokenizer())([good, good | fault, good])


def test_a_missing_tokenizer_is_named():
    with pytest.raises(SettingError, match="processing_class"):
        EmbedsCollator(None)
