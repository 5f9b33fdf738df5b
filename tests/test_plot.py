import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure
from scipy import optimize, stats

import jaxml
from jaxml import plot

mpl.use("agg")

RNG = np.random.default_rng(0)
NORMAL_SAMPLE = RNG.normal(size=100)
X = RNG.normal(size=100)
COUNTS = RNG.poisson(np.exp(1 + 0.6 * X))
TRUTH = {"mu": 0.0, "sigma": 1.0}
INITIAL_PARAMS = {"mu": -0.8, "sigma": 1.8}
VIEW_OPTIONS = {"xlim": (-1, 1), "ylim": (0.5, 2), "truth": TRUTH}
# Matplotlib would fail to parse the first as mathtext, and omit the second from a legend.
SPECIAL_LABELS = ["$\\nonsense{$", "_hidden"]


@pytest.fixture(autouse=True)
def render_figures_and_check_rc_params():
    original_rc_params = dict(mpl.rcParams)
    yield
    for figure_number in plt.get_fignums():
        plt.figure(figure_number).draw_without_rendering()
    plt.close("all")
    assert dict(mpl.rcParams) == original_rc_params


def fit_gaussian_with_trace(y=NORMAL_SAMPLE, **options):
    return jaxml.fit(jaxml.gaussian, y, trace=True, **{"init": INITIAL_PARAMS} | options)


@pytest.fixture(scope="module")
def gaussian_fit():
    return fit_gaussian_with_trace()


@pytest.fixture(scope="module")
def poisson_fit():
    return jaxml.fit(jaxml.regression(jaxml.poisson), X, COUNTS)


def compute_gaussian_loglik(mu, sigma):
    return stats.norm.logpdf(NORMAL_SAMPLE, np.expand_dims(mu, -1), np.expand_dims(sigma, -1)).sum(
        -1
    )


def compute_poisson_rates(fit):
    return np.exp(fit.params["intercept"] + fit.params["coef"][0] * X)


def get_line_data(ax, label):
    """Return the coordinates of the one line whose label starts with `label`."""
    (line,) = [line for line in ax.lines if line.get_label().startswith(label)]
    return np.array(line.get_data_3d() if ax.name == "3d" else line.get_data())


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_bernoulli_likelihood_curve_matches_closed_form():
    bernoulli_fit = jaxml.fit(jaxml.bernoulli, [1, 1, 0, 1, 0])
    ax = plot.likelihood_curve(bernoulli_fit, "p", xlim=(0, 1), truth={"p": 0.5}, log=False)
    p, likelihoods = ax.lines[0].get_data()
    np.testing.assert_allclose(likelihoods, p**3 * (1 - p) ** 2, atol=1e-15)
    np.testing.assert_allclose(get_line_data(ax, "MLE").ravel(), [0.6, 0.6**3 * 0.4**2])
    assert get_line_data(ax, "truth")[0, 0] == 0.5


def test_boundary_estimate_has_one_sided_profile_interval():
    with pytest.warns(jaxml.FitWarning):
        bernoulli_fit = jaxml.fit(jaxml.bernoulli, [1, 1, 1])
    np.testing.assert_allclose(
        get_line_data(plot.likelihood_curve(bernoulli_fit, "p"), "MLE")[0], 1
    )
    (span,) = plot.profile(bernoulli_fit, "p").patches
    assert span.get_x() == pytest.approx(np.exp(-stats.chi2.ppf(0.95, 1) / 6))
    assert span.get_x() + span.get_width() == pytest.approx(1)


def test_curve_fixes_other_parameters_at_estimates(poisson_fit):
    ax = plot.likelihood_curve(poisson_fit, "coef[0]", truth={"coef": [0.6]})
    coefficients, logliks = ax.lines[0].get_data()
    means = np.exp(poisson_fit.params["intercept"] + coefficients[:, None] * X)
    np.testing.assert_allclose(logliks, stats.poisson.logpmf(COUNTS, means).sum(1))
    assert coefficients[0] < 0.6 < coefficients[-1]


