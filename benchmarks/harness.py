"""What the benchmarks share: one fresh process for each contender, and a table of ratios.

A script defines module-level functions that build a job and return `timed(job, device)`. It passes each to
`isolated`, so that no contender inherits another's memory or warm caches, and prints the results with `report`.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Measurement:
    seconds: float
    peak_bytes: int
    result: Any = None


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return arguments


def peak_bytes(device: str) -> int:
    """The most that this process has held: resident memory on a CPU, allocated tensors on a GPU."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def timed(job: Callable[[], Any], device: str) -> Measurement:
    """Run `job`. What it returns must be picklable."""
    start = time.perf_counter()
    result = job()
    if device == "cuda":
        torch.cuda.synchronize()
    return Measurement(time.perf_counter() - start, peak_bytes(device), result)


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def report(title: str, measurements: dict[str, Measurement]) -> None:
    """Print a Markdown table. The first entry is ours, and the ratios compare it with each of the others."""
    ours = next(iter(measurements.values()))
    print(f"\n{title}\n\n| | Seconds | Peak GB | Our speed | Our memory |\n|---|---|---|---|---|")
    for name, other in measurements.items():
        ratios = f"{other.seconds / ours.seconds:.2f}× | {ours.peak_bytes / other.peak_bytes:.2f}"
        cells = f"{other.seconds:.1f} | {other.peak_bytes / 1e9:.1f} | {' | ' if other is ours else ratios}"
        print(f"| {name} | {cells} |", flush=True)
