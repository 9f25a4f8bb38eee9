"""Programs round a model call, as a `compute_loss` override. Each step must be the one that `Trainer` takes."""

import random
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Trainer

from trainersmith import CausalLMArguments, CausalLMTrainer, StepTerm, Term
from trainersmith.errors import ModelError

import tiny
from wrappers import HIDDEN, Wrapper, shifted_loss

LENGTHS = [3, 14, 6, 9]
ROWS = [{"input_ids": [3 + (7 * row + 5 * place) % 40 for place in range(n)]} for row, n in enumerate(LENGTHS)]


def collator(side="right", gap=False):
    def collate(rows):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, padding_side=side)
        mask = (ids != tiny.PAD).long()
        if gap:
            mask[mask.sum(1).argmax(), 5:6] = 0
        # No label is predicted from a position that the mask hides.
        counts = mask.bool() & F.pad(mask, (1, -1)).bool()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~counts, -100)}

    return collate


def trained(parent, program, build=tiny.lm, collate=None, rows=ROWS, **settings):
    class Override(parent):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return program(model, {name: each for name, each in inputs.items() if name != "labels"}, inputs["labels"])

    args = tiny.arguments(**{"learning_rate": 0.1, "train_sampling_strategy": "sequential"} | settings)
    trainer = Override(build(), args, collate or collator(), rows)
    return tiny.trained_gradient(trainer), trainer


def assert_as_trainer(program, *args, **settings):
    """Returns the names of the fast paths that are on at the end."""
    expected, (actual, trainer) = (
        trained(Trainer, program, *args, **settings)[0],
        trained(CausalLMTrainer, program, *args, **settings),
    )
    tiny.assert_same_gradient(actual, expected, 2e-4)
    return {name for name, status in trainer.fast_path_report().items() if status}


@contextmanager
def other_weights(model, in_place):
    kept = [each.data.clone() if in_place else each.data for each in model.parameters()]

    def put(values):
        for each, value in zip(model.parameters(), values, strict=True):
            each.data = each.data.copy_(value) if in_place else value

    put([0.8 * each + 0.01 for each in kept])
    yield
    put(kept)


@contextmanager
def frozen(module):
    module.requires_grad_(False)
    yield
    module.requires_grad_(True)


def divergence(student, teacher):
    return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="none").sum(-1)


# ---- One fault each ----


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_a_teacher_has_the_weights_that_were_swapped_in_for_its_call(in_place, masked):
    def program(model, inputs, labels):
        with other_weights(model, in_place), torch.no_grad():
            teacher = model(**inputs).logits
        each = divergence(model(**inputs).logits, teacher)
        return (each * inputs["attention_mask"] if masked else each).mean()

    assert ("packing" in assert_as_trainer(program)) == masked


def test_padding_that_is_read_under_other_weights_is_that_of_the_call_or_an_error():
    def program(model, inputs, labels, in_place=False):
        logits = model(**inputs).logits
        with other_weights(model, in_place):
            return logits.square().mean()

    assert_as_trainer(program)
    with pytest.raises(ModelError, match="changed in place"):
        trained(CausalLMTrainer, lambda *given: program(*given, in_place=True))


def freezes_the_head(model, inputs, labels):
    with frozen(model.lm_head):
        logits = model(**inputs).logits
    return shifted_loss(logits, labels) + model.lm_head.weight.square().mean()


def looks_in_inference_mode(model, inputs, labels):
    logits = model(**inputs).logits
    with torch.inference_mode():
        logits.topk(2)
    return shifted_loss(logits, labels) + 1e-3 * sum(each.square().sum() for each in model.parameters())


def long_chain(model, inputs, labels):
    hidden = model.model(**inputs).last_hidden_state
    for _ in range(750):
        hidden = hidden * 1.0001 + 0.0001
    return shifted_loss(model.lm_head(hidden), labels)


