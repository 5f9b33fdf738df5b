"""The fits that a plot compares, from a `Fit`, a dict of fits or an `OptimizerComparison`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxml.plot import inspection
from jaxml.plot.canvas import ArtistOptions
from jaxml.results.estimates import check_single_fit
from jaxml.results.fit import Fit
from jaxml.simulation.optimizers import OptimizerComparison
from jaxml.simulation.reference import Reference

type Fits = Fit | Mapping[str, Fit] | OptimizerComparison

_COLOUR_COUNT = 10
_LINE_STYLES = "-", "--", ":", "-."


class TracedFit(NamedTuple):
    """A fit with a trace. Its legend `label` and line `style` are the same in every plot."""

    fit: Fit
    label: str
    style: ArtistOptions


class FitSet(NamedTuple):
    """Fits of one likelihood.

    Attributes:
        traced_fits: The fits whose traces are drawn.
        best_fit: The fit through whose estimates a slice passes.
        reference: The maximum of an `OptimizerComparison`, or None for other arguments.
    """

    traced_fits: list[TracedFit]
    best_fit: Fit
    reference: Reference | None = None


def build_fit_set(fits: Fits) -> FitSet:
    """Raise ValueError unless `fits` are single fits of one likelihood, each with a trace."""
    if isinstance(fits, OptimizerComparison):
        return FitSet(_label_fits(fits.fits), fits.reference.fit, fits.reference)
    fits_by_name = {"": fits} if isinstance(fits, Fit) else fits
    if not (
        isinstance(fits_by_name, Mapping)
        and fits_by_name
        and all(isinstance(fit, Fit) for fit in fits_by_name.values())
    ):
        raise ValueError(
            "expected a Fit, a non-empty dict from labels to fits, or the result of "
            f"compare_optimizers; not this {type(fits).__name__}"
        )
    for name, fit in fits_by_name.items():
        check_single_fit(fit, "a plot")
        if fit.trace is None:
            subject = "fit" if isinstance(fits, Fit) else f"fits[{name!r}]"
            raise ValueError(f"the plot needs {subject}.trace, which is None; fit with trace=True")
    inspection.check_same_likelihood(list(fits_by_name.values()))
    return FitSet(_label_fits(fits_by_name), max(fits_by_name.values(), key=_rank_fit))


def _label_fits(fits_by_name: Mapping[str, Fit]) -> list[TracedFit]:
    return [
        TracedFit(fit, _format_label(name, fit), _choose_style(fit_index))
        for fit_index, (name, fit) in enumerate(fits_by_name.items())
    ]


def _format_label(name: str, fit: Fit) -> str:
    if fit.converged:
        return str(name)
    outcome = "diverged" if inspection.has_diverged(fit) else fit.status
    return f"{name} ({outcome})".lstrip()


def _choose_style(fit_index: int) -> ArtistOptions:
    cycle_index, colour_index = divmod(fit_index, _COLOUR_COUNT)
    return {"color": f"C{colour_index}", "ls": _LINE_STYLES[cycle_index % len(_LINE_STYLES)]}


def _rank_fit(fit: Fit) -> tuple[bool, float]:
    """A confirmed maximum ranks first, since only that has an estimate and standard errors."""
    return inspection.has_maximum(fit), np.nan_to_num(inspection.get_final_loglik(fit), nan=-np.inf)
