"""Control of memory traffic, which bounds these networks more than arithmetic does.

XLA writes most intermediates to memory. On a CPU those of a whole batch overflow the cache, so
`blockwise` runs a few images at a time. `keep` names the few arrays that a backward pass stores.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree

from jaxwir.nn import ops

BLOCK_PIXELS = 2048

KEPT = jax.checkpoint_policies.save_only_these_names("kept")
"""The `jax.checkpoint` policy that stores what passed through `keep`, and computes the rest again."""

Work = Callable[..., PyTree]


@jax.custom_jvp
def keep(x: Array) -> Array:
    """x, marked to be stored under the `KEPT` policy."""
    return x


keep.defjvp(lambda xs, tangents: (ops.from_bits(checkpoint_name(ops.to_bits(xs[0]), "kept")), tangents[0]))


def _loop(step: Work, weights: PyTree, per_image: tuple, *, summed: bool) -> tuple[PyTree, PyTree]:
    """Call `step(weights, *block)` on every block of every device, and join its second results.

    Its first results are added up if `summed`, and then have the shape of `weights`.
    """
    images = len(per_image[0])
    pixels = max(x.shape[1] * x.shape[2] for x in jax.tree.leaves(per_image) if x.ndim == 4)
    mesh = jax.sharding.get_abstract_mesh()
    axes = mesh.axis_names if mesh.size > 1 and images % mesh.size == 0 else ()
    local = images // mesh.size if axes else images
    size = max(n for n in range(1, max(BLOCK_PIXELS // pixels, 1) + 1) if local % n == 0)

    def on_one_device(weights: PyTree, per_image: tuple) -> tuple[PyTree, PyTree]:
        def body(total: PyTree, block: tuple) -> tuple[PyTree, PyTree]:
            summand, result = step(weights, *ops.from_bits(block))
            return jax.tree.map(jnp.add, total, summand), ops.to_bits(result)

        blocks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), per_image)
        total, results = lax.scan(body, jax.tree.map(jnp.zeros_like, weights) if summed else None, blocks)
        return lax.psum(total, axes), jax.tree.map(lambda x: x.reshape(local, *x.shape[2:]), results)

    if axes:
        specs = PartitionSpec(), PartitionSpec(axes)
        on_one_device = jax.shard_map(on_one_device, in_specs=specs, out_specs=specs, check_vma=False)
    total, results = on_one_device(weights, ops.to_bits(per_image))
    return total, ops.from_bits(results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _blockwise(work: Work, weights: PyTree, per_image: tuple) -> PyTree:
    return _loop(lambda *args: (None, work(*args)), weights, per_image, summed=False)[1]


def _backward(work: Work, saved: tuple, grad: PyTree) -> tuple[PyTree, tuple]:
    weights, per_image = saved

    def step(weights: PyTree, *block: PyTree) -> tuple[PyTree, tuple]:
        weights_grad, *block_grads = jax.vjp(work, weights, *block[:-1])[1](block[-1])
        return weights_grad, tuple(block_grads)

    return _loop(step, weights, (*per_image, grad), summed=True)


_blockwise.defvjp(lambda work, *args: (_blockwise(work, *args), args), _backward)


def blockwise(work: Work, weights: PyTree, maps: ops.Maps, *per_image: PyTree) -> PyTree:
    """`work(weights, maps, *per_image)`, for work in which no image affects another's result.

    `work` must get every traced value through its arguments. The backward pass runs it again,
    less whatever the gradient does not need. Accelerators take the batch whole.
    """
    if not ops.on_cpu():
        return work(weights, maps, *per_image)
    return _blockwise(work, weights, (maps, *per_image))
