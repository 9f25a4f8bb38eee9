"""What probes and checks may do to a model, and what they may decide."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from transformers import GenerationConfig

from trainersmith import CausalLMTrainer, LossArguments, LossTrainer, Term
from trainersmith.core.fast import packed_attention
from trainersmith.core.fast.paths import FastPaths
from trainersmith.core.sampling.tokens import generate_tokens
from trainersmith.core.scoring.scorer import Scorer

import policies
import tiny
import wrappers
from wrappers import Wrapper

ROWS = [[3 + (7 * row + 5 * place) % 40 for place in range(n)] for row, n in enumerate([3, 14, 6, 9])]
IDS = nn.utils.rnn.pad_sequence(list(map(torch.tensor, ROWS)), batch_first=True)
INPUTS, LABELS = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}, IDS.masked_fill(IDS == 0, -100)


def on(trainer):
    return {name for name, status in trainer.fast_path_report().items() if status}


def nll_gradient(model):
    return tiny.gradient_of(lambda each: each(**INPUTS, labels=LABELS).loss, model)


# ---- The user's hooks ----


def counted(module, seen, name):
    module.register_forward_pre_hook(lambda *_: seen.update([f"before {name}"]))
    module.register_forward_hook(lambda *_: seen.update([f"after {name}"]))


@pytest.mark.parametrize("cls", [CausalLMTrainer, LossTrainer])
@pytest.mark.parametrize("part", ["", "model", "model.layers.0", "lm_head"])
def test_a_hook_sees_each_real_batch_once_and_nothing_else(cls, part):
    model, seen = tiny.lm(), Counter()
    counted(model.get_submodule(part), seen, "it")
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    cls(model, tiny.arguments(rows=2, max_steps=2), train_dataset=rows).train()
    assert seen == {"before it": 2, "after it": 2}


def test_a_hook_on_every_module_sees_padded_batches_only():
    model, shapes = tiny.lm(), []

    def note(module, args, output):
        if module is model.model.norm:
            shapes.append(output.shape[:2])

    with nn.modules.module.register_module_forward_hook(note):
        CausalLMTrainer(model, tiny.arguments(), train_dataset=ROWS).train()
    assert shapes == [IDS.shape]


def test_sharing_a_built_prompt_shows_no_hook_a_gradient_of_its_own():
    model, seen = Wrapper(wrappers.builds_embeddings), []
    model.shift.register_hook(seen.append)
    model.get_input_embeddings().weight.register_hook(seen.append)
    trainer = policies.trainer(model, accumulation=1)
    trainer.train()
    assert "shared_prompt" in on(trainer) and len(seen) == 2


class OwnGenerate(Wrapper):
    calls = 0

    def forward(self, input_ids, attention_mask, **kwargs):
        self.calls += 1
        return super().forward(input_ids, attention_mask) + self.bias * kwargs["gain"][:, None, None]

    def generate(self, input_ids, gain, **kwargs):
        return self.lm.generate(input_ids, **kwargs)


def test_a_column_whose_effect_starts_at_zero_reaches_generate_and_is_probed_for_once():
    model, rows = OwnGenerate(), [{"prompt": "abc", "gain": 2.0, "serial": 7}]
    model.bias.requires_grad_(False)
    trainer = CausalLMTrainer(model, tiny.arguments(), processing_class=tiny.tokenizer())
    assert trainer.generate(rows, max_new_tokens=2) == trainer.generate(rows, max_new_tokens=2)
    assert model.calls == 1


def test_a_wrapped_policy_is_probed_in_its_first_step_alone():
    def probes(steps):
        trainer = policies.trainer(model := Wrapper(), max_steps=steps, beta=0.1, activation_checkpointing=True)
        with Probed(model.get_input_embeddings().weight) as probed:
            trainer.train()
        return probed.calls

    class Probed(TorchFunctionMode):
        def __init__(self, table):
            super().__init__()
            self.table, self.calls = table, 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.embedding and args[1] is self.table:
                self.calls += args[0][0, :6].tolist() == [3, 4, 5, 6, 7, 4]
            return func(*args, **kwargs or {})

    assert probes(3) == probes(1) > 0


PROMPTS = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10], [0, 11, 12, 13], [14, 15, 16, 17]])


def sampled(model, paths):
    torch.manual_seed(0)
    config = GenerationConfig(max_new_tokens=6, do_sample=True, top_k=0, pad_token_id=0)
    model.generation_config = GenerationConfig()
    ids = generate_tokens(
        model, {"input_ids": PROMPTS, "attention_mask": (PROMPTS != 0).long()}, config, paths=paths
    ).ids
    return ids, torch.rand(1)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_steers_one_row_by_its_past_is_decoded_as_without_a_cache(in_place):
    def steer(module, args, output):
        change = F.pad(output[2:3].cumsum(1), (0, 0, 0, 0, 2, 1))
        if not in_place:
            return output + change
        output += change
        return None

    model = tiny.lm()
    model.model.layers[0].register_forward_hook(steer)
    assert sampled(model, paths := FastPaths()) == sampled(model, FastPaths("off"))
    assert "has a hook" in paths.report.statuses["cached_decoding"].reason


def test_a_hook_that_only_looks_keeps_the_cache_and_needs_no_check():
    model, seen = tiny.lm(), Counter()
    counted(model.model.layers[0], seen, "it")
    sampled(model, paths := FastPaths())
    assert paths.report.statuses["cached_decoding"] and seen["after it"] == 6


# ---- Probes that fail ----


@pytest.mark.parametrize(("error", "failures"), [(torch.OutOfMemoryError, 5), (RuntimeError, 1)])
def test_a_probe_that_failed_for_a_while_is_not_taken_for_an_answer(error, failures):
    class Failing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.embedding and not torch.is_grad_enabled():
                raise error("No memory is left.")
            return func(*args, **kwargs or {})

    model, scorer = tiny.lm(), Scorer()
    for _ in range(failures):
        with Failing():
            scorer(model, INPUTS, LABELS)
        assert not scorer.paths.report.statuses["packing"]
    scorer(model, INPUTS, LABELS)
    assert scorer.paths.report.statuses["packing"]


# ---- What a GPU's user gets ----


def test_tf32_keeps_every_fast_path():
    with torch.backends.flags(fp32_precision="tf32"):
        trainer = policies.trainer(Wrapper())
        trainer.train()
    assert on(trainer) == {"packing", "shared_prompt", "light_head", "cached_decoding", "skipped_rows"}


class SumsByShape(TorchFunctionMode):
    """Adds up a half-precision product in parts whose number depends on its shape, as a GPU's kernels do."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not F.linear or args[1].dtype != torch.bfloat16 or type(args[0]) is not torch.Tensor:
            return func(*args, **kwargs or {})
        count = 2 + args[0].shape[:-1].numel() % 7
        return sum(F.linear(x, w) for x, w in zip(args[0].chunk(count, -1), args[1].chunk(count, -1), strict=True))


