"""Generators of hard and degenerate problems, with expected results computed without jaxml.

`GENERATORS` maps a problem ID to a function from a NumPy random generator to a `HardProblem`. Each
function uses one model and one data shape, so that further seeds compile nothing. The ID is part of
the random seed, so changing it changes the data.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, i0e, log_ndtr
from scipy import optimize, special, stats

import jaxml
from jaxml import Status, positive

inf = np.inf
nan = np.nan
ROW_COUNT = 60
GENERATORS = {}


class HardProblem(NamedTuple):
    """A model and its data, with the known parts of the expected result.

    Attributes:
        params: Estimates or limits by label. NaN marks an entry that the data do not determine.
        se: Standard errors by label. If one is given, it also scales the estimate's tolerance.
        loglik: The supremum of the log-likelihood.
        loglik_atol: How far the fit's log-likelihood may be from `loglik`.
        has_nonfinite_estimate: Whether some unspecified estimate must be infinite or NaN.
        periods: The period by label of each estimate that is determined only up to a multiple.
    """

    model: jaxml.Model
    data: tuple
    status: Status
    params: Mapping = {}
    se: Mapping = {}
    loglik: float | None = None
    init: Mapping | None = None
    n_params: int | None = None
    loglik_atol: float = 1e-6
    has_nonfinite_estimate: bool = False
    periods: Mapping = {}


def register_generator(problem_id, *variants):
    """Register a generator as `problem_id`, or as `problem_id[variant]` for each of `variants`.

    A generator with variants takes the variant as its first argument.
    """

    def register_function(function):
        if not variants:
            GENERATORS[problem_id] = function
        for variant in variants:
            GENERATORS[f"{problem_id}[{variant}]"] = functools.partial(function, variant)
        return function

    return register_function


def draw_magnitude(rng, low, high, size=None):
    return 10 ** rng.uniform(low, high, size)


def draw_sign(rng, size=None):
    return rng.choice([-1.0, 1.0], size)


def draw_until(draw_data, is_accepted):
    """Return the first result of `draw_data` that satisfies `is_accepted`."""
    return next(sample for sample in (draw_data() for _ in range(10_000)) if is_accepted(sample))


def add_intercept(X):
    return np.c_[np.ones(len(X)), X]


def label_coefficients(values):
    return dict(zip(["intercept", *(f"coef[{j}]" for j in range(9))], values, strict=False))


def compute_normal_logpdf(y, mu, sigma):
    return -0.5 * ((y - mu) / sigma) ** 2 - jnp.log(sigma) - 0.5 * np.log(2 * np.pi)


def compute_normal_max_loglik(residuals):
    return -len(residuals) / 2 * (np.log(2 * np.pi * np.mean(residuals**2)) + 1)


# Generalised linear models, by SciPy

LATENT_DISTRIBUTIONS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}
GLMS = {link: jaxml.regression(jaxml.bernoulli, link=link) for link in LATENT_DISTRIBUTIONS}
GLMS["poisson"] = jaxml.regression(jaxml.poisson)


def draw_response(rng, family, eta):
    if family == "poisson":
        return rng.poisson(np.exp(eta)).astype(float)
    return (rng.uniform(size=len(eta)) < LATENT_DISTRIBUTIONS[family].cdf(eta)).astype(float)


def compute_terms_and_scores(family, eta, y):
    """Return each row's log-likelihood, and its derivative in the linear predictor."""
    if family == "poisson":
        return y * eta - np.exp(eta) - special.gammaln(y + 1), y - np.exp(eta)
    distribution = LATENT_DISTRIBUTIONS[family]
    terms = np.where(y == 1, distribution.logcdf(eta), distribution.logsf(eta))
    return terms, (2 * y - 1) * np.exp(distribution.logpdf(eta) - terms)


def fit_reference_glm(family, design, y):
    """Return the coefficients, covariance and maximum log-likelihood for a well-scaled design."""

    def compute_loss(b):
        terms, scores = compute_terms_and_scores(family, design @ b, y)
        return -terms.mean(), -scores @ design / len(y)

    def compute_information(b):
        below, above = (
            compute_terms_and_scores(family, design @ b + h, y)[1] for h in (-1e-5, 1e-5)
        )
        return design.T * (below - above) / 2e-5 @ design

    with np.errstate(all="ignore"):
        b = optimize.minimize(compute_loss, np.zeros(design.shape[1]), jac=True).x
        for _ in range(5):
            b -= np.linalg.solve(compute_information(b), len(y) * compute_loss(b)[1])
        assert np.abs(compute_loss(b)[1]).max() < 1e-10
        return b, np.linalg.inv(compute_information(b)), -len(y) * compute_loss(b)[0]


def has_recession_direction(margins):
    """Return whether some direction makes one margin positive and none negative."""
    result = optimize.linprog(-margins.sum(0), -margins, np.zeros(len(margins)), bounds=(-1, 1))
    return result.fun < -1e-7


def is_separated(X, y):
    return has_recession_direction(add_intercept(X) * (2 * y - 1)[:, None])


