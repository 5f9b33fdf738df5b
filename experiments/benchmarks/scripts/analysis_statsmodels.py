"""Run the analyses of `analysis_jaxml.py` with statsmodels."""

import statsmodels.formula.api as smf
from analyses import ANALYSES
from scipy import stats

models = [getattr(smf, kind)(formula, frame) for kind, formula, frame in ANALYSES]
fits = [model.fit(disp=0) for model in models]
for fit in fits:
    print(fit.summary())
print(stats.chi2.sf(2 * (fits[1].llf - fits[0].llf), fits[1].df_model - fits[0].df_model))
print(models[6].fit(disp=0, cov_type="HC0").bse)
print(fits[1].predict(ANALYSES[1][2][:5]))
