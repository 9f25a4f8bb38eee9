"""Decoding with a static cache. On a GPU its step is a CUDA graph, and on a CPU a recording stands in for one."""

import copy
import gc
import json
import os
import subprocess
import sys
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import GenerationConfig, LogitsProcessorList

from trainersmith import EmbedsGRPOTrainer
from trainersmith.core.fast.fused import graphs
from trainersmith.core.fast.paths import FastPaths
from trainersmith.core.sampling.tokens import generate_tokens
from trainersmith.errors import ModelError

import multimodal
import policies
import tiny
import wrappers
from accelerator import decoding
from wrappers import Wrapper

PROMPTS = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 7, 8, 9], [0, 0, 0, 10, 11], [0, 0, 12, 13, 14]])
ENDS = [tiny.EOS, 20, 21]
SOON_OVER = {"min_new_tokens": 2, "eos_token_id": list(range(15, tiny.VOCAB))}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


class Recording(TorchDispatchMode):
    """Repeats a step's operations on the same tensors, and none of its Python, as a CUDA graph does."""

    def __init__(self, step):
        super().__init__()
        self.operations = []
        with self:
            self.result = step()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        # An alias stays on the memory that was recorded, even if the parameter is given other memory.
        self.operations.append(tree_map_only(torch.Tensor, torch.ops.aten.alias, (op, args, kwargs or {}, result)))
        return result

    def __call__(self):
        with torch.autocast("cpu", enabled=False):
            for op, args, kwargs, recorded in self.operations:
                for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
        return self.result


@pytest.fixture
def recorded(monkeypatch):
    monkeypatch.setitem(graphs._CAPTURES, "cpu", lambda step, device: Recording(step))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, recorded):
    return request.param


def config(**settings):
    defaults = {"max_new_tokens": 20, "do_sample": True, "top_k": 0, "eos_token_id": ENDS, "pad_token_id": tiny.PAD}
    return GenerationConfig(**defaults | settings)


def inputs_for(model, embeds=False):
    ids = PROMPTS.to(next(model.parameters()).device)
    prompts = {"inputs_embeds": model.get_input_embeddings()(ids).detach()} if embeds else {"input_ids": ids}
    return prompts | {"attention_mask": (ids != tiny.PAD).long()}


def sampled(model, paths, embeds=False, options=None, **settings):
    torch.manual_seed(1)
    inputs = inputs_for(model, embeds)
    return generate_tokens(model, inputs, config(**settings), groups=[0, 0, 1, 2], paths=paths, **options or {})


def assert_as_twin(model, twin=None, **settings):
    """The same tokens, log-probabilities and later draws as the growing cache gives. Returns the report's entry."""
    device, paths = next(model.parameters()).device, FastPaths(fused=True)
    actual, next_draw = sampled(model, paths, **settings), torch.rand(1, device=device)
    expected = sampled(model, twin or FastPaths(), **settings)
    assert actual.ids == expected.ids
    torch.testing.assert_close(actual.log_probs, expected.log_probs, atol=2e-4, rtol=0)
    assert next_draw == torch.rand(1, device=device)
    return paths.report.statuses["static_decoding"]


def lora():
    return policies.adapted(peft.LoraConfig, init_lora_weights=False)


STOCK = {
    "llama": tiny.lm,
    "eager attention": lambda: tiny.lm(attn_implementation="eager"),
    "gpt2": lambda: tiny.lm("gpt2"),
    "qwen3": lambda: tiny.lm("qwen3", num_key_value_heads=1),
    "window within the prompt": lambda: tiny.lm("mistral", sliding_window=3),
    "window beyond the prompt": lambda: tiny.lm("gemma2", sliding_window=9, attn_implementation="eager"),
    "lora": lora,
}


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_model_gives_the_tokens_of_generate_and_the_log_probabilities_of_each_row_alone(name, device):
    model, paths = STOCK[name]().to(device).eval(), FastPaths(fused=True)
    completions = sampled(model, paths, min_new_tokens=8)
    assert paths.report.statuses["static_decoding"].on
    torch.manual_seed(1)
    upstream = model.generate(**inputs_for(model), generation_config=config(min_new_tokens=8))[:, 5:].tolist()
    for prompt, ids, log_probs, row in zip(
        PROMPTS.tolist(), completions.ids, completions.log_probs, upstream, strict=True
    ):
        assert ids == row[: next((place + 1 for place, token in enumerate(row) if token in ENDS), None)]
        alone = model(torch.tensor([[token for token in prompt if token] + ids[:-1]], device=device))
        assert log_probs == pytest.approx(policies.picked(alone, ids).tolist(), abs=2e-4)


