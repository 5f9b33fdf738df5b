"""`run_simulation`, against exact sampling distributions and against loops written by hand."""

import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxml
from jaxml import plot
from jaxml.simulation import run


def generate_gaussian(key, n=6, mu=0.0):
    return mu + jax.random.normal(key, (n,))


def estimate_mean(y):
    return {"mu": y.mean(1)}


def get_true_mean(n=6, mu=0.0):
    return {"mu": mu}


def simulate_means(estimators=None, generate=generate_gaussian, **options):
    options = {"truth": get_true_mean, "reps": 20} | options
    return jaxml.run_simulation(generate, estimators or {"mean": estimate_mean}, **options)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setitem(vars(run), "_MAX_CHUNK_SIZE", 30)


def test_measures_match_exact_distributions():
    reps = 4000
    estimators = {"mle": partial(jaxml.fit_batch, jaxml.gaussian)}
    table = simulate_means(estimators, grid={"mu": [0.0, 0.8]}, reps=reps, level=0.9).table()
    # The MLE's z is a t statistic times sqrt(n / (n - 1)).
    critical_t = stats.norm.ppf(0.95) * np.sqrt(5 / 6)
    noncentral_t = stats.nct(5, table.mu * np.sqrt(6))
    expected = {
        "bias": 0,
        "variance": 1 / 6,
        "mse": 1 / 6,
        "coverage": 1 - 2 * stats.t.sf(critical_t, 5),
        "rejection_rate": noncentral_t.sf(critical_t) + noncentral_t.cdf(-critical_t),
    }
    for name, value in expected.items():
        assert np.all(np.abs(table[name] - value) < 4 * table[f"{name}_mcse"]), name
    assert_allclose(table.bias_mcse, np.sqrt(1 / 6 / reps), rtol=0.05)
    assert_allclose(table.variance_mcse, np.sqrt(2 / reps) / 6, rtol=0.1)
    assert_allclose(table.coverage_mcse**2 * (reps - 1), table.coverage * (1 - table.coverage))
    assert_allclose(table.mean_se, stats.chi.mean(5) / 6, rtol=0.02)


def test_infinite_and_failed_estimates_are_counted():
    values = {
        "estimate": np.array([1, 2, 6, np.inf, np.inf, np.nan]),
        "se": np.array([1, 0.5, np.nan, np.nan, np.nan, np.nan]),
    }
    with pytest.warns(jaxml.FitWarning, match="1 replicates lack"):
        result = simulate_means({"given": lambda y: {"mu": values}}, truth={"mu": 1.5}, reps=6)
    row = result.table().iloc[0]
    expected = {
        "bias": 1.5,
        "median_bias": 4.5,
        "variance": 7,
        "mse": 20.75 / 3,
        "mean_se": 0.75,
        "coverage": 2 / 6,
        "rejection_rate": 1 / 6,
        "finite_fraction": 0.5,
        "failure_count": 1,
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected)


def test_estimator_without_any_estimate_has_undefined_moments():
    with pytest.warns(jaxml.FitWarning):
        table = simulate_means({"none": lambda y: {"mu": np.full(len(y), np.nan)}}).table()
    assert table[["bias", "median_bias", "variance", "mse", "coverage"]].isna().all(axis=None)
    assert table.failure_count[0] == 20


def test_unconverged_members_are_failures():
    estimators = {"mle": partial(jaxml.fit_batch, jaxml.gaussian, init={"mu": 50.0}, max_steps=1)}
    with pytest.warns(jaxml.FitWarning, match="20 replicates lack") as caught:
        row = simulate_means(estimators).table().iloc[0]
    assert len(caught) == 1
    assert (row.failure_count, row.coverage, row.finite_fraction) == (20, 0, 0)


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
def test_separated_replicates_leave_bias_finite():
    x = np.linspace(-1, 1, 8)
    thresholds = np.arange(8) >= np.arange(9)[:, None]
    separated_outcomes = np.vstack([thresholds, ~thresholds[1:-1]])
    probabilities = special.expit(np.where(separated_outcomes, 2 * x, -2 * x)).prod(1)
    truth = {"intercept": 0.0, "coef": [2.0]}
    result = jaxml.run_simulation(
        lambda key: jax.random.logistic(key, (8,)) < 2 * x,
        {"mle": lambda y: jaxml.fit_batch(jaxml.logistic, x, y, in_axes=(None, 0))},
        truth=truth,
        reps=600,
    )
    for table in (result.table(), jaxml.study(jaxml.logistic, truth, x, reps=600).table()):
        row = table.set_index("parameter").loc["coef[0]"]
        assert np.isfinite(row.bias)
        assert row.finite_fraction == pytest.approx(1 - probabilities.sum(), abs=0.07)


