"""Each family lays out its images or audio in its own way. GRPO and generation must follow it."""

import copy

import pytest
import torch

from trainersmith import CausalLMCollator, CausalLMTrainer

import multimodal
import other_multimodal
import policies
import tiny

FAMILIES = ["gemma3", "paligemma", "idefics3", "llava_next", "qwen2_5_vl", "qwen3_vl", "qwen2_audio"]


class Convolutions(torch.overrides.TorchFunctionMode):
    """Counts what the encoders' first layers read. A hook would change the path that is taken."""

    inputs = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.inputs += len(args[0]) if func in (torch.conv1d, torch.conv2d, torch.conv3d) else 0
        return func(*args, **(kwargs or {}))


def rows_for(family):
    sizes = [(16, 16), (16, 16), (24, 8)]
    media = [{"image": multimodal.picture(seed, size)} for seed, size in enumerate(sizes)]
    if family == "qwen2_audio":
        media = [{"audio": multimodal.sound(seed, seconds)} for seed, seconds in enumerate([1, 1, 0.6])]
    return [{"prompt": text, "number": i} | media[i] for i, text in enumerate(["what?", "what?", "and this one?"])]


def alone(processor, row):
    """The collator's own tests compare it with the processor."""
    return {
        name: value
        for name, value in CausalLMCollator(processor)([row]).items()
        if torch.is_tensor(value) and name not in ("labels", "number")
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_generation_is_the_models_own(family):
    (model, processor), rows = getattr(other_multimodal, family)(), rows_for(family)
    never = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    options = {"max_new_tokens": 5, "suppress_tokens": list(filter(None, never)), "eos_token_id": tiny.EOS}
    inputs = [alone(processor, row) for row in rows]
    expected = [model.eval().generate(**each, **options)[0, each["input_ids"].shape[1] :] for each in inputs]
    trainer = CausalLMTrainer(model, tiny.arguments(), processing_class=processor)
    assert trainer.generate(rows, max_new_tokens=5) == processor.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_grpo_step_is_the_row_by_row_gradient_with_one_encoding_a_prompt(family):
    (model, processor), rows = getattr(other_multimodal, family)(), rows_for(family)
    start = copy.deepcopy(model)
    with Convolutions() as one_pass:
        for row in rows:
            start(**alone(processor, row))

    def twin(copy, row):
        inputs, new = alone(processor, rows[row["number"]]), torch.tensor([row["ids"][:-1]], dtype=torch.long)
        following = {"input_ids": new, "attention_mask": 0 * new + 1, "mm_token_type_ids": 0 * new}
        following["token_type_ids"] = 0 * new + (family == "paligemma")
        inputs |= {name: torch.cat([inputs[name], following[name]], 1) for name in following if name in inputs}
        return policies.picked(copy.eval()(**inputs), row["ids"])

    settings = {"per_device_train_batch_size": 12, "run_checks": False, "arguments": {"processing_class": processor}}
    trainer = policies.trainer(model, rows=rows, **settings)
    with Convolutions() as step:
        actual = tiny.trained_gradient(trainer)
    tiny.assert_same_gradient(actual, policies.policy_gradient(start, trainer.reward_funcs[0].rows, twin), 3e-4)
    report = trainer.fast_path_report()
    assert report["light_head"]
    if family in ("gemma3", "paligemma", "qwen3_vl"):
        assert "own generate" in report["cached_decoding"].reason
        assert 0 < step.inputs <= 3 * one_pass.inputs
    else:
        assert report["cached_decoding"] and policies.logged(trainer, "logprob_gap")[0] < 1e-3
        assert step.inputs == 2 * one_pass.inputs > 0  # Sampling, and the loss.
