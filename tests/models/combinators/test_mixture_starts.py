"""From a mixture's initial values, the solver reaches the maximum near the true parameters."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml
from jaxml import gaussian, linear, mixture, multivariate_gaussian, poisson
from jaxml.models.combinators.mixture_starts import iter_initial_partitions

# Each cluster is (row_count, mean, sd). Poisson clusters have sd None.
CLUSTERS = {
    "two small at one end": [(160, 0, 1), (20, 6, 1), (20, 12, 1)],
    "two of ten rows": [(80, 0, 1), (10, 5, 0.5), (10, 9, 0.5)],
    "one in fifty": [(500, 0, 1), (10, 5, 0.5)],
    "small in the middle": [(300, -7, 1), (12, 0, 0.5), (60, 7, 1)],
    "five unequal": [(15, -9, 0.5), (200, 0, 1), (20, 7, 0.5), (50, 15, 1), (15, 25, 1)],
    "narrow off-centre peak": [(270, 0, 3), (40, -2, 0.1)],
    "nested scales": [(150, 0, 0.2), (100, 0, 2), (60, 0, 20)],
    "far outliers": [(100, 0, 1), (100, 6, 1), (8, 0, 300)],
    "counts": [(15, 0.3, None), (15, 10, None), (300, 60, None)],
    "vectors": [(160, [0, 0], 1), (20, [7, 0], 1), (20, [0, 7], 1)],
    "vectors in different units": [(170, [0, 0], [100, 1]), (30, [0, 7], [100, 1])],
}


def draw_clusters(name, seed):
    rng = np.random.default_rng(seed)
    clusters = CLUSTERS[name]
    samples = [
        rng.poisson(mean, row_count)
        if sd is None
        else rng.normal(mean, sd, (row_count, *np.shape(mean)))
        for row_count, mean, sd in clusters
    ]
    true_partition = np.repeat(np.eye(len(samples)), [len(sample) for sample in samples], axis=1)
    return 1.0 * np.concatenate(samples), true_partition


def run_em(y, responsibilities, is_poisson=False):
    """Run EM from each partition; return the log-likelihoods and the smallest component sizes."""
    y = y.reshape(len(y), -1)
    collapsed_mask = False
    for _ in range(60):
        sizes = responsibilities.sum(-1, keepdims=True) + 1e-300
        means = responsibilities @ y / sizes
        if is_poisson:
            log_densities = stats.poisson.logpmf(y[:, 0], means)
        else:
            residuals = y - means[:, :, None]
            cov = (residuals.mT * responsibilities[:, :, None]) @ residuals / sizes[..., None]
            singular_mask = np.linalg.det(cov) < 1e-10
            collapsed_mask = collapsed_mask | singular_mask.any(1)
            cov[singular_mask] = np.eye(y.shape[1])
            squared_distances = np.sum(residuals @ np.linalg.inv(cov) * residuals, axis=-1)
            log_densities = (
                -(squared_distances + np.log(np.linalg.det(2 * np.pi * cov))[..., None]) / 2
            )
        log_densities += np.log(sizes / len(y))
        row_logliks = np.logaddexp.reduce(log_densities, axis=1, keepdims=True)
        responsibilities = np.exp(log_densities - row_logliks)
    return np.where(collapsed_mask, -np.inf, row_logliks.sum((1, 2))), sizes.min((1, 2))


@pytest.mark.parametrize("name", CLUSTERS)
def test_best_partition_reaches_true_maximum_and_is_not_spurious(name):
    for seed in range(3):
        y, true_partition = draw_clusters(name, seed)
        partitions = iter_initial_partitions(np.ones(len(y)), y, len(true_partition))
        (*start_logliks, reference_loglik), min_sizes = run_em(
            y, np.array([*partitions, true_partition]), name == "counts"
        )
        assert max(start_logliks) > reference_loglik - 0.01
        assert min_sizes[np.argmax(start_logliks)] > 5


@pytest.mark.parametrize("name", ["two small at one end", "counts", "vectors"])
def test_weights_count_as_repeats_and_components_are_sorted(name, rng):
    family, location_name = {
        "counts": (poisson, "rate"),
        "vectors": (multivariate_gaussian, "mean"),
    }.get(name, (gaussian, "mu"))
    model = mixture(family, family, family)
    y = draw_clusters(name, 0)[0]
    weights = rng.integers(0, 4, len(y))
    repeated = np.repeat(y, weights, axis=0)
    starts = model.start(1.0 * weights, y)
    for parameter, values in model.start(np.ones(len(repeated)), repeated).items():
        assert_allclose(starts[parameter], values, rtol=1e-9)
    if y.ndim == 1:
        assert np.all(np.diff([starts[f"{location_name}{k}"] for k in "123"], axis=0) >= 0)


@pytest.mark.parametrize("y", [[3], [3, 3, 3, 3], [0, 0, 0, 1], [1, 2, 1e100], np.arange(40) // 38])
def test_degenerate_data_give_valid_starts(y):
    y = np.array(y, float)
    for family, data in [(gaussian, y), (poisson, y), (multivariate_gaussian, np.c_[y, y])]:
        model = mixture(family, family, family)
        for name, values in model.start(np.ones(len(y)), data).items():
            assert np.isfinite(model.params[name].constraint.to_unconstrained(values)).all()


@pytest.mark.parametrize(("family", "shape"), [(gaussian, (9,)), (multivariate_gaussian, (9, 2))])
def test_float32_starts_stay_float32(family, shape):
    data = np.ones((2, 9), np.float32), np.ones((2, *shape), np.float32)
    starts = jax.eval_shape(jax.vmap(mixture(family, family, family).start), *data)
    assert {value.dtype for value in starts.values()} == {np.dtype("float32")}


def test_default_fit_finds_small_clusters():
    y, true_partition = draw_clusters("two small at one end", 0)
    fit = jaxml.fit(mixture(gaussian, gaussian, gaussian), y)
    assert fit.converged
    assert fit.loglik == pytest.approx(run_em(y, true_partition[None])[0].item(), abs=1e-4)
    assert fit.params["mu1"] < fit.params["mu2"] < fit.params["mu3"]


def test_default_fit_finds_crossing_lines(rng):
    x = rng.uniform(-3, 3, 200)
    slopes = np.tile([2, -2], 100)
    fit = jaxml.fit(mixture(linear, linear), x, slopes * x + rng.normal(0, 0.5, 200))
    assert_allclose(sorted([*fit.params["coef1"], *fit.params["coef2"]]), [-2, 2], atol=0.1)
