"""Undo label switching: order each replicate's mixture components as those of a reference.

Components that are the same model can exchange their parameters without changing the likelihood,
so their order is arbitrary in each replicate.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxml.inference import constrained_scale
from jaxml.models.description import ModelDescription, append_component_number
from jaxml.parameters.constraints import SimplexWithZeros
from jaxml.parameters.layout import Slot
from jaxml.problems.builders import ProblemSpec
from jaxml.runtime.arrays import Array

_MAX_DISTANCE = 1e6
"""The cap on a standardised distance, which is infinite for an estimate that diverges."""


class _MixtureSlots(NamedTuple):
    """The slots of the parameters of one mixture.

    Attributes:
        weight_slots: The slot of the weights, or the slots of their linear predictor.
        component_slots: For each component, its slots. The list is empty if a regression outside
            the mixture models one of its parameters.
        first_equal_indices: For each component, the index of the first that is the same model.
    """

    weight_slots: list[Slot]
    component_slots: list[list[Slot]]
    first_equal_indices: list[int]


class Relabelling(NamedTuple):
    """For each mixture, the (replicates, labels) indices of the components that take each label."""

    permutations: list[tuple[_MixtureSlots, Array]]

    def apply_permutations(self, array: Array, *, is_unconstrained: bool = False) -> Array:
        """Relabel an array with the axes (replicates, entries or coordinates, ...)."""
        for mixture, permutation in self.permutations:
            array = _permute_components(array, mixture, permutation, is_unconstrained)
        return array


def match_components(
    spec: ProblemSpec, fixed_mask: Array, estimates: Array, reference: Array
) -> Relabelling:
    """Return the relabelling that brings each row of `estimates` closest to `reference`."""
    model = spec.model
    layout = spec.layout
    # A prior or a random effect on one component identifies its label.
    if spec.prior is not None or model.is_marginal:
        return Relabelling([])
    fixed_entry_mask = constrained_scale.find_dependent_entries(layout, fixed_mask)
    permutations = []
    for mixture in _iter_mixtures(spec, model.description):
        permutation = _assign_components(mixture, fixed_entry_mask, estimates, reference)
        estimates = _permute_components(estimates, mixture, permutation, is_unconstrained=False)
        permutations.append((mixture, permutation))
    return Relabelling(permutations)


def _iter_mixtures(
    spec: ProblemSpec, description: ModelDescription, component_path: tuple[int, ...] = ()
) -> Iterator[_MixtureSlots]:
    """Yield the mixture of `description`, then the mixtures nested in it.

    `component_path` has the 1-based component numbers that lead to `description`, innermost first.
    """
    if not description.components:
        return

    def add_component_suffixes(name: str) -> str:
        return functools.reduce(append_component_number, component_path, name)

    model = spec.model
    slots = spec.layout.slots
    weight_names: tuple[str, ...] = (add_component_suffixes("weights"),)
    for predictor, link in zip(model.predictors, model.description.links, strict=True):
        if link.parameter == add_component_suffixes("weights"):
            weight_names = predictor.parameter_names
    component_slots = []
    for component in description.components:
        names = list(map(add_component_suffixes, component.parameter_names.values()))
        component_slots.append(
            [slots[name] for name in names] if slots.keys() >= set(names) else []
        )
    # Fixed zeros change which weight the log-odds are relative to.
    if not isinstance(slots[weight_names[0]].constraint, SimplexWithZeros):
        yield _MixtureSlots(
            [slots[name] for name in weight_names],
            component_slots,
            [component.first_equal_index for component in description.components],
        )
    for index, component in enumerate(description.components):
        yield from _iter_mixtures(spec, component.description, (index + 1, *component_path))


def _assign_components(
    mixture: _MixtureSlots, fixed_entry_mask: Array, estimates: Array, reference: Array
) -> Array:
    """Return the component of each replicate that is matched to each component of `reference`."""
    from scipy.optimize import linear_sum_assignment

    permutation = np.tile(np.arange(len(mixture.component_slots)), (len(estimates), 1))
    for component_indices, entry_indices in _iter_exchangeable_groups(
        mixture, fixed_entry_mask, reference
    ):
        costs = _compute_costs(estimates[:, entry_indices], reference[entry_indices])
        permutation[:, component_indices] = [
            component_indices[linear_sum_assignment(cost)[1]] for cost in costs
        ]
    return permutation


def _iter_exchangeable_groups(
    mixture: _MixtureSlots, fixed_entry_mask: Array, reference: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield each set of components that are the same model with the same fixed values.

    Yields:
        The component indices, and their entry indices as (components, entries of one component).
    """
    weight_slot = mixture.weight_slots[0]
    is_regression = weight_slot.shape[-1] < len(mixture.component_slots)
    if is_regression and any(
        fixed_entry_mask[slot.constrained_slice].any() for slot in mixture.weight_slots
    ):
        return
    groups: dict[tuple[int, bytes], dict[int, Array]] = {}
    for index, slots in enumerate(mixture.component_slots):
        if not slots:
            continue
        entry_indices = _list_indices(slots, is_unconstrained=False)
        if not is_regression:
            entry_indices = np.append(entry_indices, weight_slot.constrained_offset + index)
        fixed_values = np.where(fixed_entry_mask[entry_indices], reference[entry_indices], np.nan)
        key = (mixture.first_equal_indices[index], fixed_values.tobytes())
        groups.setdefault(key, {})[index] = entry_indices
    for group in groups.values():
        if len(group) > 1:
            yield np.array(list(group)), np.array(list(group.values()))


