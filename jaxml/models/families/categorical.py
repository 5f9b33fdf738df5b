"""Categorical: P(y = k) = probs[k], with classes in declared or else sorted order."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.columns import Column, Kind
from jaxml.models.closed_form import VectorisedEstimator
from jaxml.models.model import Model, make_builtin_model
from jaxml.parameters.constraints import Simplex, simplex
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.runtime.arrays import Array


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    log_probs = log(params, "probs")
    return jnp.where(jnp.arange(len(log_probs)) == y, log_probs, 0).sum()


def _estimate_params(weights: Array, y: Array) -> ParameterValues:
    class_count = int(y.max()) + 1
    cell_indices = y.astype(int) + class_count * np.arange(len(y))[:, None]
    totals = np.bincount(cell_indices.ravel(), weights.ravel(), class_count * len(y))
    return {"probs": totals.reshape(len(y), class_count) / weights.sum(1, keepdims=True)}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    return jax.random.categorical(key, log(params, "probs"))


categorical = make_builtin_model(
    Model(
        _compute_log_prob,
        {"probs": simplex([0.5, 0.5])},
        name="categorical",
        columns=(Column("y", Kind.CLASS),),
        estimator=VectorisedEstimator(_estimate_params),
        sampler=_draw_response,
        mean=lambda params: params["probs"],
        discrete=True,
        shapes=lambda row_shapes, class_count: {"probs": (class_count,)},
        regress_on="probs",
        canonical_link=Simplex(),
    )
)
"""The categorical family: P(y = k) = probs[k].

- Data: `y`, of shape (rows,): labels. The classes are in their declared order, or else sorted.
- Parameters: `probs`, of shape (classes,), which sums to 1.
- Regression: `probs`, with the softmax link.
- Unavailable: `log_cdf`, `log_sf`.
"""
