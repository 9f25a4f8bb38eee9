"""Teach a frozen SmolLM2 to name the clothes in a picture: supervised first, then GRPO.

The pictures are Zalando's Fashion-MNIST (Xiao, Rasul and Vollgraf 2017, MIT licence). Install them with
`apt-get install dataset-fashion-mnist`, or pass a folder that holds the data set's four files.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from trainersmith import CustomGRPOConfig, EmbedsArguments, EmbedsGRPOTrainer, EmbedsTrainer

FOLDER = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")
LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["top", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]


def read(split, count):
    pixels, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{split}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for kind, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    pairs = zip(pixels.reshape(-1, 28, 28)[:count], labels[:count], strict=True)
    return [{"prompt": "Item:<embeds:picture> Name:", "picture": each, "name": NAMES[label]} for each, label in pairs]


def names_the_item(completions, name, **columns):
    return [float(completion.strip() == right) for completion, right in zip(completions, name, strict=True)]


set_seed(0)
training, held_out = read("train", 10_000), read("t10k", 1000)
tokenizer = AutoTokenizer.from_pretrained(LM)
lm = AutoModelForCausalLM.from_pretrained(LM, dtype="float32").requires_grad_(False)
encoder = nn.Sequential(
    *(nn.Conv2d(1, 16, 5, stride=2), nn.GELU(), nn.Conv2d(16, 32, 3, stride=2), nn.GELU(), nn.Flatten()),
    *(nn.LayerNorm(800), nn.Linear(800, lm.config.hidden_size)),
)

supervised = EmbedsTrainer(
    model=lm,
    prompt_encoder={"picture": encoder},
    args=EmbedsArguments(
        "outputs/pictures_to_text",
        max_steps=150,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=100,
        learning_rate=3e-3,
        logging_steps=20,
        save_strategy="no",
    ),
    train_dataset=[row | {"completion": f" {row['name']}"} for row in training],
    processing_class=tokenizer,
)


def accuracy(rows):
    return np.mean(names_the_item(supervised.generate(rows, max_new_tokens=3), [row["name"] for row in rows]))


supervised.train()
warm = accuracy(held_out)

EmbedsGRPOTrainer(
    model=supervised.model,
    reward_funcs=names_the_item,
    args=CustomGRPOConfig(
        "outputs/pictures_to_text",
        max_steps=30,
        per_device_train_batch_size=128,
        num_generations=8,
        max_completion_length=3,
        learning_rate=1e-4,
        activation_checkpointing=False,
        logging_steps=10,
        save_strategy="no",
    ),
    train_dataset=training,
    processing_class=tokenizer,
).train()

others = np.random.default_rng(0).permutation(held_out)
shuffled = [row | {"picture": other["picture"]} for row, other in zip(held_out, others, strict=True)]
print(f"Held-out accuracy: {warm:.3f} after supervised training, {accuracy(held_out):.3f} after GRPO")
print(f"With the pictures shuffled: {accuracy(shuffled):.3f}")
