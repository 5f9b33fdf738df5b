"""Separation in wide and softmax regressions, against counts by level and a linear programme."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

import jaxml
from jaxml import Status

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")


@pytest.mark.parametrize("reference_event_count", [0, 1])
def test_separated_levels_of_large_factor(rng, reference_event_count):
    event_counts = np.append(reference_event_count, rng.integers(5, size=149))
    y = np.arange(4) < event_counts[:, None]
    fit = jaxml.fit(jaxml.logistic, np.eye(150)[:, 1:].repeat(4, axis=0), y.ravel())
    logits = special.logit(event_counts / 4)
    with np.errstate(invalid="ignore"):
        expected = logits[1:] - logits[0]
    assert fit.status == Status.SEPARATED
    assert_allclose(fit.params["coef"], expected, atol=1e-6)
    assert_allclose(fit.predict()[::4], event_counts / 4, atol=1e-7)
    if reference_event_count:
        is_finite = np.isfinite(expected)
        variances = 4 / 3 + 4 / (event_counts[1:] * (4 - event_counts[1:]))[is_finite]
        assert_allclose(fit.se["coef"][is_finite], np.sqrt(variances), rtol=1e-5)


def test_aliased_columns_of_wide_regression(rng):
    X = rng.normal(size=(100, 30))
    y = rng.normal(size=100)
    fit = jaxml.fit(jaxml.linear, np.c_[X, X[:, 0] - 2 * X[:, 1]], y)
    expected = np.linalg.lstsq(np.c_[X, np.ones(100)], y)[0]
    assert fit.status == Status.NOT_IDENTIFIED
    assert_allclose(fit.params["coef"], np.r_[np.nan, np.nan, expected[2:30], np.nan], rtol=1e-7)


def find_forced_signs(design, y):
    """Return each contrast's sign if all maximally separating directions agree on it, else 0."""
    contrasts = np.eye(3)[:, 1:]
    rays = np.array(
        [
            np.kron(row, contrasts[label] - contrasts[other_label])
            for row, label in zip(design, y, strict=True)
            for other_label in {0, 1, 2} - {label}
        ]
    )
    ray_count, size = rays.shape
    bounds = [(None, None)] * size + [(0, 1)] * ray_count
    costs = np.r_[np.zeros(size), -np.ones(ray_count)]
    max_separation = optimize.linprog(
        costs, np.c_[-rays, np.eye(ray_count)], np.zeros(ray_count), bounds=bounds
    )
    upper_bounds = np.append(-max_separation.x[size:].round(), 0)

    def can_be_non_negative(vector):
        constraints = -np.vstack([rays, vector])
        return optimize.linprog(
            np.zeros(size), constraints, upper_bounds, bounds=(None, None)
        ).success

    return [
        int(can_be_non_negative(unit_vector)) - can_be_non_negative(-unit_vector)
        for unit_vector in np.eye(size)
    ]


@pytest.mark.parametrize("seed", range(6))
def test_softmax_divergence_signs_match_linear_programme(seed):
    rng = np.random.default_rng(seed)
    levels = np.arange(20) % 5
    X = np.c_[np.eye(5)[levels, 1:], rng.normal(size=20)]
    y = (3 * rng.normal(size=(5, 3))[levels] + rng.gumbel(size=(20, 3))).argmax(1)
    y[:3] = range(3)
    fit = jaxml.fit(jaxml.softmax, X, y)
    estimates = np.append(fit.params["intercept"], fit.params["coef"])
    assert fit.status == Status.SEPARATED
    signs = np.where(np.isinf(estimates), np.sign(estimates), 0)
    assert_array_equal(signs, find_forced_signs(np.c_[np.ones(20), X], y))


def test_ordinal_with_separated_reference_level_predicts_other_levels():
    counts = np.array([[0, 0, 4], [1, 2, 1], [2, 1, 1], [1, 1, 3]])
    levels, y = (indices.ravel().repeat(counts.ravel()) for indices in np.indices(counts.shape))
    fit = jaxml.fit(jaxml.ordinal(), np.eye(4)[levels, 1:], y)
    reference = jaxml.fit(jaxml.ordinal(), np.eye(4)[levels, 2:][4:], y[4:])
    assert_array_equal(fit.params["coef"], -np.inf)
    assert_allclose(fit.predict(), np.vstack([[[0, 0, 1]] * 4, reference.predict()]), atol=1e-7)


def compute_forced_limits(X, y):
    """Return the limit of each coefficient under complete separation, by linear programming."""
    rays = np.c_[np.ones(len(y)), X] * (2 * y - 1)[:, None]
    size = rays.shape[1]
    bounds = np.append(-np.ones(len(y)), 0)

    def is_feasible(direction):
        constraints = -np.vstack([rays, direction])
        return optimize.linprog(np.zeros(size), constraints, bounds, bounds=(None, None)).success

    signs = np.array([1 * is_feasible(axis) - is_feasible(-axis) for axis in np.eye(size)])
    return np.where(signs == 0, np.nan, np.copysign(np.inf, signs))


def test_small_regression_reports_infinity_only_for_forced_signs(rng):
    X = rng.normal(size=(30, 12, 4))
    y = 1.0 * (X.sum(2) > 0)
    fits = jaxml.fit_batch(jaxml.logistic, X, y)
    actual = np.c_[fits.params["intercept"], fits.params["coef"]]
    assert_array_equal(actual, list(map(compute_forced_limits, X, y)))