def draw_regular_data(rng, family, row_count=ROW_COUNT, column_count=2):
    """Return standard normal columns and a response whose likelihood has a finite maximum."""

    def draw_data():
        X = rng.normal(size=(row_count, column_count))
        return X, draw_response(rng, family, 0.2 + X @ [0.8, -0.5, 0.3][:column_count])

    return draw_until(draw_data, lambda data: family == "poisson" or not is_separated(*data))


def build_transformed_problem(model, data, matrix, b, cov, loglik):
    """Return a converged problem with coefficients `matrix @ b`; `b` solves an easier problem."""
    se = np.linalg.norm(matrix @ np.linalg.cholesky(cov), axis=1)
    return HardProblem(
        model,
        data,
        Status.CONVERGED,
        label_coefficients(matrix @ b),
        label_coefficients(se),
        loglik,
    )


# Offsets and scales


@register_generator("far_narrow_gaussian")
def generate_gaussian_with_large_offset(rng):
    y = draw_magnitude(rng, -60, 60) * (
        draw_sign(rng) * draw_magnitude(rng, 3, 9) + rng.normal(size=ROW_COUNT)
    )
    shifted = y - y[0]
    params = {"mu": y[0] + shifted.mean(), "sigma": shifted.std()}
    se = {"mu": shifted.std() / np.sqrt(ROW_COUNT), "sigma": shifted.std() / np.sqrt(2 * ROW_COUNT)}
    loglik = compute_normal_max_loglik(shifted - shifted.mean())
    return HardProblem(jaxml.gaussian, (y,), Status.CONVERGED, params, se, loglik)


@register_generator("columns_in_extreme_units", "logit", "probit", "poisson")
def generate_extremely_scaled_columns(family, rng):
    Z, y = draw_regular_data(rng, family)
    scale = draw_magnitude(rng, -12, 12, 2)
    offset = scale * draw_sign(rng, 2) * draw_magnitude(rng, 0, 7, 2)
    X = offset + scale * Z
    matrix = np.diag([1, *1 / scale])
    matrix[0, 1:] = -offset / scale
    return build_transformed_problem(
        GLMS[family],
        (X, y),
        matrix,
        *fit_reference_glm(family, add_intercept((X - offset) / scale), y),
    )


