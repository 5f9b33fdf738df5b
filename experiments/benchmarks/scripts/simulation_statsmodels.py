"""The simulation of `simulation_jaxml.py` as a loop. The argument is the replicate count.

statsmodels has no Firth estimator, so that one is a few lines of NumPy.
"""

import itertools
import sys
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit
from statsmodels.discrete.discrete_model import Logit


def fit_mle(X, y):
    try:
        fit = Logit(y, X).fit(disp=False)
    except np.linalg.LinAlgError:
        return np.nan, np.nan
    return (fit.params[1], fit.bse[1]) if fit.mle_retvals["converged"] else (np.nan, np.nan)


def fit_firth(X, y):
    coef = np.zeros(X.shape[1])
    for _ in range(100):
        p = expit(X @ coef)
        weights = p * (1 - p)
        covariance = np.linalg.inv(X.T * weights @ X)
        leverages = weights * (X @ covariance * X).sum(1)
        step = covariance @ X.T @ (y - p + leverages * (0.5 - p))
        coef += step / max(1, np.abs(step).max() / 5)
        if np.abs(step).max() < 1e-6:
            break
    return coef[1], covariance[1, 1] ** 0.5


warnings.simplefilter("ignore")
rng = np.random.default_rng(0)
rows = []
for n, slope in itertools.product([20, 40, 80], [0.0, 0.5, 1.0, 2.0]):
    for _ in range(int(sys.argv[1])):
        X = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
        y = 1.0 * (rng.logistic(size=n) < X @ [0, slope, 0.5])
        for name, fit in (("mle", fit_mle), ("firth", fit_firth)):
            estimate, se = fit(X, y)
            rows.append((n, slope, name, estimate - slope, abs(estimate - slope) < 1.96 * se))
table = pd.DataFrame(rows, columns=["n", "slope", "estimator", "bias", "coverage"])
print(table.groupby(["n", "slope", "estimator"], sort=False).mean().to_string())
