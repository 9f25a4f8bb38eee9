"""Each of these fails if upstream changes a private name that the fast paths read."""

import torch
from accelerate import Accelerator
from torch import nn
from transformers import GenerationConfig

from trainersmith.core.model.stock import replaced_forward
from trainersmith.core.upstream import models
from trainersmith.core.upstream.generation import SelfContainedConfig
from trainersmith.models.boundary.hooks import hooks_of
from trainersmith.models.boundary.rounding import tolerance_of

import tiny


def test_the_attention_kernel_is_the_one_last_set():
    model = tiny.lm()
    assert models.attention_implementation(model.config) == "sdpa"
    model.set_attn_implementation("eager")
    assert models.attention_implementation(model.config) == "eager"


def test_a_model_with_attention_of_its_own_is_told_apart():
    assert models.uses_attention_interface(tiny.lm())
    assert not models.uses_attention_interface(tiny.lm("bloom"))


def test_every_kind_of_hook_is_found():
    layer = nn.Linear(1, 1)
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        with getattr(layer, f"register_{kind}_hook")(print):
            assert hooks_of(layer) == [print]
    assert not hooks_of(layer)


def test_both_ways_to_compile_are_seen():
    layer = nn.Linear(1, 1)
    assert models.is_compiled(torch.compile(layer, backend="eager")) and not models.is_compiled(layer)
    layer.compile(backend="eager")
    assert models.is_compiled(layer)


def test_mixed_precision_is_not_taken_for_a_replaced_forward():
    plain, replaced = nn.Linear(1, 1), nn.Linear(1, 1)
    replaced.forward = own = lambda inputs: inputs
    assert tolerance_of(plain, torch.device("cpu")) < 1e-3
    Accelerator(mixed_precision="bf16", cpu=True).prepare(plain, replaced)
    assert tolerance_of(plain, torch.device("cpu")) > 0.05
    assert (replaced_forward(plain), replaced_forward(replaced)) == (None, own)


def test_generate_takes_nothing_from_the_model_for_a_self_contained_config():
    model, ids, settings = tiny.lm(), torch.tensor([[5, 6]]), {"max_new_tokens": 1, "pad_token_id": tiny.PAD}
    best = int(model(ids).logits[0, -1].argmax())
    model.generation_config.suppress_tokens = [best]
    assert model.generate(ids, generation_config=GenerationConfig(**settings))[0, -1] != best
    assert model.generate(ids, generation_config=SelfContainedConfig(**settings))[0, -1] == best
