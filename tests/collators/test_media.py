"""Images and sounds in the rows of a decoder-only model."""

import copy
import io

import datasets
import numpy as np
import pytest
import torch
from tokenizers import processors
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from trainersmith import CausalLMCollator
from trainersmith.collators.columns import SIZES
from trainersmith.errors import DataError

import multimodal
import tiny
from multimodal import picture

A, B, C = picture(0), picture(1, (24, 16)), picture(2, (8, 16))
IMAGE = {"type": "image"}


def user(*parts):
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"role": "user", "content": parts[0]}
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def says(text):
    return {"role": "assistant", "content": text}


ROWS = [
    {"prompt": [user("what?")], "completion": [says("a cat")], "images": [A]},
    {"prompt": [user("hi")], "completion": [says("hello")], "images": []},
    {"prompt": [user(IMAGE, "or", IMAGE)], "completion": [says("no")], "images": [B, C]},
]


@pytest.fixture(params=["llava", "qwen2_vl"])
def family(request):
    return request.param


@pytest.fixture
def processor(family):
    return getattr(multimodal, f"{family}_processor")()


def shown(processor, batch, row=0):
    ids, labels = batch["input_ids"][row], batch["labels"][row]
    return processor.decode(ids[batch["attention_mask"][row].bool()]), processor.decode(labels[labels != -100])


def assert_same(batch, expected, names=None):
    for name in names or expected:
        torch.testing.assert_close(batch[name], expected[name], rtol=0, atol=0, msg=name)


def inputs_of(batch):
    return {name: value for name, value in batch.items() if torch.is_tensor(value) and name != "labels"}


@pytest.mark.parametrize("as_messages", [False, True])
def test_the_batch_is_that_of_trls_collator(processor, as_messages):
    rows = [{"messages": r["prompt"] + r["completion"], "images": r["images"]} for r in ROWS] if as_messages else ROWS
    before = copy.deepcopy(rows)
    expected = DataCollatorForVisionLanguageModeling(processor)(copy.deepcopy(rows))

    batch = CausalLMCollator(processor)(rows)

    assert inputs_of(batch).keys() == inputs_of(expected).keys()
    assert_same(batch, inputs_of(expected))
    assert [shown(processor, batch, row)[1] for row in range(3)] == ["a cat<eos>", "hello<eos>", "no<eos>"]
    assert batch["images"] == [row["images"] for row in rows]
    assert rows == before


def test_each_row_of_a_mixed_batch_scores_as_it_does_alone(family, processor):
    model, collator = getattr(multimodal, family)(), CausalLMCollator(processor)
    batch = collator(ROWS)
    logits = model(**inputs_of(batch)).logits
    for place, row in enumerate(ROWS):
        alone = inputs_of(collator([row]))
        torch.testing.assert_close(logits[place, : alone["input_ids"].shape[1]], model(**alone).logits[0])
    assert (
        batch[SIZES]
        == {
            "llava": [{"pixel_values": count} for count in (1, 0, 2)],
            "qwen2_vl": [{"pixel_values": patches, "image_grid_thw": n} for patches, n in ((16, 1), (0, 0), (32, 2))],
        }[family]
    )
    assert SIZES not in collator(ROWS[1:2])


def test_turns_between_images_are_supervised_where_they_stand(processor):
    chat = [user(IMAGE, "cat"), says("cat"), user("cat", IMAGE), says("cat"), user(IMAGE, IMAGE), says("two")]
    batch = CausalLMCollator(processor)([{"messages": chat, "images": [A, B, C, A]}])
    tokens = processor.tokenizer.convert_ids_to_tokens(batch["input_ids"][0])
    starts = [at + 2 for at in range(len(tokens)) if tokens[at : at + 2] == ["a", ":"]]
    assert (batch["labels"][0] != -100).nonzero().flatten().tolist() == [s + i for s in starts for i in range(4)]


@pytest.mark.parametrize(
    ("row", "text", "supervised"),
    [
        ({"prompt": "see <image>.", "completion": "ok"}, "see @.ok<eos>", "ok<eos>"),
        ({"prompt": "what?", "completion": "ok"}, "@what?ok<eos>", "ok<eos>"),
        ({"completion": "ok"}, "@ok<eos>", "ok<eos>"),
        ({"text": "ok"}, "@ok<eos>", "ok<eos>"),
        ({"text": "an <image> ok"}, "an @ ok<eos>", "n  ok<eos>"),
        ({"prompt": "what?"}, "@what?", ""),
        ({"prompt": [user("what?")]}, "u:@what?<eos>\na:", ""),
        ({"messages": [user("is <image> it?"), says("ok")]}, "u:is @ it?<eos>\na:ok<eos>\n", "ok<eos>"),
        ({"messages": [user("a", "b"), says("ok")]}, "u:@ab<eos>\na:ok<eos>\n", "ok<eos>"),
    ],
)
def test_an_image_goes_where_the_text_says_or_else_in_front(row, text, supervised):
    processor = multimodal.llava_processor()
    batch = CausalLMCollator(processor)([row | {"image": A}])
    assert shown(processor, batch) == (text.replace("@", "<image>" * 4), supervised)


