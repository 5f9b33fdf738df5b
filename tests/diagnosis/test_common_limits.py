"""The quick diagnosis of a batch's common limits, against closed forms and the general rules."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import jaxml
from jaxml import Status
from jaxml.diagnosis import cone, diagnose
from jaxml.problems.solution import allocate_null_basis, create_unconverged_solution

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")


@pytest.fixture
def general_counts(monkeypatch):
    """The number of members in each call of the general rules."""
    counts = []
    diagnose_by_rules = diagnose._diagnose_by_rules

    def record_call(problem, member_indices, *arrays):
        counts.append(len(member_indices))
        return diagnose_by_rules(problem, member_indices, *arrays)

    monkeypatch.setattr(diagnose, "_diagnose_by_rules", record_call)
    return counts


def find_forced_signs(design, y):
    """Return the sign that every separating direction gives each coefficient, or else 0."""
    rays = design * (2 * y - 1)[:, None]

    def is_feasible(vector):
        result = optimize.linprog(
            0 * vector, -np.vstack([rays, vector]), -np.ones(len(rays) + 1), bounds=(None, None)
        )
        return result.status == 0

    return [1 * is_feasible(vector) - is_feasible(-vector) for vector in np.eye(design.shape[1])]


@pytest.mark.parametrize("row_count", [8, 60])
def test_signs_under_complete_separation_match_linear_programmes(rng, general_counts, row_count):
    X = rng.normal(size=(20, row_count, 3)) * [1, 1e3, 1e-3]
    y = X @ [1, 3e-4, 0] > 0.2
    fits = jaxml.fit_batch(jaxml.logistic, X, y)
    designs = np.insert(X, 0, 1, axis=2)
    signs = np.array(list(map(find_forced_signs, designs, y)))
    expected = np.where(signs == 0, np.nan, np.copysign(np.inf, signs))
    assert_array_equal(fits.status, Status.SEPARATED)
    assert_array_equal(np.c_[fits.params["intercept"], fits.params["coef"]], expected)
    assert not general_counts


def test_variant_without_cases_or_carriers_keeps_the_other_estimates(rng, general_counts):
    covariate = rng.normal(size=200)
    y = rng.logistic(size=200) < covariate
    carrier_mask = ~y & (np.arange(200) < 10)
    X = np.stack([np.c_[covariate, carrier_mask], np.c_[covariate, np.zeros(200)]])
    fits = jaxml.fit_batch(jaxml.logistic, X, y, in_axes=(0, None))
    assert_array_equal(fits.status, [Status.SEPARATED, Status.NOT_IDENTIFIED])
    assert_array_equal(fits.params["coef"][:, 1], [-np.inf, np.nan])
    for index, rows in enumerate([~carrier_mask, slice(None)]):
        expected = jaxml.fit(jaxml.logistic, covariate[rows, None], y[rows])
        assert fits.params["coef"][index, 0] == pytest.approx(expected.params["coef"][0])
        assert fits.se["coef"][index, 0] == pytest.approx(expected.se["coef"][0])
    assert not general_counts


def test_underdispersed_counts_have_the_poisson_limit(rng, general_counts):
    counts = rng.binomial(12, 0.8, (30, 9))
    fits = jaxml.fit_batch(jaxml.negative_binomial, counts)
    means = counts.mean(1)
    mean_name, size_name = fits.params
    assert_array_equal(fits.status, Status.BOUNDARY)
    assert_array_equal(fits.params[size_name], np.inf)
    assert_allclose(fits.params[mean_name], means, rtol=1e-8)
    assert_allclose(fits.se[mean_name], np.sqrt(means / 9), rtol=1e-6)
    assert not general_counts


def test_parameter_that_loses_its_effect_at_a_limit_gets_no_estimate():
    def log_prob(params, x, y):
        return -((y - params["height"] * (2 + jnp.sin(params["phase"] + x))) ** 2)

    model = jaxml.Model(log_prob, {"height": jaxml.positive(1.0), "phase": 0.3})
    fit = jaxml.fit(model, np.linspace(0, 1, 20), -np.ones(20))
    assert fit.status == Status.BOUNDARY
    assert fit.params["height"] == 0
    assert np.isnan(fit.params["phase"])


def test_genes_get_the_diagnosis_of_the_general_rules(rng, general_counts, monkeypatch):
    X = np.array([[0, 0, 1, 1, 0, 1, 1], [0, 0, 0, 0, 1, 1, 1]]).T
    counts = rng.poisson(rng.lognormal(-0.5, 2, (150, 1)) * rng.gamma(10, 0.1, (150, 7)))
    model = jaxml.regression(jaxml.negative_binomial)
    actual = jaxml.fit_batch(model, X, counts, in_axes=(None, 0))
    assert sum(general_counts) < 0.2 * np.sum(~actual.converged)
    assert {*actual.status} == {Status.CONVERGED, Status.BOUNDARY, Status.SEPARATED}

    def diagnose_nothing(problem, member_indices, _, position, fixed_mask):
        zeros = np.zeros((*position.shape, position.shape[1]))
        step_counts = np.zeros(len(position), int)
        return allocate_null_basis(
            create_unconverged_solution(position, 1.0 * step_counts, zeros, step_counts)
        )

    monkeypatch.setattr(diagnose, "_diagnose_limits", diagnose_nothing)
    expected = jaxml.fit_batch(model, X, counts, in_axes=(None, 0))
    assert_array_equal(actual.status, expected.status)
    assert_allclose(actual.loglik, expected.loglik, atol=1e-6)
    for name in expected.params:
        assert_allclose(actual.params[name], expected.params[name], rtol=1e-5, atol=1e-5)
        assert_allclose(actual.se[name], expected.se[name], rtol=1e-4)


def test_identical_members_share_one_diagnosis_and_others_do_not(general_counts):
    """Swapping the rows changes no iterate, so only the data tell the last member apart."""
    samples = np.array([[0.0, 1], [0, 1], [0, 1], [1, 0]])
    model = jaxml.Model(lambda p, y: -((y - p["a"] - p["b"]) ** 2), {"a": 0.0, "b": 0.0})
    fits = jaxml.fit_batch(model, samples)
    assert_array_equal(fits.status, Status.NOT_IDENTIFIED)
    assert general_counts == [2]


def test_degenerate_cones_match_the_exact_test(rng):
    """Small integers make many rays parallel, and many targets lie on a face."""
    direction = np.array([1.0, 2, -1])
    rays = rng.integers(-1, 2, (200, 3, 6)).astype(float)
    rays *= np.sign(direction @ rays)[:, None]
    targets = np.broadcast_to(np.eye(3), (200, 3, 3))
    with np.errstate(all="ignore"):
        is_open, signs = cone.find_batch_cone_signs(rays, targets, np.tile(direction, (200, 1, 1)))
    assert is_open.all()
    assert_array_equal(signs, [cone.find_cone_signs(member.T, np.eye(3)) for member in rays])


def test_plateau_of_a_users_term_at_zero_is_not_separation():
    """The term is a log-likelihood ratio against outliers, so 0 is its minimum."""
    model = jaxml.Model(
        lambda p, y: jnp.log1p(20 * jnp.exp(-((y - p["mu"]) ** 2) / 2)), {"mu": 0.0}
    )
    x = np.repeat([0, 1], [6, 3])
    noise = np.array([-1, -0.5, -0.2, 0.2, 0.5, 1, -0.3, 0, 0.3])
    fit = jaxml.fit(jaxml.regression(model), x, noise + 10 * x)
    assert fit.converged
    assert fit.params["coef"][0] == pytest.approx(10)


@pytest.mark.parametrize("column_count", [3, 24])
def test_rounding_of_aliased_float32_columns_is_not_fitted(rng, column_count):
    X = rng.normal(size=(500, column_count)).astype(np.float32)
    y = rng.logistic(size=500) < X[:, 0]
    fit = jaxml.fit(jaxml.logistic, np.c_[X, X[:, 0] + X[:, 1]], y)
    expected = jaxml.fit(jaxml.logistic, X, y)
    assert fit.status == Status.NOT_IDENTIFIED
    assert fit.loglik == pytest.approx(expected.loglik, abs=1e-4)
    assert_allclose(fit.params["coef"][2:-1], expected.params["coef"][2:], atol=1e-5)
