"""TRL's own features, which must work as they do under `GRPOTrainer`."""

import copy

import pytest
import torch
from datasets import Dataset
from PIL import Image
from transformers import (
    AutoModelForSequenceClassification,
    CLIPImageProcessor,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)
from trl import GRPOConfig, GRPOTrainer

from trainersmith import CustomGRPOTrainer, Term

import policies
import tiny
from policies import PROMPTS, logged, trainer


def assert_trains_as_under_trl(build, rows, arguments=dict, **settings):
    gradients, rewards = [], []
    for cls in (GRPOTrainer, CustomGRPOTrainer):
        grpo = trainer(build(), cls, rows, GRPOConfig, arguments(), **({"generation_kwargs": None} | settings))
        gradients.append(tiny.trained_gradient(grpo))
        rewards.append(logged(grpo, "reward"))
    assert rewards[1] == pytest.approx(rewards[0])
    tiny.assert_same_gradient(gradients[1], gradients[0], 1e-3)
    return grpo


CHATS = Dataset.from_dict({"prompt": [[{"role": "user", "content": prompt}] for prompt in PROMPTS]})


def test_chats_several_rewards_and_a_reward_model_work_as_under_trl():
    def arguments():
        torch.manual_seed(1)
        judge = AutoModelForSequenceClassification.from_config(tiny.lm_config(num_labels=1))
        tokenizers = [None, tiny.tokenizer()]
        return {"reward_funcs": [policies.Reward(), judge], "reward_processing_classes": tokenizers}

    assert_trains_as_under_trl(tiny.lm, CHATS, arguments, reward_weights=[0.2, 1.0], log_completions=True)


