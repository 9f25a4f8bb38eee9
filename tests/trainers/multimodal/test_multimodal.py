"""Images and audio in the loss, generation, sampling, scoring and the reference, against each row run alone."""

import copy
from dataclasses import dataclass
from typing import Any

import peft
import pytest
import torch
from torch import nn
from transformers import LlavaForConditionalGeneration

from trainersmith import (
    CausalLMArguments,
    CausalLMTrainer,
    CustomGRPOTrainer,
    EncoderDecoderTrainer,
    TextLossArguments,
    TextLossTrainer,
)
from trainersmith.errors import DataError, ModelError, SettingError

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


@every_kind
def test_a_supervised_step_is_the_row_by_row_gradient(kind):
    expected = supervised_gradient(kind, kind.build())
    trainer = supervised_trainer(kind, kind.build(), answered(kind))
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected, 3e-4)
    assert trainer.fast_path_report()["light_head"]


@every_kind
def test_greedy_generation_is_the_models_own(kind):
    model, rows = kind.build(), answered(kind)
    expected = kind.processor.batch_decode([kind.greedy(model, row, 6) for row in rows], skip_special_tokens=True)
    assert expected[0] != expected[1]
    trainer = supervised_trainer(kind, model, rows)
    assert trainer.generate(rows, max_new_tokens=6) == expected
    assert trainer.fast_path_report()["cached_decoding"]

    trainer.args.predict_with_generate, trainer.args.generation_max_length = True, 6
    assert kind.processor.batch_decode(trainer.predict(rows).predictions, skip_special_tokens=True) == expected


def test_whisper_generates_in_the_language_that_is_asked_for():
    model, rows = multimodal.whisper(), WHISPER.rows()
    expected = [WHISPER.greedy(model, row, 6, language="de", task="translate") for row in rows]
    texts = supervised_trainer(WHISPER, model, None).generate(rows, max_new_tokens=6, language="de", task="translate")
    assert texts == WHISPER.processor.batch_decode(expected, skip_special_tokens=True)


def test_a_beam_search_sees_the_images():
    model, rows = multimodal.qwen2_vl(), QWEN.rows()
    options = {"max_new_tokens": 4, "num_beams": 3, "suppress_tokens": [tiny.VOCAB, tiny.VOCAB + 1]}
    inputs = [QWEN.prompt(model, row) for row in rows]
    expected = [model.eval().generate(**each, **options)[0, each["input_ids"].shape[1] :] for each in inputs]
    texts = supervised_trainer(QWEN, model, None).generate(rows, **options)
    assert texts == QWEN.processor.batch_decode(expected, skip_special_tokens=True)


@every_kind
def test_a_grpo_step_is_the_row_by_row_gradient(kind):
    trainer, gradient = check_grpo(kind, kind.build())
    assert any(value.any() for name, value in gradient.items() if name.startswith(kind.encoder))
    report = trainer.fast_path_report()
    assert report["light_head"] and report["cached_decoding"] and (report["shared_prompt"] or kind is WHISPER)


@every_kind
def test_in_grpo_the_encoder_runs_once_a_prompt_in_each_pass(kind):
    model, rows, sizes = kind.build(), kind.rows()[:2], []
    model.generation_config.language = "en"
    first_layer = next(each for each in model.modules() if isinstance(each, nn.Conv1d | nn.Conv2d | nn.Conv3d))
    first_layer.register_forward_hook(lambda _, inputs, output: sizes.append(output.numel()))
    kind.log_probs(model, rows[0] | {"ids": [3]})
    one_prompt = sizes[-1]
    sizes.clear()
    grpo_trainer(kind, model, rows, accumulation=1, run_checks=False).train()
    assert sum(sizes) == 2 * 2 * one_prompt  # Two prompts, in sampling and in the loss.


