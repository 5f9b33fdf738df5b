import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml
from jaxml import plot

Y = np.random.default_rng(0).normal(1, 2, 100)
MAX_LOGLIK = stats.norm.logpdf(Y, Y.mean(), Y.std()).sum()
# Matplotlib would fail to parse the first name as mathtext, and omit the second from a legend.
OPTIMIZERS = {"$\\nonsense{$": optax.sgd(0.1), "_hidden": None, "fast": optax.sgd(50.0)}
LABELS = ["$\\nonsense{$", "_hidden", "fast (diverged)"]
PLOT_FUNCTIONS = [
    plot.convergence,
    lambda fits, **options: plot.likelihood_curve(fits, "mu", **options),
    lambda fits, **options: plot.contour(fits, "mu", "sigma", **options),
]


@pytest.fixture(autouse=True)
def render_and_close_figures():
    yield
    for figure_number in plt.get_fignums():
        plt.figure(figure_number).canvas.draw()
    plt.close("all")


@pytest.fixture(scope="module")
def comparison():
    return jaxml.compare_optimizers(jaxml.gaussian, Y, optimizers=OPTIMIZERS)


def get_points(ax, label):
    (line,) = [line for line in ax.lines if line.get_label().startswith(label)]
    return line.get_xydata()


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("plot_function", PLOT_FUNCTIONS)
@pytest.mark.parametrize("is_dict", [False, True])
def test_names_are_literal_and_colours_are_shared(comparison, plot_function, is_dict):
    ax = plot_function(comparison.fits if is_dict else comparison)
    assert get_legend_labels(ax)[:3] == LABELS
    assert [line.get_color() for line in ax.get_legend().get_lines()[:3]] == ["C0", "C1", "C2"]
    assert get_legend_labels(ax)[-1].startswith("closed form") != is_dict


@pytest.mark.parametrize("plot_function", PLOT_FUNCTIONS)
@pytest.mark.parametrize("layout", [None, "constrained", "tight"])
def test_legend_is_below_axis_label_and_inside_figure(comparison, plot_function, layout):
    figure, ax = plt.subplots(layout=layout)
    plot_function(comparison, ax=ax)
    figure.draw_without_rendering()
    extent = ax.get_legend().get_window_extent()
    assert 0 <= extent.y0 < extent.y1 <= ax.xaxis.label.get_window_extent().y0
    assert 0 <= extent.x0 < extent.x1 <= figure.bbox.x1


def test_contour_has_one_colour_bar_and_limits_that_exclude_divergence(comparison):
    ax = plot.contour(comparison, "mu", "sigma")
    assert len(ax.figure.axes) == 2
    assert_allclose(get_points(ax, "closed form"), [[Y.mean(), Y.std()]])
    for label in LABELS[:2]:
        assert_allclose(get_points(ax, label)[[0, -1]], [[0, 1], [Y.mean(), Y.std()]], atol=1e-5)
    assert comparison.fits["fast"].trace.params["sigma"].max() > 1e10
    assert -2 < ax.get_xlim()[0] < 0 and Y.mean() < ax.get_xlim()[1] < 4
    assert 0 < ax.get_ylim()[0] < 1 and Y.std() < ax.get_ylim()[1] < 5


def test_bernoulli_iterates_lie_on_likelihood_curve():
    result = jaxml.compare_optimizers(
        jaxml.bernoulli, [1, 1, 0, 1, 0], optimizers={"SGD": optax.sgd(1.0)}, max_steps=3
    )
    ax = plot.likelihood_curve(result, "p", log=False)
    logits = [0.0]
    for _ in range(3):
        logits.append(logits[-1] + 0.6 - stats.logistic.cdf(logits[-1]))
    p = stats.logistic.cdf(logits)
    assert_allclose(get_points(ax, "SGD").T, [p, p**3 * (1 - p) ** 2])
    assert_allclose(get_points(ax, "closed form"), [[0.6, 0.6**3 * 0.4**2]])


@pytest.mark.parametrize("batch_size", [None, 10])
def test_convergence_uses_closed_form_and_all_rows(batch_size):
    result = jaxml.compare_optimizers(
        jaxml.gaussian, Y, optimizers={"SGD": optax.sgd(0.05)}, max_steps=30, batch_size=batch_size
    )
    params = result.fits["SGD"].trace.params
    logliks = stats.norm.logpdf(Y[:, None], params["mu"], params["sigma"]).sum(0)
    assert_allclose(plot.convergence(result).lines[0].get_data(), [range(31), MAX_LOGLIK - logliks])


def test_convergence_limits_exclude_divergence():
    result = jaxml.compare_optimizers(
        jaxml.gaussian, Y, optimizers={"fast": optax.sgd(3.0), "Newton": None}, fixed={"sigma": 1}
    )
    assert result.table().loglik_gap["fast"] > 1e300
    assert plot.convergence(result).get_ylim()[1] == pytest.approx(1e3 * 50 * Y.mean() ** 2)
    assert -2 < plot.likelihood_curve(result, "mu").get_xlim()[0] < 0


def test_convergence_uses_best_value_if_fit_exceeds_reference():
    y = np.array([-0.2, 0.2, 9.7, 10.0, 10.4])
    model = jaxml.Model(lambda params, y: -jnp.log1p((y - params["mu"]) ** 2), {"mu": 0.0})
    # The first step of SGD leaves the basin of the lower maximum, in which Newton's method stays.
    optimizers = {"SGD": optax.sgd(optax.piecewise_constant_schedule(80.0, {1: 0.005}))}
    result = jaxml.compare_optimizers(model, y, optimizers=optimizers)
    grid = np.linspace(9, 11, 20_001)
    max_loglik = -np.log1p((y - grid[:, None]) ** 2).sum(1).min()
    assert result.table().loglik_gap["SGD"] < -1
    (line,) = plot.convergence(result).lines
    assert_allclose(line.get_ydata()[0], max_loglik + np.log1p(y**2).sum())


def test_paths_set_limits_without_standard_errors(binary):
    result = jaxml.compare_optimizers(
        jaxml.logistic, *binary, optimizers={"SGD": optax.sgd(1.0)}, penalty=jaxml.l2(3.0)
    )
    ax = plot.contour(result, "coef[0]", "coef[1]")
    estimate = result.fits["SGD"].params["coef"]
    assert_allclose(get_points(ax, "Newton's maximum"), [estimate], atol=1e-5)
    assert ax.get_xlim()[0] < 0 < estimate[0] < ax.get_xlim()[1]


def test_infinite_estimate_is_not_marked(binary):
    X, _ = binary
    result = jaxml.compare_optimizers(jaxml.logistic, X, X[:, 0] > 0, optimizers={"Newton": None})
    assert get_legend_labels(plot.contour(result, "coef[0]", "coef[1]")) == ["Newton (SEPARATED)"]


@pytest.mark.parametrize("plot_function", PLOT_FUNCTIONS)
def test_invalid_dict_raises_before_figure_is_created(comparison, plot_function):
    fit = comparison.fits["_hidden"]
    cases = [
        ({}, "non-empty dict"),
        ({"a": fit.params}, "non-empty dict"),
        ({"a": fit, "b": jaxml.fit(jaxml.gaussian, Y)}, r"fits\['b'\].trace"),
        ({"a": fit, "b": jaxml.fit(jaxml.gaussian, Y + 1, trace=True)}, "differ in model, data"),
    ]
    for fits, message in cases:
        with pytest.raises(ValueError, match=message):
            plot_function(fits)
    assert not plt.get_fignums()