def test_contour_levels_and_markers_match_gaussian_loglik(gaussian_fit):
    ax = plot.contour(gaussian_fit, "mu", "sigma", **VIEW_OPTIONS)
    assert (ax.get_xlim(), ax.get_ylim()) == ((-1, 1), (0.5, 2))
    lines = ax.collections[1]
    assert len(lines.levels) > 5
    for level, path in zip(lines.levels, lines.get_paths(), strict=True):
        # Contours are interpolated between grid points.
        np.testing.assert_allclose(compute_gaussian_loglik(*path.vertices.T), level, rtol=1e-3)
    np.testing.assert_allclose(
        get_line_data(ax, "MLE").ravel(), [NORMAL_SAMPLE.mean(), NORMAL_SAMPLE.std()]
    )
    assert get_line_data(ax, "truth").ravel().tolist() == [0, 1]
    endpoints = get_line_data(ax, "optimiser").T[[0, -1]]
    np.testing.assert_allclose(
        endpoints, [[-0.8, 1.8], [NORMAL_SAMPLE.mean(), NORMAL_SAMPLE.std()]]
    )


def test_surface_and_markers_match_gaussian_loglik(gaussian_fit, monkeypatch):
    ax = plt.figure().add_subplot(projection="3d")
    surface_calls = []
    plot_surface = ax.plot_surface

    def record_surface_call(*args, **kwargs):
        surface_calls.append(args)
        return plot_surface(*args, **kwargs)

    monkeypatch.setattr(ax, "plot_surface", record_surface_call)
    assert plot.surface(gaussian_fit, "mu", "sigma", ax=ax, **VIEW_OPTIONS) is ax
    ((mu, sigma, logliks),) = surface_calls
    assert (mu.min(), mu.max(), sigma.min(), sigma.max()) == (-1, 1, 0.5, 2)
    np.testing.assert_allclose(logliks, compute_gaussian_loglik(mu, sigma))
    for label, point in {
        "truth": (0, 1),
        "MLE": (NORMAL_SAMPLE.mean(), NORMAL_SAMPLE.std()),
    }.items():
        np.testing.assert_allclose(
            get_line_data(ax, label).ravel(), [*point, compute_gaussian_loglik(*point)]
        )


def test_default_contour_limits_include_trace_and_truth(gaussian_fit):
    ax = plot.contour(gaussian_fit, "mu", "sigma", truth={"mu": 2.0, "sigma": 0.1})
    left, right = ax.get_xlim()
    bottom, top = ax.get_ylim()
    assert left < -0.8 and right > 2 and 0 < bottom < 0.1 and top > 1.8


def test_unconverged_fit_has_no_estimate_marker():
    with pytest.warns(jaxml.FitWarning):
        unconverged_fit = fit_gaussian_with_trace(max_steps=0, init={"mu": 0.5})
    assert get_legend_labels(plot.contour(unconverged_fit, "mu", "sigma", **VIEW_OPTIONS)) == [
        "optimiser's path",
        "truth",
    ]
    assert get_legend_labels(plot.convergence({"cut short": unconverged_fit})) == [
        "cut short (NOT_CONVERGED)"
    ]
    for plot_function in (plot.density, plot.qq):
        with pytest.raises(ValueError, match="finite maximum"):
            plot_function(unconverged_fit)
    with pytest.raises(ValueError, match="give its limits"):
        plot.likelihood_curve(unconverged_fit, "mu")


@pytest.mark.parametrize(
    ("plot_function", "message"),
    [
        (lambda fit: plot.likelihood_curve(fit, "mean"), "no parameter"),
        (lambda fit: plot.likelihood_curve(fit, "mu", truth={"m": 0}), "truth names 'm'"),
        (lambda fit: plot.likelihood_curve(fit, "sigma", xlim=(-1, 1)), "limits of sigma"),
        (lambda fit: plot.likelihood_curve(fit, "mu", xlim=(1, -1)), "rising"),
        (lambda fit: plot.likelihood_curve(fit, "mu", xlim=(9, 10), log=False), "log=True"),
        (lambda fit: plot.contour(fit, "mu", "mu"), "different entries"),
        (lambda fit: plot.surface(fit, "mu", "sigma", ax=Figure().add_subplot()), "projection"),
        (lambda fit: plot.convergence([fit]), "dict"),
        (
            lambda fit: plot.convergence(
                {"a": fit, "b": fit_gaussian_with_trace(NORMAL_SAMPLE + 1)}
            ),
            "differ in model, data",
        ),
        (lambda fit: plot.qq(fit, level=95), "between 0 and 1"),
    ],
)
def test_invalid_arguments_raise_before_figure_is_created(gaussian_fit, plot_function, message):
    with pytest.raises(ValueError, match=message):
        plot_function(gaussian_fit)
    assert not plt.get_fignums()


