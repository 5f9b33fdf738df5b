"""Results that the data determine where the usual standard error or estimate does not exist."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxml

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

GROUP = np.repeat([0.0, 1.0], 6)
ZERO_INFLATED_POISSON = jaxml.zero_inflated(jaxml.poisson)


@pytest.mark.parametrize("centre", [0.0, 1e-12, 1e9])
def test_profile_interval_at_nonsmooth_point_does_not_depend_on_origin(centre):
    y = centre + np.array([-9.0, -4, 0, 5, 6])
    init = {"mu": centre + 0.5}
    fit = jaxml.fit(lambda params, y: -jnp.abs(y - params["mu"]), y, init=init)
    # Between the adjacent observations, the loss increases by the distance from the median.
    half_width = stats.chi2.ppf(0.95, 1) / 2
    limits = np.subtract(fit.confint(method="profile")["mu"], centre)
    assert_allclose(limits, [-half_width, half_width], atol=1e-4)


@pytest.mark.parametrize(
    "family", [jaxml.negative_binomial, ZERO_INFLATED_POISSON, jaxml.hurdle(jaxml.poisson)]
)
def test_all_zero_counts_have_fitted_mean_zero(family):
    fit = jaxml.fit(jaxml.regression(family), GROUP, np.zeros(12))
    assert_array_equal(fit.predict([0, 0.5, 1]), 0)


def test_all_zero_group_has_mean_zero_with_two_divergent_predictors():
    frame = {"y": np.r_[np.zeros(6), 1, 0, 7, 2, 12, 0], "x": GROUP}
    fit = jaxml.fit_formula(ZERO_INFLATED_POISSON, "y ~ x", frame, formulas={"zero": "~ x"})
    groups = {"x": [0.0, 1.0]}
    assert_allclose(fit.predict(groups), [0, 22 / 6], rtol=1e-6)
    assert_allclose(fit.survival(0, groups).estimate, [0, 4 / 6], rtol=1e-6)


@pytest.mark.parametrize("family", [jaxml.weibull, jaxml.loglogistic])
def test_decreasing_event_fractions_give_shape_zero(family):
    # 10 of 40 units have failed when inspected at time 1, and 9 of 40 at time 5.
    lower = [0, 0, 1, 5]
    upper = [1, 5, np.inf, np.inf]
    fit = jaxml.fit(jaxml.censored(family, "interval"), lower, upper, weights=[10, 9, 30, 31])
    assert fit.status == jaxml.Status.BOUNDARY
    assert fit.params == {"shape": 0, "scale": np.inf}
    survival = fit.survival([1, 5]).estimate
    assert np.all(np.isnan(survival) | np.isclose(survival, 61 / 80, atol=0.01))
