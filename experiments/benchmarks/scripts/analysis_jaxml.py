"""Fit eight formulas to real data.

Print their summaries, a likelihood-ratio test, robust standard errors and predictions.
"""

from analyses import ANALYSES

import jaxml

MODELS = {
    "logit": jaxml.logistic,
    "probit": jaxml.probit,
    "ols": jaxml.linear,
    "poisson": jaxml.poisson,
    "negativebinomial": jaxml.negative_binomial,
}

fits = [jaxml.fit_formula(MODELS[kind], formula, frame) for kind, formula, frame in ANALYSES]
for fit in fits:
    print(fit)
print(jaxml.lr_test(fits[0], fits[1]).pvalue)
print(fits[6].robust().se)
print(fits[1].predict(ANALYSES[1][2][:5]))
