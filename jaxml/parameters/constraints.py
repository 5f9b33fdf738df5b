"""Parameter constraints: smooth maps from unconstrained numbers onto a parameter's range.

The inverse link of a regression is such a map too. Every method accepts leading batch axes.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxml.parameters.logistic import compute_log_sigmoid_pair, compute_sigmoid_pair
from jaxml.runtime.arrays import Array, Shape, get_namespace


@dataclass(frozen=True)
class Constraint:
    """The identity map onto the real line, and the base class of the other constraints.

    Attributes:
        is_elementwise: Whether each constrained entry depends only on one unconstrained entry.
        is_bounded: Whether the range has a boundary, so that the map is not the identity.
    """

    is_elementwise = True
    is_bounded = False

    def __str__(self) -> str:
        return "finite"

    def to_constrained(self, unconstrained: Array) -> Array:
        """Map unconstrained numbers to a value in the range."""
        return unconstrained

    def to_unconstrained(self, value: Array) -> Array:
        """Invert `to_constrained`. The result is not finite for a `value` outside the range."""
        return value

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        """Return the unconstrained shape of a parameter whose value has this `shape`."""
        return shape

    def create_default_value(self, shape: Shape) -> Array:
        """Return a constrained initial value for a parameter that has no other."""
        return self.to_constrained(np.zeros(self.get_unconstrained_shape(shape)))

    def get_log_scale_mask(self, unconstrained_shape: Shape) -> Array:
        """Return the mask of the unconstrained entries that are logs or logits, and so unitless."""
        return np.full(unconstrained_shape, self.is_bounded)

    def compute_derivative(self, unconstrained: Array) -> Array:
        """Return the derivative of an elementwise `to_constrained`, on the host."""
        return np.ones_like(unconstrained)

    def compute_log(self, unconstrained: Array) -> Array:
        """Return log x, where x is `to_constrained(unconstrained)`."""
        return jnp.log(self.to_constrained(unconstrained))

    def compute_log_pair(self, unconstrained: Array) -> tuple[Array, Array]:
        """Return log x and log(1 - x), where x is `to_constrained(unconstrained)`."""
        return self.compute_log(unconstrained), jnp.log1p(-self.to_constrained(unconstrained))

    def compute_limit(self, unconstrained: Array, divergence_signs: Array) -> tuple[Array, Array]:
        """Return the limit of the constrained value as some unconstrained entries diverge.

        Args:
            unconstrained: The current unconstrained values.
            divergence_signs: For each entry, +1 or -1 if it tends to that infinity, or else 0.

        Returns:
            The limit, and the mask of its entries that are at the boundary of the range.
        """
        limit = np.where(
            divergence_signs == 0, unconstrained, np.copysign(np.inf, divergence_signs)
        )
        return self.to_constrained(limit), divergence_signs != 0

    def list_marginal_constraints(self, shape: Shape) -> list[tuple["Constraint", Any]]:
        """Return the marginal range of each entry, as pairs of a constraint and an entry mask."""
        return [(self.select_entries(shape, slice(None)), np.ones(shape, bool))]

    def select_entries(self, shape: Shape, flat_index: int | slice) -> "Constraint":
        """Return this elementwise constraint for `value.ravel()[flat_index]`, given its `shape`."""
        return self

    def check_shape(self, name: str, shape: Shape) -> None:
        """Raise ValueError if this constraint cannot apply to a parameter of this `shape`."""


@dataclass(frozen=True)
class Fixed(Constraint):
    """A constant that the density receives unchanged, even at the boundary of its range."""

    def to_constrained(self, unconstrained: Array) -> Array:
        if isinstance(unconstrained, jax.Array):
            return jax.lax.stop_gradient(unconstrained)
        return unconstrained


@dataclass(frozen=True)
class Positive(Constraint):
    """Positive numbers, parameterised by their logarithms."""

    is_bounded = True

    def __str__(self) -> str:
        return "positive"

    def to_constrained(self, unconstrained: Array) -> Array:
        return get_namespace(unconstrained).exp(unconstrained)

    def to_unconstrained(self, value: Array) -> Array:
        return get_namespace(value).log(value)

    def compute_derivative(self, unconstrained: Array) -> Array:
        return np.exp(unconstrained)

    def compute_log(self, unconstrained: Array) -> Array:
        return unconstrained


@dataclass(frozen=True)
class Interval(Constraint):
    """Numbers between `low` and `high`, parameterised by the logit of their relative position."""

    low: float = 0.0
    high: float = 1.0
    is_bounded = True

    def __str__(self) -> str:
        return f"strictly between {self.low:g} and {self.high:g}"

    def to_constrained(self, unconstrained: Array) -> Array:
        p, q = compute_sigmoid_pair(unconstrained)
        return q * self.low + p * self.high

    def to_unconstrained(self, value: Array) -> Array:
        xp = get_namespace(value)
        return xp.log(value - self.low) - xp.log(self.high - value)

    def compute_derivative(self, unconstrained: Array) -> Array:
        p, q = compute_sigmoid_pair(unconstrained)
        return (self.high - self.low) * p * q


@dataclass(frozen=True)
class Unit(Interval):
    """Probabilities, parameterised by their logits. Their logarithms are accurate in both tails."""

    def to_constrained(self, unconstrained: Array) -> Array:
        return compute_sigmoid_pair(unconstrained)[0]

    def compute_log(self, unconstrained: Array) -> Array:
        return compute_log_sigmoid_pair(unconstrained)[0]

    def compute_log_pair(self, unconstrained: Array) -> tuple[Array, Array]:
        return compute_log_sigmoid_pair(unconstrained)


@dataclass(frozen=True)
class Simplex(Constraint):
    """Probabilities along the last axis, parameterised by log-odds against the first entry."""

    is_elementwise = False
    is_bounded = True

    def __str__(self) -> str:
        return "positive numbers that sum to 1"

    def to_constrained(self, unconstrained: Array) -> Array:
        return get_namespace(unconstrained).exp(self.compute_log(unconstrained))

    def to_unconstrained(self, value: Array) -> Array:
        xp = get_namespace(value)
        sums_to_one = xp.abs(value.sum(-1, keepdims=True) - 1) < 1e-5
        return xp.where(sums_to_one, xp.log(value[..., 1:] / value[..., :1]), xp.nan)

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)

    def compute_log(self, unconstrained: Array) -> Array:
        return _compute_log_softmax(_prepend_reference_logit(unconstrained))

    def compute_limit(self, unconstrained: Array, divergence_signs: Array) -> tuple[Array, Array]:
        # Entries that diverge together keep their ratios, so a large finite shift gives the limit.
        value = self.to_constrained(unconstrained + 1000.0 * divergence_signs)
        return value, (value == 0) | (value == 1)

    def list_marginal_constraints(self, shape: Shape) -> list[tuple[Constraint, Any]]:
        return Unit().list_marginal_constraints(shape)


@dataclass(frozen=True)
class SimplexWithZeros(Simplex):
    """A simplex with some entries fixed at 0.

    Attributes:
        flat_zero_mask: The flattened mask of the entries that are fixed at 0.
        shape: The shape of the constrained value.
        has_exact_zeros: Whether those entries are exactly 0 in JAX, as they are in NumPy. Otherwise
            they are negligible positive numbers, because a density may take their logarithm, which
            has no derivatives at 0.
    """

    flat_zero_mask: tuple[bool, ...]
    shape: Shape
    has_exact_zeros: bool = False

    @property
    def zero_mask(self) -> Array:
        return np.reshape(self.flat_zero_mask, self.shape)

    @property
    def fixed_mask(self) -> Array:
        """The mask of unused unconstrained entries. Log-odds are against the first nonzero one."""
        return (self.zero_mask | self._reference_mask)[..., 1:]

    @property
    def _reference_mask(self) -> Array:
        return np.arange(self.shape[-1]) == self.zero_mask.argmin(-1, keepdims=True)

    def to_unconstrained(self, value: Array) -> Array:
        xp = get_namespace(value)
        reference = xp.where(self._reference_mask, value, 0).sum(-1, keepdims=True)
        return xp.log(xp.where(self.zero_mask, 1, value / reference))[..., 1:]

    def compute_log(self, unconstrained: Array) -> Array:
        xp = get_namespace(unconstrained)
        logits = _prepend_reference_logit(unconstrained)
        if xp is np or self.has_exact_zeros:
            log_zero = -np.inf
        else:
            log_zero = math.log(np.finfo(unconstrained.dtype).tiny) / 3
        log_probabilities = _compute_log_softmax(xp.where(self.zero_mask, -np.inf, logits))
        return xp.where(self.zero_mask, log_zero, log_probabilities)

    def compute_limit(self, unconstrained: Array, divergence_signs: Array) -> tuple[Array, Array]:
        value, diverged_mask = super().compute_limit(unconstrained, divergence_signs)
        has_divergence = (divergence_signs != 0).any(-1, keepdims=True)
        return value, diverged_mask & ~self.zero_mask & has_divergence


def _prepend_reference_logit(log_odds: Array) -> Array:
    xp = get_namespace(log_odds)
    return xp.concatenate([xp.zeros((*log_odds.shape[:-1], 1), log_odds.dtype), log_odds], axis=-1)


def _compute_log_softmax(logits: Array) -> Array:
    # The largest term is excluded from the sum and added by `log1p`. Otherwise the gradient of a
    # class whose probability is near 1 would round to 0.
    xp = get_namespace(logits)
    max_mask = xp.arange(logits.shape[-1]) == logits.argmax(-1, keepdims=True)
    logits = xp.where(max_mask, 0, logits - xp.where(max_mask, logits, 0).sum(-1, keepdims=True))
    return logits - xp.log1p(xp.where(max_mask, 0, xp.exp(logits)).sum(-1, keepdims=True))


@dataclass(frozen=True)
class Covariance(Constraint):
    """A symmetric positive-definite matrix, parameterised by its Cholesky factor.

    The unconstrained vector is the lower triangle in row-major order, with the logarithm of each
    diagonal entry.
    """

    is_elementwise = False
    is_bounded = True

    def __str__(self) -> str:
        return "a symmetric positive-definite matrix"

    def compute_cholesky_factor(self, unconstrained: Array) -> Array:
        """Return the lower-triangular factor L, where the constrained value is `L @ L.T`."""
        xp = get_namespace(unconstrained)
        size = math.isqrt(2 * unconstrained.shape[-1])
        row_indices, column_indices = np.indices((size, size))
        # The modulo keeps the indices of the upper triangle in range; those entries are zeroed.
        packed_indices = row_indices * (row_indices + 1) // 2 + column_indices % (row_indices + 1)
        lower = xp.where(column_indices <= row_indices, unconstrained[..., packed_indices], 0)
        diagonal_mask = row_indices == column_indices
        return xp.where(diagonal_mask, xp.exp(xp.where(diagonal_mask, lower, 0)), lower)

    def to_constrained(self, unconstrained: Array) -> Array:
        factor = self.compute_cholesky_factor(unconstrained)
        return factor @ factor.mT

    def to_unconstrained(self, value: Array) -> Array:
        row_indices, column_indices = np.tril_indices(value.shape[-1])
        xp = get_namespace(value)
        try:
            lower = xp.linalg.cholesky(value)[..., row_indices, column_indices]
        except np.linalg.LinAlgError:
            # JAX returns NaN for each matrix that is not positive definite, instead of raising.
            lower = np.asarray(jnp.linalg.cholesky(value))[..., row_indices, column_indices]
        symmetric_mask = xp.isclose(value, value.mT, atol=0)[..., row_indices, column_indices]
        diagonal_mask = row_indices == column_indices
        log_diagonal = xp.log(xp.where(diagonal_mask, lower, 1))
        return xp.where(symmetric_mask, xp.where(diagonal_mask, log_diagonal, lower), xp.nan)

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)

    def compute_limit(self, unconstrained: Array, divergence_signs: Array) -> tuple[Array, Array]:
        value = self.to_constrained(np.where(divergence_signs < 0, -np.inf, unconstrained))
        return value, np.broadcast_to(divergence_signs.any(-1)[..., None, None], value.shape)

    def list_marginal_constraints(self, shape: Shape) -> list[tuple[Constraint, Any]]:
        diagonal_mask = np.broadcast_to(np.eye(shape[-1], dtype=bool), shape)
        return [(Positive(), diagonal_mask), (Constraint(), ~diagonal_mask)]


@dataclass(frozen=True)
class Ordered(Constraint):
    """Numbers that increase along the last axis, parameterised by the first and log differences."""

    is_elementwise = False
    is_bounded = True

    def __str__(self) -> str:
        return "strictly increasing"

    def to_constrained(self, unconstrained: Array) -> Array:
        xp = get_namespace(unconstrained)
        differences = xp.exp(unconstrained[..., 1:])
        return xp.concatenate([unconstrained[..., :1], differences], axis=-1).cumsum(-1)

    def to_unconstrained(self, value: Array) -> Array:
        xp = get_namespace(value)
        return xp.concatenate([value[..., :1], xp.log(xp.diff(value))], axis=-1)

    def create_default_value(self, shape: Shape) -> Array:
        """Return the logit cut points that give every class the same probability."""
        cumulative_probabilities = np.arange(1, shape[-1] + 1) / (shape[-1] + 1)
        return np.broadcast_to(Unit().to_unconstrained(cumulative_probabilities), shape)

    def get_log_scale_mask(self, unconstrained_shape: Shape) -> Array:
        return np.broadcast_to(np.arange(unconstrained_shape[-1]) > 0, unconstrained_shape)

    def compute_limit(self, unconstrained: Array, divergence_signs: Array) -> tuple[Array, Array]:
        value, diverged_mask = super().compute_limit(unconstrained, divergence_signs)
        return value, diverged_mask | ~np.isfinite(value)

    def list_marginal_constraints(self, shape: Shape) -> list[tuple[Constraint, Any]]:
        return Constraint().list_marginal_constraints(shape)


class Parameter(NamedTuple):
    """The declaration of a parameter, which a function such as `positive` returns.

    Attributes:
        start: The initial value, which also sets the shape.
        constraint: The parameter's range, and its bijection to unconstrained values.
    """

    start: Any
    constraint: Constraint


def convert_to_parameter(declaration: Any) -> Parameter:
    """Return a `Parameter` unchanged, and any other initial value as an unconstrained one."""
    if isinstance(declaration, Parameter):
        return declaration
    return Parameter(declaration, Constraint())


def positive(start: ArrayLike) -> Parameter:
    """Declare a parameter whose entries are greater than 0.

    Args:
        start: The initial value, which also sets the shape. A fit raises ValueError if it starts
            from a value outside the range.

    Returns:
        A declaration to use in the `params` of a `Model`, or in `init=`.
    """
    return Parameter(start, Positive())


def unit(start: ArrayLike) -> Parameter:
    """Declare a parameter whose entries are strictly between 0 and 1.

    Args:
        start: The initial value, which also sets the shape. A fit raises ValueError if it starts
            from a value outside the range.

    Returns:
        A declaration to use in the `params` of a `Model`, or in `init=`.
    """
    return Parameter(start, Unit())


def simplex(start: ArrayLike) -> Parameter:
    """Declare a parameter of probabilities that sum to 1 along the last axis.

    Args:
        start: The initial value, of shape (..., classes). A fit raises ValueError if it starts
            from entries that are not positive or do not sum to 1. To set single entries to 0, use
            `fixed=`.

    Returns:
        A declaration to use in the `params` of a `Model`, or in `init=`.
    """
    return Parameter(start, Simplex())


def ordered(start: ArrayLike) -> Parameter:
    """Declare a parameter that strictly increases along the last axis, such as cut points.

    Args:
        start: The initial value, with at least one axis. A fit raises ValueError if it starts from
            entries that do not strictly increase.

    Returns:
        A declaration to use in the `params` of a `Model`, or in `init=`.

    Raises:
        ValueError: If `start` is a scalar.
    """
    if not np.ndim(start):
        raise ValueError(f"ordered needs a vector of increasing numbers, not {start!s}")
    return Parameter(start, Ordered())


def covariance(start: ArrayLike) -> Parameter:
    """Declare a parameter that is a symmetric positive-definite matrix.

    Args:
        start: The initial value, of shape (..., size, size). A fit raises ValueError if it starts
            from a matrix that is not symmetric and positive definite.

    Returns:
        A declaration to use in the `params` of a `Model`, or in `init=`.
    """
    return Parameter(start, Covariance())
