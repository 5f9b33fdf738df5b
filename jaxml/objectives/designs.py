"""Design matrices as linear operators, with the products that a regression needs.

Data rows are on the last axis of the operands and results, because CPUs vectorise over that axis.
In shapes, `width` is the number of columns of X, plus 1 if there is an intercept.
"""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.runtime.arrays import Array, get_namespace

_MIN_ZERO_COPY_COLUMN_COUNT = 16
_GRAM_BLOCK_ROW_COUNT = 4096

_LEADING_BIT_COUNT = 20
"""In float64, products of numbers with this many bits are exact, as are sums of thousands."""


class TransposedDesign(NamedTuple):
    """X transposed, with shape (..., width, row_count). An intercept is a first row of ones."""

    columns: Array

    def matvec(self, coefficients: Array) -> Array:
        """Multiply by X, mapping (..., count, width) to (..., count, row_count)."""
        return _multiply_matrices(coefficients, self.columns)

    def rmatvec(self, row_values: Array) -> Array:
        """Multiply by X transposed, mapping (..., count, row_count) to (..., count, width)."""
        if isinstance(self.columns, jax.Array):
            # XLA would copy the transpose.
            return _contract_axis(row_values, self.columns, 1)
        return _multiply_matrices(row_values, self.columns.mT)

    def compute_elementwise_square(self) -> "TransposedDesign":
        return TransposedDesign(self.columns**2)

    def compute_gram_matrix(self, weights: Array, other: Any) -> Array:
        """Return `X.T @ diag(w) @ Z` for each w in `weights`, where Z is the design `other`.

        `weights` has shape (..., count, row_count), and the result (..., width, count * Z's width).
        """
        weighted_columns = self.columns[..., :, None, :] * weights[..., None, :, :]
        *batch_shape, width, count, row_count = weighted_columns.shape
        products = other.rmatvec(weighted_columns.reshape(*batch_shape, width * count, row_count))
        return products.reshape(*batch_shape, width, count * products.shape[-1])


class CompensatedDesign(TransposedDesign):
    """A design for ill-conditioned problems, with a millionth of the gradient's rounding error."""

    def rmatvec(self, row_values: Array) -> Array:
        if row_values.shape[-2] > 1:
            return super().rmatvec(row_values)
        rounded_matrix = _round_to_leading_bits(self.columns).mT
        rounded_values = _round_to_leading_bits(row_values)
        # The first product is exact, and the other two are small corrections.
        return rounded_values @ rounded_matrix + (
            (row_values - rounded_values) @ rounded_matrix
            + row_values @ (self.columns.mT - rounded_matrix)
        )


class ZeroCopyDesign(NamedTuple):
    """X in its original layout, with the methods of `TransposedDesign`.

    BLAS multiplies a wide matrix efficiently in any layout, so a copy costs more than it saves.
    """

    matrix: Any
    has_intercept: bool

    def matvec(self, coefficients: Array) -> Array:
        slopes = coefficients[..., int(self.has_intercept) :]
        if isinstance(self.matrix, jax.Array):
            product = _contract_axis(slopes, self.matrix, 1)
        else:
            slopes = slopes.reshape(math.prod(slopes.shape[:-1]), slopes.shape[-1])
            product = (self.matrix @ slopes.T).T
        product = product.reshape(*coefficients.shape[:-1], self.matrix.shape[0])
        if self.has_intercept:
            product += coefficients[..., :1]
        return product

    def rmatvec(self, row_values: Array) -> Array:
        products = _multiply_matrices(row_values, self.matrix)
        if not self.has_intercept:
            return products
        # Concatenate the transposes, to match the memory order of a sparse product.
        intercept_products = row_values.sum(-1)[..., None, :]
        return get_namespace(products).concatenate([intercept_products, products.mT], -2).mT

    def compute_elementwise_square(self) -> "ZeroCopyDesign":
        return ZeroCopyDesign(self.matrix * self.matrix, self.has_intercept)

    def compute_gram_matrix(self, weights: Array, other: Any) -> Array:
        if other is not self or weights.size > weights.shape[-1] or not weights.min() >= 0:
            return create_transposed_design(*self).compute_gram_matrix(weights, other)
        # Scaling both factors by sqrt(weights) makes the product symmetric, which halves the work.
        sqrt_weights = np.sqrt(weights.reshape(-1, 1))
        row_count = len(sqrt_weights)
        intercept_count = int(self.has_intercept)
        width = intercept_count + self.matrix.shape[1]
        buffer = np.empty_like(self.matrix, shape=(min(row_count, _GRAM_BLOCK_ROW_COUNT), width))
        gram = 0
        for start_index in range(0, row_count, _GRAM_BLOCK_ROW_COUNT):
            block_slice = slice(start_index, start_index + _GRAM_BLOCK_ROW_COUNT)
            row_scales = sqrt_weights[block_slice]
            scaled_block = buffer[: len(row_scales)]
            scaled_block[:, :intercept_count] = row_scales
            np.multiply(self.matrix[block_slice], row_scales, out=scaled_block[:, intercept_count:])
            gram += scaled_block.T @ scaled_block
        return np.reshape(gram, (*weights.shape[:-2], width, width))


class SubsetDesign(NamedTuple):
    """A copy of some columns of X, which acts as X with zeros in the other columns.

    Attributes:
        design: The selected columns.
        column_mask: (width,). Which columns they are.
    """

    design: TransposedDesign
    column_mask: Array

    def matvec(self, coefficients: Array) -> Array:
        return self.design.matvec(coefficients[..., self.column_mask])

    def rmatvec(self, row_values: Array) -> Array:
        products = np.zeros((*row_values.shape[:-1], len(self.column_mask)), row_values.dtype)
        products[..., self.column_mask] = self.design.rmatvec(row_values)
        return products


