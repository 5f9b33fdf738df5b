"""Null hypotheses under which a parameter of the full model has no effect on the likelihood.

The likelihood ratio is then maximised over that parameter although the data do not identify it, so
its distribution is not chi-squared.
"""

from collections.abc import Iterator

import numpy as np

from jaxml.hypotheses.validity import Violations, record_violation
from jaxml.inference import constrained_scale, member_chunks
from jaxml.models.description import ModelDescription
from jaxml.problems.problem import Problem
from jaxml.results.estimates import Estimates
from jaxml.runtime.arrays import Array

_BOUNDARY_POSITION = 40.0
"""A log or a logit of this magnitude stands for the boundary of the parameter's range."""

_RELATIVE_STEP = 0.1
_MAX_PROBED_COORDINATES = 200


def find_identification_violations(
    restricted: Estimates, full: Estimates, member_mask: Array
) -> Violations:
    """Find the members of `member_mask` whose null leaves a free parameter of `full` unidentified.

    Raises:
        ValueError: If `full` has an extra mixture component.
    """
    model = full.model
    restricted_count = count_mixture_components(restricted.model.description)
    full_count = count_mixture_components(model.description)
    if restricted_count < full_count - _count_fixed_components(full):
        reason = (
            f"the fits have {restricted_count} and {full_count} mixture components, and under the "
            "null the parameters of an extra component are not identified"
        )
        raise ValueError(format_unidentified_error(reason))
    violations: dict[str, Array] = {}
    if model.is_marginal or (model.is_builtin and not model.description.components):
        return violations
    layout = full._encoder.layout
    for member_indices, coordinate_mask in _iter_unidentified_masks(restricted, full, member_mask):
        entry_mask = constrained_scale.find_dependent_entries(layout, coordinate_mask)
        for entry_index in np.flatnonzero(entry_mask.any(0)).tolist():
            (label,) = full._encoder.get_parameter_labels([entry_index])
            message = format_unidentified_error(
                f"under the null, {label} has no effect on the likelihood and is not identified"
            )
            violating_indices = member_indices[entry_mask[:, entry_index]]
            record_violation(violations, message, violating_indices, len(member_mask))
    return violations


def format_unidentified_error(reason: str) -> str:
    """Return the error of `lr_test` for a parameter that is not identified under the null."""
    return (
        f"lr_test: {reason}, so the statistic is not chi-squared. Compare the fits by the BIC in "
        "aic_table, or calibrate the statistic with a parametric bootstrap: fit both models to "
        'draws from restricted.simulate(), as in "Tests and model choice" in docs/inference.md'
    )


def count_mixture_components(description: ModelDescription) -> int:
    """Count the mixed distributions, through all levels of a nested mixture; 1 for no mixture."""
    return (
        sum(count_mixture_components(component.description) for component in description.components)
        or 1
    )


def _count_fixed_components(fit: Estimates) -> int:
    """Count the components with no free parameter. Removing one only restricts its weight."""
    slots = fit._encoder.layout.slots
    fixed_names = {
        name
        for name, slot in slots.items()
        if fit._state.fixed_mask[slot.unconstrained_slice].all()
    }
    return sum(
        fixed_names.issuperset(component.parameter_names.values())
        for component in fit.model.description.components
    )


