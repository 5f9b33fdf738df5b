"""A trace of a user's function that is valid for every row count from some minimum."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax

from jaxml.runtime import jax_settings

_TRUSTED_PACKAGES = frozenset(["jax", "jaxlib", "jaxml"])

_UNSOUND_RESULTS: dict[str, bool | None] = {
    "__eq__": False,
    "__ne__": True,
    "__hash__": None,
    "__mod__": None,
    "__divmod__": None,
    "__floordiv__": None,
    "__str__": None,
    "__repr__": None,
}
"""Methods of a symbolic dimension through which Python code can branch on it without an error.

Each has the result that may be false for the actual row count, or None if any result may be.
"""


class UnsupportedPaddingError(ValueError):
    """A function cannot be evaluated on padded arrays with the result that it has without them."""


class SymbolicTrace(NamedTuple):
    """The jaxpr of a function of `(params, *columns)`.

    Attributes:
        jaxpr: Takes the leaves of `params`, then the columns.
        row_dimension: The symbolic length of the first axis of each column.
        min_row_count: The least value of `row_dimension` for which `jaxpr` is valid.
    """

    jaxpr: Any
    row_dimension: Any
    min_row_count: int


def trace_with_symbolic_rows(
    function: Callable[..., Any],
    params: Any,
    columns: Sequence[Any],
    min_row_count: int,
    should_check_branches: bool = False,
) -> SymbolicTrace:
    """Trace `function(params, *columns)`, of whose arguments only shapes and dtypes are read.

    Raises:
        UnsupportedPaddingError: If `should_check_branches`, and the function's Python code may
            have branched on the row count.
        Exception: Whatever the function raises if it needs a concrete row count, as `len` does.
    """
    # The second constraint holds for every n, and lets JAX simplify `jnp.roll(y, 1)`.
    constraints = [f"n >= {min_row_count}", "mod(-1, n) == n - 1"]
    (row_dimension,) = jax.export.symbolic_shape("n", constraints=constraints)
    abstract_params = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), params
    )
    abstract_columns = [
        jax.ShapeDtypeStruct((row_dimension, *column.shape[1:]), column.dtype) for column in columns
    ]
    branch_check = (
        _forbid_branches(type(row_dimension)) if should_check_branches else contextlib.nullcontext()
    )
    # A cached trace of a loop's body would miss a closure that has changed.
    with jax_settings.bypass_trace_caches(), branch_check:
        jaxpr = jax.make_jaxpr(lambda *args: function(*args))(abstract_params, *abstract_columns)
    return SymbolicTrace(jaxpr, row_dimension, min_row_count)


@contextlib.contextmanager
def _forbid_branches(dimension_type: type) -> Iterator[None]:
    """Raise on exit if the user's code obtained one of `_UNSOUND_RESULTS` in this thread.

    JAX evaluates `y.shape[0] == 30` to False for a symbolic shape, and the jaxpr has no record of
    it. A profile function observes the call without patching JAX.
    """
    results_by_code = {
        getattr(dimension_type, name).__code__: result for name, result in _UNSOUND_RESULTS.items()
    }
    method_names = []

    def record_call(frame: FrameType, event: str, result: Any) -> None:
        if event != "return" or frame.f_code.co_name not in _UNSOUND_RESULTS:
            return
        if frame.f_code not in results_by_code or not _is_called_by_user(frame):
            return
        if results_by_code[frame.f_code] in (None, result is True):
            method_names.append(frame.f_code.co_name)

    previous_function = sys.getprofile()
    sys.setprofile(record_call)
    try:
        yield
    finally:
        sys.setprofile(previous_function)
    if method_names:
        raise UnsupportedPaddingError(f"the function calls {method_names[0]} of its row count")


def _is_called_by_user(frame: FrameType) -> bool:
    """Return whether the nearest caller outside the standard library is the user's code."""
    caller = frame.f_back
    while caller is not None:
        package_name = caller.f_globals.get("__name__", "").partition(".")[0]
        if package_name not in sys.stdlib_module_names:
            return package_name not in _TRUSTED_PACKAGES
        caller = caller.f_back
    return False
