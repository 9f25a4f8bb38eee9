"""Images and other conditions through the user's own forward, collator and overrides."""

import peft
import pytest
import torch
from datasets import Dataset
from torch import nn
from transformers import LlavaForConditionalGeneration

from trainersmith import (
    CausalLMTrainer,
    CustomGRPOTrainer,
    EmbedsGRPOTrainer,
    EmbedsTrainer,
)
from trainersmith.errors import DataError, ModelError, SettingError

import multimodal
import policies
import tiny
from modalities import (
    LLAVA,
    QWEN,
    Sees,
    answered,
    chat,
    check_grpo,
    grpo_trainer,
    supervised_gradient,
    supervised_trainer,
)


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


def test_an_override_may_rewrite_the_prompts_beside_their_images():
    class Polite(CustomGRPOTrainer):
        def _tokenize_prompts(self, prompts):
            please = [{"type": "text", "text": " please"}]
            return super()._tokenize_prompts([chat(prompt[0]["content"] + please) for prompt in prompts])

    def twin(copy, row):
        return QWEN.log_probs(copy, row | {"prompt": chat(row["prompt"][0]["content"][-1]["text"] + " please")})

    check_grpo(QWEN, multimodal.qwen2_vl(), twin, cls=Polite)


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


def test_such_a_column_reaches_the_language_model_of_the_embedding_trainers():
    class TakesEmbeds(Styled):
        def get_input_embeddings(self):
            return self.lm.get_input_embeddings()

        def forward(self, inputs_embeds, attention_mask, style):
            return self.lm(inputs_embeds=inputs_embeds + style[:, None], attention_mask=attention_mask).logits

    def twin(copy, row):
        tokens = torch.tensor([tokenizer(row["prompt"])["input_ids"] + row["ids"][:-1]])
        return policies.picked(Styled.forward(copy.lm, tokens, torch.ones_like(tokens), row["style"][None]), row["ids"])

    rows, tokenizer = styled_rows(), tiny.tokenizer()
    expected = CausalLMTrainer(Styled(), tiny.arguments(), processing_class=tokenizer).generate(rows, max_new_tokens=3)
    trainer = EmbedsTrainer(TakesEmbeds(), tiny.arguments(), processing_class=tokenizer)
    assert trainer.generate(rows, max_new_tokens=3) == expected
    check_grpo(Sees(None, tokenizer, ""), trainer.model, twin, rows=rows, cls=EmbedsGRPOTrainer)


def test_remove_unused_columns_leaves_what_the_forward_names():
    rows = Dataset.from_list([row | {"style": row["style"].tolist(), "unused": 0} for row in styled_rows()])
    trainer = policies.trainer(Styled(), rows=rows, remove_unused_columns=True)
    trainer.train()
    assert trainer.reward_funcs[0].rows[0].keys() == {"prompt", "style", "completions", "ids", "reward"}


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
