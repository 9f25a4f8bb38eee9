"""Weights in half precision keep every update."""

import re
import sys

import peft
import pytest
import torch
from torch import nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer
from transformers.training_args import OptimizerNames

from trainersmith import CausalLMTrainer, LossArguments, LossTrainer
from trainersmith.errors import SettingError

import jobs
import policies
import tiny

ROWS = [{"x": torch.ones(1)}] * 8


class Ones(nn.Module):
    """Each weight has the gradient 1."""

    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4, dtype=dtype))

    def forward(self, x, batch=None):
        return {"loss": self.weight.sum().float()}


def trainer(model, cls=LossTrainer, given=(), **settings):
    settings = {"optim": "adamw_torch", "learning_rate": 1e-4, "max_steps": 200, "logging_steps": 500} | settings
    return cls(model, tiny.arguments(LossArguments, **settings), None, ROWS, **dict(given))


def trained(model, **settings):
    trainer(model, **settings).train()
    return model.weight.detach()


def test_small_updates_add_up_where_trainer_loses_them():
    assert (trained(Ones(), cls=Trainer) == 1).all() and (trained(Ones(), master_weights=False) == 1).all()
    assert (trained(Ones()) == torch.tensor(0.98).bfloat16()).all()


@pytest.mark.parametrize(
    ("optim", "dtype"),
    [
        *((optim, torch.bfloat16) for optim in ("adamw_torch_fused", "sgd", "adafactor", "adagrad", "rmsprop")),
        *((f"schedule_free_{optim}", torch.bfloat16) for optim in ("adamw", "radam", "sgd")),
        *((optim, torch.float16) for optim in ("adamw_torch_fused", "adafactor", "schedule_free_adamw")),
    ],
)
def test_each_optimizer_ends_where_it_does_in_single_precision(optim, dtype):
    settings = {
        "optim": optim,
        "max_steps": 40,
        "learning_rate": 4e-3 if "radam" in optim else 4e-4,
        "weight_decay": 0.1,
    }
    expected = trained(Ones(torch.float32), **settings).to(dtype)
    assert torch.equal(trained(Ones(dtype), **settings), expected) and (expected < 1).all()


def test_the_users_optimizer_and_a_losss_parameters_keep_their_updates_too():
    class Loss(Ones):
        def forward(self, outputs, batch):
            return outputs["loss"] + self.weight.sum()

    model, loss = Ones(), Loss()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    trainer(model, given={"optimizers": (optimizer, None), "loss": loss}, max_steps=20).train()
    assert all((each.weight == torch.tensor(0.98).bfloat16()).all() for each in (model, loss))
    assert optimizer.param_groups[0]["params"][0] is model.weight


class Delegating(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters := list(parameters), {"lr": lr})
        self.parts = [torch.optim.SGD(parameters, lr)]

    def step(self, closure=None):
        self.parts[0].step()


class Listing(torch.optim.SGD):
    def __init__(self, parameters, lr):
        self.weights = list(parameters)
        super().__init__(self.weights, lr)

    def step(self, closure=None):
        for weight in self.weights:
            weight.data -= self.defaults["lr"] * weight.grad


def listing(model, rate):
    return Listing(model.parameters(), rate)


def by_id(model, rate):
    class ById(torch.optim.SGD):
        def step(self, closure=None):
            for weight in self.param_groups[0]["params"]:
                weight.data -= self.rates.get(id(weight), 0) * weight.grad

    (optimizer := ById(model.parameters())).rates = {id(model.weight): rate}
    return optimizer


def projecting(model, rate):
    class Projecting(torch.optim.SGD):
        def step(self, closure=None):
            super().step()
            model.weight.data.clamp_(min=0.75)

    return Projecting(model.parameters(), rate)


def with_a_helper(model, rate):
    class Helped(torch.optim.SGD):
        def step(self, closure=None):
            super().step()
            self.decay()

    (optimizer := Helped(model.parameters(), rate)).decay = lambda: model.weight.data.sub_(2**-6)
    return optimizer


def by_attribute(model, rate):
    class ByAttribute(torch.optim.SGD):
        def step(self, closure=None):
            for weight in self.param_groups[0]["params"]:
                weight.data -= getattr(weight, "rate", 0) * weight.grad

    model.weight.rate = rate
    return ByAttribute(model.parameters())


@pytest.mark.parametrize(
    ("build", "rate", "end", "loses"),
    [
        (lambda model, rate: Delegating(model.parameters(), rate), 1e-3, 0.98, False),
        (by_attribute, 1e-3, 0.98, False),
        (with_a_helper, 1e-3, 0.98 - 20 * 2**-6, False),
        (listing, 1e-3, 1, True),
        (listing, 1 / 32, 0.375, True),
        (by_id, 1 / 32, 0.375, True),
        (projecting, 1 / 32, 0.75, True),
    ],
)
def test_an_optimizer_of_the_users_keeps_its_updates_or_is_told_what_it_loses(build, rate, end, loses, caplog):
    trainer(model := Ones(), given={"optimizers": (build(model, rate), None)}, max_steps=20).train()
    assert (model.weight == torch.tensor(end).bfloat16()).all()
    assert ("16 weights train in half precision" in caplog.text) == loses


