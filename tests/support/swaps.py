"""Each trainer with a plain `TrainingArguments` or `GRPOConfig`, open to any setting or argument."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from datasets import Dataset
from torch import nn
from transformers import T5Config, T5ForConditionalGeneration, TrainingArguments
from trl import GRPOConfig

import trainersmith as ts
from trainersmith import models

import jobs
import tiny


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    model: Callable[[], nn.Module]
    rows: list
    lora_targets: str
    keywords: Callable[[], dict] = field(default=dict)

    @property
    def is_grpo(self):
        return "GRPO" in self.name

    @property
    def trainer_class(self):
        return getattr(ts, self.name)

    def trainer(self, settings=(), cls=None, **keywords):
        # Sampling jobs draw the same samples in each run, as long as they see the same rows in the same order.
        own = {"train_sampling_strategy": "sequential", "activation_checkpointing": False}
        if self.is_grpo:
            own |= {"num_generations": 4, "max_completion_length": 5, "shuffle_dataset": False, "beta": 0.1}
        args = tiny.arguments(GRPOConfig if self.is_grpo else TrainingArguments, 4, 2, **own | dict(settings))
        data = Dataset.from_list(self.rows)
        keywords = {"train_dataset": data, "eval_dataset": data.select(range(5))} | self.keywords() | keywords
        if "model_init" not in keywords and "model" not in keywords:
            keywords["model"] = self.model()
        return (cls or self.trainer_class)(args=args, **keywords)

    @functools.cache  # noqa: B019
    def gradient(self):
        return tiny.trained_gradient(self.trainer())


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": tiny.VOCAB, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=tiny.PAD))


def autoencoder():
    torch.manual_seed(0)
    return models.Autoencoder(models.AutoencoderConfig(input_shape=(6,), hidden_sizes=[8], latent_size=3))


def text(**keywords):
    return lambda: {"processing_class": tiny.tokenizer(), **keywords}


def embeds(**keywords):
    return lambda: text(**keywords)() | {"prompt_encoder": jobs.projector()}


def first_logit(outputs, batch):
    return ts.Term(outputs.logits[..., 0] ** 2, per="token")


PROMPTS = [{"prompt": word} for word in jobs.WORDS]
JOBS = [
    Job("LossTrainer", tiny.lm, jobs.token_rows(), r".*v_proj", text(loss=first_logit)),
    Job("AutoencoderTrainer", autoencoder, [{"x": row} for row in jobs.vectors(9, 6).tolist()], "all-linear"),
    Job("CausalLMTrainer", tiny.lm, jobs.pairs(), r".*v_proj", text(loss=jobs.focal)),
    Job("EncoderDecoderTrainer", t5, jobs.pairs(), r".*\.v", text()),
    Job("TextLossTrainer", tiny.lm, jobs.pairs(), r".*v_proj", text(text_loss=jobs.vowels)),
    Job("EmbedsTrainer", tiny.lm, jobs.with_vectors(jobs.pairs()), r".*v_proj", embeds()),
    Job("CustomGRPOTrainer", tiny.lm, PROMPTS, r".*v_proj", text(reward_funcs=jobs.reward)),
    Job("EmbedsGRPOTrainer", tiny.lm, jobs.with_vectors(PROMPTS), r".*v_proj", embeds(reward_funcs=jobs.reward)),
]
