"""`call_compiled`, the single entry point to compiled code, and its LRU cache of executables."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxml.runtime import disk_cache, jax_settings, jaxprs

EXECUTABLE_CACHE_SIZE = 64
"""The number of cached executables. Each uses up to 10 MB and 200 of the process's memory maps."""

BUILD_EVENT = "/jaxml/build_executable"
"""The `jax.monitoring` time span in which an executable is compiled or loaded from the disk."""

_MAX_HOST_ELEMENT_COUNT = 1 << 20
"""A CPU finishes a call with this many elements in about the time that transfers would take."""

_MAX_MOVED_ELEMENT_COUNT = 256
"""A larger array on an accelerator is the user's data, rather than a constant of their model."""

CompilerOptions = tuple[tuple[str, Any], ...]

DEFAULT_COMPILER_OPTIONS: CompilerOptions = (("xla_cpu_prefer_vector_width", 512),)
"""The default XLA options. Options apply only to programs that are compiled for a CPU."""

SERIAL_COMPILER_OPTIONS = (
    *DEFAULT_COMPILER_OPTIONS,
    ("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),
)
"""For a program that every core runs at once, or whose loops are too short to parallelise."""

SMALL_KERNEL_COMPILER_OPTIONS = (
    *SERIAL_COMPILER_OPTIONS,
    ("xla_cpu_experimental_ynn_fusion_type", ""),
    ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),
)
"""For kernels so small that calls of XLA's kernel library, or running them in parallel, cost more
than they save. The scheduler that reuses buffers most also leaves the least to run in parallel."""

UNOPTIMISED_COMPILER_OPTIONS = (*DEFAULT_COMPILER_OPTIONS, ("xla_backend_optimization_level", 0))
"""For a program whose run time is too short to justify the compile time of optimisation."""

_compilation_lock = threading.RLock()
_forked_after_start = threading.Event()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_child=lambda: _forked_after_start.set() if jaxprs.has_started() else None
    )


class DeviceMemoryError(MemoryError):
    """A program needs `required_memory_ratio` times the available device memory."""

    def __init__(self, required_memory_ratio: float) -> None:
        super().__init__(
            "the device has too little free memory for even the smallest chunk or block of this fit"
        )
        self.required_memory_ratio = required_memory_ratio


class UserCode:
    """The base class of pytree nodes that hold a trace of the user's code."""

    @property
    def has_derivative_rules(self) -> bool:
        """Whether the code has custom derivative rules, which JAX calls only during compilation."""
        raise NotImplementedError

    def check_rules_unchanged(self) -> None:
        """Raise ValueError if the derivative rules no longer behave as they did in the trace."""
        raise NotImplementedError


def call_compiled(
    function: Callable[..., Any],
    static_arguments: tuple[Any, ...],
    *arguments: Any,
    compiler_options: CompilerOptions = DEFAULT_COMPILER_OPTIONS,
    memory_budget_bytes: int = 0,
    may_use_host: bool = True,
) -> Any:
    """Return `function(*static_arguments, *arguments)`, computed by a cached executable.

    Args:
        function: The function to compile. Its identity is part of the cache key.
        static_arguments: Hashable leading arguments. Their values are part of the cache key.
        *arguments: Pytrees of arrays. Their structure, shapes, dtypes and shardings are part of
            the cache key.
        compiler_options: The XLA options for a CPU.
        memory_budget_bytes: The memory that the call may use on each device; 0 for no limit.
        may_use_host: Whether a small call runs on the CPU when the default device is not one.

    Raises:
        DeviceMemoryError: If the executable needs more than `memory_budget_bytes`. It is not run.
        RuntimeError: If this process was forked after JAX had started.
    """
    check_not_forked()
    leaves, treedef = jax.tree.flatten(arguments)
    host_device = _choose_host_device(leaves) if may_use_host else None
    device_context = jax.default_device(host_device) if host_device else contextlib.nullcontext()
    with device_context, jax_settings.use_supported_settings():
        signature = jax_settings.get_followed_values(), *map(_get_array_signature, leaves)
        program = _Program(function, static_arguments, compiler_options, treedef, signature)
        executable = program.get_executable(treedef, leaves)
        if memory_budget_bytes:
            _check_memory(executable, memory_budget_bytes)
        return executable(*leaves)


def use_full_precision() -> Any:
    """Return a context in which matrix products use the full precision of their dtype.

    A GPU would otherwise multiply float32 matrices with a 10-bit mantissa.
    """
    return jax.default_matmul_precision("highest")


def retrace_derivative_rules(tree: Any) -> Any:
    """Return a context in which to differentiate the `UserCode` nodes of `tree`.

    It bypasses JAX's trace caches if a node has a custom derivative rule, because the rule may call
    a function whose trace JAX cached before its closure changed.
    """
    if _find_code_with_rules(tree):
        return jax_settings.bypass_trace_caches()
    return contextlib.nullcontext()


def check_not_forked() -> None:
    """Raise RuntimeError if this process was forked after JAX had initialised its backends."""
    if _forked_after_start.is_set():
        raise RuntimeError(
            "this process was forked after JAX had started, so a fit in it would hang. Start "
            'workers with multiprocessing.get_context("spawn"), or use fit_batch'
        )


