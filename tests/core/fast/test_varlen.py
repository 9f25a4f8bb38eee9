"""Packs through the variable-length kernels, with plain functions in place of the ones that need a GPU."""

import logging

import pytest
import torch

from trainersmith.core.fast import packed_attention, packing
from trainersmith.core.fast.fused import varlen
from trainersmith.core.scoring.scorer import Scorer

import multimodal
import tiny
import wrappers
from accelerator import kernels, runs

FLASH = "flash_attention_2"
every_kernel = pytest.mark.parametrize("attention", ["sdpa", FLASH])
checkpointed_or_not = pytest.mark.parametrize("checkpointing", [False, True])


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.delattr(packed_attention.PackLayout, "dense")
    with kernels.standing_in(single_precision=True) as calls:
        yield calls


@every_kernel
@checkpointed_or_not
def test_packed_rows_take_one_call_a_layer_with_each_key_head_once(attention, checkpointing, calls):
    report = runs.assert_as_each_row_alone("rows", attention, {"activation_checkpointing": checkpointing}, 1e-4)
    assert report["varlen_attention"] and calls.count(((25, 4, 16), (25, 2, 16))) == 2 + 2 * checkpointing


@every_kernel
@checkpointed_or_not
def test_pairs_share_their_prompt(attention, checkpointing, calls):
    report = runs.assert_as_each_row_alone("pairs", attention, {"activation_checkpointing": checkpointing}, 1e-4)
    queries, keys = calls[-1]
    assert report["varlen_attention"] and report["shared_prompt"] and keys[0] > queries[0]


@every_kernel
def test_a_group_of_grpo_shares_its_prompt(attention, calls):
    report = runs.assert_grpo_as_plain(attention, {"activation_checkpointing": True}, 1e-4)
    assert report["varlen_attention"] and report["shared_prompt"]


@every_kernel
def test_mixed_precision_reaches_the_kernel_as_half(attention):
    with kernels.standing_in():
        assert runs.assert_as_each_row_alone("pairs", attention, {"bf16": True}, 0.1)["varlen_attention"]


def family(name, **settings):
    def build(attention):
        model = tiny.lm(name, **settings)
        model.config._attn_implementation = attention
        return model

    return build


@every_kernel
@pytest.mark.parametrize(
    "build",
    [family("granite", attention_multiplier=0.1), family("qwen3", num_key_value_heads=1)],
    ids=["its own scale", "one key head"],
)
def test_other_families_reach_the_kernel(attention, build, calls):
    assert runs.assert_as_each_row_alone("pairs", attention, {}, 1e-4, build)["varlen_attention"]


