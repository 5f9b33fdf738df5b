"""Inspection, cache keys and rewriting of jaxprs, which are JAX's traced programs.

Some of JAX's constructs, such as `custom_root`, are one `call_hi_primitive` equation. Its parameter
is a "high primitive": an object that holds the nested programs, often in closures of its functions.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# `jax.extend` exports some of these, but it also imports Pallas, which takes 25 ms.
from jax._src.core import Jaxpr, JaxprEqnContext, Literal, Primitive, Var
from jax._src.custom_derivatives import _closure_convert_for_avals
from jax._src.linear_util import WrappedFun
from jax._src.pjit import jit_p
from jax._src.random import core as random_core
from jax._src.random import prng
from jax._src.sharding_impls import UNSPECIFIED
from jax._src.xla_bridge import backends_are_initialized as has_started
from jax.experimental.hijax import HiPrim

from jaxml.runtime.arrays import Array, is_random_key

__all__ = ["Var", "has_started"]


class Replacement(NamedTuple):
    """A function of an equation's operands, and then of `extra_operands`, that replaces it."""

    function: Callable[..., Any]
    extra_operands: Sequence[Any] = ()


RewriteRule = Callable[[Any, Mapping[Any, Any]], Replacement | None]
"""Maps an equation, and the defining equation of each variable, to a replacement or None."""

_LIBRARY_DIRECTORIES = f"{Path(jax.__file__).parent}/", f"{Path(__file__).parents[1]}/"
"""The package directories of JAX and jaxml. Code anywhere else is the user's."""

_CONTROL_FLOW_PRIMITIVES = frozenset(["scan", "while", "cond"])
_CUSTOM_DERIVATIVE_PRIMITIVES = frozenset(["custom_jvp_call", "custom_vjp_call"])
_LAPACK_PRIMITIVES = frozenset(
    "cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd "  # noqa: SIM905
    "triangular_solve tridiagonal".split()
)
_LIBRARY_PRIMITIVE_NAMES = {jit_p: "jit_p"} | {
    value: f"{module.__name__}.{name}"
    for module in (jax.lax, jax.lax.linalg, random_core, prng)
    for name, value in vars(module).items()
    if isinstance(value, Primitive)
}
_RANDOM_KEY_IMPLEMENTATIONS = "threefry2x32", "rbg", "unsafe_rbg"
_nested_key_cache: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()
_nested_staleness_cache: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def evaluate_jaxpr(jaxpr: Any, *operands: Any) -> list[Array]:
    """Evaluate `jaxpr`. `operands` are its constants and then its arguments, cast as necessary."""
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = [
        value
        if jax.typeof(value).dtype == variable.aval.dtype
        else jnp.asarray(value, variable.aval.dtype)
        for value, variable in zip(operands, variables, strict=True)
    ]
    constant_count = len(jaxpr.constvars)
    return jax.core.eval_jaxpr(jaxpr, values[:constant_count], *values[constant_count:])


def bind_equation(equation: Any, *operands: Array, **changed_params: Any) -> Any:
    """Apply the equation's primitive to `operands`, with `changed_params` overriding its params."""
    return equation.primitive.bind(*operands, **(equation.params | changed_params))


def iter_equations(jaxpr: Any) -> Iterator[Any]:
    """Yield every equation, including those of nested jaxprs."""
    for equation in jaxpr.eqns:
        yield equation
        for nested_jaxpr in find_nested_jaxprs(equation):
            yield from iter_equations(nested_jaxpr)


def find_nested_jaxprs(equation: Any) -> list[Any]:
    """Return the jaxprs in the equation's parameters, without recursing into those jaxprs."""
    primitive = get_high_primitive(equation)
    if primitive is None:
        return list(_find_jaxprs(tuple(equation.params.values())))
    return [item for item in _find_code(primitive, set()) if isinstance(item, Jaxpr)]


def count_unscanned(outer_atoms: Sequence[Any], inner_atoms: Sequence[Any]) -> int:
    """Count the operands or results of a scan that have the same rank inside its body."""
    pairs = zip(outer_atoms, inner_atoms, strict=True)
    return sum(outer.aval.ndim == inner.aval.ndim for outer, inner in pairs)


