"""Initial partitions of the rows among a mixture's components, one for each solver run.

A partition has the shape `(component_count, row_count)`, and its columns sum to the row weights.
All partitions are deterministic, and a weight of 2 counts as two rows. `min_fraction` is the
smallest fraction of the total weight that a component may start with.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml.models.moments import compute_mean_and_sd
from jaxml.runtime.arrays import Array, get_namespace

# A component that starts on fewer rows tends to collapse onto two or three of them.
_MIN_COMPONENT_ROW_COUNT = 6
# The candidate cut probabilities. They are denser in the tails, where small clusters are.
_PROBABILITY_GRID = (1 - np.cos(np.linspace(0, np.pi, 97))) / 2
# A log-likelihood ratio that the best window of a smooth density seldom reaches.
_PEAK_THRESHOLD = 4.0
# The same threshold for the widest narrow scan. Narrower scans add the log of their relative
# number of windows.
_NARROW_PEAK_THRESHOLD = 10.0
_MAX_NARROW_FLANK_FRACTION = 0.004
_MIN_FLANK_ROW_COUNT = 16
_LLOYD_STEP_COUNT = 3


class _EmpiricalDistribution(NamedTuple):
    """A weighted sample of scalars.

    Attributes:
        weights: The weight of each row.
        values: The value of each row.
        sorted_values: `values` in increasing order.
        cumulative_weights: 0, then the running total of `weights` in that order.
    """

    weights: Array
    values: Array
    sorted_values: Array
    cumulative_weights: Array

    def compute_weight_below(self, values: Array, side: str = "left") -> Array:
        return self.cumulative_weights[
            get_namespace(values).searchsorted(self.sorted_values, values, side)
        ]

    def compute_quantiles(self, probabilities: Array) -> Array:
        xp = get_namespace(self.cumulative_weights, probabilities)
        targets = (
            xp.asarray(probabilities, self.cumulative_weights.dtype) * self.cumulative_weights[-1]
        )
        return self.sorted_values[xp.searchsorted(self.cumulative_weights[1:], targets)]

    def partition_at_quantiles(self, probabilities: Array) -> Array:
        """Partition the rows at these quantiles. Rows tied with a cut are split across it."""
        xp = get_namespace(self.cumulative_weights, probabilities)
        target_weights = (
            xp.asarray(probabilities, self.cumulative_weights.dtype)[:, None]
            * self.cumulative_weights[-1]
        )
        cuts = self.compute_quantiles(probabilities)[:, None]
        weight_below = self.compute_weight_below(cuts)
        tie_fractions = (target_weights - weight_below) / (
            self.compute_weight_below(cuts, "right") - weight_below
        )
        cumulative_partition = self.weights * xp.where(
            self.values == cuts, tie_fractions, self.values < cuts
        )
        partition = xp.diff(
            xp.vstack([0 * self.weights, cumulative_partition, self.weights]), axis=0
        )
        return _drop_rounding_residue(partition, self.weights)


def _drop_rounding_residue(partition: Array, weights: Array) -> Array:
    """Zero the entries of `partition` that are negative or only rounding error.

    A residual weight on a neighbouring row would give tied rows a tiny but nonzero variance.
    """
    return partition * (partition > np.finfo(partition.dtype).eps ** 0.5 * weights)


def _build_distribution(weights: Array, values: Array) -> _EmpiricalDistribution:
    xp = get_namespace(weights, values)
    order = xp.argsort(values)
    cumulative_weights = xp.concatenate([0 * weights[:1], xp.cumsum(weights[order])])
    return _EmpiricalDistribution(weights, values, values[order], cumulative_weights)


def iter_initial_partitions(weights: Array, y: Array, component_count: int) -> Iterator[Array]:
    """Yield diverse partitions, each with its components ordered from low to high.

    The first has slices of equal weight. A vector `y` is ordered by its most variable entry.
    """
    xp = get_namespace(weights, y)
    columns = xp.asarray(y, weights.dtype).reshape(len(y), -1)
    centre, sd = compute_mean_and_sd(weights, columns)
    distribution = _build_distribution(weights, columns[:, sd.argmax()])
    equal_probabilities = np.arange(1, component_count) / component_count
    yield distribution.partition_at_quantiles(equal_probabilities)

    effective_row_count = xp.maximum(weights.sum(), (weights > 0).sum())
    min_fraction = xp.minimum(
        (_MIN_COMPONENT_ROW_COUNT + 2 * (len(sd) - 1)) / effective_row_count, 0.5 / component_count
    ).astype(sd.dtype)
    standardised = xp.where(weights[:, None] > 0, columns - centre, 0) / xp.where(sd > 0, sd, 1)
    if len(sd) == 1:
        partitions = _iter_scalar_partitions(
            distribution, component_count, min_fraction, effective_row_count
        )
    else:
        partitions = _iter_vector_partitions(weights, standardised, component_count, min_fraction)
    for partition in partitions:
        component_totals = partition.sum(1, keepdims=True)
        # Raise a cluster of a few outliers to `min_fraction` by adding a fraction of every row.
        partition += _drop_rounding_residue(
            (min_fraction - component_totals / weights.sum()) * weights, weights
        )
        yield partition[xp.argsort(partition @ distribution.values / partition.sum(1))]


def _iter_scalar_partitions(
    distribution: _EmpiricalDistribution,
    component_count: int,
    min_fraction: Array,
    effective_row_count: Array,
) -> Iterator[Array]:
    xp = get_namespace(distribution.values)
    yield distribution.partition_at_quantiles(
        _find_best_cuts(distribution, component_count, min_fraction)[0]
    )
    # All components but one are small, and in the same tail.
    tail_probabilities = np.arange(1, component_count) * xp.maximum(
        min_fraction, 0.2 / component_count
    )
    yield distribution.partition_at_quantiles(tail_probabilities)
    yield distribution.partition_at_quantiles(1 - tail_probabilities[::-1])
    yield _partition_by_distance(
        distribution.weights,
        xp.abs(distribution.values - distribution.compute_quantiles(0.5)),
        component_count,
        min_fraction,
    )
    yield _partition_with_peak(distribution, component_count, min_fraction, effective_row_count)
    yield _partition_with_background(distribution, component_count, min_fraction)


def _iter_vector_partitions(
    weights: Array, standardised: Array, component_count: int, min_fraction: Array
) -> Iterator[Array]:
    xp = get_namespace(weights, standardised)
    variances, principal_axes = xp.linalg.eigh(
        standardised.T * weights @ standardised / weights.sum()
    )
    whitened = standardised @ principal_axes / xp.sqrt(xp.maximum(variances, 1e-6))
    yield _partition_by_k_means(weights, standardised, component_count)
    yield _partition_by_k_means(weights, whitened, component_count)
    yield _partition_by_splitting(
        weights, xp.vstack([standardised.T, whitened.T]), component_count, min_fraction
    )
    yield _build_distribution(weights, whitened[:, -1]).partition_at_quantiles(
        np.arange(1, component_count) / component_count
    )
    yield _partition_by_distance(weights, (whitened**2).sum(1), component_count, min_fraction)


def _partition_by_distance(
    weights: Array, distance: Array, component_count: int, min_fraction: Array
) -> Array:
    """Partition into concentric components, each wider and of less weight than the one before."""
    outer_fractions = 0.25 ** np.arange(1, component_count)
    min_outer_fractions = min_fraction * np.arange(component_count - 1, 0, -1)
    return _build_distribution(weights, distance).partition_at_quantiles(
        1 - get_namespace(min_fraction).maximum(outer_fractions, min_outer_fractions)
    )


def _find_best_cuts(
    distribution: _EmpiricalDistribution, component_count: int, min_fraction: Array
) -> tuple[Array, Array]:
    """Return the cut probabilities of the maximum-likelihood partition into Gaussian slices.

    The second result is the log-likelihood gain per row over a single slice. This is Fisher's
    dynamic programme for grouping, on a grid of quantiles.
    """
    xp = get_namespace(distribution.values)
    grid = _PROBABILITY_GRID.astype(distribution.values.dtype)
    points = distribution.compute_quantiles((grid[1:] + grid[:-1]) / 2)
    masses = np.diff(grid)
    gaps = xp.diff(points)
    min_gap = xp.where(gaps.any(), xp.where(gaps > 0, gaps, xp.inf).min(), 1)
    # Entry (i, j) describes the slice from point i to point j. Distances are measured from point i
    # to avoid cancellation.
    slice_masses = np.triu(np.broadcast_to(masses, (len(masses), len(masses))))
    distances = xp.clip((points - points[:, None]) / min_gap, 0, 1e15)
    slice_fractions = np.maximum(slice_masses.cumsum(1), masses[0] / 2)
    first_moments, second_moments = (
        xp.cumsum(slice_masses * distances**k, axis=1) / slice_fractions for k in (1, 2)
    )
    # Each value is treated as uniform on a bin of width `min_gap`, so ties have a nonzero variance.
    costs = slice_fractions * xp.log(
        xp.sqrt(xp.maximum(second_moments - first_moments**2, 0) + 1 / 12) / slice_fractions
    )
    costs = xp.where(slice_masses.cumsum(1) >= min_fraction, costs, xp.inf)

    best_costs = costs[0]
    backpointers = []
    for _ in range(component_count - 1):
        candidate_costs = best_costs[:-1, None] + costs[1:]
        best_costs = candidate_costs.min(0)
        backpointers.append(candidate_costs.argmin(0))
    end_indices = [len(points) - 1]
    for backpointer in reversed(backpointers):
        end_indices.append(backpointer[end_indices[-1]])
    last_indices = xp.stack(end_indices[:0:-1])
    # Move each cut to the middle of the gap between points, which the grid probability would miss.
    gap_midpoints = points[last_indices] / 2 + points[last_indices + 1] / 2
    low, high = (
        distribution.compute_weight_below(gap_midpoints, side) / distribution.cumulative_weights[-1]
        for side in ("left", "right")
    )
    return xp.clip(xp.asarray(grid)[last_indices + 1], low, high), costs[0, -1] - best_costs[-1]


def _find_peak(
    distribution: _EmpiricalDistribution,
    flank_fraction: Array,
    position_count: int,
    resolution: Array = 0.0,
) -> tuple[Array, Array]:
    """Find the window whose density most significantly exceeds that of both its flanks.

    Args:
        distribution: The sample to scan.
        flank_fraction: The fraction of the total weight in each flank.
        position_count: The number of window positions for each window width.
        resolution: The uncertainty of each length, so that rounded data show no spurious peaks.

    Returns:
        The probabilities at the window's two ends, and its log-likelihood gain per row.
    """
    xp = get_namespace(distribution.values)
    widths = np.repeat([1.5, 2, 3, 5], position_count) * flank_fraction
    positions = (np.arange(position_count) + 0.5) / position_count
    window_starts = flank_fraction + (1 - widths - 2 * flank_fraction) * np.tile(positions, 4)
    edges = xp.stack(
        [
            window_starts - flank_fraction,
            window_starts,
            window_starts + widths,
            window_starts + widths + flank_fraction,
        ]
    )
    left_length, window_length, right_length = xp.diff(
        distribution.compute_quantiles(edges), axis=0
    )
    flank_length = xp.minimum(left_length, right_length) - resolution
    # A window of ties is not a peak, because a component there would have zero variance.
    usable_mask = (window_length > 0) & (flank_length > 0)
    density_ratio = (
        xp.where(usable_mask, flank_length, 1)
        / xp.where(usable_mask, window_length + resolution, 1)
        * widths
        / flank_fraction
    )
    # The log-likelihood ratio of two densities against one, for the window and its denser flank.
    gains = (widths + flank_fraction) * xp.log(
        (widths + flank_fraction * density_ratio) / (widths + flank_fraction)
    )
    gains = xp.where(
        usable_mask & (density_ratio > 1), gains - flank_fraction * xp.log(density_ratio), 0
    )
    return edges[1:3, gains.argmax()], gains.max()


def _partition_with_peak(
    distribution: _EmpiricalDistribution,
    component_count: int,
    min_fraction: Array,
    effective_row_count: Array,
) -> Array:
    """Assign one component to the most significant peak, and the others to the remaining rows."""
    xp = get_namespace(distribution.values)
    probabilities, gain = _find_peak(distribution, xp.clip(min_fraction, 0.04, 0.1), 50)
    # Rows that are close by chance would give a spurious maximum, so an insignificant peak is
    # replaced by the central 40% of the weight.
    probabilities = xp.where(
        gain * effective_row_count > _PEAK_THRESHOLD, probabilities, np.array([0.3, 0.7])
    )
    gaps = xp.diff(distribution.sorted_values, prepend=distribution.sorted_values[:1])
    resolution = xp.where(gaps > 0, gaps, gaps.max()).min()
    flank_fraction = _MAX_NARROW_FLANK_FRACTION
    while flank_fraction * len(distribution.values) >= _MIN_FLANK_ROW_COUNT:
        narrow_probabilities, narrow_gain = _find_peak(
            distribution, flank_fraction, round(3.2 / flank_fraction), resolution
        )
        threshold = _NARROW_PEAK_THRESHOLD + np.log(_MAX_NARROW_FLANK_FRACTION / flank_fraction)
        # The evidence in a weighted sample depends on its row count, not on its total weight.
        is_stronger = (narrow_gain * (distribution.weights > 0).sum() > threshold) & (
            narrow_gain > gain
        )
        probabilities = xp.where(is_stronger, narrow_probabilities, probabilities)
        gain = xp.where(is_stronger, narrow_gain, gain)
        flank_fraction /= 4
    peak_weights = distribution.partition_at_quantiles(probabilities)[1]
    remaining_weights = _drop_rounding_residue(
        distribution.weights - peak_weights, distribution.weights
    )
    if component_count > 2:
        remaining_distribution = _build_distribution(remaining_weights, distribution.values)
        remaining_weights = remaining_distribution.partition_at_quantiles(
            _find_best_cuts(remaining_distribution, component_count - 1, min_fraction)[0]
        )
    return xp.vstack([remaining_weights, peak_weights])


def _partition_with_background(
    distribution: _EmpiricalDistribution, component_count: int, min_fraction: Array
) -> Array:
    """Assign one wide component to both tails, for outliers, and the others to slices between."""
    xp = get_namespace(distribution.values)
    partition = distribution.partition_at_quantiles(
        _find_best_cuts(distribution, component_count + 1, min_fraction / 3)[0]
    )
    return xp.vstack([partition[1:-1], partition[0] + partition[-1]])


def _partition_by_k_means(weights: Array, points: Array, component_count: int) -> Array:
    """Run Lloyd's algorithm from a farthest-point initialisation."""
    xp = get_namespace(weights, points)

    def compute_squared_distances(centres: Array) -> Array:
        return (points**2).sum(1) - 2 * centres @ points.T + (centres**2).sum(1, keepdims=True)

    centres = 0 * points[:1]
    for _ in range(component_count - 1):
        farthest_index = xp.where(
            weights > 0, compute_squared_distances(centres).min(0), -1
        ).argmax()
        centres = xp.vstack([centres, points[farthest_index]])
    for _ in range(_LLOYD_STEP_COUNT):
        partition = weights * (
            compute_squared_distances(centres).argmin(0) == np.arange(component_count)[:, None]
        )
        cluster_totals = partition.sum(1, keepdims=True)
        centres = partition @ points / xp.where(cluster_totals > 0, cluster_totals, 1)
    return partition