def test_profile_refits_other_parameters(gaussian_fit):
    def compute_profile_loglik(mu):
        return compute_gaussian_loglik(
            mu, np.sqrt(NORMAL_SAMPLE.var() + (mu - NORMAL_SAMPLE.mean()) ** 2)
        )

    ax = plot.profile(gaussian_fit, "mu", level=0.9)
    mu, logliks = ax.lines[0].get_data()
    np.testing.assert_allclose(logliks, compute_profile_loglik(mu))
    threshold = compute_profile_loglik(NORMAL_SAMPLE.mean()) - stats.chi2.ppf(0.9, 1) / 2
    endpoints = [
        optimize.brentq(
            lambda value: compute_profile_loglik(value) - threshold,
            NORMAL_SAMPLE.mean(),
            bracket_limit,
        )
        for bracket_limit in (-1, 1)
    ]
    (span,) = ax.patches
    np.testing.assert_allclose(
        [span.get_x(), span.get_x() + span.get_width()], endpoints, rtol=1e-6
    )
    assert ax.lines[1].get_ydata()[0] == pytest.approx(threshold)


def test_convergence_plots_difference_from_maximum_for_each_fit(gaussian_fit):
    fits = dict(
        zip(
            SPECIAL_LABELS,
            [gaussian_fit, fit_gaussian_with_trace(optimizer=optax.sgd(0.1))],
            strict=True,
        )
    )
    ax = plot.convergence(fits)
    max_loglik = compute_gaussian_loglik(NORMAL_SAMPLE.mean(), NORMAL_SAMPLE.std())
    for line, fit in zip(ax.lines, fits.values(), strict=True):
        differences = max_loglik - compute_gaussian_loglik(
            fit.trace.params["mu"], fit.trace.params["sigma"]
        )
        np.testing.assert_allclose(line.get_ydata(), differences, atol=1e-10)
        assert len(differences) == fit.n_steps + 1
    assert get_legend_labels(ax) == SPECIAL_LABELS


def test_convergence_requires_trace(poisson_fit):
    with pytest.raises(ValueError, match="trace=True"):
        plot.convergence(poisson_fit)


def test_discrete_estimator_is_drawn_as_stem_plot():
    study = jaxml.study(jaxml.bernoulli, {"p": 0.6}, n=[15, 5], reps=2000)
    assert get_legend_labels(plot.sampling_distribution(study, "p")) == ["n = 15", "n = 5", "truth"]
    ax = plot.sampling_distribution(study, "p", n=5)
    values, proportions = ax.lines[0].get_data()
    expected = stats.binom.pmf(range(6), 5, 0.6)
    np.testing.assert_allclose(values, np.arange(6) / 5, atol=1e-8)
    assert np.all(np.abs(proportions - expected) < 4 * np.sqrt(expected * (1 - expected) / 2000))
    assert ax.get_ylabel() == "probability"
    with pytest.raises(ValueError, match="sample sizes"):
        plot.sampling_distribution(study, "p", n=6)


def test_continuous_estimator_histogram_reports_omitted_replicates():
    study = jaxml.study(jaxml.gaussian, TRUTH, n=10, reps=2000)
    ax = plot.sampling_distribution(study, "mu")
    densities, bin_edges, _ = ax.patches[0].get_data()
    empirical_cdf = np.cumsum(densities * np.diff(bin_edges))
    ks_statistic = np.abs(empirical_cdf - stats.norm.cdf(bin_edges[1:], scale=10**-0.5)).max()
    assert ks_statistic < stats.kstwo.ppf(0.999, 2000)

    study.estimates["mu"][:20] = [np.inf] * 10 + [1e9] * 10
    assert get_legend_labels(plot.sampling_distribution(study, "mu")) == [
        "n = 10 (1% not shown)",
        "truth",
    ]


