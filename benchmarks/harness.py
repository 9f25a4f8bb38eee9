"""What the benchmarks share: one fresh process for each contender, and a table of ratios.

A script defines module-level functions that build a job and return `timed(job, device)`. It passes each to
`isolated`, so that no contender inherits another's memory or warm caches, and prints the results with `report`.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Measurement:
    seconds: float
    peak_bytes: int
    result: Any = None
    warm_up_seconds: float | None = None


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


def attempted(function: Callable[..., Measurement], *args: Any) -> Measurement | str:
    """What `isolated` gives, or why the contender didn't run."""
    try:
        return isolated(function, *args)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def report(title: str, results: Mapping[str, Measurement | str]) -> None:
    """Print a Markdown table. The first entry that ran is ours, and the ratios compare it with each of the others."""
    ran = {name: each for name, each in results.items() if isinstance(each, Measurement)}
    ours, has_warm_up = next(iter(ran.values()), None), any(each.warm_up_seconds for each in ran.values())
    columns = ["Warm-up"] * has_warm_up + ["Seconds", "Peak GB", "Our speed", "Our memory"]
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name, other in ran.items():
        ratios = f"{other.seconds / ours.seconds:.2f}× | {ours.peak_bytes / other.peak_bytes:.2f}"
        cells = f"{other.seconds:.1f} | {other.peak_bytes / 1e9:.1f} | {' | ' if other is ours else ratios}"
        warm_up = f"{other.warm_up_seconds:.1f} | " if has_warm_up else ""
        print(f"| {name} | {warm_up}{cells} |", flush=True)
    for name in results:
        if name not in ran:
            print(f"\n{name} didn't run. {results[name]}", flush=True)
