"""Checks that parameters are in their ranges and that rows are in the support."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxml.data.columns import Column, Kind
from jaxml.models import row_functions
from jaxml.parameters.constraints import Constraint
from jaxml.runtime.arrays import Array, is_sparse


def check_parameter_range(name: str, value: Array, constraint: Constraint) -> None:
    """Raise `ValueError` if `value` is outside the range of an elementwise `constraint`.

    The bounds of the range are allowed, and so is NaN, which a fit may have returned.
    """
    if constraint.is_elementwise:
        with np.errstate(all="ignore"):
            if np.any(np.isnan(constraint.to_unconstrained(value)) & ~np.isnan(value)):
                raise ValueError(f"{name} must be {constraint}, but is {value}")


def find_supported_rows(support: Any, arrays: Sequence[Array], is_builtin: bool) -> Array:
    """Return the mask of the rows of `arrays` that are in `support`, a `Support` or None."""
    if support is None:
        return np.ones(arrays[0].shape[0], bool)
    dense_arrays = [np.zeros(array.shape[0]) if is_sparse(array) else array for array in arrays]
    support_mask = row_functions.apply_to_rows(
        _IgnoreParamsAdapter(support.holds), {}, dense_arrays, (), is_builtin
    )
    return support_mask.all(tuple(range(1, support_mask.ndim)))


def check_rows_in_support(
    support: Any,
    columns: Sequence[Column],
    arrays: Sequence[Array],
    is_builtin: bool,
    reported_row_indices: Array | None = None,
) -> None:
    """Raise `ValueError` for the first row of `arrays` outside `support`, a `Support` or None.

    `reported_row_indices` maps each row to the index that the message shows for it.
    """
    support_mask = find_supported_rows(support, arrays, is_builtin)
    if not support_mask.all():
        row_index = int(np.argmin(support_mask))
        row_text = ", ".join(
            f"{column.name} = {float(array[row_index]):.15g}"
            for column, array in zip(columns, arrays, strict=True)
            if array.ndim == 1 and column.kind is not Kind.FLAG
        )
        reported_index = (
            row_index if reported_row_indices is None else reported_row_indices[row_index]
        )
        raise ValueError(
            f"row {reported_index} is outside the support ({row_text}): {support.expected}"
        )


@dataclass(frozen=True)
class _IgnoreParamsAdapter:
    """Adapts `function(*row)` to `(params, *row)`. Equal adapters share compiled code."""

    function: Callable[..., Array]

    def __call__(self, _: Any, *row: Array) -> Array:
        return self.function(*row)
