"""Fits do not deadlock on two cores, in several threads, or in a forked child process."""

import subprocess
import sys

FACTORISATION_SCRIPT = """
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
from concurrent.futures import ThreadPoolExecutor
import jax.numpy as jnp, numpy as np, jaxml

def log_prob(p, y):  # three batches of matrices, which XLA may factorise at the same time
    factors = [jnp.linalg.cholesky(jnp.eye(8) * (k + (y - p["mu"]) ** 2) + 0.1) for k in (1, 2, 3)]
    return -sum(jnp.log(jnp.diagonal(factor)).sum() for factor in factors)

model = jaxml.Model(log_prob, {"mu": 0.0})
y = np.linspace(0, 2, 4000)
with ThreadPoolExecutor(4) as pool:
    print(*pool.map(lambda shift: jaxml.fit(model, y + shift).params["mu"].round(6), range(4)))
"""

FORK_SCRIPT = """
import multiprocessing, jaxml

def fit_mean(y):
    return jaxml.fit(jaxml.gaussian, y).params["mu"]

for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            print(pool.apply(fit_mean, ([1, 2, 6],)))
        except RuntimeError as error:
            print("spawn" in str(error))
    fit_mean([1, 2])
"""


def run_script(script):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout


def test_densities_that_factorise_matrices_finish_in_several_threads():
    assert run_script(FACTORISATION_SCRIPT).split() == ["1.0", "2.0", "3.0", "4.0"]


def test_forked_child_raises_only_if_jax_had_started():
    assert run_script(FORK_SCRIPT).split() == ["3.0", "True"]