class ColumnDesign(NamedTuple):
    """X as separate columns under a trace, with the products of `TransposedDesign`.

    A GPU computes all the sums of one product in a single pass, and stores no intermediate matrix.
    """

    columns: tuple[Array, ...]

    def matvec(self, coefficients: Array) -> Array:
        def combine_columns(weights: Array) -> Array:
            return functools.reduce(operator.add, map(operator.mul, weights, self.columns))

        return jnp.stack(list(map(combine_columns, coefficients)))

    def rmatvec(self, row_values: Array) -> Array:
        sums = _sum_rows([values * column for values in row_values for column in self.columns])
        return sums.reshape(len(row_values), -1)

    def compute_gram_matrix(self, weights: Array, other: "ColumnDesign") -> Array:
        factors = itertools.product(self.columns, weights, other.columns)
        sums = _sum_rows([left * right * weight for left, weight, right in factors])
        return sums.reshape(len(self.columns), -1)


def _sum_rows(vectors: list[Array]) -> Array:
    """Return the sum of each vector, from one reduction."""
    zeros = [np.zeros((), vector.dtype) for vector in vectors]
    return jnp.stack(jax.lax.reduce(vectors, zeros, functools.partial(jax.tree.map, jnp.add), (0,)))


def create_column_design(X: Array, has_intercept: bool) -> ColumnDesign:
    """Wrap a dense `X` of at least one column. An intercept is the scalar 1, not a column."""
    return ColumnDesign((*[1] * has_intercept, *jnp.unstack(X, axis=1)))


def create_design_operator(X: Any, has_intercept: bool) -> TransposedDesign | ZeroCopyDesign:
    """Wrap a wide or sparse `X` as it is. Transpose any other, so inner loops run over rows."""
    # A stride of 0 means that one matrix is broadcast to all members.
    if isinstance(X, np.ndarray) and X.ndim == 3 and X.strides[0] == 0:
        X = X[0]
    is_wide = (
        isinstance(X, np.ndarray) and X.ndim == 2 and X.shape[1] >= _MIN_ZERO_COPY_COLUMN_COUNT
    )
    if is_wide or is_scipy_or_jax_sparse(X):
        return ZeroCopyDesign(X, has_intercept)
    return create_transposed_design(X, has_intercept)


def create_compensated_design(X: Any, has_intercept: bool) -> TransposedDesign | ZeroCopyDesign:
    """Return a `CompensatedDesign`, or the usual operator if `X` is sparse."""
    design = create_design_operator(X, has_intercept)
    if is_scipy_or_jax_sparse(X):
        return design
    if isinstance(design, ZeroCopyDesign):
        design = create_transposed_design(*design)
    return CompensatedDesign(design.columns)


def select_design_columns(design: Any, column_mask: Array) -> Any:
    """Return a `SubsetDesign` of a wide, dense `design` and its intercept, or else `design`."""
    if not isinstance(design, ZeroCopyDesign) or not isinstance(design.matrix, np.ndarray):
        return design
    slope_mask = column_mask[int(design.has_intercept) :]
    subset = create_transposed_design(design.matrix[:, slope_mask], design.has_intercept)
    return SubsetDesign(subset, np.append(np.ones(int(design.has_intercept), bool), slope_mask))


def is_scipy_or_jax_sparse(X: Any) -> bool:
    return hasattr(X, "todense")


def create_transposed_design(X: Array, has_intercept: bool) -> TransposedDesign:
    xp = get_namespace(X)
    *batch_shape, row_count, column_count = X.shape
    intercept_count = int(has_intercept)
    if xp is not np:
        ones = xp.ones((*batch_shape, intercept_count, row_count), X.dtype)
        return TransposedDesign(xp.concatenate([ones, X.mT], axis=-2))
    columns = np.empty((*batch_shape, intercept_count + column_count, row_count), X.dtype)
    columns[..., :intercept_count, :] = 1
    columns[..., intercept_count:, :] = X.mT
    return TransposedDesign(columns)


def _multiply_matrices(left: Array, right: Array) -> Array:
    """Return `left @ right`, as a single matrix product if the members share `right`."""
    if isinstance(right, jax.Array):
        return _contract_axis(left, right, 0)
    if right.ndim > 2 or left.ndim == 2:
        return left @ right
    product = left.reshape(math.prod(left.shape[:-1]), right.shape[0]) @ right
    return product.reshape(*left.shape[:-1], right.shape[-1])


def _contract_axis(vectors: Array, matrix: Array, axis: int) -> Array:
    """Contract each row of `vectors` with `axis` of `matrix`, in compiled code."""
    # XLA does not vectorise a matrix-vector product, but does vectorise the same written as a sum.
    if len(vectors) == 1:
        return (vectors.swapaxes(axis, 1) * matrix).sum(axis)[None]
    return jax.numpy.tensordot(vectors, matrix, (1, axis))


def _round_to_leading_bits(matrix: Array) -> Array:
    """Round each row to the precision of the top `_LEADING_BIT_COUNT` bits of its largest entry."""
    max_exponents = np.frexp(np.abs(matrix).max(-1, keepdims=True))[1]
    resolution = np.ldexp(1.0, max_exponents - _LEADING_BIT_COUNT)
    return np.round(matrix / resolution) * resolution
