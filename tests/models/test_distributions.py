import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.tools.numdiff import approx_hess3

import jaxml
from jaxml import Status, positive, wrap_distribution

LOCATION_SCALE = {"loc": 0.0, "scale": positive(1.0)}
NORMAL = wrap_distribution(dist.Normal, LOCATION_SCALE)
BERNOULLI = wrap_distribution(dist.Bernoulli, {"logits": 0.0})
POISSON = wrap_distribution(dist.Poisson, {"rate": positive(1.0)})


class SortedBeta:
    """A beta density that sorts its parameters, as `betaln` does in JAX 0.11."""

    def __init__(self, a, b):
        self.a = a
        self.b = b

    def log_prob(self, y):
        smaller = jnp.minimum(self.a, self.b)
        larger = jnp.maximum(self.a, self.b)
        lgamma = jax.lax.lgamma
        log_beta = lgamma(smaller) + lgamma(larger) - lgamma(smaller + larger)
        return (self.a - 1) * jnp.log(y) + (self.b - 1) * jnp.log1p(-y) - log_beta


class KeywordSeedPoisson:
    """The interface of distrax: `mean` is a method, `sample` takes `seed=`, and no `support`."""

    event_shape = ()

    def __init__(self, rate):
        self.rate = rate

    def log_prob(self, value):
        return value * jnp.log(self.rate) - self.rate - jax.lax.lgamma(value + 1)

    def sample(self, *, seed, sample_shape=()):
        return jax.random.poisson(seed, self.rate, sample_shape)

    def mean(self):
        return self.rate

    def cdf(self, value):
        raise NotImplementedError


def assert_is_maximum(fit, compute_loglik):
    """Compare `fit` with finite differences of a SciPy log-likelihood of its flat parameters."""
    assert fit.status == Status.CONVERGED
    estimate = np.hstack(list(fit.params.values()))
    standard_errors = np.hstack(list(fit.se.values()))
    assert_allclose(fit.loglik, compute_loglik(estimate), rtol=1e-10)
    steps = np.diag(1e-4 * standard_errors)
    differences = [compute_loglik(estimate + s) - compute_loglik(estimate - s) for s in steps]
    assert_allclose(np.divide(differences, 2e-4), 0, atol=1e-6)
    hessian = approx_hess3(estimate, compute_loglik, epsilon=1e-3 * standard_errors)
    assert_allclose(standard_errors, np.sqrt(np.diag(np.linalg.inv(-hessian))), rtol=1e-5)


REFERENCE_CASES = {
    "Gumbel": (dist.Gumbel, LOCATION_SCALE, stats.gumbel_r, [3, 2]),
    "Gamma": (
        dist.Gamma,
        {"concentration": positive(1.0), "rate": positive(1.0)},
        lambda shape, rate: stats.gamma(shape, scale=1 / rate),
        [3, 2],
    ),
    "Binomial": (
        functools.partial(dist.Binomial, total_count=12),
        {"logits": 0.0},
        lambda logit: stats.binom(12, special.expit(logit)),
        [0.4],
    ),
}


@pytest.mark.parametrize("name", REFERENCE_CASES)
def test_fit_matches_scipy(name, rng):
    make_distribution, params, make_reference, truth = REFERENCE_CASES[name]
    y = make_reference(*truth).rvs(80, random_state=rng)
    fit = jaxml.fit(wrap_distribution(make_distribution, params), y)
    method = "logpmf" if y.dtype.kind == "i" else "logpdf"
    assert_is_maximum(fit, lambda values: getattr(make_reference(*values), method)(y).sum())


def test_tie_at_the_maximum():
    fit = jaxml.fit(BERNOULLI, ["no", "yes"] * 5)
    assert fit.status == Status.CONVERGED
    assert_allclose([fit.params["logits"], fit.se["logits"]], [0, 0.4**0.5], atol=1e-10)


def test_wrong_gradient_of_zero_at_the_start_is_not_a_maximum():
    # Without tie resolution, the gradients of these rows cancel at the start.
    class Logit:
        def __init__(self, logit):
            self.logit = logit

        def log_prob(self, row):
            z = self.logit + row[0]
            return row[1] * z - jnp.maximum(z, 0) - jnp.log1p(jnp.exp(-jnp.abs(z)))

    rows = np.array([[0, 0], [1, 1], [-1, 0]])
    fit = jaxml.fit(wrap_distribution(Logit, {"logit": 0.0}), rows)
    assert_is_maximum(
        fit,
        lambda logit: stats.bernoulli.logpmf(rows[:, 1], special.expit(logit + rows[:, 0])).sum(),
    )


def test_tie_in_rows_without_covariates(rng):
    x = rng.choice([-1.0, 0.0, 2.0], 60)
    y = (rng.logistic(size=60) < 0.8 * x).astype(int)
    fit = jaxml.fit(jaxml.regression(BERNOULLI, intercept=False), x, y)
    reference = sm.Logit(y, x).fit(disp=False)
    assert_allclose([fit.params["coef"], fit.se["coef"]], [reference.params, reference.bse])


