"""Device placement: sharding, transfers, the thread pool and retries after out-of-memory errors."""

import contextlib
import contextvars
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxml.runtime import compilation, jax_settings
from jaxml.runtime.arrays import Array, is_random_key
from jaxml.runtime.config import get_config

_MIN_CHUNK_ELEMENT_COUNT = 1 << 10

_is_worker = contextvars.ContextVar("is_worker", default=False)
"""Whether this thread belongs to the pool. A worker that waited for the pool could deadlock."""


@dataclass(frozen=True)
class DevicePlacement:
    """The devices on which one fit runs.

    Attributes:
        devices: The devices from `devices=`. If it is empty, JAX's default device is used.
        halving_count: How many times out-of-memory errors have halved the chunk or block size.
        batch_member_count: The number of members in the whole fit, over all its partitions.
    """

    devices: tuple[Any, ...] = ()
    halving_count: int = 0
    batch_member_count: int = 1

    @property
    def device_count(self) -> int:
        return max(1, len(self.devices))

    @property
    def is_cpu(self) -> bool:
        platform = self.devices[0].platform if self.devices else compilation.get_default_platform()
        return platform == "cpu" and not get_config().emulates_accelerator

    @property
    def is_single_cpu(self) -> bool:
        return self.device_count == 1 and self.is_cpu

    @property
    def thread_count(self) -> int:
        """One thread for each CPU core; two for an accelerator, to overlap compute and transfer."""
        return _count_cores() if self.is_cpu else 2

    @property
    def chunk_element_count(self) -> int:
        """The target number of array elements in one compiled call, over all devices."""
        config = get_config()
        if self.is_cpu:
            return self.device_count * (config.cpu_chunk_element_count >> self.halving_count)
        return self.device_count * (config.accelerator_chunk_element_count >> self.halving_count)

    @property
    def memory_budget_bytes(self) -> int:
        """The memory that one call, or the resident data, may use on each device.

        It is a third of the free memory, since two calls may run concurrently. It is 0, meaning no
        limit, for a CPU, which reports no memory statistics.
        """
        stats = None if self.is_cpu else self._get_local_device().memory_stats()
        return max(1, (stats["bytes_limit"] - stats["bytes_in_use"]) // 3) if stats else 0

    def call_compiled(
        self,
        function: Callable[..., Any],
        static_arguments: tuple[Any, ...],
        *arguments: Any,
        compiler_options: compilation.CompilerOptions = compilation.SERIAL_COMPILER_OPTIONS,
    ) -> Any:
        """Run `compilation.call_compiled` on one chunk or block, within the memory budget."""
        return compilation.call_compiled(
            function,
            static_arguments,
            *arguments,
            compiler_options=compiler_options,
            memory_budget_bytes=self.memory_budget_bytes,
            may_use_host=False,
        )

    def put_on_devices(self, tree: Any, should_shard: bool) -> Any:
        """Put each leaf on `devices`: sharded on axis 0 if `should_shard`, and else replicated.

        If `devices` is empty, `tree` is returned unchanged. Under `jax.distributed`, every process
        passes the same arrays and reads only its local shards.
        """
        if not self.devices:
            return tree
        mesh = Mesh(np.array(self.devices), ("devices",), axis_types=(AxisType.Auto,))

        def put_array(array: Array) -> Array:
            spec = PartitionSpec("devices") if should_shard and array.ndim else PartitionSpec()
            sharding = NamedSharding(mesh, spec)
            if sharding.is_fully_addressable:
                return jax.device_put(array, sharding)
            if is_random_key(array):
                key_data = put_array(np.asarray(jax.random.key_data(array)))
                return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(array))
            return jax.make_array_from_callback(
                array.shape, sharding, np.asarray(array).__getitem__
            )

        with jax_settings.use_supported_settings():
            return jax.tree.map(put_array, tree)

    def put_on_local_device(self, array: Array) -> Array:
        """Put `array` on the first local device in `devices`, so that computations run there."""
        if not self._local_devices:
            return array
        with jax_settings.use_supported_settings():
            return jax.device_put(array, self._local_devices[0])

    @contextlib.contextmanager
    def use_local_device(self) -> Iterator[None]:
        """Make the first local device in `devices` the default, for direct calls of JAX."""
        device = self._local_devices[0] if self._local_devices else jax.default_device.value
        with jax_settings.use_supported_settings(), jax.default_device(device):
            yield

    def put_resident(self, tree: Any, should_shard: bool) -> Any:
        """Apply `put_on_devices` to arrays that many calls will use.

        If `devices` is empty and the default device is an accelerator, they are put on that.
        """
        if self.devices or self.is_cpu:
            return self.put_on_devices(tree, should_shard)
        with jax_settings.use_supported_settings():
            return jax.device_put(tree)

    def fetch_to_host(self, array: Array) -> Array:
        """Return the whole of a possibly sharded `array` as a NumPy array, on every process."""
        if self.device_count == 1 or array.is_fully_addressable or array.is_fully_replicated:
            return np.asarray(array)
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(array, tiled=True)

    def map_in_threads(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """Return `map(function, items)`, evaluated in the thread pool where possible.

        XLA runs a small CPU program on one core, so each core needs its own calling thread. Sharded
        calls run sequentially, because their collectives must execute in order.
        """
        if len(items) < 2 or self.device_count > 1 or _is_worker.get():
            return map(function, items)

        # The context holds NumPy's error state and the `ExecutionConfig`. JAX's settings are
        # thread-local.
        context = contextvars.copy_context()
        settings = jax_settings.get_followed_values()

        def run_item(item: Any) -> Any:
            _is_worker.set(True)
            with jax_settings.use_followed_values(settings), jax_settings.use_supported_settings():
                return function(item)

        return _get_thread_pool(self.thread_count).map(
            lambda item: context.copy().run(run_item, item), items
        )

    def _get_local_device(self) -> Any:
        device = self._local_devices[0] if self._local_devices else jax.default_device.value
        return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]

    @property
    def _local_devices(self) -> list[Any]:
        return [device for device in self.devices if device.process_index == jax.process_index()]


