"""The volcano plot and the Q-Q plot of p-values."""

import dataclasses
import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml
from jaxml import plot
from jaxml.hypotheses.chi_squared import build_chi_squared_result

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

MEANS = np.array([-30.0, 0.1, 0.2, 60.0, np.nan])
# Matplotlib would fail to parse the first as mathtext.
LABELS = np.array(["$\\nonsense{$", "b", "c", "_hidden", "e"])


@pytest.fixture(autouse=True)
def render_figures():
    yield
    for figure_number in plt.get_fignums():
        plt.figure(figure_number).draw_without_rendering()
    plt.close("all")


@pytest.fixture(scope="module")
def fits():
    return jaxml.fit_groups(
        jaxml.gaussian, MEANS.repeat(4), groups=LABELS.repeat(4), fixed={"sigma": 1.0}
    )


def get_points(ax, color, marker="o"):
    """Return the points of one colour and marker, sorted by x."""
    lines = [line for line in ax.lines if (line.get_color(), line.get_marker()) == (color, marker)]
    points = np.concatenate([line.get_xydata() for line in lines])
    return points[np.argsort(points[:, 0])]


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_volcano_shows_underflowing_pvalues_with_literal_labels(fits):
    ax = plot.volcano(fits, "mu")
    heights = -(np.log(2) + stats.norm.logsf(2 * np.abs(MEANS))) / np.log(10)
    points = np.c_[MEANS, heights]
    assert_allclose(get_points(ax, "C3"), points[[0, 3]])
    assert_allclose(get_points(ax, "0.6"), points[[1, 2]])
    assert [text.get_text() for text in ax.texts] == [LABELS[3], LABELS[0]]
    assert get_legend_texts(ax) == ["bh-adjusted p < 0.05 (2)", "not shown: NaN (1)"]
    assert ax.get_yscale() == "symlog"
    assert ax.get_ylim()[1] > heights[3]
    assert len(plot.volcano(fits, "mu", label_count=1).texts) == 1


def test_volcano_draws_infinite_estimate_at_edge():
    arm = np.arange(8) % 2
    counts = np.array([9 * (1 - arm), 3 + arm, 5 - 2 * arm])
    restricted, full = (
        jaxml.fit_batch(
            jaxml.regression(jaxml.poisson), arm[:, None], counts, in_axes=(None, 0), fixed=fixed
        )
        for fixed in ({"coef": 0}, None)
    )
    ax = plot.volcano(full, "coef", jaxml.lr_test(restricted, full).adjust_pvalues("holm"))
    ((x, height),) = get_points(ax, "C3", "<")
    assert ax.get_xlim()[0] < x < np.log(3 / 5)
    assert_allclose(height, -np.log10(3 * stats.chi2.sf(72 * np.log(2), 1)), rtol=1e-6)
    assert get_legend_texts(ax) == ["holm-adjusted p < 0.05 (1)", "infinite estimate (1)"]
    assert ax.get_ylabel() == "-log10 adjusted p"


def test_volcano_rejects_invalid_arguments(fits):
    reordered = jaxml.wald_test(dataclasses.replace(fits, groups=fits.groups[::-1]), "mu")
    for options, message in [
        ({"test": build_chi_squared_result(np.ones(3), 1)}, "5 members of fits, not 3"),
        ({"test": reordered}, "labels"),
        ({"test": np.ones(5)}, "not ndarray"),
        ({"alpha": 5}, "alpha"),
        ({"label_count": -1}, "label_count"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot.volcano(fits, "mu", **options)
    with pytest.raises(ValueError, match="not a single fit"):
        plot.volcano(fits.member("b"), "mu")


def test_pvalue_qq_has_uniform_quantiles_and_beta_band():
    ax = plot.pvalue_qq([0.5, np.nan, 0.001, 0.1, 0.0], level=0.9)
    expected = -np.log10([[4 / 5, 0.5], [3 / 5, 0.1], [2 / 5, 0.001]])
    assert_allclose(get_points(ax, "C0"), expected)
    assert get_points(ax, "C0", "^")[0, 1] > 3
    band_heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose(band_heights.max(), -np.log10(1 - 0.95**0.25))
    assert get_legend_texts(ax) == ["4 tests, without 1 NaN", "90% pointwise band", "p = 0"]


def test_pvalue_qq_of_many_tests_is_small_vector_file(rng):
    statistics = np.append(rng.chisquare(2, 100_000), 5000)
    ax = plot.pvalue_qq(build_chi_squared_result(statistics, 2))
    assert_allclose(get_points(ax, "C0")[-1], [np.log10(100_002), 2500 / np.log(10)])
    buffer = io.BytesIO()
    ax.figure.savefig(buffer, format="svg")
    assert buffer.tell() < 200_000


def test_pvalue_qq_rejects_invalid_pvalues(fits):
    for pvalues, message in [
        (jaxml.wald_test(fits, "mu").adjust_pvalues("bh"), "before adjust_pvalues"),
        ([0.5, 2], "not 2"),
        ([np.nan], "at least one"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot.pvalue_qq(pvalues)
