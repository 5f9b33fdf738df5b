"""`log_pvalue`, `adjust_pvalues` and `table` of a test result."""

import pickle

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.stats.multitest import multipletests

from jaxml.hypotheses.chi_squared import build_chi_squared_result


@pytest.mark.parametrize("df", [1, 2, 3, 8, 101, 5000])
def test_log_pvalue_equals_arbitrary_precision(df):
    statistics = np.array([0, 1e-12, 0.5, df, 2 * df, 1199, 1201, 1500, 1e5, 1e12, 1e300])
    with mpmath.workdps(40):
        expected = [
            float(mpmath.log(mpmath.gammainc(df / 2, value / 2, regularized=True)))
            for value in statistics
        ]
    actual = build_chi_squared_result(statistics, df).log_pvalue
    assert_allclose(actual, expected, rtol=1e-12, atol=1e-14 * df)


def test_pvalues_of_special_values_and_unequal_df():
    test = build_chi_squared_result(np.array([3, 3, 3, np.nan, np.inf]), np.array([0, 1, 4, 1, 3]))
    assert_allclose(test.pvalue, [np.nan, stats.chi2.sf(3, 1), stats.chi2.sf(3, 4), np.nan, 0])
    assert test.log_pvalue[-1] == -np.inf
    assert repr(test) == "5 chi-squared tests on 1 to 4 df, 1 with p < 0.05, 2 undefined"


@pytest.mark.parametrize(
    ("method", "reference"), [("bh", "fdr_bh"), ("holm", "holm"), ("bonferroni", "bonferroni")]
)
def test_adjustment_equals_statsmodels_without_nan(rng, method, reference):
    statistics = rng.noncentral_chisquare(2, 6, 200).round(1)
    statistics[::7] = np.nan
    test = build_chi_squared_result(statistics, 2)
    adjusted = test.adjust_pvalues(method)
    defined_mask = ~np.isnan(statistics)
    expected = np.full(200, np.nan)
    expected[defined_mask] = multipletests(np.exp(-statistics[defined_mask] / 2), method=reference)[
        1
    ]
    assert_allclose(adjusted.pvalue, expected, rtol=1e-12)
    assert_allclose(adjusted.log_pvalue, np.log(expected), atol=1e-12)
    assert_allclose(test.log_pvalue, -statistics / 2)
    assert test.adjustment is None
    assert f"{method}-adjusted p" in repr(adjusted)


@pytest.mark.parametrize(
    ("method", "factors"), [("bh", [1.5, 3, 1]), ("holm", [2, 3, 1]), ("bonferroni", [3, 3, 3])]
)
def test_adjustment_orders_pvalues_that_underflow(method, factors):
    statistics = np.array([4000.0, 9000.0, 2000.0])
    adjusted = build_chi_squared_result(statistics, 2).adjust_pvalues(method)
    assert_allclose(adjusted.log_pvalue, np.log(factors) - statistics / 2, rtol=1e-14)


@pytest.mark.parametrize("method", ["bh", "holm", "bonferroni"])
def test_adjustment_of_one_test_and_of_no_test(method):
    assert_allclose(build_chi_squared_result(3.0, 2).adjust_pvalues(method), [3, 2, np.exp(-1.5)])
    undefined = build_chi_squared_result(np.full(2, np.nan), 1)
    assert np.isnan(undefined.adjust_pvalues(method).pvalue).all()


def test_adjustment_rejects_unknown_method_and_repetition():
    test = build_chi_squared_result(np.ones(3), 1)
    with pytest.raises(ValueError, match="not 'fdr'"):
        test.adjust_pvalues("fdr")
    with pytest.raises(ValueError, match="adjusted already"):
        test.adjust_pvalues("bh").adjust_pvalues("holm")


def test_labels_and_adjustment_survive_pickling_and_edits_of_table():
    test = build_chi_squared_result(np.array([2.0, 3000.0]), 2, np.array(["b", "a"]))
    adjusted = pickle.loads(pickle.dumps(test.adjust_pvalues("bonferroni")))
    table = adjusted.table()
    assert list(table) == ["statistic", "df", "pvalue", "log_pvalue"]
    assert (table.index.name, list(table.index)) == ("group", ["b", "a"])
    assert_allclose(table.log_pvalue, np.log(2) - np.array([1, 1500]))
    table.loc["b", "statistic"] = 0
    assert_array_equal(adjusted.statistic, [2, 3000])
    assert build_chi_squared_result(2.0, 1).table().index.name == "member"
