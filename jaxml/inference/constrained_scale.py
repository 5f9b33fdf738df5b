"""Estimates, standard errors and Wald intervals on the constrained scale of the parameters.

Arrays have shape (members, entries). The entries are all constrained parameters, flattened and
concatenated; the coordinates are the elements of the unconstrained position.
"""

from collections.abc import Iterator
from statistics import NormalDist

import jax
import numpy as np

from jaxml.data import checks
from jaxml.parameters.constraints import Constraint, Ordered
from jaxml.parameters.layout import Layout, Slot
from jaxml.problems.solution import Solution
from jaxml.runtime import compilation, jax_settings
from jaxml.runtime.arrays import Array, Shape, get_namespace
from jaxml.status import Status, is_maximum_confirmed

_CANCELLATION_RTOL = 1e-6
"""A sum counts as zero below this fraction of the sum of its terms' absolute values."""


def compute_critical_z(level: float) -> float:
    """Return the standard normal quantile of a two-sided interval with confidence `level`."""
    return NormalDist().inv_cdf(0.5 + checks.check_confidence_level(level) / 2)


def compute_constrained_values(layout: Layout, position: Array) -> Array:
    """Map unconstrained positions (..., p) to entries (..., entries), in NumPy or under a trace."""
    with np.errstate(all="ignore"):
        slot_values = [
            slot.constraint.to_constrained(slot.extract_unconstrained(position))
            for slot in layout.slots.values()
        ]
    flat_values = [values.reshape(*position.shape[:-1], -1) for values in slot_values]
    return get_namespace(position).concatenate(flat_values, axis=-1)


def compute_constrained_estimates(layout: Layout, solution: Solution) -> Array:
    """Return the entries, with the limit for each divergent one and NaN for each undetermined."""
    slot_estimates = []
    with np.errstate(all="ignore"):
        for slot in layout.slots.values():
            unconstrained = slot.extract_unconstrained(solution.position)
            if solution.divergence_signs.any():
                values = _compute_limits(slot, solution)[0]
            else:
                values = slot.constraint.to_constrained(unconstrained)
            slot_estimates.append(values.reshape(len(unconstrained), -1))
    estimates = np.concatenate(slot_estimates, axis=1)
    if not solution.undetermined_mask.any():
        return estimates
    return np.where(find_dependent_entries(layout, solution.undetermined_mask), np.nan, estimates)


def find_divergent_entries(layout: Layout, solution: Solution) -> Array:
    """Return the mask of entries whose estimate is the limit of a divergent sequence."""
    with np.errstate(all="ignore"):
        slot_masks = [_compute_limits(slot, solution)[1] for slot in layout.slots.values()]
    return np.concatenate([mask.reshape(len(mask), -1) for mask in slot_masks], axis=1)


def _compute_limits(slot: Slot, solution: Solution) -> tuple[Array, Array]:
    """Return the limits of one parameter's entries, and the mask of the entries that diverge."""
    unconstrained = slot.extract_unconstrained(solution.position)
    signs = slot.extract_unconstrained(solution.divergence_signs)
    limits, divergent_mask = slot.constraint.compute_limit(unconstrained, signs)
    if slot.constraint != Ordered() or len(slot.shape) != 1 or not solution.null_basis.size:
        return limits, divergent_mask
    # An ordered entry is finite if the gaps below it grow exactly as fast as the first entry falls.
    derivatives = np.where(np.arange(slot.shape[0]) > 0, np.exp(unconstrained), 1)
    tangents = derivatives[..., None] * solution.null_basis[:, slot.unconstrained_slice]
    tolerance = _CANCELLATION_RTOL * np.abs(tangents).cumsum(1)
    finite_mask = (np.abs(tangents.cumsum(1)) <= tolerance).all(2)
    finite_mask &= (signs[:, :1] < 0) & tangents[:, :1].any(2)
    above_finite_mask = finite_mask.cumsum(1) - finite_mask > 0
    upper_limits, upper_divergent_mask = slot.constraint.compute_limit(
        unconstrained, signs * above_finite_mask
    )
    upper_mask = finite_mask | above_finite_mask
    # Below the first finite entry, the divergent gaps would otherwise evaluate to -inf + inf.
    lower_mask = finite_mask.any(1, keepdims=True) & ~upper_mask
    limits = np.select([upper_mask, lower_mask], [upper_limits, -np.inf], limits)
    return limits, np.where(upper_mask, upper_divergent_mask, divergent_mask)


def find_dependent_entries(layout: Layout, coordinate_mask: Array) -> Array:
    """Return the mask of entries that depend on a coordinate in `coordinate_mask`."""
    slot_masks = []
    for slot in layout.slots.values():
        mask = coordinate_mask[..., slot.unconstrained_slice]
        if not slot.constraint.is_elementwise:
            entry_count = slot.constrained_slice.stop - slot.constrained_slice.start
            mask = np.repeat(mask.any(-1, keepdims=True), entry_count, axis=-1)
        slot_masks.append(mask)
    return np.concatenate(slot_masks, axis=-1)


