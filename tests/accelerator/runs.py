"""Small runs that a GPU, the simulated device and the CPU all make. `settings` say where, and how."""

from contextlib import ExitStack, nullcontext

import peft
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState
from datasets import Dataset

import trainersmith as ts
from trainersmith import Term, losses

import jobs
import tiny
import wrappers
from swaps import JOBS

ROWS = [[5, 6, 7, 8, 9, 10, 11, 12], [13, 14, 15], [16, 17, 18, 19, 20], [21, 22], [23, 24, 25, 26], [29, 30, 31]]
EVEN_ROWS = [list(range(start, start + 5)) for start in range(3, 9)]
PAIRS = [{"prompt": "so " * (1 + n % 3), "chosen": "yes" * (1 + n % 2), "rejected": "no" * (1 + n)} for n in range(4)]


def afresh():
    """Accelerate keeps one device and one precision for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)


def lm(attention="sdpa", **overrides):
    """It has grouped-query heads, of the least width that every kernel takes."""
    model = tiny.lm(**{"num_attention_heads": 4, "head_dim": 16, "initializer_range": 0.15} | overrides)
    model.config._attn_implementation = attention
    return model


def with_entropy(outputs, batch):
    return {"nll": Term(-outputs.log_probs, "token"), "entropy": Term(outputs.entropy, "token", 0.1)}


def causal(model, settings, rows=ROWS, size=6, accumulation=1, **keywords):
    afresh()
    args = tiny.arguments(ts.CausalLMArguments, size, accumulation, **settings)
    return ts.CausalLMTrainer(model, args, train_dataset=rows, processing_class=tiny.tokenizer(), **keywords)


# ---- Attention ----


def rows_alone(model):
    total = 0
    for row in map(torch.tensor, ROWS):
        log_probs = model(row[None]).logits[0, :-1].log_softmax(-1)
        total += F.nll_loss(log_probs, row[1:], reduction="sum") - 0.1 * (log_probs.exp() * log_probs).sum()
    return total / sum(len(row) - 1 for row in ROWS)


def preference(outputs, batch):
    return F.softplus(0.3 * (outputs.rejected.log_probs.sum(1) - outputs.chosen.log_probs.sum(1)))


def pairs_alone(model):
    def log_prob(row, side):
        prompt, completion = (tiny.tokenizer().encode(text) for text in (row["prompt"], row[side] + "<eos>"))
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        return -F.cross_entropy(logits, torch.tensor(completion), reduction="sum")

    return sum(F.softplus(0.3 * (log_prob(row, "rejected") - log_prob(row, "chosen"))) for row in PAIRS) / len(PAIRS)


WORK = {"rows": (ROWS, with_entropy, rows_alone), "pairs": (PAIRS, preference, pairs_alone)}


def assert_as_each_row_alone(work, attention, settings, tolerance, build=lm):
    """Compare the loss and its gradient with those of eager attention on the CPU. Returns the report."""
    rows, loss, alone = WORK[work]
    trainer = causal(build(attention), {"fused_kernels": True} | settings, rows, loss=loss)
    if trainer.accelerator.scaler is not None:
        trainer.accelerator.scaler._init_scale = 256.0
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), tiny.gradient_of(alone, build("eager")), tolerance)
    value = alone(build("eager")).item()
    assert abs(trainer.state.log_history[0]["loss"] - value) < max(tolerance / 5, 1e-3) * value
    return trainer.fast_path_report()


class SetCompletions(ts.CustomGRPOTrainer):
    def generate_completions(self, model, batch):
        return [[*range(3 + row, 4 + row + row % 3), tiny.EOS] for row in range(len(batch["input_ids"]))]


def assert_grpo_as_plain(attention, settings, tolerance):
    """Compare the gradient with that of eager attention on the CPU, with no fast path. Returns the report."""

    def trainer(model, settings):
        afresh()
        args = tiny.arguments(ts.CustomGRPOConfig, num_generations=4, shuffle_dataset=False, **settings)
        return SetCompletions(model, jobs.reward, args, Dataset.from_list(jobs.prompts()), None, tiny.tokenizer())

    expected = tiny.trained_gradient(trainer(lm("eager"), {"fast_path": False}))
    fast = trainer(lm(attention), {"fused_kernels": True} | settings)
    tiny.assert_same_gradient(tiny.trained_gradient(fast), expected, tolerance)
    return fast.fast_path_report()


# ---- Waiting for the device ----


def shallow(attention="sdpa"):
    return lm(attention, num_hidden_layers=1)


def lora():
    return peft.get_peft_model(shallow(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))


def any_module(settings):
    afresh()
    args = tiny.arguments(ts.LossArguments, 3, 3, **settings)
    return ts.LossTrainer(jobs.Network(), args, train_dataset=jobs.regression_rows(), loss=jobs.two_terms)


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.linspace(1, 2, tiny.VOCAB))

    def forward(self, outputs, batch):
        return ts.Term(-outputs.log_probs * self.weights[batch["input_ids"]], "token")


def autoencoder(settings):
    afresh()
    torch.manual_seed(0)
    model = ts.models.Autoencoder(ts.models.AutoencoderConfig(input_shape=(6,), hidden_sizes=[8], latent_size=3))
    return ts.AutoencoderTrainer(model, tiny.arguments(rows=3, accumulation=3, **settings), None, jobs.vectors(9, 6))


def supervised(build, loss, rows=ROWS, **own):
    """Two micro-batches a step. `loss` makes the loss."""
    return lambda settings: causal(build(), own | settings, rows, len(rows) // 2, 2, loss=loss())


def swapped_in(name):
    job = next(job for job in JOBS if job.name == name)
    return lambda settings: afresh() or job.trainer(settings)


def coupled(outputs, batch):
    return ts.StepTerm(lambda states: (states @ states.T).logsumexp(1).mean() / 100, outputs.hidden().sum(1))


def hides_a_token(self, ids, mask):
    mask[:, 0] = 0
    return self.lm(ids, attention_mask=mask).logits * mask[..., None]


NEVER_WAIT = {
    "any module": any_module,
    "autoencoder": autoencoder,
    "stock": supervised(shallow, lambda: None),
    "wrapper": supervised(lambda: wrappers.Wrapper(wrappers.changes_logits, shallow()), lambda: with_entropy),
    "LoRA": supervised(lora, lambda: losses.Focal() + 1e-2 * losses.ZLoss(), activation_checkpointing=True),
    "a loss with a buffer": supervised(shallow, Weighted),
    "StepTerm": supervised(shallow, lambda: coupled),
    "DPO": supervised(shallow, lambda: losses.DPO(shallow()), PAIRS),
    "fused, even rows": supervised(shallow, lambda: with_entropy, EVEN_ROWS, fused_kernels=True),
    "FlashAttention": supervised(lambda: shallow("flash_attention_2"), lambda: preference, PAIRS, fused_kernels=True),
}
# These wait where a mask has to be read, or where an encoder decides a prompt's length.
WAIT = {
    "changes its mask": supervised(lambda: wrappers.Wrapper(hides_a_token, shallow()), lambda: None),
    "even rows": supervised(shallow, lambda: None, EVEN_ROWS),
    "encoder-decoder": swapped_in("EncoderDecoderTrainer"),
    "embeds": swapped_in("EmbedsTrainer"),
}


def train_watched(trainer, watching=nullcontext):
    """Train for two steps, and return how far the weights moved.

    `watching()` is entered for the whole of the second step's micro-batches, and what lies between them. The first step
    checks and probes the model.
    """
    trainer.args.max_steps, trainer.args.learning_rate = 2, 0.3
    batch_samples, end_step, watch = trainer.get_batch_samples, trainer._get_grad_norm, ExitStack()

    def begin(*args):
        samples = batch_samples(*args)
        if trainer.state.global_step:
            watch.enter_context(watching())
        return samples

    trainer.get_batch_samples = begin
    trainer._get_grad_norm = lambda *args, **kwargs: watch.close() or end_step(*args, **kwargs)
    with watch:
        return tiny.trained_gradient(trainer)
