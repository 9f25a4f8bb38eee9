import copy
import math
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainersmith as ts
from trainersmith import StepTerm, Term, losses, models
from trainersmith.errors import LossError, ModelError

import faulty
import objectives
import tiny
from objectives import ADAM, SPLITS, Network, assert_close, assert_identical, rows, trained, trainer, whole


def matching(left, right):
    return F.cross_entropy(left @ right.T, torch.arange(len(left)))


def coupled(outputs, batch):
    return {"match": StepTerm(matching, outputs, batch["y"], weight=0.7), "size": Term(outputs**2)}


def plainly(outputs, data=None):
    return 0.7 * matching(outputs, whole(data or rows())["y"]) + outputs.square().mean()


def in_pieces(model, size):
    """The outputs of the micro-batches, in order, in one graph."""
    return torch.cat([model(part) for part in whole(rows())["x"].split(size)])


class Towers(Network):
    def forward(self, x, y):
        return {"query": self.layers(x), "key": self.layers(y.flip(1))}


@pytest.mark.parametrize("split", SPLITS)
def test_the_gradient_and_the_log_are_those_of_one_batch(split):
    model = Network()
    expected, outputs = tiny.gradient_of(lambda m: plainly(in_pieces(m, 8)), model), in_pieces(model, 8)
    run = trainer(model, coupled, split)
    tiny.assert_same_gradient(tiny.trained_gradient(run), expected)
    log = run.state.log_history[0]
    assert log["loss"] == pytest.approx(plainly(outputs).item(), rel=1e-5)
    assert log["match_loss"] == pytest.approx(matching(outputs, whole(rows())["y"]).item(), rel=1e-5)


class Jitter(nn.Module):
    def forward(self, values):
        return values * (1 + random.random())


def test_random_draws_are_replayed_and_running_statistics_count_each_batch_once():
    def new():
        return Network(nn.BatchNorm1d(8), nn.Dropout(0.5), Jitter())

    class Seeded(ts.LossTrainer):
        def get_batch_samples(self, *args):
            samples = super().get_batch_samples(*args)
            torch.manual_seed(5), random.seed(5)
            return samples

    drawing = {"callbacks": [faulty.on("on_substep_end", 0, lambda: torch.rand(3))]}
    run = trained(new(), coupled, (3, 3), cls=Seeded, keywords=drawing)
    next_draw, expected = torch.rand(()), new()
    torch.manual_seed(5), random.seed(5)
    plainly(in_pieces(expected, 3)).backward()
    torch.optim.SGD(expected.parameters(), 1.0).step()
    assert_close([run.model], [expected])
    assert next_draw == torch.rand(())


def test_one_micro_batchs_activations_are_kept_and_only_later_ones_run_twice():
    model, calls, alive = Network(), [], []

    def note(module, inputs, output):
        alive.append(sum(earlier() is not None for earlier in calls))
        calls.append(weakref.ref(output))

    model.layers[1].register_forward_hook(note)
    trained(model, coupled, (2, 4))
    assert alive == [0, 1, 1, 1, 0, 0, 0]


def info_nce(queries, keys, temperature):
    """CLIP's loss, by its definition."""
    scores = F.cosine_similarity(queries[:, None], keys[None], dim=-1) / temperature
    return [(scores.logsumexp(axis) - scores.diag()).mean() for axis in (1, 0)]


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("symmetric", [False, True])
def test_info_nce_trains_the_model_and_its_temperature(split, symmetric):
    run = trained(Towers(), losses.InfoNCE(0.5, symmetric=symmetric, learn_temperature=True), split)
    model, log_temperature = Towers(), nn.Parameter(torch.tensor(math.log(0.5)))
    forward, backward = info_nce(*model(**whole(rows())).values(), log_temperature.exp())
    ((forward + backward) / 2 if symmetric else forward).backward()
    torch.optim.SGD([*model.parameters(), log_temperature], 1.0).step()
    assert_close([run.model], [model])
    torch.testing.assert_close(run.loss.log_temperature, log_temperature)


def test_info_nce_takes_a_pair_and_refuses_unpooled_states():
    pair = tuple(whole(rows()).values())
    torch.testing.assert_close(losses.InfoNCE(0.2)(pair, {})["info_nce"].values, info_nce(*pair, 0.2)[0])
    with pytest.raises(ModelError, match="Pool"):
        losses.InfoNCE()((torch.ones(2, 3, 4), torch.ones(2, 3, 4)), {})


