"""Bernoulli: P(y = 1) = p."""

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column, Kind
from jaxml.models.closed_form import VectorisedEstimator
from jaxml.models.description import FamilyNesting, ModelDescription
from jaxml.models.model import Model, Support, make_builtin_model
from jaxml.models.moments import compute_weighted_mean
from jaxml.parameters.constraints import Unit, unit
from jaxml.parameters.linked_values import ParameterValues, log_pair
from jaxml.runtime.arrays import Array


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    log_p, log_q = log_pair(params, "p")
    return jnp.where(y == 1, log_p, log_q)


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    # A pseudo-count of 0.5 for each outcome keeps the initial p strictly between 0 and 1.
    return {"p": (weights @ y + 0.5) / (weights.sum() + 1)}


def _estimate_params(weights: Array, y: Array) -> ParameterValues:
    return {"p": compute_weighted_mean(weights, y)}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    return jax.random.bernoulli(key, params["p"]).astype(int)


bernoulli = make_builtin_model(
    Model(
        _compute_log_prob,
        {"p": unit(0.5)},
        name="bernoulli",
        description=ModelDescription(nestings=(FamilyNesting("bernoulli", "binomial"),)),
        columns=(Column("y", Kind.BINARY),),
        support=Support(
            lambda y: (y == 0) | (y == 1),
            "a numeric y must be 0 or 1; for other codes, pass booleans such as y == 2",
        ),
        start=_compute_initial_values,
        estimator=VectorisedEstimator(_estimate_params),
        sampler=_draw_response,
        mean=lambda params: params["p"],
        discrete=True,
        regress_on="p",
        canonical_link=Unit(),
    )
)
"""The Bernoulli family: P(y = 1) = p.

- Data: `y`, of shape (rows,): 0 or 1, Booleans, or two labels, of which the second is the event.
- Parameters: `p`, between 0 and 1.
- Regression: `p`, with the logit link.
- Unavailable: `log_cdf`, `log_sf`.
"""
