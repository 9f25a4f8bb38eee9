"""Supervised training through wrappers, subclasses and overrides, beside the same training with `fast_path=False`."""

import copy
import logging
import pickle

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainersmith import CausalLMArguments, CausalLMTrainer, EncoderDecoderArguments, EncoderDecoderTrainer, Term
from trainersmith.core.fast import packed_attention, packing, paths
from trainersmith.core.fast.deferred import head
from trainersmith.core.scoring.scorer import Scorer

import tiny
import wrappers
from wrappers import Wrapper, shifted_loss

ROWS = [
    [5, 6, 7, 8, 9, 10, 11, 12],
    [13, 14, 15],
    [16, 17, 18, 19, 20],
    [21, 22],
    [23, 24, 25, 26, 27, 28],
    [29, 30, 31],
]


@pytest.fixture(autouse=True)
def cheap_calls(monkeypatch):
    """Rows that can't be packed form several groups, and packed rows attend one by one, even in a tiny batch."""
    monkeypatch.setattr(packed_attention, "CALL_PRODUCTS", 0)
    monkeypatch.setitem(packing.CALL_COST, "cpu", 2)


def loss(outputs, batch):
    terms = {"nll": Term(-outputs.log_probs, "token"), "entropy": Term(outputs.entropy, "token", 0.1)}
    return terms | {name: own for name in ("loss", "value_loss") if (own := getattr(outputs, name, None)) is not None}


def trainer_for(build, cls=CausalLMTrainer, given=None, **settings):
    """Two steps of one batch: the first finds out what the model allows, and the second goes by it."""
    torch.manual_seed(0)
    args = tiny.arguments(CausalLMArguments, **{"max_steps": 2, "learning_rate": 0.3, "run_checks": False} | settings)
    return cls(build(), args, train_dataset=ROWS, eval_dataset=ROWS, **({"loss": loss} if given is None else given))


def assert_as_plain(build, *args, tolerance=1e-4, **settings):
    """Compare what each parameter learns, and return the names of the fast paths that are on."""
    expected = tiny.trained_gradient(plain := trainer_for(build, *args, fast_path=False, **settings))
    actual = tiny.trained_gradient(fast := trainer_for(build, *args, **settings))
    tiny.assert_same_gradient(actual, expected, tolerance)
    assert not any(plain.fast_path_report().values())
    return {name for name, status in fast.fast_path_report().items() if status.on}


@pytest.mark.parametrize("name", wrappers.FAST)
def test_a_wrapped_model_runs_packed_with_a_light_head(name):
    assert assert_as_plain(wrappers.FAST[name]) >= {"packing", "light_head"}


def test_the_report_is_true_no_padding_is_run_and_the_head_runs_once_on_the_labels(monkeypatch):
    trainer, rows = trainer_for(wrappers.OwnLoss), []
    trainer.train()
    project = head.LinearHead.__call__
    monkeypatch.setattr(head.LinearHead, "__call__", lambda self, x: rows.append(len(x)) or project(self, x))
    trainer.loss = lambda outputs, batch: outputs.loss - outputs.log_probs.sum()
    trainer._scorer._usual_extras[True].discard("entropy")
    with tiny.Lookups(trainer.model.lm.get_input_embeddings()) as lookups:
        trainer.train()
    assert lookups.shapes == [(1, 27)] * 2
    assert rows == [27 - len(ROWS)] * 2


