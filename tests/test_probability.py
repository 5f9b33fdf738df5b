import math
import statistics
from itertools import product

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from jaxml import probability
from jaxml.probability import Event, Gaussian, RandomVariable

SAMPLE_STRATEGY = st.lists(st.integers(-4, 4), min_size=1, max_size=6)


def create_die():
    return RandomVariable.uniform(range(1, 7))


@given(SAMPLE_STRATEGY, SAMPLE_STRATEGY, SAMPLE_STRATEGY)
def test_dependent_expressions_agree_with_enumeration(xs, ys, zs):
    def evaluate_expression(x, y, z):
        shared = x * y - 2
        return abs(shared) + shared * z - (3 - x) ** 2 / 4 + -y // 2 + z % 3

    x, y, z = map(RandomVariable.uniform, (xs, ys, zs))
    variable = evaluate_expression(x, y, z).given((x > y) | (z == zs[0]))
    values = [
        evaluate_expression(a, b, c) for a, b, c in product(xs, ys, zs) if a > b or c == zs[0]
    ]
    assert variable.pmf() == {value: values.count(value) / len(values) for value in values}
    assert variable.mean() == pytest.approx(statistics.mean(values))
    assert variable.variance() == pytest.approx(statistics.pvariance(values))
    assert variable.median() == statistics.median(values)


def test_variable_is_not_independent_of_itself():
    x = create_die()
    assert (x + x).pmf() == dict.fromkeys(range(2, 13, 2), 1 / 6)
    assert (x - x).pmf() == {0: 1}
    assert not x.independent_of(x)


def test_independence_depends_on_joint_distribution_not_shared_sources():
    x = create_die()
    y = create_die()
    assert (x + y == 7).independent_of(x)
    assert not (x + y == 8).independent_of(x)
    centred = RandomVariable.uniform([-1, 0, 1])
    assert not centred.independent_of(centred**2)
    assert not x.given(x + y > 4).independent_of(y)


def test_independence_tolerates_rounding_and_detects_rare_dependence():
    pairs = product([(0, 1 / 3), (1, 2 / 3)], [(0, 1 / 7), (1, 6 / 7)])
    joint = RandomVariable({(a, b): p * q for (a, p), (b, q) in pairs})
    assert joint.map(lambda pair: pair[0]).independent_of(joint.map(lambda pair: pair[1]))
    rare_event = Event(1e-20)
    assert not rare_event.independent_of(rare_event | Event(1e-20))


def test_sum_of_many_events_is_binomial():
    count_pmf = sum(Event(0.3) for _ in range(100)).pmf()
    assert_allclose([count_pmf[k] for k in range(101)], stats.binom.pmf(range(101), 100, 0.3))


def test_dependency_chain_may_exceed_recursion_limit():
    x = create_die()
    assert sum([x] * 1500).mean() == 1500 * 3.5


def test_oversized_joint_table_is_rejected(monkeypatch):
    monkeypatch.setattr(probability, "_MAX_OUTCOME_COUNT", 100)
    with pytest.raises(ValueError, match="joint outcomes"):
        create_die().map(max, create_die(), create_die()).mean()


def test_bayes_rule():
    is_ill = Event(0.01)
    is_test_positive = (is_ill & Event(0.9)) | (~is_ill & Event(0.05))
    expected = 0.01 * 0.9 / (0.01 * 0.9 + 0.99 * 0.05)
    assert is_ill.given(is_test_positive).probability() == pytest.approx(expected)


def test_conditions_accumulate_and_exclude_values_before_evaluation():
    x = create_die()
    assert x.given(x > 2).given(x <= 4).pmf() == {3: 0.5, 4: 0.5}
    assert (x.given(x >= 6) + x).pmf() == {12: 1}
    assert (1 / (x - 1)).given((x != 1) & (x < 4)).mean() == 0.75


def test_values_need_not_be_numbers():
    weather = RandomVariable({"sun": 0.7, "rain": 0.2, "snow": 0.1, "frogs": 0})
    assert weather.isin(["rain", "snow"]).probability() == 0.3
    assert "frogs" not in weather.pmf()