def get_default_platform() -> str:
    """Return the platform of JAX's default device, which `jax.default_device` may have changed."""
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device)


def _choose_host_device(leaves: list[Any]) -> Any:
    """Return the CPU for a call that is too small for an accelerator, unless the user chose one."""
    host_device = _find_host_beside_accelerator()
    if host_device is None or jax.default_device.value is not None:
        return None
    has_placed_array = any(
        isinstance(leaf, jax.Array) and (leaf.committed or _is_resident_data(leaf, host_device))
        for leaf in leaves
    )
    is_small = sum(leaf.size for leaf in leaves) <= _MAX_HOST_ELEMENT_COUNT
    return host_device if is_small and not has_placed_array else None


def _is_resident_data(array: jax.Array, host_device: Any) -> bool:
    return array.size > _MAX_MOVED_ELEMENT_COUNT and array.devices() != {host_device}


@functools.cache
def _find_host_beside_accelerator() -> Any:
    """Return the CPU device if the default backend is another, and else None."""
    if jax.default_backend() == "cpu":
        return None
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        # `JAX_PLATFORMS` may exclude the CPU.
        return None


def _check_memory(executable: Any, available_bytes: int) -> None:
    if usage := executable.memory_analysis():
        required_bytes = (
            usage.temp_size_in_bytes + usage.argument_size_in_bytes + usage.output_size_in_bytes
        )
        if required_bytes > available_bytes:
            raise DeviceMemoryError(required_bytes / available_bytes)


def _get_array_signature(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, getattr(array, "sharding", None)


@functools.lru_cache(maxsize=EXECUTABLE_CACHE_SIZE)
class _Program:
    """An entry of the executable cache, keyed by the arguments of the constructor.

    It loads or compiles on first use, under a lock, so that concurrent threads do so only once.
    `treedef` and `signature` serve only as parts of the key.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static_arguments: tuple[Any, ...],
        compiler_options: CompilerOptions,
        treedef: Any,
        signature: Hashable,
    ) -> None:
        self.function = functools.partial(function, *static_arguments)
        self.compiler_options = dict(compiler_options)
        self.executable: Any = None

    def get_executable(self, treedef: Any, leaves: list[Any]) -> Any:
        """Return the executable, and compile it first if necessary.

        `treedef` must be the current caller's. The equal one in the cache key may hold derivative
        rules whose closures have changed since.
        """
        if self.executable is None:
            start_time = time.time()
            with _compilation_lock, use_full_precision():
                self.executable = self.executable or self._build_executable(treedef, leaves)
            jax.monitoring.record_event_time_span(BUILD_EVENT, start_time, time.time())
        return self.executable

    def _build_executable(self, treedef: Any, leaves: list[Any]) -> Any:
        def call_with_leaves(*leaves: Any) -> Any:
            return self.function(*jax.tree.unflatten(treedef, leaves))

        arguments = jax.tree.unflatten(treedef, leaves)
        for code in _find_code_with_rules(arguments):
            code.check_rules_unchanged()
        with retrace_derivative_rules(arguments):
            definition = self.function, treedef
            return _compile_function(call_with_leaves, definition, leaves, self.compiler_options)


def _find_code_with_rules(tree: Any) -> list[UserCode]:
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, UserCode))
    return [node for node in nodes if isinstance(node, UserCode) and node.has_derivative_rules]


def _compile_function(
    function: Callable[..., Any],
    definition: Any,
    leaves: list[Any],
    compiler_options: dict[str, Any],
) -> Any:
    """Compile `function(*leaves)`, which `definition` determines, or load it from the disk."""
    committed_arrays = [leaf for leaf in leaves if getattr(leaf, "committed", False)]
    devices = [device for array in committed_arrays for device in array.devices()]
    platform = devices[0].platform if devices else get_default_platform()
    lower_program = functools.partial(_lower_function, function, leaves, platform)
    platform_options = compiler_options if platform == "cpu" else {}
    return disk_cache.load_or_compile(definition, lower_program, leaves, platform, platform_options)


def _lower_function(function: Callable[..., Any], leaves: list[Any], platform: str) -> Any:
    """Lower `function(*leaves)`. On a CPU, batched LAPACK calls are rewritten as loops."""
    traced: Any = jax.jit(function).trace(*leaves)
    if platform != "cpu":
        return traced.lower()
    # `lojax` expands the high primitives, whose factorisations the rewrite could not reach.
    jaxpr = traced.lojax.jaxpr
    output_treedef = jax.tree.structure(traced.out_info)
    rewritten_jaxpr = jaxprs.rewrite_jaxpr(jaxpr, jaxprs.rewrite_batched_lapack_call)
    if rewritten_jaxpr is not jaxpr:
        traced = jax.jit(
            lambda *args: jax.tree.unflatten(
                output_treedef, jaxprs.evaluate_jaxpr(rewritten_jaxpr, *jaxpr.consts, *args)
            )
        ).trace(*leaves)
    return traced.lower()
