"""Benchmark survival, count, ordinal and extreme-value models, post-fit reports and the lasso."""

from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import isolated_peers
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from headline import Rng, generate_logistic_data
from peer_process import IsolatedPeer
from peer_results import FitResult
from scipy import stats
from statsmodels.discrete.truncated_model import HurdleCountModel
from statsmodels.miscmodels.ordinal_model import OrderedModel
from wide import ROW_COUNTS, compare_with_peer, fit_jaxml

import jaxml


def run_survival(rng: Rng, scale: float) -> None:
    for row_count in ROW_COUNTS:
        _compare_survival(rng, int(row_count * scale))


def _compare_survival(rng: Rng, row_count: int) -> None:
    X = rng.normal(size=(row_count, 3))
    event_times = np.exp(X[:, 0] / 2) * rng.weibull(1.5, row_count)
    censoring_times = 2 * rng.weibull(1.5, row_count)
    covariates = pd.DataFrame(X, columns=list("abc"))
    observed_times = np.minimum(event_times, censoring_times)
    right_censored = covariates.assign(t=observed_times, event=event_times < censoring_times)
    left_truncated = right_censored.assign(entry=observed_times * rng.uniform(size=row_count) / 2)
    lower_bounds = 0.01 + np.floor(2 * event_times) / 2
    interval_censored = covariates.assign(low=lower_bounds).eval("high = low + 0.5")

    def fit_regression(model: jaxml.Model, frame: pd.DataFrame, **columns: Any) -> jaxml.Fit:
        """Regress the fourth column of `frame` on the three covariates."""
        return jaxml.fit_formula(model, f"{frame.columns[3]} ~ a + b + c", frame, **columns)

    def get_columns(frame: pd.DataFrame) -> isolated_peers.Columns:
        return {name: column.to_numpy() for name, column in frame.items()}

    def make_peer(fitter: str, method: str, frame: pd.DataFrame, **options: str) -> IsolatedPeer:
        prepare = isolated_peers.prepare_lifelines_fit
        return IsolatedPeer(prepare, fitter, method, get_columns(frame), options)

    weibull = jaxml.censored(jaxml.weibull)
    censored_mask = ~right_censored.event
    duration_options = {"duration_col": "t", "event_col": "event"}
    interval_options = {"lower_bound_col": "low", "upper_bound_col": "high"}
    fit = fit_regression(weibull, right_censored, censored=censored_mask)
    for title, run_jaxml, peer in [
        (
            "log-logistic",
            lambda: (
                fit_regression(
                    jaxml.censored(jaxml.loglogistic), right_censored, censored=censored_mask
                ).loglik
            ),
            make_peer("LogLogisticAFTFitter", "fit", right_censored, **duration_options),
        ),
        (
            "delayed entry",
            lambda: (
                fit_regression(
                    jaxml.delayed_entry(weibull),
                    left_truncated,
                    censored=censored_mask,
                    entry="entry",
                ).loglik
            ),
            make_peer(
                "WeibullAFTFitter", "fit", left_truncated, **duration_options, entry_col="entry"
            ),
        ),
        (
            "interval censoring",
            lambda: (
                fit_regression(
                    jaxml.censored(jaxml.weibull, "interval"), interval_censored, upper="high"
                ).loglik
            ),
            make_peer(
                "WeibullAFTFitter", "fit_interval_censoring", interval_censored, **interval_options
            ),
        ),
        (
            "medians",
            lambda: fit.quantile(0.5, right_censored).se,
            IsolatedPeer(isolated_peers.prepare_lifelines_medians, get_columns(right_censored)),
        ),
        (
            "survival curves",
            lambda: fit.survival([1, 2], right_censored).se,
            IsolatedPeer(
                isolated_peers.prepare_lifelines_survival, get_columns(right_censored), [1, 2]
            ),
        ),
    ]:
        compare_with_peer(f"{title}, {row_count:,}", run_jaxml, "lifelines", peer)


def run_families(rng: Rng, scale: float) -> None:
    for row_count in ROW_COUNTS:
        _compare_families(rng, int(row_count * scale))