def scores(model, scorer, **extra):
    ids = torch.tensor([[5, 6, 7, 8], [9, 10, 0, 0], [11, 12, 13, 0]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long(), **extra}
    return scorer(model, inputs, ids.masked_fill(ids == 0, -100)).log_probs


@every_kernel
def test_a_wrappers_own_positions_dont_decide_where_rows_begin(attention, calls):
    scorer = Scorer(fused=True)
    fast, plain = (wrappers.Wrapper(wrappers.own_positions, runs.lm(each)) for each in (attention, "eager"))
    torch.testing.assert_close(scores(fast, scorer), scores(plain, Scorer("it is the twin")))
    assert scorer.paths.report.statuses["varlen_attention"]


@every_kernel
def test_positions_with_several_axes_are_packed(attention, calls):
    model, scorer = multimodal.qwen2_vl(), Scorer(fused=True)
    positions = torch.randint(9, (3, 3, 4))
    expected = scores(model, Scorer("it is the twin"), position_ids=positions)
    model.config._attn_implementation = attention
    torch.testing.assert_close(scores(model, scorer, position_ids=positions), expected)
    assert scorer.paths.report.statuses["varlen_attention"]


@every_kernel
def test_a_wrapper_that_continues_its_cache_gets_a_real_one(attention, calls):
    def continued(self, ids, mask):
        first = self.lm(ids, attention_mask=mask)
        longer = torch.nn.functional.pad(mask, (0, 1), value=1)
        return first.logits + self.lm(ids[:, :1], attention_mask=longer, cache=first.cache).logits

    fast, plain = (wrappers.Wrapper(continued, runs.lm(each)) for each in (attention, "eager"))
    torch.testing.assert_close(scores(fast, Scorer(fused=True)), scores(plain, Scorer("it is the twin")))


# ---- Falling back ----


def assert_packed_without_the_kernel(reason, caplog, build=runs.lm):
    with caplog.at_level(logging.INFO, "trainersmith"):
        report = runs.assert_as_each_row_alone("pairs", "sdpa", {}, 1e-4, build)
    assert report["packing"] and report["shared_prompt"]
    assert reason in report["varlen_attention"].reason and caplog.text.count(reason) == 1


def test_a_cpu_has_no_kernel(caplog):
    assert_packed_without_the_kernel("for the device cpu", caplog)


def test_single_precision_isnt_rounded_for_the_kernel(caplog):
    with kernels.standing_in():
        assert_packed_without_the_kernel("needs bf16 or fp16", caplog)


def test_heads_of_an_odd_width_fall_back(calls, caplog):
    assert_packed_without_the_kernel("width 12", caplog, lambda attention: runs.lm(attention, head_dim=12))


def test_a_gpu_without_the_kernel_falls_back(calls, caplog, monkeypatch):
    monkeypatch.setitem(varlen.VARLEN_DEVICES, "cpu", torch.backends.cuda.can_use_flash_attention)
    assert_packed_without_the_kernel("on this device", caplog)


def test_a_kernel_that_gives_other_outputs_is_found_by_the_probe(calls, caplog, monkeypatch):
    def from_the_top_left(q, k, scale):
        hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(1)
        return (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(hidden, -torch.inf).softmax(-1)

    monkeypatch.setattr(kernels, "weights", from_the_top_left)
    assert_packed_without_the_kernel("gives other outputs", caplog)


def test_the_kernel_is_probed_again_in_another_precision(monkeypatch):
    model, scorer = runs.lm(), Scorer(fused=True)
    monkeypatch.setattr(kernels, "attend", lambda q, *args, scale: torch.zeros_like(q))
    with kernels.standing_in():
        expected = scores(model, scorer)
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(scores(model, scorer), expected, rtol=0.02, atol=0)


@checkpointed_or_not
def test_a_model_that_withholds_its_cache_under_checkpointing_is_packed_without_sharing(checkpointing):
    settings = {"bf16": True, "activation_checkpointing": checkpointing}
    with kernels.standing_in():
        report = runs.assert_as_each_row_alone("pairs", FLASH, settings, 0.1, family("gpt2", initializer_range=0.1))
    assert report["packing"] and report["shared_prompt"].on != checkpointing


def test_attention_dropout_is_kept(calls):
    model, scorer = runs.lm(attention_dropout=0.5).train(), Scorer(fused=True)
    assert not torch.allclose(scores(model, scorer), scores(model, scorer), atol=1e-3)
    assert "dropout" in scorer.paths.report.statuses["varlen_attention"].reason


def test_without_fused_kernels_sdpa_takes_no_kernel_and_flash_attention_no_pack(calls):
    report = runs.assert_as_each_row_alone("rows", "sdpa", {"fused_kernels": False}, 1e-4)
    assert report["packing"] and "varlen_attention" not in report and not calls
    report = runs.assert_as_each_row_alone("rows", FLASH, {"fused_kernels": False}, 1e-4)
    assert "fused_kernels=True" in report["packing"].reason


@pytest.mark.filterwarnings("ignore:_compile flag")
def test_flex_attention_runs_in_groups_of_similar_length(monkeypatch):
    monkeypatch.setitem(packing.CALL_COST, "cpu", 2)
    with kernels.uncompiled_flex_attention():
        report = runs.assert_as_each_row_alone("rows", "flex_attention", {}, 1e-4)
    assert "Rows of similar length run together" in report["packing"].reason
