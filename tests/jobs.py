"""One small job for each trainer, run both on one process and on two.

A job is a function of `lm`, which builds a language model as the engine needs it, and of the trainer's settings.
Nine training rows and seven evaluation rows leave the last batch short, and in training one process has none of it.
"""

import os
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import trainersmith as ts
from trainersmith import Term

import tiny

WORDS = ["a", "to be or", "no", "the quick brown fox", "seven", "hi there", "x y", "jumps over", "lazy dogs lie"]


def arguments(cls=ts.LossArguments, **overrides):
    """Four rows a batch over all processes. With so large an epsilon, Adam follows the gradient's scale."""
    rows = 4 // int(os.environ.get("WORLD_SIZE", 1))
    settings = {"rows": rows, "per_device_eval_batch_size": rows, "accumulation": 2, "max_steps": 4}
    settings |= {"optim": "adamw_torch", "adam_epsilon": 1.0, "learning_rate": 0.1}
    settings |= {"lr_scheduler_type": "linear", "save_strategy": "steps", "save_steps": 1}
    return tiny.arguments(cls, **(settings | overrides))


def data(rows):
    return {"train_dataset": rows, "eval_dataset": rows[:7]}


def vectors(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def new_lm(tied=False):
    return tiny.lm(tie_word_embeddings=tied)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Network(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 4))

    def forward(self, x):
        return self.layers(x)


def regression_rows():
    masks = vectors(9, 4) > 0.3
    return [{"x": x, "labels": y, "known": mask} for (x, y), mask in zip(vectors(9, 2, 4), masks, strict=True)]


def two_terms(outputs, batch):
    return {"fit": Term((outputs - batch["labels"]) ** 2, per="known"), "size": Term(outputs.abs(), weight=0.3)}


def loss(lm, **settings):
    return ts.LossTrainer(Network(), arguments(**settings), **data(regression_rows()), loss=two_terms)


def stream(lm, **settings):
    streams = {name: Stream(rows) for name, rows in data(regression_rows()).items()}
    return ts.LossTrainer(Network(), arguments(**settings), **streams, loss=two_terms)


def compiled(lm, **settings):
    return loss(lm, torch_compile=True, torch_compile_backend="eager", **settings)


def nan_on_one_process(lm, **settings):
    rows = regression_rows()
    poisoned = [*rows[:2], rows[2] | {"x": rows[2]["x"] * torch.nan}, *rows[3:]]
    args = arguments(train_sampling_strategy="sequential", lr_scheduler_type="constant", **settings)
    return ts.LossTrainer(Network(), args, train_dataset=poisoned, eval_dataset=rows[:7], loss=two_terms)


def dropout(lm, **settings):
    return ts.LossTrainer(Network(dropout=0.3), arguments(**settings), **data(regression_rows()), loss=two_terms)


def token_rows():
    """In order, the second process's first batch has no supervised token, and the first's needs no padding."""
    ids = [tiny.tokenizer()(text)["input_ids"] for text in ["abc", "def", *WORDS[1:8]]]
    return [{"input_ids": row, "labels": [-100] * len(row) if i in (2, 3) else row} for i, row in enumerate(ids)]


def own_loss(lm, **settings):
    args = arguments(train_sampling_strategy="sequential", **settings)
    return ts.LossTrainer(lm(), args, **data(token_rows()), processing_class=tiny.tokenizer())


def focal(outputs, batch):
    focus = (1 - outputs.log_probs.exp()) ** 2
    return {"focal": Term(-focus * outputs.log_probs, per="token"), "entropy": Term(-outputs.entropy, "token", 0.1)}


def causal_lm(lm, **settings):
    args = arguments(ts.CausalLMArguments, train_sampling_strategy="sequential", **settings)
    return ts.CausalLMTrainer(lm(), args, **data(token_rows()), processing_class=tiny.tokenizer(), loss=focal)


def causal_lm_tied(lm, **settings):
    args = arguments(ts.CausalLMArguments, activation_checkpointing=True, max_grad_norm=0.5, **settings)
    return ts.CausalLMTrainer(lm(tied=True), args, **data(WORDS), processing_class=tiny.tokenizer())


def causal_lm_compiled(lm, **settings):
    return causal_lm(lm, torch_compile=True, torch_compile_backend="eager", **settings)


def weights_in(folder):
    weights = {name: value for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()}
    assert weights
    return weights


def run(job, folder, lm=new_lm, resumes=True, **settings):
    """Train, evaluate, predict, and train again from the first checkpoint. The weights are left in `folder`."""
    trainer = job(lm, output_dir=f"{folder}/run", **settings)
    trainer.train()
    trainer.save_model(f"{folder}/trained")
    metrics = trainer.evaluate()
    result = {
        "engine": [
            type(getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)).__name__,
            trainer.accelerator.num_processes,
        ],
        "logs": [_figures(log) for log in trainer.state.log_history if "loss" in log],
        "metrics": _figures(metrics),
    }
    if trainer.is_deepspeed_enabled:
        result["engine"].append(trainer.model_wrapped.zero_optimization_stage())
    if job in (loss, stream):
        result["predictions"] = trainer.predict(trainer.eval_dataset).predictions
    if resumes:
        again = job(lm, output_dir=f"{folder}/again", **settings | {"save_strategy": "no"})
        again.train(resume_from_checkpoint=f"{folder}/run/checkpoint-1")
        again.save_model(f"{folder}/resumed")
    return result


def _figures(log):
    return {name: value for name, value in log.items() if not any(word in name for word in ("time", "second"))}
