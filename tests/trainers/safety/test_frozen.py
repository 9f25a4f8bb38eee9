import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import faulty
import tiny


def with_frozen_body():
    model = faulty.Regressor()
    model.body.requires_grad_(False)
    return model


def modes_seen_by(module):
    modes = []
    module.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    return modes


def test_a_frozen_encoder_gives_its_eval_features_and_keeps_its_statistics():
    model = with_frozen_body()
    reference = copy.deepcopy(model.body).eval()
    calls = []
    model.body.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output)))
    head_modes = modes_seen_by(model.head)
    faulty.trained(model)
    assert len(calls) == 8 and all(torch.equal(output, reference(x)) for x, output in calls)
    torch.testing.assert_close(model.body.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert all(head_modes)


def test_the_setting_brings_back_upstreams_behaviour():
    model = faulty.trained(with_frozen_body(), keep_frozen_in_eval=False).model
    assert model.body[1].num_batches_tracked == 8


def test_a_part_that_a_callback_unfreezes_goes_to_train_mode():
    model = with_frozen_body()
    modes = modes_seen_by(model.body[2])
    faulty.trained(model, callbacks=[faulty.on("on_step_end", 3, model.body.requires_grad_)])
    assert modes == [False] * 3 + [True] * 5


def test_the_base_of_a_peft_model_stays_in_train_mode():
    model = get_peft_model(tiny.lm(), LoraConfig(target_modules=["q_proj"]))
    modes = modes_seen_by(model.base_model.model.model.layers[0].mlp)
    faulty.trained(model, [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 2, max_steps=2)
    assert modes == [True, True]


class Prefixed(nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm.requires_grad_(False)
        self.shift = nn.Parameter(torch.linspace(-1, 1, 16))

    def forward(self, labels):
        embeds = self.lm.get_input_embeddings()(labels) + self.shift
        return self.lm(inputs_embeds=embeds, attention_mask=labels != tiny.PAD, labels=labels)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_frozen_model_still_checkpoints_its_activations_and_has_no_dropout(family):
    # OPT's layer reads its own `training` flag for dropout, as well as for checkpointing.
    dropout = {"resid_pdrop": 0.5} if family == "gpt2" else {"dropout": 0.5, "ffn_dim": 32, "word_embed_proj_dim": 16}
    model = Prefixed(tiny.lm(family, **dropout))
    labels = torch.tensor([[3, 4, 5, 6, tiny.PAD]])
    expected = tiny.gradient_of(lambda model: model.eval()(labels).loss, model)
    model.lm.activation_checkpointing_enable()
    layers = model.lm.transformer.h if family == "gpt2" else model.lm.model.decoder.layers
    calls = modes_seen_by(layers[0].attn if family == "gpt2" else layers[0].self_attn)
    trainer = faulty.trainer(model, [{"labels": labels[0]}], max_steps=1, optim="sgd", learning_rate=1.0)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert calls == [False, False]
    assert model.lm.config.use_cache


def test_a_frozen_model_that_checkpoints_has_no_dropout_in_a_pass_without_gradients():
    model = Prefixed(tiny.lm("opt", dropout=0.5, ffn_dim=32, word_embed_proj_dim=16))
    labels = torch.tensor([[3, 4, 5, 6]])
    expected, seen = model.eval().lm(labels).logits, []
    model.lm.activation_checkpointing_enable()
    model.register_forward_pre_hook(torch.no_grad()(lambda *_: seen.append(model.lm(labels).logits)))
    faulty.trained(model, [{"labels": labels[0]}], max_steps=1)
    torch.testing.assert_close(seen, [expected])
    assert model.lm.model.decoder.layers[0].dropout == 0.5