def get_high_primitive(equation: Any) -> Any:
    """Return the high primitive that the equation applies, or None."""
    return equation.params.get("_prim")


def has_nested_code(equation: Any) -> bool:
    """Return whether the equation's high primitive holds a jaxpr or any of the user's code."""
    return any(True for _ in _find_code(get_high_primitive(equation), set()))


def expand_high_primitive(equation: Any) -> Any:
    """Return the jaxpr that computes a high primitive's results, without its derivative rules."""
    expand = functools.partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(expand)(*(atom.aval for atom in equation.invars))


def count_closure_conversions() -> int:
    """Return the number of calls of `jax.closure_convert` in this process.

    That function caches a trace and then inlines it, so no equation shows that it was used.
    """
    statistics = _closure_convert_for_avals.cache_info()
    return statistics.hits + statistics.misses


def may_be_stale(jaxpr: Any) -> bool:
    """Return whether JAX may have reused an earlier trace of some of the user's code."""
    return any(
        equation.primitive.name in _CONTROL_FLOW_PRIMITIVES
        or any(map(_is_nested_jaxpr_possibly_stale, find_nested_jaxprs(equation)))
        or _has_user_rule(equation)
        for equation in jaxpr.eqns
    )


def has_user_derivative_rule(jaxpr: Any) -> bool:
    """Return whether `jaxpr` has a user's derivative rule, whose body it does not contain."""
    return any(map(_has_user_rule, iter_equations(jaxpr)))


def is_reverse_only(jaxpr: Any) -> bool:
    """Return whether `jaxpr` has no forward-mode derivative."""
    return any(map(is_equation_reverse_only, iter_equations(jaxpr)))


def is_equation_reverse_only(equation: Any) -> bool:
    """Return whether the equation's own primitive has no forward-mode derivative."""
    primitive = get_high_primitive(equation)
    if primitive is None:
        return equation.primitive.name == "custom_vjp_call"
    # The `jvp` of a `custom_vjp` serves only to be transposed.
    return "bwd" in primitive.params or type(primitive).jvp is HiPrim.jvp


def has_custom_derivative(equation: Any) -> bool:
    """Return whether the equation calls a function that has its own derivative rule."""
    return (
        equation.primitive.name in _CUSTOM_DERIVATIVE_PRIMITIVES
        or get_high_primitive(equation) is not None
    )


def is_library_call(equation: Any) -> bool:
    """Return whether the equation calls a jitted function of JAX or jaxml."""
    return equation.primitive is jit_p and not _is_user_jaxpr(equation.params["jaxpr"])


def list_connecting_equations(jaxpr: Any) -> list[Any]:
    """Return the equations that lie on a path from an argument of `jaxpr` to a result."""

    def select_variables(atoms: Sequence[Any]) -> set[Any]:
        return {atom for atom in atoms if isinstance(atom, Var)}

    dependent_variables = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if select_variables(equation.invars) & dependent_variables:
            dependent_variables.update(equation.outvars)
    used_variables = select_variables(jaxpr.outvars) & dependent_variables
    equations = []
    for equation in reversed(jaxpr.eqns):
        if used_variables.intersection(equation.outvars):
            used_variables |= select_variables(equation.invars) & dependent_variables
            equations.append(equation)
    return equations[::-1]


def find_float_literals(jaxpr: Any) -> dict[tuple[int, int], float]:
    """Return the scalar float literals that can become inputs, by (equation, operand) index."""
    return {
        (equation_index, operand_index): atom.val
        for equation_index, equation in enumerate(jaxpr.eqns)
        # x ** 2.0 is many times faster if the exponent is a compile-time constant.
        if equation.primitive.name != "pow"
        for operand_index, atom in enumerate(equation.invars)
        if hasattr(atom, "val") and not atom.aval.shape and atom.aval.dtype.kind == "f"
    }


def convert_literals_to_constants(jaxpr: Any) -> Any:
    """Return `jaxpr` with a constant variable appended for each of `find_float_literals`."""
    equations = list(jaxpr.eqns)
    literal_variables = []
    for equation_index, operand_index in find_float_literals(jaxpr):
        operands = list(equations[equation_index].invars)
        literal_variables.append(Var(operands[operand_index].aval))
        operands[operand_index] = literal_variables[-1]
        equations[equation_index] = equations[equation_index].replace(invars=operands)
    return jaxpr.replace(constvars=[*jaxpr.constvars, *literal_variables], eqns=equations)