def _partition_by_splitting(
    weights: Array, projections: Array, component_count: int, min_fraction: Array
) -> Array:
    """Split one part in two at a time, along the row of `projections` with the largest gain."""
    xp = get_namespace(weights, projections)

    def find_best_split(part_weights: Array) -> tuple[Array, Array]:
        min_part_fraction = xp.minimum(min_fraction * weights.sum() / part_weights.sum(), 0.4)
        probabilities, gains = map_leading_axis(
            lambda projection: _find_best_cuts(
                _build_distribution(part_weights, projection), 2, min_part_fraction
            ),
            projections,
        )
        best_index = gains.argmax()
        halves = _build_distribution(part_weights, projections[best_index]).partition_at_quantiles(
            probabilities[best_index]
        )
        return halves, gains[best_index] * part_weights.sum()

    partition = weights[None]
    for part_count in range(1, component_count):
        halves, gains = map_leading_axis(find_best_split, partition)
        best_index = gains.argmax()
        updated_partition = xp.where(
            np.arange(part_count)[:, None] == best_index, halves[best_index, 0], partition
        )
        partition = xp.vstack([updated_partition, halves[best_index, 1]])
    return partition


def map_leading_axis(function: Callable[[Array], Any], array: Any) -> Any:
    """Return `jax.vmap(function)(array)`, by a Python loop for NumPy input to avoid compiling."""
    if isinstance(array, jax.Array):
        return jax.vmap(function)(array)
    return jax.tree.map(lambda *results: np.stack(results), *map(function, array))
