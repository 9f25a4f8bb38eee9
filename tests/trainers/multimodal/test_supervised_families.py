"""Families with layouts of their own, trained on batches that mix rows with none, one and two images or sounds."""

import pytest
import torch

from trainersmith import CausalLMTrainer

import other_multimodal
import tiny
from multimodal import picture, sound

PICTURES = [[picture(0)], [], [picture(1, (24, 8)), picture(2, (8, 16))]]
SOUNDS = [[sound(0)["array"]], [], [sound(1, 0.5)["array"], sound(2, 0.8)["array"]]]
TEXTS = [("what?", "a cat"), ("so", "hello"), ("and these?", "two")]


def rows_for(family):
    if family == "paligemma":
        return [{"prompt": q, "completion": a, "images": [picture(seed)]} for seed, (q, a) in enumerate(TEXTS)]
    column, values = ("audio", SOUNDS) if family == "qwen2_audio" else ("images", PICTURES)
    return [
        {"prompt": [{"role": "user", "content": question}], "completion": answer, column: each}
        for (question, answer), each in zip(TEXTS, values, strict=True)
    ]


def processed(processor, row, answer=None):
    """What the processor makes of one row, without any code of ours."""
    if isinstance(row["prompt"], str):
        inputs = processor(row["images"], "<image>" + row["prompt"], answer, return_tensors="pt")
        return {name: value for name, value in inputs.items() if name != "labels"}
    kind, values = ("audio", row["audio"]) if "audio" in row else ("image", row["images"])
    parts = [*({"type": kind, kind: value} for value in values), {"type": "text", "text": row["prompt"][0]["content"]}]
    chat = [{"role": "user", "content": parts}, *([{"role": "assistant", "content": answer}] if answer else [])]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(chat, add_generation_prompt=not answer, **options)


@pytest.mark.parametrize(
    "family", ["gemma3", "paligemma", "idefics3", "llava_next", "qwen2_5_vl", "qwen3_vl", "qwen2_audio"]
)
def test_a_step_has_the_gradient_of_the_rows_one_at_a_time(family):
    (model, processor), rows = getattr(other_multimodal, family)(), rows_for(family)
    starts = [processed(processor, row)["input_ids"].shape[1] for row in rows]

    def mean_nll(model):
        losses = []
        for row, start in zip(rows, starts, strict=True):
            inputs, stop = processed(processor, row, row["completion"]), start + len(row["completion"]) + 1
            logits, labels = model(**inputs).logits[0, start - 1 : stop - 1], inputs["input_ids"][0, start:stop]
            losses.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none"))
        return torch.cat(losses).mean()

    expected = tiny.gradient_of(mean_nll, model)
    trainer = CausalLMTrainer(model=model, args=tiny.arguments(), train_dataset=rows, processing_class=processor)

    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected, tolerance=1e-3)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "mllama"])
def test_pairs_have_the_gradient_of_the_rows_one_at_a_time(family):
    model, processor = getattr(other_multimodal, family)()
    rows = [row | {"images": row["images"] or [picture(3)]} for row in rows_for(family)]
    rows = [{"chosen": row.pop("completion"), "rejected": "no", **row} for row in rows]

    def log_prob(model, row, side):
        inputs, start = processed(processor, row, row[side]), processed(processor, row)["input_ids"].shape[1]
        logits, labels = model(**inputs).logits[0, start - 1 : -1], inputs["input_ids"][0, start:]
        return -torch.nn.functional.cross_entropy(logits, labels, reduction="sum")

    def margin(outputs, batch):
        return outputs.rejected.log_probs.sum(1) - outputs.chosen.log_probs.sum(1)

    expected = tiny.gradient_of(
        lambda copy: sum(log_prob(copy, row, "rejected") - log_prob(copy, row, "chosen") for row in rows) / 3, model
    )
    trainer = CausalLMTrainer(model, tiny.arguments(), train_dataset=rows, processing_class=processor, loss=margin)

    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected, tolerance=1e-3)