@every_kind
def test_the_reference_gets_the_same_prompt(kind):
    reference, seen = kind.build(), []
    with torch.no_grad():
        next(reference.get_submodule(kind.encoder).parameters()).mul_(-1)

    def loss(outputs, batch):
        seen.extend(zip(batch["row"].tolist(), batch["labels"], outputs.ref_log_probs, strict=True))
        return outputs.loss

    rows = [row | {"row": number} for number, row in enumerate(kind.rows())]
    policy = kind.build()
    grpo_trainer(
        kind, policy, rows, beta=0.1, learning_rate=0.0, arguments={"ref_model": reference, "loss": loss}
    ).train()
    reference.detect_language = getattr(policy, "detect_language", None)
    assert len(seen) == 16
    for number, labels, actual in seen:
        expected = kind.log_probs(reference, rows[number] | {"ids": labels[labels >= 0].tolist()})
        torch.testing.assert_close(actual[labels >= 0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", [LLAVA, QWEN, WHISPER, "t5"], ids=["llava", "qwen2_vl", "whisper", "t5"])
def test_the_text_loss_has_the_estimators_gradient(kind, monkeypatch):
    from trainersmith.core.sequences import text_loss

    if kind == "t5":
        kind = Sees(policies.t5, tiny.tokenizer(), "encoder")
        kind.rows, kind.log_probs = lambda: [{"prompt": each} for each in policies.PROMPTS], policies.log_probs_alone
    drawn, sample = [], text_loss._sample
    monkeypatch.setattr(text_loss, "_sample", lambda *args: drawn.append(sample(*args)) or drawn[-1])
    model, rows, losses = kind.build(), kind.rows(), torch.rand(4, 3, generator=torch.Generator().manual_seed(0))
    start = copy.deepcopy(model)
    args = tiny.arguments(TextLossArguments, num_samples=3, max_sample_length=3, train_sampling_strategy="sequential")
    trainer = TextLossTrainer(
        model, args, train_dataset=rows, processing_class=kind.processor, text_loss=lambda *_: losses.flatten()
    )
    actual = tiny.trained_gradient(trainer)

    def objective(copy):
        log_probs = [kind.log_probs(copy, rows[i // 3] | {"ids": ids}).sum() for i, ids in enumerate(drawn[0])]
        return ((losses - (losses.sum(1, keepdim=True) - losses) / 2).flatten() * torch.stack(log_probs)).mean()

    tiny.assert_same_gradient(actual, tiny.gradient_of(objective, start), 3e-4)


class Tinted(nn.Module):
    """Learns to change the pictures, by an amount that starts at zero and differs between equal rows."""

    def __init__(self):
        super().__init__()
        self.vlm, self.tint = multimodal.llava(), nn.Parameter(torch.zeros(3, 1, 1))

    def forward(self, input_ids, attention_mask, pixel_values=None):
        tinted = None if pixel_values is None else pixel_values.flip(-1) + self.tint
        return self.vlm(input_ids=input_ids, attention_mask=attention_mask, pixel_values=tinted).logits


class PassesOn(nn.Module):
    def __init__(self):
        super().__init__()
        self.vlm = multimodal.llava()

    def forward(self, **inputs):
        return {"logits": 2 * self.vlm(**inputs).logits}


class Subclass(LlavaForConditionalGeneration):
    def forward(self, input_ids=None, pixel_values=None, **kwargs):
        return super().forward(input_ids, None if pixel_values is None else -pixel_values, **kwargs)


def with_lora():
    return peft.get_peft_model(
        multimodal.llava(), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    )


@pytest.mark.parametrize("build", [Tinted, PassesOn, lambda: Subclass(multimodal.llava().config), with_lora])
def test_grpo_runs_the_users_own_forward_on_the_images(build):
    check_grpo(LLAVA, build(), activation_checkpointing=build is with_lora)


def test_images_within_the_chat_are_read_too():
    rows = [
        {"prompt": chat([{"type": "image", "image": row["images"][0]}]), "number": n}
        for n, row in enumerate(LLAVA.rows()[:2])
    ]

    def twin(copy, row):
        return LLAVA.log_probs(
            copy, {"prompt": chat(""), "images": LLAVA.rows()[row["number"]]["images"], "ids": row["ids"]}
        )

    check_grpo(LLAVA, Tinted(), twin, rows=rows, accumulation=1)


def test_an_override_may_give_each_sample_its_own_image():
    class Noisy(CustomGRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            rows = [row | {"images": [multimodal.picture(place)]} for place, row in enumerate(inputs)]
            return super()._generate_and_score_completions(rows)

    check_grpo(LLAVA, multimodal.llava(), cls=Noisy)


@pytest.mark.parametrize("kind", [LLAVA, QWEN], ids=["llava", "qwen2_vl"])
def test_ready_tensors_in_rows_reach_generation_and_grpo(kind):
    model, rows = kind.build(), kind.rows()[:2]
    ready = [kind.prompt(model, row) | {"number": number} for number, row in enumerate(rows)]
    tokenizer = kind.processor.tokenizer
    expected = tokenizer.batch_decode([kind.greedy(model, row, 6) for row in rows], skip_special_tokens=True)
    assert (
        CausalLMTrainer(model, tiny.arguments(), processing_class=tokenizer).generate(ready, max_new_tokens=6)
        == expected
    )

    def twin(copy, row):
        return kind.log_probs(copy, rows[row["number"]] | {"ids": row["ids"]})

    check_grpo(kind, model, twin, rows=ready, accumulation=1, arguments={"processing_class": tokenizer})


@pytest.mark.parametrize("kind", [LLAVA, QWEN], ids=["llava", "qwen2_vl"])
def test_a_processors_own_batches_are_split_by_their_placeholders(kind):
    def collate(rows):
        texts = [
            kind.processor.apply_chat_template(
                chat(
                    [{"type": "image"}] * len(row["images"]) + [{"type": "text", "text": row["prompt"][0]["content"]}]
                ),
                add_generation_prompt=True,
            )
            for row in rows
        ]
        images = [image for row in rows for image in row["images"]]
        batch = kind.processor(text=texts, images=images, padding=True, return_tensors="pt")
        return {**batch, "labels": torch.full_like(batch["input_ids"], -100)}

    model, rows = kind.build(), kind.rows()
    settings = {"predict_with_generate": True, "generation_max_length": 6, "remove_unused_columns": False}
    predicted = (
        supervised_trainer(kind, model, None, settings=settings, data_collator=collate).predict(rows).predictions
    )
    expected = kind.processor.batch_decode([kind.greedy(model, row, 6) for row in rows], skip_special_tokens=True)
    assert kind.processor.batch_decode(predicted, skip_special_tokens=True) == expected


def test_a_compute_loss_written_for_trainer_gets_only_the_models_columns():
    class Own(CausalLMTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            assert inputs.keys() == {"input_ids", "attention_mask", "labels", "pixel_values"}
            return model(**inputs).loss

    trainer = supervised_trainer(LLAVA, multimodal.llava(), answered(LLAVA), Own, {"rows": 4, "accumulation": 1})
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), supervised_gradient(LLAVA, multimodal.llava()), 3e-4)


class Styled(nn.Module):
    """Reads a column that no processor knows."""

    def __init__(self):
        super().__init__()
        self.lm = tiny.lm()

    def forward(self, input_ids, attention_mask, style):
        embeds = self.lm.get_input_embeddings()(input_ids) + style[:, None]
        return self.lm(inputs_embeds=embeds, attention_mask=attention_mask).logits


def styled_rows():
    styles = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
    return [
        {"prompt": prompt, "style": style}
        for prompt, style in zip(["hi", "hi", "a longer one", "16 tokens, to be"], styles, strict=True)
    ]


def styled_logits(model, row, ids):
    tokens = torch.tensor([tiny.tokenizer()(row["prompt"])["input_ids"] + ids])
    return model(tokens, torch.ones_like(tokens), row["style"][None])


def test_any_column_that_the_forward_names_reaches_generation_and_grpo():
    model, rows, tokenizer = Styled(), styled_rows(), tiny.tokenizer()
    expected = [
        tokenizer.decode(styled_logits(model, row, [])[0, -1].argmax(), skip_special_tokens=True) for row in rows
    ]
    assert (
        CausalLMTrainer(model, tiny.arguments(), processing_class=tokenizer).generate(rows, max_new_tokens=1)
        == expected
    )

    def twin(copy, row):
        return policies.picked(styled_logits(copy, row, row["ids"][:-1]), row["ids"])

    check_grpo(Sees(None, tokenizer, ""), model, twin, rows=rows)


def test_nothing_is_dropped_in_silence():
    tokenizer = LLAVA.processor.tokenizer
    rows = [{"prompt": "what?", "completion": "a", "image": multimodal.picture(0)}] * 4
    with pytest.raises(DataError, match="no processor"):
        CausalLMTrainer(multimodal.llava(), tiny.arguments(), train_dataset=rows, processing_class=tokenizer).train()
    with pytest.raises(DataError, match="no processor"):
        grpo_trainer(LLAVA, multimodal.llava(), rows, arguments={"processing_class": tokenizer}).train()

    class OwnGenerate(Styled):
        def generate(self, input_ids, generation_config):
            return input_ids

    with pytest.raises(ModelError, match="'style', but its generate"):
        policies.trainer(OwnGenerate(), rows=styled_rows()).train()
    with pytest.raises(SettingError, match="would lose 'style'"):
        policies.trainer(Styled(), rows=styled_rows(), arguments={"rollout_func": lambda *_: {}}).train()


def test_a_resume_within_a_cycle_scores_with_the_images():
    settings = {
        "max_steps": 2,
        "accumulation": 1,
        "steps_per_generation": 2,
        "save_strategy": "steps",
        "save_steps": 1,
        "learning_rate": 0.05,
    }
    whole, resumed = (grpo_trainer(QWEN, multimodal.qwen2_vl(), **settings) for _ in range(2))
    whole.train()
    resumed.train("out/checkpoint-1")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
