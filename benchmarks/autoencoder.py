"""AutoencoderTrainer beside Trainer and a plain PyTorch loop: speed, evaluation memory, and the ELBO reached.

Needs Fashion-MNIST's four idx files: `apt install dataset-fashion-mnist`, or pass their folder as --data.
"""

import gzip
import io
import tempfile
from pathlib import Path

import datasets
import numpy as np
import torch
import torch.nn.functional as F
from harness import isolated, parser, peak_bytes, report, timed
from PIL import Image
from torch import nn
from transformers import PrinterCallback, Trainer, TrainingArguments

from trainersmith import AutoencoderTrainer
from trainersmith.losses import BCE, KL

BATCH = 128


class VAE(nn.Module):
    """784-400-20. Every contender trains this module."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 40))
        self.decoder = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784), nn.Unflatten(1, (1, 28, 28)))

    def forward(self, pixel_values):
        mean, logvar = self.encoder(pixel_values).chunk(2, dim=1)
        latent = mean + (0.5 * logvar).exp() * torch.randn_like(mean)
        return {"logits": self.decoder(latent), "mean": mean, "logvar": logvar}


class VAEWithLoss(VAE):
    def forward(self, pixel_values):
        outputs = super().forward(pixel_values)
        bce = F.binary_cross_entropy_with_logits(outputs["logits"], pixel_values, reduction="sum")
        kl = 0.5 * (outputs["mean"].square() + outputs["logvar"].exp() - 1 - outputs["logvar"]).sum()
        return {"loss": (bce + kl) / len(pixel_values)}


def read_images(options, split, count=None):
    with gzip.open(options.data / f"{split}-images-idx3-ubyte.gz") as file:
        return np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 28, 28)[:count].copy()


def image_column(images):
    def png(pixels):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        return {"bytes": file.getvalue(), "path": None}

    features = datasets.Features(image=datasets.Image())
    return datasets.Dataset.from_dict({"image": [png(pixels) for pixels in images]}, features=features)


def decoded(images, device):
    return torch.from_numpy(images).to(device)[:, None] / 255


def build(trainer_class, model, options, settings, **keywords):
    arguments = TrainingArguments(
        options.output, save_strategy="no", disable_tqdm=True, use_cpu=options.device == "cpu", **settings
    )
    trainer = trainer_class(model, arguments, **keywords)
    trainer.remove_callback(PrinterCallback)
    return trainer


def plain_loop(model, images, optimizer, epochs, clip):
    for _ in range(epochs):
        for rows in torch.randperm(len(images), device=images.device).split(BATCH):
            model(images[rows])["loss"].backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


# ---- Speed ----


def schedule(options):
    return {"per_device_train_batch_size": BATCH, "num_train_epochs": options.epochs, "learning_rate": 1e-3}


def speed_of_ours(options):
    rows = image_column(read_images(options, "train", options.images))
    trainer = build(AutoencoderTrainer, VAE(), options, schedule(options), train_dataset=rows, loss=BCE() + KL())
    return timed(lambda: trainer.train().training_loss, options.device)


def speed_of_trainer(options):
    def to_tensors(batch):
        return {"pixel_values": decoded(np.stack([np.asarray(image) for image in batch["image"]]), "cpu")}

    rows = image_column(read_images(options, "train", options.images)).with_transform(to_tensors)
    settings = schedule(options) | {"remove_unused_columns": False}
    trainer = build(Trainer, VAEWithLoss(), options, settings, train_dataset=rows)
    return timed(lambda: trainer.train().training_loss, options.device)


def speed_of_loop(options):
    images, model = decoded(read_images(options, "train", options.images), options.device), VAEWithLoss()
    # The trainers' default optimizer.
    optimizer = torch.optim.AdamW(model.to(options.device).parameters(), lr=1e-3, weight_decay=0.0, fused=True)
    return timed(lambda: plain_loop(model, images, optimizer, options.epochs, clip=True), options.device)


def speed(options):
    contenders = {
        "`AutoencoderTrainer`, decoding included": speed_of_ours,
        "`Trainer` with `with_transform`": speed_of_trainer,
        "Plain loop on decoded tensors": speed_of_loop,
    }
    title = f"784-400-20 VAE, {options.images:,} PNGs in an `Image` column, batch {BATCH}, {options.epochs} epochs"
    report(title, {name: isolated(contender, options) for name, contender in contenders.items()})


# ---- Memory ----


class RandomImages(torch.utils.data.Dataset):
    """Made on demand, so that the data set itself takes no memory."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"pixel_values": torch.rand(3, 256, 256, generator=torch.Generator().manual_seed(index))}


class ConvAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.ConvTranspose2d(8, 3, 4, stride=4))

    def forward(self, pixel_values):
        logits = self.body(pixel_values)
        return {"loss": F.mse_loss(logits, pixel_values), "logits": logits}


def evaluation_memory(options, ours, count):
    """The process's peak before and after `evaluate`, in MiB."""
    import torchmetrics.functional.image  # noqa: F401  # loaded in both, so that it counts as neither's growth

    if ours:
        trainer = build(AutoencoderTrainer, ConvAutoencoder(), options, {})
    else:
        settings = {"label_names": ["pixel_values"]}
        keywords = {"compute_metrics": lambda p: {"mse": np.square(p.predictions - p.label_ids).mean()}}
        trainer = build(Trainer, ConvAutoencoder(), options, settings, **keywords)
    before = peak_bytes(options.device)
    assert "eval_mse" in trainer.evaluate(RandomImages(count))
    return before / 2**20, peak_bytes(options.device) / 2**20


def memory(options):
    print("\n`evaluate` with metrics on 3×256×256 images: MSE for `Trainer`, and ours with PSNR and SSIM too\n")
    print("| | Images | Peak MiB | Growth MiB | Peak against the fewest images |\n|---|---|---|---|---|")
    for name, ours, factors in (("`AutoencoderTrainer`", True, (1, 10)), ("`Trainer`", False, (1, 2, 4))):
        peaks = []
        for count in (factor * options.eval_images for factor in factors):
            before, peak = isolated(evaluation_memory, options, ours, count)
            peaks.append(peak)
            print(f"| {name} | {count:,} | {peak:,.0f} | {peak - before:,.0f} | {peak / peaks[0]:.2f}× |", flush=True)


# ---- The ELBO ----


def elbo_of_ours(options):
    torch.manual_seed(0)
    settings = schedule(options) | {"lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    settings |= {"per_device_eval_batch_size": 500}
    rows = image_column(read_images(options, "train", 2 * options.images))
    trainer = build(AutoencoderTrainer, VAE(), options, settings, train_dataset=rows, loss=BCE() + KL())
    trainer.train()
    return trainer.evaluate(read_images(options, "t10k"))["eval_negative_elbo"]


def elbo_of_loop(options):
    torch.manual_seed(0)
    model = VAEWithLoss().to(options.device)
    images = decoded(read_images(options, "train", 2 * options.images), options.device)
    plain_loop(model, images, torch.optim.Adam(model.parameters(), lr=1e-3, fused=True), options.epochs, clip=False)
    with torch.no_grad():
        return model(decoded(read_images(options, "t10k"), options.device))["loss"].item()


def elbo(options):
    print(f"\nThe same VAE on {2 * options.images:,} images, Adam at a constant 1e-3, {options.epochs} epochs\n")
    print("| | Test negative ELBO |\n|---|---|")
    for name, contender in (("`AutoencoderTrainer`", elbo_of_ours), ("Plain loop", elbo_of_loop)):
        print(f"| {name} | {isolated(contender, options):.1f} |", flush=True)


if __name__ == "__main__":
    parts = {"speed": speed, "memory": memory, "elbo": elbo}
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=parts)
    arguments.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    arguments.add_argument("--images", type=int, default=30_000, help="for speed; the ELBO trains on twice as many")
    arguments.add_argument("--epochs", type=int, default=10)
    arguments.add_argument("--eval-images", type=int, default=200, help="the fewest images for memory")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as options.output:
        for name, part in parts.items():
            if options.only in (None, name):
                part(options)