def test_tie_at_the_null_of_a_score_test():
    y = [0] * 3 + [1] * 9
    restricted = jaxml.fit(BERNOULLI, y, fixed={"logits": 0})
    assert_allclose(jaxml.score_test(restricted).statistic, (9 - 6) ** 2 / (12 / 4))


def test_tie_between_parameters_at_the_maximum():
    y = np.array([0.125, 0.875, 0.25, 0.75, 0.5])
    fit = jaxml.fit(wrap_distribution(SortedBeta, {"a": positive(1.0), "b": positive(1.0)}), y)
    assert_is_maximum(fit, lambda values: stats.beta.logpdf(y, *values).sum())


def test_fixed_value_at_the_edge_of_its_range():
    model = wrap_distribution(
        lambda gate, rate: dist.ZeroInflatedPoisson(gate, rate),
        {"gate": jaxml.unit(0.5), "rate": positive(1.0)},
    )
    fit = jaxml.fit(model, [0, 1, 2, 5], fixed={"gate": 0})
    assert fit.status == Status.CONVERGED
    assert_allclose([fit.params["rate"], fit.se["rate"]], [2, 0.5**0.5])


def test_row_on_a_bound_of_the_support_has_derivatives():
    model = wrap_distribution(lambda b: dist.Beta(1.0, b), {"b": positive(1.0)})
    gradient = jax.jit(jax.grad(model.log_prob))({"b": 4.0}, 0.0)
    assert_allclose(gradient["b"], 1 / 4)


@pytest.mark.parametrize("invalid_value", [-1, 1.5])
def test_row_outside_the_support_is_rejected(invalid_value):
    model = wrap_distribution(
        functools.partial(dist.Poisson, validate_args=False), {"rate": positive(1.0)}
    )
    with pytest.raises(ValueError, match="row 1 is outside the support"):
        jaxml.fit(model, [2, invalid_value, 3])
    with pytest.warns(jaxml.FitWarning):
        batch = jaxml.fit_batch(model, np.array([[2, invalid_value, 3], [1, 2, 6]]))
    assert list(batch.status) == [Status.INVALID_DATA, Status.CONVERGED]
    assert_allclose(batch.params["rate"][1], 3)


def test_support_that_depends_on_a_parameter():
    model = wrap_distribution(
        lambda high: dist.Uniform(0, high, validate_args=False), {"high": positive(2.0)}
    )
    assert model.loglik({"high": 1.0}, [0.5, 1.5]) == -np.inf
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(model, [0.5, 3.0, 1.0], init={"high": 5})
    assert fit.status == Status.BOUNDARY
    assert_allclose(fit.params["high"], 3, rtol=1e-6)


def test_unconstrained_parameter_stays_in_its_valid_range():
    # The library's formula is finite for a negative rate, and grows without limit.
    model = wrap_distribution(dist.Poisson, {"rate": 1.0})
    assert model.loglik({"rate": -1.0}, [0, 0]) == -np.inf
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(model, [0, 0, 0])
    assert fit.status == Status.BOUNDARY
    assert_allclose(fit.params["rate"], 0, atol=1e-6)


def test_clipped_probability_does_not_hide_a_row(rng):
    x = np.append(rng.normal(size=3000), 40)
    y = np.append(rng.logistic(size=3000) < 2 * x[:-1], False)
    model = wrap_distribution(dist.Bernoulli, {"probs": jaxml.unit(0.5)})
    assert model.loglik({"probs": 1.0}, [0, 1]) == -np.inf
    # At the maximum, the last row's probability of 1 - 1e-31 rounds to 1.
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(jaxml.regression(model), x, y)
    assert fit.status != Status.CONVERGED


def test_nested_parameters():
    model = wrap_distribution(lambda theta: dist.Normal(**theta), {"theta": LOCATION_SCALE})
    fit = jaxml.fit(model, [1.0, 5.0])
    assert_allclose([fit.params["theta"]["loc"], fit.params["theta"]["scale"]], [3, 2])


def test_categorical_response_is_an_index():
    model = wrap_distribution(dist.Categorical, {"probs": jaxml.simplex(np.full(3, 1 / 3))})
    fit = jaxml.fit(model, [0.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0])
    expected = np.array([1, 2, 5]) / 8
    assert_allclose(fit.params["probs"], expected)
    assert_allclose(fit.se["probs"], np.sqrt(expected * (1 - expected) / 8))
    with pytest.raises(ValueError, match="row 1 is outside the support"):
        jaxml.fit(model, [0, 3])


def test_vector_response(rng):
    y = rng.dirichlet([2, 3, 5], 60)
    model = wrap_distribution(dist.Dirichlet, {"concentration": positive(np.ones(3))})
    fit = jaxml.fit(model, y)
    assert_is_maximum(fit, lambda values: stats.dirichlet.logpdf(y.T, values).sum())
    with pytest.raises(ValueError, match=r"has shape \(3,\), but a row of y has shape \(1,\)"):
        jaxml.fit(model, y[:, :1])


def test_factory_follows_its_closure():
    total_count = 4
    model = wrap_distribution(
        lambda logits: dist.Binomial(total_count, logits=logits), {"logits": 0}
    )
    total_count = 10
    assert_allclose(jaxml.fit(model, [5, 7, 9]).params["logits"], special.logit(0.7))