def bans_a_token(model, inputs, labels):
    logits = model(**inputs).logits + torch.zeros(tiny.VOCAB).index_fill(0, torch.tensor(0), -1e9)
    return shifted_loss(logits, labels) + logits.logsumexp(-1)[inputs["attention_mask"].bool()].square().mean()


def adds_to_a_parameter(model, inputs, labels):
    logits, real = model(**inputs).logits, inputs["attention_mask"].bool()
    sums = nn.Parameter(torch.zeros(tiny.VOCAB, tiny.VOCAB), requires_grad=False)
    with torch.no_grad():
        sums.index_add_(0, inputs["input_ids"][real], logits[real].softmax(-1))
    return shifted_loss(logits, labels) * sums.sum()


def exits_early(model, inputs, labels):
    model.config.num_hidden_layers = 1
    logits = model(**inputs).logits
    model.config.num_hidden_layers = 2
    return shifted_loss(logits, labels) + logits.square().mean()


def asks_backward_for_an_inner_layer(model, inputs, labels):
    outputs = model(**inputs, output_hidden_states=True)
    (loss := shifted_loss(outputs.logits, labels)).backward(inputs=[outputs.hidden_states[1]], retain_graph=True)
    return loss * outputs.hidden_states[1].grad.norm()


def pools_first(model, inputs, labels):
    outputs = model(**inputs, output_hidden_states=True)
    return outputs.hidden_states[-1].mean(1).square().mean() + shifted_loss(outputs.logits, labels)


@pytest.mark.parametrize(
    "program",
    [
        freezes_the_head,
        looks_in_inference_mode,
        long_chain,
        pools_first,
        bans_a_token,
        adds_to_a_parameter,
        exits_early,
        asks_backward_for_an_inner_layer,
    ],
)
def test_what_happens_between_a_call_and_its_loss_changes_nothing(program):
    assert_as_trainer(program, max_steps=2)


TARGETS = {
    "logits": lambda outputs: outputs.logits,
    "last states": lambda outputs: outputs.hidden_states[-1],
    "inner states": lambda outputs: outputs.hidden_states[1],
    "embeddings": lambda outputs: outputs.hidden_states[0],
}
every_target = pytest.mark.parametrize("target", TARGETS)


@every_target
@pytest.mark.parametrize("equal_rows", [False, True])
def test_a_hook_that_is_registered_after_the_loss_gets_the_whole_gradient_once(target, equal_rows):
    seen, kept = [], []

    def program(model, inputs, labels):
        outputs = model(**inputs, output_hidden_states=True)
        loss = shifted_loss(outputs.logits, labels) + outputs.logits.logsumexp(-1)[labels != -100].mean()
        kept.append(tensor := TARGETS[target](outputs))
        tensor.register_hook(lambda grad: seen.append(grad) or (10 * grad).tanh())
        tensor.retain_grad()
        return loss

    assert_as_trainer(program, rows=ROWS[1:2] * 2 if equal_rows else ROWS)
    assert len(seen) == 2
    torch.testing.assert_close(seen[1], seen[0])
    torch.testing.assert_close(kept[1].grad, kept[0].grad)


@every_target
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradient_of_the_loss_can_be_taken_with_respect_to_what_the_model_returned(target, create_graph):
    def program(model, inputs, labels):
        with sdpa_kernel(SDPBackend.MATH):
            outputs = model(**inputs, output_hidden_states=True)
        loss, tensor = shifted_loss(outputs.logits, labels), TARGETS[target](outputs)
        (grad,) = torch.autograd.grad(loss, tensor, retain_graph=True, create_graph=create_graph)
        return loss + 20 * grad.square().sum() + (grad.detach() * tensor).sum()

    assert_as_trainer(program)


