"""The `l2` penalty. It is quadratic, so as an objective it needs no autodiff or compilation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxml.objectives.density import STATIC_FIELD_METADATA, PenaltyTerm
from jaxml.objectives.interface import Derivatives, DiagonalEstimate, Objective
from jaxml.parameters.layout import Layout
from jaxml.parameters.linked_values import ParameterValues
from jaxml.runtime.arrays import Array, get_namespace


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RidgeTerm(PenaltyTerm, Objective):
    """The ridge penalty. Its `Objective` methods are valid only if `is_quadratic`.

    Contrasts are centred on the mean of all classes, so that the reference class does not matter.

    Attributes:
        strengths: For each penalised parameter, an array that broadcasts against it.
        layout: The layout of all the parameters.
        coefficient_specs: For each penalised parameter, its name, and whether its last axis holds
            contrasts against a reference class.
    """

    strengths: tuple[Array, ...]
    layout: Layout = field(metadata=STATIC_FIELD_METADATA)
    coefficient_specs: tuple[tuple[str, bool], ...] = field(metadata=STATIC_FIELD_METADATA)

    def __call__(self, params: ParameterValues, columns: Any) -> Array:
        """Return minus the penalty, as a term of the log-likelihood."""
        twice_penalty = sum(
            (params[name] * self._compute_coefficient_gradient(name, params[name])).sum()
            for name, _ in self.coefficient_specs
        )
        return -twice_penalty / 2

    @property
    def is_quadratic(self) -> bool:
        """Whether the penalty is quadratic in the unconstrained coordinates too."""
        return not any(
            self.layout.slots[name].constraint.is_bounded for name, _ in self.coefficient_specs
        )

    def evaluate_hessian_products(self, position: Array, directions: Array) -> Derivatives:
        gradient = self._multiply_by_hessian(position)
        return Derivatives(
            (position * gradient).sum(-1) / 2, gradient, self._multiply_by_hessian(directions)
        )

    def create_hessian_matvec(self, position: Array) -> Callable[[Array], Array]:
        return self._multiply_by_hessian

    def estimate_hessian_diagonal(self, position: Array) -> DiagonalEstimate:
        diagonal = np.zeros_like(position)
        for (name, _), strength in zip(self.coefficient_specs, self.strengths, strict=True):
            diagonal[..., self.layout.get_parameter_indices(name)] = strength
        return DiagonalEstimate(diagonal, np.zeros_like(diagonal))

    def _multiply_by_hessian(self, vectors: Array) -> Array:
        xp = get_namespace(vectors, *self.strengths)
        products = []
        for name, slot in self.layout.slots.items():
            entries = vectors[..., slot.unconstrained_slice]
            if name in dict(self.coefficient_specs):
                coefficients = slot.extract_unconstrained(vectors)
                gradient = self._compute_coefficient_gradient(name, coefficients)
                products.append(gradient.reshape(entries.shape))
            else:
                products.append(xp.zeros_like(entries))
        return xp.concatenate(products, axis=-1)

    def _compute_coefficient_gradient(self, name: str, coefficients: Array) -> Array:
        index = list(dict(self.coefficient_specs)).index(name)
        _, has_contrasts = self.coefficient_specs[index]
        if has_contrasts:
            class_count = coefficients.shape[-1] + 1
            coefficients = coefficients - coefficients.sum(-1, keepdims=True) / class_count
        return self.strengths[index] * coefficients
