"""Sharpen an autoencoder of Fashion-MNIST with a discriminator.

Needs the data set's idx files: `apt install dataset-fashion-mnist`, or pass their folder as --data.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from transformers import set_seed

from trainersmith import AutoencoderArguments, AutoencoderTrainer
from trainersmith.losses import MSE, Adversarial
from trainersmith.models import Autoencoder, AutoencoderConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
output = Path("outputs/adversarial-autoencoder")


def read_images(split):
    with gzip.open(options.data / f"{split}-images-idx3-ubyte.gz") as file:
        return torch.tensor(np.frombuffer(file.read(), np.uint8, offset=16)).view(-1, 1, 28, 28) / 255


def patch_discriminator():
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(32, 1, 3),
    )


def train(name, loss):
    set_seed(options.seed)
    config = AutoencoderConfig(body="conv", hidden_sizes=(16, 32), latent_size=16, output_activation="sigmoid")
    args = AutoencoderArguments(
        output / name,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=500,
        max_steps=options.steps,
        learning_rate=3e-3,
        adam_beta1=0.5,
        adam_beta2=0.9,
        seed=options.seed,
        logging_steps=0.25,
        save_strategy="no",
    )
    trainer = AutoencoderTrainer(Autoencoder(config), args, train_dataset=read_images("train"), loss=loss)
    trainer.train()
    return trainer


def edge_energy(images):
    """The mean squared difference between neighbouring pixels, which blur lowers."""
    return images.diff(dim=2).square().mean() + images.diff(dim=3).square().mean()


set_seed(options.seed)
adversary = Adversarial(patch_discriminator(), start_step=options.steps // 4, adaptive_weight=True)
test_images = read_images("t10k")
lines, report = [test_images], [f"\n{len(test_images)} held-out images  edge energy, of the originals'   PSNR"]
for name, loss in {"mse": MSE(), "adversarial": MSE() + 0.5 * adversary}.items():
    lines.append(train(name, loss).reconstruct(test_images))
    psnr = -10 * (lines[-1] - test_images).square().mean().log10()
    report.append(f"{name:23}{edge_energy(lines[-1]) / edge_energy(test_images):30.0%}{psnr:7.2f}")

picture = torch.cat([torch.cat(list(images[:12, 0]), dim=1) for images in lines])
Image.fromarray((255 * picture).byte().numpy()).resize((3 * 12 * 28, 3 * 3 * 28), Image.NEAREST).save(
    output / "both.png"
)
print(*report, f"Originals, then both reconstructions: {output / 'both.png'}", sep="\n")
