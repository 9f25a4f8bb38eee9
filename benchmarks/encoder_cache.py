"""The tagger of examples/encoder_decoder.py, epoch by epoch, with and without the encoder cache."""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from harness import isolated, parser, report, timed
from transformers import PrinterCallback, TrainerCallback

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from encoder_decoder import build


class EpochTimes(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.start = time.perf_counter()

    def on_epoch_end(self, args, state, control, **kwargs):
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)


def run(gigabytes, rows, device):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"output_dir": folder, "num_train_epochs": 2, "use_cpu": device == "cpu", "disable_tqdm": True}
        trainer = build(rows, encoder_cache_gb=gigabytes, **settings)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(epochs := EpochTimes())
        return timed(lambda: (trainer.train().training_loss, epochs.seconds), device)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--rows", type=int, default=320)
    options = arguments.parse_args()
    sizes = {"EncoderDecoderTrainer, encoder_cache_gb=1": 1.0, "EncoderDecoderTrainer, no cache": 0.0}
    runs = {name: isolated(run, size, options.rows, options.device) for name, size in sizes.items()}
    for epoch, title in enumerate(("First epoch", "Second epoch")):
        by_epoch = {name: replace(each, seconds=each.result[1][epoch]) for name, each in runs.items()}
        report(f"{title}: frozen RoBERTa and a small decoder, {options.rows} rows", by_epoch)
    print("\nMean training loss: " + " and ".join(f"{each.result[0]:.6f}" for each in runs.values()))
