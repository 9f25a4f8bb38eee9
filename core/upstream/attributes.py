"""Values that upstream offers no way to pass or to get: attributes that it reads, and its local variables."""

import sys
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


class FrameOfReader(dict[str, Any]):
    """A micro-batch that notes the frame which first reads it.

    TRL keeps its loss for each token in a local variable. Reading that is the one way to get it for every `loss_type`
    without a copy of TRL's formulas.
    """

    def __getitem__(self, name: str) -> Any:
        vars(self).setdefault("frame", sys._getframe(1))
        return super().__getitem__(name)
