"""A deferred tensor must be indistinguishable from the real one, and stay uncomputed under the usual losses."""

import copy
import io
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from accelerate import PartialState
from accelerate.utils import convert_to_fp32, pad_across_processes
from torch.utils.checkpoint import checkpoint

from trainersmith.core.fast.deferred import head
from trainersmith.core.fast.deferred.dispatch import defer
from trainersmith.core.fast.deferred.history import Operation, Result
from trainersmith.core.fast.deferred.per_token import PerToken, index_of
from trainersmith.core.fast.deferred.projection import HeadPolicy
from trainersmith.core.fast.deferred.tensor import Deferred, real_afterwards
from trainersmith.errors import ModelError

ROWS, TOKENS, HIDDEN, VOCAB = 3, 5, 4, 7
MASK = torch.arange(TOKENS) < torch.tensor([5, 2, 3])[:, None]
IDS = torch.randint(VOCAB, MASK.shape, generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(~MASK, -100)
CLASS_WEIGHTS = torch.linspace(0.5, 2, VOCAB, dtype=torch.float64)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(head.CHUNK_BYTES, "cpu", 4 * VOCAB * 3)


class Padded(Operation):
    lacks_padding = True


class Job:
    """Leaves, and logits made from them that are deferred or real. As in a tied model, the weight is used twice."""

    def __init__(self, deferred):
        self.deferred, generator = deferred, torch.Generator().manual_seed(0)
        shapes = [(ROWS, TOKENS, HIDDEN), (VOCAB, HIDDEN), (VOCAB,), ()]
        self.leaves = [torch.randn(s, generator=generator, dtype=torch.float64).requires_grad_() for s in shapes]
        inputs, self.weight, self.bias, self.scalar = self.leaves
        self.hidden, self.waste = inputs + self.weight[IDS], []
        if deferred:
            rows = PerToken.of(self.hidden[MASK], index_of(MASK))
            self.root = Padded(torch.clone, [self.hidden], HeadPolicy([VOCAB], self.waste.append), self.hidden.device)
            self.root.as_deferred([rows])
            self.hidden = defer(rows, Result(self.root))
        self.logits = F.linear(self.hidden, self.weight, self.bias)

    def outcome(self, results):
        results = [each + 0 for each in results]
        weighted = [(each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in results]
        total = sum((each for each in weighted if each.requires_grad), 0 * self.scalar)
        gradients = torch.autograd.grad(total, self.leaves, materialize_grads=True)
        return [torch.tensor(each.tolist(), dtype=each.dtype) for each in results], gradients


def assert_as_real(program, gradients=True):
    """Run `program` on both kinds of logits, compare values and gradients, and return the deferred job."""
    outcomes = []
    for deferred in False, True:
        torch.manual_seed(0)
        job = Job(deferred)
        results = program(job)
        outcomes.append(job.outcome(results if isinstance(results, list) else [results])[: 1 + gradients])
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=1e-5, atol=1e-5, equal_nan=True)
    return job


def shifted(logits, **options):
    rows = logits[..., :-1, :].contiguous().view(-1, logits.size(-1))
    return torch.nn.CrossEntropyLoss(**options)(rows, LABELS[..., 1:].contiguous().view(-1))


def label_log_probs(logits):
    return logits.log_softmax(-1).gather(-1, IDS[..., None]).squeeze(-1)


def focal(job):
    log_probs = label_log_probs(job.logits)
    return (-((1 - log_probs.exp()) ** 2) * log_probs * MASK).sum()


def entropy(job):
    log_probs = F.log_softmax(job.logits, dim=-1)
    return -(log_probs.exp() * log_probs).sum(dim=-1)[MASK]


def low_rank(job):
    down, up = job.weight[:2], job.weight[:, :2]
    return shifted(job.logits + F.linear(F.linear(F.dropout(job.hidden, 0.3), down), up) * 0.5)


LOSSES = {
    "mean": lambda job: shifted(job.logits),
    "sum": lambda job: shifted(job.logits.float(), reduction="sum"),
    "none": lambda job: shifted(job.logits, reduction="none"),
    "class weights": lambda job: shifted(job.logits, weight=CLASS_WEIGHTS),
    "smoothing": lambda job: shifted(job.logits, label_smoothing=0.2, weight=CLASS_WEIGHTS),
    "classes second": lambda job: F.cross_entropy(job.logits.transpose(1, 2), LABELS),
    "permuted": lambda job: F.cross_entropy(job.logits[:, :-1].permute(0, 2, 1), LABELS[:, 1:], reduction="none"),
    "masked afterwards": lambda job: (
        F.cross_entropy(job.logits.flatten(0, 1), IDS.flatten(), reduction="none") * MASK.flatten()
    ),
    "another ignored id": lambda job: F.cross_entropy(job.logits.mT, IDS * MASK, ignore_index=0),
    "nll": lambda job: F.nll_loss(job.logits.log_softmax(2).reshape(-1, VOCAB), LABELS.flatten()),
    "gather": lambda job: label_log_probs(job.logits).masked_fill(~MASK, 0),
    "where": lambda job: torch.where(MASK, label_log_probs(job.logits), 0.0),
    "indexed": lambda job: job.logits[MASK].log_softmax(-1)[torch.arange(10), IDS[MASK]],
    "focal": focal,
    "entropy": entropy,
    "z-loss": lambda job: job.logits.logsumexp(-1).square() * MASK,
    "accuracy": lambda job: ((job.logits.argmax(-1) == IDS) & MASK).double(),
    "temperature": lambda job: shifted(job.logits / 0.7),
    "learned temperature": lambda job: shifted(job.logits * job.scalar.exp()),
    "bias": lambda job: shifted(2 * job.logits + job.bias.sin()),
    "soft cap": lambda job: shifted(torch.tanh(job.logits / 3) * 3),
    "smaller vocabulary": lambda job: job.logits[..., :5].logsumexp(-1)[MASK],
    "low rank": low_rank,
    "normalised, tied": lambda job: shifted(F.layer_norm(F.gelu(job.hidden), (HIDDEN,)) @ job.weight.T),
    "value head": lambda job: (F.linear(job.hidden, job.weight[:1]).squeeze(-1) - 1) ** 2 * MASK,
    "masked mean": lambda job: (job.hidden * MASK[..., None]).sum(1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_usual_losses_read_no_padding_and_compute_no_full_logits(name):
    job = assert_as_real(LOSSES[name])
    assert isinstance(job.logits, Deferred) and not job.root.is_real and not job.waste


def test_a_mask_that_is_trained_hides_nothing_even_at_zero():
    assert_as_real(lambda job: label_log_probs(job.logits) * (MASK * job.scalar - MASK * job.scalar.detach()))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone() ** 3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.mul_(2)
        return x

    backward = staticmethod(lambda ctx, grad: 2 * grad)


def like(x, rng, shape=None):
    return torch.randn(x.shape if shape is None else shape, generator=torch.Generator().manual_seed(rng.randrange(99)))


def labels_for(x, rng, dim):
    shape = list(x.shape)
    return (like(x, rng, shape[:dim] + shape[dim:][1:]) * 99).long() % shape[dim]


def without_gradients(x):
    with torch.no_grad():
        return x.clone() * 2


def hooked(x, y):
    if y.requires_grad and y.grad_fn is not None:
        y.register_hook(lambda grad: None if grad is None else grad.tanh())
    return x


def set_item(x):
    x[..., 0] = 1.0
    return x


OPERATIONS = [
    lambda x, y, rng: x[rng.choice([0, -1, slice(1, None), None, (..., slice(None, -1)), (..., 1), (..., None)])],
    lambda x, y, rng: x[:, rng.choice([-1, slice(None, -1), slice(None, None, 2), torch.tensor([1, 0, 1])])],
    lambda x, y, rng: x[like(x, rng, x.shape[: rng.randint(1, x.ndim)]) > -0.5],
    lambda x, y, rng: x.reshape(rng.choice([(-1,), (-1, x.shape[-1]), (len(x), -1), (1, *x.shape)])),
    lambda x, y, rng: x.contiguous().view(-1, x.shape[-1]),
    lambda x, y, rng: x.unsqueeze(rng.randrange(-1, x.ndim)),
    lambda x, y, rng: x.squeeze(rng.randrange(x.ndim)),
    lambda x, y, rng: x.transpose(rng.randrange(x.ndim), -1),
    lambda x, y, rng: rng.choice([torch.clone, torch.detach, torch.Tensor.float, torch.Tensor.double])(x),
    lambda x, y, rng: rng.choice([torch.tanh, torch.sigmoid, F.silu, torch.neg, without_gradients])(x),
    lambda x, y, rng: rng.choice([x * 2, 0.5 * x, x / -3, 1 - x, x + 1, x**2, x.clamp(-1, 1)]),
    lambda x, y, rng: x + like(x, rng, rng.choice([x.shape, x.shape[-1:], (*x.shape[:-1], 1), ()])),
    lambda x, y, rng: x * (like(x, rng, rng.choice([x.shape, (*x.shape[:-1], 1)])) > 0),
    lambda x, y, rng: x.masked_fill(like(x, rng, rng.choice([x.shape, (*x.shape[:-1], 1)])) > 0, 2.0),
    lambda x, y, rng: rng.choice([torch.add, torch.mul, torch.maximum])(x, y),
    lambda x, y, rng: x - x.mean(-1, keepdim=True),
    lambda x, y, rng: rng.choice([torch.softmax, F.log_softmax, torch.sum, torch.logsumexp])(x, rng.choice([-1, 0])),
    lambda x, y, rng: x.gather(-1, labels_for(x, rng, -1)[..., None]),
    lambda x, y, rng: F.cross_entropy(x, labels_for(x, rng, 1), ignore_index=1, reduction=rng.choice(["none", "sum"])),
    lambda x, y, rng: F.linear(x, like(x, rng, (rng.choice([1, 2, 9]), x.shape[-1])).to(x.dtype)),
    lambda x, y, rng: rng.choice([torch.cumsum, torch.roll])(x, 0),
    lambda x, y, rng: torch.cat([x, x]),
    lambda x, y, rng: rng.choice([Reversed, Cubed]).apply(x.tanh()),
    lambda x, y, rng: x.topk(1).values,
    lambda x, y, rng: x * MASK.view(*MASK.shape, *[1] * (x.ndim - 2)),
    lambda x, y, rng: x[MASK],
    lambda x, y, rng: checkpoint(lambda z: z.tanh() * 2, x, use_reentrant=False),
]
IN_PLACE = [lambda x, y, rng: x.mul_(2), lambda x, y, rng: set_item(x)]


# What a hook on a view sees after a change in place depends on which of PyTorch's own results are views.
HOOKS = [lambda x, y, rng: hooked(x, y)] * 2


def chain(job, seed, steps):
    """Each step applies an operation to earlier results. The real run drops from `steps` those that PyTorch refuses."""
    results = [job.hidden, job.logits]
    for step in list(steps):
        rng = random.Random(f"{seed} {step}")
        operation = rng.choice(OPERATIONS + (IN_PLACE if seed % 2 else HOOKS))
        try:
            result = operation(rng.choice(results[-3:]), rng.choice(results), rng)
        except (RuntimeError, IndexError, ValueError):
            if job.deferred:
                raise
            steps.remove(step)
        else:
            results += [result] * (result.ndim > 0 and result.numel() > 0)
    return results


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in (0, 100, 200)], ids=str)
def test_random_chains_of_operations_give_the_real_values_and_gradients(seeds):
    for seed in seeds:
        steps = list(range(7))
        try:
            job = Job(deferred=False)
            job.outcome(chain(job, seed, steps))
        except RuntimeError:
            # The chain changed in place what the backward pass needs, so only its values can be compared.
            with torch.no_grad():
                real, ours = (chain(Job(deferred), seed, steps) for deferred in (False, True))
            torch.testing.assert_close([each + 0 for each in ours], real, rtol=1e-5, atol=1e-5, equal_nan=True)
            continue
        try:
            assert_as_real(lambda job, seed=seed, steps=steps: chain(job, seed, steps))
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise


def changed_through_a_view(job):
    before, other_view = job.logits * 2, job.logits[:, 1:]
    job.logits[:, :3].mul_(3)
    return [before, other_view, job.logits, shifted(job.logits), Cubed.apply(other_view)]


def constant_changed_later(job):
    bias = torch.arange(VOCAB) / 2
    result = job.logits - bias
    bias.zero_()
    return shifted(result)


def similar_losses(job):
    """Each differs from the first in one thing, so none may be given its result."""
    logits, labels = job.logits[:, :-1].mT, IDS[:, 1:]
    pairs = [(logits, labels), (logits, labels.flip(0)), (job.logits[:, 1:].mT, labels)]
    return [F.cross_entropy(*pair) for pair in (*pairs, ((job.logits / 2)[:, :-1].mT, labels))]


def second_derivative(job):
    return list(torch.autograd.grad(shifted(job.logits), job.leaves[:3], create_graph=True))


def first_read_without_gradients(job):
    log_probs = label_log_probs(job.logits)
    with torch.no_grad():
        log_probs.sum(), job.logits.max()
    return [log_probs, job.logits]


PROGRAMS = [
    changed_through_a_view,
    constant_changed_later,
    similar_losses,
    second_derivative,
    first_read_without_gradients,
    lambda job: [Reversed.apply(job.hidden), job.hidden.cumsum(0), shifted(job.logits)],
    lambda job: Cubed.apply(F.dropout(job.hidden, 0.5)),
    lambda job: DoubledInPlace.apply(job.logits),
    lambda job: torch.func.vmap(torch.sin)(job.logits),
    lambda job: torch.compile(lambda logits: shifted(logits * 2), backend="aot_eager")(job.logits),
    lambda job: torch.distributions.Categorical(logits=job.logits).entropy(),
    lambda job: F.cross_entropy(job.logits.flatten(0, 1), torch.ones(ROWS * TOKENS, VOCAB).double() / VOCAB),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_aliasing_autograd_and_transforms_behave_as_on_real_tensors(program):
    assert_as_real(program)


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        saved,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.tensor(x.tolist(), dtype=torch.float64),
        lambda x: torch.stack(list(x)),
        lambda x: pad_across_processes(convert_to_fp32(x)).cpu(),
        lambda x: torch.tensor(list(repr(x).encode())),
        lambda x: torch.nn.Parameter(x).data,
    ],
)
def test_reading_the_values_in_any_way_gives_a_plain_tensor(read):
    PartialState(cpu=True)
    actual, expected = (read(Job(deferred).logits.detach()) for deferred in (True, False))
    assert type(actual) is torch.Tensor
    torch.testing.assert_close(actual, expected)