def test_formula_uses_a_log_link_for_a_positive_rate(rng):
    frame = pd.DataFrame({"x": rng.normal(size=60)})
    frame["y"] = rng.poisson(np.exp(0.5 + 0.4 * frame["x"]))
    fit = jaxml.fit_formula(POISSON, "y ~ x", frame)
    reference = sm.Poisson(frame["y"], sm.add_constant(frame["x"])).fit(disp=False)
    assert_allclose(np.hstack(list(fit.params.values())), reference.params)
    assert_allclose(np.hstack(list(fit.se.values())), reference.bse)
    assert_allclose(fit.predict(frame), reference.predict())


def test_distrax_interface():
    model = wrap_distribution(KeywordSeedPoisson, {"rate": positive(1.0)})
    assert model.discrete
    assert model.log_cdf is None
    fit = jaxml.fit(model, [2, 3, 7])
    assert_allclose(fit.predict(), 4)
    draws = fit.simulate(2000)
    assert abs(draws.mean() - 4) < 4 * np.sqrt(4 / draws.size)
    with pytest.raises(ValueError, match="y must be an integer"):
        jaxml.fit(model, [2, 3.5])


def test_missing_methods_are_omitted():
    model = wrap_distribution(SortedBeta, {"a": positive(1.0), "b": positive(1.0)})
    assert [model.sampler, model.mean, model.log_cdf, model.log_sf] == [None] * 4
    assert wrap_distribution(dist.VonMises, {"loc": 0.0, "concentration": 1.0}).log_cdf is None


TAIL_CASES = {
    "Normal": (NORMAL, {"loc": 1, "scale": 2}, stats.norm(1, 2), [-90, -9, 1, 9, 14, 25, 300]),
    "Poisson": (POISSON, {"rate": 3}, stats.poisson(3), [-2, 0, 2.5, 14, 40]),
    "Weibull": (
        wrap_distribution(dist.Weibull, {"scale": positive(1.0), "concentration": positive(1.0)}),
        {"scale": 2, "concentration": 3},
        stats.weibull_min(3, scale=2),
        [-1, 0, 1e-7, 1, 5, 12],
    ),
    "Cauchy": (
        wrap_distribution(dist.Cauchy, LOCATION_SCALE),
        {"loc": 0, "scale": 1},
        stats.cauchy(),
        [-1e15, 0, 1e7],
    ),
}


@pytest.mark.parametrize("name", TAIL_CASES)
def test_small_tails_keep_their_digits(name):
    model, params, reference, y = TAIL_CASES[name]
    y = np.array([-np.inf, *y, np.inf])
    assert_allclose(model.log_sf(params, y), reference.logsf(y), rtol=1e-10, atol=1e-14)
    assert_allclose(model.log_cdf(params, y), reference.logcdf(y), rtol=1e-10, atol=1e-14)


def test_censored_row_far_in_the_tail(rng):
    y = np.append(rng.normal(size=400), [30, 0.5])
    is_censored = np.arange(402) >= 400
    fit = jaxml.fit(jaxml.censored(NORMAL), y, is_censored)
    assert stats.norm.sf(30, *fit.params.values()) < 1e-20
    assert_is_maximum(
        fit,
        lambda values: np.where(
            is_censored, stats.norm.logsf(y, *values), stats.norm.logpdf(y, *values)
        ).sum(),
    )


def test_truncated_counts():
    y = np.array([1, 1, 2, 3, 1, 4])
    fit = jaxml.fit(jaxml.truncated(POISSON, low=1), y)
    assert_is_maximum(
        fit, lambda rate: (stats.poisson.logpmf(y, rate) - stats.poisson.logsf(0, rate)).sum()
    )


def test_mixture_from_equal_components(rng):
    y = np.concatenate([rng.poisson(2, 60), rng.poisson(12, 40)])
    fit = jaxml.fit(jaxml.mixture(POISSON, POISSON), y)
    reference = jaxml.fit(jaxml.mixture(jaxml.poisson, jaxml.poisson), y)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.loglik, reference.loglik, rtol=1e-10)


def test_model_can_be_pickled():
    model = pickle.loads(pickle.dumps(NORMAL))
    assert_allclose(model.loglik({"loc": 1, "scale": 2}, [0.5]), stats.norm.logpdf(0.5, 1, 2))


@pytest.mark.parametrize(
    ("make_distribution", "params", "message"),
    [
        (dist.Normal(0, 1), {"loc": 0.0}, "got an instance of Normal"),
        (lambda loc: loc, {"loc": 0.0}, "must return an object with a log_prob method"),
        (dist.Normal, [0.0, 1.0], "params must be a dict"),
        (dist.Normal, {"scale": -1.0, "loc": 0.0}, "invalid scale"),
        (functools.partial(dist.Normal, validate_args=False), {"scale": -1.0}, "arg_constraints"),
    ],
)
def test_invalid_arguments_are_rejected(make_distribution, params, message):
    with pytest.raises(ValueError, match=message):
        wrap_distribution(make_distribution, params)
