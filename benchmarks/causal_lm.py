"""A focal loss in CausalLMTrainer beside the built-in NLL of Trainer and SFTTrainer: one epoch of docstrings."""

import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from datasets import Dataset
from harness import isolated, parser, report, timed
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from trainersmith import CausalLMTrainer

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from docstrings import load_docstrings

BARE = "CausalLMTrainer, bare model"


@dataclass
class Case:
    peers: tuple[str, ...] = ("Trainer",)
    model: str = "distilbert/distilgpt2"
    rows: int = 96
    batch: int = 8
    accumulation: int = 2
    equal_length: int | None = None
    wrapped: bool = False


CASES = {
    "main": Case(peers=("Trainer", "Trainer, batch_rebalance", "SFTTrainer")),
    "wrapper": Case(peers=("Trainer", BARE), wrapped=True),
    "smollm2": Case(model="HuggingFaceTB/SmolLM2-135M-Instruct", rows=32),
    "equal": Case(rows=32, equal_length=96),
    # The peer's logits alone would need some 16 GB here, so on a CPU it isn't run.
    "tenfold": Case(peers=(), rows=80, batch=80, accumulation=1),
}


class OwnLoss(torch.nn.Module):
    """A wrapper as tutorials write it. Both trainers train on the loss that it returns."""

    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, input_ids, attention_mask, labels):
        logits = self.lm(input_ids=input_ids, attention_mask=attention_mask).logits
        shifted = logits[..., :-1, :].contiguous().view(-1, logits.size(-1))
        return {"loss": torch.nn.CrossEntropyLoss()(shifted, labels[..., 1:].contiguous().view(-1)), "logits": logits}


def own_loss(outputs, batch):
    return outputs.loss


def focal(outputs, batch):
    return -((1 - outputs.log_probs.exp()) ** 2) * outputs.log_probs


def token_rows(case, tokenizer):
    docstrings = tokenizer(load_docstrings(), verbose=False)["input_ids"]
    if case.equal_length:
        stream = [token for ids in docstrings for token in ids]
        rows = [stream[i * case.equal_length : (i + 1) * case.equal_length] for i in range(case.rows)]
    else:
        rows = [[*ids, tokenizer.eos_token_id][:256] for ids in docstrings[: case.rows]]
    return Dataset.from_dict({"input_ids": rows, "labels": rows})


def build(name, case, device, bf16, folder):
    tokenizer = AutoTokenizer.from_pretrained(case.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.float32)
    data = {"train_dataset": token_rows(case, tokenizer), "processing_class": tokenizer}
    settings = {
        "output_dir": folder,
        "per_device_train_batch_size": case.batch,
        "gradient_accumulation_steps": case.accumulation,
        "num_train_epochs": 1,
        "use_cpu": device == "cpu",
        "bf16": bf16,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }
    if case.wrapped and name != BARE:
        model = OwnLoss(model)
    if name.startswith("CausalLMTrainer"):
        loss = own_loss if isinstance(model, OwnLoss) else focal
        return CausalLMTrainer(model, TrainingArguments(**settings), **data, loss=loss)
    if name == "SFTTrainer":
        from trl import SFTConfig, SFTTrainer

        return SFTTrainer(model, SFTConfig(**settings, activation_checkpointing=False), **data)
    sampling = "batch_rebalance" if "rebalance" in name else "random"
    args = TrainingArguments(**settings, train_sampling_strategy=sampling)
    return Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), **data)


def measure(name, case, device, bf16):
    with tempfile.TemporaryDirectory() as folder:
        if device == "cuda":
            # A GPU spends its first step loading kernels.
            build(name, replace(case, rows=case.batch), device, bf16, folder).train()
        trainer = build(name, case, device, bf16, folder)
        measurement = timed(trainer.train, device)
        batches = list(trainer.get_train_dataloader())
        real = sum(len(ids) for ids in trainer.train_dataset["input_ids"])
        measurement.result = f"{real:,} tokens, {sum(batch['input_ids'].numel() for batch in batches):,} padded"
        return measurement


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--bf16", action="store_true")
    options = arguments.parse_args()
    for key in options.cases:
        case = replace(CASES[key], rows=CASES[key].rows * (10 if options.device == "cuda" else 1))
        peers = case.peers or (("Trainer",) if options.device == "cuda" else ())
        results = {
            name: isolated(measure, name, case, options.device, options.bf16) for name in ("CausalLMTrainer", *peers)
        }
        title = f"{case.model}, {case.rows} rows, batch {case.batch} × {case.accumulation}"
        title += ", in a wrapper that computes its own loss" * case.wrapped
        report(f"{title}: {results['CausalLMTrainer'].result}", results)
