"""The autodiff kernels: derivatives of a density in its linear predictors and other parameters.

Design matrices and coefficients never appear here, so one compiled program serves every formula.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxml.data.dataset import Dataset
from jaxml.parameters.layout import Layout
from jaxml.runtime.arrays import Array, Shape

STATIC_FIELD_METADATA = {"static": True}

ZERO_LOG_PROB_TOLERANCE = 1e-13
"""A log-probability of smaller magnitude is treated as 0 plus rounding error."""


class DensityInputs(NamedTuple):
    """The arguments in which a density is differentiated.

    Gradients use the same structure. So do tangents, with a leading axis of directions.

    Attributes:
        predictors: The linear predictors, with shape (predictor_count, row_count).
        other_params: The unconstrained parameters outside the linear predictors, as a vector.
    """

    predictors: Array
    other_params: Array


class PenaltyTerm:
    """A `Density.log_prob` that is already a pytree of its arrays, and so needs no tracing."""

    is_reverse_only = False

    @property
    def index_checked(self) -> Self:
        return self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Density:
    """A log-density as an argument of compiled code.

    Each function is a pytree of the arrays that it captured.

    Attributes:
        log_prob: If `is_row_wise`, maps `(params, row, predictors)` to that row's log-likelihood.
            Otherwise maps `(params, columns)` to all the terms of the log-likelihood.
        support: Maps `(*row)` to whether the row is in the support.
        layout: The layout of the parameters outside the linear predictors.
        predictor_shapes: The shape of each linear predictor in one row.
        is_row_wise: Whether `log_prob` takes one row at a time.
        limit_column_indices: The columns in which an infinite value is valid and means unbounded.
        should_freeze_certain_rows: Whether a row with probability 1 gets derivatives of 0. A naive
            formula, such as the logarithm of a sigmoid's complement, makes them NaN.
    """

    log_prob: Any
    support: Callable[..., Array] | None
    layout: Layout = field(metadata=STATIC_FIELD_METADATA)
    predictor_shapes: tuple[Shape, ...] = field(default=(), metadata=STATIC_FIELD_METADATA)
    is_row_wise: bool = field(default=False, metadata=STATIC_FIELD_METADATA)
    limit_column_indices: tuple[int, ...] = field(default=(), metadata=STATIC_FIELD_METADATA)
    should_freeze_certain_rows: bool = field(default=False, metadata=STATIC_FIELD_METADATA)

    @property
    def predictor_count(self) -> int:
        """The number of scalar linear predictors in one row."""
        return sum(map(math.prod, self.predictor_shapes))

    def evaluate_terms(
        self, params: Any, columns: Any, predictors: Any, should_validate: bool = False
    ) -> Array:
        """Return the log-likelihood of each row.

        Args:
            params: The constrained parameters of `layout`, by name.
            columns: The data arrays.
            predictors: One array of shape (row_count, *shape) per entry of `predictor_shapes`.
            should_validate: Whether an out-of-range index reads NaN instead of being clamped.
        """
        log_prob = self.log_prob.index_checked if should_validate else self.log_prob
        if self.should_freeze_certain_rows:
            log_prob = functools.partial(_evaluate_with_certain_row_frozen, log_prob)
        if self.is_row_wise:
            return jax.vmap(log_prob, (None, 0, 0))(params, list(columns), list(predictors))
        return log_prob(params, list(columns))


def _evaluate_with_certain_row_frozen(log_prob: Callable[..., Array], *arguments: Any) -> Array:
    """Return `log_prob(*arguments)`, with derivatives of 0 if the probability is 1."""
    constants = jax.lax.stop_gradient(arguments)
    term = log_prob(*constants)
    is_certain = jnp.abs(term) < ZERO_LOG_PROB_TOLERANCE
    arguments = jax.tree.map(functools.partial(jnp.where, is_certain), constants, arguments)
    return jnp.where(is_certain, term, log_prob(*arguments))


def compute_density_derivatives(
    density: Density, dataset: Dataset, inputs: DensityInputs, tangents: DensityInputs
) -> tuple[Array, DensityInputs, DensityInputs]:
    """Return the loss at `inputs`, its gradient, and its Hessian times each of `tangents`.

    The loss is NaN if a row is outside the support or an index is out of range.
    """

    def compute_gradient(inputs: DensityInputs) -> tuple[DensityInputs, Array]:
        return jax.grad(compute_loss_and_terms, has_aux=True)(inputs)

    def compute_loss_and_terms(inputs: DensityInputs) -> tuple[Array, Array]:
        terms = _compute_terms(density, dataset, inputs)
        # The guard of `sum_weighted_terms` changes no derivative, but each would recompute it.
        return -jnp.sum(terms if dataset.weights is None else dataset.weights * terms), terms

    def compute_jvp(tangent: DensityInputs) -> Any:
        return jax.jvp(compute_gradient, (inputs,), (tangent,), has_aux=True)

    if not len(tangents.other_params):
        gradient, terms = compute_gradient(inputs)
        products = tangents
    elif density.log_prob.is_reverse_only:
        # The Hessian is symmetric, so the gradient's VJP equals its JVP.
        gradient, vjp, terms = jax.vjp(compute_gradient, inputs, has_aux=True)
        (products,) = jax.vmap(vjp)(tangents)
    else:
        gradient, products, terms = jax.vmap(compute_jvp, out_axes=(None, 0, None))(tangents)
    if (
        density.log_prob.index_checked is not density.log_prob
        or density.layout.exact_zeros_layout != density.layout
    ):
        terms = _compute_terms(density, dataset, inputs, should_validate=True)
    terms = jnp.where(compute_support_mask(density, dataset), terms, jnp.nan)
    return -sum_weighted_terms(terms, dataset.weights), gradient, products


def compute_density_scores(
    density: Density, dataset: Dataset, inputs: DensityInputs, tangents: DensityInputs
) -> tuple[Array, DensityInputs, DensityInputs]:
    """Return each row's unweighted log-likelihood, and its derivative along each of `tangents`.

    The result has the structure of `compute_density_derivatives`, so that the same evaluators run
    both. The loss is 0. The `predictors` of the second item are the log-likelihoods, with shape
    (1, row_count), and those of the third are the derivatives, (tangent_count, 1, row_count).
    """

    def compute_row_terms(inputs: DensityInputs) -> Array:
        return _compute_terms(density, dataset, inputs).reshape(1, -1)

    def compute_jvp(tangent: DensityInputs) -> Any:
        return jax.jvp(compute_row_terms, (inputs,), (tangent,))

    if density.log_prob.is_reverse_only:
        terms, vjp = jax.vjp(compute_row_terms, inputs)
        transposed_vjp = jax.vjp(vjp, jnp.zeros_like(terms))[1]
        (scores,) = jax.vmap(lambda tangent: transposed_vjp((tangent,)))(tangents)
    else:
        terms, scores = jax.vmap(compute_jvp, out_axes=(None, 0))(tangents)
    return (
        jnp.zeros(()),
        DensityInputs(terms, inputs.other_params[:0]),
        DensityInputs(scores, tangents.other_params[:, :0]),
    )


def sum_weighted_terms(terms: Array, weights: Array | None) -> Array:
    """Return the weighted sum of `terms`, in which a non-finite term of weight 0 counts as 0.

    A finite term of weight 0 is kept, because it is the sum's derivative in that weight.
    """
    if weights is None:
        return jnp.sum(terms)
    return jnp.sum(weights * jnp.where((weights == 0) & ~jnp.isfinite(terms), 0, terms))


def _compute_terms(
    density: Density, dataset: Dataset, inputs: DensityInputs, should_validate: bool = False
) -> Array:
    predictors = []
    start_index = 0
    for shape in density.predictor_shapes:
        stop_index = start_index + math.prod(shape)
        predictors.append(inputs.predictors[start_index:stop_index].T.reshape(-1, *shape))
        start_index = stop_index
    layout = density.layout.exact_zeros_layout if should_validate else density.layout
    params = layout.unpack_params(inputs.other_params)
    terms = density.evaluate_terms(params, dataset.columns, predictors, should_validate)
    return jnp.asarray(terms, inputs.other_params.dtype)


def compute_support_mask(density: Density, dataset: Dataset) -> Array:
    """Return a mask of the rows that are in the support, finite, and of non-negative weight.

    Design matrices are not checked, because a non-finite entry makes the loss non-finite anyway.
    A density that is not row-wise may use NaN on purpose, so its data need not be finite.
    """
    support_mask: Array = True if dataset.weights is None else dataset.weights >= 0
    if density.is_row_wise:
        # Clipping makes an infinite limit finite, and leaves NaN as it is.
        columns = [
            column.clip(0, 1) if column_index in density.limit_column_indices else column
            for column_index, column in enumerate(dataset.columns)
        ]
        for array in jax.tree.leaves(columns):
            support_mask &= jnp.isfinite(array).all(tuple(range(1, array.ndim)))
    if (support := density.support) is not None:
        support_mask &= jax.vmap(lambda *row: jnp.all(support(*row)))(*dataset.columns)
    return support_mask
