"""Kill a training run at random moments, most of them during a save, and check that every resume is exact.

Each trial starts a run, sends it SIGKILL, and resumes it in a new process with `resume_from_checkpoint=True`. It
passes if the final weights equal the uninterrupted run's bit for bit. The stock `Trainer` goes through the same.
"""

import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import harness
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from trainersmith import LossTrainer

STEPS, SAVE_STEPS = 12, 2
SHARE_DURING_SAVES = 0.8
# The children are forked, so that none pays for the imports. This process therefore never touches the device.
PROCESSES = multiprocessing.get_context("fork")


def train(trainer_class: type[Trainer], folder: Path, device: str, resume: bool, events: Connection) -> None:
    """The child: a GPT-2 of 3 million parameters with dropout and a warm-up, which keeps one checkpoint."""

    class Announcing(trainer_class):
        def _save_checkpoint(self, *args: Any) -> None:
            events.send(("save", time.monotonic()))
            super()._save_checkpoint(*args)
            events.send(("saved", time.monotonic()))

    sys.stdout = sys.stderr = (folder / "log.txt").open("a")
    os.dup2(sys.stderr.fileno(), 2)
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=8192, n_embd=192, n_layer=3, n_head=4, n_positions=16, bos_token_id=0, eos_token_id=0
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(config.vocab_size, (20, 16))]
    args = TrainingArguments(
        folder / "run",
        max_steps=STEPS,
        warmup_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=SAVE_STEPS,
        save_total_limit=1,
        use_cpu=device == "cpu",
        full_determinism=device != "cpu",
        disable_tqdm=True,
    )
    trainer = Announcing(GPT2LMHeadModel(config), args, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    weights = b"".join(value.cpu().numpy().tobytes() for value in trainer.model.state_dict().values())
    (folder / "weights").write_bytes(weights)


def start(trainer_class: type[Trainer], folder: Path, device: str, resume: bool = False) -> tuple[Any, Connection]:
    events, sender = PROCESSES.Pipe(duplex=False)
    child = PROCESSES.Process(target=train, args=(trainer_class, folder, device, resume, sender))
    child.start()
    sender.close()
    return child, events


def remaining(events: Connection) -> list[tuple[str, float]]:
    """What the child announces from now until it ends."""
    received = []
    while True:
        try:
            received.append(events.recv())
        except EOFError:
            return received


def trials(trainer_class: type[Trainer], kills: int, device: str) -> Counter[str]:
    with tempfile.TemporaryDirectory() as name:
        child, events = start(trainer_class, Path(name), device)
        times = [moment for _, moment in remaining(events)]
        child.join()
        if child.exitcode:
            raise SystemExit((Path(name) / "log.txt").read_text())
        expected = (Path(name) / "weights").read_bytes()
    # Events alternate, so the gaps after the even ones are saves, and the others are training.
    gaps = [min(times[i + 1] - times[i] for i in range(2 + parity, len(times) - 1, 2)) for parity in (0, 1)]

    generator, counts = random.Random(0), Counter[str]()
    for trial in range(kills):
        with tempfile.TemporaryDirectory() as name:
            child, events = start(trainer_class, Path(name), device)
            # From the second save on, so that there is always something to resume.
            parity = int(generator.random() > SHARE_DURING_SAVES)
            seen = [events.recv() for _ in range(2 * generator.randrange(1, STEPS // SAVE_STEPS - parity) + parity + 1)]
            time.sleep(generator.uniform(0, gaps[parity]))
            child.kill()
            child.join()
            counts["during a save"] += (seen + remaining(events))[-1][0] == "save"

            child, events = start(trainer_class, Path(name), device, resume=True)
            child.join()
            if child.exitcode:
                counts["crashed"] += 1
            else:
                counts["exact" if (Path(name) / "weights").read_bytes() == expected else "other weights"] += 1
        print(f"{trainer_class.__name__}: {trial + 1}/{kills} {dict(counts)}", file=sys.stderr)
    return counts


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--kills", type=int, default=50)
    options = parser.parse_args()
    results = {cls.__name__: trials(cls, options.kills, options.device) for cls in (LossTrainer, Trainer)}

    print("\n| | Kills | During a save | Resumed exactly | Crashed | Ended with other weights |")
    print("|---|---|---|---|---|---|")
    for name, counts in results.items():
        cells = " | ".join(str(counts[key]) for key in ("during a save", "exact", "crashed", "other weights"))
        print(f"| {name} | {options.kills} | {cells} |")
    if results["LossTrainer"]["exact"] != options.kills:
        raise SystemExit("Not every resume was exact.")


if __name__ == "__main__":
    main()
