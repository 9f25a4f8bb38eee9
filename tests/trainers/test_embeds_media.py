"""Vectors beside the images that a vision-language model reads by itself, and what else a processor's rows hold."""

import copy

import pytest
import torch
from torch import nn

from trainersmith import CausalLMTrainer, EmbedsArguments, EmbedsCollator, EmbedsGRPOTrainer, EmbedsTrainer
from trainersmith.errors import DataError
from trainersmith.models import LinearProjector, PromptedLM

import multimodal
import other_multimodal
import policies
import tiny

FAMILIES = {"llava": "<image>", "qwen2_vl": "<|vision_start|><|image_pad|><|vision_end|>"}


def rows():
    generator = torch.Generator().manual_seed(0)
    shapes = [("a<embeds>b", 2, (16, 16), "yes"), ("<embeds>cde", 1, None, "no"), ("fg<embeds>", 3, (24, 16), "h")]
    return [
        {"prompt": [{"role": "user", "content": text}], "prompt_embeds": torch.randn(n, 4, generator=generator)}
        | {"image": size and multimodal.picture(n, size), "completion": completion, "number": number}
        for number, (text, n, size, completion) in enumerate(shapes)
    ]


class Case:
    """A model, and each row's logits from `input_ids`, in which pad tokens hold the vectors' places."""

    def __init__(self, family, **overrides):
        self.family, self.processor = family, getattr(multimodal, f"{family}_processor")()
        lm = getattr(multimodal, family)(**overrides)
        self.model = PromptedLM(lm, LinearProjector(4, lm.get_input_embeddings().embedding_dim))
        self.twin = copy.deepcopy(self.model)

    def logits(self, model, row, ids):
        text = row["prompt"][0]["content"].replace("<embeds>", "<pad>" * len(row["prompt_embeds"]))
        text = f"u:{FAMILIES[self.family] if row['image'] else ''}{text}<eos>\na:"
        inputs = self.processor(text=[text], images=row["image"], return_tensors="pt")
        is_vector = torch.tensor([[token == tiny.PAD for token in inputs["input_ids"][0]] + [False] * len(ids)])
        for name, more in {
            "input_ids": ids,
            "attention_mask": [1] * len(ids),
            "mm_token_type_ids": [0] * len(ids),
        }.items():
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], torch.tensor([more], dtype=torch.long)], dim=1)

        def fill(table, args, output):
            return output.masked_scatter(is_vector[..., None], model.prompt_encoder(row["prompt_embeds"]))

        with model.lm.get_input_embeddings().register_forward_hook(fill):
            return model.lm(**inputs).logits

    def log_probs(self, model, row):
        return policies.picked(self.logits(model, rows()[row["number"]], row["ids"][:-1]), row["ids"])

    def nll_gradient(self):
        data = [row | {"ids": tiny.tokenizer()(row["completion"] + "<eos>")["input_ids"]} for row in rows()]
        return tiny.gradient_of(lambda twin: -torch.cat([self.log_probs(twin, row) for row in data]).mean(), self.twin)

    def greedy(self, row):
        ids = []
        while len(ids) < 4 and tiny.EOS not in ids:
            ids.append(int(self.logits(self.twin, row, ids)[0, -1, : tiny.VOCAB].argmax()))
        return self.processor.decode(ids, skip_special_tokens=True)

    def trainer(self, data=None, cls=EmbedsTrainer, **settings):
        args = tiny.arguments(EmbedsArguments, **settings)
        return cls(self.model, args, train_dataset=data or rows(), processing_class=self.processor)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_and_a_supervised_step_see_the_image_and_the_vectors(family):
    case = Case(family)
    trainer, expected = case.trainer(rows=2, accumulation=2), [case.greedy(row) for row in rows()]
    options = {"max_new_tokens": 4, "suppress_tokens": list(range(tiny.VOCAB, len(case.processor.tokenizer)))}
    own = case.model.generate(EmbedsCollator(case.processor)(rows()), **options)
    assert case.processor.batch_decode(own, skip_special_tokens=True) == expected
    assert trainer.generate(rows(), **options) == expected
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), case.nll_gradient())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_grpo_step_is_the_policy_gradient_and_encodes_each_image_once_a_pass(family):
    case, images = Case(family), []
    inner = case.model.lm.model
    tower = inner.vision_tower if family == "llava" else inner.visual
    tower.register_forward_pre_hook(
        lambda _, args, kwargs: images.append(len(kwargs.get("grid_thw", args[0]))), with_kwargs=True
    )
    arguments = {"processing_class": case.processor}
    trainer = policies.trainer(
        case.model, EmbedsGRPOTrainer, rows(), arguments=arguments, per_device_train_batch_size=12
    )
    gradient = tiny.trained_gradient(trainer)
    tiny.assert_same_gradient(
        gradient, policies.policy_gradient(case.twin, trainer.reward_funcs[0].rows, case.log_probs)
    )
    assert policies.logged(trainer, "logprob_gap")[0] < 1e-4
    assert sum(images) == 4  # two images, for sampling and for the loss


def test_a_placeholder_is_told_from_unused_tokens_with_the_same_embedding():
    case = Case("qwen2_vl", vocab_size=tiny.VOCAB + 60)
    for model in case.model, case.twin:
        weight = model.get_input_embeddings().weight.data
        weight[[2, *range(tiny.VOCAB + 4, len(weight))]] = weight[tiny.VOCAB].clone()
    tiny.assert_same_gradient(tiny.trained_gradient(case.trainer()), case.nll_gradient())