def build_jaxpr_key(jaxpr: Any, ignored_literals: Container[tuple[int, int]] = ()) -> Hashable:
    """Return a cache key that is equal for jaxprs that compute the same function.

    The key omits the values of `ignored_literals`, which are (equation, operand) index pairs.
    """
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variable_keys: dict[Any, Hashable] = {variable: index for index, variable in enumerate(inputs)}

    def build_atom_key(atom: Any, should_include_value: bool = True) -> Hashable:
        if not isinstance(atom, Literal):
            return variable_keys[atom]
        return atom.aval, np.asarray(atom.val).tobytes() if should_include_value else None

    equation_keys = []
    for equation_index, equation in enumerate(jaxpr.eqns):
        operand_keys = [
            build_atom_key(atom, (equation_index, index) not in ignored_literals)
            for index, atom in enumerate(equation.invars)
        ]
        param_keys = map(_build_param_key, equation.params.values())
        equation_keys.append((equation.primitive, *operand_keys, *param_keys))
        variable_keys.update(
            (variable, (equation_index, index)) for index, variable in enumerate(equation.outvars)
        )
    input_types = (variable.aval for variable in inputs)
    return *input_types, *equation_keys, *map(build_atom_key, jaxpr.outvars)


def describe_jaxpr_object(value: Any) -> tuple[str, Sequence[Any]] | None:
    """Return the kind and the parts of a jaxpr or of an object in one, or None if it is neither.

    Unlike `build_jaxpr_key`, it omits nothing and relies on no object's identity, so that it serves
    as a key across processes. A user's primitive or an array type with a sharding gives None.
    """
    if isinstance(value, Jaxpr):
        return "jaxpr", _list_jaxpr_parts(value)
    if isinstance(value, Primitive) and value in _LIBRARY_PRIMITIVE_NAMES:
        return "primitive", [_LIBRARY_PRIMITIVE_NAMES[value]]
    if isinstance(value, JaxprEqnContext):
        names = [name for name in type(value).__slots__ if name != "__weakref__"]
        return "equation context", [getattr(value, name, None) for name in names]
    if isinstance(value, jax.core.ShapedArray):
        plain_type = jax.core.ShapedArray(value.shape, value.dtype, weak_type=value.weak_type)
        parts = [value.shape, value.dtype, value.weak_type]
        return ("array type", parts) if value == plain_type else None
    if value is UNSPECIFIED:
        return "unspecified sharding", []
    for name in _RANDOM_KEY_IMPLEMENTATIONS:
        key_dtype = jax.random.key_dtype(name)
        if type(value) is type(key_dtype) and value == key_dtype:
            return "random key dtype", [name]
    return None


def describe_lowered_signature(lowered: Any) -> tuple[Any, ...]:
    """Return the parts of a lowered program's signature that its text does not determine.

    The text omits unused arguments, so `f(x, y) = -x` and `f(x, y) = -y` have the same text. It
    also has neither weak types nor the dtypes of random keys.
    """
    compile_arguments = lowered._lowering.compile_args
    output_types = [
        (array_type.shape, array_type.dtype, array_type.weak_type)
        for array_type in compile_arguments["global_out_avals"]
    ]
    return sorted(compile_arguments["kept_var_idx"]), output_types


def are_keys_equivalent(first: Hashable, second: Hashable) -> bool:
    """Return whether two keys are equal, apart from opaque objects of the same type.

    A host callback may be a new object in each trace. It prevents sharing compiled code, but does
    not imply that the function has changed.
    """
    if first == second:
        return True
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(are_keys_equivalent, first, second))
    is_opaque = type(first) is object or (callable(first) and not isinstance(first, type))
    return is_opaque and type(first) is type(second)


def build_values_key(arrays: Any) -> Hashable:
    """Return a key of the contents of `arrays`. A tracer has no value, so it gets a unique key."""
    return tuple(
        object() if isinstance(array, jax.core.Tracer) else hash(convert_to_numpy(array).tobytes())
        for array in arrays
    )


