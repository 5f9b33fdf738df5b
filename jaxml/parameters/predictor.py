"""`Predictor`: the description of a regression's linear predictor that the fitting code uses."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxml.parameters.linked_values import replace_constrained_values
from jaxml.runtime.arrays import Array


class Predictor(NamedTuple):
    """A declaration that a model uses two parameters and one column only as `x @ coef + intercept`.

    The product can then be computed for all rows at once, dense or sparse, and the density can be
    differentiated with respect to its few predictors instead of its many coefficients.

    Attributes:
        coef_name: The name of the coefficient parameter.
        intercept_name: The name of the intercept parameter, or None.
        design_index: The index of the design matrix among the model's columns.
        offset_index: The index of the offset among the model's columns, or None.
        has_canonical_link: Whether the observed information is independent of the response.
        has_contrasts: Whether each column of `coef` contrasts a class with a reference class.
    """

    coef_name: str
    intercept_name: str | None
    design_index: int
    offset_index: int | None = None
    has_canonical_link: bool = False
    has_contrasts: bool = False

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return (self.intercept_name, self.coef_name) if self.intercept_name else (self.coef_name,)

    def remap_columns(self, map_index: Callable[[int], int]) -> "Predictor":
        """Return this predictor with each column index `i` replaced with `map_index(i)`."""
        offset_index = None if self.offset_index is None else map_index(self.offset_index)
        return self._replace(design_index=map_index(self.design_index), offset_index=offset_index)

    def compute_product(self, params: Mapping[str, Any], design: Array) -> Array:
        """Return `design @ coef + intercept`, without the offset."""
        product = design @ params[self.coef_name]
        return product + params[self.intercept_name] if self.intercept_name else product

    def evaluate_row(self, params: Mapping[str, Any], *row: Array) -> Array:
        """Return the linear predictor of one row, including the offset."""
        product = self.compute_product(params, row[self.design_index])
        return product if self.offset_index is None else product + row[self.offset_index]


def substitute_products(
    predictors: Sequence[Predictor],
    params: Mapping[str, Any],
    row: Sequence[Array],
    products: Sequence[Array],
) -> tuple[Any, ...]:
    """Return arguments `(params, *row)` for which each `compute_product` equals that of `products`.

    Each design row becomes `[1]`, its coefficient becomes the product, and its intercept becomes 0.
    """
    row = list(row)
    for predictor, product in zip(predictors, products, strict=True):
        substitutes = {predictor.coef_name: product[None]}
        if predictor.intercept_name:
            substitutes[predictor.intercept_name] = jnp.zeros_like(product)
        params = replace_constrained_values(params, substitutes)
        row[predictor.design_index] = jnp.ones(1, product.dtype)
    return params, *row


def drop_design_matrices(
    predictors: Sequence[Predictor], columns: Sequence[Array]
) -> list[Array | None]:
    """Return `columns` with None in place of the design matrix of each predictor."""
    design_indices = {predictor.design_index for predictor in predictors}
    return [None if index in design_indices else array for index, array in enumerate(columns)]
