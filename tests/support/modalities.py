"""For each kind of model that sees or hears: its rows, its trainers, and each row worked out alone."""

import copy
from dataclasses import dataclass
from typing import Any

import pytest
import torch

from trainersmith import (
    CausalLMArguments,
    CausalLMTrainer,
    CustomGRPOTrainer,
    EncoderDecoderTrainer,
)

import multimodal
import policies
import tiny

ANSWERS = ["a cat", "no", "two dogs", "red"]


def chat(text):
    return [{"role": "user", "content": text}]


def picture_rows():
    """The first two have one text, so only their pictures tell them apart."""
    pictures = [multimodal.picture(seed, size) for seed, size in enumerate([(16, 16), (16, 16), (24, 8), (8, 16)])]
    columns = zip(
        ["what?", "what?", "and these two?", "tell me"], [pictures[:1], pictures[1:2], pictures[2:], []], strict=True
    )
    return [{"prompt": chat(text), "images": images} for text, images in columns]


@dataclass
class Sees:
    build: Any
    processor: Any
    encoder: str
    trainer = CausalLMTrainer
    rows = staticmethod(picture_rows)

    def prompt(self, model, row):
        text = row["prompt"][0]["content"]
        parts = [*({"type": "image"} for _ in row["images"]), {"type": "text", "text": text}]
        content = parts if isinstance(text, str) else text
        text = self.processor.apply_chat_template(chat(content), add_generation_prompt=True)
        return dict(self.processor(text=[text], images=row["images"] or None, return_tensors="pt"))

    def log_probs(self, model, row):
        inputs, new = self.prompt(model, row), torch.tensor([row["ids"][:-1]], dtype=torch.long)
        following = {"input_ids": new, "attention_mask": torch.ones_like(new), "mm_token_type_ids": 0 * new}
        inputs |= {name: torch.cat([inputs[name], following[name]], 1) for name in following if name in inputs}
        return policies.picked(model.eval()(**inputs), row["ids"])

    def answer_ids(self, text):
        return self.processor.tokenizer(text + "<eos>")["input_ids"]

    def supervised(self, model, row):
        return self.log_probs(model, row | {"ids": self.answer_ids(row["completion"])})

    def greedy(self, model, row, count):
        inputs = self.prompt(model, row)
        never = [tiny.VOCAB, tiny.VOCAB + 1][: 1 + hasattr(model.config, "video_token_id")]
        output = model.eval().generate(**inputs, max_new_tokens=count, do_sample=False, suppress_tokens=never)
        return output[0, inputs["input_ids"].shape[1] :]


class Hears(Sees):
    trainer = EncoderDecoderTrainer

    @staticmethod
    def rows():
        return [{"audio": multimodal.sound(seed, seconds)} for seed, seconds in enumerate([1, 1, 0.5, 0.8])]

    def prompt(self, model, row):
        return dict(self.processor(row["audio"]["array"], sampling_rate=multimodal.RATE, return_tensors="pt"))

    def decoded(self, model, row, opening, ids):
        output = model.eval()(**self.prompt(model, row), decoder_input_ids=torch.tensor([opening + ids[:-1]]))
        return policies.picked(output, ids)

    def log_probs(self, model, row):
        language = int(model.eval().detect_language(**self.prompt(model, row)))
        start, end = (multimodal.WHISPER_IDS[name] for name in ("<|startoftranscript|>", "<|notimestamps|>"))
        return self.decoded(model, row, [start, language, end], row["ids"])

    def supervised(self, model, row):
        start, *ids = self.processor.tokenizer(row["completion"])["input_ids"]
        return self.decoded(model, row, [start], ids)

    def greedy(self, model, row, count, **options):
        return model.eval().generate(**self.prompt(model, row), max_new_tokens=count, **options)[0]


LLAVA = Sees(multimodal.llava, multimodal.llava_processor(), "model.vision_tower")
QWEN = Sees(multimodal.qwen2_vl, multimodal.qwen2_vl_processor(), "model.visual")
WHISPER = Hears(multimodal.whisper, multimodal.whisper_processor(), "model.encoder")
every_kind = pytest.mark.parametrize("kind", [LLAVA, QWEN, WHISPER], ids=["llava", "qwen2_vl", "whisper"])


def answered(kind):
    return [row | {"completion": answer} for row, answer in zip(kind.rows(), ANSWERS, strict=True)]


def supervised_trainer(kind, model, rows, cls=None, settings=None, **given):
    args = tiny.arguments(
        CausalLMArguments if kind.trainer is CausalLMTrainer else tiny.TrainingArguments,
        **({"rows": 2, "accumulation": 2} | (settings or {})),
    )
    return (cls or kind.trainer)(model, args, train_dataset=rows, processing_class=kind.processor, **given)


def supervised_gradient(kind, model):
    return tiny.gradient_of(
        lambda copy: -torch.cat([kind.supervised(copy, row) for row in answered(kind)]).mean(), model
    )


def grpo_trainer(kind, model, rows=None, cls=CustomGRPOTrainer, **settings):
    arguments = {"processing_class": kind.processor} | settings.pop("arguments", {})
    return policies.trainer(model, cls, rows or kind.rows(), arguments=arguments, **({"accumulation": 2} | settings))


def check_grpo(kind, model, twin=None, **settings):
    start, trainer = copy.deepcopy(model), grpo_trainer(kind, model, **settings)
    actual = tiny.trained_gradient(trainer)
    rows = trainer.reward_funcs[0].rows
    tiny.assert_same_gradient(actual, policies.policy_gradient(start, rows, twin or kind.log_probs), 3e-4)
    assert policies.logged(trainer, "logprob_gap")[0] < 1e-3
    return trainer, actual
