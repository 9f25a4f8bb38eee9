"""Modules of the kinds that users put around a language model."""

import peft
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, LlamaForCausalLM

import tiny

HIDDEN = 16


def shifted_loss(logits, labels, **options):
    rows = logits[..., :-1, :].contiguous().view(-1, logits.size(-1))
    return nn.CrossEntropyLoss(**options)(rows, labels[..., 1:].contiguous().view(-1))


def zeros(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    return layer


class Wrapper(nn.Module):
    """`logits(self, input_ids, attention_mask)` is its forward. Its own layers add nothing until they are trained."""

    def __init__(self, logits=None, lm=None):
        super().__init__()
        self.lm = tiny.lm() if lm is None else lm
        self.function = logits or (lambda self, ids, mask: self.lm(ids, attention_mask=mask).logits)
        self.bias, self.shift = nn.Parameter(torch.zeros(tiny.VOCAB)), nn.Parameter(torch.zeros(HIDDEN))
        self.side, self.soft_prompt = zeros(HIDDEN, HIDDEN), nn.Parameter(torch.randn(1, 2, HIDDEN))

    def get_input_embeddings(self):
        return self.lm.get_input_embeddings()

    def hidden(self, ids, mask, **kwargs):
        return self.lm.model(ids, attention_mask=mask, **kwargs).last_hidden_state

    def forward(self, input_ids, attention_mask):
        return self.function(self, input_ids, attention_mask)


class OwnLoss(nn.Module):
    def __init__(self, lm=None, **options):
        super().__init__()
        self.lm, self.options = tiny.lm("gpt2") if lm is None else lm, options

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.lm(input_ids=input_ids, attention_mask=attention_mask).logits
        return (
            {"logits": logits}
            if labels is None
            else {"loss": shifted_loss(logits, labels, **self.options), "logits": logits}
        )


class Subclass(LlamaForCausalLM):
    def __init__(self):
        super().__init__(tiny.lm_config())
        self.bias = nn.Parameter(torch.zeros(tiny.VOCAB))

    def forward(self, input_ids, attention_mask):
        output = super().forward(input_ids, attention_mask=attention_mask)
        output.logits = 1.5 * output.logits + self.bias
        return output


class OwnHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = AutoModel.from_config(tiny.lm_config("gpt2"))
        self.dropout, self.norm, self.head = nn.Dropout(0.0), nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, tiny.VOCAB)

    def forward(self, input_ids, attention_mask):
        return self.head(self.norm(self.dropout(self.backbone(input_ids, attention_mask=attention_mask)[0])))


class ValueHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm, self.value = tiny.lm(), zeros(HIDDEN, 1)

    def forward(self, input_ids, attention_mask):
        output = self.lm(input_ids, attention_mask=attention_mask, output_hidden_states=True)
        values = self.value(output.hidden_states[-1] + output.hidden_states[1]).squeeze(-1)
        return {"logits": output.logits, "value_loss": ((values - 1) ** 2 * attention_mask).sum() / 9}


def builds_embeddings(self, ids, mask):
    return self.lm(inputs_embeds=self.get_input_embeddings()(ids) + self.shift, attention_mask=mask).logits


def soft_prompt(self, ids, mask):
    embeds = torch.cat([self.soft_prompt.expand(len(ids), -1, -1), self.get_input_embeddings()(ids)], dim=1)
    return self.lm(inputs_embeds=embeds, attention_mask=F.pad(mask, (2, 0), value=1)).logits[:, 2:]


def changes_logits(self, ids, mask):
    logits = self.lm(ids, attention_mask=mask).logits
    return 5 * torch.tanh((logits / self.shift[0].exp() + self.bias) / 5)


def calls_twice(self, ids, mask):
    return self.lm(ids, attention_mask=mask).logits - 0.5 * self.lm(ids.clamp(max=9), attention_mask=mask).logits


def own_positions(self, ids, mask):
    return self.lm(ids, attention_mask=mask, position_ids=2 * torch.arange(ids.shape[1])[None]).logits


def head_adapter():
    config = peft.LoraConfig(r=2, target_modules=["lm_head", "q_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(tiny.lm(), config)


def with_inner_hook():
    model = Wrapper()
    model.lm.model.layers[0].mlp.register_forward_hook(lambda module, args, output: 2 * output + 0.1)
    return model


# Every fast path applies to these.
FAST = {
    "stock": tiny.lm,
    "logits": Wrapper,
    "outputs": lambda: Wrapper(lambda self, ids, mask: self.lm(ids, attention_mask=mask)),
    "tuple": lambda: Wrapper(lambda self, ids, mask: self.lm(ids, attention_mask=mask, return_dict=False)[0]),
    "own loss": OwnLoss,
    "subclass": Subclass,
    "own head": OwnHead,
    "value head": ValueHead,
    "builds embeddings": lambda: Wrapper(builds_embeddings),
    "soft prompt": lambda: Wrapper(soft_prompt),
    "changes logits": lambda: Wrapper(changes_logits),
    "calls twice": lambda: Wrapper(calls_twice),
    "own positions": lambda: Wrapper(own_positions),
    "adapter on the head": head_adapter,
}