def test_replicate_depends_only_on_seed_cell_and_index(monkeypatch):
    def get_estimates(**options):
        frame = simulate_means(**options).replicates()
        return frame.query("n == 6 and mu == 1 and replicate < 20").estimate.to_numpy()

    expected = get_estimates(grid={"n": [6], "mu": [1.0]})
    monkeypatch.setitem(vars(run), "_MAX_CHUNK_SIZE", 7)
    assert_allclose(get_estimates(grid={"mu": [2, 1], "n": np.array([3, 6])}, reps=45), expected)
    assert_allclose(get_estimates(grid=[{"n": 6, "mu": 1.0}]), expected)
    assert not np.isin(get_estimates(grid=[{"n": 6, "mu": 1.0}], seed=1), expected).any()


def test_estimators_share_draws_and_cells_do_not():
    estimators = {"first": estimate_mean, "second": estimate_mean}
    frame = simulate_means(estimators, grid={"mu": [0.0, 1.0]}).replicates()
    errors = (frame.estimate - frame.truth).to_numpy().reshape(2, 2, 20)
    assert_array_equal(errors[:, 0], errors[:, 1])
    assert not np.isclose(errors[0], errors[1]).any()


def generate_autoregression(key, mu):
    noise = jax.random.normal(key, (6,))
    return jax.lax.scan(lambda last, term: (mu * last + term,) * 2, 0.0, noise)[1]


def generate_with_numpy(key, mu):
    return np.full(6, mu) + jax.random.normal(key, (6,))


@pytest.mark.parametrize(
    "generate", [generate_gaussian, generate_autoregression, generate_with_numpy]
)
def test_other_floats_compile_nothing(generate, compilations):
    simulate_means(generate=generate, grid={"mu": [0.3]})
    compilations.clear()
    simulate_means(generate=generate, grid={"mu": [0.0, 0.5, 1.0]})
    assert not compilations


def test_generator_may_branch_on_floats_and_take_functions():
    def generate(key, fraction, draw):
        return (jnp.arange(10) < int(10 * fraction)) + 0 * draw(key, (10,))

    grid = {"fraction": [0.2, 0.5], "draw": [jax.random.normal, jax.random.laplace]}
    table = simulate_means(generate=generate, grid=grid, truth={"mu": 0}).table()
    assert_allclose(table.bias, [0.2, 0.2, 0.5, 0.5])
    assert table.draw.tolist() == ["normal", "laplace"] * 2


def test_memory_does_not_hold_all_data(monkeypatch):
    monkeypatch.setitem(vars(run), "_CHUNK_ELEMENT_COUNT", 100_000)
    simulate = partial(simulate_means, {"copy": lambda y: estimate_mean(y + 0)}, grid={"n": [1000]})
    simulate(reps=100)
    tracemalloc.start()
    try:
        simulate(reps=5000)
        assert tracemalloc.get_traced_memory()[1] < 5000 * 1000 * 8 / 10
    finally:
        tracemalloc.stop()


def test_forms_of_results_agree():
    def fit(y):
        return jaxml.fit_batch(jaxml.gaussian, y)

    def give_interval(y):
        margin = stats.norm.ppf(0.975) * y.std(1) / np.sqrt(6)
        return {
            "mu": {"estimate": y.mean(1), "low": y.mean(1) - margin, "high": y.mean(1) + margin}
        }

    estimators = {
        "fit": fit,
        "derived": lambda y: {"mu": fit(y).derive(lambda params: params["mu"])},
        "se": lambda y: {"mu": {"estimate": list(y.mean(1)), "se": y.std(1) / np.sqrt(6)}},
        "interval": give_interval,
    }
    table = simulate_means(estimators, grid={"mu": [0.7]}).table()
    measures = table[["bias", "mse", "coverage", "rejection_rate"]].to_numpy()
    assert_allclose(measures, measures[[0, 0, 0, 0]], atol=1e-8)


