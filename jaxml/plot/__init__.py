"""Plots of likelihoods, fits, tests and simulation studies. They require the `plot` extra.

Each function draws on `ax`, or on a new figure if `ax` is None, and returns the axes. No function
modifies Matplotlib's `rcParams`.
"""

from jaxml.plot.confusion import confusion_matrix
from jaxml.plot.convergence import convergence
from jaxml.plot.diagnostics import density, qq
from jaxml.plot.likelihood import contour, likelihood_curve, profile, surface
from jaxml.plot.multiple_tests import pvalue_qq, volcano
from jaxml.plot.paths import path
from jaxml.plot.random_effects import caterpillar
from jaxml.plot.simulations import simulation
from jaxml.plot.studies import sampling_distribution
from jaxml.plot.survival_curves import survival

__all__ = [
    "caterpillar",
    "confusion_matrix",
    "contour",
    "convergence",
    "density",
    "likelihood_curve",
    "path",
    "profile",
    "pvalue_qq",
    "qq",
    "sampling_distribution",
    "simulation",
    "surface",
    "survival",
    "volcano",
]
