"""How a model's own loss is found to combine rows, checked against the gradient of the whole batch."""

import collections
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from trainersmith import (
    AutoencoderArguments,
    AutoencoderTrainer,
    CausalLMTrainer,
    EncoderDecoderArguments,
    EncoderDecoderTrainer,
    LossArguments,
    LossTrainer,
)
from trainersmith.errors import SettingError

import tiny
import wrappers

ROWS = [[3 + (7 * row + 5 * place) % 40 for place in range(n)] for row, n in enumerate([3, 14, 6, 9])]
IDS = nn.utils.rnn.pad_sequence(list(map(torch.tensor, ROWS)), batch_first=True)
LABELS = IDS.masked_fill(IDS == 0, -100)


# ---- A label for each token ----


class OwnReduction(nn.Module):
    """Its head is all zeros, so at first every label costs the same."""

    def __init__(self, reduce):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head, self.reduce = nn.Embedding(tiny.VOCAB, 8), nn.Linear(8, tiny.VOCAB, False), reduce
        nn.init.zeros_(self.head.weight)

    def forward(self, input_ids, labels, **kwargs):
        each = F.cross_entropy(self.head(self.embedding(input_ids)).mT, labels, reduction="none")
        return {"loss": self.reduce(each, labels != -100)}


REDUCTIONS = {
    "token": lambda each, real: each.sum() / real.sum(),
    "next_token": lambda each, real: each[:, 1:].sum() / real[:, 1:].sum(),
    "example": lambda each, real: (each.sum(1) / real.sum(1)).mean(),
    "sum": lambda each, real: each.sum(),
}


def own_loss_trainer(reduce, rows=1, **settings):
    args = tiny.arguments(LossArguments, rows, 4 // rows, **settings)
    return LossTrainer(OwnReduction(reduce), args, train_dataset=[{"input_ids": row, "labels": row} for row in ROWS])


def whole_batch_gradient(reduce):
    return tiny.gradient_of(lambda model: model(IDS, LABELS)["loss"], OwnReduction(reduce))


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("bf16", [False, True])
def test_a_reduction_is_found_behind_a_head_of_zeros(name, bf16):
    actual = tiny.trained_gradient(own_loss_trainer(REDUCTIONS[name], bf16=bf16))
    tiny.assert_same_gradient(actual, whole_batch_gradient(REDUCTIONS[name]), 0.02 if bf16 else 1e-4)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_is_found_for_a_forward_without_further_keywords(name):
    class Plain(OwnReduction):
        def forward(self, input_ids, labels):
            return super().forward(input_ids, labels)

    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    trainer = LossTrainer(Plain(REDUCTIONS[name]), tiny.arguments(rows=1, accumulation=4), train_dataset=rows)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), whole_batch_gradient(REDUCTIONS[name]))


def test_a_reduction_that_cannot_be_told_stops_only_a_split_step_and_can_be_set():
    def by_root(each, real):
        return each.sum() / real.sum().sqrt()

    with pytest.raises(SettingError, match="set loss_reduction"):
        own_loss_trainer(by_root).train()
    tiny.assert_same_gradient(tiny.trained_gradient(own_loss_trainer(by_root, rows=4)), whole_batch_gradient(by_root))
    expected = whole_batch_gradient(lambda each, real: (each.sum(1) / real.sum(1).sqrt()).mean())
    tiny.assert_same_gradient(tiny.trained_gradient(own_loss_trainer(by_root, loss_reduction="example")), expected)
    with pytest.raises(SettingError, match="must be one of"):
        own_loss_trainer(by_root, loss_reduction="mean").train()


class Counting(OwnReduction):
    def __init__(self):
        super().__init__(REDUCTIONS["token"])
        self.register_buffer("batches", torch.tensor(0))
        self.calls, self.shapes, self.total = 0, {"rows": collections.deque()}, torch.zeros(())
        self.centre, self.draws = nn.Parameter(torch.zeros(()), requires_grad=False), random.Random(0)

    def forward(self, input_ids, labels, **kwargs):
        self.batches.add_(1)
        self.calls += 1
        self.shapes["rows"].append(len(input_ids))
        self.total += self.draws.random()
        self.centre.data += 1
        return super().forward(input_ids, labels)


