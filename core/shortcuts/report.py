"""What each shortcut did when it was last tried."""

import logging
from typing import NamedTuple

from ..deferred.recipe import Recipe
from ..deferred.tensor import Ledger

logger = logging.getLogger(__name__)

PACKING, SHARED_PROMPT, LIGHT_HEAD, CACHED_DECODING = "packing", "shared_prompt", "light_head", "cached_decoding"
# This one is reported only with `fused_kernels`.
VARLEN = "varlen_attention"


class Shortcut(NamedTuple):
    """Whether a shortcut is on and, if it isn't, why. It is true if it is on."""

    on: bool
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.on


class Report(Ledger):
    """
    Attributes:
        vocabularies: The widths by which logits are told from other deferred tensors.
        bypassed: Whether a custom `autograd.Function` has read a deferred tensor, which costs more than it saves.
    """

    def __init__(self) -> None:
        super().__init__()
        unused = Shortcut(False, "nothing has needed it yet")
        self.shortcuts = dict.fromkeys((PACKING, SHARED_PROMPT, LIGHT_HEAD, CACHED_DECODING), unused)
        self.vocabularies: set[int] = set()
        self.bypassed = False
        self._said: set[str] = set()

    def note(self, name: str, reason: str | None = None) -> None:
        """Record that a shortcut was taken, or else the reason."""
        self.shortcuts[name] = Shortcut(reason is None, reason)
        if reason is not None:
            self.say(logging.INFO, f"The shortcut {name} is off, because {reason}.")

    def say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, message)

    def on_computed(self, recipe: Recipe, reason: str) -> None:
        if recipe.width in self.vocabularies:
            self.note(LIGHT_HEAD, f"the logits are computed in full: {reason}")

    def on_bypassed(self) -> None:
        self.bypassed = True
