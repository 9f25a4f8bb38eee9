"""Tiny models, a tokenizer that needs no download, and the means to read a trainer's gradient."""

import copy
import os
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainingArguments

# What a process that a test starts needs in order to import these modules.
PYTHONPATH = os.pathsep.join(map(str, Path(__file__).parents[:2]))
PAD, EOS = 0, 1
TOKENS = ["<pad>", "<eos>", "<unk>", *string.ascii_lowercase, *string.digits, *" \n.,:?<>"]
VOCAB = len(TOKENS)
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def tokenizer(pad_token="<pad>"):
    """One token a character."""
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(TOKENS)}, merges=[], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", unk_token="<unk>", pad_token=pad_token, chat_template=CHAT_TEMPLATE
    )


def lm_config(family="llama", **overrides):
    """Two layers of width 16, no dropout, and weights large enough that positions and attention matter."""
    settings = {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings |= {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None, "initializer_range": 0.3}
    defaults = AutoConfig.for_model(family)
    optional = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 96}
    for name, value in optional.items():
        if hasattr(defaults, name) and not isinstance(getattr(type(defaults), name, None), property):
            settings[name] = value
    settings |= {name: 0.0 for name, value in defaults.to_dict().items() if "drop" in name and type(value) is float}
    return AutoConfig.for_model(family, **(settings | overrides))


def lm(family="llama", **overrides):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(lm_config(family, **overrides))


def arguments(cls=TrainingArguments, rows=8, accumulation=1, **overrides):
    """Quiet arguments for one step of plain SGD at rate 1, after which a weight has moved by minus its gradient."""
    settings = {
        "output_dir": "out",
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": accumulation,
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    return cls(**(settings | overrides))


def trained_gradient(trainer):
    """Train, and return how far each trainable parameter fell: the gradient, under `arguments()`."""
    before = {name: p.detach().clone() for name, p in trainer.model.named_parameters() if p.requires_grad}
    trainer.train()
    return {name: (before[name] - p.detach()).cpu() for name, p in trainer.model.named_parameters() if name in before}


def gradient_of(objective, model):
    """The gradient of `objective(copy of model)`, by plain autograd."""
    model = copy.deepcopy(model)
    objective(model).backward()
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def assert_same_gradient(actual, expected, tolerance=1e-4):
    """Equal within `tolerance` of the largest entry, which must not be zero."""
    scale = max(value.abs().max().item() for value in expected.values())
    assert scale > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


class Lookups(torch.overrides.TorchFunctionMode):
    """Notes the shape of each lookup in an embedding. A hook would do the same, but would change the fast path."""

    def __init__(self, embedding):
        super().__init__()
        self.weight, self.shapes = embedding.weight, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.embedding and args[1] is self.weight:
            self.shapes.append(tuple(args[0].shape))
        return func(*args, **(kwargs or {}))

    @property
    def positions(self):
        return sum(rows * tokens for rows, tokens in self.shapes)
