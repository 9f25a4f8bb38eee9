"""What the libraries repeat for every trainer, which takes longer than most tests' own work."""

import functools
import gc

import accelerate.utils.imports
import pytest

_is_installed = functools.cache(accelerate.utils.imports._is_package_available)


@pytest.fixture(autouse=True)
def without_overheads(monkeypatch):
    # Every `train()` runs the garbage collector, which would walk all that earlier tests have imported or cached.
    gc.collect()
    gc.freeze()
    # accelerate searches the path for DeepSpeed each time that it unwraps a model.
    monkeypatch.setattr(accelerate.utils.imports, "_is_package_available", _is_installed)
    # Each seeding notes pytest's deep stack, once for every kind of device that isn't in use.
    monkeypatch.setattr("traceback.format_stack", lambda *args, **kwargs: [])
