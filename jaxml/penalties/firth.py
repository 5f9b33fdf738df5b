"""Firth's correction: Jeffreys' prior as a penalty."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.models.model import Model
from jaxml.objectives.density import PenaltyTerm
from jaxml.objectives.likelihood import Likelihood
from jaxml.parameters.linked_values import ParameterValues
from jaxml.penalties.base import LogTermFunction, Penalty
from jaxml.runtime.arrays import Array
from jaxml.solvers import linalg

_ALIASED_ULPS = 1000
"""A column is aliased if its pivot is at most this many epsilons times its diagonal entry."""


@dataclass(frozen=True)
class Firth(Penalty):
    """The penalty that `firth` returns."""

    is_data_dependent = True

    def __str__(self) -> str:
        return "firth()"

    @property
    def has_shrinkage(self) -> bool:
        return False

    def create_term(self, likelihood: Likelihood, model: Model, dtype: Any) -> LogTermFunction:
        if len(likelihood.predictors) != 1 or not model.predictors[0].has_canonical_link:
            raise ValueError(
                "firth() is for logistic, binomial, softmax and Poisson regressions with their "
                f"default links, not {model.name}; try l2"
            )
        return _JeffreysTerm(likelihood)


def firth() -> Firth:
    """Return Firth's penalty, which keeps estimates finite under separation (Firth, 1993).

    It adds half the log-determinant of the information matrix to the log-likelihood.

    Returns:
        A value for `penalty=`. It supports logistic, binomial, softmax and Poisson regressions with
        their default links; fitting any other model with it raises `ValueError`.
    """
    return Firth()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _JeffreysTerm(PenaltyTerm):
    """Half the log-determinant of the information in the columns that are not aliased."""

    likelihood: Likelihood

    def __call__(self, params: ParameterValues, arrays: Sequence[Array]) -> Array:
        *columns, weights = arrays
        objective = self.likelihood.build_row_sum(Dataset(tuple(columns), weights))
        position = self.likelihood.layout.join_unconstrained(params)
        # Detect aliased columns at position 0, so that they cannot change between solver steps.
        gram = jax.lax.stop_gradient(
            objective.evaluate_derivatives(jnp.zeros_like(position)).curvature
        )
        tolerance = _ALIASED_ULPS * np.finfo(gram.dtype).eps
        _, pivots = linalg.factorise_inverse(gram, should_decouple=False)
        aliased_mask = pivots <= tolerance * linalg.get_diagonal(gram)
        information = objective.evaluate_derivatives(position).curvature
        identity = jnp.eye(len(position), dtype=position.dtype)
        information = jnp.where(aliased_mask | aliased_mask[:, None], identity, information)
        return _compute_log_determinant(information) / 2


# Differentiating a factorisation twice takes several times longer to compile and to run than these
# closed forms do.


@jax.custom_jvp
def _compute_log_determinant(matrix: Array) -> Array:
    return jnp.log(linalg.factorise_inverse(matrix, should_decouple=False)[1]).sum()


@_compute_log_determinant.defjvp
def _differentiate_log_determinant(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _compute_log_determinant(*primals), jnp.sum(_invert_matrix(*primals) * tangents[0])


@jax.custom_jvp
def _invert_matrix(matrix: Array) -> Array:
    factor, _ = linalg.factorise_inverse(matrix, should_decouple=False)
    return factor @ factor.T


@_invert_matrix.defjvp
def _differentiate_inverse(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = _invert_matrix(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