def test_truth_selects_parameters_and_entries():
    estimators = {"array": lambda y: {"coef": y[:, :2], "a": {"b": y[:, 2]}}, "mean": estimate_mean}
    table = simulate_means(estimators, truth={"coef[1]": 1, "a": {"b": 2}, "mu": 3}).table()
    assert table.parameter.tolist() == ["coef[1]", "a.b", "mu"]
    assert table.truth.tolist() == [1, 2, 3]


def test_shrunk_fit_has_no_coverage():
    def fit_ridge(y):
        return jaxml.fit_batch(jaxml.linear, y[:, ::-1], y, penalty=jaxml.l2(1.0))

    table = simulate_means({"ridge": fit_ridge}, truth={"coef": 0}).table()
    assert table[["coverage", "rejection_rate", "mean_se"]].isna().all(axis=None)


def test_mixture_components_are_matched_to_truth():
    model = jaxml.mixture(jaxml.gaussian, jaxml.gaussian)

    def generate(key):
        return jax.random.normal(key, (60,)) + 10 * (jnp.arange(60) < 20)

    for truth in ({"mu1": 0, "mu2": 10}, {"mu1": 10, "mu2": 0}, {"mu1": 10}, {"mu2": 0}):
        estimators = {"mle": partial(jaxml.fit_batch, model)}
        table = jaxml.run_simulation(generate, estimators, truth=truth, reps=8).table()
        assert np.abs(table.bias).max() < 0.5
        assert_allclose(table.mean_se, np.where(table.truth == 0, 40, 20) ** -0.5, rtol=0.2)


def test_failing_estimator_names_its_cell():
    def fail_on_short_data(y):
        return {"mu": y[:, 4]}

    with pytest.raises(RuntimeError, match=r"'fifth' failed in the cell n=3: IndexError") as caught:
        simulate_means({"fifth": fail_on_short_data}, grid={"n": [6, 3]})
    assert isinstance(caught.value.__cause__, IndexError)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (lambda y: y.mean(1), "not a batch Fit"),
        (lambda y: {"mu": y.mean()}, "one value for each of the 20"),
        (lambda y: {"mu": {"estimate": y[:, 0], "low": y[:, 0]}}, 'both "low" and "high"'),
        (lambda y: jaxml.fit(jaxml.gaussian, y[0]), "1 fits for 20 replicates"),
        (lambda y: {"mu": {"estimate": y[:, 0], "se": -np.ones(20)}}, 'negative "se"'),
        (lambda y: y.sort(), "read-only"),
    ],
)
def test_invalid_result_is_refused(estimator, message):
    with pytest.raises(RuntimeError, match=message):
        simulate_means({"invalid": estimator})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truth": {"mean": 0}}, "none of the names"),
        ({"truth": {"mu": 0, "sigma": 1}}, "truth names 'sigma'"),
        ({"truth": {"mu": [0, 1]}}, r"has shape \(2,\)"),
        ({"truth": {"mu": np.nan}}, "must be finite"),
        ({"grid": {"n": 5}}, "must be a list"),
        ({"grid": {"n": []}}, "no cells"),
        ({"grid": {"n": [5, 5]}}, "twice"),
        ({"grid": {"variance": [1]}}, "also a column"),
        ({"grid": {"n": [object()]}}, "cannot label"),
        ({"grid": [{"n": 5}, {"mu": 1}]}, "same keys"),
        ({"grid": {"size": [5]}, "truth": {"mu": 0}}, "generate failed in the cell size=5"),
        ({"generate": lambda key: np.random.default_rng().normal(size=6)}, "randomness from key"),
        ({"reps": 1}, "reps"),
        ({"seed": 0.5}, "seed"),
        ({"level": 95}, "level"),
    ],
)
def test_invalid_argument_is_refused(options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        simulate_means(**options)


def test_rerun_estimates_only_absent_chunks(tmp_path, small_chunks):
    counts = []

    def record_call(y):
        counts.append(len(y))
        return estimate_mean(y)

    simulate = partial(simulate_means, {"mean": record_call}, grid={"mu": [0.0, 1.0]}, reps=90)
    expected = simulate().replicates()
    simulate(checkpoint_directory=tmp_path / "new")
    removed, damaged, *_ = (tmp_path / "new").iterdir()
    removed.unlink()
    damaged.write_bytes(b"PK\3\4")
    counts.clear()
    pd.testing.assert_frame_equal(
        simulate(checkpoint_directory=tmp_path / "new").replicates(), expected
    )
    assert counts.count(30) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 1},
        {"generate": partial(generate_gaussian, mu=0.1)},
        {"truth": {"mu": 1}},
        {"estimators": {"mean": lambda y: {"mu": np.median(y, axis=1)}}},
        {"estimators": {"mean": lambda y: {"mu": y.mean(1).clip(max=1.0)}}},
        {"estimators": {"mean": lambda y: {"mu": {"estimate": y.mean(1), "se": y.std(1)}}}},
    ],
)
def test_checkpoint_of_other_simulation_is_refused(tmp_path, options):
    simulate_means(reps=1000, checkpoint_directory=tmp_path)
    with pytest.raises(ValueError, match="belongs to another simulation"):
        simulate_means(reps=1000, checkpoint_directory=tmp_path, **options)


