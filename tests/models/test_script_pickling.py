"""A `Model` with a lambda, defined in the main script, under both kinds of pickler."""

import subprocess
import sys

SCRIPT = """
import pickle

import jax.numpy as jnp
import joblib

import jaxml

model = jaxml.Model(
    lambda params, y: jnp.log(params["rate"]) - params["rate"] * y,
    {"rate": jaxml.positive(1.0)},
    log_sf=lambda params, y: -params["rate"] * y,
)
assert pickle.loads(pickle.dumps(model)) is model


def compute_loglik(model):
    return float(model.loglik({"rate": 1.0}, [2.0], [True]))


tasks = [joblib.delayed(compute_loglik)(jaxml.censored(model))]
print(joblib.Parallel(n_jobs=2)(tasks))
"""


def test_script_model_pickles_by_name_and_reaches_joblib_workers():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False
    )
    assert result.stdout.strip() == "[-2.0]", result.stderr
