"""Element-wise distances between a reconstruction and its target."""

import logging
import math
from abc import abstractmethod
from typing import Any, Literal, TypeAlias

import torch.nn.functional as F
from torch import Tensor

from ..errors import LossError, SettingError
from .autoencoding import (
    DECODING,
    TARGET_MASK,
    declared_reconstruction,
    find,
    logits_of,
    mask_for,
    reconstruction_and_target,
    reduced,
    row_sums,
    with_target,
)
from .base import Batch, Loss
from .term import Term

logger = logging.getLogger(__name__)

Reduction: TypeAlias = Literal["mean", "sum"]
Likelihood: TypeAlias = Literal["bernoulli", "gaussian"]


def checked_reduction(reduction: Reduction) -> Reduction:
    if reduction not in ("mean", "sum"):
        raise SettingError(f"reduction={reduction!r} is unknown. Use 'mean' (over elements) or 'sum' (in an example).")
    return reduction


class ElementwiseLoss(Loss):
    """A loss with one value for each element of the target."""

    _name: str

    def __init__(self, reduction: Reduction = "mean") -> None:
        self.reduction = checked_reduction(reduction)

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        values = self._elements(outputs, batch)
        return {self._name: reduced(values, batch, self.reduction)}

    @abstractmethod
    def _elements(self, outputs: Any, batch: Batch) -> Tensor: ...


class MSE(ElementwiseLoss):
    """Squared error.

    Args:
        reduction: `"mean"` over all elements, or `"sum"` within each example.
    """

    _name = "mse"

    def _elements(self, outputs: Any, batch: Batch) -> Tensor:
        return F.mse_loss(*reconstruction_and_target(outputs, batch), reduction="none")


class L1(ElementwiseLoss):
    """Absolute error.

    Args:
        reduction: `"mean"` over all elements, or `"sum"` within each example.
    """

    _name = "l1"

    def _elements(self, outputs: Any, batch: Batch) -> Tensor:
        return F.l1_loss(*reconstruction_and_target(outputs, batch), reduction="none")


class Huber(ElementwiseLoss):
    """Half the squared error up to `delta`, and linear beyond (Huber, 1964).

    Args:
        delta: The error at which the loss turns linear.
        reduction: `"mean"` over all elements, or `"sum"` within each example.
    """

    _name = "huber"

    def __init__(self, delta: float = 1.0, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        if delta <= 0:
            raise SettingError(f"Huber's delta must be positive, not {delta}.")
        self.delta = delta

    def _elements(self, outputs: Any, batch: Batch) -> Tensor:
        return F.huber_loss(*reconstruction_and_target(outputs, batch), reduction="none", delta=self.delta)


class BCE(ElementwiseLoss):
    """Binary cross-entropy, for targets in [0, 1]. `BCE() + KL()` is the negative ELBO.

    Args:
        from_logits: Whether a bare output, or one named `logits`, comes before the sigmoid. A model that returns only
            a `reconstruction` is taken to give probabilities.
        reduction: `"sum"` within each example, or `"mean"` over all elements.
    """

    _name = "bce"

    def __init__(self, from_logits: bool = True, reduction: Reduction = "sum") -> None:
        super().__init__(reduction)
        self.from_logits = from_logits
        self._checked = False

    def _elements(self, outputs: Any, batch: Batch) -> Tensor:
        logits = logits_of(outputs) if self.from_logits else None
        prediction, target = with_target(declared_reconstruction(outputs) if logits is None else logits, batch)
        # Reading a range waits for the device, so only the first batch pays for it.
        if not self._checked:
            # A table was scaled to the range of its training rows, which other rows may leave.
            if TARGET_MASK not in batch or target.ndim != 2:
                _check_unit_range(target, "the target", "Scale the data, or use MSE().")
            if logits is None:
                _check_unit_range(prediction, "the reconstruction", "Return logits, bare or under 'logits'.")
            elif DECODING in batch and not batch[DECODING].activation and find(outputs, "reconstruction") is None:
                logger.warning(
                    "BCE takes the output as logits, but the trainer can't see that inside a function or method, so "
                    "metrics and pictures will lack the sigmoid. Set output_activation='sigmoid'."
                )
            self._checked = True
        return _cross_entropy(prediction, target, from_logits=logits is not None)


def _cross_entropy(prediction: Tensor, target: Tensor, from_logits: bool) -> Tensor:
    if from_logits:
        return F.binary_cross_entropy_with_logits(prediction, target, reduction="none")
    # `F.binary_cross_entropy` refuses autocast, and raises on a NaN that the trainer would otherwise skip.
    return -(target * prediction.clamp_min(1e-12).log() + (1 - target) * (1 - prediction).clamp_min(1e-12).log())


def _check_unit_range(values: Tensor, what: str, fix: str) -> None:
    low, high = (bound.item() for bound in values.detach().aminmax())
    if low < -1e-5 or high > 1 + 1e-5:
        raise LossError(f"BCE needs {what} in [0, 1], but it runs from {low:.3g} to {high:.3g}. {fix}")


def negative_log_likelihood(outputs: Any, batch: Batch, likelihood: Likelihood, from_logits: bool = True) -> Tensor:
    """-log p(target | outputs) for each example. The Gaussian has variance ½, as a summed squared error implies."""
    if likelihood == "gaussian":
        values = F.mse_loss(*reconstruction_and_target(outputs, batch), reduction="none") + math.log(math.pi) / 2
    else:
        logits = logits_of(outputs) if from_logits else None
        prediction = declared_reconstruction(outputs) if logits is None else logits
        values = _cross_entropy(*with_target(prediction, batch), from_logits=logits is not None)
    return row_sums(values, mask_for(values, batch))
