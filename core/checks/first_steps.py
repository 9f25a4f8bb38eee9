"""Mistakes that show only once the model runs."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from torch import nn

from ...errors import ModelError
from .model import forbid_kept_graphs, names_with_graph
from .origin import raised_in

logger = logging.getLogger(__name__)

# A graph made by the first pass is met by the second.
_WATCHED_PASSES = 2
# Long enough for a sparsely routed expert, or a dropped layer, to get its turn.
_WATCHED_STEPS = 10


class FirstSteps:
    """Watches the start of a run for graphs kept between steps and for parameters that get no gradient."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._passes = self._steps = 0
        self._unused = [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Wrap the forward and backward of one batch."""
        self._passes += 1
        try:
            with forbid_kept_graphs(self._model) if self._passes <= _WATCHED_PASSES else nullcontext():
                yield
        except RuntimeError as error:
            # Searching the model before every pass would be slow, so after the first ones it waits for a failure.
            if type(error) is not RuntimeError or not raised_in(error, "torch.autograd.graph"):
                raise
            if not (suspects := names_with_graph(self._model)):
                raise
            raise ModelError(
                f"The backward pass failed: {error}\nThese attributes of the model hold a graph: {abridged(suspects)}. "
                "If a later step uses one again, store it with .detach()."
            ) from error

    def note_gradients(self) -> None:
        """Call after a step's last backward pass, while its gradients are there."""
        if not self._unused:
            return
        waiting = {name for name, p in self._model.named_parameters() if p.requires_grad and p.grad is None}
        self._unused = [name for name in self._unused if name in waiting]
        self._steps += 1
        if self._steps == _WATCHED_STEPS:
            self.report()

    def report(self) -> None:
        """Warn, once, of the parameters that have had no gradient so far."""
        if self._steps and self._unused:
            logger.warning(
                f"These trainable parameters got no gradient in the first {self._steps} step(s): "
                f"{abridged(self._unused)}. If they should train, look for torch.no_grad() or .detach() between them "
                "and the loss. If not, freeze them with requires_grad_(False)."
            )
        self._unused = []


def abridged(names: Sequence[str], limit: int = 8) -> str:
    """The first few of `names`, for a message."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
