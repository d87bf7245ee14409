"""Accelerators that XLA can compile for on a machine that has none."""

import contextlib
import importlib.metadata
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jaxwir.errors import JaxwirError, blamed_on, suggest

ALLOCATED_SHARE = 0.75  # of a GPU's memory, which JAX takes by default


class Target(NamedTuple):
    title: str
    memory_bytes: int
    properties: dict[str, Any]  # the other fields of XLA's GpuDeviceInfoProto

    def description(self) -> str:
        """As a GpuTargetConfigProto in text."""
        fields = self.properties | {"device_memory_size": self.memory_bytes}
        device = " ".join(f"{name}: {value}" for name, value in fields.items())
        software = 'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }'
        return f'gpu_device_info {{ {device} }} {software} device_description_str: "{self.title}"'


_HOPPER = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "dnn_version": '"9.10.0"',
    **dict.fromkeys(("runtime_version", "driver_version", "compile_time_toolkit_version"), '"13.0.0"'),
}
TARGETS = {"h100": Target("NVIDIA H100 80GB HBM3", 84_942_979_072, _HOPPER)}


@contextlib.contextmanager
def _option(name: str, value: Any) -> Iterator[None]:
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """In this context, nothing is read from JAX's persistent cache or written to it."""
    try:
        with _option("jax_enable_compilation_cache", False):
            compilation_cache.reset_cache()  # JAX remembers whether it uses the cache
            yield
    finally:
        compilation_cache.reset_cache()


def mesh(name: str) -> Mesh:
    """A mesh of one such device. Programs compile for it, and cannot run."""
    if name not in TARGETS:
        raise JaxwirError(f"there is no target {name!r}; {suggest(name, TARGETS)}")
    plugins = [entry for entry in importlib.metadata.entry_points(group="jax_plugins") if "cuda" in entry.name]
    if not plugins:
        raise JaxwirError(f"compiling for the {name} needs JAX's CUDA plugin, though no GPU: pip install '.[cuda]'")

    def describe() -> Mesh:
        found = topologies.get_topology_desc("", "cuda", target_config=TARGETS[name].description(), topology="1x1x1")
        return Mesh(np.array(found.devices), ("batch",))

    jax.devices()  # once JAX is running, it does not try to start the plugin's backend
    with blamed_on("JAX's CUDA plugin"):
        try:
            return describe()
        except NotImplementedError:  # with no GPU, the plugin registers itself only if JAX is limited to other devices
            with _option("jax_platforms", "cpu"):
                plugins[0].load().initialize()
            return describe()
