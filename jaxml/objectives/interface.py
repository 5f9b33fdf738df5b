"""`Objective`: the interface through which the solvers and the diagnosis evaluate a loss.

On the host, arrays are NumPy arrays and may have a leading axis of members. Inside compiled code
they are JAX arrays.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml.runtime.arrays import Array, Shape, get_namespace


class Derivatives(NamedTuple):
    """The loss at a position, its gradient, and either its Hessian or Hessian-vector products."""

    loss: Array
    gradient: Array
    curvature: Array


class DiagonalEstimate(NamedTuple):
    """The entries of the Hessian that a preconditioner uses, for each coordinate.

    Attributes:
        diagonal: The absolute value of the diagonal.
        intercept_couplings: For a coefficient, the entry that pairs it with its own intercept.
    """

    diagonal: Array
    intercept_couplings: Array


class Objective(ABC):
    """A loss as a function of the position, a vector of shape (..., size).

    A subclass must implement `evaluate_hessian_products`, and may override the rest for speed.
    """

    @abstractmethod
    def evaluate_hessian_products(self, position: Array, directions: Array) -> Derivatives:
        """Return the loss, the gradient, and the Hessian times each row of `directions`.

        `directions` has shape (..., direction_count, size), and `direction_count` may be 0.
        """

    def evaluate_gradient(self, position: Array) -> Derivatives:
        """Return the loss and the gradient, with an empty `curvature`."""
        no_directions = position[..., None, :][..., :0, :]
        return self.evaluate_hessian_products(position, no_directions)

    def evaluate_derivatives(self, position: Array, basis: Array | None = None) -> Derivatives:
        """Return the loss, gradient and Hessian, taken along the columns of `basis` if it is given.

        With `basis` this is as accurate as a QR solve, because each direction is multiplied by the
        data before anything is squared. Transforming the Hessian would lose twice as many digits.
        """
        if basis is None:
            return self.evaluate_hessian_products(position, create_identity_like(position))
        loss, gradient, products = self.evaluate_hessian_products(position, basis.mT)
        return Derivatives(loss, matvec(basis.mT, gradient), products @ basis)

    def create_hessian_matvec(self, position: Array) -> Callable[[Array], Array]:
        """Return a function, for repeated calls, that multiplies one direction by the Hessian."""

        def multiply_by_hessian(direction: Array) -> Array:
            derivatives = self.evaluate_hessian_products(position, direction[..., None, :])
            return derivatives.curvature[..., 0, :]

        return multiply_by_hessian

    def restrict_to_coordinates(self, coordinate_mask: Array) -> "Objective | None":
        """Return a faster objective for one member's positions that are 0 outside the mask.

        Its derivatives in the other coordinates are arbitrary. Return None if it is no faster.
        """
        return None

    def estimate_hessian_diagonal(self, position: Array) -> DiagonalEstimate:
        probe = np.broadcast_to(
            draw_random_signs(position.shape[-1:], position.dtype), position.shape
        )
        diagonal = abs(self.create_hessian_matvec(position)(probe))
        return DiagonalEstimate(diagonal, np.zeros_like(diagonal))


class CompositeObjective(Objective):
    """An objective whose every result is the sum of its components' results."""

    @abstractmethod
    def map_components[Result](
        self, function: Callable[..., Result], *arguments: Any
    ) -> Iterable[Result]:
        """Return `function(component, *arguments)` for each component.

        An implementation may cache compiled code by the identity of `function`, so pass a
        module-level function rather than a new closure.
        """

    def evaluate_hessian_products(self, position: Array, directions: Array) -> Derivatives:
        return _sum_trees(self.map_components(_evaluate_hessian_products, position, directions))

    def evaluate_derivatives(self, position: Array, basis: Array | None = None) -> Derivatives:
        return _sum_trees(self.map_components(_evaluate_derivatives, position, basis))

    def estimate_hessian_diagonal(self, position: Array) -> DiagonalEstimate:
        return _sum_trees(self.map_components(_estimate_hessian_diagonal, position))


@dataclass(frozen=True)
class SumObjective(CompositeObjective):
    """The sum of `components`. `map_function` works like `map`, and may use several threads."""

    components: tuple[Objective, ...]
    map_function: Callable[..., Iterable[Any]] = map

    def map_components[Result](
        self, function: Callable[..., Result], *arguments: Any
    ) -> Iterable[Result]:
        return self.map_function(lambda component: function(component, *arguments), self.components)

    def restrict_to_coordinates(self, coordinate_mask: Array) -> Objective | None:
        restricted = [part.restrict_to_coordinates(coordinate_mask) for part in self.components]
        if all(part is None for part in restricted):
            return None
        pairs = zip(restricted, self.components, strict=True)
        components = tuple(old if new is None else new for new, old in pairs)
        return SumObjective(components, self.map_function)

    def create_hessian_matvec(self, position: Array) -> Callable[[Array], Array]:
        matvecs = list(self.map_components(_create_hessian_matvec, position))

        def multiply_by_hessian(direction: Array) -> Array:
            products = self.map_function(lambda multiply: multiply(direction), matvecs)
            return functools.reduce(operator.add, products)

        return multiply_by_hessian


def sum_objectives(
    *components: Objective, map_function: Callable[..., Iterable[Any]] = map
) -> Objective:
    """Return a `SumObjective`, or the component itself if there is only one."""
    return components[0] if len(components) == 1 else SumObjective(components, map_function)


def matvec(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector` for each member."""
    if isinstance(matrix, np.ndarray) and isinstance(vector, np.ndarray):
        return (matrix @ vector[..., None])[..., 0]
    # XLA fuses a small product best if it is written as a sum.
    return (matrix * vector[..., None, :]).sum(-1)


def create_identity_like(vector: Array) -> Array:
    """Return identity matrices of shape (..., size, size) for a `vector` of shape (..., size)."""
    identity = np.eye(vector.shape[-1], dtype=vector.dtype)
    if vector.ndim == 1:
        return identity
    return get_namespace(vector).broadcast_to(identity, (*vector.shape, vector.shape[-1]))


def draw_random_signs(shape: Shape, dtype: Any) -> Array:
    """Return random entries of +1 and -1, from a fixed seed.

    In a matrix's product with them, off-diagonal entries do not systematically add up or cancel.
    """
    return (2 * np.random.default_rng(0).integers(2, size=shape, dtype=np.int8) - 1).astype(dtype)


def _sum_trees[Tree](trees: Iterable[Tree]) -> Tree:
    return functools.reduce(functools.partial(jax.tree.map, operator.add), trees)


# The arguments of `map_components`. Unlike an unbound method such as
# `Objective.evaluate_derivatives`, each one dispatches to the component's override.


def _evaluate_hessian_products(
    objective: Objective, position: Array, directions: Array
) -> Derivatives:
    return objective.evaluate_hessian_products(position, directions)


def _evaluate_derivatives(
    objective: Objective, position: Array, basis: Array | None
) -> Derivatives:
    return objective.evaluate_derivatives(position, basis)


def _estimate_hessian_diagonal(objective: Objective, position: Array) -> DiagonalEstimate:
    return objective.estimate_hessian_diagonal(position)


def _create_hessian_matvec(objective: Objective, position: Array) -> Callable[[Array], Array]:
    return objective.create_hessian_matvec(position)