@register_generator("huge_counts")
def generate_huge_counts(rng):
    X = np.c_[np.arange(ROW_COUNT) % 3 == 1, np.arange(ROW_COUNT) % 3 == 2].astype(float)
    y = rng.poisson(np.tile(draw_magnitude(rng, 3, 12, 3), ROW_COUNT // 3)).astype(float)
    groups = y.reshape(-1, 3)
    contrasts = np.array([[1, 0, 0], [-1, 1, 0], [-1, 0, 1]])
    logs = np.log(groups.mean(0))
    cov = np.diag(1 / groups.sum(0))
    return build_transformed_problem(GLMS["poisson"], (X, y), contrasts, logs, cov, None)


def compute_gumbel_logpdf(params, y):
    z = (y - params["loc"]) / params["scale"]
    return -z - jnp.exp(-z) - jnp.log(params["scale"])


GUMBEL = jaxml.Model(compute_gumbel_logpdf, {"loc": 0.0, "scale": positive(1.0)})


@register_generator("own_model_far_from_its_start")
def generate_custom_model_with_poor_start(rng):
    z = rng.uniform(5, 30) + rng.gumbel(size=ROW_COUNT)
    data_scale = draw_magnitude(rng, -6, 6)
    loc, scale = data_scale * np.array(stats.gumbel_r.fit(z))
    loglik = stats.gumbel_r.logpdf(data_scale * z, loc, scale).sum()
    return HardProblem(
        GUMBEL, (data_scale * z,), Status.CONVERGED, {"loc": loc, "scale": scale}, {}, loglik
    )


@register_generator("one_huge_x_that_agrees", "logit", "probit")
def generate_concordant_covariate_outlier(family, rng):
    """The outlying row is predicted with certainty, and so does not change the estimates."""
    X, y = draw_regular_data(rng, family, ROW_COUNT - 1)
    b, cov, loglik = fit_reference_glm(family, add_intercept(X), y)
    outlier = draw_sign(rng) * draw_magnitude(rng, 5, 15)
    data = np.r_[X, [[outlier, 0]]], np.r_[y, outlier * b[1] > 0]
    return build_transformed_problem(GLMS[family], data, np.eye(3), b, cov, loglik)


@register_generator("one_huge_x_that_disagrees")
def generate_discordant_covariate_outlier(rng):
    """The outlying row keeps its coefficient near 0, where its score cancels the other rows'."""
    X, y = draw_regular_data(rng, "logit", ROW_COUNT - 1)
    b, cov, loglik = fit_reference_glm("logit", add_intercept(X[:, 1]), y)
    score = X[:, 0] @ (y - special.expit(add_intercept(X[:, 1]) @ b))
    outlier = draw_magnitude(rng, 9, 12)
    slope = (np.sign(score) * special.logit(abs(score) / outlier) - b[0]) / outlier
    params = {"intercept": b[0], "coef[0]": slope, "coef[1]": b[1]}
    se = dict(zip(params, np.sqrt([cov[0, 0], 1 / abs(score * outlier), cov[1, 1]]), strict=True))
    data = np.r_[X, [[outlier, 0]]], np.r_[y, score < 0]
    return HardProblem(GLMS["logit"], data, Status.CONVERGED, params, se, loglik)


# Collinearity


def draw_nearly_equal_columns(rng, Z):
    """Return two nearly equal columns, a well-scaled design for them, and the coefficient map."""
    gap = draw_magnitude(rng, -8, -3)
    X = np.c_[Z[:, 0], Z[:, 0] + gap * Z[:, 1]]
    matrix = np.array([[1, 0, 0], [0, 1, -1 / gap], [0, 0, 1 / gap]])
    return X, add_intercept(np.c_[X[:, 0], (X[:, 1] - X[:, 0]) / gap]), matrix


@register_generator("nearly_collinear", "logit", "poisson")
def generate_nearly_collinear_glm(family, rng):
    Z, y = draw_regular_data(rng, family)
    X, design, matrix = draw_nearly_equal_columns(rng, Z)
    return build_transformed_problem(
        GLMS[family], (X, y), matrix, *fit_reference_glm(family, design, y)
    )


@register_generator("nearly_collinear_least_squares")
def generate_nearly_collinear_least_squares(rng):
    X, design, matrix = draw_nearly_equal_columns(rng, rng.normal(size=(ROW_COUNT, 2)))
    y = 1 + X[:, 0] + rng.normal(size=ROW_COUNT)
    b, (residual_sum_of_squares,), *_ = np.linalg.lstsq(design, y)
    cov = residual_sum_of_squares / ROW_COUNT * np.linalg.inv(design.T @ design)
    return build_transformed_problem(
        jaxml.linear, (X, y), matrix, b, cov, compute_normal_max_loglik(y - design @ b)
    )


@register_generator("collinear", "multiple", "shifted", "constant", "zero")
def generate_collinear_columns(relation, rng):
    Z, y = draw_regular_data(rng, "logit")
    b, cov, loglik = fit_reference_glm("logit", add_intercept(Z), y)
    factor = draw_sign(rng) * draw_magnitude(rng, -6, 6)
    slope, shift = {"multiple": (1, 0), "shifted": (1, 3), "constant": (0, 1), "zero": (0, 0)}[
        relation
    ]
    X = np.c_[Z, factor * (slope * Z[:, 1] + shift)]
    identified_or_nan = np.array([nan if shift else 1, 1, nan if slope else 1, nan])
    params, se = (
        label_coefficients(identified_or_nan * np.r_[values, 0])
        for values in (b, np.sqrt(np.diag(cov)))
    )
    return HardProblem(GLMS["logit"], (X, y), Status.NOT_IDENTIFIED, params, se, loglik, n_params=3)


# Separation


@register_generator("complete_separation", *LATENT_DISTRIBUTIONS)
def generate_complete_separation(link, rng):
    """Rows close to both sides of the plane determine its direction, and so every sign."""
    b = draw_sign(rng, 3) * rng.uniform(0.5, 1, 3)
    x = rng.normal(size=ROW_COUNT)
    x[:4] = -3, -3, 3, 3
    eta = np.tile([-1, 1], ROW_COUNT // 2) * np.r_[[0.05] * 4, rng.uniform(0.05, 3, ROW_COUNT - 4)]
    X = np.c_[x, (eta - b[0] - b[1] * x) / b[2]] * draw_magnitude(rng, -3, 3, 2)
    limits = label_coefficients(inf * b)
    se = label_coefficients([nan] * 3)
    return HardProblem(GLMS[link], (X, 1.0 * (eta > 0)), Status.SEPARATED, limits, se, 0.0)


@register_generator("a_level_with_one_outcome", *GLMS)
def generate_separated_factor_level(family, rng):
    """Quasi-complete separation: the other coefficients are those of the other rows."""
    rare_count = rng.integers(1, 8)
    x, y = draw_regular_data(rng, family, ROW_COUNT - rare_count, 1)
    b, cov, loglik = fit_reference_glm(family, add_intercept(x), y)
    outcome = 0 if family == "poisson" else rng.integers(2)
    X = np.c_[np.r_[x[:, 0], rng.normal(size=rare_count)], np.arange(ROW_COUNT) >= len(y)]
    params = label_coefficients([*b, inf if outcome else -inf])
    se = label_coefficients([*np.sqrt(np.diag(cov)), nan])
    data = X, np.r_[y, [outcome] * rare_count]
    return HardProblem(GLMS[family], data, Status.SEPARATED, params, se, loglik)


@register_generator("ties_on_the_separating_plane", *LATENT_DISTRIBUTIONS)
def generate_ties_on_separating_plane(link, rng):
    """Quasi-complete separation along no axis: the tied rows alone give the other slope."""
    z, tied_y = draw_regular_data(rng, link, ROW_COUNT // 2, 1)
    b, cov, loglik = fit_reference_glm(link, add_intercept(z), tied_y)
    cut = rng.integers(1, 20)
    offsets = np.tile([-3, -2, -1, 1, 2, 3], ROW_COUNT // 12)
    X = np.c_[cut + np.r_[0 * tied_y, offsets], np.r_[z[:, 0], rng.normal(size=len(offsets))]]
    params = label_coefficients([-inf, inf, b[1]])
    se = label_coefficients([nan, nan, np.sqrt(cov[1, 1])])
    return HardProblem(
        GLMS[link], (X, np.r_[tied_y, offsets > 0]), Status.SEPARATED, params, se, loglik
    )


@register_generator("separated_or_only_just_not", *LATENT_DISTRIBUTIONS)
def generate_borderline_separation(link, rng):
    def draw_data():
        X = rng.normal(size=(14, 3))
        return X, draw_response(rng, link, X @ [1.5, -1, 0])

    X, y = draw_until(draw_data, lambda data: 0 < data[1].mean() < 1)
    if is_separated(X, y):
        return HardProblem(
            GLMS[link], (X, y), Status.SEPARATED, loglik=0.0, has_nonfinite_estimate=True
        )
    return build_transformed_problem(
        GLMS[link], (X, y), np.eye(4), *fit_reference_glm(link, add_intercept(X), y)
    )


@register_generator("softmax_separated_or_only_just_not")
def generate_borderline_softmax_separation(rng):
    X = rng.normal(size=(15, 2))
    y = draw_until(
        lambda: (X @ [[0, 1.5, 0], [0, 0, 1.5]] + rng.gumbel(size=(15, 3))).argmax(1),
        lambda y: len(set(y)) == 3,
    )
    design = add_intercept(X)
    classes = np.eye(3)
    margins = np.einsum("ij,ikc->ikjc", design, classes[y][:, None] - classes)[..., 1:]
    if has_recession_direction(margins.reshape(-1, 6)):
        return HardProblem(jaxml.softmax, (X, y), Status.SEPARATED, has_nonfinite_estimate=True)

    def compute_loss(b):
        return special.logsumexp(-margins.reshape(15, 3, 6) @ b, axis=1).sum()

    reference = optimize.minimize(compute_loss, np.zeros(6), jac="3-point", tol=1e-9)
    return HardProblem(jaxml.softmax, (X, y), Status.CONVERGED, loglik=-reference.fun)


@register_generator("softmax_with_a_class_apart")
def generate_softmax_with_separated_class(rng):
    """One class, possibly the reference, is separated; the other two are a logistic regression."""
    X, y = draw_regular_data(rng, "logit", ROW_COUNT - 10)
    separated_X = np.c_[X[:, 0].max() + rng.uniform(0.2, 2, 10), rng.normal(size=10)]
    labels = rng.permutation(3)[np.r_[y, [2] * 10].astype(int)]
    loglik = fit_reference_glm("logit", add_intercept(X), y)[2]
    data = np.r_[X, separated_X], labels
    return HardProblem(
        jaxml.softmax, data, Status.SEPARATED, loglik=loglik, has_nonfinite_estimate=True
    )


@register_generator("counts_only_at_the_largest_x")
def generate_poisson_separation(rng):
    z, y = draw_regular_data(rng, "poisson", ROW_COUNT // 2, 1)
    b, cov, loglik = fit_reference_glm("poisson", add_intercept(z), y)
    x = rng.integers(1, 20) - np.r_[0 * y, rng.integers(1, 5, len(y))]
    data = np.c_[x, np.r_[z[:, 0], rng.normal(size=len(y))]], np.r_[y, 0 * y]
    params = label_coefficients([-inf, inf, b[1]])
    se = label_coefficients([nan, nan, np.sqrt(cov[1, 1])])
    return HardProblem(GLMS["poisson"], data, Status.SEPARATED, params, se, loglik)


# The boundary of a parameter's range


@register_generator("all_heads_or_all_tails")
def generate_constant_bernoulli_data(rng):
    p = float(rng.integers(2))
    init = {"p": special.expit(rng.uniform(-20, 20))}
    data = (np.full(ROW_COUNT, p),)
    return HardProblem(jaxml.bernoulli, data, Status.BOUNDARY, {"p": p}, {"p": nan}, 0.0, init)


@register_generator("negative_binomial_of_zeros")
def generate_all_zero_counts(rng):
    init = {"size": draw_magnitude(rng, -1, 2)} if rng.integers(2) else None
    data = (np.zeros(ROW_COUNT),)
    return HardProblem(
        jaxml.negative_binomial, data, Status.BOUNDARY, {"mu": 0}, {"mu": nan}, 0.0, init
    )


@register_generator("light_tailed_t")
def generate_light_tailed_t(rng):
    y = draw_until(lambda: rng.uniform(-1, 1, ROW_COUNT), lambda y: stats.kurtosis(y) < -0.8)
    y = draw_magnitude(rng, -6, 6) * (y + rng.normal(0, 10))
    params = {"df": inf, "mu": y.mean(), "sigma": y.std()}
    se = {"df": nan, "mu": y.std() / np.sqrt(ROW_COUNT), "sigma": y.std() / np.sqrt(2 * ROW_COUNT)}
    return HardProblem(
        jaxml.student_t, (y,), Status.BOUNDARY, params, se, compute_normal_max_loglik(y - y.mean())
    )


@register_generator("t_that_collapses_on_ties")
def generate_t_with_tied_data(rng):
    tie = float(rng.integers(-9, 10))
    y = tie + np.r_[np.zeros(ROW_COUNT - 8), rng.normal(size=8)]
    params = {"mu": tie, "sigma": 0}
    se = {"mu": nan, "sigma": nan}
    return HardProblem(jaxml.student_t, (y,), Status.BOUNDARY, params, se, inf)


def compute_naive_negative_binomial_logpmf(params, y):
    mu = params["mu"]
    size = params["size"]
    powers = size * jnp.log(size / (size + mu)) + y * jnp.log(mu / (size + mu))
    return gammaln(y + size) - gammaln(size) - gammaln(y + 1) + powers


NEGATIVE_BINOMIALS = {
    "built in": jaxml.negative_binomial,
    "textbook": jaxml.Model(
        compute_naive_negative_binomial_logpmf, {"mu": positive(1.0), "size": positive(1.0)}
    ),
}


@register_generator("underdispersed", *NEGATIVE_BINOMIALS)
def generate_underdispersed_counts(implementation, rng):
    """`size` is finite exactly if the variance exceeds the mean."""
    y = draw_until(
        lambda: rng.poisson(rng.uniform(1, 20), ROW_COUNT), lambda y: y.var() < 0.98 * y.mean()
    )
    params = {"mu": y.mean(), "size": inf}
    se = {"mu": np.sqrt(y.mean() / ROW_COUNT), "size": nan}
    loglik = stats.poisson.logpmf(y, y.mean()).sum()
    model = NEGATIVE_BINOMIALS[implementation]
    return HardProblem(model, (1.0 * y,), Status.BOUNDARY, params, se, loglik, loglik_atol=1e-4)


@register_generator("barely_overdispersed", *NEGATIVE_BINOMIALS)
def generate_barely_overdispersed_counts(implementation, rng):
    y = draw_until(lambda: rng.poisson(5, ROW_COUNT), lambda y: 1.02 < y.var() / y.mean() < 1.2)
    mu = y.mean()

    def compute_score(size):
        return np.mean(special.digamma(y + size) - special.digamma(size)) - np.log1p(mu / size)

    size = optimize.brentq(compute_score, 1, 1e4)
    loglik = stats.nbinom.logpmf(y, size, size / (size + mu)).sum()
    return HardProblem(
        NEGATIVE_BINOMIALS[implementation], (1.0 * y,), Status.CONVERGED, {"mu": mu}, {}, loglik
    )


@register_generator("constant_data")
def generate_constant_data(rng):
    value = draw_sign(rng) * draw_magnitude(rng, -12, 12)
    data = (np.full(ROW_COUNT, value),)
    params = {"mu": value, "sigma": 0}
    return HardProblem(jaxml.gaussian, data, Status.BOUNDARY, params, {"sigma": nan}, inf)


@register_generator("exact_fit")
def generate_exact_fit(rng):
    X = rng.normal(size=(ROW_COUNT, 2))
    b = draw_magnitude(rng, -6, 6) * draw_sign(rng, 3) * rng.uniform(1, 5, 3)
    params = label_coefficients(b) | {"sigma": 0}
    return HardProblem(
        jaxml.linear, (X, add_intercept(X) @ b), Status.BOUNDARY, params, {"sigma": nan}, inf
    )


@register_generator("residuals_tiny_but_real")
def generate_tiny_residuals(rng):
    design = add_intercept(rng.normal(size=(ROW_COUNT, 2)))
    y = design @ [1, 2, -1] + draw_magnitude(rng, -9, -6) * rng.normal(size=ROW_COUNT)
    b, (residual_sum_of_squares,), *_ = np.linalg.lstsq(design, y)
    cov = residual_sum_of_squares / ROW_COUNT * np.linalg.inv(design.T @ design)
    return build_transformed_problem(jaxml.linear, (design[:, 1:], y), np.eye(3), b, cov, None)


# Null directions and saddle points


def build_normal_model(mean):
    params = {"a": 1.0, "b": 1.0, "sigma": positive(1.0)}
    return jaxml.Model(
        lambda p, y: compute_normal_logpdf(y, mean(p["a"], p["b"]), p["sigma"]), params
    )


UNIDENTIFIED_MODELS = {
    "straight": build_normal_model(lambda a, b: a + 2 * b),
    "curved": build_normal_model(lambda a, b: a * b),
    "ring": build_normal_model(lambda a, b: a**2 + b**2),
    "parabola": build_normal_model(lambda a, b: a + b**2),
    "exponential": build_normal_model(lambda a, b: a + jnp.exp(b)),
}


def build_unidentified_problem(rng, shape, init):
    y = rng.normal(rng.uniform(2, 20), 1, ROW_COUNT)
    params = {"a": nan, "b": nan, "sigma": y.std()}
    se = {"a": nan, "b": nan, "sigma": y.std() / np.sqrt(2 * ROW_COUNT)}
    loglik = compute_normal_max_loglik(y - y.mean())
    return HardProblem(
        UNIDENTIFIED_MODELS[shape], (y,), Status.NOT_IDENTIFIED, params, se, loglik, init, 2
    )


@register_generator("ridge", *UNIDENTIFIED_MODELS)
def generate_unidentified_mean(shape, rng):
    return build_unidentified_problem(
        rng, shape, dict(zip("ab", rng.uniform(0.3, 2, 2), strict=True))
    )


@register_generator("ridge_from_a_point_of_symmetry", "curved", "ring", "parabola")
def generate_unidentified_mean_with_symmetric_start(shape, rng):
    return build_unidentified_problem(rng, shape, {"a": 0.0, "b": 0.0})


TWO_VARIANCES = jaxml.Model(
    lambda p, y: compute_normal_logpdf(y, p["mu"], jnp.sqrt(p["within"] + p["between"])),
    {"mu": 0.0, "within": positive(1.0), "between": positive(1.0)},
)


@register_generator("two_variances_that_add")
def generate_additive_variances(rng):
    y = draw_magnitude(rng, -2, 2) * rng.normal(1, 1, ROW_COUNT)
    params = {"mu": y.mean(), "within": nan, "between": nan}
    se = {"mu": y.std() / np.sqrt(ROW_COUNT), "within": nan, "between": nan}
    init = {"within": draw_magnitude(rng, -1, 1)}
    loglik = compute_normal_max_loglik(y - y.mean())
    return HardProblem(TWO_VARIANCES, (y,), Status.NOT_IDENTIFIED, params, se, loglik, init, 2)


def compute_factor_logpdf(params, y):
    cov = params["loadings"] @ params["loadings"].T + params["noise"] * jnp.eye(len(y))
    return -0.5 * (y @ jnp.linalg.inv(cov) @ y + jnp.linalg.slogdet(2 * np.pi * cov)[1])


FACTOR_MODEL = jaxml.Model(
    compute_factor_logpdf, {"loadings": np.eye(4, 2), "noise": positive(1.0)}
)


@register_generator("probabilistic_pca")
def generate_probabilistic_pca(rng):
    """The loadings can be rotated freely. The noise is the mean of the smaller eigenvalues."""
    y = rng.normal(size=(ROW_COUNT, 2)) @ rng.normal(0, 2, (2, 4)) + rng.normal(size=(ROW_COUNT, 4))
    variances = np.linalg.eigvalsh(y.T @ y / ROW_COUNT)
    variances[:2] = noise = variances[:2].mean()
    loglik = -ROW_COUNT / 2 * np.sum(np.log(2 * np.pi * variances) + 1)
    params = {"noise": noise} | {f"loadings[{i}, {j}]": nan for i, j in np.ndindex(4, 2)}
    se = {"noise": noise / np.sqrt(ROW_COUNT)}
    return HardProblem(FACTOR_MODEL, (y,), Status.NOT_IDENTIFIED, params, se, loglik, n_params=8)


TWO_MEANS = jaxml.Model(
    lambda p, y: (
        jnp.logaddexp(compute_normal_logpdf(y, p["a"], 1.0), compute_normal_logpdf(y, p["b"], 1.0))
        - np.log(2)
    ),
    {"a": 0.0, "b": 0.0},
)


@register_generator("saddle_between_two_clusters")
def generate_saddle_between_two_clusters(rng):
    clusters = rng.normal(size=(2, ROW_COUNT // 2)) + rng.uniform(6, 12) * np.array([[-1], [1]])
    y = clusters.ravel()
    loglik = np.sum(stats.norm.logpdf(clusters, clusters.mean(1, keepdims=True)) - np.log(2))
    init = dict.fromkeys("ab", y.mean())
    return HardProblem(TWO_MEANS, (y,), Status.CONVERGED, loglik=loglik, init=init)


def compute_von_mises_logpdf(params, y):
    kappa = params["kappa"]
    return kappa * (jnp.cos(y - params["mu"]) - 1) - jnp.log(2 * np.pi * i0e(kappa))


VON_MISES = jaxml.Model(compute_von_mises_logpdf, {"mu": 0.0, "kappa": positive(1.0)})


@register_generator("von_mises_started_opposite", "exactly", "roughly")
def generate_von_mises_with_opposite_start(alignment, rng):
    """The likelihood first increases towards kappa = 0, where `mu` has no effect."""
    y = rng.vonmises(0, draw_magnitude(rng, 0, 1.5), ROW_COUNT)
    resultant = np.exp(1j * y).mean()
    mu = np.pi + (alignment == "roughly") * rng.uniform(-0.6, 0.6)
    y += mu - np.angle(resultant)
    kappa = optimize.brentq(lambda k: special.i1e(k) / special.i0e(k) - abs(resultant), 1e-6, 1e4)
    loglik = stats.vonmises.logpdf(y, kappa, mu).sum()
    return HardProblem(
        VON_MISES, (y,), Status.CONVERGED, {"kappa": kappa}, {}, loglik, periods={"mu": 2 * np.pi}
    )


# Nonsmooth points


@register_generator("median")
def generate_laplace_median(rng):
    y = draw_magnitude(rng, -9, 9) * rng.laplace(3, 1, ROW_COUNT - 1)
    scale = np.abs(y - np.median(y)).mean()
    params = {"mu": np.median(y), "scale": scale}
    se = {"mu": nan, "scale": scale / np.sqrt(len(y))}
    return HardProblem(
        jaxml.laplace, (y,), Status.CONVERGED, params, se, -len(y) * np.log(2 * np.e * scale)
    )


def compute_asymmetric_laplace_logpdf(params, y):
    z = (y - params["mu"]) / params["scale"]
    return jnp.log(0.21 / params["scale"]) - jnp.maximum(0.3 * z, -0.7 * z)


QUANTILE_MODELS = {
    0.5: jaxml.regression(jaxml.laplace),
    0.3: jaxml.regression(
        jaxml.Model(compute_asymmetric_laplace_logpdf, {"mu": 0.0, "scale": positive(1.0)}), on="mu"
    ),
}


@register_generator("quantile_regression", *QUANTILE_MODELS)
def generate_quantile_regression(quantile, rng):
    X = rng.normal(size=(ROW_COUNT - 1, 2))
    y = 1 + X @ [1, 2] + rng.laplace(size=len(X))
    row_count = len(X)
    reference = optimize.linprog(
        np.repeat([0, quantile, 1 - quantile], [3, row_count, row_count]),
        A_eq=np.c_[add_intercept(X), np.eye(row_count), -np.eye(row_count)],
        b_eq=y,
        bounds=[(None, None)] * 3 + [(0, None)] * 2 * row_count,
    )
    loglik = row_count * (np.log(quantile * (1 - quantile) * row_count / reference.fun) - 1)
    return HardProblem(
        QUANTILE_MODELS[quantile],
        (X, y),
        Status.CONVERGED,
        label_coefficients(reference.x[:3]),
        {},
        loglik,
    )


# The boundary of the support

SHIFTED_EXPONENTIAL = jaxml.Model(
    lambda p, y: jnp.where(y >= p["low"], jnp.log(p["rate"]) - p["rate"] * (y - p["low"]), -inf),
    {"low": 0.0, "rate": positive(1.0)},
)
UNIFORM = jaxml.Model(
    lambda p, y: jnp.where(
        (p["low"] <= y) & (y <= p["high"]), -jnp.log(p["high"] - p["low"]), -inf
    ),
    {"low": -100.0, "high": 100.0},
)


@register_generator("shifted_exponential")
def generate_shifted_exponential(rng):
    y = draw_magnitude(rng, -3, 3) * (rng.uniform(0.5, 5) + rng.exponential(size=ROW_COUNT))
    rate = 1 / (y - y.min()).mean()
    params = {"low": y.min(), "rate": rate}
    se = {"low": nan, "rate": rate / np.sqrt(ROW_COUNT)}
    loglik = ROW_COUNT * (np.log(rate) - 1)
    return HardProblem(SHIFTED_EXPONENTIAL, (y,), Status.BOUNDARY, params, se, loglik)


@register_generator("both_ends_of_a_uniform")
def generate_uniform_endpoints(rng):
    y = rng.uniform(-20, 20) + rng.uniform(0, rng.uniform(1, 50), ROW_COUNT)
    params = {"low": y.min(), "high": y.max()}
    se = {"low": nan, "high": nan}
    return HardProblem(UNIFORM, (y,), Status.BOUNDARY, params, se, -ROW_COUNT * np.log(np.ptp(y)))


def build_oblique_boundary_problem(
    model, draw_data, boundary_sign, compute_terms, compute_scores, slope_bracket
):
    """Return a problem whose row with the largest x has a linear predictor of 0, the link's limit.

    Along that boundary the slope is found by bisection. The log-likelihood is concave, so the point
    is the maximum if the score in the intercept points out of the range, towards `boundary_sign`.
    """

    def draw_and_solve():
        x, y = draw_data()
        shifted_x = x - x.max()
        with np.errstate(all="ignore"):
            slope = optimize.brentq(
                lambda b: shifted_x @ compute_scores(b * shifted_x, y), *slope_bracket, xtol=1e-14
            )
            return (
                x,
                y,
                slope,
                compute_terms(slope * shifted_x, y).sum(),
                boundary_sign * compute_scores(slope * shifted_x, y).sum(),
            )

    x, y, slope, loglik, _ = draw_until(draw_and_solve, lambda result: result[-1] > 0.1)
    return HardProblem(
        model, (x, y), Status.BOUNDARY, label_coefficients([-slope * x.max(), slope]), {}, loglik
    )


LOG_BINOMIAL = jaxml.regression(jaxml.bernoulli, link="log")
ADDITIVE_POISSON = jaxml.regression(jaxml.poisson, link="identity")


@register_generator("log_binomial_with_a_certain_row")
def generate_log_binomial_boundary(rng):
    def draw_data():
        x = rng.uniform(0, 3, ROW_COUNT)
        return x, 1.0 * (rng.uniform(size=ROW_COUNT) < np.exp(x - 2.6))

    def compute_terms(eta, y):
        return stats.bernoulli.logpmf(y, np.exp(eta))

    def compute_scores(eta, y):
        return np.where(y == 1, 1, -1 / np.expm1(-eta))

    return build_oblique_boundary_problem(
        LOG_BINOMIAL, draw_data, 1, compute_terms, compute_scores, (1e-6, 1e3)
    )


@register_generator("additive_poisson_with_a_rate_of_zero")
def generate_additive_poisson_boundary(rng):
    def draw_data():
        x = rng.uniform(0, 3, ROW_COUNT)
        return x, 1.0 * rng.poisson(np.maximum(3 * (2.5 - x), 0))

    def compute_terms(eta, y):
        return stats.poisson.logpmf(y, np.abs(eta))

    def compute_scores(eta, y):
        return np.where(y > 0, y / eta, 0) - 1

    return build_oblique_boundary_problem(
        ADDITIVE_POISSON, draw_data, -1, compute_terms, compute_scores, (-1e3, -1e-6)
    )


# Suprema that lie beyond rounding error

TRUNCATED_NORMALS = {
    "built in": jaxml.truncated(jaxml.gaussian, 0),
    "textbook": jaxml.Model(
        lambda p, y: compute_normal_logpdf(y, p["mu"], p["sigma"]) - log_ndtr(p["mu"] / p["sigma"]),
        {"mu": 0.0, "sigma": positive(1.0)},
    ),
}


@register_generator("truncated_normal_wider_than_an_exponential", *TRUNCATED_NORMALS)
def generate_truncated_normal_without_maximum(implementation, rng):
    """There is a maximum exactly if the standard deviation is below the mean."""
    y = draw_until(lambda: rng.exponential(size=ROW_COUNT), lambda y: y.std() > 1.03 * y.mean())
    params = {"mu": -inf, "sigma": inf}
    se = {"mu": nan, "sigma": nan}
    loglik = -ROW_COUNT * (np.log(y.mean()) + 1)
    model = TRUNCATED_NORMALS[implementation]
    return HardProblem(model, (y,), Status.BOUNDARY, params, se, loglik, loglik_atol=1e-2)


@register_generator("truncated_normal_just_narrower", *TRUNCATED_NORMALS)
def generate_truncated_normal_with_distant_maximum(implementation, rng):
    """In an exponential family, the fitted mean and variance are those of the data."""
    y = draw_until(
        lambda: rng.exponential(size=ROW_COUNT), lambda y: 0.9 < y.std() / y.mean() < 0.98
    )

    def compute_moments(cut):
        hazard = np.sqrt(2 / np.pi) / special.erfcx(cut / np.sqrt(2))
        return hazard - cut, np.sqrt(1 - hazard * (hazard - cut))

    cut = optimize.brentq(lambda cut: np.divide(*compute_moments(cut)) - y.mean() / y.std(), -5, 30)
    sigma = y.mean() / compute_moments(cut)[0]
    loglik = stats.truncnorm.logpdf(y, cut, inf, -cut * sigma, sigma).sum()
    params = {"mu": -cut * sigma, "sigma": sigma}
    return HardProblem(
        TRUNCATED_NORMALS[implementation], (y,), Status.CONVERGED, params, {}, loglik
    )


SKEW_NORMAL = jaxml.Model(
    lambda p, y: (
        np.log(2) + compute_normal_logpdf(y, 0, p["scale"]) + log_ndtr(p["skew"] * y / p["scale"])
    ),
    {"scale": positive(1.0), "skew": 0.0},
)


@register_generator("skew_normal_of_one_sign")
def generate_one_signed_skew_normal(rng):
    skew_sign = draw_sign(rng)
    y = skew_sign * draw_magnitude(rng, -2, 2) * np.abs(rng.normal(size=ROW_COUNT))
    scale = np.sqrt(np.mean(y**2))
    params = {"scale": scale, "skew": skew_sign * inf}
    se = {"scale": scale / np.sqrt(2 * ROW_COUNT), "skew": nan}
    loglik = compute_normal_max_loglik(y) + ROW_COUNT * np.log(2)
    return HardProblem(SKEW_NORMAL, (y,), Status.BOUNDARY, params, se, loglik)


# Nonlinear curves

CURVES = {
    "decay": (lambda xp, x, a, b, c: a * xp.exp(-b * x) + c, [50, 0.5, 10]),
    "saturation": (lambda xp, x, a, b, c: a * x / (b + x) + c, [200, 2, 5]),
    "growth": (lambda xp, x, a, b, c: a / (1 + xp.exp(b - c * x)), [70, 4, 0.9]),
    "power": (lambda xp, x, a, b, c: a * x**b + c, [3, 1.7, 20]),
}


@functools.cache
def build_curve_model(name):
    def log_prob(p, x, y):
        return compute_normal_logpdf(y, CURVES[name][0](jnp, x, p["a"], p["b"], p["c"]), p["sigma"])

    return jaxml.Model(log_prob, dict.fromkeys("abc", 1.0) | {"sigma": positive(1.0)})


@register_generator("curve_from_a_poor_start", *CURVES)
def generate_curve_with_poor_start(name, rng):
    """SciPy starts at the true values. The fit starts within a factor of 3, with sigma = 1."""
    curve, true_params = CURVES[name]
    x = np.linspace(0.2, 10, ROW_COUNT)
    y = curve(np, x, *true_params) + draw_magnitude(rng, -3, 0) * rng.normal(size=ROW_COUNT)
    reference = optimize.least_squares(
        lambda b: curve(np, x, *b) - y, true_params, jac="cs", xtol=1e-15, ftol=1e-15, gtol=1e-15
    )
    params = dict(zip("abc", reference.x, strict=True))
    init = dict(zip("abc", true_params * draw_magnitude(rng, -0.5, 0.5, 3), strict=True))
    loglik = compute_normal_max_loglik(reference.fun)
    return HardProblem(build_curve_model(name), (x, y), Status.CONVERGED, params, {}, loglik, init)
