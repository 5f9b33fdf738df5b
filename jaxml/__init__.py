"""Maximum likelihood in JAX, with a convergence status you can trust."""

# A script uses few of these. Python 3.15 imports each when one of its names is first read.
__lazy_modules__ = [
    "jaxml.estimation.path",
    "jaxml.estimation.solve",
    "jaxml.formula.fit",
    "jaxml.hypotheses.statistics",
    "jaxml.hypotheses.term_tests",
    "jaxml.mixed.result",
    "jaxml.mixed.varying",
    "jaxml.models.combinators.censored",
    "jaxml.models.combinators.delayed_entry",
    "jaxml.models.combinators.mixture",
    "jaxml.models.combinators.ordinal",
    "jaxml.models.combinators.regression",
    "jaxml.models.combinators.truncated",
    "jaxml.models.combinators.zeros",
    "jaxml.models.distributions",
    "jaxml.models.families.bernoulli",
    "jaxml.models.families.beta",
    "jaxml.models.families.binomial",
    "jaxml.models.families.categorical",
    "jaxml.models.families.exponential",
    "jaxml.models.families.gamma",
    "jaxml.models.families.gaussian",
    "jaxml.models.families.generalized_pareto",
    "jaxml.models.families.gev",
    "jaxml.models.families.laplace",
    "jaxml.models.families.loglogistic",
    "jaxml.models.families.lognormal",
    "jaxml.models.families.multivariate_gaussian",
    "jaxml.models.families.negative_binomial",
    "jaxml.models.families.poisson",
    "jaxml.models.families.student_t",
    "jaxml.models.families.weibull",
    "jaxml.penalties.elastic_net",
    "jaxml.penalties.firth",
    "jaxml.results.concatenation",
    "jaxml.results.derived",
    "jaxml.results.intervals",
    "jaxml.simulation.compare",
    "jaxml.simulation.optimizers",
    "jaxml.simulation.results",
    "jaxml.simulation.run",
    "jaxml.simulation.study",
    "jaxml.solvers.whitened",
    "jaxml.storage.files",
]

import importlib
import os
from types import ModuleType

import jax

# Imported first, to record the state of the source files before any other is read.
from jaxml.runtime import source_digest as _source_digest  # noqa: F401

# A scope around each call would round a caller's traced arguments, so the flag is global.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from jaxml.data.columns import Column, Kind
from jaxml.estimation.fit import fit, fit_batch, fit_groups
from jaxml.estimation.path import PathFit, fit_path
from jaxml.estimation.solve import SolveResult, solve
from jaxml.formula.fit import fit_formula
from jaxml.hypotheses.statistics import ChiSquared, aic_table, lr_test, score_test, wald_test
from jaxml.hypotheses.term_tests import term_tests
from jaxml.mixed.result import MixedFit
from jaxml.mixed.varying import varying
from jaxml.models.combinators.censored import censored
from jaxml.models.combinators.delayed_entry import delayed_entry
from jaxml.models.combinators.mixture import mixture
from jaxml.models.combinators.ordinal import ordinal
from jaxml.models.combinators.regression import linear, logistic, probit, regression, softmax
from jaxml.models.combinators.truncated import truncated
from jaxml.models.combinators.zeros import hurdle, zero_inflated
from jaxml.models.distributions import wrap_distribution
from jaxml.models.families.bernoulli import bernoulli
from jaxml.models.families.beta import beta
from jaxml.models.families.binomial import binomial
from jaxml.models.families.categorical import categorical
from jaxml.models.families.exponential import exponential
from jaxml.models.families.gamma import gamma
from jaxml.models.families.gaussian import gaussian
from jaxml.models.families.generalized_pareto import generalized_pareto
from jaxml.models.families.gev import gev
from jaxml.models.families.laplace import laplace
from jaxml.models.families.loglogistic import loglogistic
from jaxml.models.families.lognormal import lognormal
from jaxml.models.families.multivariate_gaussian import multivariate_gaussian
from jaxml.models.families.negative_binomial import negative_binomial
from jaxml.models.families.poisson import poisson
from jaxml.models.families.student_t import student_t
from jaxml.models.families.weibull import weibull
from jaxml.models.model import Model, Support
from jaxml.naive_bayes import naive_bayes
from jaxml.parameters.constraints import (
    Parameter,
    covariance,
    ordered,
    positive,
    simplex,
    unit,
)
from jaxml.parameters.limits import interval
from jaxml.penalties.base import Penalty
from jaxml.penalties.elastic_net import l1, l2
from jaxml.penalties.firth import firth
from jaxml.results.concatenation import concatenate_fits
from jaxml.results.derived import Derived
from jaxml.results.estimates import Trace
from jaxml.results.fit import Fit
from jaxml.results.intervals import Bootstrap
from jaxml.simulation.compare import Comparison, compare
from jaxml.simulation.optimizers import OptimizerComparison, compare_optimizers
from jaxml.simulation.results import Simulation
from jaxml.simulation.run import run_simulation
from jaxml.simulation.study import Study, sample_size, study
from jaxml.solvers.whitened import whitened
from jaxml.status import FitWarning, Status
from jaxml.storage.files import load_fit, save_fit

__version__ = "0.2.0"

__all__ = [
    "Bootstrap",
    "ChiSquared",
    "Column",
    "Comparison",
    "Derived",
    "Fit",
    "FitWarning",
    "Kind",
    "MixedFit",
    "Model",
    "OptimizerComparison",
    "Parameter",
    "PathFit",
    "Penalty",
    "Simulation",
    "SolveResult",
    "Status",
    "Study",
    "Support",
    "Trace",
    "aic_table",
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "censored",
    "compare",
    "compare_optimizers",
    "concatenate_fits",
    "covariance",
    "delayed_entry",
    "exponential",
    "firth",
    "fit",
    "fit_batch",
    "fit_formula",
    "fit_groups",
    "fit_path",
    "gamma",
    "gaussian",
    "generalized_pareto",
    "gev",
    "hurdle",
    "interval",
    "l1",
    "l2",
    "laplace",
    "linear",
    "load_fit",
    "logistic",
    "loglogistic",
    "lognormal",
    "lr_test",
    "mixture",
    "multivariate_gaussian",
    "naive_bayes",
    "negative_binomial",
    "ordered",
    "ordinal",
    "poisson",
    "positive",
    "probit",
    "regression",
    "run_simulation",
    "sample_size",
    "save_fit",
    "score_test",
    "simplex",
    "softmax",
    "solve",
    "student_t",
    "study",
    "term_tests",
    "truncated",
    "unit",
    "varying",
    "wald_test",
    "weibull",
    "whitened",
    "wrap_distribution",
    "zero_inflated",
]


def __getattr__(name: str) -> ModuleType:
    """These modules load on first use, since some need SciPy or an extra."""
    if name in ("metrics", "plot", "probability", "sklearn", "special", "text"):
        return importlib.import_module(f"jaxml.{name}")
    raise AttributeError(f"module 'jaxml' has no attribute {name!r}")