def _compute_costs(estimates: Array, reference: Array) -> Array:
    """Return squared distances as (replicates, reference components, replicate components).

    Each entry is scaled by its median sampling error, measured between sorted values so that the
    scale does not depend on the labels.
    """
    with np.errstate(all="ignore"):
        abs_errors = np.abs(np.sort(estimates, axis=1) - np.sort(reference, axis=0))
        scales = np.ma.median(np.ma.masked_invalid(abs_errors.mean(1)), axis=0).filled(np.nan)
        if np.isnan(reference).any():
            # A reference with unknown values has no order, so the components' range is the scale.
            ranges = np.ma.median(np.ma.masked_invalid(np.ptp(estimates, axis=1)), axis=0)
            scales = np.where(np.isnan(reference).any(0), ranges.filled(np.nan), scales)
        distances = np.abs(estimates[:, None] - reference[:, None]) / scales
    return (np.nan_to_num(np.minimum(distances, _MAX_DISTANCE)) ** 2).sum(-1)


def _permute_components(
    array: Array, mixture: _MixtureSlots, permutation: Array, is_unconstrained: bool
) -> Array:
    """Return a copy of `array` in which label k of replicate r takes `permutation[r, k]`."""
    result = array.copy()
    for order in np.unique(permutation, axis=0):
        changed_labels = np.flatnonzero(order != np.arange(len(order)))
        if not len(changed_labels):
            continue
        replicate_indices = np.flatnonzero((permutation == order).all(1))
        block = array[replicate_indices]
        for label in changed_labels:
            target_indices = _list_indices(mixture.component_slots[label], is_unconstrained)
            source_indices = _list_indices(mixture.component_slots[order[label]], is_unconstrained)
            result[replicate_indices[:, None], target_indices] = block[:, source_indices]
        for slot in mixture.weight_slots:
            shape = slot.unconstrained_shape if is_unconstrained else slot.shape
            indices = _list_indices([slot], is_unconstrained).reshape(-1, shape[-1])
            permuted_weights = _permute_weights(block[:, indices], order)
            result[replicate_indices[:, None, None], indices] = permuted_weights
    return result


def _permute_weights(values: Array, order: Array) -> Array:
    """Permute axis 2: one weight per component, or the log-odds of the others against the first."""
    if values.shape[2] == len(order):
        return values[:, :, order]
    log_odds = np.insert(values, 0, 0, axis=2)[:, :, order]
    with np.errstate(invalid="ignore"):
        return log_odds[:, :, 1:] - log_odds[:, :, :1]


def _list_indices(slots: list[Slot], is_unconstrained: bool) -> Array:
    slices = [
        slot.unconstrained_slice if is_unconstrained else slot.constrained_slice for slot in slots
    ]
    return np.concatenate(
        [np.arange(index_slice.start, index_slice.stop) for index_slice in slices]
    )
