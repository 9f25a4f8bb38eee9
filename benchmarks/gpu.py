"""Our trainers with a focal loss beside their peers with a built-in one: realistic shapes, random weights, bf16.

Nothing is downloaded. Each contender trains two epochs on the same rows. The first is its warm-up, and the time and the
peak memory are the second's.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from causal_lm import focal, load_docstrings
from datasets import Dataset
from grpo import variety
from harness import Measurement, attempted, peak_bytes, report
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from trainersmith import CausalLMArguments, CausalLMTrainer, CustomGRPOConfig, CustomGRPOTrainer

PAD, EOS = 0, 1
SAMPLES = 8


def shape(family, vocabulary, width, layers, **others):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers}
    return {"model_type": family, "tie_word_embeddings": True, **sizes, **others}


def grouped(heads, head_dim, intermediate):
    sizes = {"num_attention_heads": heads, "head_dim": head_dim, "intermediate_size": intermediate}
    return sizes | {"num_key_value_heads": 8, "max_position_embeddings": 4096}


QWEN3 = shape("qwen3", 151_936, 1024, 28, **grouped(16, 128, 3072))
LLAMA = shape("llama", 128_256, 2048, 16, **grouped(32, 64, 8192))
DISTILGPT2 = shape("gpt2", 50_257, 768, 6)


# ---- The rows, as the lengths of their prompt and their completion ----


def chat_lengths(count):
    """Log-normal, with a median of about 450 tokens and a long tail. The prompt is a tenth to six tenths of a row."""
    draws = random.Random(0)
    totals = [min(2048, max(32, round(draws.lognormvariate(6.1, 0.9)))) for _ in range(count)]
    return [(prompt := round(total * draws.uniform(0.1, 0.6)), total - prompt) for total in totals]


def docstring_lengths(count):
    """The rows of causal_lm.py, counted in the pieces that GPT-2's tokenizer starts from."""
    split = pre_tokenizers.ByteLevel().pre_tokenize_str
    return [(0, min(256, len(split(text)) + 1)) for text in load_docstrings()[:count]]


# ---- The contenders: a trainer and its settings ----

LIGER, REBALANCE, FUSED = (
    {"use_liger_kernel": True},
    {"train_sampling_strategy": "batch_rebalance"},
    {"fused_kernels": True},
)
ARGUMENTS = {
    CausalLMTrainer: CausalLMArguments,
    CustomGRPOTrainer: CustomGRPOConfig,
    Trainer: TrainingArguments,
    SFTTrainer: SFTConfig,
    GRPOTrainer: GRPOConfig,
}


def ours(trainer, liger=True):
    return [(trainer, FUSED | LIGER)] * liger + [(trainer, FUSED), (trainer, {})]


@dataclass(frozen=True)
class Case:
    title: str
    target: str
    model: dict
    lengths: Callable[[int], list[tuple[int, int]]]
    contenders: list[tuple[type, dict]]
    rows: int
    batch: int
    accumulation: int


CASES = {
    "chat": Case(
        "Qwen3-0.6B's shape, uneven rows of up to 2,048 tokens, loss on the completions",
        "2× Trainer, and 1.15× the fastest peer at no more memory",
        QWEN3,
        chat_lengths,
        [
            *ours(CausalLMTrainer),
            (Trainer, {}),
            (Trainer, REBALANCE | LIGER),
            (SFTTrainer, {}),
            (SFTTrainer, {"padding_free": True} | LIGER),
        ],
        rows=256,
        batch=4,
        accumulation=4,
    ),
    "even": Case(
        "Llama-3.2-1B's shape, rows of 2,048 tokens",
        "level in time and memory",
        LLAMA,
        lambda count: [(0, 2048)] * count,
        [*ours(CausalLMTrainer), (Trainer, LIGER)],
        rows=128,
        batch=4,
        accumulation=2,
    ),
    "grpo": Case(
        f"GRPO on Qwen3-0.6B's shape, 512 + 256 tokens, {SAMPLES} samples",
        "3× the faster peer",
        QWEN3,
        lambda count: [(512, 256)] * count,
        [
            *ours(CustomGRPOTrainer, False),
            (GRPOTrainer, {}),
            (GRPOTrainer, {"use_transformers_continuous_batching": True}),
        ],
        rows=8,
        batch=8,
        accumulation=4,
    ),
    "distilgpt2": Case(
        "distilgpt2's shape, docstrings of up to 256 tokens",
        "level with batch_rebalance",
        DISTILGPT2,
        docstring_lengths,
        [*ours(CausalLMTrainer, False), (Trainer, {}), (Trainer, REBALANCE)],
        rows=960,
        batch=8,
        accumulation=2,
    ),
}