@pytest.mark.parametrize("name", ["gpt2", "lora"])
def test_an_embedding_prompt_is_continued_as_with_the_growing_cache(name, device):
    assert assert_as_twin(STOCK[name]().to(device), embeds=True)


def masks_the_ends(self, ids, mask):
    return self.lm(ids, attention_mask=mask * ~torch.isin(ids, ids.new_tensor(ENDS))).logits


def one_half_at_a_time(self, ids, mask):
    return torch.cat([self.lm(i, attention_mask=m).logits for i, m in zip(ids.chunk(2), mask.chunk(2), strict=True)])


def with_and_without_the_adapter(self, ids, mask):
    with self.lm.disable_adapter():
        base = self.lm(ids, attention_mask=mask).logits
    return 2 * self.lm(ids, attention_mask=mask).logits - base


WRAPPERS = {name: wrappers.FAST[name] for name in ("subclass", "value head", "soft prompt", "calls twice", "tuple")} | {
    "no mask": lambda: Wrapper(lambda self, ids, mask: self.lm(ids).logits),
    "masks the ends": lambda: Wrapper(masks_the_ends),
    "switches its adapter": lambda: Wrapper(with_and_without_the_adapter, lora()),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_is_decoded_as_with_the_growing_cache(name, device):
    assert assert_as_twin(WRAPPERS[name]().to(device))


def test_positions_with_several_axes_reach_the_static_step(device):
    def logits(self, ids, mask):
        positions = torch.arange(ids.shape[1]) * torch.tensor([1, 2, 3])[:, None, None].expand(3, len(ids), 1)
        given = {"inputs_embeds": self.get_input_embeddings()(ids), "position_ids": positions.to(ids.device)}
        return self.lm.lm_head(self.lm.model.language_model(**given, attention_mask=mask)[0])

    assert assert_as_twin(Wrapper(logits, multimodal.qwen2_vl()).to(device), FastPaths("off"))


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": False, "top_k": None},
        {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.5},
        {"max_new_tokens": 60, "eos_token_id": list(range(20, 30))},
        {"max_new_tokens": 2},
        {"stop_strings": ["a", "b"], "options": {"tokenizer": tiny.tokenizer()}},
    ],
)
def test_settings_keep_their_meaning(settings, device):
    assert assert_as_twin(tiny.lm().to(device), **settings)


def test_the_step_runs_as_it_is_where_nothing_captures_it():
    assert assert_as_twin(tiny.lm())


def test_each_generation_sees_the_present_weights_and_adapter(device):
    model, paths, seen = lora().to(device), FastPaths(fused=True), []

    def check():
        seen.append(sampled(model, paths).log_probs)
        assert paths.report.statuses["static_decoding"].on and seen[-1] not in seen[:-1]
        torch.testing.assert_close(seen[-1], sampled(model, FastPaths()).log_probs, atol=2e-4, rtol=0)

    check()
    model(**inputs_for(model)).logits.square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    check()
    with model.disable_adapter():
        check()


def test_under_autocast_the_log_probabilities_are_those_of_whole_rows(device):
    model, paths = tiny.lm(initializer_range=0.1).to(device), FastPaths(fused=True)
    with torch.autocast(device, torch.bfloat16):
        completions = sampled(model, paths, min_new_tokens=20)
    assert paths.report.statuses["static_decoding"].on
    whole = model(torch.tensor([PROMPTS[0].tolist() + completions.ids[0][:-1]], device=device))
    assert completions.log_probs[0] == pytest.approx(policies.picked(whole, completions.ids[0]).tolist(), abs=0.02)


