"""`Status`, the result of diagnosing a fit, and `FitWarning`."""

import os
import warnings
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

_PACKAGE_PREFIX = f"{Path(__file__).parent}{os.sep}"


class Status(IntEnum):
    """The outcome of a fit. `Fit.message` gives the details.

    Attributes:
        CONVERGED: The estimate is a finite, strict local maximum. No other status implies that.
        BOUNDARY: The supremum is at the boundary of a parameter's range, such as sigma = 0.
        SEPARATED: A regression has no finite maximum, because some coefficients diverge.
        NOT_IDENTIFIED: The maximum is not unique.
        NOT_CONVERGED: The solver reached its step limit or stalled. The estimate is the last
            iterate.
        INVALID_DATA: This member of a batch has invalid data. Its estimates are NaN.
    """

    CONVERGED = 0
    BOUNDARY = 1
    SEPARATED = 2
    NOT_IDENTIFIED = 3
    NOT_CONVERGED = 4
    INVALID_DATA = 5

    def __str__(self) -> str:
        return self.name


_FAILURE_STATUSES = Status.NOT_CONVERGED, Status.INVALID_DATA
_CONFIRMED_MASK = np.array([status not in _FAILURE_STATUSES for status in Status])
_SUPREMUM_STATUSES = Status.CONVERGED, Status.BOUNDARY, Status.SEPARATED
_SUPREMUM_MASK = np.array([status in _SUPREMUM_STATUSES for status in Status])


def is_supremum_reached(status: ArrayLike) -> NDArray[np.bool]:
    """Return whether each status is `CONVERGED`, `BOUNDARY` or `SEPARATED`."""
    return _SUPREMUM_MASK[np.asarray(status)]


def is_maximum_confirmed(status: ArrayLike) -> NDArray[np.bool]:
    """Return whether each status confirms the supremum of the likelihood, attained or not."""
    return _CONFIRMED_MASK[np.asarray(status)]


class FitWarning(UserWarning):
    """The warning that is emitted once per call if any status is not `Status.CONVERGED`."""


def warn_about_fit(message: str) -> None:
    """Emit a `FitWarning` that points at the first stack frame outside jaxml."""
    warnings.warn(message, FitWarning, skip_file_prefixes=(_PACKAGE_PREFIX,))