def numerals(vocabulary):
    """A tokenizer for which each token is its own number."""
    backend = Tokenizer(models.WordLevel({str(token): token for token in range(vocabulary)}, unk_token=str(PAD)))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.pad_token, tokenizer.eos_token = str(PAD), str(EOS)
    return tokenizer


def build(case, cls, settings, options, folder):
    sizes, lengths, draws = case.model, case.lengths(case.rows), random.Random(0)
    settings = settings | {
        "output_dir": folder,
        "per_device_train_batch_size": case.batch,
        "gradient_accumulation_steps": case.accumulation,
        "num_train_epochs": 2,
        "bf16": True,
        "activation_checkpointing": False,
        "use_cpu": options.device == "cpu",
        "save_strategy": "no",
        "logging_strategy": "epoch",
        "disable_tqdm": True,
    }
    if options.smoke:
        sizes = sizes | {"vocab_size": 1000, "hidden_size": 96, "num_hidden_layers": 1}
        sizes |= {"intermediate_size": 64, "head_dim": 8} if "head_dim" in sizes else {}
        lengths = [(prompt // 32, 2 + completion // 32) for prompt, completion in lengths[: 2 * case.batch]]
    config = AutoConfig.for_model(**sizes, pad_token_id=PAD, eos_token_id=EOS, bos_token_id=None)
    torch.manual_seed(0)
    with torch.device(options.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=options.attention)
    tokenizer = numerals(config.vocab_size)
    rows = [[draws.choices(range(2, config.vocab_size), k=length) for length in pair] for pair in lengths]

    if issubclass(cls, GRPOTrainer):
        data = Dataset.from_list([{"prompt": " ".join(map(str, prompt))} for prompt, _ in rows])
        if options.smoke:
            # Continuous batching would otherwise take half of the machine's memory.
            settings["transformers_continuous_batching_config"] = {"max_memory_percent": 0.02, "max_batch_tokens": 256}
        args = ARGUMENTS[cls](**settings, num_generations=SAMPLES, max_completion_length=lengths[0][1])
        return cls(model, variety, args, data, None, tokenizer)
    data = Dataset.from_list([{"input_ids": p + c, "labels": [-100] * len(p) + c} for p, c in rows])
    # cuDNN's attention makes a plan for each new shape, so the lengths are rounded, as SFTTrainer's are.
    padding = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=options.pad_to_multiple_of)
    given = {CausalLMTrainer: {"loss": focal}, Trainer: {"data_collator": padding}}.get(cls, {})
    args = ARGUMENTS[cls](**settings, **({"max_length": None} if cls is SFTTrainer else {}))
    return cls(model, args, train_dataset=data, processing_class=tokenizer, **given)


class Clock(TrainerCallback):
    """Notes when each epoch ends, and forgets the first one's memory."""

    def __init__(self, device):
        self.device, self.times = device, [time.perf_counter()]

    def on_epoch_end(self, *args, **kwargs):
        if self.device == "cuda":
            torch.cuda.synchronize()
            if len(self.times) == 1:
                torch.cuda.reset_peak_memory_stats()
        self.times.append(time.perf_counter())


def measure(key, cls, settings, options):
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(CASES[key], cls, settings, options, folder)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock := Clock(options.device))
        trainer.train()
    # These show whether the contenders did the same work, and whether ours did it the intended way.
    logs = trainer.state.log_history[0]
    notes = [f"{name} {logs[name]:.3f}" for name in ("loss", "completions/mean_length") if name in logs]
    if hasattr(trainer, "fast_path_report"):
        notes += [f"{name} on" for name, status in trainer.fast_path_report().items() if status]
    start, warm, end = clock.times
    return Measurement(end - warm, peak_bytes(options.device), ", ".join(notes), warm - start)


def name_of(cls, settings):
    return ", ".join([cls.__name__, *(name if value is True else value for name, value in settings.items())])


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--attention", default="sdpa", help="every contender's attn_implementation")
    arguments.add_argument("--pad-to-multiple-of", type=int, default=64, help="for Trainer's collator")
    arguments.add_argument("--smoke", action="store_true", help="tiny shapes, to see that it runs; a CPU will do")
    options = arguments.parse_args()
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.device == "cpu" and not options.smoke:
        arguments.error("There is no CUDA GPU. --smoke runs without one.")

    print(torch.cuda.get_device_name() if options.device == "cuda" else "CPU", "with torch", torch.__version__)
    for key in options.cases:
        case = CASES[key]
        results = {name_of(*each): attempted(measure, key, *each, options) for each in case.contenders}
        title = f"{case.title}: {case.rows} rows, batch {case.batch} × {case.accumulation}. Target: {case.target}."
        report(f"A smoke run of {key}, whose figures mean nothing" if options.smoke else title, results)
        print()
        for name, result in results.items():
            if isinstance(result, Measurement):
                print(f"{name}: {result.result}", flush=True)


if __name__ == "__main__":
    main()
