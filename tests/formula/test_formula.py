"""Estimates, parameter names and argument validation of `fit_formula`."""

import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxml
from jaxml import fit_formula, linear

ROW_COUNT = 60


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, ROW_COUNT))
    return pd.DataFrame(
        {
            "y": 1 + 2 * x - z + rng.normal(size=ROW_COUNT),
            "x": x,
            "z": z,
            "arm": np.tile(["b", "c", "a"], ROW_COUNT // 3),
            "site": np.repeat([20, 10], ROW_COUNT // 2),
            "hits": rng.binomial(5, 0.4, ROW_COUNT),
            "tries": rng.integers(5, 9, ROW_COUNT),
            "event": rng.random(ROW_COUNT) < 0.4,
        }
    )


def assert_params_close(fit, expected):
    assert_allclose([fit.params[name] for name in expected.index], expected, rtol=1e-6, atol=1e-8)


def test_importing_jaxml_loads_neither_pandas_nor_formulaic():
    code = "import sys, jaxml; print(sorted({'pandas', 'formulaic'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + z",
        "y ~ 1",
        "y ~ 0 + arm",
        "y ~ x:arm",
        "y ~ arm * C(site)",
        "y ~ C(arm, Sum)",
        "y ~ C(arm, levels=['c', 'b', 'a'])",
        "y ~ C(arm, Treatment('b'))",
        "np.exp(y / 9) ~ center(x) + I(z ** 2)",
    ],
)
def test_names_and_estimates_agree_with_statsmodels(frame, formula):
    fit = fit_formula(linear, formula, frame)
    expected = smf.ols(formula, frame).fit()
    assert set(fit.params) == {*expected.params.index, "sigma"}
    assert fit.labels == list(fit.params) == list(fit.table().parameter)
    assert_params_close(fit, expected.params)
    assert_allclose(fit.predict(frame[:2]), expected.fittedvalues[:2], rtol=1e-6)


@pytest.mark.parametrize("basis", ["poly(x, 3)", "bs(x, df=3)"])
def test_basis_state_is_reused_for_new_rows(frame, basis):
    fit = fit_formula(linear, f"y ~ {basis}", frame)
    cubic = np.polynomial.Polynomial.fit(frame.x, frame.y, 3)
    assert_allclose(fit.predict({"x": [0.0, 0.5]}), cubic(np.array([0, 0.5])), rtol=1e-6)


def test_dot_excludes_response_and_weights(frame):
    subset = frame[["x", "y", "z", "tries"]].rename(columns={"y": "Sepal.Length"})
    fit = fit_formula(linear, "Sepal.Length ~ .", subset, weights="tries")
    assert fit.labels == ["Intercept", "x", "z", "sigma"]
    assert_params_close(
        fit, smf.ols("y ~ x + z", frame.loc[frame.index.repeat(frame.tries)]).fit().params
    )


def test_design_spans_multiple_row_blocks():
    rng = np.random.default_rng(0)
    arm = np.repeat(["b", "a", "c"], [65_000, 4_990, 10])
    frame = pd.DataFrame({"y": rng.normal(size=len(arm)), "arm": arm})
    means = frame.groupby("arm").y.mean()
    assert_params_close(fit_formula(linear, "y ~ 0 + arm", frame), means.rename("arm[{}]".format))


@pytest.mark.parametrize(
    ("model", "options"), [(jaxml.probit, {}), (jaxml.bernoulli, {"link": "probit"})]
)
def test_link_is_set_by_regression_or_keyword(frame, model, options):
    expected = smf.probit("I(1 * event) ~ x", frame).fit(disp=0).params
    assert_params_close(fit_formula(model, "event ~ x", frame, **options), expected)


@pytest.mark.parametrize("labels", [["no", "yes"], pd.Categorical([1, 2], categories=[9, 1, 2])])
def test_second_label_is_event_class(frame, labels):
    frame["outcome"] = pd.Series(labels).take(frame.event.astype(int)).array
    fit = fit_formula(jaxml.probit, "outcome ~ x", frame)
    assert_params_close(fit, smf.probit("I(1 * event) ~ x", frame).fit(disp=0).params)
    assert list(fit.classes) == list(labels)
    assert f"Event:      {labels[1]}" in str(fit)


def test_softmax_labels_match_covariance_order(frame):
    fit = fit_formula(jaxml.softmax, "arm ~ x + z", frame)
    expected = sm.MNLogit(frame.arm, sm.add_constant(frame[["x", "z"]])).fit(disp=0)
    index = fit.labels.index("c:x")
    assert_allclose(fit.params["c:x"], expected.params.loc["x", 1], rtol=1e-5)
    assert_allclose(fit.cov[index, index], expected.bse.loc["x", 1] ** 2, rtol=1e-5)


