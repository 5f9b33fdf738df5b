"""Benchmark the headline workloads against every peer that is installed."""

import importlib.util
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import harness
import isolated_peers
import jax
import jax.numpy as jnp
import numpy as np
import peers
import scipy.sparse
from harness import compare_implementations
from peer_process import IsolatedPeer
from peer_results import FitResult

import jaxml

Rng = np.random.Generator


def generate_logistic_data(
    rng: Rng, *shape: int, correlation: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return standard normal `X` of the given `shape`, and 0/1 responses of shape `shape[:-1]`.

    `correlation` is the correlation between every pair of columns of `X`.
    """
    X = rng.normal(size=shape)
    if correlation:
        X *= (1 - correlation) ** 0.5
        X += correlation**0.5 * rng.normal(size=(*shape[:-1], 1))
    logits = X @ (rng.normal(size=shape[-1]) / shape[-1] ** 0.5)
    return X, (rng.logistic(size=shape[:-1]) < logits - 0.3).astype(float)


def extract_estimates(fit: jaxml.Fit) -> FitResult:
    """Return the coefficients, intercept first, and their standard errors (None if all are NaN)."""
    estimates, se = (
        np.concatenate([values["intercept"][..., None], values["coef"]], axis=-1)
        for values in (fit.params, fit.se)
    )
    return estimates, None if np.isnan(se).all() else se


def run_batch(rng: Rng, scale: float) -> None:
    X, y = generate_logistic_data(rng, int(10_000 * scale), 200, 4)
    implementations = {
        "jaxml": lambda: extract_estimates(jaxml.fit_batch(jaxml.logistic, X, y)),
        "batched NumPy Newton": partial(peers.fit_batched_newton, X, y),
        "vmapped optax L-BFGS": partial(peers.fit_vmapped_lbfgs, X, y),
        "statsmodels loop": lambda: peers.fit_statsmodels_loop(zip(X, y, strict=True)),
    }
    compare_implementations(f"{len(X):,} logistic fits, 200 rows x 5 coefficients", implementations)


def run_groups(rng: Rng, scale: float) -> None:
    group_count = int(3000 * scale)
    group_sizes = 60 + rng.lognormal(4.75, 0.9, group_count).astype(int)
    labels = rng.permutation(np.repeat(np.arange(group_count), group_sizes))
    X, y = generate_logistic_data(rng, len(labels), 4)

    def iter_groups() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        indices_by_group = np.split(np.argsort(labels), np.cumsum(np.bincount(labels))[:-1])
        return ((X[row_indices], y[row_indices]) for row_indices in indices_by_group)

    compare_implementations(
        f"{group_count:,} unequal groups, {len(y):,} shuffled rows",
        {
            "jaxml": lambda: extract_estimates(
                jaxml.fit_groups(jaxml.logistic, X, y, groups=labels)
            ),
            "statsmodels loop": lambda: peers.fit_statsmodels_loop(iter_groups()),
        },
    )


def run_logistic(
    rng: Rng, scale: float, row_count: int, column_count: int, correlation: float = 0
) -> None:
    X, y = generate_logistic_data(
        rng, int(row_count * scale), column_count, correlation=correlation
    )
    implementations = {
        "jaxml": lambda: extract_estimates(jaxml.fit(jaxml.logistic, X, y)),
        "scikit-learn newton-cholesky": partial(
            peers.fit_sklearn_logistic, X, y, "newton-cholesky", 1e-6
        ),
        "scikit-learn lbfgs": partial(peers.fit_sklearn_logistic, X, y, "lbfgs", 1e-7),
        "glum": IsolatedPeer(isolated_peers.prepare_glum, X, y),
    }
    if X.size <= 5e7:
        implementations["statsmodels"] = partial(peers.fit_statsmodels_logit, X, y)
    compare_implementations(
        f"Logistic, {len(X):,} x {column_count}, columns correlated {correlation}",
        implementations,
        tolerance=0.02,
    )


def compute_mixture_log_prob(params: dict[str, jax.Array], y: jax.Array) -> jax.Array:
    """Return the log density of two Gaussians, up to a constant, by the formula the peers use."""
    kernel1 = jnp.exp(-0.5 * ((y - params["mu1"]) / params["s1"]) ** 2)
    kernel2 = jnp.exp(-0.5 * ((y - params["mu2"]) / params["s2"]) ** 2)
    return jnp.log(
        params["w"] / params["s1"] * kernel1 + (1 - params["w"]) / params["s2"] * kernel2
    )


def run_mixture(rng: Rng, scale: float, row_count: int) -> None:
    row_count = int(row_count * scale)
    y = np.where(
        rng.uniform(size=row_count) < 0.3,
        rng.normal(-2, 0.8, row_count),
        rng.normal(1.5, 1.2, row_count),
    )
    initial_values = [0.5, -1.0, 1.0, 1.0, 1.0]
    constraints = {
        "w": jaxml.unit,
        "mu1": float,
        "s1": jaxml.positive,
        "mu2": float,
        "s2": jaxml.positive,
    }
    initial_params = {
        name: constraints[name](value)
        for name, value in zip(constraints, initial_values, strict=True)
    }
    model = jaxml.Model(compute_mixture_log_prob, initial_params)

    def fit_jaxml() -> FitResult:
        fit = jaxml.fit(model, y)
        return np.array(list(fit.params.values())), np.array(list(fit.se.values()))

    implementations = {
        "jaxml": fit_jaxml,
        "SciPy BFGS": partial(peers.fit_scipy_mixture, y, initial_values),
        "iminuit with numba": IsolatedPeer(
            isolated_peers.prepare_iminuit_mixture, y, initial_values
        ),
    }
    title = f"A user's two-Gaussian mixture, {row_count:,} rows"
    compare_implementations(title, implementations, tolerance=0.05)


def generate_word_counts(
    rng: Rng, row_count: int, vocabulary_size: int, tokens_per_row: int
) -> scipy.sparse.csr_array:
    """Return a sparse document-term matrix whose word frequencies follow Zipf's law."""
    frequencies = 1 / np.arange(1, vocabulary_size + 1)
    tokens = rng.choice(
        vocabulary_size, row_count * tokens_per_row, p=frequencies / frequencies.sum()
    )
    row_indices = np.repeat(np.arange(row_count, dtype=np.int32), tokens_per_row)
    column_indices = tokens.astype(np.int32)
    return scipy.sparse.csr_array(
        (np.ones(len(tokens)), (row_indices, column_indices)), (row_count, vocabulary_size)
    )


def run_sparse_logistic(rng: Rng, scale: float) -> None:
    row_count = int(50_000 * scale)
    vocabulary_size = 20_000
    X = generate_word_counts(rng, row_count, vocabulary_size, 40)
    logits = X @ rng.normal(0, 0.3, vocabulary_size)
    y = (rng.logistic(size=row_count) < logits - logits.mean()).astype(float)
    implementations = {
        "jaxml": lambda: extract_estimates(jaxml.fit(jaxml.logistic, X, y, penalty=jaxml.l2(1)))
    }
    for solver, tol in (("newton-cg", 1e-7), ("lbfgs", 1e-7)):
        implementations[f"scikit-learn {solver}"] = partial(
            peers.fit_sklearn_logistic, X, y, solver, tol, alpha=1
        )
    compare_implementations(
        f"Sparse L2 logistic, {row_count:,} x {vocabulary_size:,}", implementations
    )


def run_sparse_softmax(rng: Rng, scale: float) -> None:
    row_count = int(10_000 * scale)
    vocabulary_size = 2500
    class_count = 75
    X = generate_word_counts(rng, row_count, vocabulary_size, 12)
    logits = X @ rng.normal(0, 1, (vocabulary_size, class_count))
    y = (logits - logits.mean(0) + rng.gumbel(size=logits.shape)).argmax(1)
    implementations = {
        "jaxml": lambda: (jaxml.fit(jaxml.softmax, X, y, penalty=jaxml.l2(1)).params["coef"], None)
    }
    for solver, tol in (("newton-cg", 1e-6), ("lbfgs", 1e-7)):
        implementations[f"scikit-learn {solver}"] = partial(
            peers.fit_sklearn_softmax, X, y, solver, tol
        )
    title = f"Sparse L2 softmax, {row_count:,} x {vocabulary_size:,}, {class_count} classes"
    compare_implementations(title, implementations)


def run_median_regression(rng: Rng, scale: float) -> None:
    X = rng.normal(size=(int(3000 * scale), 4))
    y = X.sum(1) + rng.laplace(size=len(X))
    model = jaxml.regression(jaxml.laplace)
    implementations = {
        "jaxml": lambda: extract_estimates(jaxml.fit(model, X, y)),
        "statsmodels QuantReg": partial(peers.fit_statsmodels_median, X, y),
    }
    compare_implementations(f"Laplace regression, {len(X):,} x 4", implementations)


def run_python(library: str, *arguments: str | Path) -> None:
    """Run Python with `arguments`, or raise ModuleNotFoundError if `library` is not installed."""
    if importlib.util.find_spec(library) is None:
        raise ModuleNotFoundError(name=library)
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def run_new_process(rng: Rng, scale: float) -> None:
    setup_code = (
        "import numpy as np; r = np.random.default_rng(0); X = r.normal(size=(1000, 10)); "
        "y = 1.0 * (r.logistic(size=1000) < X[:, 0]); "
    )
    code_by_library = {
        "jaxml": "import jaxml; print(jaxml.fit(jaxml.logistic, X, y))",
        "statsmodels": "import statsmodels.api as sm; "
        "print(sm.Logit(y, sm.add_constant(X)).fit(disp=0).summary())",
    }

    compare_implementations(
        "A new process: import, one small fit, print",
        {
            library: partial(run_python, library, "-c", setup_code + code)
            for library, code in code_by_library.items()
        },
    )


def run_scripts(rng: Rng, scale: float, title: str, prefix: str, peer_library: str) -> None:
    """Time `scripts/{prefix}_jaxml.py` against `scripts/{prefix}_{peer_library}.py`.

    The first run finds jaxml's disk cache empty, and the later ones find it filled.
    """

    def run_script(library: str) -> None:
        run_python(library, Path(__file__).parent / "scripts" / f"{prefix}_{library}.py")

    compare_implementations(
        f"A whole script: {title}",
        {library: partial(run_script, library) for library in ("jaxml", peer_library)},
        budget_seconds=8,
    )


WORKLOADS = {
    "analysis": partial(
        run_scripts, title="eight formula fits", prefix="analysis", peer_library="statsmodels"
    ),
    "models": partial(
        run_scripts, title="four models with errors", prefix="models", peer_library="optimistix"
    ),
    "batches": partial(
        run_scripts, title="four batches of 12,000 fits", prefix="batches", peer_library="numpy"
    ),
    "batch": run_batch,
    "groups": run_groups,
    "large": partial(run_logistic, row_count=1_000_000, column_count=50),
    "correlated": partial(run_logistic, row_count=1_000_000, column_count=50, correlation=0.7),
    "large-mixture": partial(run_mixture, row_count=1_000_000),
    "small-mixture": partial(run_mixture, row_count=1000),
    "small": partial(run_logistic, row_count=1000, column_count=10),
    "sparse": run_sparse_logistic,
    "sparse-softmax": run_sparse_softmax,
    "median": run_median_regression,
    "new-process": run_new_process,
}

if __name__ == "__main__":
    harness.run_workloads(__doc__, WORKLOADS)
