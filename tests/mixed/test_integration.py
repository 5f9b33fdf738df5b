"""Nested quadrature, the correction of crossed factors, and the remaining integration error."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from statsmodels.tools.numdiff import approx_fprime

import jaxml
from jaxml import Status

GRID = np.linspace(-7, 7, 71)
LOG_WEIGHTS = special.log_softmax(-(GRID**2) / 2)


def simulate_pairs(rng, site_count, pair_sd, site_sd):
    pair = np.arange(120).repeat(2)
    frame = pd.DataFrame({"pair": pair, "site": pair % site_count, "x": rng.normal(size=240)})
    effects = rng.normal(0, pair_sd, 120)[pair] + rng.normal(0, site_sd, site_count)[frame.site]
    return frame.assign(y=rng.logistic(size=240) < frame.x + effects)


def integrate_pairs(frame, intercept, slope, pair_sd, site_sd):
    """Return the exact log-likelihood, by the trapezoid rule."""
    logits = (intercept + slope * frame.x.to_numpy())[:, None, None]
    logits = logits + site_sd * GRID[:, None] + pair_sd * GRID
    log_densities = special.log_expit(np.where(frame.y, 1, -1)[:, None, None] * logits)
    by_pair = special.logsumexp(log_densities[::2] + log_densities[1::2] + LOG_WEIGHTS, axis=2)
    by_site = pd.DataFrame(by_pair).groupby(frame.site.to_numpy()[::2]).sum()
    return special.logsumexp(by_site + LOG_WEIGHTS, axis=1).sum()


def test_nested_default_finds_exact_maximum(rng):
    frame = simulate_pairs(rng, 15, pair_sd=2, site_sd=1.5)
    fit = jaxml.fit_formula(jaxml.logistic, "y ~ x + (1 | pair) + (1 | site)", frame)
    estimates = np.array(list(fit.params.values()))
    gradient = approx_fprime(
        estimates, lambda params: integrate_pairs(frame, *params), 1e-4, centered=True
    )
    assert fit.loglik == pytest.approx(integrate_pairs(frame, *estimates), abs=1e-5)
    assert_allclose(gradient * list(fit.se.values()), 0, atol=1e-3)


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.parametrize(
    "terms", ["(1 | pair) + (1 | site) + (1 | region)", "(1 | pair) + (x | site) + (1 | rater)"]
)
def test_quadrature_derivatives_match_finite_differences(rng, terms):
    frame = simulate_pairs(rng, 12, 1, 1).sample(frac=0.8, random_state=0)
    frame = frame.assign(region=frame.site % 3, rater=rng.integers(5, size=len(frame)))
    fit = jaxml.fit_formula(jaxml.logistic, f"y ~ x + {terms}", frame, quadrature=3, max_steps=0)
    objective = fit._state.problems[0].create_objective(0)
    position = rng.normal(0, 0.4, len(fit.params))
    _, gradient, hessian = objective.evaluate_derivatives(position)

    def evaluate_loss_and_gradient(position):
        return np.append(*objective.evaluate_gradient(position)[:2])

    finite_differences = approx_fprime(position, evaluate_loss_and_gradient, 1e-5, centered=True)
    assert_allclose(np.vstack([gradient, hessian]), finite_differences, atol=1e-5)


def test_crossed_default_is_near_the_exact_maximum(rng):
    # With two raters, their effects can be integrated on a grid like one outer factor's.
    frame = pd.DataFrame({"person": np.arange(600) // 6, "rater": np.arange(600) % 2})
    logits = rng.normal(0, 1.5, 100)[frame.person] + frame.rater - 0.5
    frame["y"] = rng.logistic(size=600) < logits
    formula = "y ~ (1 | person) + (1 | rater)"
    options = {"fixed": {"sd(Intercept|rater)": 0.5}}
    fit = jaxml.fit_formula(jaxml.logistic, formula, frame, **options)
    laplace = jaxml.fit_formula(jaxml.logistic, formula, frame, quadrature=1, **options)

    def compute_exact_loglik(intercept, person_sd, rater_sd):
        events = frame.y.to_numpy().reshape(100, 3, 2).sum(1)[..., None, None]
        logits = intercept + rater_sd * GRID[:, None] + person_sd * GRID
        log_densities = events * special.log_expit(logits) + (3 - events) * special.log_expit(
            -logits
        )
        masses = np.einsum(
            "pak,pbk,k->pab", *np.exp(log_densities.swapaxes(0, 1)), np.exp(LOG_WEIGHTS)
        )
        return special.logsumexp(np.log(masses).sum(0) + LOG_WEIGHTS + LOG_WEIGHTS[:, None])

    assert fit.converged
    exact = optimize.minimize(lambda point: -compute_exact_loglik(*point, 0.5), [0.0, 1.5])
    estimates = np.array(list(fit.params.values())[:2])
    standard_errors = np.array(list(fit.se.values())[:2])
    # docs/random-effects.md states 0.5 standard errors for crossed factors.
    assert (np.abs(estimates - exact.x) < 0.5 * standard_errors).all()
    assert abs(fit.loglik + exact.fun) < abs(laplace.loglik + exact.fun) / 2


def test_crossed_fit_with_a_large_remaining_error_is_not_converged(rng):
    frame = pd.DataFrame({"a": np.arange(1200) // 2, "b": rng.permutation(1200) // 4})
    effects = rng.normal(0, 2.5, 600)[frame.a] + rng.normal(0, 2.5, 300)[frame.b]
    frame["y"] = rng.logistic(size=1200) < effects
    with pytest.warns(jaxml.FitWarning, match="had not settled"):
        fit = jaxml.fit_formula(jaxml.logistic, "y ~ (1 | a) + (1 | b)", frame)
    assert fit.status == Status.NOT_CONVERGED


def test_reml_with_a_large_laplace_error_is_not_converged(rng):
    frame = simulate_pairs(rng, 2, pair_sd=3, site_sd=0)
    with pytest.warns(jaxml.FitWarning, match="reml=False"):
        fit = jaxml.fit_formula(jaxml.logistic, "y ~ x + (1 | pair)", frame, reml=True)
    assert fit.status == Status.NOT_CONVERGED


def test_second_mode_of_a_nested_effect_is_not_converged(frame, rng):
    squared = jaxml.Model(
        lambda params, y: -((y - params["root"] ** 2) ** 2) / 0.02, {"root": 0.5}, regress_on="root"
    )
    roots = 0.3 + rng.normal(size=24)[frame.room] + 0.3 * rng.normal(size=6)[frame.room // 4]
    frame = frame.assign(y=roots**2 + 0.1 * rng.normal(size=len(frame)))
    fixed = {"sd(Intercept|school)": 0.3}
    with pytest.warns(jaxml.FitWarning, match="several modes"):
        jaxml.fit_formula(squared, "y ~ (1 | school) + (1 | room)", frame, fixed=fixed)


def test_random_slope_does_not_depend_on_the_origin(frame):
    frame = frame.assign(day=frame.x + 20_240_101)
    fit = jaxml.fit_formula(jaxml.linear, "y ~ day + (day | room)", frame)
    centred = jaxml.fit_formula(jaxml.linear, "y ~ x + (x | room)", frame)
    assert fit.loglik == pytest.approx(centred.loglik, abs=1e-4)
    assert fit.params["sd(day|room)"] == pytest.approx(centred.params["sd(x|room)"], rel=1e-3)


def test_too_many_correlated_effects_for_the_levels_raise(frame):
    with pytest.raises(ValueError, match="78 parameters, and school has only 6 levels"):
        jaxml.fit_formula(
            jaxml.linear, "y ~ (C(month) | school)", frame.assign(month=frame.index % 12)
        )
