"""Maxima at which the Fisher information is infinite, so that standard errors are invalid."""

from collections.abc import Callable

import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.models.description import RegularityLimit
from jaxml.models.model import Model
from jaxml.parameters.layout import Layout
from jaxml.runtime.arrays import Array


def find_violated_limits(
    model: Model, layout: Layout, positions: Array, get_dataset: Callable[[int], Dataset]
) -> Array:
    """Return which of the model's `regularity_limits` each position violates: (limits, members).

    `get_dataset` maps a member index to its data. It is called only if a limited parameter has a
    linear predictor, in which case the parameter must be above its limit in every row.
    """
    limits = model.description.regularity_limits
    violation_mask = np.zeros((len(limits), len(positions)), bool)
    with np.errstate(all="ignore"):
        for index, limit in enumerate(limits):
            minima = _compute_minima(model, layout, limit.parameter, positions, get_dataset)
            violation_mask[index] = minima <= limit.lower
    return violation_mask


def mask_nonregular_covariance(
    covariance_factor: Array, nonregular_mask: Array, fixed_mask: Array
) -> Array:
    """Return `covariance_factor` with NaN for the unfixed coordinates of non-regular members."""
    if not nonregular_mask.any():
        return covariance_factor
    return np.where((nonregular_mask[:, None] & ~fixed_mask)[..., None], np.nan, covariance_factor)


def describe_violation(limit: RegularityLimit) -> str:
    return (
        f"With {limit.parameter} at or below {limit.lower:g} the Fisher information is infinite, "
        "so there are no standard errors or Wald intervals."
    )


def _compute_minima(
    model: Model, layout: Layout, name: str, positions: Array, get_dataset: Callable[[int], Dataset]
) -> Array:
    """Return the minimum of the parameter `name` over the rows of each member."""
    if name in layout.slots:
        slot = layout.slots[name]
        values = slot.constraint.to_constrained(slot.extract_unconstrained(positions))
        return values.reshape(len(positions), -1).min(1)
    minima = np.full(len(positions), np.inf)
    for predictor, link in zip(model.predictors, model.description.links, strict=True):
        if link.parameter != name:
            continue
        for member_index, position in enumerate(positions):
            dataset = get_dataset(member_index)
            link_values = predictor.evaluate_row(layout.unpack_params(position), *dataset.columns)
            values = np.asarray(link.function.to_constrained(link_values))
            used_mask = True if dataset.weights is None else np.asarray(dataset.weights) > 0
            minima[member_index] = values.min(initial=np.inf, where=used_mask)
    return minima