def test_variance_is_exact_with_large_mean():
    assert (create_die() + 10**15).variance() == 35 / 12


def test_median_tolerates_rounded_probabilities():
    assert RandomVariable({0: 1 / 6, 1: 1 / 3, 5: 1 / 2}).median() == 3


def test_array_scalars_behave_as_python_scalars():
    flag = RandomVariable.uniform(np.array([True, False]))
    assert (flag + flag).mean() == 1
    assert (np.int8(100) * RandomVariable.uniform(jnp.array([2, 4], jnp.int8))).mean() == 300
    assert (np.float64(2) * Gaussian(1, 3) - np.uint8(5)).mean() == -3


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "message"),
    [
        (lambda: RandomVariable({0: 0.5, 1: 0.6}), ValueError, "sum to 1"),
        (lambda: RandomVariable({0: -0.5, 1: 1.5}), ValueError, "must lie in"),
        (lambda: RandomVariable([1, 2]), ValueError, "uniform"),
        (lambda: RandomVariable.uniform([]), ValueError, "empty"),
        (lambda: RandomVariable.uniform("HT").mean(), ValueError, "finite numbers"),
        (lambda: RandomVariable.uniform([1, math.nan]).median(), ValueError, "finite numbers"),
        (lambda: Event(math.nan), ValueError, "must lie in"),
        (lambda: create_die().isin("rain"), ValueError, "one string"),
        (lambda: create_die().given(create_die() > 6).mean(), ValueError, "probability 0"),
        (lambda: create_die().given(create_die()), TypeError, "expected an event"),
        (lambda: Event(0.5) & create_die(), TypeError, "expected an event"),
        (lambda: 1 < create_die() < 4, TypeError, "neither true nor false"),
        (lambda: Event(0.5) and Event(0.5), TypeError, "neither true nor false"),
        (lambda: create_die() + Gaussian(), TypeError, "Gaussian"),
        (lambda: Gaussian() + create_die(), TypeError, "expected a number"),
        (lambda: Gaussian() * Gaussian(), TypeError, "expected a number"),
        (lambda: Gaussian(0, -1), ValueError, "sigma >= 0"),
        (lambda: Gaussian() * math.inf, ValueError, "finite"),
    ],
)
def test_invalid_usage_raises_descriptive_error(invalid_call, error_type, message):
    with pytest.raises(error_type, match=message):
        invalid_call()


@given(st.integers(0, 2**32 - 1))
def test_gaussian_algebra_agrees_with_matrix_algebra(seed):
    rng = np.random.default_rng(seed)
    mu, a, b = rng.normal(size=(3, 4))
    sigma = rng.random(4)
    components = list(map(Gaussian, mu, sigma))
    u, v = (
        sum(weight * component for weight, component in zip(weights, components, strict=True))
        for weights in (a, b)
    )
    cov = np.diag(sigma**2)
    contrast = a / 2 - b
    combined = 1 - (v - u / 2)
    assert combined.mean() == combined.median() == pytest.approx(1 + contrast @ mu)
    assert combined.variance() == pytest.approx(contrast @ cov @ contrast)
    assert u.covariance(v) == pytest.approx(a @ cov @ b)


def test_derived_gaussians_retain_covariance():
    x = Gaussian(1, 3)
    y = Gaussian(1, 3)
    assert (x + x).std() == 6
    assert (x - x).std() == 0
    assert (x + y).independent_of(x - y)
    assert (x - x).independent_of(x)
    assert not (1e-200 * x).independent_of(1e-200 * (x + y))


def test_gaussian_cdf_is_accurate_in_the_tail():
    points = [-60, -3, 1, 4]
    assert_allclose(list(map(Gaussian(1, 2).cdf, points)), stats.norm(1, 2).cdf(points), 1e-12)
    assert list(map(Gaussian(1, 0).cdf, points)) == [0, 0, 1, 1]
