"""Which weights of rows explain the losses of pairs of them.

A loss is a mean with the weights u and v for the rows a and b if
`(L(a, b) + L(b, a)) / 2 == (u * L(a, a) + v * L(b, b)) / (u + v)`. All four calls have the same shapes and random
draws, so that holds for a loss with noise too.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ...losses.term import Per
from .row_pairs import Pair
from .step import denominator

# The reduction that is found must fit this many times better than any other.
_MARGIN = 10
# How far a row's share of a pair's loss may be from that of the reduction.
_SHARE_ERROR = 0.01


class PairLosses(NamedTuple):
    rows: Pair
    alone: tuple[float, float]
    together: float
    within: float

    @property
    def differs(self) -> bool:
        return not math.isclose(*self.alone, rel_tol=self.within**2)

    def share(self, per: Per) -> float:
        """The first row's."""
        first, second = (float(denominator(per, row)) for row in self.rows)
        return round(first / (first + second), 6) if first + second else math.nan

    def error(self, per: Per) -> float:
        # A row that has no weight may have a loss of NaN.
        parts = zip((share := self.share(per), 1 - share), self.alone, strict=True)
        error = abs(sum(weight * loss for weight, loss in parts if weight) - self.together)
        return error if math.isfinite(error) else math.inf

    def fits(self, per: Per) -> bool:
        # An untrained model gives all rows nearly the same loss, so the error is measured by their difference too.
        size, spread = abs(self.together), abs(self.alone[0] - self.alone[1])
        allowed = self.within**1.5 * size + _SHARE_ERROR * (spread if math.isfinite(spread) else 0)
        return self.error(per) <= min(allowed, self.within * size)


def judged(pairs: Sequence[PairLosses], candidates: Mapping[str, Per]) -> str | None:
    """The name of the one candidate that gives every pair's loss."""
    if not pairs:
        return None
    by_shares: dict[str, str] = {}
    for name, per in candidates.items():
        by_shares.setdefault(str([each.share(per) for each in pairs]), name)
    errors = {name: max(each.error(candidates[name]) for each in pairs) for name in by_shares.values()}
    best, *others = sorted(errors, key=errors.__getitem__)
    # Rounding alone can make one of two equal candidates the nearer.
    rounding = torch.finfo(torch.float32).eps * max(abs(each.together) for each in pairs)
    is_clear = all(errors[name] > _MARGIN * max(errors[best], rounding) for name in others)
    return best if is_clear and all(each.fits(candidates[best]) for each in pairs) else "unknown"
