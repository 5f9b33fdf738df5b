"""Benchmark families, regressions, inference, studies and metrics on small and large data."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from headline import Rng, generate_logistic_data
from scipy import optimize, special, stats
from sklearn import linear_model, metrics

import jaxml

ROW_COUNTS = (200, 200_000)


def compare_with_peer(
    title: str, run_jaxml: Callable[[], Any], peer_name: str, peer: harness.Implementation
) -> None:
    """Time `run_jaxml` and `peer`, and print one line with both times and their ratio.

    Both return numbers, which must agree to a relative and absolute tolerance of 1e-3. `run_jaxml`
    returns None to skip that check if the results are random.
    """
    with warnings.catch_warnings(action="ignore"):
        jaxml_timing = harness.time_implementation(run_jaxml, budget_seconds=0.3)
        line = f"{title:<42}{1e3 * jaxml_timing.warm_seconds:10.2f} ms"
        try:
            peer_timing = harness.time_implementation(peer, budget_seconds=0.3)
        except ModuleNotFoundError as error:
            print(f"{line}  {peer_name} skipped: no {error.name}")
            return
    is_match = jaxml_timing.result is None or np.allclose(
        jaxml_timing.result, peer_timing.result, rtol=1e-3, atol=1e-3
    )
    speedup = peer_timing.warm_seconds / jaxml_timing.warm_seconds
    line += f"{1e3 * peer_timing.warm_seconds:10.2f} ms{speedup:8.2f}x  {peer_name}"
    if not is_match:
        line += " DISAGREES"
    print(line, flush=True)


def fit_jaxml(model: jaxml.Model, *data: Any) -> float:
    """Fit `model`, compute its standard errors, and return the mean log-likelihood per row."""
    fit = jaxml.fit(model, *data)
    _ = fit.se
    return fit.loglik / fit.nobs


def run_families(rng: Rng, scale: float) -> None:
    """Compare with SciPy, which computes no standard errors and uses any closed form."""
    cases = [
        (jaxml.gaussian, stats.norm(3, 2), {}),
        (jaxml.lognormal, stats.lognorm(0.5), {"floc": 0}),
        (jaxml.exponential, stats.expon(), {"floc": 0}),
        (jaxml.laplace, stats.laplace(), {}),
        (jaxml.gamma, stats.gamma(2.5), {"floc": 0}),
        (jaxml.weibull, stats.weibull_min(1.5), {"floc": 0}),
        (jaxml.beta, stats.beta(2, 5), {"floc": 0, "fscale": 1}),
        (jaxml.student_t, stats.t(4), {}),
    ]

    def fit_scipy(family: Any, y: np.ndarray, fixed_params: dict[str, float]) -> float:
        return family.logpdf(y, *family.fit(y, **fixed_params)).mean()

    for model, distribution, fixed_params in cases:
        for row_count in ROW_COUNTS:
            y = distribution.rvs(int(row_count * scale), random_state=rng)
            peer = partial(fit_scipy, distribution.dist, y, fixed_params)
            compare_with_peer(
                f"{model.name}, {len(y):,}", partial(fit_jaxml, model, y), "scipy.stats", peer
            )
    for row_count in ROW_COUNTS:
        event_times, censoring_times = rng.weibull(1.5, (2, int(row_count * scale)))
        data = (np.minimum(event_times, censoring_times), censoring_times < event_times)
        scipy_data = stats.CensoredData.right_censored(*data)
        compare_with_peer(
            f"censored weibull, {len(event_times):,}",
            lambda data=data: jaxml.fit(jaxml.censored(jaxml.weibull), *data).params["shape"],
            "scipy.stats",
            lambda scipy_data=scipy_data: stats.weibull_min.fit(scipy_data, floc=0)[0],
        )


def run_regressions(rng: Rng, scale: float) -> None:
    def fit_statsmodels(model_class: type, X: np.ndarray, y: np.ndarray) -> float:
        options = {} if model_class is sm.OLS else {"disp": 0}
        result = model_class(y, np.c_[np.ones(len(y)), X]).fit(**options)
        _ = result.bse
        return result.llf / len(y)

    for row_count in ROW_COUNTS:
        X, binary_labels = generate_logistic_data(rng, int(row_count * scale), 8)
        mean = np.exp(1 + 0.4 * X[:, 0])
        class_labels = (X[:, :4] + rng.gumbel(size=(len(X), 4))).argmax(1)
        for model, model_class, y in [
            (jaxml.linear, sm.OLS, X[:, 0] + rng.normal(size=len(X))),
            (jaxml.probit, sm.Probit, binary_labels),
            (jaxml.softmax, sm.MNLogit, class_labels),
            (jaxml.regression(jaxml.poisson), sm.Poisson, rng.poisson(mean)),
            (
                jaxml.regression(jaxml.negative_binomial),
                sm.NegativeBinomial,
                rng.poisson(mean * rng.gamma(2, 0.5, len(X))),
            ),
        ]:
            peer = partial(fit_statsmodels, model_class, X, y)
            compare_with_peer(
                f"{model.name[:30]}, {len(X):,}",
                partial(fit_jaxml, model, X, y),
                "statsmodels",
                peer,
            )


def run_analysis(rng: Rng, scale: float) -> None:
    for row_count in ROW_COUNTS:
        _compare_analysis(rng, int(row_count * scale))


def _compare_analysis(rng: Rng, row_count: int) -> None:
    X, y = generate_logistic_data(rng, row_count, 4)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y, g=rng.choice(list("pqr"), row_count))
    formula = "y ~ a + b + c + d + g"
    design = np.c_[np.ones(row_count), X]
    fit = jaxml.fit(jaxml.logistic, X, y)
    peer_model = sm.Logit(y, design)
    peer_fit = peer_model.fit(disp=0)
    classifier = linear_model.LogisticRegression(alpha=0, tol=1e-8).fit(X, y)

    def compute_peer_profile_interval() -> list[float]:
        def compute_excess_deviance(intercept: float) -> float:
            restricted_model = sm.Logit(y, X, offset=np.full(row_count, intercept))
            restricted_fit = restricted_model.fit(peer_fit.params[1:], disp=0)
            return 2 * (peer_fit.llf - restricted_fit.llf) - special.chdtri(1, 0.05)

        bracket_ends = peer_fit.params[0] + 3 * peer_fit.bse[0] * np.array([-1, 1])
        return [
            optimize.brentq(compute_excess_deviance, peer_fit.params[0], end, xtol=1e-7)
            for end in bracket_ends
        ]

    def compute_peer_robust_se() -> np.ndarray:
        covariance = sm.stats.sandwich_covariance.cov_white_simple(peer_fit, False)
        return np.diag(covariance)[1:] ** 0.5

    resample_count = 1000 if row_count < 10_000 else 10

    def run_jaxml_bootstrap() -> None:
        fit.bootstrap(resample_count)

    def run_peer_bootstrap() -> None:
        for row_indices in rng.integers(row_count, size=(resample_count, row_count)):
            sm.Logit(y[row_indices], design[row_indices]).fit(peer_fit.params, disp=0)

    for title, run_jaxml, peer_name, peer in [
        (
            "fit_formula",
            lambda: jaxml.fit_formula(jaxml.logistic, formula, frame).se["a"],
            "statsmodels",
            lambda: smf.logit(formula, frame).fit(disp=0).bse["a"],
        ),
        (
            "predict",
            lambda: fit.predict(X),
            "scikit-learn",
            lambda: classifier.predict_proba(X)[:, 1],
        ),
        (
            "predict_interval",
            lambda: fit.predict_interval(X)[0],
            "statsmodels",
            lambda: peer_fit.get_prediction(design).conf_int()[:, 0],
        ),
        (
            "robust",
            lambda: fit.robust().se["coef"],
            "statsmodels",
            compute_peer_robust_se,
        ),
        (
            "profile interval",
            lambda: fit.confint(method="profile", names="intercept")["intercept"],
            "statsmodels and brentq",
            compute_peer_profile_interval,
        ),
        (
            f"bootstrap of {resample_count:,}",
            run_jaxml_bootstrap,
            "statsmodels loop",
            run_peer_bootstrap,
        ),
    ]:
        compare_with_peer(f"{title}, {row_count:,}", run_jaxml, peer_name, peer)


def run_studies(rng: Rng, scale: float) -> None:
    base_replicate_count = int(1000 * scale)
    weibull_replicate_count = base_replicate_count // 10
    bernoulli_replicate_count = 100 * base_replicate_count

    def run_jaxml_study(
        model: jaxml.Model, true_params: dict[str, float], row_count: int, replicate_count: int
    ) -> None:
        jaxml.study(model, true_params, n=row_count, reps=replicate_count)

    def run_scipy_weibull_study() -> None:
        for y in rng.weibull(1.5, (weibull_replicate_count, 50)):
            stats.weibull_min.fit(y, floc=0)

    def run_numpy_bernoulli_study() -> None:
        rng.binomial(1, 0.6, (bernoulli_replicate_count, 5)).mean(1).var()

    compare_with_peer(
        f"study: {weibull_replicate_count:,} Weibulls of 50",
        partial(
            run_jaxml_study,
            jaxml.weibull,
            {"shape": 1.5, "scale": 1.0},
            50,
            weibull_replicate_count,
        ),
        "scipy.stats loop",
        run_scipy_weibull_study,
    )
    compare_with_peer(
        f"study: {bernoulli_replicate_count:,} coins of 5",
        partial(run_jaxml_study, jaxml.bernoulli, {"p": 0.6}, 5, bernoulli_replicate_count),
        "NumPy closed form",
        run_numpy_bernoulli_study,
    )


def run_metrics(rng: Rng, scale: float) -> None:
    for row_count in (200, int(1_000_000 * scale)):
        y_true, y_pred = rng.integers(5, size=(2, row_count))
        class_names = np.array(list("abcde"))
        probabilities = rng.uniform(size=row_count)
        for title, jaxml_metric, peer_metric, data in [
            ("accuracy", jaxml.metrics.accuracy, metrics.accuracy_score, (y_true, y_pred)),
            (
                "confusion_matrix",
                jaxml.metrics.confusion_matrix,
                metrics.confusion_matrix,
                (y_true, y_pred),
            ),
            (
                "f1 of strings",
                jaxml.metrics.f1,
                partial(metrics.f1_score, average="macro"),
                (class_names[y_true], class_names[y_pred]),
            ),
            ("roc_auc", jaxml.metrics.roc_auc, metrics.roc_auc_score, (y_true > 2, probabilities)),
            ("log_loss", jaxml.metrics.log_loss, metrics.log_loss, (y_true > 2, probabilities)),
        ]:
            compare_with_peer(
                f"{title}, {row_count:,}",
                partial(jaxml_metric, *data),
                "scikit-learn",
                partial(peer_metric, *data),
            )


WORKLOADS = {
    "families": run_families,
    "regressions": run_regressions,
    "analysis": run_analysis,
    "studies": run_studies,
    "scores": run_metrics,
}

if __name__ == "__main__":
    harness.run_workloads(__doc__, WORKLOADS)