@pytest.mark.parametrize(("family", "packs"), [("llama", True), ("qwen3", True), ("roberta", False)])
def test_rounding_in_bf16_neither_turns_packing_off_nor_hides_a_difference(family, packs):
    model, scorer = tiny.lm(family, num_hidden_layers=16, initializer_range=0.5, is_decoder=True).bfloat16(), Scorer()
    with SumsByShape():
        scorer(model, INPUTS, LABELS)
    assert scorer.paths.report.statuses["packing"].on == packs


def test_the_hooks_of_a_device_map_keep_the_fast_paths_but_one_of_the_users_does_not(monkeypatch):
    monkeypatch.delattr(packed_attention.PackLayout, "dense")
    model = tiny.lm()
    expected = nll_gradient(model)
    for module in (model, model.model.embed_tokens, *model.model.layers, model.lm_head):
        add_hook_to_module(module, AlignDevicesHook("cpu", io_same_device=module is model))
    trainer = CausalLMTrainer(model, tiny.arguments(), train_dataset=ROWS)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert on(trainer) == {"packing", "light_head"}

    add_hook_to_module(model.model.layers[0], type("Own", (ModelHook,), {})(), append=True)
    trainer.train()
    assert on(trainer) == {"light_head"}


class Backends(TorchFunctionMode):
    """Notes, for each call of the attention, whether cuDNN and whether flash attention may take it."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention and args[0].shape[-1] == 8:
            self.seen.add((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()))
        return func(*args, **kwargs or {})


def test_decoding_shows_cudnn_none_of_its_shapes():
    with Backends() as backends:
        sampled(Wrapper(), FastPaths())
    assert backends.seen == {(False, True)}


def test_packed_attention_keeps_to_the_kernels_that_the_user_chose(monkeypatch):
    monkeypatch.setattr(packed_attention, "ONE_BY_ONE_DEVICES", set())
    model, scorer = tiny.lm(), Scorer()
    scorer(model, INPUTS, LABELS)
    with sdpa_kernel(SDPBackend.MATH), torch.profiler.profile() as trace:
        scorer(model, INPUTS, LABELS)
    assert {each.name for each in trace.events() if "_scaled_dot" in each.name} == {
        "aten::_scaled_dot_product_attention_math"
    }


# ---- The reference of GRPO ----


def test_no_interrupt_leaves_the_policy_with_the_references_weights():
    class Interrupt(TorchFunctionMode):
        def __init__(self, after):
            super().__init__()
            self.left = after

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.left -= 1
            if self.left == -1:
                raise KeyboardInterrupt
            return func(*args, **kwargs or {})

    trainer = policies.trainer(policies.Recurrent(), beta=0.1)
    reference = copy.deepcopy(trainer.ref_model.state_dict())
    trainer.train()
    trained, interrupts = copy.deepcopy(trainer.model.state_dict()), 0
    while True:
        try:
            with Interrupt(interrupts), trainer.ref_model.swapped_in():
                pass
            break
        except KeyboardInterrupt:
            interrupts += 1
        torch.testing.assert_close(trainer.model.state_dict(), trained, rtol=0, atol=0)
        torch.testing.assert_close(trainer.ref_model.state_dict(), reference, rtol=0, atol=0)
    assert interrupts > 2 * len(trained)


# ---- What the user's code may do round a call ----


class Tapped(nn.Module):
    """Its hook only stores an inner layer's output, which the forward then reads."""

    def __init__(self):
        super().__init__()
        self.lm, self.side = tiny.lm(), nn.Linear(wrappers.HIDDEN, tiny.VOCAB)
        self.lm.model.layers[0].register_forward_hook(lambda _, __, output: setattr(self, "inner", output))

    def forward(self, input_ids, attention_mask):
        return self.lm(input_ids, attention_mask=attention_mask).logits + self.side(self.inner)


