"""A plain log-likelihood function as a model of padded series, whose row counts are data."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jaxml.data.columns import Column, Kind
from jaxml.models.function_model import FunctionModel
from jaxml.models.model import Model
from jaxml.parameters.layout import build_layout
from jaxml.runtime import compilation, jax_settings, jaxprs
from jaxml.runtime.arrays import Array, Shape
from jaxml.runtime.padded_evaluation import evaluate_padded
from jaxml.runtime.symbolic_rows import SymbolicTrace, trace_with_symbolic_rows

_LATE_FAILING_PRIMITIVES = frozenset(["custom_jvp_call", "while"])
"""Primitives whose padded derivatives may fail although their values do not.

A derivative rule is traced on demand. A `fori_loop` over a symbolic count is a `while`, which has
no reverse-mode derivative.
"""


class _PaddedLogProb:
    """Maps `(params, *padded_columns, row_count)` to the padded terms, or to the total.

    An instance serves one problem, and so traces the function only once.
    """

    def __init__(self, log_prob: Callable[..., Array], min_row_count: int) -> None:
        self.log_prob = log_prob
        self.min_row_count = min_row_count
        self.trace: SymbolicTrace | None = None

    def __call__(self, params: Any, *arrays: Array) -> Array:
        *columns, row_count = arrays
        if self.trace is None:
            self.trace = trace_with_symbolic_rows(
                self.log_prob, params, columns, self.min_row_count
            )
        (terms,) = evaluate_padded(self.trace, params, columns, row_count)
        return jnp.asarray(terms)


def build_padded_model(model: Model, min_row_count: int) -> FunctionModel:
    """Return `model` for padded series of at least `min_row_count` rows.

    Its last data argument is the row count. `find_term_offsets` must have accepted `model`.
    """
    return FunctionModel(
        _PaddedLogProb(model.log_prob, min_row_count),
        model.params,
        name=model.name,
        columns=(*model.columns, Column("row_count", Kind.ANY)),
        prior=model.prior,
    )


def find_term_offsets(model: Model, columns: Sequence[Array], min_row_count: int) -> Shape | None:
    """Check whether series of at least `min_row_count` rows can be padded.

    Returns:
        None if they cannot. Otherwise `()` for a function that returns its total, or `(offset,)`
        for one that returns `n + offset` terms for `n` rows.
    """
    compilation.check_not_forked()
    try:
        with jax_settings.use_supported_settings():
            return _check_padding(model, columns, min_row_count)
    except Exception:
        # User code may raise anything for a symbolic shape. An error that has another cause is
        # raised again by the unpadded fit, with concrete shapes in its message.
        return None


def _check_padding(model: Model, columns: Sequence[Array], min_row_count: int) -> Shape | None:
    entries = tuple(
        (name, parameter.constraint, np.shape(parameter.start))
        for name, parameter in model.params.items()
    )
    params = build_layout(entries).build_abstract_params(jax.dtypes.canonicalize_dtype(float))
    abstract_columns = [_build_abstract_column(column, min_row_count + 1) for column in columns]
    trace = trace_with_symbolic_rows(
        model.log_prob, params, abstract_columns, min_row_count, should_check_branches=True
    )
    (terms_type,) = trace.jaxpr.out_avals
    term_offsets = tuple(length - trace.row_dimension for length in terms_type.shape[:1])
    if any(map(is_symbolic_dim, term_offsets)):
        return None

    def compute_total(params: Any, *arrays: Any) -> Array:
        return jnp.sum(evaluate_padded(trace, params, *arrays)[0], dtype=float)

    def sum_gradient(params: Any, *arrays: Any) -> Array:
        return sum(map(jnp.sum, jax.tree.leaves(jax.grad(compute_total)(params, *arrays))))

    names = {equation.primitive.name for equation in jaxprs.iter_equations(trace.jaxpr)}
    function = jax.grad(sum_gradient) if names & _LATE_FAILING_PRIMITIVES else compute_total
    row_count = jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(int))
    jax.eval_shape(function, params, abstract_columns, row_count)
    return tuple(map(int, term_offsets))


def _build_abstract_column(column: Array, row_count: int) -> jax.ShapeDtypeStruct:
    """Return `row_count` rows of `column` in the dtype that a plain function receives."""
    dtype = {"b": bool, "i": int, "u": int}.get(column.dtype.kind, float)
    return jax.ShapeDtypeStruct(
        (row_count, *column.shape[1:]), jax.dtypes.canonicalize_dtype(dtype)
    )