def test_a_text_prompt_gets_the_marks_that_the_template_puts_around_an_image():
    processor = multimodal.qwen2_vl_processor()
    batch = CausalLMCollator(processor)([{"prompt": "hm", "completion": "ok", "image": C}])
    assert shown(processor, batch)[0] == "<|vision_start|><|image_pad|><|image_pad|><|vision_end|>hmok<eos>"
    assert batch["mm_token_type_ids"].tolist() == [[0, 1, 1, 0, 0, 0, 0, 0, 0]]


def test_a_prompt_has_the_bos_that_the_processor_gives_it():
    processor = multimodal.llava_processor()
    processor.tokenizer.bos_token = "<unk>"
    processor.tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<unk> $A", special_tokens=[("<unk>", 2)]
    )
    for chat in ([user({"type": "image", "image": A}, "hm")], [user("hm", "?")]):
        expected = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True)[0]
        batch = CausalLMCollator(processor)([{"prompt": chat}, {"prompt": chat, "completion": "ok"}])
        assert expected[0] == 2
        assert batch["input_ids"][:, : len(expected)].tolist() == [expected] * 2
        assert shown(processor, batch, 1)[1] == "ok<eos>"


def test_every_way_to_store_an_image_gives_the_same_pixels(processor, tmp_path):
    B.save(path := tmp_path / "b.png")
    B.save(stored := io.BytesIO(), "png")
    array = np.array(B)
    forms = [B, path, str(path), {"bytes": stored.getvalue(), "path": None}, array, array.tolist(), array / 255]
    rows = [{"prompt": [user("hm")], "image": form} for form in [*forms, torch.tensor(array).permute(2, 0, 1), [B]]]
    rows += [{"prompt": [user("hm")], "images": form} for form in (B, array[None], [array.tolist()])]
    rows += [{"prompt": [user({"type": "image", key: str(path)}, "hm")]} for key in ("image", "path")]
    rows += datasets.Dataset.from_list([{"prompt": [user(IMAGE, "hm")], "image": B}])
    expected = processor.image_processor(B, return_tensors="pt")
    for row in rows:
        assert_same(CausalLMCollator(processor)([row]), expected)


def test_pairs_have_the_tokens_of_trls_collator(family, processor):
    rows = [
        {"prompt": r["prompt"], "chosen": r["completion"], "rejected": [says("eh")], "images": r["images"]}
        for r in ROWS
    ]
    expected = DataCollatorForVisionPreference(processor)(copy.deepcopy(rows))

    batch = CausalLMCollator(processor)(rows)

    ids, mask = (
        torch.cat([batch[a], batch[b]]) for a, b in (("input_ids", "rejected_ids"), ("attention_mask", "rejected_mask"))
    )
    labels = torch.cat([batch["labels"], batch["rejected_labels"]])
    assert mask.sum(1).tolist() == expected["attention_mask"].sum(1).tolist()
    assert torch.equal(ids[mask.bool()], expected["input_ids"][expected["attention_mask"].bool()])
    assert torch.equal(labels[labels != -100], expected["input_ids"][expected["completion_mask"].bool()])
    assert torch.equal(batch["pixel_values"], expected["pixel_values"].chunk(2)[0])
    if family == "qwen2_vl":
        assert torch.equal(batch["mm_token_type_ids"] == 1, batch["input_ids"] == processor.image_token_id)


def test_a_pair_in_plain_text_follows_its_image():
    processor = multimodal.llava_processor()
    batch = CausalLMCollator(processor)([{"prompt": "hm", "chosen": "a", "rejected": "b", "image": A}])
    assert shown(processor, batch) == ("<image>" * 4 + "hma<eos>", "a<eos>")
    assert processor.decode(batch["rejected_ids"][0]) == "<image>" * 4 + "hmb<eos>"