def test_a_batch_whose_rows_have_empty_lists_for_images_is_text(caplog):
    case = Case("llava")
    data = [rows()[1] | {"images": [], "pixel_values": []}]
    gradient = tiny.trained_gradient(case.trainer(data))
    case.model = case.twin
    tiny.assert_same_gradient(gradient, tiny.trained_gradient(case.trainer(rows()[1:2])))
    assert "never gets" not in caplog.text


def test_a_column_for_each_token_that_the_tokens_do_not_decide_is_refused():
    row = {"input_ids": [3, 3, *[tiny.VOCAB] * 4], "token_type_ids": [0, 1, 0, 0, 0, 0], "completion": "a"}
    with pytest.raises(DataError, match="'token_type_ids' doesn't follow"):
        Case("llava").trainer([row | {"pixel_values": torch.ones(3, 8, 8), "prompt_embeds": torch.ones(4)}]).train()


def test_an_override_that_keeps_the_placeholders_keeps_the_images():
    class RightPadded(EmbedsTrainer):
        def embed_prompt(self, model, batch):
            return tuple(torch.cat([each, torch.zeros_like(each)], dim=1) for each in model.embed_prompt(batch))

    case = Case("qwen2_vl")
    tiny.assert_same_gradient(tiny.trained_gradient(case.trainer(cls=RightPadded)), case.nll_gradient())


def test_a_processors_tensors_in_the_rows_train_as_the_image_does():
    case, data = Case("qwen2_vl"), []
    in_front = [row | {"prompt": "ab"} for row in rows()]
    for row in in_front:
        text = (FAMILIES["qwen2_vl"] if row["image"] else "") + "ab"
        ready = case.processor(text=[text], images=row["image"], return_tensors="pt")
        data.append({name: row[name] for name in ("prompt_embeds", "completion")} | dict(ready))
    expected = tiny.trained_gradient(case.trainer(in_front))
    case.model = case.twin
    tiny.assert_same_gradient(tiny.trained_gradient(case.trainer(data)), expected)
    assert expected["lm.model.visual.patch_embed.proj.weight"].any()


@pytest.mark.parametrize("has_processor", [True, False])
def test_an_image_that_a_marker_names_goes_to_the_encoder_alone(has_processor):
    processor = multimodal.llava_processor()
    data = [{"prompt": "a<embeds:image>", "image": multimodal.picture(0, (4, 4)), "completion": "b"}]
    given = {"processing_class": processor if has_processor else processor.tokenizer, "train_dataset": data}
    encoder = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten())
    gradient = tiny.trained_gradient(
        EmbedsTrainer(multimodal.llava(), tiny.arguments(), prompt_encoder=encoder, **given)
    )
    assert gradient["prompt_encoder.0.weight"].any()
    assert not any(value.any() for name, value in gradient.items() if "vision_tower" in name)


def test_an_image_that_nothing_reads_draws_a_warning(caplog):
    given = {"processing_class": multimodal.llava_processor(), "prompt_encoder": nn.Linear(4, 16)}
    data = [row | {"images": [row.pop("image")]} for row in rows()]
    EmbedsTrainer(tiny.lm(), tiny.arguments(max_steps=2), train_dataset=data, **given).train()
    assert caplog.text.count("'images', which the model never gets") == 1


def test_a_tools_result_is_read_but_not_learned():
    answer = [{"role": role, "content": role[-1]} for role in ("assistant", "tool", "assistant")]
    row = {"messages": [{"role": "user", "content": "q"}, *answer]}
    model, tokenizer = PromptedLM(tiny.lm()), tiny.tokenizer()
    ids = tokenizer("u:q<eos>\na:t<eos>\nt:l<eos>\na:t<eos>", return_tensors="pt")["input_ids"]
    labels = torch.full_like(ids, -100)
    labels[0, [7, 8, -2, -1]] = ids[0, [7, 8, -2, -1]]
    expected = tiny.gradient_of(lambda twin: twin.lm(ids, labels=labels).loss, model)
    trainer = EmbedsTrainer(model, tiny.arguments(), train_dataset=[row], processing_class=tokenizer)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_grpo_writes_chats_with_the_configs_template_options():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ first }}{{ second }}"
    data = [{"prompt": [{"role": "user", "content": ""}], "chat_template_kwargs": {"second": "c"}}] * 2
    seen = []

    class Watching(EmbedsGRPOTrainer):
        def embed_prompt(self, model, batch):
            seen.extend(tokenizer.batch_decode(batch["prompt_ids"]))
            return model.embed_prompt(batch)

    options = {"chat_template_kwargs": {"first": "a", "second": "b"}, "arguments": {"processing_class": tokenizer}}
    policies.trainer(tiny.lm(), Watching, data, **options).train()
    assert set(seen) == {"ac"}


@pytest.mark.parametrize("family", ["gemma3", "paligemma", "idefics3", "qwen3_vl", "qwen2_audio"])
def test_a_prompt_without_vectors_trains_and_generates_as_its_token_ids_do(family):
    media = [{"image": multimodal.picture(seed)} for seed in range(2)]
    media = [{"audio": multimodal.sound(seed)} for seed in range(2)] if family == "qwen2_audio" else media
    data = [{"prompt": text, "completion": "ok"} | own for text, own in zip(["a", "b c"], media, strict=True)]
    results = []
    for cls in CausalLMTrainer, EmbedsTrainer:
        model, processor = getattr(other_multimodal, family)()
        trainer = cls(model, tiny.arguments(), train_dataset=data, processing_class=processor)
        texts = trainer.generate([row | {"completion": None} for row in data], max_new_tokens=3)
        results.append((texts, {k.removeprefix("lm."): v for k, v in tiny.trained_gradient(trainer).items()}))
    assert results[1][0] == results[0][0]
    tiny.assert_same_gradient(results[1][1], results[0][1])
