"""Values that upstream reads as attributes, and offers no way to pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def temporarily(target: object, **attributes: Any) -> Iterator[None]:
    """Give `target` these instance attributes for the length of a block."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
