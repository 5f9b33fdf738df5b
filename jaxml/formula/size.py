"""Rejection of an oversized design matrix from its level counts, before it is allocated."""

import math
import os
from collections.abc import Mapping
from typing import Any

from jaxml.formula.factors import BasisColumns, CategoricalFactor, ExpressionValue

# A design with fewer columns than this is accepted however few rows it has.
_MIN_REJECTED_COLUMN_COUNT = 1000
# The number of (columns, columns) matrices that the memory estimate includes.
_SQUARE_MATRIX_COUNT = 4
_DEFAULT_MEMORY_BYTES = 16 << 30


def check_design_size(
    terms: Any, values: Mapping[str, ExpressionValue], row_count: int, is_penalised: bool
) -> None:
    """Raise `ValueError` if the design is too large to store or, without a penalty, to estimate.

    The design may use half of the physical memory; the rest is reserved for the frame and the fit.
    """
    column_counts = {
        str(term): math.prod(_count_columns(values.get(factor.expr)) for factor in term.factors)
        for term in terms
    }
    column_count = sum(column_counts.values())
    required_bytes = 8 * column_count * (row_count + _SQUARE_MATRIX_COUNT * column_count)
    if required_bytes > _get_physical_memory_bytes() / 2:
        reason = f"which needs about {required_bytes / 1e9:,.0f} GB of memory"
    elif column_count >= max(row_count, _MIN_REJECTED_COLUMN_COUNT) and not is_penalised:
        reason = "too many to estimate"
    else:
        return
    widest_term = max(terms, key=lambda term: column_counts[str(term)])
    factor_descriptions = [
        f"{value.data.name} has {_count_columns(value):,} levels"
        for factor in widest_term.factors
        if isinstance(value := values.get(factor.expr), CategoricalFactor)
    ]
    cause = " and ".join(factor_descriptions) or f"the widest term is {widest_term}"
    raise ValueError(
        f"the design would have about {column_count:,} columns for {row_count:,} rows, {reason}: "
        f"{cause}. Leave it out or merge levels; an identifier may belong in by= or "
        "robust(cluster=)"
    )


def _count_columns(value: ExpressionValue | None) -> int:
    if isinstance(value, CategoricalFactor):
        return len(value.data.levels)
    return len(value.columns) if isinstance(value, BasisColumns) else 1


def _get_physical_memory_bytes() -> int:
    if not hasattr(os, "sysconf"):
        return _DEFAULT_MEMORY_BYTES
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
