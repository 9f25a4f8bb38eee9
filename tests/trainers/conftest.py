import functools

import accelerate.utils.imports
import pytest

is_package_available = functools.cache(accelerate.utils.imports._is_package_available)


@pytest.fixture(autouse=True)
def without_repeated_disk_work(monkeypatch):
    """These models train in less time than it takes to flush a checkpoint, or to look for DeepSpeed at every step."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr(accelerate.utils.imports, "_is_package_available", is_package_available)
