"""CausalLMTrainer with losses.DPO beside TRL's DPOTrainer: distilgpt2 in fp32, 24 pairs of docstrings, batch 4 x 2."""

import argparse
import collections
import decimal
import inspect
import logging
import tempfile
from dataclasses import replace

from harness import Measurement, isolated, parser, report, timed

MODEL = "distilbert/distilgpt2"
PAIRS = 24


def pairs(tokenizer, count: int = PAIRS) -> list[dict[str, str]]:
    """A docstring's first two thirds, cut at 192 tokens in all. Its own end is chosen over another docstring's."""
    members = [each for module in (argparse, collections, decimal, inspect, logging) for each in vars(module).values()]
    texts = sorted({" ".join((inspect.getdoc(each) or "").split()) for each in members if callable(each)})
    rows = [ids[:192] for ids in tokenizer(texts)["input_ids"] if len(ids) >= 48][:count]
    parts = [tokenizer.batch_decode([ids[: 2 * len(ids) // 3], ids[2 * len(ids) // 3 :]]) for ids in rows]
    return [{"prompt": start, "chosen": end, "rejected": parts[i - 1][1]} for i, (start, end) in enumerate(parts)]


def train(ours: bool, device: str) -> Measurement:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainingArguments
    from trl import DPOConfig, DPOTrainer

    from trainersmith import CausalLMTrainer, losses

    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model, reference = (AutoModelForCausalLM.from_pretrained(MODEL, **no_dropout) for _ in range(2))
    data = {"train_dataset": Dataset.from_list(pairs(tokenizer)), "processing_class": tokenizer}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
        settings |= {"learning_rate": 1e-5, "bf16": False, "use_cpu": device == "cpu", "save_strategy": "no"}
        settings |= {"output_dir": folder, "disable_tqdm": True}
        if ours:
            trainer = CausalLMTrainer(model, TrainingArguments(**settings), loss=losses.DPO(reference), **data)
        else:
            trainer = DPOTrainer(model, reference, DPOConfig(**settings, activation_checkpointing=False), **data)
        trainer.remove_callback(PrinterCallback)
        measurement = timed(trainer.train, device)
    return replace(measurement, result=measurement.result.training_loss)


def main() -> None:
    device = parser(__doc__).parse_args().device
    measurements = {"CausalLMTrainer": isolated(train, True, device), "DPOTrainer": isolated(train, False, device)}
    report("DPO", measurements)
    print("\nMean loss:", ", ".join(f"{each.result:.4f}" for each in measurements.values()))


if __name__ == "__main__":
    main()
