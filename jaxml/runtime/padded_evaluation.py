"""Evaluation of a `SymbolicTrace` on padded arrays, with the row count as a traced value.

One compiled program then serves series of all lengths up to the padded one, and gives each the
result of its unpadded arrays. `padded_rules.py` defines the terms and the invariant.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import Literal

from jaxml.runtime import jaxprs
from jaxml.runtime.arrays import Array
from jaxml.runtime.padded_rules import Padding, apply_rule, require_support
from jaxml.runtime.symbolic_rows import SymbolicTrace


def evaluate_padded(
    trace: SymbolicTrace, params: Any, columns: Sequence[Array], row_count: Array
) -> list[Array]:
    """Return the results of the traced function for the first `row_count` rows of `columns`.

    The later rows of `columns` must be copies of the last real one, as those of the results are.

    Raises:
        UnsupportedPaddingError: If an operation on a row axis has no rule.
    """
    padding = Padding(trace.row_dimension, trace.min_row_count, len(columns[0]), row_count)
    return _evaluate_jaxpr(padding, trace.jaxpr, [*jax.tree.leaves(params), *columns])


def _evaluate_jaxpr(padding: Padding, jaxpr: Any, arguments: Sequence[Array]) -> list[Array]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))

    def read_value(atom: Any) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _evaluate_equation(padding, equation, list(map(read_value, equation.invars)))
        results = results if equation.primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_value, jaxpr.outvars))


def _evaluate_equation(padding: Padding, equation: Any, operands: list[Array]) -> Any:
    # An effect, such as a write to a reference, would also happen in the padding steps of a scan.
    require_support(equation, not equation.effects)
    if not _uses_row_count(equation):
        return padding.bind_equation(equation, *operands)
    for variable in equation.outvars:
        # This raises for an axis such as one of length 2n, whose real entries are not a prefix.
        padding.substitute_lengths(variable.aval.shape)
    match equation.primitive.name:
        case "jit" | "remat2":
            return _evaluate_jaxpr(padding, equation.params["jaxpr"], operands)
        case "scan":
            return _evaluate_scan(padding, equation, operands)
        case "cond":
            return _evaluate_cond(padding, equation, operands)
        case "custom_jvp_call":
            return _evaluate_custom_jvp(padding, equation, operands)
    return apply_rule(padding, equation, operands)


def _uses_row_count(equation: Any) -> bool:
    shapes = [atom.aval.shape for atom in (*equation.invars, *equation.outvars)]
    if any(map(is_symbolic_dim, jax.tree.leaves([shapes, list(equation.params.values())]))):
        return True
    nested_jaxprs = jaxprs.find_nested_jaxprs(equation)
    return any(_uses_row_count(nested) for jaxpr in nested_jaxprs for nested in jaxpr.eqns)


def _evaluate_scan(padding: Padding, equation: Any, operands: list[Array]) -> list[Array]:
    """On a row axis, each padding step repeats the step of the last real row, from its carry."""
    params = equation.params
    body = params["jaxpr"]
    length = params["length"]
    carry_count = jaxprs.count_unscanned(equation.outvars, body.outvars)
    scanned_start = jaxprs.count_unscanned(equation.invars, body.invars)
    constants = operands[: scanned_start - carry_count]
    initial_carry = operands[scanned_start - carry_count : scanned_start]
    padded_length = padding.substitute_lengths(length)
    real_length = padding.get_real_length(length) if is_symbolic_dim(length) else length
    # A forward scan must keep the carry that enters its last real step.
    advance_count = real_length if params["reverse"] else real_length - 1

    def take_step(state: Any, inputs: Any) -> tuple[Any, list[Array]]:
        carry, _ = state
        should_advance, row = inputs
        results = _evaluate_jaxpr(padding, body, [*constants, *carry, *row])
        new_carry = results[:carry_count]
        next_carry = jax.tree.map(functools.partial(jnp.where, should_advance), new_carry, carry)
        return (next_carry, new_carry), results[carry_count:]

    (_, final_carry), outputs = lax.scan(
        take_step,
        (initial_carry, initial_carry),
        (jnp.arange(padded_length) < advance_count, operands[scanned_start:]),
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return [*final_carry, *outputs]


def _evaluate_cond(padding: Padding, equation: Any, operands: list[Array]) -> list[Array]:
    """Bind the same primitive, since `lax.switch` would hide its index from `index_checks`."""
    index, *arguments = operands
    branches = tuple(
        jax.make_jaxpr(functools.partial(_call_with_row_count, padding, branch))(
            padding.row_count, *arguments
        )
        for branch in equation.params["branches"]
    )
    require_support(equation, not any(branch.consts for branch in branches))
    return padding.bind_equation(equation, index, padding.row_count, *arguments, branches=branches)


def _call_with_row_count(
    padding: Padding, jaxpr: Any, row_count: Array, *arguments: Array
) -> list[Array]:
    """Evaluate `jaxpr` in a nested trace, which must not capture the outer `padding.row_count`."""
    return _evaluate_jaxpr(dataclasses.replace(padding, row_count=row_count), jaxpr, arguments)


def _evaluate_custom_jvp(padding: Padding, equation: Any, operands: list[Array]) -> list[Array]:
    """Keep the derivative rule. JAX traces it with symbolic shapes, so it is padded too."""
    params = equation.params
    operand_types = [atom.aval for atom in equation.invars]
    float_indices = [index for index, aval in enumerate(operand_types) if _is_inexact(aval)]
    has_float_results = all(_is_inexact(variable.aval) for variable in equation.outvars)
    is_plain = not (params["num_consts"] or params["symbolic_zeros"])
    require_support(equation, has_float_results and is_plain)
    primitive = equation.primitive
    # `jaxprs.has_user_derivative_rule` finds the original rule in a tuple, and not in a dict.
    param_items = tuple(params.items())

    def compute_symbolic_jvp(primals: list[Array], tangents: list[Array]) -> Any:
        def call_original(*float_operands: Array) -> list[Array]:
            arguments = dict(enumerate(primals)) | dict(
                zip(float_indices, float_operands, strict=True)
            )
            return primitive.bind(
                *arguments.values(), **primitive.get_bind_params(dict(param_items))
            )

        return jax.jvp(call_original, [primals[index] for index in float_indices], tangents)

    def compute_jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        tangent_types = [operand_types[index] for index in float_indices]
        jaxpr = jax.make_jaxpr(compute_symbolic_jvp)(operand_types, tangent_types)
        float_tangents = [tangents[1 + index] for index in float_indices]
        results = _call_with_row_count(padding, jaxpr, *primals, *float_tangents)
        return results[: len(results) // 2], results[len(results) // 2 :]

    @jax.custom_jvp
    def call_padded(*arguments: Array) -> list[Array]:
        return _call_with_row_count(padding, params["call_jaxpr"], *arguments)

    call_padded.defjvp(compute_jvp)
    return call_padded(padding.row_count, *operands)


def _is_inexact(array_type: Any) -> bool:
    return jnp.issubdtype(array_type.dtype, jnp.inexact)
