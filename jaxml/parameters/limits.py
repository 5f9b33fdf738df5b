"""`interval`, and the constraint for limits that are infinite or differ between entries."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxml.data.columns import convert_to_numeric
from jaxml.data.containers import get_axis_labels
from jaxml.parameters.constraints import Constraint, Interval, Parameter, Positive
from jaxml.parameters.logistic import compute_sigmoid_pair
from jaxml.runtime.arrays import Array, Shape, get_namespace
from jaxml.runtime.fingerprint import Fingerprinted


class _FiniteLimits(NamedTuple):
    """Limits with 0 in place of each infinity, and the masks of those that are finite."""

    low: Array
    high: Array
    has_low: Array
    has_high: Array


@dataclass(frozen=True)
class Limits(Constraint, Fingerprinted):
    """Numbers between limits that broadcast against them, and that may be infinite.

    Each entry increases with its unconstrained value u:

    | Finite limits | Value |
    |---|---|
    | Both | That of `Interval` |
    | `low` | low + exp(u) |
    | `high` | high - exp(-u) |
    | Neither | u |

    Attributes:
        flat_low: The flattened lower limits. A tuple keeps the constraint hashable.
        flat_high: The flattened upper limits.
        shape: The shape of both limits.
    """

    flat_low: tuple[float, ...]
    flat_high: tuple[float, ...]
    shape: Shape
    is_bounded = True

    def __str__(self) -> str:
        low, high = (_format_limit(limit) for limit in (self.low, self.high))
        if np.isinf(self.high).all():
            return f"greater than {low}"
        if np.isinf(self.low).all():
            return f"less than {high}"
        return f"strictly between {low} and {high}"

    @functools.cached_property
    def low(self) -> Array:
        return np.reshape(self.flat_low, self.shape)

    @functools.cached_property
    def high(self) -> Array:
        return np.reshape(self.flat_high, self.shape)

    def get_fingerprint_parts(self) -> Any:
        """Return array limits as arrays, so that the disk cache stores no program with them."""
        return (self.low, self.high) if self.shape else (self.flat_low, self.flat_high)

    def to_constrained(self, unconstrained: Array) -> Array:
        xp = get_namespace(unconstrained)
        low, high, has_low, has_high = self._get_finite_limits(unconstrained)
        p, q = compute_sigmoid_pair(unconstrained)
        distance = self._compute_one_sided_distance(unconstrained)
        if_low = xp.where(has_high, q * low + p * high, low + distance)
        return xp.where(has_low, if_low, xp.where(has_high, high - distance, unconstrained))

    def to_unconstrained(self, value: Array) -> Array:
        xp = get_namespace(value)
        low, high, has_low, has_high = self._get_finite_limits(value)
        log_above_low = xp.log(xp.where(has_low, value - low, 1))
        log_below_high = xp.log(xp.where(has_high, high - value, 1))
        return xp.where(has_low | has_high, log_above_low - log_below_high, value)

    def compute_derivative(self, unconstrained: Array) -> Array:
        low, high, has_low, has_high = self._get_finite_limits(unconstrained)
        p, q = compute_sigmoid_pair(unconstrained)
        distance = self._compute_one_sided_distance(unconstrained)
        return np.where(has_low & has_high, (high - low) * p * q, distance)

    def get_log_scale_mask(self, unconstrained_shape: Shape) -> Array:
        return np.broadcast_to(np.isfinite(self.low) | np.isfinite(self.high), unconstrained_shape)

    def select_entries(self, shape: Shape, flat_index: int | slice) -> Constraint:
        if not self.shape:
            return self
        low = np.broadcast_to(self.low, shape).flat[flat_index]
        high = np.broadcast_to(self.high, shape).flat[flat_index]
        return _create_constraint(low, high)

    def check_shape(self, name: str, shape: Shape) -> None:
        trailing_shape = shape[max(0, len(shape) - len(self.shape)) :]
        pairs = zip(self.shape, trailing_shape, strict=False)
        if len(self.shape) > len(shape) or any(size not in (1, length) for size, length in pairs):
            raise ValueError(
                f"the limits of {name} have the shape {self.shape}, which does not broadcast to "
                f"its shape {shape}. All members of a batch share the limits"
            )

    def _get_finite_limits(self, operand: Array) -> _FiniteLimits:
        """Return the limits in the precision of `operand`, which they must not promote."""
        dtype = np.float32 if getattr(operand, "dtype", None) == np.float32 else np.float64
        has_low = np.isfinite(self.low)
        has_high = np.isfinite(self.high)
        low = np.where(has_low, self.low, 0).astype(dtype)
        high = np.where(has_high, self.high, 0).astype(dtype)
        return _FiniteLimits(low, high, has_low, has_high)

    def _compute_one_sided_distance(self, unconstrained: Array) -> Array:
        """Return the distance from the only finite limit, or 1, which cannot overflow."""
        xp = get_namespace(unconstrained)
        has_low = np.isfinite(self.low)
        exponent = xp.where(has_low, unconstrained, -unconstrained)
        return xp.exp(xp.where(has_low != np.isfinite(self.high), exponent, 0))


def interval(start: ArrayLike, low: ArrayLike, high: ArrayLike) -> Parameter:
    """Declare a parameter whose entries are strictly between two limits.

    >>> import numpy as np
    >>> print(interval([1.0, 2.0], [0.5, 1.0], np.inf).constraint)
    greater than [0.5, 1]

    Args:
        start: The initial value, which also sets the shape. A fit raises ValueError if it starts
            from a value outside the range.
        low: The lower limit: a number, or an array that broadcasts to the shape of `start`. An
            entry of -inf has no lower limit.
        high: The upper limit, likewise. An entry of inf has no upper limit.

    Returns:
        A declaration to use in the `params` of a `Model`, or in `init=`.

    Raises:
        ValueError: If an entry of `low` is not less than that of `high`, or if a limit does not
            have the shape or the labels of `start`.
    """
    low_array = _convert_limit("low", low, start)
    high_array = _convert_limit("high", high, start)
    try:
        np.broadcast_shapes(low_array.shape, high_array.shape)
    except ValueError:
        raise ValueError(
            f"interval got low of shape {low_array.shape} and high of shape {high_array.shape}, "
            "which do not broadcast"
        ) from None
    if not np.all(low_array < high_array):
        raise ValueError(f"interval needs limits with low < high, not {low!s} and {high!s}")
    constraint = _create_constraint(*np.broadcast_arrays(low_array, high_array))
    constraint.check_shape("start", np.shape(start))
    return Parameter(start, constraint)


def _convert_limit(name: str, limit: Any, start: Any) -> Array:
    """Limits are paired with `start` by position, so labels must not suggest another pairing."""
    limit_labels = [list(labels) for labels in get_axis_labels(limit) if labels is not None]
    start_labels = [list(labels) for labels in get_axis_labels(start) if labels is not None]
    if limit_labels and limit_labels != start_labels[-len(limit_labels) :]:
        raise ValueError(
            f"the labels of {name} are not those of start, in the same order; pass an array to "
            "pair values by position"
        )
    return np.asarray(convert_to_numeric(name, limit), float)


def _create_constraint(low: Array, high: Array) -> Constraint:
    """Return the simplest constraint for limits of equal shape."""
    if np.isinf(low).all() and np.isinf(high).all():
        return Constraint()
    if not np.ndim(low) and np.isfinite(low) and np.isfinite(high):
        return Interval(float(low), float(high))
    if not np.ndim(low) and low == 0 and high == math.inf:
        return Positive()
    return Limits(tuple(np.ravel(low).tolist()), tuple(np.ravel(high).tolist()), np.shape(low))


def _format_limit(limit: Array) -> str:
    formatter: Any = {"float": "{:g}".format}
    return np.array2string(limit, separator=", ", threshold=6, formatter=formatter)