def gathered(logits, labels):
    mask = labels[:, 1:] != -100
    log_probs = F.log_softmax(logits[:, :-1], dim=-1).gather(-1, labels[:, 1:].clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return -(log_probs * mask).sum() / mask.sum()


TUTORIALS = {
    "weighted": lambda logits, labels: shifted_loss(logits, labels, weight=torch.linspace(1, 2, tiny.VOCAB)),
    "smoothed": lambda logits, labels: shifted_loss(logits, labels, label_smoothing=0.1, reduction="sum") / 20,
    "gathered": gathered,
}


def overriding(function):
    class Tutorial(CausalLMTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            value = function(getattr(outputs, "logits", outputs), labels)
            return (value, outputs) if return_outputs else value

    return Tutorial


@pytest.mark.parametrize("name", TUTORIALS)
def test_a_loss_as_tutorials_write_it_takes_the_fast_paths(name):
    function = {
        "compute_loss_func": lambda outputs, labels, num_items_in_batch: TUTORIALS[name](outputs.logits, labels)
    }
    assert assert_as_plain(tiny.lm, CausalLMTrainer, function) == {"packing", "light_head"}
    assert assert_as_plain(Wrapper, overriding(TUTORIALS[name]), {}) == {"packing", "light_head"}


def test_left_padding_in_an_override_keeps_the_positions_that_the_model_would_assume():
    def left_padded(rows):
        ids = torch.tensor([[tiny.PAD] * (8 - len(row)) + row for row in rows])
        is_predicted = (ids != tiny.PAD).cumsum(1) > 1
        return {"input_ids": ids, "attention_mask": (ids != tiny.PAD).long(), "labels": ids.where(is_predicted, -100)}

    given = {"data_collator": left_padded}
    assert "packing" in assert_as_plain(lambda: tiny.lm("gpt2"), overriding(shifted_loss), given)


@pytest.mark.parametrize("settings", [{"bf16": True}, {"activation_checkpointing": True}], ids=str)
def test_the_trainers_own_settings_keep_the_fast_paths(settings):
    tolerance = 0.1 if "bf16" in settings else 1e-4
    on = assert_as_plain(wrappers.Subclass, tolerance=tolerance, max_steps=1, **settings)
    assert on == {"packing", "light_head"}


def frozen_embedding():
    model = tiny.lm()
    model.get_input_embeddings().requires_grad_(False)
    return model


@pytest.mark.parametrize("build", [tiny.lm, frozen_embedding])
def test_neftune_adds_the_noise_of_the_padded_batch(build):
    assert assert_as_plain(build, neftune_noise_alpha=5.0) == {"packing", "light_head"}
    quiet, noisy = (tiny.trained_gradient(trainer_for(build, neftune_noise_alpha=alpha)) for alpha in (None, 5.0))
    assert not torch.allclose(quiet["lm_head.weight"], noisy["lm_head.weight"], atol=1e-3)


def test_under_torch_compile_the_backbone_is_compiled_once_and_the_head_stays_light():
    torch.compiler.reset()
    graphs, scorer, model = [], Scorer(), Wrapper(wrappers.changes_logits)
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    ids = torch.tensor([[5, 6, 7], [8, 9, 0]])
    inputs, labels = {"input_ids": ids, "attention_mask": (ids != 0).long()}, ids.masked_fill(ids == 0, -100)
    expected = tiny.gradient_of(lambda each: 3 * shifted_loss(each(**inputs), labels), model)
    counts = []
    for _ in range(3):
        model.zero_grad()
        (-scorer(compiled, inputs, labels).log_probs.sum()).backward()
        counts.append(len(graphs))
    actual = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    tiny.assert_same_gradient(actual, expected)
    assert 0 < counts[0] == counts[-1] and scorer.paths.report.statuses["light_head"]


# ---- What must stay exact ----


def unmasked_mean(self, ids, mask):
    hidden = self.hidden(ids, mask)
    return self.lm.lm_head(hidden + self.side(hidden.mean(1, keepdim=True)))


def last_column(self, ids, mask):
    hidden = self.hidden(ids, mask)
    return self.lm.lm_head(hidden + self.side(hidden[:, -1])[:, None])


def in_place(self, ids, mask):
    logits = self.lm(ids, attention_mask=mask).logits
    logits[:, :, 3] -= 2
    logits /= 0.8
    return logits


def own_square_mask(self, ids, mask):
    visible = torch.ones(ids.shape[1], ids.shape[1]).tril().triu(-1).bool()
    return self.lm(ids, attention_mask=visible.expand(len(ids), 1, -1, -1)).logits


def hides_a_token(self, ids, mask):
    mask[:, 1] = 0
    return self.lm(ids, attention_mask=mask).logits


def continues_its_cache(self, ids, mask):
    first = self.lm(ids, attention_mask=mask)
    more = self.lm(ids[:, :1], attention_mask=F.pad(mask, (0, 1), value=1), cache=first.cache)
    return first.logits + more.logits


def reads_the_reference_later(self, ids, mask):
    with self.lm.disable_adapter(), torch.no_grad():
        reference = self.lm(ids, attention_mask=mask).logits
    return self.lm(ids, attention_mask=mask).logits + reference.mean(1, keepdim=True)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def reverses_a_gradient(self, ids, mask):
    hidden = self.lm.model(inputs_embeds=self.get_input_embeddings()(ids), attention_mask=mask)[0]
    return self.lm.lm_head(hidden + Reversed.apply(hidden).mean(1, keepdim=True))


def reuses_its_ids(self, ids, mask):
    ids = ids.clone()
    hidden = self.hidden(ids, mask)
    ids.fill_(3)
    return self.lm.lm_head(hidden + hidden.mean(1, keepdim=True))


def packs_rows_itself(self, ids, mask):
    return self.lm(ids, position_ids=torch.arange(ids.shape[1])[None] % 3, use_cache=False).logits


def bidirectional():
    return Wrapper(lambda self, ids, mask: self.lm(ids).logits, tiny.lm(is_causal=False))


def checkpoints_everything(self, ids, mask):
    return checkpoint(lambda: self.lm(ids, attention_mask=mask, use_cache=False).logits, use_reentrant=False)


def adapted():
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    return Wrapper(reads_the_reference_later, peft.get_peft_model(tiny.lm(), config))


def hook_that_needs_rows():
    model = tiny.lm()
    model.model.layers[0].register_forward_hook(lambda module, args, output: output + output.mean(1, keepdim=True))
    return model


# Each with the fast paths that it keeps.
EXACT = {
    "unmasked mean": (lambda: Wrapper(unmasked_mean), {"light_head"}),
    "last column": (lambda: Wrapper(last_column), {"light_head"}),
    "in place": (lambda: Wrapper(in_place), set()),
    "own square mask": (lambda: Wrapper(own_square_mask), {"light_head"}),
    "hides a token": (lambda: Wrapper(hides_a_token), {"light_head"}),
    "continues its cache": (lambda: Wrapper(continues_its_cache), {"light_head"}),
    "reads the reference later": (adapted, set()),
    "custom function": (lambda: Wrapper(reverses_a_gradient, tiny.lm(tie_word_embeddings=True)), set()),
    "checkpoints everything": (lambda: Wrapper(checkpoints_everything), set()),
    "reuses its ids": (lambda: Wrapper(reuses_its_ids, frozen_embedding()), {"light_head"}),
    "packs rows itself": (lambda: Wrapper(packs_rows_itself), {"light_head"}),
    "bidirectional": (bidirectional, {"light_head"}),
    "hook that needs rows": (hook_that_needs_rows, {"light_head"}),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_forward_that_a_fast_path_would_change_loses_that_fast_path_alone(name):
    build, kept = EXACT[name]
    assert assert_as_plain(build) >= kept
    assert assert_as_plain(build, max_steps=1) >= kept


def test_a_custom_function_on_padding_with_dropout_gets_the_gradient_of_the_values_that_it_read():
    def gradient(function):
        def logits(self, ids, mask):
            hidden = self.hidden(ids, mask)
            return self.lm.lm_head(hidden + function(hidden).square().mean(1, keepdim=True))

        trainer = trainer_for(lambda: Wrapper(logits, tiny.lm(attention_dropout=0.5)), max_steps=1)
        return tiny.trained_gradient(trainer)

    twice = gradient(lambda hidden: Reversed.apply(Reversed.apply(hidden)))
    tiny.assert_same_gradient(twice, gradient(lambda hidden: hidden))


def test_a_model_that_becomes_bidirectional_is_probed_again():
    model, scorer, ids = tiny.lm(), Scorer(), torch.tensor([[5, 6, 7, 8], [9, 10, 11, 0]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    scorer(model, inputs, ids)
    model.config.is_causal = False
    torch.testing.assert_close(scorer(model, inputs, ids).log_probs, Scorer("off")(model, inputs, ids).log_probs)


def test_an_adapter_that_goes_by_each_rows_tokens_keeps_its_rows():
    def activated():
        settings = {"alora_invocation_tokens": [7, 8], "init_lora_weights": False}
        return peft.get_peft_model(tiny.lm(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings))

    trainer = trainer_for(activated)
    trainer.train()
    assert "ALORA" in trainer.fast_path_report()["packing"].reason
    assert "light_head" in assert_as_plain(activated)


def test_a_fallback_is_reported_and_logged_once_with_its_reason(caplog):
    trainer = trainer_for(hook_that_needs_rows, max_steps=3)
    with caplog.at_level(logging.INFO, "trainersmith"):
        trainer.train()
    on, reason = trainer.fast_path_report()["packing"]
    assert not on and "layers.0 has a hook" in reason and caplog.text.count(reason) == 1


def test_packing_returns_once_the_padding_is_no_longer_read():
    trainer, states = trainer_for(lambda: Wrapper(unmasked_mean)), []
    for function in (unmasked_mean, Wrapper().function):
        trainer.model.function = function
        trainer.train()
        states.append(trainer.fast_path_report()["packing"].on)
    assert states == [False, True]


def test_predictions_hold_the_true_logits_at_the_padding_too():
    fast, plain = (trainer_for(Wrapper, fast_path=on).predict(ROWS).predictions for on in (True, False))
    np.testing.assert_allclose(fast, plain, atol=1e-5)


class Keeping(wrappers.OwnLoss):
    fails = False

    def forward(self, input_ids, attention_mask):
        self.kept = (logits := super().forward(input_ids, attention_mask)["logits"]).detach()
        if self.fails:
            raise ZeroDivisionError
        return logits


def test_logits_that_the_model_keeps_are_those_of_the_weights_that_made_them():
    fast, plain = (trainer_for(Keeping, fast_path=on) for on in (True, False))
    fast.train(), plain.train()
    assert type(fast.model.kept) is torch.Tensor
    torch.testing.assert_close(fast.model.kept, plain.model.kept, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fails", [False, True])
def test_afterwards_the_model_carries_nothing_of_ours(fails):
    trainer = trainer_for(Keeping, overriding(shifted_loss), {})
    trainer.train(), trainer.evaluate()
    if fails:
        trainer.model.fails = True
        with pytest.raises(ZeroDivisionError):
            trainer.train()
    assert b"trainersmith" not in pickle.dumps(trainer.model.lm)
    assert not any("forward" in vars(module) for module in trainer.model.modules())
    assert type(copy.deepcopy(trainer.model).kept) is torch.Tensor
    assert type(trainer.model.lm(torch.tensor([[5, 6]])).logits) is torch.Tensor


def test_a_copy_taken_during_a_step_runs_its_own_weights():
    copies = []
    trainer = trainer_for(
        tiny.lm, overriding(lambda *pair: copies.append(copy.deepcopy(model)) or shifted_loss(*pair)), {}
    )
    model, ids = trainer.model, torch.tensor([[5, 6]])
    trainer.train()
    torch.testing.assert_close(copies[0](ids).logits, tiny.lm()(ids).logits)


class HandBuilt(nn.Module):
    def __init__(self):
        super().__init__()
        self.source, self.target = nn.Embedding(tiny.VOCAB, 8), nn.Embedding(40, 8)
        self.decoder, self.out = nn.GRU(8, 8, batch_first=True), nn.Linear(8, 40)

    def forward(self, input_ids, attention_mask, decoder_input_ids):
        state = (self.source(input_ids) * attention_mask[..., None]).sum(1)
        return self.out(self.decoder(self.target(decoder_input_ids), state[None])[0])


def test_a_hand_built_encoder_decoder_gets_a_light_head():
    def trained(fast_path):
        torch.manual_seed(0)
        args = tiny.arguments(EncoderDecoderArguments, decoder_start_token_id=2, fast_path=fast_path)
        rows = [{"input_ids": a, "labels": b} for a, b in zip(ROWS, reversed(ROWS), strict=True)]
        trainer = EncoderDecoderTrainer(HandBuilt(), args, train_dataset=rows)
        return tiny.trained_gradient(trainer), trainer.fast_path_report()["light_head"].on

    (fast, on), (plain, off) = trained(True), trained(False)
    tiny.assert_same_gradient(fast, plain)
    assert on and not off


# ---- Where a row's result would depend on its batch ----


def nll_row_by_row(model):
    rows = [torch.tensor([row]) for row in ROWS]
    return sum(shifted_loss(model(row).logits, row, reduction="sum") for row in rows) / (27 - len(ROWS))


def long_rope():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
    return tiny.lm("phi3", original_max_position_embeddings=4, rope_parameters=rope)


def llama4():
    settings = {"floor_scale": 20, "attn_scale": 1.0, "no_rope_layers": [0, 0], "num_local_experts": 2}
    return tiny.lm("llama4_text", intermediate_size_mlp=32, **settings)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("build", [long_rope, llama4])
def test_positions_beyond_any_probe_give_each_row_its_own_gradient(build, fast_path):
    trainer = trainer_for(build, given={}, max_steps=1, learning_rate=1.0, fast_path=fast_path)
    expected = tiny.gradient_of(nll_row_by_row, trainer.model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_a_packed_mixture_of_experts_builds_no_square_mask(monkeypatch):
    monkeypatch.delattr(packed_attention.PackLayout, "dense")
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    assert "packing" in assert_as_plain(lambda: tiny.lm("mixtral", **experts), CausalLMTrainer, {})


def test_a_loss_that_reads_a_mixture_of_experts_whole_gets_the_true_padding():
    def whole(outputs, batch):
        return outputs.logits.square().mean() + outputs.router_logits[0].square().mean() + outputs.aux_loss

    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    assert "packing" not in assert_as_plain(lambda: tiny.lm("mixtral", **experts), CausalLMTrainer, {"loss": whole})


def test_a_small_model_runs_plain_once_its_trial_steps_are_over(monkeypatch):
    monkeypatch.setattr(paths, "TRIAL_STEPS", 1)
    assert assert_as_plain(tiny.lm, CausalLMTrainer, {}) == set()
    monkeypatch.setattr(paths, "LEAST_WORK", 0)
    assert assert_as_plain(tiny.lm, CausalLMTrainer, {}) == {"packing", "light_head"}


@pytest.mark.parametrize(("is_tied", "gradients"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("given", [None, {}], ids=["own loss", "default"])
def test_a_step_holds_no_more_tensors_of_the_heads_size_than_its_gradients(is_tied, gradients, given):
    trainer = trainer_for(lambda: tiny.lm(vocab_size=211, tie_word_embeddings=is_tied), given=given, max_steps=1)
    size = trainer.model.get_input_embeddings().requires_grad_(is_tied).weight.nbytes
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.train()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    changes = [each.nbytes() for each in events if each.name() == "[memory]" and abs(each.nbytes()) == size]
    assert np.cumsum(changes).max() == gradients * size
