"""Bisection of a range of floats by bit pattern, on the host or under a trace.

The weighted quantile in `models.moments` does not use this. It shrinks its bracket to the data in
each pass, so it needs far fewer than 64 passes on tied values or small samples. Bisection by bit
pattern takes two to three times as long there.
"""

import numpy as np

from jaxml.runtime.arrays import Array, get_namespace


def compute_bitwise_midpoint(low: Array, high: Array) -> Array:
    """Return the float that has equally many representable floats between it and either end.

    Floats have the order of their bit patterns, so this needs no scale and `low` and `high` may be
    infinite. Bisection reaches adjacent floats in at most as many steps as the dtype has bits.
    """
    xp = get_namespace(low, high)
    integer_info = np.iinfo(f"int{8 * low.dtype.itemsize}")

    def convert_sign_encoding(bits: Array) -> Array:
        """Convert from sign and magnitude to two's complement. The map is its own inverse."""
        return xp.where(bits < 0, integer_info.min - bits, bits)

    low_bits = convert_sign_encoding(low.view(integer_info.dtype))
    high_bits = convert_sign_encoding(high.view(integer_info.dtype))
    # This form of the integer mean cannot overflow.
    midpoint_bits = (low_bits & high_bits) + ((low_bits ^ high_bits) >> 1)
    return convert_sign_encoding(midpoint_bits).view(low.dtype)
