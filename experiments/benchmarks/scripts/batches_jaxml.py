"""Fit four batches of logistic regressions, and print the mean estimates and standard errors."""

from batches import iter_batches

import jaxml

for X, y in iter_batches():
    fit = jaxml.fit_batch(jaxml.logistic, X, y)
    print(fit.params["coef"].mean(0), fit.se["coef"].mean(0))