def test_multivariate_response(frame):
    fit = fit_formula(jaxml.multivariate_gaussian, "y + z ~ x", frame, on="mean")
    assert_allclose(fit.params["z:x"], np.polyfit(frame.x, frame.z, 1)[0], rtol=1e-5)
    assert fit.params["cov"].shape == (2, 2)


def test_custom_model_takes_auxiliary_data_by_keyword(frame):
    def compute_loglik(params, spread, y):
        return -(((y - params["centre"]) / spread) ** 2) / 2

    fit = fit_formula(jaxml.Model(compute_loglik, {"centre": 0.0}), "y ~ x", frame, spread="tries")
    assert_params_close(fit, smf.wls("y ~ x", frame, weights=frame.tries**-2.0).fit().params)


def test_censored_and_regression_compose_in_either_order(frame):
    tobit = jaxml.censored(linear, "left")
    expected = jaxml.fit(tobit, frame[["x"]], frame.y, frame.event).loglik
    for model in (tobit, jaxml.regression(jaxml.censored(jaxml.gaussian, "left"))):
        assert_allclose(fit_formula(model, "y ~ x", frame, censored="event").loglik, expected)


def test_offset_and_trials_for_new_rows(frame):
    fit = fit_formula(jaxml.binomial, "hits ~ x", frame, trials="tries", offset="z")
    formula = "hits + I(tries - hits) ~ x"
    family = sm.families.Binomial()
    probability = smf.glm(formula, frame, family=family, offset=frame.z).fit().fittedvalues
    assert_allclose(fit.predict(frame), probability * frame.tries, rtol=1e-6)
    assert_allclose(fit.predict(frame, trials=10), probability * 10, rtol=1e-6)
    assert_allclose(fit.predict(frame[["x"]], offset=frame.z), probability, rtol=1e-6)
    with pytest.raises(ValueError, match="need offset=, or a column 'z'"):
        fit.predict(frame[["x"]])


def test_options_and_inference_take_flat_names(frame):
    fit = fit_formula(linear, "y ~ x + z", frame, fixed={"z": -1}, init={"x": 3, "sigma": 2})
    expected = smf.ols("I(y + z) ~ x", frame).fit().params
    assert_params_close(fit, expected)
    assert (fit.params["z"], fit.se["z"]) == (pytest.approx(-1), 0)
    assert list(fit.confint(names=["x"])) == ["x"]
    ratio = fit.derive(lambda params: params["x"] / params["Intercept"])
    assert_allclose(ratio.estimate, expected.x / expected.Intercept, rtol=1e-6)


def test_penalty_function_receives_flat_names(frame):
    fit = fit_formula(
        linear,
        "y ~ 0 + x",
        frame,
        fixed={"sigma": 1},
        penalty=lambda params: 4 * jnp.square(params["x"]),
    )
    assert_allclose(fit.params["x"], frame.x @ frame.y / (frame.x @ frame.x + 8), rtol=1e-6)


def test_fit_warning_names_design_columns(frame):
    with pytest.warns(jaxml.FitWarning, match=r"x, I\(2 \* x\) can change") as caught:
        fit_formula(linear, "y ~ x + I(2 * x)", frame)
    assert [warning.filename for warning in caught] == [__file__]


def test_sigma_formula_fits_one_sigma_per_level(frame):
    fit = fit_formula(jaxml.gaussian, "y ~ arm", frame, formulas={"sigma": "~ 0 + arm"})
    assert_params_close(
        fit, np.log(frame.groupby("arm").y.std(ddof=0)).rename("sigma:arm[{}]".format)
    )
    assert fit.labels == list(fit.params)
    assert_allclose(fit.predict(frame), frame.groupby("arm").y.transform("mean"), rtol=1e-6)
    assert "y ~ arm, sigma ~ 0 + arm" in str(fit)


@pytest.mark.parametrize("by", ["arm", ["arm", "site"]])
def test_by_accepts_column_names(frame, by):
    fit = fit_formula(linear, "y ~ x", frame, by=by)
    references = {label: smf.ols("y ~ x", group).fit() for label, group in frame.groupby(by)}
    assert fit.groups.tolist() == list(references) == list(fit.table().group[::3])
    assert_allclose(
        fit.params["x"], [reference.params.x for reference in references.values()], rtol=1e-6
    )
    expected = pd.concat([reference.fittedvalues for reference in references.values()]).sort_index()
    assert_allclose(fit.predict(frame), expected, rtol=1e-6)