def test_a_rollout_function_works_as_under_trl(monkeypatch):
    def rollout(prompts, trainer):
        completions = [[5 + row, 9, 11, tiny.EOS] for row in range(len(prompts))]
        extra = {"logprobs": [[-1.0] * 4] * len(prompts), "env_mask": [[1, 0, 1, 1]] * len(prompts)}
        return {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": completions} | extra

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    grpo = assert_trains_as_under_trl(
        tiny.lm, Dataset.from_dict({"prompt": PROMPTS}), lambda: {"rollout_func": rollout}
    )
    assert logged(grpo, "logprob_gap")[0] > 0.5


def test_a_loss_of_your_own_sees_the_environments_tokens_and_does_not_train_on_them(monkeypatch):
    ids, written = [5, 9, 11, 7, tiny.EOS], [1, 0, 0, 1, 1]

    def rollout(prompts, trainer):
        columns = {"completion_ids": ids, "logprobs": [-1.0] * 5, "env_mask": written}
        rows = {name: [each] * len(prompts) for name, each in columns.items()}
        return rows | {"prompt_ids": trainer.processing_class(prompts)["input_ids"]}

    def objective(model):
        return -policies.log_probs_alone(model, {"prompt": "abc", "ids": ids})[torch.tensor(written).bool()].mean()

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    given = {"rollout_func": rollout, "loss": lambda outputs, batch: Term(-outputs.log_probs, per="token")}
    grpo = trainer(tiny.lm(), rows=[{"prompt": "abc"}] * 2, arguments=given)
    tiny.assert_same_gradient(tiny.trained_gradient(grpo), tiny.gradient_of(objective, tiny.lm()))


def test_tool_calls_work_as_under_trl():
    def double(number: int) -> int:
        """Doubles a number.

        Args:
            number: The number.
        """
        return 2 * number

    def arguments():
        return {"processing_class": policies.tool_tokenizer(), "tools": [double]}

    def build():
        model = tiny.lm()
        model.generation_config.eos_token_id = list(range(1, 24))
        return model

    grpo = assert_trains_as_under_trl(build, CHATS, arguments, max_completion_length=30, max_tool_calling_iterations=2)
    assert logged(grpo, "tools/call_frequency")[0] > 0 and logged(grpo, "logprob_gap")[0] < 1e-4


def test_images_work_as_under_trl():
    def processor():
        tokenizer = tiny.tokenizer()
        tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
        template = (
            "{% for m in messages %}{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endfor %}"
        )
        images = CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
        return LlavaProcessor(images, tokenizer, 4, "default", template, num_additional_image_tokens=1)

    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = LlavaConfig(
        vision_config=vision, text_config=tiny.lm_config(vocab_size=tiny.VOCAB + 1), image_token_index=tiny.VOCAB
    )
    model = LlavaForConditionalGeneration(config)
    rows = CHATS.to_dict() | {"image": [Image.new("RGB", (8, 8), (60 * n, 0, 0)) for n in range(4)]}
    arguments = lambda: {"processing_class": processor()}  # noqa: E731
    assert_trains_as_under_trl(lambda: copy.deepcopy(model), Dataset.from_dict(rows), arguments, accumulation=2)
    grpo = trainer(model, rows=Dataset.from_dict(rows), arguments=arguments(), beta=0.1, max_steps=2)
    grpo.train()
    assert logged(grpo, "kl")[0] < 1e-6 < logged(grpo, "kl")[1]


def test_the_logged_means_are_trls_where_a_step_is_one_micro_batch():
    def logs(cls):
        rows = Dataset.from_dict({"prompt": PROMPTS})
        model = tiny.lm()
        model.generation_config.eos_token_id = policies.ENDS
        settings = {"mask_truncated_completions": True, "num_iterations": 2, "max_steps": 2, "generation_kwargs": None}
        grpo = trainer(model, cls, rows, GRPOConfig, **settings)
        grpo.train()
        return [value for name in ("entropy", "clip_ratio/region_mean") for value in logged(grpo, name)]

    assert logs(CustomGRPOTrainer) == pytest.approx(expected := logs(GRPOTrainer), rel=1e-3) and expected[-1] > 0


def test_the_default_reference_has_the_policys_config_and_generates_with_its_first_weights():
    grpo, prompt = trainer(tiny.lm(), beta=0.1), torch.tensor([[5, 6, 7]])
    grpo.train()
    expected = tiny.lm().generate(prompt, max_new_tokens=8)

    assert grpo.ref_model.config is grpo.model.config
    assert torch.equal(grpo.ref_model.generate(prompt, max_new_tokens=8), expected)
    assert not torch.equal(grpo.model.eval().generate(prompt, max_new_tokens=8), expected)


def test_each_epoch_takes_the_prompts_in_trls_order():
    def order(cls):
        grpo = trainer(tiny.lm(), cls, Dataset.from_dict({"prompt": PROMPTS}), GRPOConfig, max_steps=6)
        grpo.train()
        return [row["prompt"] for row in grpo.reward_funcs[0].rows[::4]]

    assert order(CustomGRPOTrainer) == (expected := order(GRPOTrainer)) and expected[:4] != expected[4:8]


@pytest.mark.parametrize("build", [tiny.lm, policies.Wrapper])
def test_a_completion_that_a_stop_string_ends_is_not_truncated(build):
    stops, model = list("abcdefg"), build()
    start = copy.deepcopy(model)
    settings = {"generation_kwargs": {"stop_strings": stops}, "mask_truncated_completions": True}
    trainer = policies.trainer(model, **settings)
    actual = tiny.trained_gradient(trainer)
    rows, ends = trainer.reward_funcs[0].rows, [tiny.EOS, tiny.PAD, *tiny.tokenizer().convert_tokens_to_ids(stops)]
    ended = [row["ids"][-1] in ends for row in rows]
    assert 0 < sum(ended) < len(rows)
    assert policies.logged(trainer, "completions/clipped_ratio") == [1 - sum(ended) / len(rows)]

    def objective(copy):
        kept = [(a, row) for a, row, end in zip(policies.advantages(rows), rows, ended, strict=True) if end]
        return -sum(a * policies.log_probs_alone(copy, row).sum() for a, row in kept) / sum(
            len(r["ids"]) for _, r in kept
        )

    tiny.assert_same_gradient(actual, tiny.gradient_of(objective, start))
