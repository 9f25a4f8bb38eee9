import functools
import gc
import os
import random

import accelerate.utils.imports
import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

is_installed = functools.cache(accelerate.utils.imports._is_package_available)


@pytest.fixture(autouse=True)
def without_overheads(monkeypatch):
    """What the libraries repeat for every trainer takes longer than most tests' own work."""
    # Every `train()` runs the garbage collector, which would walk all that earlier tests have imported or cached.
    gc.collect()
    gc.freeze()
    # accelerate searches the path for DeepSpeed each time that it unwraps a model.
    monkeypatch.setattr(accelerate.utils.imports, "_is_package_available", is_installed)
    # Each seeding notes pytest's deep stack, once for every kind of device that isn't in use.
    monkeypatch.setattr("traceback.format_stack", lambda *args, **kwargs: [])
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, without_overheads):
    """Each test starts in its own folder, from the same seeds, with no accelerator state left by another."""
    monkeypatch.chdir(tmp_path)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
