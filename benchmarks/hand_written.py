"""Losses that are written on whole logits, as a compute_loss override, on rows without padding.

The fast paths have nothing to skip here, so this shows what they cost. The first step is included, in which they find
that out.
"""

import copy
import tempfile

import torch
import torch.nn.functional as F
from causal_lm import Case, token_rows
from harness import isolated, parser, report, timed
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, default_data_collator

from trainersmith import CausalLMArguments, CausalLMTrainer


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def with_accuracy(logits, labels, teacher):
    return cross_entropy(logits, labels) + 0 * (logits.argmax(-1) == labels).float().mean()


def three_terms(logits, labels, teacher):
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
    return cross_entropy(logits, labels) - 0.01 * entropy + 1e-4 * logits.logsumexp(-1).square().mean()


def jensen_shannon(logits, labels, teacher):
    p, q = logits.log_softmax(-1), teacher().log_softmax(-1)
    m = (0.5 * (p.exp() + q.exp()) + 1e-12).log()
    return 0.5 * ((p.exp() * (p - m)).sum(-1).mean() + (q.exp() * (q - m)).sum(-1).mean())


def each_position(logits, labels, teacher):
    return sum(F.cross_entropy(logits[:, t], labels[:, t]) for t in range(labels.shape[1])) / labels.shape[1]


LOSSES = {each.__name__: each for each in (three_terms, jensen_shannon, each_position, with_accuracy)}
CONTENDERS = ("CausalLMTrainer", "Trainer", "CausalLMTrainer, fast_path=False")
CASE = Case(rows=48, batch=8, accumulation=2, equal_length=64)


def measure(name, loss, device):
    model = AutoModelForCausalLM.from_pretrained(CASE.model, dtype=torch.float32)
    teacher = copy.deepcopy(model).requires_grad_(False).to(device) if loss == "jensen_shannon" else None

    class Override(Trainer if name == "Trainer" else CausalLMTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            ids = inputs["input_ids"]
            return LOSSES[loss](model(ids).logits[:, :-1], ids[:, 1:], lambda: teacher(ids).logits[:, :-1])

    with tempfile.TemporaryDirectory() as folder:
        args = CausalLMArguments(
            folder,
            per_device_train_batch_size=CASE.batch,
            gradient_accumulation_steps=CASE.accumulation,
            num_train_epochs=1,
            use_cpu=device == "cpu",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            fast_path="fast_path" not in name,
        )
        rows = token_rows(CASE, AutoTokenizer.from_pretrained(CASE.model))
        return timed(Override(model, args, default_data_collator, rows).train, device)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    arguments.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    options = arguments.parse_args()
    for loss in options.losses:
        results = {name: isolated(measure, name, loss, options.device) for name in options.contenders}
        report(
            f"{loss}: {CASE.rows} rows of {CASE.equal_length} tokens, batch {CASE.batch} × {CASE.accumulation}", results
        )