def test_with_dropout_an_inner_layers_gradient_is_refused_and_the_last_ones_is_exact():
    def program(model, inputs, labels, layer):
        outputs = model(**inputs, output_hidden_states=True)
        loss = shifted_loss(outputs.logits, labels)
        outputs.hidden_states[layer].register_hook(torch.zeros_like)
        return loss

    def build():
        return tiny.lm(attention_dropout=0.5)

    moved = trained(CausalLMTrainer, lambda *given: program(*given, -1), build)[0]
    assert [name for name, step in moved.items() if step.any()] == ["lm_head.weight"]
    with pytest.raises(ModelError, match="fast_path=False"):
        trained(CausalLMTrainer, lambda *given: program(*given, 1), build)


def plain(model, inputs, labels):
    return shifted_loss(model(**inputs).logits, labels)


def opt():
    return tiny.lm("opt", ffn_dim=32, word_embed_proj_dim=16, init_std=0.3)


def opt_without_positions():
    nn.init.zeros_((model := opt()).model.decoder.embed_positions.weight)
    return model


@pytest.mark.parametrize("layout", [("left", False), ("right", True)], ids=["left padding", "a gap"])
@pytest.mark.parametrize(("build", "packs"), [(opt, False), (opt_without_positions, False), (tiny.lm, True)])
def test_positions_are_those_that_the_model_would_count(build, packs, layout):
    assert ("packing" in assert_as_trainer(plain, build, collator(*layout))) == packs


def test_one_real_token_with_grouped_key_value_heads():
    def program(model, inputs, labels):
        mask = F.pad(torch.ones(1, 1, dtype=torch.long), (0, 2))
        return model(inputs["input_ids"], attention_mask=mask).logits[0, 0].logsumexp(-1)

    assert_as_trainer(program, lambda: tiny.lm(num_key_value_heads=1), rows=ROWS[:1])


@pytest.mark.parametrize("options", [{"activation_checkpointing_kwargs": {"use_reentrant": True}}, {"offload": True}])
def test_every_kind_of_checkpointing_repeats_the_dropout_of_packed_rows(options, monkeypatch):
    # A machine without an accelerator can't pin memory.
    monkeypatch.setattr(torch, "empty", lambda *args, empty=torch.empty, pin_memory=False, **rest: empty(*args, **rest))

    def gradient(**options):
        model = tiny.lm("gpt2", attn_pdrop=0.3, resid_pdrop=0.3)
        model.activation_checkpointing_enable(**options)
        trainer = CausalLMTrainer(model, tiny.arguments(), train_dataset=ROWS)
        moved = tiny.trained_gradient(trainer)
        assert trainer.fast_path_report()["packing"]
        return moved

    tiny.assert_same_gradient(gradient(**options), gradient())


@pytest.mark.parametrize("reentrant", [False, True])
def test_padding_that_is_read_late_gets_its_gradient_through_checkpoints(reentrant):
    def build():
        (model := tiny.lm()).activation_checkpointing_enable({"use_reentrant": reentrant})
        return model

    assert_as_trainer(pools_first, build)


def test_each_of_the_users_blocks_runs_once_and_on_the_tokens_alone():
    def logits(self, ids, mask):
        hidden = self.hidden(ids, mask)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.lm.lm_head(hidden)

    def run(fast_path):
        model = Wrapper(logits)
        model.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 5), nn.GELU(), nn.Linear(5, HIDDEN))
            for _ in range(12)
        )
        trainer = CausalLMTrainer(
            model, tiny.arguments(CausalLMArguments, fast_path=fast_path, run_checks=False), train_dataset=ROWS
        )
        with torch.profiler.profile(record_shapes=True) as trace:
            moved = tiny.trained_gradient(trainer)
        return moved, [each.input_shapes[0] for each in trace.events() if each.name == "aten::gelu"]

    (actual, shapes), (expected, _) = run(True), run(False)
    tiny.assert_same_gradient(actual, expected)
    assert shapes == [[sum(LENGTHS), 5]] * 12