def _iter_unidentified_masks(
    restricted: Estimates, full: Estimates, member_mask: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield the indices of each chunk of members, and their `_find_unidentified_coordinates`."""
    state = full._state
    for partition in state.partitions:
        problem = partition.build_problem(state.spec)
        local_indices = np.flatnonzero(member_mask[partition.member_indices])
        for chunk in member_chunks.iter_chunk_slices(len(local_indices), state.spec.layout.size):
            member_indices = partition.member_indices[local_indices[chunk]]
            coordinate_mask = _find_unidentified_coordinates(
                restricted, full, problem, local_indices[chunk], member_indices
            )
            yield member_indices, coordinate_mask


def _find_unidentified_coordinates(
    restricted: Estimates,
    full: Estimates,
    problem: Problem,
    local_indices: Array,
    member_indices: Array,
) -> Array:
    """Return the mask of the coordinates that affect the loss at the estimate but not the null."""
    layout = full._encoder.layout
    estimate = full._state.solution.position[member_indices]
    expected_loss = restricted._state.solution.loss[member_indices]
    epsilon = np.finfo(problem.dtype).eps
    loss_scale = 1 + np.abs(expected_loss)
    rounding_error = 16 * epsilon * loss_scale

    def compute_losses(indices: Array, positions: Array) -> Array:
        if not len(indices):
            return np.zeros(0)
        return problem.compute_loss(local_indices[indices], positions)

    null_position = np.full(estimate.shape, np.nan)
    null_loss = np.full(len(estimate), np.nan)
    for candidate in _iter_null_candidates(restricted, full, member_indices):
        indices = np.flatnonzero(np.isnan(null_loss))
        losses = compute_losses(indices, candidate[indices])
        match_mask = (
            np.abs(losses - expected_loss[indices]) <= np.sqrt(epsilon) * loss_scale[indices]
        )
        null_position[indices[match_mask]] = candidate[indices[match_mask]]
        null_loss[indices[match_mask]] = losses[match_mask]

    boundary_mask = layout.link_scale_mask & (np.abs(null_position) == _BOUNDARY_POSITION)
    shared_mask = _find_shared_coordinates(restricted, full, member_indices)
    probed_mask = ~(shared_mask | full._state.fixed_mask | boundary_mask)
    probed_mask &= ~np.isnan(null_loss)[:, None]
    probed_mask &= probed_mask.cumsum(1) <= _MAX_PROBED_COORDINATES
    step_sizes = _RELATIVE_STEP * np.where(
        layout.link_scale_mask | (estimate == 0), 1, np.abs(estimate)
    )

    def compute_shifted_losses(position: Array, indices: Array, steps: Array) -> Array:
        return compute_losses(indices, position[indices] + steps * step_sizes[indices])

    unidentified_mask = np.zeros(estimate.shape, bool)
    for coordinate in np.flatnonzero(probed_mask.any(0)):
        step = 1.0 * (np.arange(layout.size) == coordinate)
        indices = np.flatnonzero(probed_mask[:, coordinate])
        # Each probe evaluates only the members whose loss has been constant so far.
        for signed_step in step, -step:
            losses = compute_shifted_losses(null_position, indices, signed_step)
            indices = indices[np.abs(losses - null_loss[indices]) <= rounding_error[indices]]
        loss, *shifted_losses = (
            compute_shifted_losses(estimate, indices, sign * step) for sign in (0, 1, -1)
        )
        changes = np.abs(np.array(shifted_losses) - loss).max(0)
        unidentified_mask[indices, coordinate] = changes > 100 * rounding_error[indices]
    return unidentified_mask


def _list_shared_names(restricted: Estimates, full: Estimates) -> list[str]:
    """List the parameters that have the same name and shape in both fits."""
    slots = restricted._encoder.layout.slots
    return [
        name
        for name, slot in full._encoder.layout.slots.items()
        if name in slots and slots[name].shape == slot.shape
    ]


def _find_shared_coordinates(
    restricted: Estimates, full: Estimates, member_indices: Array
) -> Array:
    """Return each member's mask of the coordinates of `full` that `restricted` estimates too."""
    state = restricted._state
    estimated_mask = ~(state.fixed_mask | state.solution.undetermined_mask[member_indices])
    layout = full._encoder.layout
    shared_mask = np.zeros((len(member_indices), layout.size), bool)
    for name in _list_shared_names(restricted, full):
        slot = restricted._encoder.layout.slots[name]
        mask = estimated_mask[:, slot.unconstrained_slice]
        if slot.unconstrained_shape != layout.slots[name].unconstrained_shape:
            mask = mask.all(1, keepdims=True)
        shared_mask[:, layout.slots[name].unconstrained_slice] = mask
    return shared_mask


def _iter_null_candidates(
    restricted: Estimates, full: Estimates, member_indices: Array
) -> Iterator[Array]:
    """Yield positions of `full` that may equal `restricted`, each as (members, coordinates).

    Shared parameters take the restricted estimates. The candidates differ in which of the other
    parameters are set to 0, or to the lower boundary of their range: none, each one alone, or all
    the unconstrained ones.
    """
    layout = full._encoder.layout
    estimate = full._state.solution.position[member_indices]
    shared_names = _list_shared_names(restricted, full)
    with np.errstate(all="ignore"):
        restricted_values = restricted._encoder.layout.unpack_params(
            restricted._state.solution.position[member_indices]
        )
    position = layout.pack_position({name: restricted_values[name] for name in shared_names})
    position = np.where(np.isinf(position), np.copysign(_BOUNDARY_POSITION, position), position)
    base_position = np.where(np.isnan(position) | full._state.fixed_mask, estimate, position)
    yield base_position
    extra_masks = [
        layout.build_mask({name: True}) for name in layout.slots if name not in shared_names
    ]
    all_extras_mask = np.any(extra_masks, axis=0) & ~layout.link_scale_mask
    null_values = -_BOUNDARY_POSITION * layout.link_scale_mask
    for mask in (*extra_masks, all_extras_mask):
        yield np.where(mask & ~full._state.fixed_mask, null_values, base_position)
