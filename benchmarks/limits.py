"""What the hardware allows: its measured product rate and memory bandwidth, and the time that they leave a case."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import seconds
from jaxwir.runtime import devices


def _best_s(function: Callable, shape: tuple[int, ...], dtype: jnp.dtype) -> float:
    """With an array of this shape on each device."""
    count = jax.device_count()
    x = jax.device_put(np.ones((count, *shape), dtype), devices.batched(devices.mesh_for(count)))
    compiled = jax.jit(jax.vmap(function))
    return min(seconds(lambda: compiled(x).block_until_ready()) for _ in range(12)) / count


@functools.cache
def rates(size: str) -> dict[str, float]:
    side, values = {"cpu": (1536, 2**26), "accelerator": (8192, 2**29), "tiny": (64, 2**12)}[size]
    product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
    product_s = _best_s(lambda x: product(x, x), (side, side), devices.compute_dtype("auto"))  # type: ignore[arg-type]
    return {"flop_per_s": 2 * side**3 / product_s, "bytes_per_s": 4 * values / _best_s(jnp.sum, (values,), jnp.float32)}  # type: ignore[arg-type]


def least_s(flop: float, read: float, size: str) -> float:
    """For work of this many operations, which must read this many bytes."""
    return max(flop / rates(size)["flop_per_s"], read / rates(size)["bytes_per_s"])


@torch.inference_mode()
def flop(function: Callable, one_input: np.ndarray) -> int:
    """Twice the MACs of the convolutions and dense layers, as they are defined. Winograd's method needs fewer."""
    with FlopCounterMode(display=False) as counter:
        function(torch.tensor(one_input[None]))
    return counter.get_total_flops()


def of_network(twin: torch.nn.Module, image: np.ndarray, images: int, calls: int, *, trained: bool = False) -> dict:
    """A result's `flop` and `bytes`. A call reads 2 bytes a weight; a step moves it, its gradient and its momentum."""
    weights, forward = sum(parameter.numel() for parameter in twin.parameters()), flop(twin.eval(), image)
    return {
        "flop": (3 if trained else 1) * forward * images,
        "bytes": (24 if trained else 2) * weights * calls + image.nbytes * images,
    }
