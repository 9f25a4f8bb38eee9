"""The picture of a time series' anomaly scores."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...collators.autoencoder_table import cell_text
from .time_order import read_times

logger = logging.getLogger(__name__)

PLOT_NAME = "scores.png"

_MOST_PANELS = 8


def plot_scores(found: pd.DataFrame, table: Any, threshold: float | None, settings: Any) -> None:
    """A panel for each series, or where they are many, for those with the highest scores.

    Args:
        found: What `detect_anomalies` gives.
        table: The rows that it is about, as a `datasets.Dataset`.
    """
    from matplotlib.figure import Figure

    def cells(name: str) -> Any:
        return table.with_format("pandas", [name])[:][name]

    time, series = settings.time_column, settings.series_column
    points = found.reset_index(drop=True)[["score"]].assign(
        flagged=found["is_anomaly"].to_numpy(bool, na_value=False) if "is_anomaly" in found else False,
        time=np.arange(len(found)) if time is None else read_times(cells(time)),
        series="" if series is None else cells(series).map(cell_text),
    )
    if points.time.dtype.kind == "m":
        points["time"] += pd.Timestamp(0)  # matplotlib draws no bare time of day.
    names = points.groupby("series").score.max().nlargest(_MOST_PANELS).index.sort_values()
    figure = Figure(figsize=(10, 1 + 1.8 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), squeeze=False, sharey=True)[:, 0]
    for name, axes in zip(names, panels, strict=True):
        own = points[points.series == name].sort_values("time", kind="stable")
        axes.plot(own.time, own.score, linewidth=0.8, label="score")
        if threshold is not None:
            axes.axhline(threshold, color="C7", linestyle="--", linewidth=0.8, label="threshold")
            axes.plot(own.time[own.flagged], own.score[own.flagged], ".", color="C3", markersize=3, label="flagged")
        axes.set_yscale("log" if (points.score > 0).any() else "linear")
        axes.set_title(f"{name:.80}", loc="left", parse_math=False, usetex=False)
    panels[0].legend(loc="upper left", ncols=3)
    panels[-1].set_xlabel(time or "row", parse_math=False, usetex=False)
    file = Path(settings.output_dir, PLOT_NAME)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, dpi=110)
    except OSError as error:
        # A model may well be in a folder that can't be written, which must not cost the user the scores.
        logger.warning(f"The plot of the scores wasn't saved: {error}. Set `output_dir` to another folder.")
