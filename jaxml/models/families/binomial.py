"""Binomial: P(y) = C(trials, y) p^y (1 - p)^(trials - y)."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.columns import Column
from jaxml.models.branches import only_if
from jaxml.models.closed_form import VectorisedEstimator
from jaxml.models.families.supports import is_count
from jaxml.models.model import Model, Support, make_builtin_model
from jaxml.models.special.counts import compute_binomial_log_pmf
from jaxml.models.special.incomplete import compute_log_betainc_pair
from jaxml.models.tail_probabilities import LogTailPair, build_tail_fields, saturate_log_tails
from jaxml.parameters.constraints import Unit, unit
from jaxml.parameters.linked_values import ParameterValues, log_pair
from jaxml.runtime.arrays import Array, get_namespace


def _compute_log_prob(params: ParameterValues, y: Array, trials: Array) -> Array:
    log_p = log_pair(only_if(y > 0, params), "p")[0]
    log_q = log_pair(only_if(y < trials, params), "p")[1]
    return compute_binomial_log_pmf(y, trials - y, log_p, log_q)


def _compute_log_tails(params: ParameterValues, y: Array, trials: Array) -> LogTailPair:
    log_p, log_q = log_pair(params, "p")
    successes = jnp.floor(jnp.maximum(y, 0))
    log_failures = jnp.log(jnp.maximum(trials - successes, 1))
    log_tails = compute_log_betainc_pair(log_failures, jnp.log1p(successes), log_q - log_p)
    return saturate_log_tails(y < 0, y >= trials, log_tails)


def _compute_initial_values(weights: Array, y: Array, trials: Array) -> ParameterValues:
    xp = get_namespace(weights, y)
    # A pseudo-count of 0.5 for each outcome keeps the initial p strictly between 0 and 1. The cap
    # is for totals so large that rounding absorbs the pseudo-count.
    proportion = (weights @ y + 0.5) / (weights @ trials + 1)
    return {"p": xp.minimum(proportion, 1 - xp.finfo(proportion.dtype).eps)}


def _estimate_params(weights: Array, y: Array, trials: Array) -> ParameterValues:
    with np.errstate(invalid="ignore"):
        return {"p": np.vecdot(weights, y) / np.vecdot(weights, trials)}


def _draw_response(key: Array, params: ParameterValues, trials: Array) -> Array:
    return jax.random.binomial(key, trials, params["p"]).astype(int)


binomial = make_builtin_model(
    Model(
        _compute_log_prob,
        {"p": unit(0.5)},
        name="binomial",
        columns=(Column("y"), Column("trials", default=1.0)),
        response=0,
        support=Support(
            lambda y, trials: is_count(y) & is_count(trials) & (y <= trials),
            "y and trials must be whole numbers, with y from 0 to trials",
        ),
        start=_compute_initial_values,
        estimator=VectorisedEstimator(
            _estimate_params, "trials are all 0, so p cannot be estimated"
        ),
        sampler=_draw_response,
        mean=lambda params, trials: trials * params["p"],
        discrete=True,
        regress_on="p",
        canonical_link=Unit(),
        **build_tail_fields(_compute_log_tails),
    )
)
"""The binomial family: P(y) = C(trials, y) p^y (1 - p)^(trials - y).

- Data: `y` and `trials`, each of shape (rows,): integers, with `y` from 0 to `trials`. In a
  prediction, `trials` defaults to 1.
- Parameters: `p`, between 0 and 1.
- Regression: `p`, with the logit link.
"""
