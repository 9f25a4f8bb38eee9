"""Small autoencoders as users write them, and a trainer for them."""

import torch
from torch import nn

from trainersmith import AutoencoderArguments, AutoencoderTrainer

import tiny


class Bare(nn.Module):
    """Returns only a reconstruction of 8×8 images."""

    def __init__(self, channels=1):
        super().__init__()
        torch.manual_seed(1)
        self.encoder = nn.Conv2d(channels, 2, 2, stride=2)
        self.decoder = nn.ConvTranspose2d(2, channels, 2, stride=2)

    def forward(self, x):
        return self.decoder(self.encoder(x))


class OwnLoss(Bare):
    def forward(self, pixel_values):
        logits = super().forward(pixel_values)
        kl = logits.square().mean()
        return {"loss": (logits - pixel_values).abs().mean() + kl, "logits": logits, "kl": kl}


class Sequences(nn.Module):
    """Mixes each position with the mean of the real ones, so that it needs the mask."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(3, 2), nn.Linear(2, 3)

    def forward(self, x, mask):
        hidden = self.encoder(x) * mask[..., None]
        return self.decoder(hidden + hidden.sum(1, keepdim=True) / mask.sum(1)[:, None, None])


def trainer_for(model, data=None, *, settings=None, **keywords):
    """`settings` go to `tiny.arguments`, and `data` is both the training and the evaluation set."""
    args = tiny.arguments(AutoencoderArguments, **{"per_device_eval_batch_size": 3} | (settings or {}))
    return AutoencoderTrainer(model, args, **{"train_dataset": data, "eval_dataset": data} | keywords)