def test_a_token_that_a_bias_rules_out_leaves_the_entropy_finite():
    job, ban = Job(deferred=True), torch.zeros(VOCAB).index_fill(0, torch.tensor(0), -torch.inf)
    rows = (job.logits + ban).per_token
    actual = rows.statistics(rows.known_places, torch.ones(int(MASK.sum())).long(), ["entropy"])["entropy"]
    real = Job(deferred=False)
    expected = torch.distributions.Categorical(logits=real.logits[MASK][:, 1:]).entropy()
    torch.testing.assert_close(job.outcome([actual]), real.outcome([expected]))


@pytest.mark.parametrize("change", [lambda w: w.data.zero_(), lambda w: setattr(w, "data", w.data * 0)])
def test_logits_are_those_of_the_weights_at_the_call(change):
    def program(job):
        kept = job.weight.data.clone()
        change(job.weight)
        results = [shifted(job.logits), job.logits.logsumexp(-1)[MASK]]
        job.weight.data = kept
        return results

    assert not assert_as_real(program, gradients=False).root.is_real


def test_a_layer_that_ran_at_once_refuses_to_fill_its_padding_from_other_weights():
    job = Job(deferred=True)
    matrix = torch.ones(2, HIDDEN, dtype=torch.float64)
    values = F.linear(job.hidden, matrix)
    matrix.data.mul_(2)
    with pytest.raises(ModelError, match="changed in place"):
        values.sum()


def test_tensors_that_outlive_a_pass_are_real():
    with real_afterwards():
        job = Job(deferred=True)
    assert type(job.logits) is type(job.hidden) is torch.Tensor


def test_a_shared_part_of_a_formula_is_computed_once():
    x = Job(deferred=True).logits
    for _ in range(10):
        x = x + x.sigmoid()
    assert (len(x.per_token.columns), len(x.per_token.formula.steps)) == (1, 21)


def test_a_loss_that_reads_the_logits_too_often_is_reported():
    def each_position(job):
        return [F.cross_entropy(job.logits[:, t], LABELS[:, t], reduction="sum") + entropy(job).sum() for t in range(3)]

    assert assert_as_real(each_position).waste