def test_a_step_term_that_reads_the_padding_under_dropout_gets_the_gradient_of_its_values():
    def run(nudge=0.0):
        """The step's loss, and how far the last norm's weights moved, after adding `nudge` to them."""
        model = tiny.lm(attention_dropout=0.3)
        model.model.norm.weight.data += nudge

        def loss(outputs, batch):
            return StepTerm(lambda means: means.var(0).sum(), outputs.logits.mean(1))

        args = tiny.arguments(rows=2, accumulation=3, train_sampling_strategy="sequential")
        trainer = CausalLMTrainer(model, args, train_dataset=ROWS[1:2] * 2 + ROWS, loss=loss)
        moved = tiny.trained_gradient(trainer)
        return trainer.state.log_history[-1]["train_loss"], moved["model.norm.weight"].sum().item()

    assert run()[1] == pytest.approx((run(0.01)[0] - run(-0.01)[0]) / 0.02, rel=2e-3)


def test_a_function_of_the_logits_keeps_its_own_gradient_when_they_get_a_hook():
    def gradient(fast_path):
        model = Wrapper()

        def loss(outputs, batch):
            mapped = outputs.map_logits(lambda logits: (logits + model.bias).logsumexp(-1))
            outputs.logits.register_hook(lambda grad: 3 * grad)
            return Term(mapped - outputs.log_probs, "token")

        args = tiny.arguments(CausalLMArguments, fast_path=fast_path)
        return tiny.trained_gradient(CausalLMTrainer(model, args, train_dataset=ROWS, loss=loss))

    tiny.assert_same_gradient(gradient(True), gradient(False))


def test_a_run_that_reads_its_padding_resumes_to_the_same_bits():
    def build():
        return tiny.lm(attention_dropout=0.3)

    _, whole = trained(CausalLMTrainer, pools_first, build, max_steps=3, save_strategy="steps", save_steps=1)
    expected = {name: each.clone() for name, each in whole.model.state_dict().items()}
    resumed = type(whole)(build(), whole.args, collator(), ROWS)
    resumed.train("out/checkpoint-1")
    torch.testing.assert_close(resumed.model.state_dict(), expected, rtol=0, atol=0)


# ---- Random programs ----


