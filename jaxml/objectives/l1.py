"""The elastic-net penalty as a function of the position."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxml.models.model import Model
from jaxml.parameters.layout import Layout
from jaxml.runtime.arrays import Array


@dataclass(frozen=True)
class L1Term:
    """`l1_weights @ abs(x) + l2_weights @ x**2 / 2`, divided by a power of the dispersion.

    Under softmax, x has a coefficient for every class: the contrasts plus the reference class's
    coefficient, which is chosen to minimise the penalty.

    Attributes:
        l1_weights: The l1 strength of each unconstrained coordinate.
        l2_weights: The l2 strength of each unconstrained coordinate.
        contrast_indices: For each softmax predictor, the indices of its coefficients, with shape
            (column_count, class_count - 1).
        dispersion_index: The index of the log of the dispersion; None if there is no such
            coordinate.
        dispersion_power: The power of the dispersion that divides the penalty.
    """

    l1_weights: Array
    l2_weights: Array
    contrast_indices: tuple[Array, ...]
    dispersion_index: int | None = None
    dispersion_power: int = 0

    @classmethod
    def create(cls, l1_weights: Array, l2_weights: Array, model: Model, layout: Layout) -> Self:
        """Return the term, with the contrasts and the dispersion taken from `model`."""
        softmax_indices = (
            layout.get_parameter_indices(predictor.coef_name)
            for predictor in model.predictors
            if predictor.has_contrasts
        )
        contrast_indices = tuple(indices for indices in softmax_indices if indices.shape[1])
        dispersion = model.description.dispersion
        slot = dispersion and layout.slots.get(dispersion.parameter)
        if not (dispersion and slot and layout.link_scale_mask[slot.unconstrained_offset]):
            return cls(l1_weights, l2_weights, contrast_indices)
        return cls(
            l1_weights,
            l2_weights,
            contrast_indices,
            dispersion_index=slot.unconstrained_offset,
            dispersion_power=dispersion.power,
        )

    def compute_scale(self, position: Array) -> Array:
        """Return `dispersion ** -dispersion_power`, the factor on the weights at each position."""
        if self.dispersion_index is None:
            return 1.0
        return np.exp(-self.dispersion_power * position[..., self.dispersion_index])

    def compute_references(self, position: Array) -> Array:
        """Return the reference class's coefficient for each column of each softmax predictor."""
        references = [
            compute_reference_coefficients(
                position[..., indices],
                self.l1_weights[indices[:, 0]],
                self.l2_weights[indices[:, 0]],
            )
            for indices in self.contrast_indices
        ]
        return np.concatenate([position[..., :0], *references], axis=-1)

    def compute_penalty(self, position: Array) -> Array:
        """Return the penalty at each position."""
        coefficients = np.array(position, float)
        penalty = 0
        for indices in self.contrast_indices:
            weights = self.l1_weights[indices[:, 0]], self.l2_weights[indices[:, 0]]
            references = compute_reference_coefficients(coefficients[..., indices], *weights)
            coefficients[..., indices] += references[..., None]
            penalty += sum_elastic_net(references, *weights)
        penalty += sum_elastic_net(coefficients, self.l1_weights, self.l2_weights)
        return np.where(penalty == 0, 0, penalty * self.compute_scale(position))


def sum_elastic_net(coefficients: Array, l1_weights: Array, l2_weights: Array) -> Array:
    return np.abs(coefficients) @ l1_weights + coefficients**2 @ l2_weights / 2


def compute_reference_coefficients(contrasts: Array, l1_weights: Array, l2_weights: Array) -> Array:
    """Return the shift of each row of `[0, *contrasts]` that minimises its elastic-net penalty.

    If the l2 weight is 0, the shift is minus a median; of several, the one nearest to 0.

    Args:
        contrasts: Coefficients against the reference class, (..., column_count, class_count - 1).
        l1_weights: The l1 strength of each column.
        l2_weights: The l2 strength of each column.
    """
    breakpoints = np.sort(-np.insert(contrasts, 0, 0, axis=-1), axis=-1)
    class_count = breakpoints.shape[-1]
    # The penalty's right derivative at each breakpoint. The derivative is linear between
    # breakpoints, and crosses 0 at the minimum.
    l1_derivatives = l1_weights[:, None] * (2 * np.arange(1, class_count + 1) - class_count)
    right_derivatives = l1_derivatives + l2_weights[:, None] * (
        class_count * breakpoints - breakpoints.sum(-1, keepdims=True)
    )
    increasing_mask = (right_derivatives > 0) | ((right_derivatives == 0) & (breakpoints >= 0))
    last_mask = np.arange(class_count) == class_count - 1
    crossing_index = (increasing_mask | last_mask).argmax(-1, keepdims=True)
    upper_breakpoint = np.take_along_axis(breakpoints, crossing_index, -1)[..., 0]
    right_derivative = np.take_along_axis(right_derivatives, crossing_index, -1)[..., 0]
    left_derivative = right_derivative - 2 * l1_weights
    second_derivative = np.where(l2_weights > 0, class_count * l2_weights, np.inf)
    return upper_breakpoint - np.maximum(left_derivative, 0) / second_derivative
