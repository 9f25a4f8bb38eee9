"""Each way to attach an adapter, through training, saving, resuming and the best model."""

import copy

import peft
import pytest
import torch
from datasets import Dataset
from transformers import Trainer, TrainerCallback

from trainersmith import CausalLMTrainer, LossTrainer

import jobs
import policies
import tiny

ROWS = jobs.token_rows()


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["v_proj"], "init_lora_weights": False} | settings)


def after(model, *calls):
    for call in calls:
        call(model)
    return model


def two_adapters():
    model = peft.get_peft_model(tiny.lm(), lora())
    return after(model, lambda m: m.add_adapter("second", lora()), lambda m: m.set_adapter("second"))


def on_tied_embeddings(*saved):
    settings = {"modules_to_save": list(saved), "task_type": "CAUSAL_LM"}
    return lambda: peft.get_peft_model(tiny.lm(tie_word_embeddings=True), lora(**settings))


ATTACHED = {
    "get_peft_model": lambda: peft.get_peft_model(tiny.lm(), lora()),
    "named": lambda: peft.get_peft_model(tiny.lm(), lora(), adapter_name="task"),
    "the second of two": two_adapters,
    "add_adapter": lambda: after(tiny.lm(), lambda model: model.add_adapter(lora())),
    "add_adapter, named": lambda: after(tiny.lm(), lambda model: model.add_adapter(lora(), "task")),
    "injected": lambda: peft.inject_adapter_in_model(lora(), tiny.lm()),
    "injected, named": lambda: peft.inject_adapter_in_model(lora(), tiny.lm(), "task"),
    "mixed": lambda: peft.get_peft_model(tiny.lm(), lora(), mixed=True),
    "prompt tuning, named": lambda: peft.get_peft_model(
        tiny.lm(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "task"
    ),
    "with the embeddings": on_tied_embeddings("embed_tokens"),
    "with the embeddings and the head": on_tied_embeddings("embed_tokens", "lm_head"),
}


class Worsening(CausalLMTrainer):
    """Its first checkpoint is the best."""

    def evaluate(self, *args, **kwargs):
        return super().evaluate(*args, **kwargs) | {"eval_loss": float(self.state.global_step)}


def trainer_of(model, cls=CausalLMTrainer, callbacks=None, **settings):
    args = jobs.arguments(**{"max_steps": 2} | settings)
    return cls(model, args, train_dataset=ROWS, eval_dataset=ROWS[:2], callbacks=callbacks)


class Weights(TrainerCallback):
    def __init__(self):
        self.at = {}

    def on_save(self, args, state, control, model, **kwargs):
        self.at[state.global_step] = copy.deepcopy(model.state_dict())


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|Already found a `peft_config`)")
@pytest.mark.parametrize("attached", ATTACHED.values(), ids=ATTACHED)
def test_the_best_model_is_restored_and_a_run_resumes(attached):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
    trainer = trainer_of(attached(), Worsening, [weights := Weights()], **best)
    trainer.train()
    assert any(not torch.equal(value, weights.at[2][name]) for name, value in weights.at[1].items())
    torch.testing.assert_close(trainer.model.state_dict(), weights.at[1])

    resumed = trainer_of(attached(), output_dir="resumed")
    resumed.train("out/checkpoint-1")
    torch.testing.assert_close(resumed.model.state_dict(), weights.at[2])


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != tiny.PAD).long(), "labels": ids.masked_fill(ids == 0, -100)}


def ada_lora():
    config = peft.AdaLoraConfig(
        init_r=3, target_r=2, total_step=9, target_modules=["v_proj"], orth_reg_weight=2.0, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(tiny.lm(), config)


def with_added_tokens():
    model = after(tiny.lm(tie_word_embeddings=True, vocab_size=20), lambda m: m.resize_token_embeddings(tiny.VOCAB))
    return peft.get_peft_model(model, lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True))


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("ours", [LossTrainer, CausalLMTrainer])
@pytest.mark.parametrize(
    "model", [ada_lora, with_added_tokens, on_tied_embeddings("embed_tokens"), on_tied_embeddings("lm_head")]
)
def test_the_gradient_is_that_of_the_models_own_loss(ours, model):
    stock, swapped = (cls(model(), tiny.arguments(rows=9), padded, ROWS) for cls in (Trainer, ours))
    tiny.assert_same_gradient(tiny.trained_gradient(swapped), tiny.trained_gradient(stock))


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_saved_head_is_checked_against_its_own_size():
    model = tiny.lm(tie_word_embeddings=True)
    config = lora(modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True, task_type="CAUSAL_LM")
    stock, swapped = (
        cls(peft.get_peft_model(copy.deepcopy(model), config), tiny.arguments(rows=9), padded, ROWS)
        for cls in (Trainer, CausalLMTrainer)
    )
    swapped.model.load_state_dict(stock.model.state_dict())
    tiny.assert_same_gradient(tiny.trained_gradient(swapped), tiny.trained_gradient(stock))


def test_activated_lora_trains_under_grpo_with_checkpointing():
    def gradient(checkpointing):
        config = lora(alora_invocation_tokens=tiny.tokenizer()("b")["input_ids"], task_type="CAUSAL_LM")
        rows = Dataset.from_dict({"prompt": ["abc", "cdeb"]})
        model = peft.get_peft_model(tiny.lm(), config)
        return tiny.trained_gradient(policies.trainer(model, rows=rows, activation_checkpointing=checkpointing))

    tiny.assert_same_gradient(gradient(True), gradient(False))