class Program:
    """Calls of the model, operations on what they return, and terms, in a random order and under random conditions."""

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, model, inputs, labels):
        self.rng, self.model, self.inputs, self.labels = random.Random(self.seed), model, inputs, labels
        self.mask, self.states, self.logits, self.terms = inputs["attention_mask"], [], [], []
        self.call(nullcontext())
        actions = [self.call, self.change_states, self.change_logits, self.look, self.hook, self.differentiate]
        for _ in range(self.rng.randint(2, 7)):
            self.rng.choice([*actions, self.add_term, self.add_term])()
        loss = sum(self.terms, shifted_loss(self.logits[0], labels))
        if self.rng.random() < 0.2:
            self.hook()
        # Tensors that outlived the step would be made real, which would hide the rules' own results.
        self.states = self.logits = self.terms = None
        return loss

    def condition(self):
        model, choice = self.model, self.rng.choice
        changes = [
            nullcontext(),
            frozen(model.lm_head),
            frozen(model.model.layers[0]),
            self.evaluating(),
            self.rescaled(),
        ]
        return choice([*changes, other_weights(model, in_place=False), torch.no_grad()])

    @contextmanager
    def evaluating(self):
        self.model.eval()
        yield
        self.model.train()

    @contextmanager
    def rescaled(self):
        attention = self.model.model.layers[1].self_attn
        attention.scaling *= 2
        yield
        attention.scaling /= 2

    @contextmanager
    def as_teacher(self):
        with other_weights(self.model, in_place=True), torch.no_grad():
            yield

    def call(self, condition=None):
        every_layer = self.rng.random() < 0.5
        with condition or self.rng.choice([self.condition(), self.as_teacher()]):
            if self.rng.random() < 0.5:
                outputs = self.model(**self.inputs, output_hidden_states=every_layer)
                self.logits.append(outputs.logits)
            else:
                outputs = self.model.model(**self.inputs, output_hidden_states=every_layer)
                self.states.append(outputs.last_hidden_state)
                self.logits.append(self.model.lm_head(outputs.last_hidden_state))
        self.states += outputs.hidden_states or ()

    def change_states(self):
        if self.states:
            x, y, layer = self.rng.choice(self.states), self.rng.choice(self.states), self.model.model.layers[0]
            operations = [lambda: x + y.tanh(), lambda: layer.mlp(x), lambda: F.layer_norm(x, (HIDDEN,)), x.detach]
            operations += [lambda: x * self.mask[..., None], lambda: x.clone().mul_(0.5), lambda: x.roll(1, 0)]
            with self.condition():
                self.states.append(self.rng.choice(operations)())
            with self.condition():
                self.logits.append(self.model.lm_head(self.states[-1]))

    def change_logits(self):
        x, y, scale = self.rng.choice(self.logits), self.rng.choice(self.logits), torch.linspace(1, 2, tiny.VOCAB)
        operations = [lambda: x / 0.7, lambda: x - 0.5 * y, lambda: x.log_softmax(-1), lambda: x * scale, lambda: x[:]]
        operations += [x.detach, lambda: 3 * (x / 3).tanh(), lambda: x.clone().add_(scale)]
        with self.condition():
            self.logits.append(self.rng.choice(operations)())
        if not self.logits[-1].requires_grad:
            scale.zero_()

    def look(self):
        x = self.rng.choice(self.states + self.logits)
        with self.rng.choice([torch.no_grad, torch.inference_mode, nullcontext])():
            self.rng.choice(
                [lambda: x.topk(2), lambda: x.argmax(-1)[self.mask.bool()], lambda: x[1, -1].tolist(), x.norm]
            )()

    def hook(self):
        if (x := self.rng.choice(self.states + self.logits)).requires_grad and x.grad_fn is not None:
            x.register_hook(lambda grad: grad if grad is None else (20 * grad).tanh() / 10)

    def differentiate(self):
        x, terms = self.rng.choice(self.states + self.logits), [each for each in self.terms if each.requires_grad]
        if terms and x.requires_grad:
            (grad,) = torch.autograd.grad(sum(terms), x, retain_graph=True, materialize_grads=True)
            self.terms.append((grad.detach() * x).sum())

    def add_term(self):
        x, y, any_kind = (self.rng.choice(each) for each in (self.logits, self.logits, self.states + self.logits))
        real, ids = self.mask.bool(), self.inputs["input_ids"]
        terms = [
            lambda: shifted_loss(x, self.labels, label_smoothing=self.rng.choice([0.0, 0.1])),
            lambda: (x.log_softmax(-1).gather(-1, ids[..., None])[..., 0] * self.mask).mean(),
            lambda: x.logsumexp(-1)[real].square().mean() / 10,
            lambda: divergence(x, y).masked_fill(~real, 0).mean(),
            lambda: divergence(x, y).mean(),
            lambda: any_kind[real].topk(2).values.mean(),
            lambda: any_kind[:, -1].square().mean(),
            lambda: (any_kind * self.mask[..., None]).sum(1).tanh().mean(),
        ]
        with self.condition():
            self.terms.append(self.rng.choice(terms)())


@pytest.mark.parametrize("seeds", [range(start, start + 25) for start in range(0, 100, 25)], ids=str)
def test_random_programs_take_trainers_step(seeds):
    fast = 0
    for seed in seeds:
        rng = random.Random(-seed)
        collate, is_tied = collator(rng.choice(["right", "left"]), rng.random() < 0.3), rng.random() < 0.5
        rows = rng.choice([ROWS, ROWS, ROWS[1:2] * 2])
        try:
            fast += len(
                assert_as_trainer(Program(seed), lambda t=is_tied: tiny.lm(tie_word_embeddings=t), collate, rows)
            )
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert fast >= 10
