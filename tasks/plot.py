"""The picture of a run's losses."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

PLOT_NAME = "losses.png"

History = Sequence[Mapping[str, Any]]


def curves(history: History) -> dict[str, dict[str, list[tuple[int, float]]]]:
    """The logged `(step, value)` points of the loss, each of its terms and the reward, in training and evaluation."""
    found: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for entry in history:
        for key, value in entry.items():
            if (key.endswith("_loss") or key in ("loss", "reward", "eval_reward")) and key != "train_loss":
                split = "evaluation" if key.startswith("eval_") else "training"
                found.setdefault(key.removeprefix("eval_"), {}).setdefault(split, []).append((entry["step"], value))
    if "training" not in found.get("loss", {}):
        # The run was shorter than `logging_steps`, and only its mean is known.
        points = [(entry["step"], entry["train_loss"]) for entry in history if "train_loss" in entry]
        found.setdefault("loss", {})["training"] = points
    return found


def plot_losses(history: History, output_dir: Path) -> None:
    """A panel for each term, since their scales differ."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    panels = curves(history)
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
    for position, (name, splits) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        for split, points in splits.items():
            marker = "o" if len(points) < 30 else None
            steps, values = [step for step, _ in points], [value for _, value in points]
            axes.plot(steps, values, marker=marker, markersize=4, label=split, color=f"C{int(split != 'training')}")
        axes.set_title(name, parse_math=False, usetex=False)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(output_dir / PLOT_NAME, dpi=110)
