"""Each family's batch, beside what its own processor makes of the same rows."""

import pytest
import torch

from trainersmith import CausalLMCollator

import other_multimodal
from multimodal import picture, sound

PICTURES = [[picture(0)], [], [picture(1, (24, 8)), picture(2, (8, 16))]]
SOUNDS = [[sound(0)], [], [sound(1, 0.5), sound(2, 0.8)]]


def inputs_of(batch):
    return {name: value for name, value in batch.items() if torch.is_tensor(value) and name != "labels"}


def chat_with(kind, values):
    """A question and an answer for each of `values`, or one without any."""
    parts = [[{"type": kind, kind: value}] for value in values] or [[]]
    answer = {"role": "assistant", "content": [{"type": "text", "text": "hm"}]}
    return [turn for each in parts for turn in ({"role": "user", "content": [*each, *answer["content"]]}, answer)]


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "llava_next", "qwen2_audio"])
def test_each_row_of_a_mixed_batch_scores_as_the_processors_output_does(family):
    model, processor = getattr(other_multimodal, family)()
    if family == "qwen2_audio":
        chats = [chat_with("audio", [each["array"] for each in sounds]) for sounds in SOUNDS]
    else:
        chats = [chat_with("image", pictures) for pictures in PICTURES]
    alone = [processor.apply_chat_template(c, tokenize=True, return_dict=True, return_tensors="pt") for c in chats]
    expected = [model(**row).logits[0] for row in alone]
    squeezed = [{name: value.squeeze(0) for name, value in row.items()} for row in alone]

    batch = CausalLMCollator(processor)([{"messages": chat} for chat in chats])

    assert [processor.decode(row[row != -100]) for row in batch["labels"]] == ["hm<eos>", "hm<eos>", "hm<eos>" * 2]
    for each in (batch, CausalLMCollator()(alone), CausalLMCollator()(squeezed)):
        for logits, own in zip(model(**inputs_of(each)).logits, expected, strict=True):
            torch.testing.assert_close(logits[: len(own)], own, atol=1e-4, rtol=0)


def test_sounds_in_a_column_open_the_prompt():
    _, processor = other_multimodal.qwen2_audio()
    batch = CausalLMCollator(processor)([{"prompt": "hm", "completion": "ok", "audio": sounds} for sounds in SOUNDS])
    expected = processor(
        text=["<audio>" * len(sounds) + "hmok<eos>" for sounds in SOUNDS],
        audio=[each["array"] for sounds in SOUNDS for each in sounds],
        sampling_rate=16000,
        padding=True,
        return_tensors="pt",
    )
    torch.testing.assert_close(inputs_of(batch), dict(expected))


def test_paligemmas_completion_is_its_suffix():
    _, processor = other_multimodal.paligemma()
    rows = [{"prompt": "say", "completion": "a cat", "image": picture(0)}, {"text": "a dog", "image": picture(1)}]
    expected = processor(
        [picture(0), picture(1)], ["<image>say", "<image>"], ["a cat", "a dog"], padding=True, return_tensors="pt"
    )

    batch = CausalLMCollator(processor)(rows)

    torch.testing.assert_close({name: batch[name] for name in expected}, dict(expected))