def test_checkpoint_of_format_version_1_resumes(tmp_path):
    shutil.copytree(Path(__file__).with_name("checkpoint_v1"), tmp_path, dirs_exist_ok=True)
    counts = []

    def record_call(y):
        counts.append(len(y))
        return {"mu": {"estimate": y.mean(1), "se": y.std(1)}}

    def generate(key, n):
        return jax.random.bits(key, (n,), jnp.uint8)

    options = {"generate": generate, "grid": {"n": [4]}}
    resumed = simulate_means({"mean": record_call}, checkpoint_directory=tmp_path, **options)
    assert max(counts) < 20
    assert resumed.table().equals(simulate_means({"mean": record_call}, **options).table())


def test_plot_draws_measure_with_monte_carlo_intervals():
    estimators = {"$_a": estimate_mean, "median": lambda y: {"mu": np.median(y, axis=1)}}
    result = simulate_means(estimators, grid={"n": [200, 4, 20], "mu": [0.0, 1.0]})
    ax = plot.simulation(result, "mse", "n", at={"mu": 1})
    rows = result.table().query("mu == 1 and estimator == 'median'").sort_values("n")
    line, _, (bars,) = ax.containers[1]
    assert_allclose(line.get_xydata(), rows[["n", "mse"]])
    assert_allclose(np.ptp(bars.get_segments(), axis=1)[:, 1], 2 * 1.96 * rows.mse_mcse)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(estimators)
    assert len(plot.simulation(result, "bias", "estimator").containers) == 6
    ax.figure.canvas.draw()
    for arguments, options in [
        (("coverage", "n"), {}),
        (("power", "n"), {}),
        (("bias", "size"), {}),
        (("bias", "n"), {"at": {"mu": 2}}),
    ]:
        with pytest.raises(ValueError, match=r"must be|none of"):
            plot.simulation(result, *arguments, **options)
    plt.close("all")


def test_study_has_table_and_plot():
    study = jaxml.study(jaxml.gaussian, {"mu": 0, "sigma": 2}, n=[5, 20], reps=50)
    rows = study.table().query("parameter == 'mu'")
    assert_allclose(rows.bias, study.estimates["mu"].mean(1))
    assert_allclose(rows.cramer_rao, 4 / rows.n)
    assert len(plot.simulation(study, "coverage", "n").containers) == 2
    plt.close("all")


@pytest.mark.parametrize(("se_factor", "level"), [(0.2, 0.95), (1, 0.5)])
def test_checkpoint_check_does_not_depend_on_location(tmp_path, se_factor, level):
    def simulate(se_factor, level):
        estimators = {"mean": lambda y: {"mu": {"estimate": y.mean(1), "se": se_factor * y.std(1)}}}
        simulate_means(estimators, grid={"mu": [1e5]}, level=level, checkpoint_directory=tmp_path)

    simulate(1, 0.95)
    with pytest.raises(ValueError, match="gives other results"):
        simulate(se_factor, level)


def test_labelled_truth_is_aligned_to_frame_of_estimates():
    estimators = {"frame": lambda y: {"coef": pd.DataFrame({"u": y[:, 0], "v": y[:, 1]})}}
    table = simulate_means(estimators, truth={"coef": pd.Series({"v": 5, "u": 0})}).table()
    assert table.set_index("parameter").truth.to_dict() == {"coef[u]": 0, "coef[v]": 5}


def test_plot_selects_cell_by_its_own_value():
    means = [np.zeros(6), np.ones(6)]
    result = simulate_means(grid={"n": [6], "mu": means}, truth={"mu": 0})
    ax = plot.simulation(result, "bias", "n", at={"mu": means[1]})
    assert ax.containers[0][0].get_ydata()[0] == result.table().bias[1]
    plt.close("all")