def test_evaluation_takes_it_batch_by_batch():
    run = trainer(Network(), coupled, per_device_eval_batch_size=5)
    outputs, targets = in_pieces(run.model, 8), whole(rows())["y"]
    expected = (5 * matching(outputs[:5], targets[:5]) + 3 * matching(outputs[5:], targets[5:])) / 8
    figures = run.evaluate()
    assert figures["eval_match_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert figures["eval_loss"] == pytest.approx((0.7 * expected + outputs.square().mean()).item(), rel=1e-5)


def autoencoder(loss, split, data, **settings):
    torch.manual_seed(0)
    model = models.Autoencoder(models.AutoencoderConfig(input_shape=(4,), hidden_sizes=[8], latent_size=3))
    args = objectives.arguments(split, ts.AutoencoderArguments, **settings)
    return ts.AutoencoderTrainer(model, args, train_dataset=data, loss=loss)


@pytest.mark.parametrize("lengths", [None, [1, 3, 2, 5, 1, 1, 2, 2]], ids=["vectors", "sequences"])
def test_mmd_over_the_whole_step_compares_every_latent(lengths):
    seen = []

    class Recorded(losses.MMD):
        def _gram(self, left, right):
            seen.append(right.detach())
            return super()._gram(left, right)

    data = [torch.randn(length, 4) for length in lengths] if lengths else [torch.randn(4) for _ in range(8)]
    gradients = [tiny.trained_gradient(autoencoder(Recorded(whole_step=True), split, data)) for split in SPLITS]

    def plain_mmd(model):
        latent, prior = model.encode(torch.vstack(data)), seen[-1]
        within, across = (6 / (6 + (latent[:, None] - other).square().sum(2)) for other in (latent, prior))
        return within[~torch.eye(len(latent), dtype=torch.bool)].mean() - 2 * across.mean()

    expected = tiny.gradient_of(plain_mmd, autoencoder(None, (8, 1), data).model)
    for gradient in gradients:
        tiny.assert_same_gradient(gradient, expected)


def test_noise_on_the_input_is_replayed():
    def run(loss):
        return tiny.trained_gradient(autoencoder(loss, (3, 3), whole(rows())["x"], noise="gaussian", noise_level=1.0))

    joined = run(lambda outputs, batch: StepTerm(lambda latent: latent.square().mean(), outputs.latent))
    tiny.assert_same_gradient(joined, run(lambda outputs, batch: outputs.latent.square()))


def test_a_language_model_with_checkpointing_couples_its_rows():
    def spread(outputs, batch):
        return StepTerm(torch.std, outputs.log_probs.sum(1))

    model, texts = tiny.lm(), ["to be", "or not to be", "that", "is it"]
    ids = [torch.tensor([[*tiny.tokenizer()(text)["input_ids"], tiny.EOS]]) for text in texts]
    expected = tiny.gradient_of(
        lambda m: torch.stack([m(x, labels=x).loss * (x.numel() - 1) for x in ids]).std(), model
    )
    keywords = {"processing_class": tiny.tokenizer()}
    run = trainer(model, spread, (2, 2), texts, ts.CausalLMTrainer, keywords, activation_checkpointing=True)
    tiny.assert_same_gradient(tiny.trained_gradient(run), expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_gives_the_gradient_of_one_batch(precision):
    run = trainer(Network(), coupled, (3, 3), bf16=precision == "bf16")
    run = objectives.with_loss_scaling(run, 256.0) if precision == "fp16" else run
    expected = tiny.gradient_of(lambda m: plainly(in_pieces(m, 8)), run.model)
    tiny.assert_same_gradient(tiny.trained_gradient(run), expected, tolerance=0.02)


def test_a_resumed_run_ends_with_the_same_bits():
    def run(**settings):
        loss = losses.InfoNCE(learn_temperature=True)
        done = trained(Towers(nn.Dropout(0.3)), loss, (2, 2), max_steps=4, **ADAM, **settings)
        return done.model, done.loss

    expected = run(save_strategy="steps", save_steps=1)
    assert_identical(run(resume="out/checkpoint-1"), expected)


def test_a_nan_in_a_later_micro_batch_skips_the_step():
    data = [*rows()[:7], rows()[7] | {"x": torch.full((4,), torch.nan)}]
    run = trained(Network(), coupled, (3, 3), data)
    assert_identical([run.model], [Network()])
    assert run.state.log_history[-1]["skipped_steps"] == 1


class Overriding(ts.LossTrainer):
    """It doubles the input, then the output, then the loss, each in another method."""

    def prepare_batch(self, model, batch):
        return {**batch, "x": 2 * batch["x"]}

    def run_model(self, model, batch):
        return 2 * super().run_model(model, batch)

    def loss_terms(self, outputs, batch):
        return coupled(outputs, batch)

    def compute_loss(self, model, inputs, **kwargs):
        return 2 * super().compute_loss(model, dict(inputs), **kwargs)

    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, copy.deepcopy(inputs), num_items_in_batch)


def test_overrides_are_what_runs():
    expected = tiny.gradient_of(lambda m: 2 * plainly(2 * m(2 * whole(rows())["x"])), Network())
    tiny.assert_same_gradient(tiny.trained_gradient(trainer(Network(), None, (3, 3), cls=Overriding)), expected)


class ChangesLate(ts.LossTrainer):
    def compute_loss(self, model, inputs, **kwargs):
        return super().compute_loss(model, {**inputs, "x": -inputs["x"]}, **kwargs)


class RunsTwice(ts.LossTrainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + super().compute_loss(*args, **kwargs)


@pytest.mark.parametrize(("cls", "message"), [(ChangesLate, "prepare_batch"), (RunsTwice, "once for each micro-batch")])
def test_an_override_that_running_ahead_would_miss_stops_before_the_update(cls, message):
    run = trainer(Network(), coupled, (4, 2), cls=cls)
    with pytest.raises(LossError, match=message):
        run.train()
    assert_identical([run.model], [Network()])
    trained(Network(), coupled, cls=cls)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y, batch: StepTerm(matching, y, torch.ones(7, 4)), "row for each example"),
        (lambda y, batch: StepTerm(torch.abs, y), "0-dim"),
        (lambda y, batch: StepTerm(y.sum()), "takes a function"),
        (lambda y, batch: StepTerm(torch.std, y.detach()), "has no gradient"),
        (lambda y, batch: StepTerm(torch.std, y) if len(y) == 3 else y**2, "don't all return"),
        (lambda y, batch: StepTerm(torch.std, y) if len(y) == 2 else y**2, "don't all return"),
    ],
)
def test_mistakes_are_named(loss, message):
    with pytest.raises(LossError, match=message):
        trained(Network(), loss, (3, 3))