def test_by_accepts_row_labels(frame):
    fit = fit_formula(linear, "y ~ x", frame, by=list(frame.arm))
    assert_allclose(
        fit.loglik, [smf.ols("y ~ x", group).fit().llf for _, group in frame.groupby("arm")]
    )


def test_cluster_labels_align_after_dropping_rows(frame):
    frame.loc[[3, 17], "x"] = np.nan
    fit = fit_formula(linear, "y ~ x + z", frame, missing="drop")
    complete_frame = frame.dropna()
    options = {"groups": complete_frame.tries, "use_correction": False}
    expected = smf.ols("y ~ x + z", complete_frame).fit(cov_type="cluster", cov_kwds=options).bse.x
    labels = frame.tries.to_numpy()
    frame["tries"] = 0
    for cluster in ("tries", labels, complete_frame.tries):
        assert_allclose(fit.robust(cluster).se["x"], expected * np.sqrt(4 / 3), rtol=1e-6)
    assert "58 used, 2 dropped" in str(fit)


def test_fit_round_trips_through_pickle(frame):
    fit = fit_formula(linear, "y ~ scale(x) + C(site, Sum)", frame)
    restored = pickle.loads(pickle.dumps(fit))
    assert restored.params == fit.params
    assert_allclose(restored.predict(frame[:3]), smf.ols("y ~ x + site", frame).fit().predict()[:3])


def test_invalid_row_is_reported_by_frame_index(frame):
    frame.loc[2, "x"] = np.nan
    frame.loc[40, "hits"] = -1
    with pytest.raises(ValueError, match=r"row 40 .*hits = -1"):
        fit_formula(jaxml.poisson, "hits ~ x", frame, missing="drop")
    with pytest.warns(jaxml.FitWarning, match=r"For 10: row 40 .*hits = -1"):
        fit_formula(jaxml.poisson, "hits ~ x", frame, missing="drop", by="site")


@pytest.mark.parametrize(
    ("model", "formula", "options", "message"),
    [
        (linear, "~ x", {}, "needs a response"),
        (linear, "y ~ x z", {}, "cannot read the formula"),
        (linear, "y ~ x | arm", {}, "formulas= or by="),
        (linear, "y + z ~ x", {}, "one response"),
        (linear, "y ~ x + offset(z)", {}, "pass offset="),
        (linear, "y ~ I(tries ^ 2)", {}, r"written \*\*"),
        (linear, "y ~ ARM", {}, "no column 'ARM'; did you mean arm"),
        (linear, "y ~ x", {"missing": "omit"}, "missing must be"),
        (linear, "y ~ x", {"link": "log"}, "has its link already"),
        (linear, "y ~ x", {"trials": "tries"}, "takes no trials="),
        (linear, "y ~ x", {"censored": "event"}, r"jaxml.censored\(model\)"),
        (linear, "y ~ x", {"weights": "z"}, r"column 'z' has -.* at row \d+; weights cannot"),
        (linear, "y ~ x", {"weights": [1, 2]}, "each of the frame's 60 rows"),
        (linear, "y ~ x", {"fixed": {"coef": 0}}, "the parameters are Intercept, x, sigma"),
        (linear, "y ~ x", {"formulas": {"mu": "~ z"}}, "formulas names 'mu'"),
        (linear, "y ~ x", {"formulas": {"sigma": "y ~ z"}}, "takes no response"),
        (linear, "arm ~ x", {}, "column 'arm' has 'b' at row 0"),
        (jaxml.logistic, "arm ~ x", {}, "column 'arm' must have two labels"),
        (jaxml.binomial, "hits ~ x", {}, "needs trials="),
        (jaxml.censored(linear), "y ~ x", {"censored": "site"}, "column 'site' must be boolean"),
        (jaxml.regression(jaxml.gaussian, intercept=False), "y ~ x", {}, r"0 \+"),
        (jaxml.mixture(linear, linear), "y ~ x", {}, "on= and formulas="),
        (len, "y ~ x", {}, "needs a Model"),
    ],
)
def test_invalid_arguments_raise(frame, model, formula, options, message):
    with pytest.raises(ValueError, match=message):
        fit_formula(model, formula, frame, **options)


def test_unknown_option_raises(frame):
    with pytest.raises(TypeError, match="'subset'"):
        fit_formula(linear, "y ~ x", frame, subset=frame.event)


def test_column_name_colliding_with_parameter_raises(frame):
    frame["sigma"] = frame.z
    with pytest.raises(ValueError, match=r"write I\(sigma\)"):
        fit_formula(linear, "y ~ x + sigma", frame)
    fit = fit_formula(linear, "y ~ x + I(sigma)", frame)
    assert_allclose(fit.params["I(sigma)"], smf.ols("y ~ x + z", frame).fit().params.z, rtol=1e-6)