def test_a_probe_leaves_the_models_own_counts_alone():
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    LossTrainer(model := Counting(), tiny.arguments(rows=2, accumulation=2), train_dataset=rows).train()
    assert (model.batches, model.calls, model.centre, *model.shapes["rows"]) == (2, 2, 2, 2, 2)
    draws = random.Random(0)
    assert model.total.item() == pytest.approx(draws.random() + draws.random())


class Weighted(OwnReduction):
    def forward(self, input_ids, attention_mask, loss_mask, weight, labels):
        each = F.cross_entropy(self.head(self.embedding(input_ids)).mT, labels, reduction="none")
        weights = {"attention_mask": attention_mask, "loss_mask": loss_mask, "class": (labels + 1).clamp(min=0)}
        weights["row"] = weight[:, None] * (labels != -100)
        return {"loss": (each * weights[self.reduce]).sum() / weights[self.reduce].sum()}


@pytest.mark.parametrize("column", ["attention_mask", "loss_mask"])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_mean_under_a_mask_is_found(column, rows):
    batch = {
        "input_ids": IDS,
        "attention_mask": IDS.sign(),
        "loss_mask": IDS % 2,
        "weight": torch.ones(4),
        "labels": IDS,
    }
    data = [{name: each[n, : len(row)] for name, each in batch.items() if each.ndim > 1} for n, row in enumerate(ROWS)]
    args = tiny.arguments(rows=rows, accumulation=4 // rows)
    trainer = LossTrainer(Weighted(column), args, train_dataset=[row | {"weight": 1.0} for row in data])
    expected = tiny.gradient_of(lambda model: model(**batch)["loss"], Weighted(column))
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@pytest.mark.parametrize("weighs_by", ["class", "row"])
@pytest.mark.parametrize("lengths", [(2, 2), (3, 3), (4, 3), (1, 9)])
def test_a_mean_with_other_weights_than_the_labels_is_not_mistaken_for_a_known_one(weighs_by, lengths):
    rows = [
        {"input_ids": [5] * n, "attention_mask": [1] * n, "loss_mask": [1] * n, "weight": 2.0, "labels": [0] * n}
        for n in lengths
    ]
    args = tiny.arguments(rows=1, accumulation=2, train_sampling_strategy="sequential")
    with pytest.raises(SettingError, match="set loss_reduction"):
        LossTrainer(Weighted(weighs_by), args, train_dataset=rows).train()


@pytest.mark.parametrize("name", ["token", "example"])
def test_a_reduction_is_found_although_the_first_micro_batch_cannot_show_it(name):
    labels = LABELS.clone()
    labels[0, 1:] = -100
    rows = [{"input_ids": ids, "labels": own} for ids, own in zip(IDS, labels, strict=True)]
    args = tiny.arguments(rows=1, accumulation=4, train_sampling_strategy="sequential")
    actual = tiny.trained_gradient(LossTrainer(OwnReduction(REDUCTIONS[name]), args, train_dataset=rows))
    expected = tiny.gradient_of(lambda model: model(IDS, labels)["loss"], OwnReduction(REDUCTIONS[name]))
    tiny.assert_same_gradient(actual, expected)


class Pixels(OwnReduction):
    def forward(self, input_ids, labels):
        return {
            "loss": self.reduce(
                self.head(self.embedding(input_ids))
                + self.embedding(input_ids)[..., :1] * torch.arange(tiny.VOCAB) / 9,
                labels,
            )
        }


UNMASKED = {
    "gather": lambda logits, labels: -logits.log_softmax(-1).gather(-1, labels[..., None]).mean(),
    "two heads": lambda logits, labels: sum(F.cross_entropy(logits[:, n], labels[:, n]) for n in (0, 1)),
    "another ignore_index": lambda logits, labels: F.cross_entropy(logits.mT, labels, ignore_index=40),
}


@pytest.mark.parametrize("name", UNMASKED)
def test_a_loss_that_takes_no_label_of_minus_100_is_judged_by_its_own_rows(name):
    def trainer(ids):
        rows = [{"input_ids": row, "labels": row} for row in ids]
        return LossTrainer(Pixels(UNMASKED[name]), tiny.arguments(rows=1, accumulation=4), train_dataset=rows)

    ids = IDS[:, :2].clone()
    expected = tiny.gradient_of(lambda model: model(ids, ids)["loss"], Pixels(UNMASKED[name]))
    with NoBadIndex():
        tiny.assert_same_gradient(tiny.trained_gradient(trainer(ids)), expected)


class NoBadIndex(TorchFunctionMode):
    """An index that is out of range raises an error on a CPU, but ends the process on a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError) as error:
            pytest.fail(f"{func.__name__} ran on such an index: {error}")


CLASSES = torch.linspace(0.2, 3, tiny.VOCAB)
BY_CLASS = {
    "ignore_index": lambda logits, labels: F.cross_entropy(logits.mT, labels, ignore_index=0),
    "weight": lambda logits, labels: F.cross_entropy(logits.mT, labels, CLASSES, ignore_index=0),
    "shifted": lambda logits, labels: nn.NLLLoss(CLASSES, ignore_index=0)(logits[:, :-1].mT, labels[:, 1:]),
}


@pytest.mark.parametrize("name", BY_CLASS)
def test_a_cross_entropys_own_arguments_say_what_its_labels_weigh(name):
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    trainer = LossTrainer(Pixels(BY_CLASS[name]), tiny.arguments(rows=1, accumulation=4), train_dataset=rows)
    expected = tiny.gradient_of(lambda model: model(IDS, IDS)["loss"], Pixels(BY_CLASS[name]))
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_a_shift_is_found_although_the_first_steps_rows_have_no_first_label():
    labels = LABELS.clone()
    labels[:2, :2] = -100
    rows = [{"input_ids": ids, "labels": own} for ids, own in zip(IDS, labels, strict=True)]
    args = tiny.arguments(rows=1, accumulation=2, max_steps=2, train_sampling_strategy="sequential")
    trainer = LossTrainer(OwnReduction(REDUCTIONS["next_token"]), args, train_dataset=rows)
    trainer.train()
    model = OwnReduction(REDUCTIONS["next_token"])
    for step in (slice(2), slice(2, 4)):
        model.zero_grad()
        model(IDS[step], labels[step])["loss"].backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


def by_token_and_by_row(each, real):
    return each.sum() / real.sum() + (each.sum(1) / real.sum(1)).square().mean()


@pytest.mark.parametrize("rows", [1, 2])
def test_means_over_tokens_and_over_rows_add_up_only_while_the_rows_are_even(rows):
    ids = IDS[:, :3]
    data = [{"input_ids": row, "labels": row} for row in ids]
    args = tiny.arguments(rows=rows, accumulation=4 // rows)
    expected = tiny.gradient_of(lambda model: model(ids, ids)["loss"], OwnReduction(by_token_and_by_row))
    actual = tiny.trained_gradient(LossTrainer(OwnReduction(by_token_and_by_row), args, train_dataset=data))
    tiny.assert_same_gradient(actual, expected)


HIDDEN_BY_ONE_ROW = {
    "two tasks": lambda z, y: F.cross_entropy(z.mT, y) + z[:, 0].square().mean(),
    "0 as padding": lambda z, y: F.cross_entropy(z.mT, y, reduction="none")[y != 0].mean(),
}


@pytest.mark.parametrize("name", HIDDEN_BY_ONE_ROW)
def test_uneven_rows_that_each_have_a_batch_of_their_own_are_compared_too(name):
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    with pytest.raises(SettingError, match="set loss_reduction"):
        LossTrainer(Pixels(HIDDEN_BY_ONE_ROW[name]), tiny.arguments(rows=1, accumulation=4), None, rows).train()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ctc_never_gets_a_made_up_label_within_its_lengths(reduction):
    class Ctc(OwnReduction):
        def forward(self, input_ids, labels, length):
            log_probs = self.head(self.embedding(input_ids)).log_softmax(-1).transpose(0, 1)
            loss = F.ctc_loss(log_probs, labels, length, length // 3, reduction=reduction)
            if any((row[: n // 3] < 0).any() for row, n in zip(labels, length, strict=True)):
                pytest.fail("The kernel has read outside its table.")
            return {"loss": loss}

    rows = [{"input_ids": row, "labels": row[: len(row) // 3], "length": len(row)} for row in ROWS]
    actual = tiny.trained_gradient(LossTrainer(Ctc(None), tiny.arguments(rows=2, accumulation=2), None, rows))
    expected = tiny.gradient_of(lambda model: model(IDS, IDS, (IDS != 0).sum(1))["loss"], Ctc(None))
    tiny.assert_same_gradient(actual, expected)


@pytest.mark.parametrize("name", ["token", "sum"])
@pytest.mark.parametrize("needs", ["training mode", "run_model"])
def test_a_loss_that_a_plain_call_does_not_give_is_found_too(name, needs):
    class Particular(OwnReduction):
        def forward(self, input_ids, labels, with_loss=False):
            wanted = self.training if needs == "training mode" else with_loss
            return super().forward(input_ids, labels) if wanted else {}

    class Asking(LossTrainer):
        def run_model(self, model, batch):
            return model(batch["input_ids"], batch["labels"], with_loss=True)

    rows, cls = [{"input_ids": row, "labels": row} for row in ROWS], Asking if needs == "run_model" else LossTrainer
    trainer = cls(Particular(REDUCTIONS[name]), tiny.arguments(rows=2, accumulation=2), train_dataset=rows)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), whole_batch_gradient(REDUCTIONS[name]))


class Seq2Seq(OwnReduction):
    def forward(self, input_ids, attention_mask, decoder_input_ids, labels=None):
        logits = self.head(self.embedding(decoder_input_ids) + self.embedding(input_ids[:, :1]))
        if labels is None:
            return {"logits": logits}
        return {
            "loss": self.reduce(F.cross_entropy(logits.mT, labels, reduction="none"), labels != -100),
            "logits": logits,
        }


@pytest.mark.parametrize("name", ["token", "example", "sum"])
def test_an_encoder_decoders_own_loss_is_reduced_as_it_is_written(name):
    args = tiny.arguments(EncoderDecoderArguments, 1, 4, decoder_start_token_id=1)
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    actual = tiny.trained_gradient(EncoderDecoderTrainer(Seq2Seq(REDUCTIONS[name]), args, train_dataset=rows))
    shifted = F.pad(IDS[:, :-1], (1, 0), value=1)
    expected = tiny.gradient_of(lambda model: model(IDS, None, shifted, LABELS)["loss"], Seq2Seq(REDUCTIONS[name]))
    tiny.assert_same_gradient(actual, expected)


def test_a_language_models_class_weights_count_over_the_whole_step():
    rows = [{"input_ids": row} for row in ROWS]
    trainer = CausalLMTrainer(
        wrappers.OwnLoss(tiny.lm(), weight=CLASSES), tiny.arguments(rows=2, accumulation=2), train_dataset=rows
    )
    expected = tiny.gradient_of(
        lambda model: model(IDS, IDS != 0, LABELS)["loss"], wrappers.OwnLoss(tiny.lm(), weight=CLASSES)
    )
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


# ---- One label a row, or none ----


class ByRow(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.loss = nn.Linear(4, 5), loss

    def forward(self, x, labels, known):
        return {"loss": self.loss(self.linear(x), labels, known)}


X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
KNOWN = torch.arange(5) <= torch.tensor([0, 4, 1, 1, 3, 2])[:, None]
CLASS_LABELS, TARGETS = torch.tensor([0, 0, 1, 4, 2, 4]), X @ torch.ones(4, 5)
WEIGHTS, MIX = torch.tensor([1.0, 1, 1, 1, 9]), torch.arange(20.0).view(4, 5).sin()
FOUND = {
    "class weights": (lambda z, y, _: F.cross_entropy(z, y, WEIGHTS), CLASS_LABELS),
    "rows without a label": (lambda z, y, _: F.cross_entropy(z, y), CLASS_LABELS.where(CLASS_LABELS > 0, -100)),
    "sum by class": (lambda z, y, _: F.cross_entropy(z, y, WEIGHTS, reduction="sum"), CLASS_LABELS),
    "mean of weighted rows": (lambda z, y, _: F.cross_entropy(z, y, WEIGHTS, reduction="none").mean(), CLASS_LABELS),
    "sum": (lambda z, y, _: (z - y).square().sum(), TARGETS),
    "masked": (lambda z, y, known: (z - y).square()[known].mean(), TARGETS),
    "binary": (lambda z, y, _: F.binary_cross_entropy(z[:, 0].sigmoid(), y.float()), CLASS_LABELS % 2),
    "indexed": (lambda z, y, _: -z.log_softmax(1)[torch.arange(len(y)), y].mean(), CLASS_LABELS),
    "squeezed": (lambda z, y, _: F.binary_cross_entropy_with_logits(z[:, :1].squeeze(), y), KNOWN[:, 2].float()),
}
UNKNOWN = {
    "root": (lambda z, y, _: F.mse_loss(z, y).sqrt(), TARGETS),
    "partly masked": (lambda z, y, known: (z - y).square()[:, 1:][known[:, 1:] | (y[:, 1:] > 0)].mean(), TARGETS),
    "masked, with noise": (lambda z, y, _: (z + torch.randn_like(z) - y).square()[y > y[:, :1].tanh()].mean(), X @ MIX),
    "a mean and a sum": (lambda z, y, _: F.mse_loss(z, y) + z.square().sum(), TARGETS),
    "in-batch negatives": (lambda z, y, _: F.cross_entropy(z @ y.T, torch.arange(len(z))), TARGETS),
    "weights by hand": (
        lambda z, y, _: -(z.log_softmax(1)[range(len(y)), y] @ WEIGHTS[y]) / WEIGHTS[y].sum(),
        CLASS_LABELS,
    ),
    "weights from the batch": (
        lambda z, y, _: F.cross_entropy(z, y, 1 / y.clamp(min=0).bincount(minlength=5).clamp(min=1)),
        CLASS_LABELS,
    ),
}


def by_row_trainer(loss, labels, rows=2, **settings):
    data = [{"x": x, "labels": y, "known": known} for x, y, known in zip(X, labels, KNOWN, strict=True)]
    settings = {"accumulation": -(-6 // rows), "train_sampling_strategy": "sequential"} | settings
    return LossTrainer(
        ByRow(loss), tiny.arguments(LossArguments, rows, **settings), train_dataset=data, eval_dataset=data
    )


def by_row_gradient(loss, labels):
    return tiny.gradient_of(lambda model: model(X, labels, KNOWN)["loss"], ByRow(loss))


@pytest.mark.parametrize("name", FOUND)
def test_a_split_step_has_the_gradient_and_loss_of_the_whole(name):
    trainer, whole = (
        by_row_trainer(*FOUND[name], rows=4),
        ByRow(FOUND[name][0])(X, FOUND[name][1], KNOWN)["loss"].item(),
    )
    assert trainer.evaluate()["eval_loss"] == pytest.approx(whole / 6 if "sum" in name else whole, rel=1e-5)
    with NoBadIndex():
        tiny.assert_same_gradient(tiny.trained_gradient(trainer), by_row_gradient(*FOUND[name]))


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_loss_that_is_no_mean_or_sum_of_rows_stops_a_split_step(name):
    with pytest.raises(SettingError, match="set loss_reduction"):
        by_row_trainer(*UNKNOWN[name]).train()


def test_the_setting_may_name_the_column_that_weighs_the_mean():
    actual = tiny.trained_gradient(by_row_trainer(*FOUND["masked"], loss_reduction="known"))
    tiny.assert_same_gradient(actual, by_row_gradient(*FOUND["masked"]))


def test_class_weights_are_found_although_the_first_step_lacks_the_heavy_class():
    trainer = by_row_trainer(*FOUND["class weights"], rows=1, accumulation=3, max_steps=2)
    trainer.train()
    model = ByRow(FOUND["class weights"][0])
    for step in (slice(3), slice(3, 6)):
        model.zero_grad()
        model(X[step], CLASS_LABELS[step], None)["loss"].backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


OWN_DRAWS = torch.Generator()
NOISES = {
    "slight": torch.randn_like,
    "most of the loss": lambda z: 500 * torch.rand_like(z[:, :1]),
    "long-tailed": lambda z: 100 * (2 * torch.randn_like(z[:, :1])).exp(),
    "one for the batch": lambda z: 100 * torch.rand(()),
    "from its own generator": lambda z: 10 * torch.rand(z.shape, generator=OWN_DRAWS),
}


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
@pytest.mark.parametrize("draw", NOISES.values(), ids=NOISES)
def test_noise_hides_neither_a_mean_nor_a_sum(reduce, draw):
    OWN_DRAWS.manual_seed(0)

    # The noise moves the loss and not its gradient, so that the gradient can be compared.
    def noisy(z, y, _):
        return reduce((z - y).square() + 0.2 * draw(z))

    tiny.assert_same_gradient(tiny.trained_gradient(by_row_trainer(noisy, TARGETS)), by_row_gradient(noisy, TARGETS))


def test_batch_statistics_are_not_taken_for_a_loss_that_compares_rows():
    trainer = by_row_trainer(*FOUND["class weights"], rows=3)
    trainer.model.linear = nn.Sequential(trainer.model.linear, nn.BatchNorm1d(5, track_running_stats=False))

    def loss(model):
        return F.cross_entropy(torch.cat([model.linear(each) for each in X.split(3)]), CLASS_LABELS, WEIGHTS)

    expected = tiny.gradient_of(loss, trainer.model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_each_data_set_has_its_own_reduction():
    def loss(z, y, _):
        return (z - y).square().sum() if y.is_floating_point() else F.cross_entropy(z, y, WEIGHTS)

    sets = {"classes": CLASS_LABELS, "values": TARGETS}
    data = {name: by_row_trainer(loss, labels).train_dataset for name, labels in sets.items()}
    trainer = LossTrainer(ByRow(loss), tiny.arguments(rows=2, accumulation=3), train_dataset=data)
    expected = tiny.gradient_of(lambda model: sum(model(X, y, None)["loss"] for y in sets.values()), ByRow(loss))
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


# ---- An autoencoder's ----


class Reconstructing(ByRow):
    def forward(self, x, target, attention_mask=None):
        reconstruction = self.linear(x)[..., :4]
        return {"loss": self.loss((reconstruction - target).square(), attention_mask), "reconstruction": reconstruction}


def autoencoder_trainer(reduce, rows, noise=None, **settings):
    args = tiny.arguments(AutoencoderArguments, 1, len(rows), false_alarm_rate=0, **settings)
    data = [{"x": row} for row in rows]
    return AutoencoderTrainer(Reconstructing(reduce), args, train_dataset=data, eval_dataset=data, noise=noise)


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
@pytest.mark.parametrize("noise", [None, torch.cos])
def test_an_autoencoders_own_mean_or_sum_is_that_of_the_whole_step(reduce, noise):
    def loss(errors, _):
        return reduce(errors)

    expected = tiny.gradient_of(lambda model: model(noise(X) if noise else X, X)["loss"], Reconstructing(loss))
    tiny.assert_same_gradient(tiny.trained_gradient(autoencoder_trainer(loss, X, noise)), expected)


def test_a_masked_mean_is_found_in_batches_of_one_row_that_have_no_padding():
    def masked(errors, mask):
        return errors[mask.bool()].mean()

    rows = X[:2], X[2:]
    trainer = autoencoder_trainer(masked, rows, input_type="sequence")
    expected = tiny.gradient_of(lambda model: model(X, X, torch.ones(6))["loss"], Reconstructing(masked))
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_labels_that_an_autoencoder_does_not_read_give_its_rows_no_weight():
    data = [{"x": x, "labels": label} for x, label in zip(X, [0, -100, 1, -100, -100, 0], strict=True)]
    model, args = Reconstructing(lambda errors, _: errors.mean()), tiny.arguments(rows=2, accumulation=3)
    expected = tiny.gradient_of(lambda model: model(X, X)["loss"], model)
    tiny.assert_same_gradient(tiny.trained_gradient(AutoencoderTrainer(model, args, None, data)), expected)
