"""Roots of many increasing scalar functions at once, by the secant method within a bracket.

`scipy.optimize.elementwise` (`bracket_root`, then `find_root`) cannot replace this. In SciPy 1.18:

- It has no integer mode. It narrows a jump to a few floats, in about 50 evaluations.
- It can stop with status -3 at a NaN, which here marks the end of a function's domain.
- It needs a finite bracket, which takes a separate search.
- On 200,000 gamma quantiles it evaluates 1.5 times as many points and takes 1.8 times as long.
- Importing `scipy.optimize` takes about 0.5 s.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxml.runtime.arrays import Array, assign_leaves, take_leaves
from jaxml.runtime.floats import compute_bitwise_midpoint

_SECANT_ITERATION_COUNT = 12
"""After this many iterations, every second iteration is a bisection."""

_MAX_BISECTION_COUNT = 64
"""This many bitwise bisections close any float64 bracket."""


class RootResult(NamedTuple):
    """The final bracket of each function. Its bounds are equal if the function is zero there.

    Attributes:
        lower_bound: A point at which the function is negative.
        upper_bound: A point at which the function is not negative.
        is_defined: False if the bracket closed on a point at which the function is NaN.
        derivative: An estimate of the function's derivative near the root.
    """

    lower_bound: Array
    upper_bound: Array
    is_defined: Array
    derivative: Array


class _RootBracket(NamedTuple):
    """The state of the functions whose brackets are still open.

    `last_scaled_x` is the last x evaluated, or its log if the secant is on a log scale.
    `last_residual` is the function's value there.
    """

    function_indices: Array
    lower_bound: Array
    upper_bound: Array
    is_nan_at_lower_bound: Array
    is_nan_at_upper_bound: Array
    last_scaled_x: Array
    last_residual: Array
    secant_slope: Array

    def update_bounds(
        self, x: Array, scaled_x: Array, residual: Array, is_above_root: Array
    ) -> "_RootBracket":
        is_nan = np.isnan(residual)
        return _RootBracket(
            function_indices=self.function_indices,
            lower_bound=np.where(is_above_root, self.lower_bound, np.fmax(x, self.lower_bound)),
            upper_bound=np.where(is_above_root, np.fmin(x, self.upper_bound), self.upper_bound),
            is_nan_at_lower_bound=np.where(is_above_root, self.is_nan_at_lower_bound, is_nan),
            is_nan_at_upper_bound=np.where(is_above_root, is_nan, self.is_nan_at_upper_bound),
            last_scaled_x=scaled_x,
            last_residual=residual,
            secant_slope=(residual - self.last_residual) / (scaled_x - self.last_scaled_x),
        )


@np.errstate(all="ignore")  # Secants through infinite residuals are replaced by bisection.
def find_bracketed_roots(
    function: Callable[[Array, Array], Array],
    first_guess: Array,
    second_guess: Array,
    tolerance: float,
    *,
    is_integer: bool = False,
    is_log_scale: bool = False,
) -> RootResult:
    """Return a bracket around the root of each of several increasing functions.

    Args:
        function: Maps `(function_indices, x)` to the value of each selected function at its x. A
            NaN counts as beyond the root, as seen from `first_guess`.
        first_guess: The first x to evaluate, for each function.
        second_guess: The second x to evaluate, for each function.
        tolerance: The absolute function value that counts as zero.
        is_integer: Whether x takes only integer values.
        is_log_scale: Whether x is positive, and the functions are closer to linear in its log.
    """
    function_count = len(first_guess)
    all_nan = np.full(function_count, np.nan)
    all_false = np.zeros(function_count, bool)
    result = RootResult(all_nan.copy(), all_nan.copy(), all_false.copy(), all_nan.copy())
    if not function_count:
        return result
    bracket = _RootBracket(
        function_indices=np.arange(function_count),
        lower_bound=np.full(function_count, 0.0 if is_log_scale else -np.inf),
        upper_bound=np.full(function_count, np.inf),
        is_nan_at_lower_bound=all_false,
        is_nan_at_upper_bound=all_false,
        last_scaled_x=all_nan,
        last_residual=all_nan,
        secant_slope=all_nan,
    )
    x = first_guess
    for iteration in range(_SECANT_ITERATION_COUNT + 2 * _MAX_BISECTION_COUNT + 2):
        residual = function(bracket.function_indices, x)
        is_above_root = np.where(
            np.isnan(residual), x > first_guess[bracket.function_indices], residual >= -tolerance
        )
        scaled_x = np.log(x) if is_log_scale else x
        bracket = bracket.update_bounds(x, scaled_x, residual, is_above_root)
        if iteration == 0:
            x = second_guess
            continue
        is_root = (np.abs(residual) <= tolerance) & (not is_integer)
        is_closed = _get_adjacent_value(bracket.lower_bound, 1, is_integer) >= bracket.upper_bound
        done_mask = is_root | is_closed
        if done_mask.any():
            has_nan_bound = bracket.is_nan_at_lower_bound | bracket.is_nan_at_upper_bound
            roots = RootResult(
                lower_bound=np.where(is_root, x, bracket.lower_bound),
                upper_bound=np.where(is_root, x, bracket.upper_bound),
                is_defined=is_root | ~has_nan_bound,
                derivative=bracket.secant_slope / x if is_log_scale else bracket.secant_slope,
            )
            done_indices = bracket.function_indices[done_mask]
            assign_leaves(result, done_indices, take_leaves(roots, done_mask))
            bracket = take_leaves(bracket, ~done_mask)
        if not len(bracket.function_indices):
            break
        should_bisect = iteration > _SECANT_ITERATION_COUNT and iteration % 2 == 1
        x = _choose_next_x(bracket, should_bisect, is_integer, is_log_scale)
    return result


def _choose_next_x(
    bracket: _RootBracket, should_bisect: bool, is_integer: bool, is_log_scale: bool
) -> Array:
    """Return the secant's root, or the midpoint if `should_bisect` or that root is not in range."""
    lower_bound = bracket.lower_bound
    upper_bound = bracket.upper_bound
    scaled_x = bracket.last_scaled_x - bracket.last_residual / bracket.secant_slope
    x = np.exp(scaled_x) if is_log_scale else scaled_x
    bisect_mask = should_bisect | ~((x >= lower_bound) & (x <= upper_bound) & np.isfinite(x))
    if bisect_mask.any():
        x[bisect_mask] = compute_bitwise_midpoint(
            lower_bound[bisect_mask], upper_bound[bisect_mask]
        )
    min_x = _get_adjacent_value(lower_bound, 1, is_integer)
    max_x = _get_adjacent_value(upper_bound, -1, is_integer)
    return np.clip(np.ceil(x) if is_integer else x, min_x, max_x)


def _get_adjacent_value(bound: Array, direction: int, is_integer: bool) -> Array:
    """Return the next float or integer above `bound` if `direction` is 1, or below if it is -1."""
    adjacent = np.nextafter(bound, direction * np.inf)
    return direction * np.ceil(direction * adjacent) if is_integer else adjacent
