"""One small fit of each kind, and the results that its stored copy must reproduce.

`python tests/storage/cases.py` writes the fixture of each case that has none yet. A committed
fixture is never rewritten: it shows that this release opens the files of earlier ones.
"""

import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jax.flatten_util import ravel_pytree

import jaxml

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "version_1"
ROW_COUNT = 60


def create_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "x": rng.uniform(1, 9, ROW_COUNT),
            "z": rng.normal(size=ROW_COUNT),
            "arm": np.resize(["a", "b", "c"], ROW_COUNT),
            "ward": np.arange(ROW_COUNT) // 10,
            "body mass": rng.uniform(50, 90, ROW_COUNT),
        }
    )
    effects = rng.normal(size=(2, 6))[:, frame.ward]
    frame["y"] = frame.x / 3 + effects[0] + effects[1] * frame.z + rng.normal(0, 0.5, ROW_COUNT)
    frame["visits"] = rng.poisson(frame.x * np.exp(effects[0] / 2))
    frame["time"] = rng.weibull(2, ROW_COUNT) * np.exp(frame.z / 3)
    frame["status"] = rng.binomial(1, 0.7, ROW_COUNT)
    frame["grade"] = rng.integers(0, 3, ROW_COUNT)
    return frame


FRAME = create_frame()
X = FRAME[["x", "z"]]
NEW_FRAME = pd.DataFrame(
    {
        "x": [2.0, 4.5, 7.0, 8.0],
        "z": [-1.0, 0.0, 0.5, 1.0],
        "arm": ["c", "a", "b", "c"],
        "ward": [5, 0, 2, 2],
        "body mass": [60.0, 70.0, 80.0, 65.0],
    }
)
NEW_X = NEW_FRAME[["z", "x"]]

USER_MODEL = jaxml.Model(
    lambda params, time: jnp.log(params["rate"]) - params["rate"] * time,
    {"rate": jaxml.positive(1.0)},
    mean=lambda params: 1 / params["rate"],
    log_sf=lambda params, time: -params["rate"] * time,
)
PRODUCT_MODEL = jaxml.Model(
    lambda params, y: -((y - params["a"] * params["b"]) ** 2) / 2,
    {"a": 1.0, "b": jaxml.interval(2.0, 0.5, 9.0)},
    mean=lambda params: params["a"] * params["b"],
)


class Case(NamedTuple):
    create_fit: Callable[[], jaxml.Fit]
    new_data: tuple[Any, ...] = (NEW_FRAME,)
    model: jaxml.Model | None = None


def fit_frame(model, formula, frame=FRAME, **options):
    return functools.partial(jaxml.fit_formula, model, formula, frame, **options)


def fit_irregular_batch():
    """Members: regular, separated and aliased, quasi-separated, aliased, invalid and empty."""
    x = np.linspace(-2, 2, 24)
    designs = np.tile(np.column_stack([x, np.arange(24) % 4 == 0]), (6, 1, 1))
    responses = np.tile(np.resize([0.0, 1, 1, 0, 1], 24), (6, 1))
    responses[1] = x > 0
    designs[1, :, 1] = 0
    responses[2, ::4] = 0
    designs[3, :, 1] = 2 * x
    responses[4, 3] = 7
    weights = np.ones((6, 24))
    weights[5] = 0
    return jaxml.fit_batch(jaxml.logistic, designs, responses, weights=weights)


def compute_nested_log_likelihood(params, y):
    location, scale = params["normal"]
    return -(((y - location) / scale) ** 2) / 2 - jnp.log(scale)