def run_with_memory_retries[Result](
    function: Callable[[DevicePlacement], Result], placement: DevicePlacement
) -> Result:
    """Return `function(placement)`, with retries in smaller chunks or blocks if out of memory.

    The error is re-raised once `placement.chunk_element_count` is below `_MIN_CHUNK_ELEMENT_COUNT`.
    """
    while True:
        try:
            return function(placement)
        except (compilation.DeviceMemoryError, jax.errors.JaxRuntimeError) as error:
            is_out_of_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            if not is_out_of_memory or placement.chunk_element_count < _MIN_CHUNK_ELEMENT_COUNT:
                raise
            halving_count = math.ceil(math.log2(getattr(error, "required_memory_ratio", 2)))
        max_halving_count = (
            placement.chunk_element_count.bit_length() - _MIN_CHUNK_ELEMENT_COUNT.bit_length() + 1
        )
        placement = replace(
            placement, halving_count=placement.halving_count + min(halving_count, max_halving_count)
        )


def create_placement(devices: Any, member_count: int = 1) -> DevicePlacement:
    """Return the placement for `devices=`: None, one JAX device or an iterable of them."""
    if devices is None:
        return DevicePlacement(batch_member_count=member_count)
    device_tuple = tuple(devices) if isinstance(devices, Iterable) else (devices,)
    if not device_tuple or not all(isinstance(device, jax.Device) for device in device_tuple):
        raise ValueError(f"devices must be JAX devices, such as jax.devices(); not {devices!r}")
    return DevicePlacement(device_tuple, batch_member_count=member_count)


@functools.cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, "jaxml")


@functools.cache
def _count_cores() -> int:
    """Return the number of CPU cores that this process may use, capped at 16."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    return min(core_count or 1, 16)
