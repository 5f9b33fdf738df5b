"""A simulation of two logistic estimators in twelve cells. The argument is the replicate count."""

import sys
import time
from functools import partial

import jax
import jax.numpy as jnp

import jaxml

fit_seconds = []


def generate(key, n, slope):
    design_key, response_key = jax.random.split(key)
    X = jax.random.normal(design_key, (n, 2))
    return X, jax.random.logistic(response_key, (n,)) < X @ jnp.array([slope, 0.5])


def fit_logistic(X, y, **options):
    start_time = time.perf_counter()
    fits = jaxml.fit_batch(jaxml.logistic, X, y, **options)
    assert fits.se
    fit_seconds.append(time.perf_counter() - start_time)
    return fits


start_time = time.perf_counter()
result = jaxml.run_simulation(
    generate,
    {"mle": fit_logistic, "firth": partial(fit_logistic, penalty=jaxml.firth())},
    truth=lambda n, slope: {"coef[0]": slope},
    grid={"n": [20, 40, 80], "slope": [0.0, 0.5, 1.0, 2.0]},
    reps=int(sys.argv[1]),
)
print(result.table().to_string())
print((time.perf_counter() - start_time) / sum(fit_seconds) - 1)