@pytest.fixture
def uncompiled():
    """The same setting compiles the head, which takes long and is tested elsewhere."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("name", ["stock", "soft prompt"])
def test_grpo_gets_the_policy_gradient(name, device, uncompiled):
    model = wrappers.FAST[name]()
    trainer, before = policies.trainer(model, fused_kernels=True, use_cpu=device == "cpu"), copy.deepcopy(model).cpu()
    actual = tiny.trained_gradient(trainer)
    tiny.assert_same_gradient(actual, policies.policy_gradient(before, trainer.reward_funcs[0].rows), 1e-3)
    assert trainer.fast_path_report()["static_decoding"].on


def test_grpo_on_vectors_samples_from_the_weights_of_each_step(device, uncompiled):
    rows = [{"prompt": prompt, "prompt_embeds": torch.randn(2, 6)} for prompt in policies.PROMPTS]
    settings = {"fused_kernels": True, "use_cpu": device == "cpu", "max_steps": 3}
    encoder = {"prompt_encoder": torch.nn.Linear(6, 16)}
    trainer = policies.trainer(tiny.lm(), EmbedsGRPOTrainer, rows, arguments=encoder, **settings)
    trainer.train()
    gaps = policies.logged(trainer, "logprob_gap")
    assert len(gaps) == 3 and max(gaps) < 1e-4 and trainer.fast_path_report()["static_decoding"].on


def late_change_of_inputs(self, ids, mask):
    embeds = self.get_input_embeddings()(ids)
    return self.lm(inputs_embeds=embeds * (2 if ids.shape[1] == 9 else 1), attention_mask=mask).logits


def late_change_of_mask(self, ids, mask):
    return self.lm(ids, attention_mask=mask * (mask.flip(1).cumsum(1).flip(1) <= 9)).logits


def late_change_of_the_backbone(self, ids, mask):
    self.lm.model.layers[0].self_attn.scaling = 1.0 if ids.shape[1] > 9 else 0.1
    return self.lm(ids, attention_mask=mask).logits


@pytest.mark.parametrize("function", [late_change_of_inputs, late_change_of_mask, late_change_of_the_backbone])
def test_a_change_after_the_capture_is_decoded_as_without_a_cache(function, device):
    status = assert_as_twin(Wrapper(function).to(device), FastPaths("off"), min_new_tokens=8)
    assert "change from one token to the next" in status.reason


def with_experts(**settings):
    return tiny.lm("mixtral", num_local_experts=4, num_experts_per_tok=2, **settings)


def with_a_second_model(self, ids, mask):
    return sum(lm(ids, attention_mask=mask).logits for lm in (self.lm, self.second))


def two_models():
    model = Wrapper(with_a_second_model)
    model.second = with_experts()
    return model


DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
OWN_PROCESSOR = {"logits_processor": LogitsProcessorList([lambda ids, scores: 2 * scores])}
RULED_OUT = {
    "has a hook": (wrappers.with_inner_hook, {}),
    "needs the host": (lambda: tiny.lm(rope_parameters=DYNAMIC_ROPE), {}),
    "needs the host for": (lambda: with_experts(sliding_window=3), {}),
    "step needs the host": (two_models, {}),
    "holds more than the keys": (lambda: tiny.lm("lfm2", layer_types=["conv", "full_attention"]), {}),
    "takes no static cache": (lambda: tiny.lm("gpt_neo", attention_types=[[["global", "local"], 1]]), {}),
    "neither greedy nor": (tiny.lm, {"num_beams": 2, "do_sample": False, "top_k": None}),
    "sharded": (tiny.lm, {"options": {"synced": True}}),
    "logits processors": (tiny.lm, {"options": OWN_PROCESSOR}),
    "outgrow the model's context": (lambda: tiny.lm("gpt2", max_position_embeddings=12), {}),
}


@pytest.mark.parametrize("reason", RULED_OUT)
def test_what_a_graph_cannot_repeat_keeps_the_growing_cache_and_says_why_once(reason, device, caplog):
    build, settings = RULED_OUT[reason]
    with caplog.at_level("INFO", "trainersmith"):
        assert reason in assert_as_twin(build().to(device), **settings).reason
    assert caplog.text.count("static_decoding is off") == 1 and "cached_decoding is off" not in caplog.text


def test_a_finished_row_is_not_run_past_the_positions_of_a_wrapped_model(device):
    model = Wrapper(lm=tiny.lm("gpt2", max_position_embeddings=12)).to(device)
    assert "outgrow the positions" in assert_as_twin(model, **SOON_OVER).reason


def test_rows_that_all_fill_the_context_are_static(device):
    model, paths = tiny.lm("gpt2", max_position_embeddings=12).to(device), FastPaths(fused=True)
    inputs, settings = {"input_ids": PROMPTS[:2].to(device)}, config(do_sample=False, top_k=None, min_new_tokens=20)
    ids = generate_tokens(model, inputs, settings, paths=paths).ids
    assert ids == generate_tokens(model, inputs, settings).ids and len(ids[0]) == 7
    assert paths.report.statuses["static_decoding"].on


def test_a_forward_that_splits_or_repeats_its_rows_is_decoded_as_without_a_cache():
    def repeats(self, ids, mask):
        return (
            self.lm(torch.cat([ids, ids.clamp(max=9)]), attention_mask=mask.repeat(2, 1))
            .logits.unflatten(0, (2, -1))
            .sum(0)
        )

    for function in one_half_at_a_time, repeats:
        assert_as_twin(Wrapper(function), FastPaths("off"))


@pytest.mark.parametrize("fault", ["raises", "gives other results"])
def test_a_faulty_capture_changes_nothing(fault, monkeypatch):
    def capture(step, device):
        if fault == "raises":
            raise RuntimeError("operation not permitted when stream is capturing")
        result = step()
        return lambda: result

    monkeypatch.setitem(graphs._CAPTURES, "cpu", capture)
    assert ("RuntimeError" if fault == "raises" else fault) in assert_as_twin(tiny.lm()).reason


def test_nan_after_the_capture_is_an_error_unless_its_row_has_finished(device):
    def nan_after(length):
        def logits(self, ids, mask):
            hidden = self.hidden(ids, mask)
            return self.lm.lm_head(hidden) + torch.where(mask.sum(1) > length, torch.nan, 0)[:, None, None]

        return Wrapper(logits).to(device)

    with pytest.raises(ModelError, match="NaN"):
        sampled(nan_after(9), FastPaths(fused=True), min_new_tokens=8)
    longest = max(map(len, sampled(Wrapper().to(device), FastPaths(), **SOON_OVER).ids))
    assert longest < 15 and assert_as_twin(nan_after(5 + longest), **SOON_OVER)


def test_the_cache_and_the_graph_are_freed_without_the_garbage_collector(monkeypatch):
    """A graph that it freed during the next capture would break that capture."""
    steps = []
    monkeypatch.setitem(graphs._CAPTURES, "cpu", lambda step, device: steps.append(weakref.ref(step)) or step)
    gc.disable()
    try:
        sampled(Wrapper(), FastPaths(fused=True))
        assert [step() for step in steps] == [None]
    finally:
        gc.enable()


def test_no_token_waits_for_the_simulated_device():
    command = [sys.executable, "-m", "accelerator.decoding"]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": tiny.PYTHONPATH}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    waits = json.loads(run.stdout.splitlines()[-1])
    assert waits.pop("growing")
    assert waits == {name: {} for name in decoding.MODELS}


@needs_gpu
@pytest.mark.parametrize("name", decoding.MODELS)
def test_no_token_waits_for_a_gpu(name):
    @contextmanager
    def watching():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield (waits := Counter())
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.update(
            f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)
        )

    assert decoding.further_waits(name, "cuda", watching, fused=False)
    assert not decoding.further_waits(name, "cuda", watching)