def test_an_optimizers_hooks_change_the_models_own_gradients_and_weights():
    def mask(*_):
        model.weight.grad[0] = 0

    def clamp(*_):
        model.weight.data[1].clamp_(min=1 - 2**-7)

    optimizer = torch.optim.SGD((model := Ones()).parameters(), lr=1e-3)
    optimizer.register_step_pre_hook(mask)
    optimizer.register_step_post_hook(clamp)
    trainer(model, given={"optimizers": (optimizer, None)}, max_steps=20).train()
    assert torch.equal(model.weight[:, 0], torch.tensor([1, 1 - 2**-7, 0.98, 0.98]).bfloat16())


def test_a_step_with_a_closure_keeps_its_updates():
    class Closing(LossTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            def closure():
                model(**inputs)["loss"].backward()

            self.optimizer.step(closure)
            model.zero_grad()
            return torch.zeros(())

    weight = trained(Ones(), cls=Closing, optim="sgd", learning_rate=1e-3, max_steps=20)
    assert (weight == torch.tensor(0.98).bfloat16()).all()


class Linear(nn.Module):
    """Its gradients depend on the row alone, and bf16 holds them exactly, so any precision gets the same ones."""

    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(64, 64), nn.Linear(64, 64)
        self.bfloat16().to(dtype)

    def forward(self, x):
        slopes = (jobs.vectors(64, 64) * x + 1).bfloat16().float()
        return {"loss": sum((each.float() * slopes[: len(each.view(-1, 64))]).sum() for each in self.parameters())}


def layer_wise(model):
    """As upstream builds it, but with an optimizer that needs no other package."""
    layers = {each: torch.optim.AdamW([each], 1e-3) for each in model.parameters()}
    for each in layers:
        each.register_post_accumulate_grad_hook(lambda weight: layers[weight].step() or layers[weight].zero_grad())
    return LayerWiseDummyOptimizer(layers)


def linear(optim, dtype=torch.bfloat16, cls=LossTrainer, rows=None, **settings):
    settings |= {"rows": 1, "max_steps": 8, "learning_rate": 1e-3, "lr_scheduler_type": "linear", "logging_steps": 500}
    if optim.startswith(("galore", "apollo")):
        settings |= {"optim_target_modules": ["head"], "optim_args": "rank=4,update_proj_gap=3"}
    model, rows = Linear(dtype), rows or [{"x": x} for x in jobs.vectors(8, 1)]
    own = layer_wise(model) if optim == "layer-wise" else None
    args = tiny.arguments(LossArguments, optim="sgd" if own else optim, **settings)
    return cls(model, args, None, rows, optimizers=(own, None))


def packages_of(optim):
    parts = {"galore": "galore_torch", "apollo": "apollo_torch", "lomo": "lomo_optim", "grok": "grokadamw"}
    parts |= {"stable": "optimi", r"torch_\dbit": "torchao", "bnb|paged|lion|ademamix|(?<!torch)_8bit": "bitsandbytes"}
    return [package for pattern, package in parts.items() if re.search(pattern, optim)]


# These need a TPU, an NPU and torchdistx. The last fails under `Trainer` too, which gives it settings that it refuses.
CANT_RUN = {"adamw_torch_xla", "adamw_torch_npu_fused", "adamw_anyprecision", "galore_adafactor_layerwise"}
# `make test-kernels` installs the packages. The other names are tested above.
OF_PACKAGES = [each.value for each in OptimizerNames if each.value not in CANT_RUN and packages_of(each.value)]


def run(optim, *args, resume=None, **settings):
    for package in packages_of(optim):
        pytest.importorskip(package)
    if "bitsandbytes" in packages_of(optim):
        # It remembers each run's embeddings by their place in the optimizer.
        sys.modules["bitsandbytes"].optim.GlobalOptimManager.get_instance().initialize()
    with torch.compiler.set_stance("force_eager"), pytest.MonkeyPatch.context() as patch:
        # AdaLomo and 8-bit GaLore take a GPU for granted, but need none.
        patch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
        patch.setattr(torch.cuda, "synchronize", lambda: None)
        if optim == "stable_adamw":
            # Under `Trainer` in bf16, its kernel gives NaN in Triton's interpreter.
            patch.setattr("optimi.utils.HAS_TRITON", False)
        (done := linear(optim, *args, save_strategy="steps", save_steps=4, **settings)).train(resume)
    return done.model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("optim", ["layer-wise", *OF_PACKAGES])
def test_a_packages_optimizer_ends_where_it_does_in_single_precision_and_resumes_exactly(optim):
    expected = run(optim, torch.float32, Trainer, output_dir="single").bfloat16().state_dict()
    halves = [run(optim), run(optim, output_dir="resumed", resume="out/checkpoint-4")]
    # These two keep their state where a checkpoint doesn't restore it.
    for each in halves[:1] if optim in ("grokadamw", "adalomo") else halves:
        torch.testing.assert_close(each.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("optim", [each for each in OF_PACKAGES if "layerwise" not in each and "paged" not in each])
def test_a_packages_checkpoints_open_in_both_directions(optim):
    # `Trainer` refuses the projectors in any checkpoint of GaLore or APOLLO, its own included.
    is_low_rank = optim.startswith(("galore", "apollo"))
    for first, second in [(Trainer, LossTrainer), (LossTrainer, Trainer)][: 1 if is_low_rank else 2]:
        whole = run(optim, cls=first, output_dir=first.__name__)
        resumed = run(optim, cls=second, resume=f"{first.__name__}/checkpoint-4")
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0.03, atol=5e-3)


@pytest.mark.parametrize("optim", ["layer-wise", "lomo"])
def test_a_packages_optimizer_that_steps_in_the_backward_pass_refuses_several_sets(optim):
    with pytest.raises(SettingError, match="several data sets"):
        run(optim, rows={"a": ROWS, "b": ROWS})


def test_a_layer_wise_optimizer_says_when_it_starts_over(caplog):
    run("layer-wise", cls=Trainer)
    run("layer-wise", resume="out/checkpoint-4")
    assert "the optimizer and its schedule start over" in caplog.text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("optim", ["lomo", "galore_adamw_layerwise", "adamw_8bit"])
def test_a_packages_optimizer_moves_every_weight_of_a_language_model(optim):
    pytest.importorskip(packages_of(optim)[0])
    own = language_model(optim=optim, optim_target_modules=["mlp"], gradient_accumulation_steps=1)
    start = {each: each.detach().float() for each in own.model.parameters()}
    own.train()
    layers = getattr(own.optimizer.optimizer, "optimizer_dict", {})
    for weight, before in start.items():
        copy = layers.get(weight, own.optimizer).state[weight]["master_weight"]
        assert torch.equal(copy.bfloat16(), weight) and not torch.equal(copy, before)


def test_a_loss_scaler_steps_the_copies_too():
    own = trainer(model := Ones(), max_steps=20, learning_rate=1e-3)
    # This is what `fp16=True` sets up on a GPU.
    own.accelerator.scaler, own.accelerator.native_amp = torch.amp.GradScaler("cpu"), True
    own.train()
    assert own.optimizer.scaler is not None and (model.weight == torch.tensor(0.98).bfloat16()).all()


def test_a_weight_that_a_callback_sets_goes_on_from_there():
    class Halve(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 10:
                model.weight.data.fill_(0.5)

    weight = trained(Ones(), given={"callbacks": [Halve()]}, max_steps=30, learning_rate=1e-3)
    assert (weight == torch.tensor(0.48).bfloat16()).all()


def language_model(cls=CausalLMTrainer, **settings):
    rows = [{"input_ids": [3 + row, 9, 5, 7], "labels": [3 + row, 9, 5, 7]} for row in range(8)]
    args = jobs.arguments(learning_rate=3e-4, adam_epsilon=1e-8, **settings)
    return cls(tiny.lm().bfloat16(), args, train_dataset=rows)


@pytest.mark.parametrize("optim", ["adamw_torch", "schedule_free_adamw"])
def test_a_run_resumes_exactly(optim):
    (whole := language_model(optim=optim)).train()
    (resumed := language_model(optim=optim, output_dir="resumed")).train("out/checkpoint-2")
    for states in (
        [each.model.state_dict() for each in (resumed, whole)],
        [each.optimizer.state_dict()["state"] for each in (resumed, whole)],
    ):
        torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("order", [(Trainer, CausalLMTrainer), (CausalLMTrainer, Trainer)])
def test_checkpoints_open_in_both_directions(order):
    language_model(order[0]).train()
    (resumed := language_model(order[1], output_dir="resumed")).train("out/checkpoint-2")
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {4}


def test_an_adapter_in_half_precision_keeps_its_updates_under_grpo():
    model = policies.adapted(peft.LoraConfig, init_lora_weights=False).bfloat16()
    start = {name: each.detach().float() for name, each in model.named_parameters() if each.requires_grad}
    (grpo := policies.trainer(model, optim="adamw_torch", learning_rate=1e-6)).train()
    for name, before in start.items():
        change = grpo.optimizer.state[model.get_parameter(name)]["master_weight"] - before
        assert change.abs().median().item() == pytest.approx(1e-6, rel=0.05)


def test_training_goes_on_after_a_step_that_failed():
    class Failing(torch.optim.SGD):
        fails = True

        def step(self, closure=None):
            if self.fails:
                self.fails = False
                raise KeyboardInterrupt
            return super().step(closure)

    model = Ones()
    own = trainer(model, given={"optimizers": (Failing(model.parameters(), lr=1e-3), None)}, max_steps=20)
    with pytest.raises(KeyboardInterrupt):
        own.train()
    model.zero_grad()
    own.train()
    assert (model.weight == torch.tensor(0.98).bfloat16()).all()
