"""A function evaluated on column-major arrays gives the results of JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxml.runtime.column_major import evaluate_column_major

SHARED_MATRIX = np.arange(160.0).reshape(4, 40) / 100


def halve_until_small(matrix):
    return lax.while_loop(
        lambda carry: abs(carry[0]).max() > 0.3,
        lambda carry: (carry[0] / 2, carry[1] + 1),
        (matrix, 0),
    )


def accumulate_rows(matrix):
    def add_row(total, row):
        return total * matrix[0] + row, jnp.outer(total, row[:2])

    return lax.scan(add_row, matrix[1], matrix, reverse=True)


FUNCTIONS = {
    "elementwise": lambda matrix: jnp.where(matrix > 0, jnp.exp(matrix), matrix[0] ** 3),
    "reductions": lambda matrix: (matrix.sum(0), matrix.max(), matrix.argmin(1), matrix.cumsum(1)),
    "reshapes": lambda matrix: (matrix.reshape(2, 6), matrix[:, None].T, matrix.ravel()[::5]),
    "joins": lambda matrix: (
        jnp.concatenate([matrix, matrix[:1]]),
        jnp.stack(jnp.unstack(matrix, axis=1)),
        jnp.split(matrix, [1], axis=1),
        jnp.pad(matrix, ((1, 0), (0, 2))),
    ),
    "products": lambda matrix: (
        matrix @ matrix.T,
        matrix @ SHARED_MATRIX @ SHARED_MATRIX.T,
        jnp.einsum("ij,ik,il->jlk", matrix, matrix[:, :2], matrix[:, 1:]),
    ),
    "indices": lambda matrix: (
        matrix[matrix[:, 0].argmax()],
        lax.dynamic_slice(matrix, (1, 2), (2, 1)),
        jnp.tril(matrix).at[0, 1].set(5),
    ),
    "no_rule": lambda matrix: jnp.sort(jnp.linalg.cholesky(matrix @ matrix.T + jnp.eye(3)), 0),
    "derivatives": jax.hessian(lambda matrix: jax.nn.logsumexp(jax.nn.softplus(matrix))),
    "while": halve_until_small,
    "nested_while": lambda matrix: jax.vmap(halve_until_small)(matrix),
    "scan": accumulate_rows,
    "cond": lambda matrix: lax.cond(matrix.sum() > 0, jnp.sin, jnp.negative, matrix),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_match_vmap(name, rng):
    matrices = rng.normal(size=(5, 3, 4))
    function = jax.vmap(FUNCTIONS[name])
    actual = jax.jit(lambda array: evaluate_column_major(lambda: function(array), 5))(matrices)
    expected = jax.jit(function)(matrices)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(left, right, rtol=1e-11, atol=1e-14, strict=True)
