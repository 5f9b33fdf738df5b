"""Supports that several families share."""

import math

from jaxml.models.model import Support
from jaxml.runtime.arrays import Array, get_namespace


def is_count(y: Array) -> Array:
    """Return whether each entry of `y` is a finite, non-negative integer."""
    # XLA's remainder is many times as slow as its floor.
    return (y >= 0) & (y < math.inf) & (y == get_namespace(y).floor(y))


COUNT_SUPPORT = Support(is_count, "y must be a whole number, 0 or more")
NONNEGATIVE_SUPPORT = Support(lambda y: y >= 0, "y must be 0 or more")
POSITIVE_SUPPORT = Support(lambda y: y > 0, "y must be above 0")