def test_a_hook_that_stores_what_the_forward_reads_does_not_change_decoding():
    model, tokenizer = Tapped(), tiny.tokenizer()
    fast, plain = (
        CausalLMTrainer(model, tiny.arguments(LossArguments, fast_path=fast), processing_class=tokenizer).generate(
            ["abc", "hello world"], max_new_tokens=8
        )
        for fast in (True, False)
    )
    assert fast == plain


def gradient_under(loss, model=None, **settings):
    trainer = CausalLMTrainer(model or tiny.lm(), tiny.arguments(LossArguments, **settings), None, ROWS, loss=loss)
    return tiny.trained_gradient(trainer)


def test_log_probs_that_are_first_read_without_gradient_keep_their_graph():
    def loss(outputs, batch):
        with torch.no_grad():
            weight = 1 - outputs.log_probs.exp()
        return Term(-weight * outputs.log_probs, "token")

    expected = gradient_under(
        lambda outputs, _: Term((outputs.log_probs.exp().detach() - 1) * outputs.log_probs, "token")
    )
    tiny.assert_same_gradient(gradient_under(loss), expected)


def test_map_logits_in_a_loop_uses_each_turns_variables():
    def looped(outputs, batch):
        total = 0
        for factor in 1.0, 2.0:
            total = total + outputs.map_logits(lambda logits: (logits * factor).logsumexp(-1))  # noqa: B023
        return Term(total, "token")

    def at_once(outputs, batch):
        return Term(outputs.map_logits(lambda logits: logits.logsumexp(-1) + (2 * logits).logsumexp(-1)), "token")

    tiny.assert_same_gradient(gradient_under(looped), gradient_under(at_once))


