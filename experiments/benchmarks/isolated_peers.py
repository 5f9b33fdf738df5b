"""The peers that cannot be installed with the latest Python, NumPy and pandas.

Each `prepare_*` function runs in the worker process of `peer_process.py`, imports its peer, and
returns the function to time.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from peer_results import FitResult, add_intercept, compute_logistic_se

Columns = Mapping[str, np.ndarray]


def prepare_glum(X: np.ndarray, y: np.ndarray) -> Callable[[], FitResult]:
    from glum import GeneralizedLinearRegressor

    def fit_model() -> FitResult:
        result = GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=1e-7).fit(X, y)
        coef = np.r_[result.intercept_, result.coef_]
        return coef, compute_logistic_se(X, coef)

    return fit_model


def prepare_glum_path(
    X: np.ndarray, y: np.ndarray, strengths: np.ndarray
) -> Callable[[], FitResult]:
    from glum import GeneralizedLinearRegressor

    def fit_path() -> FitResult:
        options = {"alpha_search": True, "alpha": list(strengths / len(y)), "gradient_tol": 1e-6}
        model = GeneralizedLinearRegressor(family="binomial", l1_ratio=1, **options).fit(X, y)
        return model.coef_path_, None

    return fit_path


def prepare_skglm_path(
    X: np.ndarray, y: np.ndarray, strengths: np.ndarray
) -> Callable[[], FitResult]:
    from skglm import SparseLogisticRegression

    def fit_path() -> FitResult:
        model = SparseLogisticRegression(warm_start=True, tol=1e-6)
        X_fortran = np.asfortranarray(X)
        path = []
        for strength in strengths:
            model.alpha = strength / len(y)
            path.append(model.fit(X_fortran, y).coef_[0].copy())
        return np.array(path), None

    return fit_path


def prepare_iminuit_mixture(y: np.ndarray, initial_values: list[float]) -> Callable[[], FitResult]:
    import numba
    from iminuit import Minuit

    @numba.njit(fastmath=True)
    def compute_loss(
        y: np.ndarray, w: float, mu1: float, s1: float, mu2: float, s2: float
    ) -> float:
        loss = 0.0
        for value in y:
            weighted_density1 = w / s1 * math.exp(-0.5 * ((value - mu1) / s1) ** 2)
            weighted_density2 = (1 - w) / s2 * math.exp(-0.5 * ((value - mu2) / s2) ** 2)
            loss -= math.log(weighted_density1 + weighted_density2)
        return loss

    def fit_model() -> FitResult:
        minuit = Minuit(
            lambda w, mu1, s1, mu2, s2: compute_loss(y, w, mu1, s1, mu2, s2), *initial_values
        )
        minuit.errordef = Minuit.LIKELIHOOD
        minuit.limits = [(0, 1), None, (0, None), None, (0, None)]
        minuit.migrad().hesse()
        return np.array(minuit.values), np.array(minuit.errors)

    return fit_model


def prepare_pydeseq2(
    X: np.ndarray, counts: np.ndarray, log_depths: np.ndarray
) -> Callable[[], FitResult]:
    """Return a function that estimates the coefficients of each gene, which is a row of `counts`.

    It runs pydeseq2's stages on every core: means, dispersions, coefficients and a Wald test. It
    omits the Cox-Reid adjustment, the shrinkage and the floor on the means, so that the estimates
    are those of maximum likelihood. The standard error is timed but not returned, because it uses
    the expected information.
    """
    from pydeseq2.default_inference import DefaultInference

    inference = DefaultInference()
    design = add_intercept(X)
    coef_count = design.shape[1]

    def fit_genes() -> FitResult:
        expressed_mask = counts.any(1)
        data = {"counts": counts[expressed_mask].T, "design_matrix": design}
        options = {"size_factors": np.exp(log_depths), "min_mu": 1e-8, "beta_tol": 1e-8}
        # From pydeseq2's moment estimates, 8% of the regular genes stall at `min_disp`.
        initial_dispersions = np.full(expressed_mask.sum(), 0.1)
        _, means, *_ = inference.irls(**data, disp=initial_dispersions, **options)
        dispersions, _ = inference.alpha_mle(
            **data,
            mu=means,
            alpha_hat=initial_dispersions,
            min_disp=1e-8,
            max_disp=100,
            cr_reg=False,
        )
        coef, means, *_ = inference.irls(**data, disp=dispersions, **options)
        identity = np.eye(coef_count)
        inference.wald_test(design, dispersions, coef, means, 1e-6 * identity, identity[-1], 0.0)
        estimates = np.full((len(counts), coef_count), np.nan)
        estimates[expressed_mask] = coef
        return estimates, None

    return fit_genes


def prepare_lifelines_fit(
    fitter_name: str, method_name: str, columns: Columns, options: Mapping[str, str]
) -> Callable[[], float]:
    """Return a function that fits the model and returns its log-likelihood."""
    import lifelines
    import pandas as pd

    frame = pd.DataFrame(columns)
    fitter_class = getattr(lifelines, fitter_name)
    return lambda: getattr(fitter_class(), method_name)(frame, **options).log_likelihood_


def prepare_lifelines_medians(columns: Columns) -> Callable[[], np.ndarray]:
    """Return a function that computes the standard error of each row's median survival time."""
    fitter, frame = _fit_weibull(columns)

    def compute_standard_errors() -> np.ndarray:
        standard_errors = _compute_log_hazard_se(fitter, frame, np.log(np.log([2])))[:, 0]
        shape = np.exp(fitter.params_.iloc[-1])
        return fitter.predict_median(frame).to_numpy() * standard_errors / shape

    return compute_standard_errors


def prepare_lifelines_survival(columns: Columns, times: list[float]) -> Callable[[], np.ndarray]:
    """Return a function that computes the standard error of each row's survival at `times`."""
    fitter, frame = _fit_weibull(columns)

    def compute_standard_errors() -> np.ndarray:
        hazards = fitter.predict_cumulative_hazard(frame, times=times).to_numpy().T
        return np.exp(-hazards) * hazards * _compute_log_hazard_se(fitter, frame, np.log(hazards))

    return compute_standard_errors


def _fit_weibull(columns: Columns) -> tuple[Any, Any]:
    import lifelines
    import pandas as pd

    frame = pd.DataFrame(columns)
    return lifelines.WeibullAFTFitter().fit(frame, "t", "event"), frame


def _compute_log_hazard_se(fitter: Any, frame: Any, log_hazards: np.ndarray) -> np.ndarray:
    """Return delta-method standard errors of a Weibull's log cumulative hazard: (rows, times)."""
    # lifelines orders the intercept after the covariates.
    design = np.c_[frame[list("abc")].to_numpy(), np.ones(len(frame))]
    gradients = -np.exp(fitter.params_.iloc[-1]) * design
    covariance = fitter.variance_matrix_.to_numpy()
    scale_variances = np.vecdot(gradients @ covariance[:-1, :-1], gradients)[:, None]
    cross_terms = (gradients @ covariance[:-1, -1])[:, None]
    shape_variance = covariance[-1, -1]
    return np.sqrt(scale_variances + log_hazards * (2 * cross_terms + log_hazards * shape_variance))
