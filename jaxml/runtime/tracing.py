"""Users' functions as arguments of compiled code.

JAX keys compiled code on a function's identity and embeds its captured values as constants, so a
changed global would be ignored and a new lambda would recompile. Here a function is traced in each
call, unless `function_state.py` proves it unchanged. The jaxpr is the cache key, and the captured
values are arguments.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.runtime import compilation, index_checks, jax_settings, jaxprs
from jaxml.runtime.arrays import Array
from jaxml.runtime.fingerprint import Fingerprinted
from jaxml.runtime.function_state import build_state_key

FLOAT_INDEX_ERRORS = TypeError, IndexError, ValueError
"""The exceptions that a function may raise if an argument that it uses as an index is a float."""

_BRANCH_PRIMITIVE_NAMES = frozenset(
    ["abs", "clamp", "cond", "max", "min", "reduce_max", "reduce_min", "select_n", "sign", "sort"]
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class BuiltinFunction:
    """A function that captures no values, so that it is keyed by identity and needs no tracing."""

    function: Callable[..., Any]
    is_reverse_only = False
    has_branches = False
    """The branches of a built-in function have correct derivatives, so they do not count."""

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    @property
    def index_checked(self) -> "BuiltinFunction":
        return self


@dataclass(frozen=True)
class _Trace:
    """The jaxpr of one trace. It compares and hashes by `key` and `output_treedef` only."""

    key: Hashable
    output_treedef: Any
    jaxpr: Any = field(compare=False)


class _Program(Fingerprinted):
    """A jaxpr whose float literals are inputs.

    `_intern_program` returns one instance for all equal traces, so comparison is by identity.
    """

    def __init__(self, trace: _Trace) -> None:
        self.key = trace.key
        self.output_treedef = trace.output_treedef
        self.jaxpr = jaxprs.convert_literals_to_constants(trace.jaxpr)

    def get_fingerprint_parts(self) -> Any:
        return self.jaxpr, self.output_treedef

    @functools.cached_property
    def index_checked_jaxpr(self) -> Any:
        with jax_settings.use_supported_settings():
            return index_checks.add_index_checks(self.jaxpr)

    @functools.cached_property
    def is_reverse_only(self) -> bool:
        return jaxprs.is_reverse_only(self.jaxpr)

    @functools.cached_property
    def has_branches(self) -> bool:
        names = {equation.primitive.name for equation in jaxprs.iter_equations(self.jaxpr)}
        return not names.isdisjoint(_BRANCH_PRIMITIVE_NAMES)


_intern_program = functools.lru_cache(maxsize=4 * compilation.EXECUTABLE_CACHE_SIZE)(_Program)


class _ProgramWithRules(_Program):
    """A program that contains a user's custom derivative rule.

    JAX calls the rule again in each compilation. Equal traces therefore share compiled code,
    through `shared_program`, but are not interned: each instance keeps the rule from its trace.
    """

    def __init__(self, trace: _Trace) -> None:
        super().__init__(trace)
        self.argument_count = len(trace.jaxpr.invars)
        self.settings = jax_settings.get_followed_values()
        self.rules_key = _build_rules_key(self.jaxpr, self.argument_count)
        self.key = trace.key, self.rules_key
        self.shared_program = _intern_program(_Trace(self.key, trace.output_treedef, trace.jaxpr))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ProgramWithRules) and self.shared_program is other.shared_program

    def __hash__(self) -> int:
        return hash(self.shared_program)

    def check_unchanged(self) -> None:
        """Trace the derivative rules again, and raise ValueError if the result differs."""
        with jax_settings.use_followed_values(self.settings):
            current_key = _build_rules_key(self.jaxpr, self.argument_count)
        if not jaxprs.are_keys_equivalent(current_key, self.rules_key):
            raise ValueError(
                "a closure or global that a custom_jvp or custom_vjp rule reads has changed since "
                "the fit; in a loop, bind it with functools.partial or a default argument"
            )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedFunction(compilation.UserCode):
    """A callable pytree whose leaves are the values that a function captured.

    Attributes:
        captured_arrays: The constants of the jaxpr.
        float_literals: The scalar float literals of the jaxpr, as one vector.
        program: The static jaxpr, which takes both as inputs before the function's arguments.
    """

    captured_arrays: list[Array]
    float_literals: Array
    program: _Program = field(metadata={"static": True})

    def __call__(self, *arguments: Any) -> Any:
        return self._evaluate_jaxpr(self.program.jaxpr, *arguments)

    @property
    def index_checked(self) -> Callable[..., Any]:
        """The same function, except that an out-of-range index gives NaN and is not clamped."""
        jaxpr = self.program.index_checked_jaxpr
        return (
            self if jaxpr is self.program.jaxpr else functools.partial(self._evaluate_jaxpr, jaxpr)
        )

    @property
    def is_reverse_only(self) -> bool:
        """Whether the function lacks forward-mode derivatives, as `custom_vjp` and `odeint` do."""
        return self.program.is_reverse_only

    @property
    def has_branches(self) -> bool:
        """Whether the function selects between formulas, as `where`, `maximum` and `abs` do."""
        return self.program.has_branches

    def is_equivalent_to(self, other: "TracedFunction") -> bool:
        """Return whether `other` has an equivalent program and equal captured values."""
        if not jaxprs.are_keys_equivalent(self.program.key, other.program.key):
            return False
        pairs = zip(
            [*self.captured_arrays, self.float_literals],
            [*other.captured_arrays, other.float_literals],
            strict=True,
        )
        return all(
            np.array_equal(
                jaxprs.convert_to_numpy(first), jaxprs.convert_to_numpy(second), equal_nan=True
            )
            for first, second in pairs
        )

    @property
    def has_derivative_rules(self) -> bool:
        return isinstance(self.program, _ProgramWithRules)

    def check_rules_unchanged(self) -> None:
        if isinstance(self.program, _ProgramWithRules):
            self.program.check_unchanged()

    def _evaluate_jaxpr(self, jaxpr: Any, *arguments: Any) -> Any:
        results = jaxprs.evaluate_jaxpr(
            jaxpr, *self.captured_arrays, *self.float_literals, *jax.tree.leaves(arguments)
        )
        return jax.tree.unflatten(self.program.output_treedef, results)


def trace_function(function: Callable[..., Any], *shapes: Any) -> tuple[TracedFunction, Any]:
    """Trace `function` with the current values of its closure and globals.

    Args:
        function: The function to trace.
        *shapes: For each argument, a pytree of arrays or of `jax.ShapeDtypeStruct`.

    Returns:
        The traced function, and its result as a pytree of `jax.ShapeDtypeStruct`.
    """
    compilation.check_not_forked()
    with jax_settings.use_supported_settings():
        state_key = build_state_key(function)
        if state_key is None:
            return _build_traced_function(function, shapes)
        leaves, treedef = jax.tree.flatten(shapes)
        types = tuple(map(jax.typeof, leaves))
        traces = _get_traces(state_key, treedef, types, jax_settings.get_trace_context())
        if not traces:
            traces.append(_build_traced_function(function, shapes))
        return traces[0]


@functools.lru_cache(maxsize=compilation.EXECUTABLE_CACHE_SIZE)
def _get_traces(*key: Hashable) -> list[tuple[TracedFunction, Any]]:
    """Return the cache entry of `key`, which is empty until the caller adds its trace."""
    return []


def _build_traced_function(function: Callable[..., Any], shapes: Any) -> tuple[TracedFunction, Any]:
    conversion_count = jaxprs.count_closure_conversions()
    jaxpr, result_shapes = _make_jaxpr(function, shapes)
    uses_closure_convert = jaxprs.count_closure_conversions() != conversion_count
    may_be_stale = uses_closure_convert or jaxprs.may_be_stale(jaxpr)
    if may_be_stale:
        # JAX caches the trace of a `scan` or `jit` body. Bypassing the caches is slow, so it is
        # done only if the first trace contains such a body.
        with jax_settings.bypass_trace_caches():
            jaxpr, result_shapes = _make_jaxpr(function, shapes)
    literals = jaxprs.find_float_literals(jaxpr)
    key = jaxprs.build_jaxpr_key(jaxpr, literals)
    trace = _Trace(key, jax.tree.structure(result_shapes), jaxpr)
    has_rules = may_be_stale and jaxprs.has_user_derivative_rule(jaxpr)
    program = _ProgramWithRules(trace) if has_rules else _intern_program(trace)
    captured_arrays = [
        constant if isinstance(constant, jax.Array) else np.asarray(constant)
        for constant in jaxpr.consts
    ]
    float_literals = np.array(list(literals.values()), float)
    return TracedFunction(captured_arrays, float_literals, program), result_shapes


def get_abstract_shapes(tree: Any) -> Any:
    """Return `tree` with a `jax.ShapeDtypeStruct` for each leaf, in the dtype that JAX uses."""
    return jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(
            array.shape,
            jax.typeof(array).dtype if not isinstance(array, jax.ShapeDtypeStruct) else array.dtype,
        ),
        tree,
    )


def _make_jaxpr(function: Callable[..., Any], shapes: Any) -> tuple[Any, Any]:
    try:
        # A new lambda bypasses JAX's trace cache, which is keyed by function identity.
        with compilation.use_full_precision():
            return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*shapes)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        error.add_note(
            "jaxml differentiates your function, so it must be written in JAX: jax.numpy for "
            "numpy and math, jax.scipy for scipy, and jnp.where for `if`."
        )
        raise


def _build_rules_key(jaxpr: Any, argument_count: int) -> Hashable:
    """Return the key of the second derivative with respect to the last `argument_count` inputs.

    The closure of a custom derivative rule appears in a jaxpr only once the rule has been traced.
    """
    shapes = jaxpr.in_avals
    argument_indices = range(len(shapes) - argument_count, len(shapes))
    float_argument_indices = [
        index for index in argument_indices if jnp.issubdtype(shapes[index].dtype, jnp.inexact)
    ]

    def sum_results(*operands: Array) -> Array:
        return sum(jnp.sum(1.0 * result) for result in jaxprs.evaluate_jaxpr(jaxpr, *operands))

    def sum_gradient(*operands: Array) -> Array:
        return sum(map(jnp.sum, jax.grad(sum_results, float_argument_indices)(*operands)))

    try:
        with jax_settings.bypass_trace_caches(), compilation.use_full_precision():
            derivative = jax.make_jaxpr(jax.grad(sum_gradient, float_argument_indices))(*shapes)
    except (TypeError, ValueError, NotImplementedError):
        # Some input is not differentiable, so the rules cannot be traced. A unique key prevents
        # this program from sharing compiled code.
        return object()
    return jaxprs.build_jaxpr_key(derivative), jaxprs.build_values_key(derivative.consts)
