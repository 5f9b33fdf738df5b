"""`compare_optimizers`: several optimisers from one start, measured against one maximum."""

__lazy_modules__ = ["optax"]

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack, cast

import optax
from numpy.typing import ArrayLike

from jaxml.data import checks
from jaxml.estimation.fit import fit_without_warning
from jaxml.estimation.options import FitOptions
from jaxml.estimation.validation import ModelOrFunction, select_weights
from jaxml.results.fit import Fit
from jaxml.runtime.display import format_number, format_text_table
from jaxml.runtime.stopwatch import time_without_compilation
from jaxml.simulation.reference import (
    Reference,
    build_reference,
    compute_closed_form,
    compute_loglik_gap,
    compute_max_difference,
)
from jaxml.simulation.start import choose_start

if TYPE_CHECKING:
    from pandas import DataFrame

type Optimizers = Mapping[str, optax.GradientTransformation | None]

_COLUMN_FORMATTERS: dict[str, Any] = {
    "status": str,
    "n_steps": "{:,}".format,
    "seconds": functools.partial(format_number, digit_count=2),
    "loglik_gap": functools.partial(format_number, digit_count=3),
    "max_difference": functools.partial(format_number, digit_count=3),
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OptimizerComparison:
    """The result of `compare_optimizers`. Printing it shows its table.

    Attributes:
        fits: The `Fit` of each optimiser by name, with its trace.
        seconds: The elapsed time of each fit by name, without compilation.
        start: The initial values of every fit, with the structure of `Fit.params`.
        reference: The maximum that the fits are measured against. It has a `name`, such as
            "closed form", `params`, `loglik`, and a `fit` by Newton's method.
    """

    fits: dict[str, Fit]
    seconds: dict[str, float]
    start: Any
    reference: Reference

    def table(self) -> "DataFrame":
        """Tabulate the optimisers, with one row for each.

        Returns:
            A frame indexed by name, with the columns `status` (as text), `n_steps`, `seconds`,
            `loglik_gap` and `max_difference`. `loglik_gap` is the reference's log-likelihood minus
            the fit's, with any penalty or prior; it is NaN without a finite supremum.
            `max_difference` is the largest absolute difference of an entry of `Fit.point` from the
            reference; it is NaN unless every entry of the reference is finite.

        Raises:
            ImportError: If pandas is not installed.
        """
        pandas = checks.import_optional_dependency("pandas", "formula")
        index = pandas.Index(list(self.fits), name="optimizer", tupleize_cols=False)
        return pandas.DataFrame(list(map(self._compute_row, self.fits)), index)

    def __repr__(self) -> str:
        rows = [("", *_COLUMN_FORMATTERS)]
        for name in self.fits:
            row = self._compute_row(name)
            rows.append((str(name), *(_COLUMN_FORMATTERS[key](row[key]) for key in row)))
        title = f"{self.reference.fit.model.name}; reference: {self.reference.name}"
        return "\n".join([title, format_text_table(rows), *self._list_notes()])

    def _compute_row(self, name: str) -> dict[str, Any]:
        fit = self.fits[name]
        return {
            "status": str(fit.status),
            "n_steps": int(fit.n_steps),
            "seconds": self.seconds[name],
            "loglik_gap": compute_loglik_gap(self.reference, fit),
            "max_difference": compute_max_difference(self.reference, fit),
        }

    def _list_notes(self) -> list[str]:
        """Return what the table cannot show: divergence, and why the reference is not regular."""
        notes = [
            f"{name} diverged; its row describes the last iterate with a finite log-likelihood."
            for name, fit in self.fits.items()
            if fit._state.solution.has_diverged[0]
        ]
        newton_fit = self.reference.fit
        if not newton_fit.converged:
            notes.append(f"The reference fit is {newton_fit.status}: {newton_fit.message}")
        return notes


def compare_optimizers(
    model: ModelOrFunction,
    *data: Any,
    optimizers: Optimizers,
    weights: ArrayLike | None = None,
    sampling_weights: ArrayLike | None = None,
    **options: Unpack[FitOptions],
) -> OptimizerComparison:
    """Run each optimiser once from the same start, and measure it against the maximum.

    The start is that of `compare`. The reference is the closed form, unless the model has none for
    these data or an option changes the maximum. It is then the maximum that Newton's method reaches
    from the start, regardless of `max_steps` and `callback`. No `FitWarning` is emitted.

    >>> import jaxml, optax
    >>> optimizers = {"SGD": optax.sgd(1.0), "Newton": None}
    >>> result = jaxml.compare_optimizers(jaxml.bernoulli, [1, 1, 0, 1, 0], optimizers=optimizers)
    >>> result.table().status.tolist()
    ['CONVERGED', 'CONVERGED']

    Args:
        model: A `Model` or a function, as for `fit`.
        *data: The model's data, as for `fit`.
        optimizers: Optax optimisers by name. None stands for Newton's method.
        weights: The frequency of each row.
        sampling_weights: Sampling weights, in place of `weights`.
        **options: Options of `fit` for every optimiser, except `optimizer`, `starts` and `trace`.
            Newton's method ignores `batch_size`.

    Returns:
        An `OptimizerComparison` with `fits`, `seconds`, `start`, `reference` and `table()`.

    Raises:
        ValueError: If `optimizers` is not a non-empty dict of optimisers; if `optimizer`, `starts`
            or `trace=False` is given; if the model has random effects or an `l1` penalty; or if
            `fit` rejects the data or an option.
        TypeError: If an option is unknown.
    """
    _check_arguments(optimizers, options)
    weights = select_weights(weights, sampling_weights)

    def run_fit(fit_options: FitOptions) -> Fit:
        return fit_without_warning(model, data, weights, fit_options, sampling_weights is not None)

    closed_form = compute_closed_form(model, data, weights, options)
    start = choose_start(model, data, options.get("init"), closed_form)
    options = options | {"init": start.init, "trace": True}
    reference_options = _drop_options(options, "batch_size", "max_steps", "callback", "trace")
    if closed_form is not None:
        # The model's own start is computed from the data, so it is the safer one.
        reference_options = _drop_options(reference_options, "init")
    reference = build_reference(run_fit(reference_options), closed_form)

    optax_optimizers = [optimizer for optimizer in optimizers.values() if optimizer is not None]
    if optax_optimizers:
        # The first optax fit of a process imports modules, which would count against the first row.
        run_fit(options | {"optimizer": optax_optimizers[0], "max_steps": 0, "callback": None})

    fits = {}
    seconds = {}
    for name, optimizer in optimizers.items():
        fit_options = options | {"optimizer": optimizer}
        if optimizer is None:
            fit_options = _drop_options(fit_options, "batch_size")
        fits[name], seconds[name] = time_without_compilation(
            functools.partial(run_fit, fit_options)
        )
    return OptimizerComparison(fits, seconds, start.params, reference)


def _check_arguments(optimizers: Optimizers, options: FitOptions) -> None:
    """Check every optimiser before the first runs, since a run may take long."""
    if not isinstance(optimizers, Mapping) or not optimizers:
        raise ValueError(
            'optimizers must be a non-empty dict by name, such as {"Adam": optax.adam(0.05), '
            f'"Newton": None}}; not this {type(optimizers).__name__}'
        )
    for name, optimizer in optimizers.items():
        if optimizer is not None and not hasattr(optimizer, "update"):
            raise ValueError(
                f"optimizers[{name!r}] must be an optax optimiser, such as optax.adam(0.05), or "
                f"None for Newton's method; not {optimizer!r}"
            )
    if options.get("optimizer") is not None:
        raise ValueError("compare_optimizers does not take optimizer=; add it to optimizers=")
    if options.get("starts") is not None:
        raise ValueError("compare_optimizers runs from one start; pass init= instead of starts=")
    if not options.get("trace", True):
        raise ValueError("compare_optimizers always records traces; remove trace=False")


def _drop_options(options: FitOptions, *names: str) -> FitOptions:
    return cast(FitOptions, {name: value for name, value in options.items() if name not in names})
