"""Trains on the simulated device, and saves how far the weights moved and which lines waited."""

import sys
from collections import Counter
from contextlib import contextmanager

import torch

from accelerator import kernels, runs, simulated

ON_DEVICE = {"use_cpu": False, "dataloader_pin_memory": False}


def train(build):
    waits = Counter()

    @contextmanager
    def watching():
        with simulated.waits() as found:
            yield
        waits.update(found)

    trainer = build(ON_DEVICE)
    moved = runs.train_watched(trainer, watching)
    assert next(trainer.model.parameters()).device == simulated.DEVICE
    return moved, dict(waits)


if __name__ == "__main__":
    with kernels.standing_in(single_precision=True):
        assert runs.assert_as_each_row_alone("pairs", "sdpa", ON_DEVICE, 1e-4)["varlen_attention"]
        torch.save({name: train(build) for name, build in (runs.NEVER_WAIT | runs.WAIT).items()}, sys.argv[1])
