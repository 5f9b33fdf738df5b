"""Conversion and validation of arrays of real numbers."""

import numpy as np
from numpy.typing import ArrayLike

from jaxml.data.columns import convert_to_numeric
from jaxml.data.containers import is_container, is_lazy_frame
from jaxml.data.conversion import replace_masked_with_nan
from jaxml.runtime.arrays import BoolArray, FloatArray


def to_float_array(values: ArrayLike, name: str) -> FloatArray:
    """Convert `values` to float64, with NaN for missing entries.

    The result may share memory with `values`. `name` identifies the argument in error messages.
    """
    if is_container(values) or is_lazy_frame(values):
        array = convert_to_numeric(name, values)
    else:
        array = np.asarray(replace_masked_with_nan(values))
    if array.dtype.kind in "cmMSUT":
        raise ValueError(f"{name} must hold real numbers, got dtype {array.dtype}")
    try:
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers, with none missing: {error}") from None


def check_entries(valid_mask: BoolArray, values: FloatArray, requirement: str) -> None:
    """Raise ValueError with `requirement` and the first of `values` where `valid_mask` is False."""
    if not valid_mask.all():
        index = np.unravel_index(valid_mask.argmin(), valid_mask.shape)
        raise ValueError(f"{requirement}, got {values[index]} at row {index[0]}")
