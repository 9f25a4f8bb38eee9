"""SmolLM2-135M-Instruct with bf16 weights beside fp32: AdamW at 4e-5, 10 epochs of four 24-token rows."""

import tempfile
from dataclasses import replace

import torch
from causal_lm import Case, token_rows
from harness import isolated, parser, report, timed
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from trainersmith import LossTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTENDERS = {"LossTrainer, bf16": (LossTrainer, torch.bfloat16), "Trainer, bf16": (Trainer, torch.bfloat16)}
CONTENDERS["Trainer, fp32"] = Trainer, torch.float32


class WidenedProducts(TorchDispatchMode):
    """A CPU without bf16 instructions multiplies far faster this way. Its own kernel adds in single precision too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default and args[0].dtype == torch.bfloat16 and args[0].is_cpu:
            return func(args[0].float(), args[1].float()).bfloat16()
        return func(*args, **kwargs or {})


def train(name, device):
    cls, dtype = CONTENDERS[name]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    rows = token_rows(Case(rows=4, batch=1, accumulation=1, equal_length=24), AutoTokenizer.from_pretrained(MODEL))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 1, "max_steps": 40, "logging_steps": 4, "learning_rate": 4e-5}
        settings |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential", "save_strategy": "no"}
        args = TrainingArguments(folder, use_cpu=device == "cpu", disable_tqdm=True, **settings)
        trainer = cls(model, args, default_data_collator, rows)
        trainer.remove_callback(PrinterCallback)
        with WidenedProducts():
            measurement = timed(trainer.train, device)
    return replace(measurement, result=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


if __name__ == "__main__":
    device = parser(__doc__).parse_args().device
    measurements = {name: isolated(train, name, device) for name in CONTENDERS}
    report("Half-precision weights", measurements)
    print()
    for name, each in measurements.items():
        print(f"Loss in each epoch, {name}:", ", ".join(f"{loss:.2f}" for loss in each.result))
