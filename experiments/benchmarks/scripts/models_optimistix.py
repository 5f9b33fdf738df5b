"""Fit the four models of `models_jaxml.py` with optimistix's BFGS and `jax.hessian`.

The estimates and standard errors are on the unconstrained scale.
"""

import jax
import jax.numpy as jnp
import optimistix
from samples import X, flips, heights, labels, lifetimes

jax.config.update("jax_enable_x64", True)


def compute_bernoulli_loss(logit, y):
    return jnp.sum(jax.nn.softplus(logit) - y * logit)


def compute_gaussian_loss(position, y):
    return -jnp.sum(jax.scipy.stats.norm.logpdf(y, position[0], jnp.exp(position[1])))


def compute_logistic_loss(position, data):
    return compute_bernoulli_loss(position[0] + data[0] @ position[1:], data[1])


def compute_weibull_loss(position, y):
    log_z = jnp.exp(position[0]) * (jnp.log(y) - position[1])
    return -jnp.sum(position[0] - jnp.log(y) + log_z - jnp.exp(log_z))


problems = [
    (compute_bernoulli_loss, 1, flips),
    (compute_gaussian_loss, 2, heights),
    (compute_logistic_loss, 4, (X, labels)),
    (compute_weibull_loss, 2, lifetimes),
]
for compute_loss, parameter_count, data in problems:
    solver = optimistix.BFGS(1e-8, 1e-8)
    estimates = optimistix.minimise(compute_loss, solver, jnp.zeros(parameter_count), data).value
    hessian = jax.jit(jax.hessian(compute_loss))(estimates, data)
    print(estimates, jnp.sqrt(jnp.diag(jnp.linalg.inv(hessian))))
