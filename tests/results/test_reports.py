"""Marginal effects, tests by term, tables of ratios and residuals."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import sparse, special, stats

import jaxml


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 70, 120),
            "dose": rng.lognormal(0, 2, 120),
            "arm": rng.choice(["control", "drug", "placebo"], 120),
            "smokes": rng.random(120) < 0.4,
            "site": rng.integers(1, 4, 120),
            "times": rng.integers(0, 4, 120),
        }
    )
    linear_predictor = (
        (frame.age - 45) / 30 + 0.2 * np.log(frame.dose) + 0.5 * (frame.arm == "drug")
    )
    return frame.assign(
        ill=1 * (rng.logistic(size=120) < linear_predictor),
        count=rng.poisson(np.exp(linear_predictor)),
        size=rng.gamma(3, np.exp(linear_predictor)),
    )


def get_estimate_and_se(effects, name):
    return effects.estimate[name], effects.se[name]


def test_array_effects_match_statsmodels(binary):
    X, y = binary
    reference = sm.Logit(y, sm.add_constant(X)).fit(disp=0).get_margeff()
    for design, names in [
        (sparse.csr_array(X), ["X[0]", "X[1]"]),
        (pd.DataFrame(X, columns=["a", "b"]), ["a", "b"]),
    ]:
        effects = jaxml.fit(jaxml.logistic, design, y).effects()
        actual = np.transpose([get_estimate_and_se(effects, name) for name in names])
        assert_allclose(actual, [reference.margeff, reference.margeff_se], 1e-6)


@pytest.mark.parametrize("at", [{}, {"age": 30, "arm": "drug"}])
def test_effects_include_every_term_of_variable(frame, at):
    formula = "count ~ age * smokes + I(age**2) + np.log(dose) + C(arm, Treatment('placebo'))"
    fit = jaxml.fit_formula(jaxml.poisson, formula, frame, weights="times")
    rows = frame.assign(**at)
    normalised_weights = (frame.times / frame.times.sum()).to_numpy()
    drug_label, control_label = (
        next(label for label in fit.labels if level in label) for level in ("T.drug", "T.control")
    )

    def compute_expected_effects(p):
        age, dose, smokes = (rows[name].to_numpy(float) for name in ("age", "dose", "smokes"))

        def compute_mean(smokes=smokes, arm=rows.arm.to_numpy()):  # noqa: B008
            linear_predictor = p["Intercept"] + p["age"] * age + p["I(age ** 2)"] * age**2
            smoking_term = smokes * (p["smokes"] + p["age:smokes"] * age)
            linear_predictor += smoking_term + p["np.log(dose)"] * np.log(dose)
            return jnp.exp(
                linear_predictor
                + p[drug_label] * (arm == "drug")
                + p[control_label] * (arm == "control")
            )

        slope = p["age"] + 2 * age * p["I(age ** 2)"] + smokes * p["age:smokes"]
        return {
            "age": normalised_weights @ (compute_mean() * slope),
            "smokes[True]": normalised_weights @ (compute_mean(smokes=1) - compute_mean(smokes=0)),
            "dose": normalised_weights @ (compute_mean() * p["np.log(dose)"] / dose),
            "arm[control]": normalised_weights
            @ (compute_mean(arm="control") - compute_mean(arm="placebo")),
            "arm[drug]": normalised_weights
            @ (compute_mean(arm="drug") - compute_mean(arm="placebo")),
        }

    actual = fit.effects(at)
    expected = fit.derive(compute_expected_effects)
    assert actual.estimate.keys() == expected.estimate.keys()
    for name in actual.estimate:
        assert_allclose(
            get_estimate_and_se(actual, name), get_estimate_and_se(expected, name), 1e-6
        )


def test_linear_effect_intervals_equal_coefficient_intervals(frame):
    fit = jaxml.fit_formula(jaxml.linear, "size ~ age + C(site)", frame)
    for method, options in [("wald", {}), ("profile", {}), ("bootstrap", {"reps": 39})]:
        low, high = fit.effects().confint(method=method, **options)
        expected = fit.confint(method=method, **options)
        for name, coef in ("age", "age"), ("site[3]", "C(site)[T.3]"):
            assert_allclose([low[name], high[name]], expected[coef], 1e-6)


def test_effects_with_spline_and_second_formula_match_finite_differences(frame):
    model = jaxml.zero_inflated(jaxml.poisson)
    formulas = {"zero": "~ age + smokes"}
    frame = frame.assign(count=frame["count"] * (frame.times > 0) * 2)
    fit = jaxml.fit_formula(model, "count ~ bs(age, df=4)", frame, formulas=formulas)
    above, below = ((frame.age + step).clip(20, 69) for step in (1e-5, -1e-5))
    change = fit.predict(frame.assign(age=above)) - fit.predict(frame.assign(age=below))
    assert_allclose(fit.effects().estimate["age"], np.mean(change / (above - below)), 1e-5)


def test_multiclass_effects_match_statsmodels(frame):
    effects = jaxml.fit_formula(jaxml.softmax, "site ~ age", frame).effects()
    reference = smf.mnlogit("site ~ age", frame).fit(disp=0).get_margeff()
    assert_allclose(
        get_estimate_and_se(effects, "age"), [reference.margeff[0], reference.margeff_se[0]], 1e-5
    )


def test_effect_in_custom_model(rng):
    def compute_mean(p, x):
        return jnp.exp(p["rate"] * x)

    model = jaxml.Model(
        lambda p, x, y: -0.5 * (y - compute_mean(p, x)) ** 2, {"rate": 0.0}, mean=compute_mean
    )
    x = rng.uniform(size=40)
    fit = jaxml.fit(model, x, rng.normal(np.exp(x)))
    expected = fit.derive(lambda p: jnp.mean(p["rate"] * compute_mean(p, x)))
    assert_allclose(get_estimate_and_se(fit.effects(), "x"), expected, 1e-7)
    z = fit.params["rate"] / fit.se["rate"]
    assert_allclose(fit.table().loc[0, ["z", "p"]].to_numpy(float), [z, 2 * stats.norm.sf(z)])


def test_only_undetermined_effects_are_nan(frame):
    reference = jaxml.fit_formula(jaxml.logistic, "ill ~ age + arm", frame).effects()
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit_formula(
            jaxml.logistic, "ill ~ age + months + arm", frame.assign(months=12 * frame.age)
        )
    assert np.isnan(get_estimate_and_se(fit.effects(), "age")).all()
    assert_allclose(
        get_estimate_and_se(fit.effects(), "arm[drug]"),
        get_estimate_and_se(reference, "arm[drug]"),
        1e-6,
    )
    separated_frame = frame.assign(ill=frame.ill * (frame.arm != "drug"))
    with pytest.warns(jaxml.FitWarning):
        effects = jaxml.fit_formula(jaxml.logistic, "ill ~ arm", separated_frame).effects()
    proportions = separated_frame.groupby("arm").ill.mean()
    assert_allclose(list(effects.estimate.values()), proportions[1:] - proportions["control"], 1e-7)
    variances = proportions * (1 - proportions) / separated_frame.arm.value_counts()
    assert_allclose(list(effects.se.values()), [np.nan, variances.sum() ** 0.5], 1e-6)


@pytest.mark.parametrize(
    "term",
    [
        "I(age > 40)",
        "I(age > 40.5)",
        "I(age == 40)",
        "I(age + 1e-3 * (age == 40))",
        "C(age // 10)",
        "np.floor(age / 10)",
        "np.sqrt(age - 20)",
    ],
)
def test_nondifferentiable_term_gives_nan_effect(frame, term):
    fit = jaxml.fit_formula(jaxml.linear, f"size ~ {term} + dose", frame)
    with pytest.warns(jaxml.FitWarning, match="effect of age is NaN"):
        estimate, _ = fit.effects()
    assert np.isnan(estimate["age"])
    assert_allclose(estimate["dose"], fit.params["dose"], 1e-6)


@pytest.mark.parametrize(
    ("term", "compute_slope"),
    [
        ("np.maximum(x - 7, 0)", lambda x: (x > 7) + (x == 7) / 2),
        ("np.log1p(np.abs(x - 2))", lambda x: np.sign(x - 2) / (1 + np.abs(x - 2))),
    ],
)
def test_rows_at_a_kink_get_the_mean_of_both_slopes(rng, term, compute_slope):
    x = np.append(rng.poisson(2, 5000), 5000.0)
    frame = pd.DataFrame({"x": x, "y": rng.normal(size=len(x))})
    fit = jaxml.fit_formula(jaxml.linear, f"y ~ {term}", frame)
    expected = fit.params[term] * compute_slope(x).mean()
    assert_allclose(fit.effects().estimate["x"], expected, rtol=1e-4)


def test_integer_key_of_a_term_by_group_gives_nan_effect(frame):
    formula = "size ~ I(dose.groupby(clinic).transform('mean'))"
    fit = jaxml.fit_formula(jaxml.linear, formula, frame.assign(clinic=frame.index % 7))
    with pytest.warns(jaxml.FitWarning, match="is NaN"):
        estimate, _ = fit.effects()
    assert np.isnan(estimate["clinic"])


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ({"aeg": 1}, "variables are"),
        ({"age": [1, 2]}, "one finite"),
        ({"arm": "x"}, "levels"),
        ({"age": "30"}, "age a number, not the text '30'"),
        ({"age": None}, "one finite"),
    ],
)
def test_invalid_at_raises(frame, at, message):
    with pytest.raises(ValueError, match=message):
        jaxml.fit_formula(jaxml.logistic, "ill ~ age + arm", frame).effects(at)


def test_error_names_string_passed_as_number(frame):
    fit = jaxml.fit(jaxml.linear, frame[["age"]], frame.dose)
    with pytest.raises(ValueError, match="age a number, not the text '30'"):
        fit.effects({"age": "30"})
    with pytest.raises(ValueError, match=r"t must hold numbers, but has 'soon'$"):
        fit.survival("soon")


def test_terms_are_tested_without_their_interactions(frame):
    def compute_reference_loglik(terms):
        return smf.logit(f"ill ~ {terms}", frame).fit(disp=0).llf

    tests = jaxml.term_tests(jaxml.fit_formula(jaxml.logistic, "ill ~ age * arm + dose", frame))
    full = compute_reference_loglik("age * arm + dose")
    additive = compute_reference_loglik("age + arm + dose")
    loglik_increases = [
        additive - compute_reference_loglik("arm + dose"),
        additive - compute_reference_loglik("age + dose"),
        full - compute_reference_loglik("age * arm"),
        full - additive,
    ]
    assert list(tests.index) == ["age", "arm", "dose", "age:arm"]
    assert_allclose(tests.statistic, 2 * np.array(loglik_increases), 1e-6)
    assert_allclose(tests.pvalue, stats.chi2.sf(2 * np.array(loglik_increases), [1, 2, 1, 2]), 1e-6)


def test_term_tests_of_robust_fit_are_wald_tests(frame):
    fit = jaxml.fit_formula(jaxml.linear, "size ~ age * arm", frame).robust()
    reference = smf.ols("size ~ age * arm", frame).fit(cov_type="HC0")
    table = sm.stats.anova_lm(reference, typ=2, robust="hc0")[:-1]
    tests = jaxml.term_tests(fit)
    assert_allclose(tests.statistic, (table.F * table.df)[tests.index], 1e-6)
    assert_allclose(jaxml.wald_test(fit, "arm : age").statistic, tests.statistic["age:arm"])
    with pytest.raises(ValueError, match="The terms are age, arm"):
        jaxml.wald_test(fit, "C(race)")


def test_aliased_columns_add_no_degrees_of_freedom(frame):
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit_formula(jaxml.logistic, "ill ~ arm + I(arm == 'drug') + age", frame)
    tests = jaxml.term_tests(fit)
    assert tests.df.tolist() == [1, 0, 1]
    assert tests.pvalue.isna().tolist() == [False, True, False]


def test_wald_test_repr_is_one_line(frame):
    test = jaxml.wald_test(
        jaxml.fit_formula(jaxml.logistic, "ill ~ C(site) + age", frame), "C(site)"
    )
    reference = (
        smf.logit("ill ~ C(site) + age", frame).fit(disp=0).wald_test(np.eye(4)[1:3], scalar=True)
    )
    assert (
        repr(test) == f"chi-squared = {reference.statistic:.5g} on 2 df, p = {reference.pvalue:.3g}"
    )


@pytest.mark.parametrize(("term", "hint"), [("ns(age, 3)", "cr"), ("factor(site)", "C")])
def test_r_function_name_error_suggests_equivalent(frame, term, hint):
    with pytest.raises(ValueError, match=rf"write {hint}\("):
        jaxml.fit_formula(jaxml.linear, f"size ~ {term}", frame)


def test_exp_table_matches_statsmodels(frame):
    table = jaxml.fit_formula(jaxml.poisson, "count ~ age", frame).table(exp=True)
    reference = smf.poisson("count ~ age", frame).fit(disp=0)
    expected = np.column_stack(
        [np.exp(reference.params), np.exp(reference.conf_int()), reference.pvalues]
    )
    assert_allclose(table[["estimate", "low", "high", "p"]], expected, 1e-5)
    weibull_table = jaxml.fit_formula(jaxml.weibull, "size ~ age", frame).table(exp=True)
    assert weibull_table.parameter.tolist() == ["Intercept", "age"]


def test_exp_table_keeps_only_log_ratios(frame):
    for model, formula, options, message in [
        (jaxml.probit, "ill ~ age", {}, "probit link"),
        (jaxml.ordinal("probit"), "count ~ age", {}, "probit link"),
        (jaxml.gamma, "size ~ age", {"link": "identity"}, "differences in 'mean'"),
        (jaxml.linear, "I(1000 * size) ~ age", {}, "differences in the response"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxml.fit_formula(model, formula, frame, **options).table(exp=True)
    expected = np.exp(np.polyfit(frame.age, np.log(1000 * frame["size"]), 1))[::-1]
    for model, y in (jaxml.linear, "log(1000 * size)"), (jaxml.lognormal, "I(1000 * size)"):
        table = jaxml.fit_formula(model, f"{y} ~ age", frame).table(exp=True)
        assert_allclose(table.estimate, expected, 1e-6)
    two_predictor_model = jaxml.regression(
        jaxml.regression(jaxml.hurdle(jaxml.poisson)), "zero", "probit"
    )
    table = jaxml.fit(two_predictor_model, frame.age, frame.age, frame["count"]).table(exp=True)
    assert table.parameter.tolist() == ["intercept", "coef[0]"]


def test_reports_of_member_match_single_fit(frame):
    fits = jaxml.fit_formula(jaxml.logistic, "ill ~ age", frame, by="site")
    site = frame.site.iloc[0]
    single_fit = jaxml.fit_formula(jaxml.logistic, "ill ~ age", frame[frame.site == site])
    for compute_report in (
        lambda fit: fit.effects().se["age"],
        lambda fit: fit.residuals("deviance"),
        lambda fit: jaxml.term_tests(fit).statistic,
    ):
        assert_allclose(compute_report(fits.member(site)), compute_report(single_fit), 1e-6)


@pytest.mark.parametrize(
    ("model", "response", "family"),
    [
        (jaxml.logistic, "ill", sm.families.Binomial()),
        (jaxml.poisson, "count", sm.families.Poisson()),
        (jaxml.gamma, "size", sm.families.Gamma(sm.families.links.Log())),
    ],
)
def test_glm_residuals_match_statsmodels(frame, model, response, family):
    fit = jaxml.fit_formula(model, f"{response} ~ age", frame)
    reference = smf.glm(f"{response} ~ age", frame, family=family).fit(tol=1e-13)
    assert_allclose(fit.residuals("response"), reference.resid_response, atol=1e-6)
    for kind in ("pearson", "deviance"):
        expected = getattr(reference, f"resid_{kind}") * fit.params.get("shape", 1) ** 0.5
        assert_allclose(fit.residuals(kind), expected, atol=1e-6)


def test_residuals_of_non_glm_families(frame):
    fit = jaxml.fit(jaxml.weibull, frame["size"])
    distribution = stats.weibull_min(fit.params["shape"], scale=fit.params["scale"])
    assert_allclose(
        fit.residuals("pearson"), (frame["size"] - distribution.mean()) / distribution.std(), 1e-7
    )
    assert_allclose(fit.residuals(), stats.norm.ppf(distribution.cdf(frame["size"])), 1e-7)
    cumulative_hazard = -distribution.logsf(frame["size"])
    expected = np.sign(cumulative_hazard - 1) * np.sqrt(
        2 * (cumulative_hazard - 1 - np.log(cumulative_hazard))
    )
    assert_allclose(fit.residuals("deviance"), expected, atol=1e-6)

    counts = frame["count"] * (frame.times > 0)
    fit = jaxml.fit(jaxml.zero_inflated(jaxml.poisson), counts)
    mean = (1 - fit.params["zero"]) * fit.params["rate"]
    variance = mean * (1 + fit.params["zero"] * fit.params["rate"])
    assert_allclose(fit.residuals("pearson"), (counts - mean) / np.sqrt(variance))


def test_pearson_residuals_of_bimodal_and_heavy_tailed_models(rng):
    y = rng.normal(size=120) + 8 * (np.arange(120) < 40)
    # A Gaussian mixture's maximum reproduces the mean and the variance of the data.
    fit = jaxml.fit(jaxml.mixture(jaxml.gaussian, jaxml.gaussian), y)
    assert_allclose(fit.residuals("pearson"), stats.zscore(y), atol=1e-6)
    for df, variance in (2, np.nan), (5, 5 / 3):
        fit = jaxml.fit(jaxml.student_t, y, fixed={"df": df})
        expected = (y - fit.params["mu"]) / fit.params["sigma"] / np.sqrt(variance)
        assert_allclose(fit.residuals("pearson"), expected, 1e-6)


def test_quantile_residuals_lie_in_the_range_that_each_row_allows(frame):
    fit = jaxml.fit_formula(jaxml.logistic, "ill ~ age", frame)
    assert np.array_equal(special.ndtr(fit.residuals()) > 1 - fit.predict(), frame.ill == 1)
    time = frame["size"]
    censored_mask = frame.smokes
    entry = frame["size"] * frame.times / 4
    fit = jaxml.fit(
        jaxml.delayed_entry(jaxml.censored(jaxml.exponential)), time, censored_mask, entry
    )
    cdf = -np.expm1((entry - time) * fit.params["rate"])
    uniform = special.ndtr(fit.residuals())
    assert_allclose(uniform[~censored_mask], cdf[~censored_mask])
    assert stats.kstest(((uniform - cdf) / (1 - cdf))[censored_mask], "uniform").pvalue > 0.01
    assert f"{(~censored_mask).sum()} observed, {censored_mask.sum()} censored" in str(fit)
    with pytest.raises(ValueError, match="censored"):
        fit.residuals("response")


def test_censoring_intervals_are_counted_and_must_match_between_compared_fits(frame):
    model = jaxml.censored(jaxml.exponential, side="interval")
    lower = np.floor(frame["size"])
    upper = np.select([lower > 5, lower > 3], [np.inf, lower], lower + 1)
    fit = jaxml.fit(model, lower, upper)
    exact_count = np.sum(lower == upper)
    assert (
        f"{exact_count} observed, {120 - exact_count} censored ({np.sum(lower <= 3)} in an"
        in str(fit)
    )
    with pytest.raises(ValueError, match="different data"):
        jaxml.aic_table([fit, jaxml.fit(model, lower, upper + 1)])


@pytest.mark.parametrize("unused_value", [np.nan, 1e100])
@pytest.mark.parametrize("kind", ["pearson", "deviance"])
def test_zero_weight_row_does_not_affect_other_residuals(kind, unused_value):
    y = np.array([1.0, 2.0, 4.0])
    fit = jaxml.fit(jaxml.gaussian, [*y, unused_value], weights=[1, 1, 1, 0])
    assert_allclose(fit.residuals(kind)[:3], (y - y.mean()) / y.std(), rtol=1e-6)
