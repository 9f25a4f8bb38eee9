"""Trainers with the compiled head, in half precision, on 4-bit weights and with Liger's layers.

Each gradient is compared with autograd's on one row at a time. `make test-kernels` installs the other packages, and
without a GPU it runs Liger's kernels in Triton's interpreter.
"""

import copy
import os
from functools import wraps
from types import MethodType

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.liger import apply_liger_kernel
from transformers.models.llama import modeling_llama
from transformers.utils import can_return_tuple

from trainersmith import CausalLMArguments, CausalLMTrainer
from trainersmith.core.fast.fused import compiled_head
from trainersmith.core.model.stock import why_not_stock
from trainersmith.core.scoring.scorer import Scorer

import jobs
import objectives
import policies
import tiny
import wrappers

ROWS = [[5, 6, 7, 8, 9, 10, 11], [13, 14, 15], [16, 17, 18, 19], [21, 22]]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
fused_or_not = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
pytestmark = pytest.mark.xdist_group("compiled_head")


def plain_gradient(model):
    """The gradient of `jobs.focal`."""

    def objective(model):
        total = 0
        for row in ROWS:
            ids = torch.tensor([row], device=next(model.parameters()).device)
            output = model(input_ids=ids, attention_mask=torch.ones_like(ids))
            logits = output if isinstance(output, torch.Tensor) else output["logits"]
            distribution = torch.distributions.Categorical(logits=logits[0, :-1].float())
            log_probs = distribution.log_prob(ids[0, 1:])
            total += (-((1 - log_probs.exp()) ** 2) * log_probs - 0.1 * distribution.entropy()).sum()
        return total / sum(len(row) - 1 for row in ROWS)

    return {name: gradient.float().cpu() for name, gradient in tiny.gradient_of(objective, model).items()}


def focal_trainer(model, device, **settings):
    args = tiny.arguments(CausalLMArguments, 2, 2, use_cpu=device == "cpu", **settings)
    rows = [{"input_ids": row, "source": "a column for the loss alone"} for row in ROWS]
    trainer = CausalLMTrainer(model, args, train_dataset=rows, eval_dataset=rows, loss=jobs.focal)
    if args.fp16 and device == "cpu":
        objectives.with_loss_scaling(trainer, 256.0)
    elif args.fp16:
        trainer.accelerator.scaler._init_scale = 256.0
    return trainer


def fast_paths_on(trainer):
    return {name for name, status in trainer.fast_path_report().items() if status}


def assert_trains_as(trainer, expected, tolerance=1e-4):
    actual = {name: step.float() for name, step in tiny.trained_gradient(trainer).items()}
    tiny.assert_same_gradient(actual, expected, tolerance)
    assert fast_paths_on(trainer) >= {"packing", "light_head"}


@pytest.fixture
def compiled_calls(monkeypatch):
    """The dtype of each chunk that a compiled kernel has finished."""
    calls, compiled = [], compiled_head._compiled

    def noting(kernel):
        return lambda product, *others: (compiled(kernel)(product, *others), calls.append(product.dtype))[0]

    monkeypatch.setattr(compiled_head, "_compiled", noting)
    return calls


# ---- The compiled head, and half precision ----


@every_device
@pytest.mark.parametrize("name", ["stock", "subclass", "own loss", "own head"])
def test_the_compiled_head_runs_inside_any_model(name, device, compiled_calls):
    model = wrappers.FAST[name]()
    assert_trains_as(focal_trainer(model, device, fused_kernels=True), plain_gradient(model), 1e-3)
    assert len(compiled_calls) >= 4


@every_device
@fused_or_not
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"), [("bf16", torch.bfloat16, 0.08), ("fp16", torch.half, 0.01)]
)
def test_mixed_precision_gives_the_gradient_of_single_precision(
    precision, dtype, tolerance, fused, device, compiled_calls
):
    model = tiny.lm(tie_word_embeddings=True)
    expected = plain_gradient(model)
    assert_trains_as(focal_trainer(model, device, fused_kernels=fused, **{precision: True}), expected, tolerance)
    assert compiled_calls == [dtype] * 4 * fused


@every_device
@fused_or_not
def test_weights_in_bf16_get_the_gradient_of_single_precision(fused, device):
    model = tiny.lm().bfloat16()
    expected = plain_gradient(copy.deepcopy(model).float())
    assert_trains_as(focal_trainer(model, device, fused_kernels=fused, bf16=True), expected, 0.08)


@every_device
@fused_or_not
def test_an_overflow_in_the_head_makes_the_scaler_skip_the_step(fused, device):
    trainer = focal_trainer(tiny.lm(), device, fused_kernels=fused, fp16=True)
    trainer.accelerator.scaler._init_scale = 2.0**30
    assert not any(step.any() for step in tiny.trained_gradient(trainer).values())
    assert trainer.accelerator.scaler.get_scale() == 2.0**29


@every_device
def test_grpo_with_the_compiled_head_follows_the_policy_gradient(device, compiled_calls):
    trainer = policies.trainer(wrappers.Wrapper(), use_cpu=device == "cpu", temperature=0.7, fused_kernels=True)
    before, actual = copy.deepcopy(trainer.model).cpu(), tiny.trained_gradient(trainer)
    expected = policies.policy_gradient(before, trainer.reward_funcs[0].rows, temperature=0.7)
    tiny.assert_same_gradient(actual, expected, 1e-3)
    assert compiled_calls


