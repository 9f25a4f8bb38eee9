"""What is known in one run of how a model's own loss combines rows."""

from collections.abc import Sequence

from accelerate.utils import gather_object
from torch import Tensor, nn

from ...errors import SettingError
from ...losses.base import Batch
from ...losses.term import Per
from ..devices import on_host
from ..model.forward import own_module
from .reduction_probe import Finding, Probe
from .step import next_tokens, weights_of

REDUCTIONS: dict[str, Per] = {"token": "token", "next_token": next_tokens, "example": "example", "sum": "example"}


class OwnReduction:
    """
    Args:
        setting: The user's word, which is taken as it is: one of `REDUCTIONS`, or the column of a weighted mean.
    """

    def __init__(self, setting: str | None) -> None:
        self._setting, self.is_learnt = setting, False
        self._found = Finding() if setting is None else Finding(setting, REDUCTIONS.get(setting, setting))

    @property
    def per(self) -> Per | None:
        """What the loss is a mean over, if that is known."""
        return self._found.per

    @property
    def is_sum(self) -> bool:
        return self._found.name == "sum"

    @property
    def lacked_a_loss(self) -> bool:
        """Whether the probe got none, which is worth another try once a real batch has had one."""
        return self._found.name == "no loss"

    def learn(self, probe: Probe) -> None:
        """Every process must call this together."""
        if self._setting not in (None, *REDUCTIONS, *probe.batches[0]):
            raise SettingError(
                f"loss_reduction is {self._setting!r}, but must be one of {tuple(REDUCTIONS)} or a column of the "
                f"batch: {', '.join(map(repr, probe.batches[0]))}."
            )
        self._found = probe.finding() if self._setting is None else self._found
        self.is_learnt = self._found.name is not None

    def require_known(self, model: nn.Module, batches: Sequence[Batch]) -> None:
        """For a training step of several batches, whose gradient depends on the answer. Every process must call it."""
        if self._found.name == "unknown" or not all(_are_even(per, batches) for per in self._found.mixture):
            name = type(own_module(model)).__name__
            raise SettingError(
                f"The step is split over several batches, but the loss of {name} isn't seen to be one mean over "
                "labels, a mask or examples, or a sum, so their shares are unknown. For the exact gradient, return its "
                "unreduced values from loss= or loss_terms, or a StepTerm if it compares rows. Or set loss_reduction "
                f"to the column that weighs its mean, or to the nearest of {tuple(REDUCTIONS)}."
            )


def _are_even(per: Per, batches: Sequence[Batch]) -> bool:
    """Whether all rows weigh the same, on all processes."""
    on_cpu = ({name: on_host(each) for name, each in batch.items() if isinstance(each, Tensor)} for batch in batches)
    weights = (weights_of(per, batch) for batch in on_cpu)
    totals = [total for each in weights for total in each.reshape(len(each), -1).sum(1).tolist()]
    return len(set(gather_object(totals))) <= 1