def find_entries_without_se(layout: Layout, solution: Solution) -> Array:
    """Return the mask of entries that have no standard error."""
    lacks_covariance = solution.covariance_factor.shape[-1] == 0
    failed_mask = ~is_maximum_confirmed(solution.status) | lacks_covariance
    irregular_mask = solution.undetermined_mask | solution.nonregular_mask
    no_se_mask = find_dependent_entries(layout, irregular_mask) | failed_mask[:, None]
    if solution.divergence_signs.any():
        return no_se_mask | find_divergent_entries(layout, solution)
    return no_se_mask


def compute_constrained_cov_factor(layout: Layout, solution: Solution, fixed_mask: Array) -> Array:
    """Return `factor` such that `factor @ factor.mT` is the entries' delta-method covariance."""
    factor = solution.covariance_factor
    if fixed_mask.any():
        factor = factor * ~fixed_mask[:, None]
    with np.errstate(all="ignore"):
        slot_factors = [
            _apply_constraint_jacobian(slot, solution.position, factor)
            for slot in layout.slots.values()
        ]
    constrained_factor = np.concatenate(slot_factors, axis=1)
    if _has_irregular_member(solution):
        constrained_factor[find_entries_without_se(layout, solution)] = np.nan
    return constrained_factor


def compute_constrained_se(layout: Layout, solution: Solution, fixed_mask: Array) -> Array:
    """Return the delta-method standard error of each entry, or NaN where it has none."""
    if not solution.covariance_factor.shape[-1]:
        return np.full((len(solution.status), layout.constrained_size), np.nan)
    # The variances alone need a small fraction of the memory traffic of the whole factor.
    factor = solution.covariance_factor
    errors = np.empty((len(factor), layout.constrained_size))
    with np.errstate(all="ignore"):
        variances = np.einsum("mij,mij->mi", factor, factor)
        if fixed_mask.any():
            factor = factor * ~fixed_mask[:, None]
            variances *= ~fixed_mask
        unconstrained_errors = np.sqrt(variances, out=variances)[..., None]
        for slot in layout.slots.values():
            if slot.constraint.is_elementwise:
                products = _apply_constraint_jacobian(slot, solution.position, unconstrained_errors)
                np.abs(products[..., 0], out=errors[:, slot.constrained_slice])
            else:
                products = _apply_constraint_jacobian(slot, solution.position, factor)
                errors[:, slot.constrained_slice] = np.linalg.norm(products, axis=2)
    if _has_irregular_member(solution):
        errors[find_entries_without_se(layout, solution)] = np.nan
    return errors


def _has_irregular_member(solution: Solution) -> bool:
    return bool((solution.status != Status.CONVERGED).any() or solution.nonregular_mask.any())


def compute_wald_limits(
    layout: Layout, estimates: Array, standard_errors: Array, level: float
) -> tuple[Array, Array]:
    """Return the lower and upper Wald limits of each entry at confidence `level`.

    The limits are symmetric on the entry's link scale, so they stay inside its range.
    """
    limits = np.stack([estimates, estimates])
    z = compute_critical_z(level)
    with np.errstate(all="ignore"):
        for link, entry_indices in _iter_marginal_constraints(layout):
            centre = link.to_unconstrained(estimates[:, entry_indices])
            margin = z * standard_errors[:, entry_indices] / link.compute_derivative(centre)
            link_limits = np.stack([centre - margin, centre + margin])
            limits[:, :, entry_indices] = link.to_constrained(link_limits)
    return tuple(np.where(standard_errors == 0, estimates, limits))


def _iter_marginal_constraints(layout: Layout) -> Iterator[tuple[Constraint, Array]]:
    """Yield each elementwise link with the indices of the entries that it applies to."""
    for slot in layout.slots.values():
        for link, mask in slot.constraint.list_marginal_constraints(slot.shape):
            yield link, slot.constrained_offset + np.flatnonzero(mask)


@jax_settings.wrap_in_supported_settings()
def _apply_constraint_jacobian(slot: Slot, position: Array, covariance_factor: Array) -> Array:
    """Map the rows of `covariance_factor` that belong to `slot` to the constrained scale."""
    unconstrained = position[:, slot.unconstrained_slice]
    slot_factor = covariance_factor[:, slot.unconstrained_slice]
    if not slot.constraint.is_bounded:
        return slot_factor
    if slot.constraint.is_elementwise:
        return slot.flat_constraint.compute_derivative(unconstrained)[..., None] * slot_factor
    jacobians = compilation.call_compiled(
        _compute_jacobians, (slot.constraint, slot.unconstrained_shape), unconstrained
    )
    member_count, coordinate_count = unconstrained.shape
    return np.asarray(jacobians).reshape(member_count, -1, coordinate_count) @ slot_factor


def _compute_jacobians(constraint: Constraint, shape: Shape, unconstrained: Array) -> Array:
    def to_constrained(flat_values: Array) -> Array:
        return constraint.to_constrained(flat_values.reshape(shape))

    return jax.vmap(jax.jacfwd(to_constrained))(unconstrained)