def test_the_compiled_head_runs_on_copies_of_sharded_weights(compiled_calls):
    def log_probs(model):
        return Scorer(sharded=True, fused=True)(model, {"input_ids": ids}, ids).log_probs.sum()

    model, ids = tiny.lm(), torch.tensor(ROWS[:1])
    expected = tiny.gradient_of(lambda model: -model(ids, labels=ids).loss * (ids.numel() - 1), model)
    tiny.assert_same_gradient(tiny.gradient_of(log_probs, model), expected)
    assert len(compiled_calls) == 2


# ---- 4-bit weights with LoRA ----


def in_4_bits(device, dtype=torch.float32):
    """A quantized model with adapters, and its twin that holds the same numbers in ordinary layers."""
    bitsandbytes = pytest.importorskip("bitsandbytes")
    twin = tiny.lm(hidden_size=64, intermediate_size=64, head_dim=32, initializer_range=0.1)
    twin.save_pretrained("base")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    model = AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map={"": device})
    quantized = {name: weight for name, weight in model.named_parameters() if hasattr(weight, "quant_state")}
    assert len(quantized) == 14
    for name, weight in quantized.items():
        twin.get_parameter(name).data = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state).cpu()
    model, twin = (
        peft.get_peft_model(
            each, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        )
        for each in (model, twin)
    )
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(twin))
    return model, twin


@every_device
@pytest.mark.parametrize("settings", [{}, {"bf16": True, "activation_checkpointing": True}], ids=["fp32", "bf16"])
def test_adapters_on_4_bits_get_the_gradient_of_the_same_numbers_unquantized(settings, device):
    model, twin = in_4_bits(device, torch.bfloat16 if settings else torch.float32)
    trainer = focal_trainer(model, device, **settings)
    # On some CPUs, bitsandbytes would take an evaluation as the end of training.
    trainer.evaluate()
    assert_trains_as(trainer, plain_gradient(twin), 0.08 if settings else 1e-3)


@every_device
def test_grpo_on_4_bits_follows_the_policy_gradient(device):
    model, twin = in_4_bits(device)
    trainer = policies.trainer(model, use_cpu=device == "cpu")
    actual = {name: step.float() for name, step in tiny.trained_gradient(trainer).items()}
    tiny.assert_same_gradient(actual, policies.policy_gradient(twin, trainer.reward_funcs[0].rows), 1e-3)
    assert fast_paths_on(trainer) >= {"packing", "shared_prompt", "light_head", "cached_decoding"}


# ---- Liger's layers ----


@pytest.fixture
def liger_device(monkeypatch, caplog):
    """The device on which Liger runs here. It also edits transformers' module, which is put back afterwards."""
    pytest.importorskip("liger_kernel")
    # It logs exceptions during its first forward pass. pytest would keep them, and so the outputs in their frames.
    caplog.set_level("ERROR", "liger_kernel")
    for name in "apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP":
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    if os.environ.get("TRITON_INTERPRET") == "1":
        import triton.language as tl
        from triton.runtime import interpreter

        def converted(value, convert=interpreter._implicit_cvt):
            if not isinstance(value, float):
                return convert(value)
            return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

        # The interpreter leaves a float argument unconverted, and lacks CUDA's library of functions.
        monkeypatch.setattr(interpreter, "_implicit_cvt", converted)
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.math.rsqrt(x))
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU or TRITON_INTERPRET=1")
    return "cuda" if torch.cuda.is_available() else "cpu"


def has_ligers_layers(model):
    return {"LigerRMSNorm", "LigerSwiGLUMLP"} <= {module._get_name() for module in model.modules()}


@pytest.mark.parametrize("name", ["stock", "subclass"])
def test_liger_brings_its_layers_and_leaves_the_forward_and_the_head(name, liger_device):
    model = wrappers.FAST[name]()
    expected, trainer = plain_gradient(model), focal_trainer(model, liger_device, use_liger_kernel=True)
    assert_trains_as(trainer, expected, 1e-3)
    assert has_ligers_layers(model) and "forward" not in vars(model)
    assert trainer.evaluate()["eval_loss"] < trainer.state.log_history[0]["loss"]


# Liger's forward passes an argument by its old name.
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(("wrapped", "fp16"), [(False, False), (False, True), (True, False)])
def test_a_model_that_has_ligers_forward_already_still_uses_our_head(wrapped, fp16, liger_device):
    lm = tiny.lm()
    model = wrappers.Wrapper(lm=lm) if wrapped else lm
    expected = plain_gradient(model)
    apply_liger_kernel(lm, None)
    assert lm.forward.__module__.startswith("liger_kernel.")
    assert_trains_as(focal_trainer(model, liger_device, fp16=fp16), expected, 0.01)


def test_ligers_forward_is_stock_within_transformers_decorators_but_not_within_the_users():
    forward, model = pytest.importorskip("liger_kernel.transformers.model.llama").lce_forward, tiny.lm()
    model.forward = MethodType(can_return_tuple(forward), model)
    assert why_not_stock(model) is None
    model.forward = MethodType(wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs)), model)
    assert "was replaced" in why_not_stock(model)


def test_grpo_with_liger_takes_every_fast_path(liger_device):
    model = tiny.lm(num_hidden_layers=1)
    before = copy.deepcopy(model)
    with pytest.warns(FutureWarning, match="use_liger_kernel"):
        trainer = policies.trainer(model, use_cpu=liger_device == "cpu", use_liger_kernel=True)
    actual = tiny.trained_gradient(trainer)
    tiny.assert_same_gradient(actual, policies.policy_gradient(before, trainer.reward_funcs[0].rows), 1e-3)
    assert has_ligers_layers(model)
    assert fast_paths_on(trainer) >= {"packing", "shared_prompt", "light_head", "cached_decoding"}