def with_inner_layer(outputs, batch):
    return Term(outputs.hidden(1).square().mean(-1) - outputs.log_probs, "token")


def test_an_inner_layer_is_that_of_the_same_dropout_after_the_padding_was_read():
    def normalised(wrapper, input_ids, attention_mask):
        return wrapper.lm.lm_head(F.normalize(wrapper.hidden(input_ids, attention_mask), dim=-1))

    def model(**settings):
        return Wrapper(normalised, tiny.lm(attention_dropout=0.1, **settings))

    expected = gradient_under(with_inner_layer, model(output_hidden_states=True))
    tiny.assert_same_gradient(gradient_under(with_inner_layer, model()), expected)


def test_asking_for_an_inner_layer_shows_a_hook_no_batch_twice():
    model, seen = tiny.lm(), Counter()
    counted(model.model.layers[0], seen, "it")
    gradient_under(with_inner_layer, model)
    assert seen["after it"] == 1


def test_noise_that_eval_mode_leaves_on_is_no_sign_of_a_leak():
    def noisy(wrapper, input_ids, attention_mask):
        return wrapper.lm.lm_head(F.dropout(wrapper.hidden(input_ids, attention_mask), 0.1))

    assert gradient_under(None, Wrapper(noisy))["lm.lm_head.weight"].any()


# ---- Reading what a fast path left out ----


def step_beside_trainers(compute, build=tiny.lm, width=14):
    """Compare the step of a `compute_loss` override with that of the same code on the plain model."""
    inputs = {name: F.pad(each, (0, width - 14)) for name, each in INPUTS.items()}
    inputs["labels"] = F.pad(LABELS, (0, width - 14), value=-100)

    class Own(CausalLMTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return compute(model, inputs)

    expected = tiny.gradient_of(lambda model: compute(model, inputs), build())
    actual = tiny.trained_gradient(Own(build(), tiny.arguments(), lambda rows: dict(inputs), train_dataset=ROWS))
    tiny.assert_same_gradient(actual, expected)


def test_dynamic_rope_is_stretched_by_the_padded_width():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
    build = partial(tiny.lm, max_position_embeddings=16, rope_parameters=rope)
    step_beside_trainers(lambda model, inputs: model(**inputs).loss, build, width=32)


def test_the_first_hidden_state_is_the_callers_own_embeddings():
    def compute(model, inputs):
        embeds = model.get_input_embeddings()(inputs["input_ids"])
        output = model(**inputs | {"input_ids": None}, inputs_embeds=embeds, output_hidden_states=True)
        output.hidden_states[0].register_hook(lambda grad: 3 * grad)
        return output.loss + embeds.square().mean()

    step_beside_trainers(compute)


def test_a_global_hook_that_is_added_after_a_call_has_no_part_in_its_padding():
    def compute(model, inputs):
        output = model(**inputs)
        with nn.modules.module.register_module_forward_hook(lambda m, _, y: 2 * y if type(m) is nn.Linear else None):
            return output.loss + output.logits.square().mean()

    step_beside_trainers(compute)
