"""Rows of weight 0, in a loss that may be differentiated in its weights.

The derivative in such a weight depends on the row's data, so a valid row must stay. An invalid row
must still be replaced, since 0 times its infinite or NaN derivatives would be NaN.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxml.data.dataset import Dataset
from jaxml.objectives.likelihood import Likelihood
from jaxml.runtime.arrays import Array

_BLOCK_ELEMENT_COUNT = 1 << 20
"""The maximum number of per-row gradient entries in memory at once."""


def replace_invalid_rows(likelihood: Likelihood, dataset: Dataset, position: Array) -> Dataset:
    """Replace each row of weight 0 that is invalid at `position` by the row of largest weight.

    The weight of a replaced row becomes a constant, so every derivative in it is 0.
    """
    columns = dataset.columns
    weights = dataset.weights
    assert weights is not None
    valid_mask = _find_valid_rows(*jax.lax.stop_gradient((likelihood, columns, position)))
    replaced_mask = (weights == 0) & ~valid_mask
    row_indices = jnp.where(replaced_mask, weights.argmax(), jnp.arange(len(weights)))
    return Dataset(
        tuple(column[row_indices] for column in columns), jnp.where(replaced_mask, 0, weights)
    )


def _find_valid_rows(likelihood: Likelihood, columns: tuple[Any, ...], position: Array) -> Array:
    """Return a mask of the rows in the support that have a finite term, gradient and Hessian."""
    unpenalised = dataclasses.replace(likelihood, penalty=None, correction=None)

    def is_valid_row(row: tuple[Any, ...]) -> Array:
        dataset = Dataset(tuple(array[None] for array in row), None)

        def compute_loss(position: Array, should_validate: bool = False) -> Array:
            unconstrained = likelihood.layout.split_position(position)
            return unpenalised.compute_loss(unconstrained, dataset, should_validate)

        # In reverse mode, as in the fit: forward mode misses a NaN in a branch of `jnp.where`.
        gradient, vjp = jax.vjp(jax.grad(compute_loss), position)
        (hessian_sums,) = vjp(jnp.ones_like(gradient))
        loss = compute_loss(position, should_validate=True)
        return jnp.isfinite(loss + gradient.sum() + hessian_sums.sum())

    block_row_count = max(1, _BLOCK_ELEMENT_COUNT // max(1, len(position)))
    if len(columns[0]) <= block_row_count:
        return jax.vmap(is_valid_row)(columns)
    return jax.lax.map(is_valid_row, columns, batch_size=block_row_count)
