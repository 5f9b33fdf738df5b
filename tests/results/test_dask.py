"""The recipe that spreads a batch over Dask workers, which are spawned processes on loopback."""

import os
import subprocess
import sys

RECIPE = """
import numpy as np
from dask.distributed import Client, LocalCluster

import jaxml


def fit_members(y, X):
    return jaxml.fit_batch(jaxml.logistic, X, y, in_axes=(None, 0))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 2))
    y = rng.logistic(size=(400, 20)) < X @ [2.0, 0.0]
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        futures = client.map(fit_members, np.array_split(y, 4), X=X)
        fits = jaxml.concatenate_fits(client.gather(futures))
    print(fits.message.splitlines()[0])
"""

ASSERTIONS = """
    from numpy.testing import assert_allclose, assert_array_equal

    expected = fit_members(y, X)
    regular_mask = expected.converged
    assert jaxml.Status.SEPARATED in fits.status
    assert_array_equal(fits.status, expected.status)
    assert_allclose(fits.params["coef"], expected.params["coef"], rtol=1e-6)
    assert_allclose(fits.robust().cov[regular_mask], expected.robust().cov[regular_mask], rtol=1e-5)
    index = np.flatnonzero(regular_mask)[-1]
    single = jaxml.fit(jaxml.logistic, X, y[index])
    assert_allclose(fits.member(index).predict(), single.predict(), atol=1e-7)
"""


def test_batch_joined_from_workers_equals_local_batch(tmp_path):
    script = tmp_path / "recipe.py"
    script.write_text(RECIPE + ASSERTIONS)
    environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, timeout=300, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("All 400 fits reached their supremum")
