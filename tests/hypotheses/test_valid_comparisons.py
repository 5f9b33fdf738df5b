"""Invalid model comparisons raise, and similar valid ones do not."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml
from jaxml import censored, delayed_entry, exponential, gaussian, mixture, poisson, truncated
from jaxml.hypotheses import nesting
from jaxml.models.description import FamilyNesting, ModelDescription

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

_rng = np.random.default_rng(3)
X = _rng.normal(size=120)
COUNT = 1 + _rng.poisson(0.8, 120)
TIME = _rng.exponential(size=120)
IS_CENSORED = TIME > 1


def test_lr_test_rejects_different_truncations_but_aic_ranks_them():
    plain = jaxml.fit(poisson, COUNT)
    positive = jaxml.fit(jaxml.regression(truncated(poisson, 1)), X, COUNT)
    with pytest.raises(ValueError, match=r"not nested: .*truncated to \[-inf, inf\].*\[1, inf\]"):
        jaxml.lr_test(plain, positive)
    assert jaxml.aic_table({"plain": plain, "positive": positive}).index[0] == "positive"
    assert jaxml.lr_test(jaxml.fit(truncated(poisson, 0.5), COUNT), positive).df == 1


def test_families_under_one_truncation_must_still_nest():
    restricted = jaxml.fit(truncated(exponential, high=9), TIME)
    full = jaxml.fit(truncated(jaxml.lognormal, high=9), TIME)
    with pytest.raises(ValueError, match="exponential is no special case of lognormal"):
        jaxml.lr_test(restricted, full)


@pytest.mark.parametrize("compare", [jaxml.lr_test, lambda *fits: jaxml.aic_table(fits)])
def test_different_observation_schemes_are_different_data(compare):
    right = jaxml.fit(censored(exponential), TIME, IS_CENSORED)
    left = jaxml.fit(censored(exponential, "left"), TIME, IS_CENSORED)
    with pytest.raises(ValueError, match=r"different data.*side"):
        compare(right, left)
    # For counts an entry of 0 excludes the zeros.
    entered = jaxml.fit(delayed_entry(poisson), COUNT, 0 * COUNT)
    with pytest.raises(ValueError, match=r"different data.*entry"):
        compare(jaxml.fit(poisson, COUNT), entered)


def test_equivalent_observation_schemes_are_compared():
    fits = [
        jaxml.fit(censored(exponential), TIME, IS_CENSORED),
        jaxml.fit(censored(exponential, "interval"), TIME, np.where(IS_CENSORED, np.inf, TIME)),
        jaxml.fit(delayed_entry(censored(exponential)), TIME, IS_CENSORED, 0 * TIME),
    ]
    assert_allclose(jaxml.aic_table(fits).weight, 1 / 3)


def test_point_mass_is_not_compared_with_density():
    cost = TIME * ~IS_CENSORED
    fits = [jaxml.fit(model, cost) for model in (exponential, jaxml.hurdle(exponential))]
    with pytest.raises(ValueError, match="y = 0 a probability"):
        jaxml.aic_table(fits)


def test_lr_test_rejects_extra_mixture_component():
    model = mixture(gaussian, gaussian)
    full = jaxml.fit(model, X)
    with pytest.raises(ValueError, match=r"1 and 2 mixture components.*BIC.*parametric bootstrap"):
        jaxml.lr_test(jaxml.fit(gaussian, X), full)
    with pytest.raises(ValueError, match="mu2 has no effect"):
        jaxml.lr_test(jaxml.fit(model, X, fixed={"weights": [1, 0], "mu2": 0, "sigma2": 1}), full)


def test_lr_test_accepts_identified_restriction_of_mixture():
    y = X + 6 * (TIME > 0.7)
    model = mixture(gaussian, gaussian)
    assert jaxml.lr_test(jaxml.fit(model, y, fixed={"sigma1": 1}), jaxml.fit(model, y)).df == 1


def compute_level(params, x, y):
    return -0.5 * (y - params["level"]) ** 2


def compute_bump(params, x, y):
    return compute_level(params, x, y - params["height"] * jnp.exp(-((x - params["centre"]) ** 2)))


def test_lr_test_rejects_nuisance_parameter_absent_under_null():
    y = TIME + 2 * np.exp(-((X - 0.5) ** 2))
    bump = jaxml.Model(compute_bump, {"level": 0.0, "height": 1.0, "centre": 0.1})
    full = jaxml.fit(bump, X, y)
    for restricted in (
        jaxml.fit(bump, X, y, fixed={"height": 0}),
        jaxml.fit(bump, X, y, fixed={"height": 0, "centre": 0}),
        jaxml.fit(jaxml.Model(compute_level, {"level": 0.0}), X, y),
    ):
        with pytest.raises(ValueError, match="centre has no effect"):
            jaxml.lr_test(restricted, full)
    assert jaxml.lr_test(jaxml.fit(bump, X, y, fixed={"centre": 0}), full).df == 1


def test_lr_test_rejects_slopes_of_parameter_at_boundary():
    frame = {"y": COUNT * (TIME > 0.4), "x": X, "group": X > 0}
    restricted = jaxml.fit_formula(poisson, "y ~ 1", frame)

    def fit_inflated(formula):
        model = jaxml.zero_inflated(poisson)
        return jaxml.fit_formula(model, "y ~ 1", frame, formulas={"zero": formula})

    with pytest.raises(ValueError, match="zero is at the edge of its range"):
        jaxml.lr_test(restricted, fit_inflated("~ x"))
    assert jaxml.lr_test(restricted, fit_inflated("~ group")).df == 2


def test_custom_family_can_declare_nesting():
    rayleigh = jaxml.Model(
        lambda params, y: jnp.log(2 * y / params["scale"] ** 2) - (y / params["scale"]) ** 2,
        {"scale": jaxml.positive(1.0)},
        description=ModelDescription(
            "rayleigh", (FamilyNesting("rayleigh", "weibull", {"shape": 2}),)
        ),
    )
    restricted = jaxml.fit(rayleigh, TIME)
    full = jaxml.fit(jaxml.weibull, TIME)
    null_loglik = stats.rayleigh.logpdf(TIME, scale=np.sqrt(np.mean(TIME**2) / 2)).sum()
    assert_allclose(jaxml.lr_test(restricted, full).statistic, 2 * (full.loglik - null_loglik))
    other_shape = jaxml.fit(jaxml.regression(jaxml.weibull), X, TIME, fixed={"shape": 1})
    with pytest.raises(ValueError, match="lets shape take values"):
        jaxml.lr_test(restricted, other_shape)


def test_fixed_values_nest_other_families_only_at_a_special_case():
    gamma_fit = jaxml.fit(jaxml.gamma, TIME)
    test = jaxml.lr_test(jaxml.fit(jaxml.weibull, TIME, fixed={"shape": 1}), gamma_fit)
    null_loglik = stats.expon.logpdf(TIME, scale=TIME.mean()).sum()
    assert_allclose(test.statistic, 2 * (gamma_fit.loglik - null_loglik))
    for model, fixed in (jaxml.weibull, {"shape": 3}), (jaxml.lognormal, {"mu": 0}):
        with pytest.raises(ValueError, match="no special case of gamma"):
            jaxml.lr_test(jaxml.fit(model, TIME, fixed=fixed), gamma_fit)


def test_full_fit_must_allow_the_shape_of_the_special_case():
    exponential_fit = jaxml.fit(jaxml.exponential, TIME)
    reduced_fit = jaxml.fit(jaxml.weibull, TIME, fixed={"shape": 1})
    full = jaxml.fit(jaxml.regression(jaxml.exponential), X, TIME)
    expected = 2 * (full.loglik - exponential_fit.loglik)
    assert_allclose(jaxml.lr_test(reduced_fit, full).statistic, expected)
    other_shape = jaxml.fit(jaxml.regression(jaxml.gamma), X, TIME, fixed={"shape": 1.5})
    for restricted in exponential_fit, reduced_fit:
        with pytest.raises(ValueError, match="lets shape take values"):
            jaxml.lr_test(restricted, other_shape)


def test_mixture_with_a_special_case_of_one_component_is_nested():
    special = jaxml.mixture(jaxml.exponential, jaxml.lognormal)
    general = jaxml.mixture(jaxml.weibull, jaxml.lognormal)
    unrelated = jaxml.mixture(jaxml.loglogistic, jaxml.lognormal)
    assert nesting._find_component_violation(special, general) is None
    assert "exponential" in nesting._find_component_violation(special, unrelated)
