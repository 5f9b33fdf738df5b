"""Selection, concatenation and `responses=` with lazy data, member priors and loaded fits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxml

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")


def compute_log_prior(params, centre):
    return -((params["Intercept"] - centre) ** 2) / 2


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_responses_take_missing_values_priors_and_checkpoints(rng, convert, tmp_path):
    frame = pd.DataFrame({"x": rng.normal(size=30)})
    y = rng.poisson(2, (30, 5)).astype(float)
    y[4, 3] = np.nan
    centres = rng.normal(size=5)
    options = {"prior": compute_log_prior, "missing": "drop"}
    fits = jaxml.fit_formula(
        jaxml.poisson,
        "~ x",
        frame,
        responses=convert(y),
        prior_args=(centres,),
        checkpoint_directory=tmp_path,
        **options,
    )
    assert list(tmp_path.iterdir())
    joined = jaxml.concatenate_fits([fits.select_members([4, 3]), fits.select_members([0])])
    robust = joined.robust()
    for index, label in enumerate([4, 3, 0]):
        rows = frame.assign(y=y[:, label])
        single = jaxml.fit_formula(
            jaxml.poisson, "y ~ x", rows, prior_args=(centres[label],), **options
        )
        assert_allclose(robust.cov[index], single.robust().cov, rtol=1e-6)
        assert_allclose(joined.member(label).robust().cov, single.robust().cov, rtol=1e-6)


def test_tests_and_fitted_rows_of_joined_batches_equal_single_fits(rng):
    frame = pd.DataFrame({"x": rng.normal(size=30)})
    y = pd.DataFrame(rng.poisson(2, (30, 5)), columns=list("edcba"))

    def fit_in_parts(formula):
        parts = [y.iloc[:, :2], y.iloc[:, 2:]]
        fits = [jaxml.fit_formula(jaxml.poisson, formula, frame, responses=part) for part in parts]
        return jaxml.concatenate_fits(fits).select_members(["a", "e", "c"])

    null, full = map(fit_in_parts, ["~ 1", "~ x"])
    rows = frame.join(y)
    small, large = (jaxml.fit_formula(jaxml.poisson, text, rows) for text in ("e ~ 1", "e ~ x"))
    assert_allclose(jaxml.lr_test(null, full).pvalue[1], jaxml.lr_test(small, large).pvalue)
    assert_allclose(full.predict()[1], large.predict())
    assert_allclose(full.residuals("deviance")[1], large.residuals("deviance"), atol=1e-7)
    assert_allclose(full.effects().se["x"][1], large.effects().se["x"], rtol=1e-6)


def test_selected_groups_with_zero_weights_predict_their_rows(rng):
    frame = pd.DataFrame(rng.normal(size=(60, 2)), columns=["x", "y"])
    frame["site"] = rng.choice(list("abc"), 60)
    fits = jaxml.fit_formula(jaxml.linear, "y ~ x", frame, by="site", weights=np.arange(60) % 4)
    rows = frame[frame.site != "b"]
    assert_allclose(fits.select_members(["c", "a"]).predict(), fits.predict(rows))


def test_loaded_fits_are_selected_joined_and_saved_again(rng, tmp_path):
    X = rng.normal(size=(30, 1))
    y = 1.0 * (rng.random((4, 30)) < 0.5)
    y[1] = X[:, 0] > 0
    y[2, 3] = np.nan
    parts = [
        jaxml.fit_batch(jaxml.logistic, X[:count], y[:, :count], in_axes=(None, 0))
        for count in (30, 20)
    ]
    parts = [part.robust(np.arange(part.nobs[0]) % 5) for part in parts]

    def reload_fit(fit):
        jaxml.save_fit(fit, tmp_path / "fit.npz")
        return jaxml.load_fit(tmp_path / "fit.npz")

    expected = jaxml.concatenate_fits(parts).select_members([7, 6, 5, 0])
    selected = jaxml.concatenate_fits(map(reload_fit, parts)).select_members([7, 6, 5, 0])
    for actual in selected, reload_fit(selected), reload_fit(expected):
        pd.testing.assert_frame_equal(actual.table(), expected.table())
        assert_array_equal(actual.aic, expected.aic)
        assert_allclose(actual.predict(X), expected.predict(X))
        assert actual.message == expected.message
    with pytest.raises(ValueError, match="use of load_fit"):
        jaxml.concatenate_fits([expected, selected])


def test_single_fits_with_different_prior_args_concatenate():
    def compute_log_prior(params, centre):
        return -((params["mu"] - centre) ** 2) / 2

    y = np.arange(8.0).reshape(2, 4)
    centres = np.array([-1.0, 3.0])
    options = {"prior": compute_log_prior, "fixed": {"sigma": 1.0}}
    batch = jaxml.fit_batch(jaxml.gaussian, y, prior_args=(centres,), **options)
    single = jaxml.fit(jaxml.gaussian, y[1], prior_args=(centres[1],), **options)
    fits = jaxml.concatenate_fits([batch.member(0), single, batch])
    assert_allclose(fits.params["mu"], np.tile((y.sum(1) + centres) / 5, 2))
    assert_allclose(fits.member(1).confint(method="profile")["mu"], single.confint()["mu"])
