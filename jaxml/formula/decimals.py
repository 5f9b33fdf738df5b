"""Conversion of float32 and float16 values to the float64 values of their printed decimals."""

import numpy as np

from jaxml.runtime.arrays import Array

_MAX_EXACT_POWER_OF_TEN = 22


def widen_to_decimals(values: Array) -> Array:
    """Return float64 values that round back to `values`, with few digits where possible.

    A cast turns float32 0.2 into 0.20000000298, which exceeds the literal 0.2 of a formula. This
    function returns 0.2. A value without a short decimal representation is cast.
    """
    cast_values = values.astype(float)
    result = cast_values
    precision = np.finfo(values.dtype).precision
    with np.errstate(all="ignore"):
        exponents = np.floor(np.log10(np.abs(cast_values)))
        for digit_count in (precision + 1, precision):
            shifts = digit_count - 1 - exponents
            powers = 10.0 ** np.abs(shifts)
            # One operation on two exact operands is correctly rounded, like a parsed literal.
            decimals = np.where(
                shifts > 0,
                np.round(cast_values * powers) / powers,
                np.round(cast_values / powers) * powers,
            )
            exact_power_mask = np.abs(shifts) <= _MAX_EXACT_POWER_OF_TEN
            result = np.where(
                exact_power_mask & (decimals.astype(values.dtype) == values), decimals, result
            )
    return result