def test_density_curve_and_histogram_match_reference(gaussian_fit):
    ax = plot.density(gaussian_fit, bins=7)
    y, densities = ax.lines[0].get_data()
    np.testing.assert_allclose(
        densities, stats.norm.pdf(y, NORMAL_SAMPLE.mean(), NORMAL_SAMPLE.std())
    )
    expected = np.histogram(NORMAL_SAMPLE, 7, density=True)[0]
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], expected)


def test_count_regression_density_averages_over_rows(poisson_fit):
    ax = plot.density(poisson_fit)
    y, densities = ax.lines[0].get_data()
    np.testing.assert_allclose(
        densities, stats.poisson.pmf(y[:, None], compute_poisson_rates(poisson_fit)).mean(1)
    )
    proportions = [np.mean(value == COUNTS) for value in y]
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], proportions)


def test_binomial_density_is_zero_above_row_trial_count():
    successes = np.array([0, 1, 5, 2])
    trials = np.array([1, 2, 8, 3])
    y, densities = plot.density(jaxml.fit(jaxml.binomial, successes, trials)).lines[0].get_data()
    np.testing.assert_allclose(densities, stats.binom.pmf(y[:, None], trials, 8 / 14).mean(1))


def test_large_counts_use_bins_of_equal_integer_width():
    y = np.random.default_rng(1).poisson(np.exp(6 + 0.1 * X))
    fit = jaxml.fit(jaxml.regression(jaxml.poisson), X, y)
    bars = plot.density(fit).patches
    assert len({bar.get_width() for bar in bars}) == 1
    assert all(bar.get_x() % 1 == 0.5 for bar in bars)
    assert sum(bar.get_width() * bar.get_height() for bar in bars) == pytest.approx(1)


def test_density_of_class_labels_has_one_bar_per_class():
    fit = jaxml.fit(jaxml.bernoulli, SPECIAL_LABELS, weights=[3, 1])
    ax = plot.density(fit)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == SPECIAL_LABELS
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], [0.75, 0.25])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [0.75, 0.25])
    assert np.sum(plot.qq(fit).lines[-1].get_ydata() > stats.norm.ppf(0.75)) == 1


def test_qq_expands_weights_and_keeps_extreme_residuals_finite():
    y = np.r_[NORMAL_SAMPLE[:-2], 1e3, -1e3]
    weights = np.r_[0, np.full(97, 100), 1, 1]
    ax = plot.qq(fit_gaussian_with_trace(y, weights=weights))
    expanded_y = np.sort(y.repeat(weights))
    expected, residuals = ax.lines[-1].get_data()
    assert residuals[-1] > 60
    np.testing.assert_allclose(residuals, stats.zscore(expanded_y), atol=1e-9)
    np.testing.assert_allclose(
        expected, stats.norm.ppf((np.arange(len(expanded_y)) + 0.5) / len(expanded_y))
    )
    with pytest.raises(ValueError, match="whole-number weights"):
        plot.qq(fit_gaussian_with_trace(weights=np.full(100, 1.5)))


def test_qq_band_matches_order_statistic_quantiles(gaussian_fit):
    vertices = plot.qq(gaussian_fit, level=0.9).collections[0].get_paths()[0].vertices
    endpoints = np.unique(vertices[vertices[:, 0] == vertices[:, 0].max(), 1])
    np.testing.assert_allclose(stats.norm.cdf(endpoints) ** 100, [0.05, 0.95])


def test_qq_count_residuals_are_sampled_within_cdf_jump(poisson_fit):
    residuals = plot.qq(poisson_fit).lines[-1].get_ydata()
    low, high = (
        np.sort(stats.poisson.cdf(y, compute_poisson_rates(poisson_fit)))
        for y in (COUNTS - 1, COUNTS)
    )
    uniform = stats.norm.cdf(residuals)
    assert np.all((low < uniform) & (uniform < high))
    assert np.array_equal(plot.qq(poisson_fit).lines[-1].get_ydata(), residuals)
    assert not np.array_equal(plot.qq(poisson_fit, seed=1).lines[-1].get_ydata(), residuals)