CASES = {
    "single": Case(lambda: jaxml.fit(jaxml.linear, X, FRAME.y, trace=True), (NEW_X,)),
    "fixed": Case(
        lambda: jaxml.fit(jaxml.linear, X, FRAME.y, fixed={"coef": [None, 0.5], "sigma": 2}),
        (NEW_X,),
    ),
    "batch": Case(
        lambda: jaxml.fit_batch(
            jaxml.gaussian, [FRAME.y, np.ones(ROW_COUNT), np.full(ROW_COUNT, np.nan)]
        ),
        (),
    ),
    "irregular_batch": Case(fit_irregular_batch, (np.array([[-3.0, 0], [0.5, 1], [0, 0]]),)),
    "groups": Case(fit_frame(jaxml.linear, "y ~ x", by=["arm", "ward"])),
    "path": Case(lambda: jaxml.fit_path(jaxml.linear, X, FRAME.y, strengths=[5, 1, 50]), (NEW_X,)),
    "formula": Case(
        fit_frame(
            jaxml.poisson,
            "visits ~ center(z) * C(arm, Treatment('b')) + np.log(`body mass`) + I(z > 0)",
            offset="np.log(x)",
        )
    ),
    "splines": Case(
        fit_frame(
            jaxml.linear,
            "y ~ bs(x, df=4) + cr(z, df=3, constraints='center') + poly(scale(`body mass`), 2)"
            " + C(arm, Sum) + 2:ward",
        )
    ),
    "two_formulas": Case(fit_frame(jaxml.gaussian, "y ~ 0 + arm", formulas={"sigma": "~ z"})),
    "mixed": Case(fit_frame(jaxml.poisson, "visits ~ x + (1 | ward)")),
    "mixed_reml": Case(fit_frame(jaxml.linear, "y ~ x + (center(z) | ward)", reml=True)),
    "varying": Case(
        lambda: jaxml.fit(jaxml.varying(jaxml.gaussian, "mu"), FRAME.y, FRAME.ward),
        (NEW_FRAME.ward,),
    ),
    "robust": Case(lambda: fit_frame(jaxml.linear, "y ~ x + z")().robust(["ward", "arm"])),
    "sampling_weights": Case(fit_frame(jaxml.linear, "y ~ x + z", sampling_weights="x")),
    "ridge": Case(fit_frame(jaxml.linear, "y ~ x + z", penalty=jaxml.l2(3.0))),
    "firth": Case(fit_frame(jaxml.logistic, "status ~ x + z", penalty=jaxml.firth())),
    "prior": Case(
        lambda: jaxml.fit(jaxml.poisson, FRAME.visits, prior=lambda params: -params["rate"]), ()
    ),
    "optimizer": Case(
        lambda: jaxml.fit(jaxml.gaussian, FRAME.y, optimizer=optax.sgd(1e-3), max_steps=3), ()
    ),
    "separated": Case(
        fit_frame(
            jaxml.logistic,
            "status ~ x + arm",
            FRAME.assign(status=FRAME.status * (FRAME.arm != "c")),
        )
    ),
    "completely_separated": Case(fit_frame(jaxml.logistic, "I(x > 4.5) ~ x")),
    "aliased": Case(fit_frame(jaxml.linear, "y ~ x + I(2 * x) + z")),
    "censored": Case(
        fit_frame(
            jaxml.censored(jaxml.truncated(jaxml.weibull, 0.01)), "time ~ z", censored="status == 0"
        )
    ),
    "delayed_entry": Case(
        lambda: jaxml.fit_groups(
            jaxml.delayed_entry(jaxml.censored(jaxml.exponential, "interval")),
            FRAME.time,
            np.where(FRAME.status, FRAME.time, np.where(FRAME.z > 0, np.inf, FRAME.time + 1)),
            FRAME.time / 2,
            groups=FRAME.arm,
        ),
        (),
    ),
    "mixture": Case(
        lambda: jaxml.fit(jaxml.mixture(jaxml.poisson, jaxml.poisson), FRAME.visits), ()
    ),
    "zero_inflated": Case(fit_frame(jaxml.zero_inflated(jaxml.poisson), "I(visits * status) ~ x")),
    "hurdle": Case(lambda: jaxml.fit(jaxml.hurdle(jaxml.poisson), FRAME.visits * FRAME.status), ()),
    "ordinal": Case(fit_frame(jaxml.ordinal("probit"), "grade ~ z")),
    "softmax": Case(fit_frame(jaxml.softmax, "arm ~ z")),
    "simplex_zeros": Case(
        lambda: jaxml.fit(
            jaxml.categorical,
            FRAME.arm,
            weights=1.0 * (FRAME.arm != "a"),
            fixed={"probs": [0, None, None]},
        ),
        (),
    ),
    "covariance": Case(lambda: jaxml.fit(jaxml.multivariate_gaussian, X), ()),
    "nonregular": Case(
        lambda: jaxml.fit(jaxml.generalized_pareto, 1 - np.linspace(0.01, 0.99, ROW_COUNT) ** 0.6),
        (),
    ),
    "naive_bayes": Case(
        lambda: jaxml.fit(jaxml.naive_bayes(0.5), FRAME[["visits", "grade"]].to_numpy(), FRAME.arm),
        (np.array([[3, 1], [0, 2]]),),
    ),
    "user_model": Case(
        fit_frame(jaxml.censored(USER_MODEL), "time ~ z", censored="status == 0"), model=USER_MODEL
    ),
    "curved_maximum": Case(lambda: jaxml.fit(PRODUCT_MODEL, FRAME.y), (), PRODUCT_MODEL),
    "function": Case(
        lambda: jaxml.fit(
            compute_nested_log_likelihood, FRAME.y, init={"normal": (0.0, jaxml.positive(1.0))}
        ),
        (),
    ),
}


