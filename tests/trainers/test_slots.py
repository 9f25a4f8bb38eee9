"""Named slots in both trainers, against each row put together by hand."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from torch import nn

from trainersmith import EmbedsArguments, EmbedsCollator, EmbedsGRPOTrainer, EmbedsTrainer, TaskTrainer
from trainersmith.errors import CheckpointError, DataError, ModelError
from trainersmith.models import LinearProjector, PromptedLM, SoftPrompt

import policies
import tiny

TOKENIZER = tiny.tokenizer()


class Mean(nn.Linear):
    def forward(self, vectors):
        return super().forward(vectors.mean(1, keepdim=True))


def rows():
    generator = torch.Generator().manual_seed(0)
    prompts = {
        "see <embeds:before> and <embeds:after>:": {"before": 2, "after": 3},
        "<embeds:after><embeds:before>": {"before": 1, "after": 2},
        "only <embeds:after>": {"after": 1},
        "<embeds:before> first": {"before": 3, "prompt_embeds": 2},
        "a<embeds:after><embeds>b": {"after": 2, "prompt_embeds": 1},
        "none": {},
    }
    return [
        {"prompt": prompt, "completion": prompt[-3:].strip(">:")}
        | {name: torch.randn(count, 4, generator=generator) for name, count in counts.items()}
        for prompt, counts in prompts.items()
    ]


def tied():
    return dict.fromkeys(["before", "after"], Mean(4, 16)) | {"prompt_embeds": LinearProjector(4, 16)}


ENCODERS = {
    "one for each": lambda: {"before": nn.Linear(4, 16), "after": Mean(4, 16), "prompt_embeds": nn.Linear(4, 16)},
    "one for all": lambda: Mean(4, 16),
    "tied": tied,
}


def embed(model, ids):
    return model.lm.get_input_embeddings()(torch.tensor(ids, dtype=torch.long))


def prompt_by_hand(model, row):
    text, parts = row["prompt"], []
    if row.get("prompt_embeds") is not None and "<embeds>" not in text:
        text = "<embeds>" + text
    for piece in re.split("(<embeds.*?>)", text):
        if not piece.startswith("<embeds"):
            parts.append(embed(model, TOKENIZER(piece)["input_ids"]))
            continue
        name, encoder = piece[8:-1] or "prompt_embeds", model.prompt_encoder
        encoder = encoder[name] if isinstance(encoder, nn.ModuleDict) else encoder
        if isinstance(encoder, SoftPrompt):
            parts.append(encoder.embeddings)
        elif isinstance(encoder, nn.Sequential):
            parts += [encoder(torch.tensor(np.array(each))[None, None] / 255) for each in row[name]]
        else:
            parts.append(encoder(row[name][None])[0])
    return torch.cat(parts)


def log_probs_alone(model, row):
    embeds = torch.cat([prompt_by_hand(model, row), embed(model, row["ids"][:-1])])
    return policies.picked(model.lm(inputs_embeds=embeds[None]), row["ids"])


def nll_gradient(model, data):
    data = [row | {"ids": TOKENIZER(row["completion"] + "<eos>")["input_ids"]} for row in data]
    return tiny.gradient_of(lambda copy: -torch.cat([log_probs_alone(copy, row) for row in data]).mean(), model)


def supervised(encoder, data=None, cls=EmbedsTrainer, **settings):
    given = {"train_dataset": data or rows(), "processing_class": TOKENIZER, "prompt_encoder": encoder}
    return cls(tiny.lm(), tiny.arguments(EmbedsArguments, **settings), **given)


def grpo(encoder, data=None, **settings):
    settings = {"accumulation": 3, "arguments": {"prompt_encoder": encoder}} | settings
    return policies.trainer(tiny.lm(), EmbedsGRPOTrainer, data or rows(), **settings)


@pytest.mark.parametrize("settings", [{}, {"rows": 1, "accumulation": 6}])
@pytest.mark.parametrize("encoders", ENCODERS)
def test_a_supervised_step_is_the_gradient_of_the_rows_alone(encoders, settings):
    trainer = supervised(ENCODERS[encoders](), **settings)
    expected = nll_gradient(trainer.model, rows())
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@pytest.mark.parametrize("encoders", ENCODERS)
def test_a_grpo_step_is_the_policy_gradient_and_the_reference_keeps_every_encoder(encoders):
    trainer = grpo(ENCODERS[encoders](), beta=0.1, use_bias_correction_kl=False, learning_rate=1.0)
    before, seen = copy.deepcopy(trainer.model), trainer.reward_funcs[0].rows
    gradient = tiny.trained_gradient(trainer)
    tiny.assert_same_gradient(gradient, policies.policy_gradient(before, seen, log_probs_alone))
    assert all(value.any() for name, value in gradient.items() if name.startswith("prompt_encoder"))
    kl = trainer.evaluate(rows()[:2])["eval_kl"]
    behind = torch.cat([log_probs_alone(before, row) - log_probs_alone(trainer.model, row) for row in seen[24:]])
    assert kl == pytest.approx((behind.exp() - behind - 1).mean().item(), rel=1e-3)


def test_greedy_generation_is_the_language_models_own():
    trainer = supervised(ENCODERS["one for each"]())
    model, options = trainer.model.eval(), {"max_new_tokens": 5, "do_sample": False}
    own = [model.lm.generate(inputs_embeds=prompt_by_hand(model, row)[None], **options)[0] for row in rows()]
    expected = TOKENIZER.batch_decode(own, skip_special_tokens=True)
    assert trainer.generate(rows(), **options) == expected and len(set(expected)) > 3
    batch = EmbedsCollator(TOKENIZER)(rows())
    assert TOKENIZER.batch_decode(model.generate(batch, **options), skip_special_tokens=True) == expected


def test_an_encoder_whose_slot_the_batch_lacks_gets_a_zero_gradient():
    """Under DDP, a process that gave it none would leave the others waiting."""
    model = PromptedLM(tiny.lm(), ENCODERS["one for each"]() | {"task": SoftPrompt(2, 16)})
    model.embed_prompt(EmbedsCollator(TOKENIZER)(rows()[-1:]))[0].sum().backward()
    assert all(p.grad is not None and not p.grad.any() for p in model.prompt_encoder.parameters())


def test_pictures_and_a_soft_prompt_fill_slots():
    pixels = np.random.default_rng(0).integers(0, 256, (3, 4, 4), dtype=np.uint8)
    pictures = [Image.fromarray(each) for each in pixels]
    data = [
        {"prompt": "<embeds:task>a<embeds:images>", "images": pictures[:2], "completion": "b"},
        {"prompt": "<embeds:images>c", "images": pictures[2:], "completion": "de"},
        {"prompt": "f<embeds:task>", "images": [], "completion": "g"},
    ]
    encoders = {"images": nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten()), "task": SoftPrompt(2, 16)}
    trainer = supervised(encoders, Dataset.from_list(data))
    expected = nll_gradient(trainer.model, data)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)

    trainer = grpo(encoders, data, per_device_train_batch_size=4)
    before = copy.deepcopy(trainer.model)
    gradient = tiny.trained_gradient(trainer)
    tiny.assert_same_gradient(gradient, policies.policy_gradient(before, trainer.reward_funcs[0].rows, log_probs_alone))


def test_an_override_may_keep_any_modules_in_a_module_dict():
    class Own(EmbedsTrainer):
        def embed_prompt(self, model, batch):
            return model.prompt_encoder["after"](batch["after"]), batch["after_mask"]

    data = [
        {"prompt": "<embeds:after>", "before": 1.0} | {k: row[k] for k in ("after", "completion")} for row in rows()[:3]
    ]
    trainer = supervised(nn.ModuleDict({"before": nn.Identity(), "after": nn.Linear(4, 16)}), data, Own)
    expected = nll_gradient(trainer.model, data)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@pytest.mark.parametrize("build", [supervised, grpo])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"after": None}, "<embeds:after> in its prompt, but nothing in 'after'"),
        ({"prompt": "a"}, "'after', but no <embeds:after>"),
        ({"before": [1.0] * 4}, "'before', but no <embeds:before>"),
        ({"prompt": "<embeds:after><embeds:afer>"}, "<embeds:afer>, but prompt_encoder has only 'before', 'after'"),
        ({"prompt_embeds": [1.0] * 4}, "<embeds>, but prompt_encoder has only"),
        ({"after": [1.0] * 5}, r"after of shape \(1, 5\), but the model takes vectors of width 4"),
    ],
)
def test_a_row_that_does_not_fit_the_slots_is_named(fault, message, build):
    data = [rows()[2]] * 4 + [rows()[2] | fault, rows()[2]]
    with pytest.raises(DataError, match=f"Row 4 of train_dataset .*{message}"):
        build({"before": nn.Linear(4, 16), "after": nn.Linear(4, 16)}, data).train()


def test_a_dict_that_cannot_be_a_module_is_named():
    with pytest.raises(ModelError, match=r"prompt_encoder\['a'\] is a NoneType"):
        PromptedLM(tiny.lm(), {"a": None})
    with pytest.raises(ModelError, match=r"'items'.*Rename that slot"):
        PromptedLM(tiny.lm(), {"items": nn.Identity()})


def test_a_saved_model_asks_only_for_classes_of_ones_own_and_keeps_its_ties():
    model = PromptedLM(tiny.lm().requires_grad_(False), tied() | {"raw": nn.Identity()})
    model.save_pretrained("saved")
    assert json.loads(Path("saved/prompted_lm.json").read_text())["format_version"] == 1
    with pytest.raises(CheckpointError, match=re.escape("prompt_encoder={'before': Mean(...)}")):
        PromptedLM.from_pretrained("saved")
    with pytest.raises(CheckpointError, match="no slot 'afer'"):
        PromptedLM.from_pretrained("saved", prompt_encoder={"afer": Mean(4, 16)})
    loaded = PromptedLM.from_pretrained("saved", prompt_encoder={"after": Mean(4, 16)})
    assert loaded.prompt_encoder["before"] is loaded.prompt_encoder["after"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    given = {"processing_class": TOKENIZER, "prompt_encoder": {"before": Mean(4, 16)}}
    continued = EmbedsGRPOTrainer("saved", policies.Reward(), policies.config(), rows(), **given)
    torch.testing.assert_close(continued.model.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("build", "settings"), [(supervised, {"rows": 2}), (grpo, {"accumulation": 1, "beta": 0.1})])
def test_a_resumed_run_is_the_uninterrupted_one(build, settings):
    settings = settings | {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    whole, resumed = (build(tied(), optim="adamw_torch", learning_rate=0.05, **settings) for _ in range(2))
    whole.train()
    resumed.train("out/checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("encoder", [lambda: "MLPProjector", tied])
def test_the_task_trainer_fills_slots(encoder):
    settings = {"output_dir": "run", "max_steps": 1, "use_cpu": True, "save_strategy": "no"}
    given = {"train_dataset": rows()[:3], "tokenizer": TOKENIZER, "prompt_encoder": encoder()}
    trainer = TaskTrainer(settings, "embeds_to_text", tiny.lm(), **given).trainer
    gradient = tiny.trained_gradient(trainer)
    assert next(value for name, value in gradient.items() if name.startswith("prompt_encoder")).any()