def _compare_families(rng: Rng, row_count: int) -> None:
    X = rng.normal(size=(row_count, 3))
    design = sm.add_constant(X)
    ratings = np.digitize(X[:, 0] + rng.logistic(size=row_count), [-1, 0, 1])
    counts = rng.poisson(np.exp(1 + X[:, 0] / 2)) * (rng.uniform(size=row_count) < 0.7)
    maxima = stats.genextreme.rvs(-0.1, size=row_count, random_state=rng)
    excesses = rng.pareto(5, row_count)

    def fit_statsmodels(create_model: Callable[[], Any], **options: Any) -> float:
        result = create_model().fit(disp=0, maxiter=200, **options)
        _ = result.bse
        return result.llf / row_count

    def fit_scipy(family: Any, y: np.ndarray, **fixed_params: float) -> float:
        return family.logpdf(y, *family.fit(y, **fixed_params)).mean()

    zero_inflated = jaxml.regression(jaxml.zero_inflated(jaxml.poisson))
    hurdle = jaxml.regression(jaxml.regression(jaxml.hurdle(jaxml.poisson)), "zero", "cloglog")
    for title, run_jaxml, peer_name, peer in [
        (
            "zero-inflated Poisson",
            partial(fit_jaxml, zero_inflated, X, counts),
            "statsmodels",
            partial(fit_statsmodels, partial(sm.ZeroInflatedPoisson, counts, design)),
        ),
        (
            "hurdle Poisson",
            partial(fit_jaxml, hurdle, X, X, counts),
            "statsmodels",
            partial(fit_statsmodels, partial(HurdleCountModel, counts, design)),
        ),
        (
            "ordinal",
            partial(fit_jaxml, jaxml.ordinal(), X, ratings),
            "statsmodels",
            partial(
                fit_statsmodels, partial(OrderedModel, ratings, X, distr="logit"), method="bfgs"
            ),
        ),
        (
            "GEV",
            partial(fit_jaxml, jaxml.gev, maxima),
            "scipy.stats",
            partial(fit_scipy, stats.genextreme, maxima),
        ),
        (
            "generalised Pareto",
            partial(fit_jaxml, jaxml.generalized_pareto, excesses),
            "scipy.stats",
            partial(fit_scipy, stats.genpareto, excesses, floc=0),
        ),
    ]:
        compare_with_peer(f"{title}, {row_count:,}", run_jaxml, peer_name, peer)


def run_reports(rng: Rng, scale: float) -> None:
    for row_count in ROW_COUNTS:
        _compare_reports(rng, int(row_count * scale))


def _compare_reports(rng: Rng, row_count: int) -> None:
    X, y = generate_logistic_data(rng, row_count, 3)
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y, g=rng.choice(list("pqr"), row_count))
    terms = ["g", "a", "b", "c"]
    fit = jaxml.fit_formula(jaxml.logistic, "y ~ g + a + b + c", frame)
    peer_fit = smf.logit("y ~ g + a + b + c", frame).fit(disp=0)

    def compute_peer_lr_statistics() -> list[float]:
        design = peer_fit.model.exog
        column_indices = dict(zip(terms, ([1, 2], 3, 4, 5), strict=True))
        restricted_fits = (
            sm.Logit(y, np.delete(design, column_indices[term], 1)).fit(disp=0) for term in terms
        )
        return [2 * (peer_fit.llf - restricted_fit.llf) for restricted_fit in restricted_fits]

    def compute_peer_residuals(attribute_name: str) -> np.ndarray:
        # statsmodels caches residuals. Clear the cache so that every call computes them.
        peer_fit._results._cache.clear()
        return getattr(peer_fit._results, attribute_name)

    def compute_peer_odds_ratio() -> np.ndarray:
        table = pd.concat([np.exp(peer_fit.params), np.exp(peer_fit.conf_int())], axis=1)
        return table[0].iloc[-1, 0]

    for title, run_jaxml, peer in [
        (
            "effects",
            lambda: fit.effects().se["c"],
            lambda: peer_fit.get_margeff(dummy=True).margeff_se[-1],
        ),
        ("term_tests", lambda: jaxml.term_tests(fit).statistic[terms], compute_peer_lr_statistics),
        ("table(exp=True)", lambda: fit.table(exp=True).estimate.iloc[-1], compute_peer_odds_ratio),
        *(
            (
                f"{kind} residuals",
                partial(fit.residuals, kind),
                partial(compute_peer_residuals, attribute_name),
            )
            for kind, attribute_name in (("pearson", "resid_pearson"), ("deviance", "resid_dev"))
        ),
    ]:
        compare_with_peer(f"{title}, {row_count:,}", run_jaxml, "statsmodels", peer)


def run_lasso(rng: Rng, scale: float) -> None:
    for correlation in (0, 0.3):
        _compare_lasso(rng, int(5000 * scale), correlation)


def _compare_lasso(rng: Rng, row_count: int, correlation: float) -> None:
    X = generate_logistic_data(rng, row_count, 400, correlation=correlation)[0]
    y = 1.0 * (rng.logistic(size=len(X)) < X[:, :20] @ rng.normal(0, 0.5, 20))
    strengths = np.abs((y - y.mean()) @ X).max() * np.geomspace(1, 0.01, 50)

    def fit_jaxml_path() -> FitResult:
        return jaxml.fit_path(jaxml.logistic, X, y, strengths=strengths).params["coef"], None

    title = f"A logistic lasso path, {len(X):,} x 400, 50 strengths, correlation {correlation}"
    implementations = {
        "jaxml": fit_jaxml_path,
        "skglm": IsolatedPeer(isolated_peers.prepare_skglm_path, X, y, strengths),
        "glum": IsolatedPeer(isolated_peers.prepare_glum_path, X, y, strengths),
    }
    harness.compare_implementations(title, implementations, tolerance=1e-4)


WORKLOADS = {
    "survival": run_survival,
    "families": run_families,
    "reports": run_reports,
    "lasso": run_lasso,
}

if __name__ == "__main__":
    harness.run_workloads(__doc__, WORKLOADS)