def test_text_after_an_image_is_cut_but_an_image_is_not(processor):
    whole = CausalLMCollator(processor)(ROWS[:1])
    end = int((whole["input_ids"][0] == processor.image_token_id).nonzero()[-1]) + 1
    cut = CausalLMCollator(processor, max_length=end)(ROWS[:1])
    assert cut["truncated"].tolist() == [True]
    assert_same(
        cut,
        {name: value[:, :end] if name.endswith(("ids", "mask")) else value for name, value in inputs_of(whole).items()},
    )
    pair = {"prompt": ROWS[0]["prompt"], "chosen": "a", "rejected": "b", "image": A}
    for row in (ROWS[0], pair, inputs_of(whole)):
        with pytest.raises(DataError, match=f"ends at token {end}, but max_length is {end - 1}"):
            CausalLMCollator(processor, max_length=end - 1)([row])


@pytest.mark.parametrize("has_processor", [True, False])
@pytest.mark.parametrize("form", ["as given", "squeezed", "data set", "squeezed data set"])
def test_a_processors_own_outputs_are_rows(processor, form, has_processor):
    token = processor.image_token
    texts, images = [f"a{token}bc", "defg", f"{token}h{token}i"], [[A], [], [B, C]]
    rows = [dict(processor(text=t, images=i or None, return_tensors="pt")) for t, i in zip(texts, images, strict=True)]
    if "squeezed" in form:
        count = 2 if "data set" in form else 3  # Arrow wants one depth for a column.
        texts, images = texts[:count], images[:count]
        rows = [{name: value.squeeze(0) for name, value in row.items()} for row in rows[:count]]
    if "data set" in form:
        rows = list(datasets.Dataset.from_list([{name: value.tolist() for name, value in row.items()} for row in rows]))
    expected = processor(text=texts, images=[each for row in images for each in row], padding=True, return_tensors="pt")

    batch = CausalLMCollator(processor if has_processor else None)(rows)

    assert_same(batch, expected)
    assert sum(sizes["pixel_values"] for sizes in batch[SIZES]) == len(expected["pixel_values"])
    if has_processor:
        assert processor.image_token_id not in batch["labels"]


def test_columns_that_only_need_stacking_are_stacked():
    rows = [{"input_ids": [3, 4], "pixel_values": torch.full((3, 2, 2), float(i)), "image": [i]} for i in range(2)]
    batch = CausalLMCollator(tiny.tokenizer())(rows)
    assert (batch["pixel_values"].shape, batch["image"].tolist(), SIZES in batch) == ((2, 3, 2, 2), [[0], [1]], False)


@pytest.mark.parametrize(
    ("frames", "joins", "shape"),
    [(1, None, (2, 3)), (1, False, (2, 1, 3)), (5, None, (2, 5, 3)), (5, True, (10, 3))],
)
def test_the_model_settles_whether_a_rows_images_are_joined_or_stacked(frames, joins, shape):
    collator = CausalLMCollator()
    collator._joins_media = joins
    batch = collator([{"input_ids": [3, 4], "pixel_values": torch.ones(frames, 3, 2, 2)}] * 2)
    assert batch["pixel_values"].shape == (*shape, 2, 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": [user(IMAGE, IMAGE)], "image": A}, "Row 1 .* 2 empty image part.* but 1 in 'image' or 'images'"),
        ({"prompt": [user(IMAGE, "hm")]}, "1 empty image part.* but 0"),
        ({"prompt": "<image><image>", "image": A}, "Row 1 .* can't be read by LlavaProcessor.*2 <image> tokens"),
        ({"prompt": "<image>", "image": None}, "has a placeholder, but no image or sound to fill it"),
        ({"input_ids": [3, tiny.VOCAB], "image": A}, "an image or a sound beside token ids"),
        ({"prompt": [user({"type": "audio", "audio": [0.0]})]}, "an audio part in its chat. Pass a processor"),
        ({"prompt": "hm", "completion": "<image>", "image": A}, "placeholder in its answer"),
        ({"prompt": "hm", "image": "missing.png"}, "an image that can't be read.*missing.png"),
        ({"prompt": "hm", "image": torch.full((3, 8, 8), -1.5)}, "name the column 'pixel_values'"),
        ({"input_ids": [3], "pixel_values": torch.ones(96), "image_grid_thw": [1, 2, 2]}, "describes 4 patches"),
    ],
)
def test_a_faulty_row_is_named_and_explained(row, message):
    with pytest.raises(DataError, match=message):
        CausalLMCollator(multimodal.llava_processor())([ROWS[0], row])


def test_a_model_that_attends_to_its_images_needs_one_in_every_row():
    sees = {"input_ids": [[3, 4]], "cross_attention_mask": torch.ones(1, 2, 1, 4)}
    assert CausalLMCollator(max_length=1)([sees, sees])["cross_attention_mask"].shape == (2, 1, 1, 4)
    with pytest.raises(DataError, match=r"Row 1 .* has no image, but other rows do"):
        CausalLMCollator()([sees, {"input_ids": [3]}])