@functools.cache
def get_fit(name):
    with warnings.catch_warnings(action="ignore", category=jaxml.FitWarning):
        return CASES[name].create_fit()


def compute_functions(params):
    values, _ = ravel_pytree(params)
    return jnp.array([values[0], values[-1] ** 2, values[0] * values[-1], values.sum()])


def collect_results(fit, new_data):
    """Return each result as a list of numbers or strings. One that raises `ValueError` is None."""
    typical_group = {"random": False} if isinstance(fit, jaxml.MixedFit) else {}
    derived = fit.derive(compute_functions)
    functions = {
        "labels": lambda: fit.labels,
        "groups": lambda: None if fit.groups is None else list(map(str, fit.groups)),
        "classes": lambda: fit.classes,
        "status": lambda: np.asarray(fit.status, int),
        "table": lambda: fit.table()[["estimate", "se", "z", "p", "low", "high"]],
        "ratios": lambda: fit.table(exp=True)[["estimate", "low", "high"]],
        "cov": lambda: fit.cov,
        "criteria": lambda: np.hstack([fit.loglik, fit.nobs, fit.n_params, fit.aic, fit.bic]),
        "wald_test": lambda: jaxml.wald_test(fit, fit.labels[-1]).statistic,
        "derive": lambda: [*derived, *derived.confint()],
        "predict": lambda: fit.predict(*new_data),
        "predict_link": lambda: fit.predict(*new_data, kind="link"),
        "predict_interval": lambda: fit.predict_interval(*new_data, **typical_group),
        "random": lambda: [
            value
            for frames in (getattr(fit, "random", {}), getattr(fit, "random_sd", {}))
            for frame in frames.values()
            for value in np.ravel(frame)
        ],
    }
    results = {}
    for name, compute_result in functions.items():
        try:
            value = compute_result()
        except ValueError:
            value = None
        results[name] = None if value is None else np.ravel(value).tolist()
    return results


def assert_results_match(actual, expected, rtol):
    for name, values in expected.items():
        if values and isinstance(values[0], float):
            assert actual[name] is not None, name
            np.testing.assert_allclose(actual[name], values, rtol, rtol, err_msg=name)
        else:
            assert actual[name] == values, name


def write_missing_fixtures():
    FIXTURE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name, case in CASES.items():
        path = FIXTURE_DIRECTORY / f"{name}.npz"
        if not path.exists():
            # The expected results are those of the original fit, which has its rows.
            results = collect_results(get_fit(name), case.new_data)
            results = {key: values for key, values in results.items() if values is not None}
            jaxml.save_fit(get_fit(name), path)
            path.with_suffix(".json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    write_missing_fixtures()
