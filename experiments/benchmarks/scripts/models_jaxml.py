"""Fit Bernoulli, Gaussian, logistic and user-defined Weibull models, with standard errors."""

import jax.numpy as jnp
from samples import X, flips, heights, labels, lifetimes

import jaxml


def compute_weibull_log_prob(params, y):
    log_z = params["shape"] * jnp.log(y / params["scale"])
    return jnp.log(params["shape"] / y) + log_z - jnp.exp(log_z)


custom_weibull = jaxml.Model(
    compute_weibull_log_prob, {"shape": jaxml.positive(1.0), "scale": jaxml.positive(1.0)}
)
problems = [
    (jaxml.bernoulli, flips),
    (jaxml.gaussian, heights),
    (jaxml.logistic, X, labels),
    (custom_weibull, lifetimes),
]
for problem in problems:
    fit = jaxml.fit(*problem)
    print(fit.params, fit.se)
