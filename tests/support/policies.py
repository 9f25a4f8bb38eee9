"""Tiny policies for GRPO, a reward that records what it saw, and the policy gradient worked out row by row."""

import peft
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM, LlamaForCausalLM

from trainersmith import CustomGRPOConfig, CustomGRPOTrainer

import tiny

PROMPTS = ["hello there", "hi", "what is it?", "abc d"]
# With several ends, completions differ in length.
ENDS = [tiny.EOS, 20, 21, 22, 23, 24, 25, 26]


class Recurrent(nn.Module):
    """Has only a forward, returns a dict, and knows nothing of padding or positions."""

    def __init__(self):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(tiny.VOCAB, 16), nn.GRU(16, 8, batch_first=True)
        self.head = nn.Linear(8, tiny.VOCAB)

    def get_input_embeddings(self):
        return self.embedding

    def forward(self, input_ids=None, attention_mask=None, inputs_embeds=None):
        states, _ = self.gru(self.embedding(input_ids) if inputs_embeds is None else inputs_embeds)
        return {"logits": 3 * self.head(nn.functional.dropout(states, 0.5, self.training))}


class Wrapper(nn.Module):
    """Has a generate, and a `config` that isn't one of transformers'."""

    def __init__(self):
        super().__init__()
        self.lm, self.config = tiny.lm("gpt2", resid_pdrop=0.3), {"scale": 1.0}

    def forward(self, input_ids, attention_mask):
        return self.lm(input_ids, attention_mask=attention_mask).logits * self.config["scale"]

    def generate(self, **kwargs):
        return self.lm.generate(**kwargs)


class Forwarding(nn.Module):
    """Passes for the model inside it, whose `generate` knows nothing of the wrapper's bias."""

    def __init__(self):
        super().__init__()
        self.lm, self.bias = tiny.lm(), nn.Parameter(torch.randn(tiny.VOCAB))

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("lm"), name)

    def forward(self, input_ids, attention_mask):
        return self.lm(input_ids, attention_mask=attention_mask).logits + self.bias


class Biased(LlamaForCausalLM):
    """Adds to the embeddings and to the logits, by amounts that start at zero."""

    def __init__(self):
        super().__init__(tiny.lm_config())
        self.shift, self.bias = nn.Parameter(torch.zeros(16)), nn.Parameter(torch.zeros(tiny.VOCAB))

    def forward(self, input_ids=None, inputs_embeds=None, **kwargs):
        vectors = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        output = super().forward(inputs_embeds=vectors + self.shift, **kwargs)
        output.logits = 1.5 * output.logits + self.bias
        return output


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": tiny.PAD}
    return AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", vocab_size=tiny.VOCAB, **sizes))


def adapted(adapter, family="llama", **settings):
    return peft.get_peft_model(tiny.lm(family), adapter(task_type="CAUSAL_LM", **settings))


class Reward:
    """Differs between completions, and keeps the rows that it was called on."""

    def __init__(self):
        self.__name__, self.rows = "recorded", []

    def __call__(self, prompts, completion_ids, trainer_state, log_extra, log_metric, **columns):
        rewards = [sum(ids) % 7 + len(ids) / 3 for ids in completion_ids]
        columns |= {"prompt": prompts, "ids": completion_ids, "reward": rewards}
        self.rows += [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return rewards


def config(cls=CustomGRPOConfig, **overrides):
    settings = {"num_generations": 4, "max_completion_length": 5, "generation_kwargs": {"eos_token_id": ENDS}}
    return tiny.arguments(cls, **(settings | {"per_device_eval_batch_size": 8} | overrides))


def trainer(model, cls=CustomGRPOTrainer, rows=None, config_class=CustomGRPOConfig, arguments=None, **settings):
    rows = [{"prompt": prompt} for prompt in PROMPTS] if rows is None else rows
    given = {"reward_funcs": Reward(), "train_dataset": rows, "processing_class": tiny.tokenizer()} | (arguments or {})
    return cls(model, args=config(config_class, **settings), **given)


def log_probs_alone(model, row, temperature=1.0):
    """The log-probability of each of the row's completion tokens, from the model's forward on that row alone."""
    prompt, ids = tiny.tokenizer()(row["prompt"])["input_ids"], row["ids"]
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        output = model.eval()(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[tiny.PAD, *ids[:-1]]]))
    else:
        tokens = torch.tensor([prompt + ids[:-1]])
        output = model.eval()(input_ids=tokens, attention_mask=torch.ones_like(tokens))
    return picked(output, ids, temperature)


def picked(output, ids, temperature=1.0):
    logits = output if isinstance(output, torch.Tensor) else output["logits"]
    return (logits[0, -len(ids) :] / temperature).log_softmax(-1)[range(len(ids)), ids]


def advantages(rows, group_size=4):
    rewards = torch.tensor([row["reward"] for row in rows]).view(-1, group_size)
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()


def policy_gradient(model, rows, log_probs=log_probs_alone, **kwargs):
    """The gradient of minus the token mean of advantage × log-probability."""

    def objective(copy):
        total = sum(a * log_probs(copy, row, **kwargs).sum() for a, row in zip(advantages(rows), rows, strict=True))
        return -total / sum(len(row["ids"]) for row in rows)

    return tiny.gradient_of(objective, model)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def tool_tokenizer():
    """It takes a reply that starts early in the alphabet for a call of the tool `double`."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments }}{% endfor %}"
        "<eos>\n{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )
    tokenizer.response_template = {}

    def parse_response(response, *args, **kwargs):
        text = response if isinstance(response, str) else tokenizer.decode(response)
        call = {"type": "function", "function": {"name": "double", "arguments": {"number": 2}}}
        return {"role": "assistant", "content": ""} | ({"tool_calls": [call]} if text[0] < "n" else {})

    tokenizer.parse_response = parse_response
    return tokenizer
