import pytest
import torch
import torch.nn.functional as F

from trainersmith import CausalLMTrainer
from trainersmith.core.fast.deferred import head
from trainersmith.errors import ModelError, SettingError
from trainersmith.losses import DFT, NLL, Distillation, EntropyBonus, Focal, Unlikelihood, ZLoss

import tiny

ROWS = [[3, 4, 5, 4, 6, 3, 7], [8, 9], [5, 5, 5, 10], [11, 12, 13, 12, 11]]
CLASSES = torch.linspace(0.2, 3, tiny.VOCAB)
TEACHER = tiny.lm("gpt2")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(head.CHUNK_BYTES, "cpu", 4 * tiny.VOCAB * 3)


def all_logits(model):
    return torch.cat([model(torch.tensor([row])).logits[0, :-1] for row in ROWS])


LABELS = torch.tensor([token for row in ROWS for token in row[1:]])


def p_label(logits):
    return logits.softmax(-1)[range(len(LABELS)), LABELS]


def unlikelihood(logits):
    earlier = [set(row[1:place]) - {row[place]} for row in ROWS for place in range(1, len(row))]
    return sum(-(1 - p[c]).log() for p, tokens in zip(logits.softmax(-1), earlier, strict=True) for c in tokens) / 14


def kl(p, q):
    return (p * (p / q).log()).sum(-1).mean()


def teacher(temperature=1.0):
    return (all_logits(TEACHER).detach() / temperature).softmax(-1)


def jsd(logits):
    mixture = 0.3 * teacher() + 0.7 * logits.softmax(-1)
    return 0.3 * kl(teacher(), mixture) + 0.7 * kl(logits.softmax(-1), mixture)


FORMULAS = {
    "nll": (NLL(), lambda z: F.cross_entropy(z, LABELS)),
    "smoothed": (NLL(0.2), lambda z: F.cross_entropy(z, LABELS, label_smoothing=0.2)),
    "classes": (NLL(class_weights=CLASSES.tolist()), lambda z: F.cross_entropy(z, LABELS, CLASSES)),
    "both": (NLL(0.2, CLASSES), lambda z: F.cross_entropy(z, LABELS, CLASSES, label_smoothing=0.2)),
    "focal": (Focal(1.5), lambda z: -((1 - p_label(z)) ** 1.5 * p_label(z).log()).mean()),
    "z": (ZLoss(), lambda z: z.exp().sum(-1).log().square().mean()),
    "entropy": (EntropyBonus(), lambda z: (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean()),
    "unlikelihood": (Unlikelihood(), unlikelihood),
    "dft": (DFT(), lambda z: -(p_label(z).detach() * p_label(z).log()).mean()),
    "forward_kl": (Distillation(TEACHER, temperature=2.0), lambda z: 4 * kl(teacher(2), (z / 2).softmax(-1))),
    "reverse_kl": (Distillation(TEACHER, divergence="reverse_kl"), lambda z: kl(z.softmax(-1), teacher())),
    "jsd": (Distillation(TEACHER, divergence="jsd", beta=0.3), jsd),
    "sum": (
        NLL() + 0.1 * ZLoss() - NLL(1.0) * 0.5 + (lambda outputs, batch: outputs.logsumexp),
        lambda z: (
            F.cross_entropy(z, LABELS)
            + (0.1 * z.logsumexp(-1) ** 2 + z.logsumexp(-1)).mean()
            - 0.5 * F.cross_entropy(z, LABELS, label_smoothing=1.0)
        ),
    ),
}


def assert_trains_on(formula, loss, rows):
    model = tiny.lm()
    expected, value = tiny.gradient_of(lambda m: formula(all_logits(m)), model), formula(all_logits(model)).item()
    trainer = CausalLMTrainer(model, tiny.arguments(rows=3, accumulation=2), train_dataset=rows, loss=loss)

    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(value, rel=1e-4)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@pytest.mark.parametrize("name", FORMULAS)
def test_each_loss_has_the_value_and_gradient_of_its_formula(name):
    loss, formula = FORMULAS[name]
    assert_trains_on(formula, loss, ROWS)
    assert all(parameter.grad is None for parameter in TEACHER.parameters())


@pytest.mark.parametrize("columns", [["sample_weight"], ["token_weights"], ["sample_weight", "token_weights"]])
def test_weight_columns_make_a_weighted_token_mean(columns):
    rows, weights = [], []
    for index, ids in enumerate(ROWS):
        given = {"sample_weight": 0.5 * index, "token_weights": [token / 4 for token in ids]}
        row = {name: given[name] for name in columns}
        rows.append({"input_ids": ids, **row})
        weights += [row.get("sample_weight", 1) * w for w in row.get("token_weights", [1] * len(ids))[1:]]
    weights = torch.tensor(weights)

    assert_trains_on(lambda z: -(weights * p_label(z).log()).sum() / weights.sum(), None, rows)


def test_a_teacher_with_another_vocabulary_is_named():
    trainer = CausalLMTrainer(tiny.lm(), tiny.arguments(), loss=Distillation(tiny.lm(vocab_size=60)))
    with pytest.raises(ModelError, match="teacher has a vocabulary of 60"):
        trainer.evaluate(ROWS)


@pytest.mark.parametrize(
    "build",
    [lambda: NLL(1.5), lambda: NLL(0.1, [0.0, 1.0]), lambda: Distillation(TEACHER, divergence="kl")],
)
def test_impossible_settings_are_refused(build):
    with pytest.raises(SettingError):
        build()
