"""Evaluation of a traced function with the axes of every array in reverse order.

`vmap` puts the member axis first, so XLA's innermost loops run over a few parameters, and do not
fill a CPU's vector registers. With the axes reversed, they run over the members. On a CPU, XLA
keeps intermediate arrays row-major, so the program itself must be rewritten.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from jaxml.runtime import jaxprs
from jaxml.runtime.arrays import Array
from jaxml.runtime.reversed_primitives import ELEMENTWISE_PRIMITIVES, find_rule, reverse_axes

_CALL_PRIMITIVES = "jit", "closed_call", "custom_jvp_call", "custom_vjp_call"
_EXPANDING_PRIMITIVES = ELEMENTWISE_PRIMITIVES | {"broadcast_in_dim", "pad"}


class _Value(NamedTuple):
    """An array in either order. It is transposed only where an equation needs the other order."""

    array: Array
    is_reversed: bool

    def get_reversed(self) -> Array:
        return self.array if self.is_reversed else reverse_axes(self.array)

    def get_original(self) -> Array:
        return reverse_axes(self.array) if self.is_reversed else self.array


def evaluate_column_major[Result](function: Callable[[], Result], member_count: int) -> Result:
    """Return `function()`, computed on column-major arrays under the caller's trace.

    The result must not be differentiated, because custom derivative rules are inlined.
    `member_count` is the length of the axis that `function` maps over.
    """
    jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)()
    values = _Interpreter(member_count).evaluate_jaxpr(jaxpr, [])
    results = [value.get_original() for value in values]
    return jax.tree.unflatten(jax.tree.structure(result_shapes), results)


@dataclass(frozen=True)
class _Interpreter:
    member_count: int

    def evaluate_jaxpr(self, jaxpr: Any, arguments: Sequence[_Value]) -> list[_Value]:
        constants = [_Value(constant, False) for constant in jaxpr.consts]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read_value(atom: Any) -> _Value:
            return _Value(atom.val, False) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._evaluate_equation(equation, list(map(read_value, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_value, jaxpr.outvars))

    def _evaluate_equation(self, equation: Any, operands: list[_Value]) -> list[_Value]:
        name = equation.primitive.name
        if name in _CALL_PRIMITIVES:
            (body,) = jaxprs.find_nested_jaxprs(equation)
            return self.evaluate_jaxpr(body, operands)
        if name in ("while", "scan"):
            evaluate_loop = self._evaluate_while if name == "while" else self._evaluate_scan
            arrays = evaluate_loop(equation, [value.get_reversed() for value in operands])
            return [_Value(array, True) for array in arrays]
        rule = find_rule(equation)
        if rule is None:
            results = jaxprs.bind_equation(equation, *(value.get_original() for value in operands))
        else:
            arrays = [self._prepare_operand(equation, value.get_reversed()) for value in operands]
            results = rule(equation, *arrays)
        results = results if equation.primitive.multiple_results else [results]
        return [_Value(array, rule is not None) for array in results]

    def _prepare_operand(self, equation: Any, array: Array) -> Array:
        """Store an operand that is broadcast or padded. XLA would recompute it for each element."""
        is_expanded = (
            equation.primitive.name in _EXPANDING_PRIMITIVES
            and jnp.shape(array)[-1:] == (self.member_count,)
            and array.size < equation.outvars[0].aval.size
        )
        return lax.optimization_barrier(array) if is_expanded else array

    def _evaluate_body(self, jaxpr: Any, *arrays: Array) -> list[Array]:
        """Evaluate part of a loop on reversed `arrays`, and return reversed results."""
        results = self.evaluate_jaxpr(jaxpr, [_Value(array, True) for array in arrays])
        return [value.get_reversed() for value in results]

    def _evaluate_while(self, equation: Any, arrays: list[Array]) -> list[Array]:
        params = equation.params
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]

        def find_active(carry: list[Array]) -> Array:
            return self._evaluate_body(params["cond_jaxpr"], *arrays[:body_start], *carry)[0]

        def update_carry(carry: list[Array]) -> list[Array]:
            constants = arrays[body_start:carry_start]
            results = self._evaluate_body(params["body_jaxpr"], *constants, *carry)
            if not params["cond_jaxpr"].out_avals[0].ndim:
                return results
            # Under `vmap` there is one condition for each member.
            active_mask = find_active(carry)
            return [jnp.where(active_mask, *pair) for pair in zip(results, carry, strict=True)]

        def is_any_active(carry: list[Array]) -> Array:
            return jnp.any(find_active(carry))

        return lax.while_loop(is_any_active, update_carry, arrays[carry_start:])

    def _evaluate_scan(self, equation: Any, arrays: list[Array]) -> list[Array]:
        params = equation.params
        body = params["jaxpr"]
        carry_count = jaxprs.count_unscanned(equation.outvars, body.outvars)
        scanned_start = jaxprs.count_unscanned(equation.invars, body.invars)
        carry_start = scanned_start - carry_count

        def update_carry(carry: list[Array], slices: list[Array]) -> tuple[Any, Any]:
            results = self._evaluate_body(body, *arrays[:carry_start], *carry, *slices)
            return results[:carry_count], results[carry_count:]

        carry, outputs = lax.scan(
            update_carry,
            arrays[carry_start:scanned_start],
            [jnp.moveaxis(array, -1, 0) for array in arrays[scanned_start:]],
            length=params["length"],
            reverse=params["reverse"],
            unroll=params["unroll"],
        )
        return [*carry, *(jnp.moveaxis(output, 0, -1) for output in outputs)]