def test_qq_small_count_residuals_are_normal_only_under_correct_model():
    def compute_ks_p_value(y):
        fit = jaxml.fit(jaxml.regression(jaxml.poisson), X, y)
        return stats.kstest(plot.qq(fit).lines[-1].get_ydata(), "norm").pvalue

    rng = np.random.default_rng(2)
    assert compute_ks_p_value(rng.poisson(np.exp(X - 1))) > 0.05
    assert compute_ks_p_value(rng.negative_binomial(0.3, 0.05, 100)) < 1e-6


def test_censored_values_are_never_drawn_as_observed():
    fit = jaxml.fit(jaxml.censored(jaxml.exponential), [1.0, 2.0, 3.0], [False, False, True])
    with pytest.raises(ValueError, match="censored"):
        plot.density(fit)
    assert plot.qq(fit).lines[-1].get_ydata()[-1] > stats.norm.ppf(stats.expon.cdf(3, scale=3))


def test_survival_conditions_on_delayed_entry():
    time = [3, 4, 4, 6, 7, 9]
    entry = [1, 2, 1, 3, 5, 4]
    censored_mask = np.arange(6) == 2
    fit = jaxml.fit(
        jaxml.delayed_entry(jaxml.censored(jaxml.exponential)), time, censored_mask, entry
    )
    ax = plot.survival(fit, level=0.9)
    kaplan_meier, curve = (line.get_xydata().T for line in ax.lines)
    np.testing.assert_allclose(kaplan_meier[0], [1, 3, 4, 6, 7, 9, 9])
    np.testing.assert_allclose(kaplan_meier[1], np.cumprod([1, 2 / 3, 2 / 3, 2 / 3, 1 / 2, 0, 0]))
    np.testing.assert_allclose(curve[1], np.exp(-5 / 17 * (curve[0] - 1)))
    vertices = ax.collections[0].get_paths()[0].vertices
    rates = 5 / 17 * np.exp(stats.norm.ppf([0.95, 0.05]) / np.sqrt(5))
    np.testing.assert_allclose(np.unique(vertices[vertices[:, 0] == 9, 1]), np.exp(-8 * rates))


def test_regression_survival_plots_mean_curve_or_new_row_curves():
    fit = jaxml.fit(jaxml.regression(jaxml.exponential), X, np.exp(NORMAL_SAMPLE))
    times, average = plot.survival(fit).lines[-1].get_data()
    np.testing.assert_allclose(average, np.exp(-times / fit.predict()[:, None]).mean(0))
    ax = plot.survival(fit, X[:2])
    assert get_legend_labels(ax) == ["Kaplan-Meier", "row 0", "row 1"]
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), np.exp(-times / fit.predict()[1]))


def test_confusion_matrix_has_gold_in_rows():
    first, second = SPECIAL_LABELS
    gold = [first, first, first, second]
    predicted = [first, second, second, second]
    ax = plot.confusion_matrix(gold, predicted)
    assert ax.images[0].get_array().tolist() == [[1, 2], [0, 1]]
    assert {text.get_position(): text.get_text() for text in ax.texts}[1, 0] == "2"
    assert [tick.get_text() for tick in ax.get_yticklabels()] == SPECIAL_LABELS
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("predicted", "gold")

    ax = plot.confusion_matrix(gold, predicted, labels=[second, "absent", first], normalise=True)
    np.testing.assert_allclose(ax.images[0].get_array(), [[1, 0, 0], [0, 0, 0], [2 / 3, 0, 1 / 3]])


def test_many_classes_use_colour_bar_instead_of_annotations():
    ax = plot.confusion_matrix(range(20), range(20))
    assert not ax.texts and ax.images[0].colorbar is not None


def test_ax_argument_is_used_without_creating_figure(gaussian_fit):
    for plot_function in (plot.density, plot.qq, plot.convergence):
        ax = Figure().add_subplot()
        assert plot_function(gaussian_fit, ax=ax) is ax and ax.lines
    assert not plt.get_fignums()