def convert_to_numpy(array: Array) -> np.ndarray:
    """Return a captured value as a NumPy array. A typed random key becomes its integer data."""
    return np.asarray(jax.random.key_data(array) if is_random_key(array) else array)


def rewrite_jaxpr(
    jaxpr: Any, rule: RewriteRule, is_opaque: Callable[[Any], bool] | None = None
) -> Any:
    """Return `jaxpr` with `rule` applied at every depth, or the same object if it never applies.

    The jaxprs inside a high primitive cannot be replaced, so `rule` must handle such an equation.
    Nor are those inside an equation for which `is_opaque` is true.
    """
    definitions = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}

    def rewrite_param(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            return rewrite_jaxpr(value, rule, is_opaque)
        if not isinstance(value, tuple):
            return value
        items = list(map(rewrite_param, value))
        return (
            value if _has_identical_items(items, value) else getattr(value, "_make", tuple)(items)
        )

    def rewrite_equation(equation: Any) -> Any:
        if is_opaque is None or not is_opaque(equation):
            params = {name: rewrite_param(value) for name, value in equation.params.items()}
            if not _has_identical_items(params.values(), equation.params.values()):
                equation = equation.replace(params=params)
        replacement = rule(equation, definitions)
        if replacement is None:
            return equation
        operands = [*equation.invars, *replacement.extra_operands]
        operand_types = (atom.aval for atom in operands)
        (jit_equation,) = jax.make_jaxpr(jax.jit(replacement.function))(*operand_types).eqns
        return jit_equation.replace(invars=operands, outvars=equation.outvars)

    new_equations = list(map(rewrite_equation, jaxpr.eqns))
    return (
        jaxpr
        if _has_identical_items(new_equations, jaxpr.eqns)
        else jaxpr.replace(eqns=new_equations)
    )


def rewrite_batched_lapack_call(
    equation: Any, definitions: Mapping[Any, Any]
) -> Replacement | None:
    """Replace a batched LAPACK call with a loop over its matrices. This is a `RewriteRule`.

    On a CPU, a batched call distributes its matrices over XLA's thread pool and blocks a thread of
    that pool until they finish. As many concurrent calls as there are cores therefore deadlock.
    """
    if equation.primitive.name not in _LAPACK_PRIMITIVES:
        return None
    batch_shape = equation.invars[0].aval.shape[:-2]
    if not batch_shape:
        return None

    def map_over_matrices(*operands: Array) -> Any:
        flat_operands = [array.reshape(-1, *array.shape[len(batch_shape) :]) for array in operands]
        results = jax.lax.map(lambda matrices: bind_equation(equation, *matrices), flat_operands)
        return jax.tree.map(lambda array: array.reshape(*batch_shape, *array.shape[1:]), results)

    return Replacement(map_over_matrices)


def _list_jaxpr_parts(jaxpr: Any) -> list[Any]:
    """Return the constants, inputs, equations and outputs, with an index for each variable."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = [*inputs, *(variable for equation in jaxpr.eqns for variable in equation.outvars)]
    indices = {variable: index for index, variable in enumerate(variables)}

    def describe_atom(atom: Any) -> Any:
        if not isinstance(atom, Literal):
            return indices[atom]
        return atom.aval, atom.val if np.ndim(atom.val) else convert_to_numpy(atom.val).tobytes()

    equations = [
        (
            equation.primitive,
            equation.params,
            equation.ctx,
            list(map(describe_atom, equation.invars)),
            len(equation.outvars),
        )
        for equation in jaxpr.eqns
    ]
    return [
        list(jaxpr.consts),
        list(jaxpr.effects),
        len(inputs),
        [variable.aval for variable in variables],
        equations,
        list(map(describe_atom, jaxpr.outvars)),
    ]


def _has_identical_items(first_items: Any, second_items: Any) -> bool:
    return all(first is second for first, second in zip(first_items, second_items, strict=True))


def _find_jaxprs(value: Any) -> Iterator[Any]:
    if isinstance(value, Jaxpr):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _find_jaxprs(item)


def _find_code(value: Any, visited_ids: set[int]) -> Iterator[Any]:
    """Yield the jaxprs and the user's callables that a high primitive or a parameter refers to."""
    if id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    if isinstance(value, Jaxpr) or _is_user_callable(value):
        yield value
        return
    for item in _list_references(value):
        yield from _find_code(item, visited_ids)


def _list_references(value: Any) -> Sequence[Any]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, HiPrim):
        return list(value.params.values())
    if isinstance(value, jax.stages.Traced):
        return [value.jaxpr]
    if isinstance(value, WrappedFun):
        return [value.f, value.transforms]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        return [contents for cell in value.__closure__ or () for contents in read_cell(cell)]
    return [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else []


def read_cell(cell: types.CellType) -> list[Any]:
    """Return a list of the value of a closure's variable, which is empty if it has none."""
    try:
        return [cell.cell_contents]
    except ValueError:
        # The enclosing function never assigned this variable.
        return []


def _is_user_callable(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return not value.__code__.co_filename.startswith(_LIBRARY_DIRECTORIES)
    if not callable(value) or isinstance(value, type | functools.partial | types.MethodType):
        return False
    return type(value).__module__.partition(".")[0] not in ("jax", "jaxlib", "jaxml")


def _is_nested_jaxpr_possibly_stale(jaxpr: Any) -> bool:
    """Return whether a nested jaxpr is the user's code, or `may_be_stale` itself.

    The result is cached, since JAX's library functions have the same jaxpr in every trace.
    """
    if jaxpr not in _nested_staleness_cache:
        _nested_staleness_cache[jaxpr] = _is_user_jaxpr(jaxpr) or may_be_stale(jaxpr)
    return _nested_staleness_cache[jaxpr]


def _is_user_jaxpr(jaxpr: Any) -> bool:
    """Return whether `jaxpr` may be a trace of the user's code, from its source file name.

    The trace of a callable object has no file name. The methods of a `jnp.frompyfunc` are defined
    in JAX's ufunc_api.py, but are jitted with the user's function inlined.
    """
    filename = jaxpr.debug_info.func_filename
    if filename is None or filename.endswith("ufunc_api.py"):
        return True
    return not filename.startswith(_LIBRARY_DIRECTORIES)


def _has_user_rule(equation: Any) -> bool:
    if not has_custom_derivative(equation):
        return False
    code = _find_code(tuple(equation.params.values()), set())
    return not all(isinstance(item, Jaxpr) for item in code)


def _build_param_key(value: Any) -> Hashable:
    if isinstance(value, Jaxpr):
        if value not in _nested_key_cache:
            _nested_key_cache[value] = build_jaxpr_key(value), build_values_key(value.consts)
        return _nested_key_cache[value]
    if isinstance(value, tuple | list):
        return tuple(map(_build_param_key, value))
    if isinstance(value, HiPrim):
        return _build_high_primitive_key(value)
    # A custom derivative rule is wrapped anew in each trace, so its key is its source location.
    if hasattr(value, "debug_info"):
        return value.debug_info.func_src_info
    if callable(value) and hasattr(value, "__code__"):
        return value.__code__
    return value if isinstance(value, Hashable) else object()


def _build_high_primitive_key(primitive: Any) -> Hashable:
    """Return the cache key of a high primitive.

    Its functions are new objects in each trace, so they are keyed by their code objects and by the
    jaxprs that they hold.
    """
    if _is_user_callable(primitive):
        expansion = jax.make_jaxpr(lambda *args: primitive.expand(*args))(*primitive.in_avals)
        programs = [expansion]
    else:
        programs = [item for item in _find_code(primitive, set()) if isinstance(item, Jaxpr)]
    params = list(map(_replace_with_source, primitive.params.values()))
    return type(primitive), *map(_build_param_key, (primitive.out_avals_flat, params, programs))


def _replace_with_source(value: Any) -> Any:
    """Return the code object of a function, or any other value unchanged."""
    if not callable(value) or isinstance(value, type | HiPrim):
        return value
    function = inspect.unwrap(value)
    if isinstance(function, functools.partial):
        return _replace_with_source(function.func)
    return getattr(function, "__code__", type(function))
