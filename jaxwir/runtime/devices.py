"""Which devices do the work, in what precision, and how a batch is spread over them."""

import contextlib
import functools
import math
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxwir.errors import JaxwirError, blamed_on
from jaxwir.io.files import cache_folder
from jaxwir.runtime import allocator, hosts

MOST_CPU_DEVICES = 8
_FEWEST_TRAINED = 4  # images for each CPU device; with fewer, waiting for the others at every norm costs more

_XLA_FLAGS = {
    # Unrolling short channel loops makes LLVM vectorise the wrong loop, at a third of the speed.
    "xla_backend_extra_options": "xla_cpu_disable_loop_unrolling=1",
    "xla_cpu_prefer_vector_width": "512",
    # The devices have a core each, so no operations could run side by side. This order reuses cached memory sooner.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # XLA aborts when one CPU device waits 40 s for another, as after a laptop's sleep.
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": "600",
    "xla_cpu_collective_call_terminate_timeout_seconds": "1000000",
}


def _cores() -> int:
    """Those that XLA may use."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(os.environ.get("PJRT_NPROC", own))


def spare_a_core() -> None:
    """Keep XLA off one core, for a server's Python. Call it before `prepare`."""
    os.environ.setdefault("PJRT_NPROC", str(max(_cores() - 1, 1)))


@functools.cache
def prepare() -> None:
    """Tune the whole process, before JAX's first computation, and `start`. Whatever the user has set stays as it is."""
    flags = os.environ.get("XLA_FLAGS", "")
    ours = [f"--{name}={value}" for name, value in _XLA_FLAGS.items() if name not in flags]
    os.environ["XLA_FLAGS"] = " ".join([flags, *ours]).strip()
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in flags:
        # Cores that each own a part of the batch are faster than cores that share every small operation.
        with contextlib.suppress(RuntimeError):  # JAX is already running
            jax.config.update("jax_num_cpu_devices", min(2 ** int(math.log2(_cores())), MOST_CPU_DEVICES))
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    allocator.keep_freed_blocks()
    start()


def start() -> None:
    """Join the other hosts and check the platform, if JAXWIR_COORDINATOR and JAXWIR_PLATFORM ask for that."""
    hosts.connect()
    if wanted := os.environ.get("JAXWIR_PLATFORM"):
        with blamed_on(f"starting JAX for JAXWIR_PLATFORM={wanted}"):
            found = jax.default_backend()
        if found != wanted:
            raise JaxwirError(f"JAXWIR_PLATFORM asks for a {wanted}, but JAX found only a {found}")


def compute_dtype(precision: str) -> DTypeLike:
    """The type of matrix operands. "auto" is bfloat16 wherever the hardware multiplies it natively."""
    if precision != "auto":
        return jnp.dtype(precision)
    cpu = Path("/proc/cpuinfo")
    native = jax.default_backend() != "cpu" or (cpu.exists() and "avx512_bf16" in cpu.read_text())
    return jnp.dtype(jnp.bfloat16 if native else jnp.float32)


@functools.cache
def mesh_for(batch_size: int, *, training: bool = False) -> Mesh:
    """A one-axis mesh over as many devices as share the batch evenly."""
    most = jax.device_count()
    if training and jax.default_backend() == "cpu" and not hosts.several():
        most = min(most, max(batch_size // _FEWEST_TRAINED, 1))
    count = max(n for n in range(1, most + 1) if batch_size % n == 0)
    if hosts.several() and count < jax.device_count():  # a process with no share could not take part
        raise JaxwirError(f"a batch_size of {batch_size} cannot be shared by the {jax.device_count()} devices")
    return Mesh(np.array(jax.devices()[:count]), ("batch",))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batched(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec("batch"))


def describe(mesh: Mesh) -> str:
    used = f"{mesh.size}" if mesh.size == jax.device_count() else f"{mesh.size} of {jax.device_count()}"
    return f"{used} x {jax.devices()[0].device_kind}"


def room_for_data(mesh: Mesh) -> int:
    """The bytes of training data that each device may hold: a quarter of its memory, or a share of 1 GiB on CPUs."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit // 4 if limit else 2**30 // mesh.size
