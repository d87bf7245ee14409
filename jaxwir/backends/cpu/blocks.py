"""Control of memory traffic, which bounds these networks more than arithmetic does.

XLA writes most intermediates to memory. Those of a whole batch overflow the cache, so
`blockwise` runs a few images at a time. `keep` names the few arrays that a backward pass stores.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree

from jaxwir.backends.cpu import ops
from jaxwir.backends.cpu.planar.maps import AnyMaps, Planar

BLOCK_PIXELS = 1024

KEPT = jax.checkpoint_policies.save_only_these_names("kept")
"""The `jax.checkpoint` policy that stores what passed through `keep`, and computes the rest again."""

Work = Callable[..., PyTree]
_Tree = TypeVar("_Tree")


def _named(x: Array) -> Array:
    return ops.from_bits(checkpoint_name(ops.to_bits(x), "kept"))


_keep = jax.custom_jvp(lambda x: x)
_keep.defjvp(lambda xs, tangents: (_named(xs[0]), tangents[0]))


def keep[Tree](tree: Tree) -> Tree:
    """The same, marked to be stored under the `KEPT` policy."""
    return jax.tree.map(_keep, tree)


def _each(tree: PyTree, if_planar: Callable, if_array: Callable) -> PyTree:
    def is_planar(x: Any) -> bool:
        return isinstance(x, Planar)

    return jax.tree.map(lambda x: if_planar(x) if is_planar(x) else if_array(x), tree, is_leaf=is_planar)


def shares(per_image: tuple) -> tuple[tuple[str, ...], int]:
    """The mesh's axes that the batch is spread over, and the images in a block."""
    shapes = [x.shape for x in jax.tree.leaves(per_image, lambda x: isinstance(x, Planar))]
    images, pixels = shapes[0][0], max(shape[1] * shape[2] for shape in shapes if len(shape) == 4)
    mesh = jax.sharding.get_abstract_mesh()
    axes = mesh.axis_names if mesh.size > 1 and images % mesh.size == 0 else ()
    local = images // mesh.size if axes else images
    sizes = (n for n in range(1, 2 * BLOCK_PIXELS // pixels + 2) if local % n == 0)
    return axes, min(sizes, key=lambda n: abs(math.log(n * pixels / BLOCK_PIXELS)))


def _loop(step: Work, axes: tuple[str, ...], weights: PyTree, blocks: tuple, totals: PyTree) -> tuple[PyTree, PyTree]:
    """Call `step(weights, *block)` on every block of every device. Add its first results up, and stack its second."""

    def on_one_device(weights: PyTree, blocks: tuple) -> tuple[PyTree, PyTree]:
        def body(total: PyTree, block: tuple) -> tuple[PyTree, PyTree]:
            summand, result = step(weights, *ops.from_bits(block))
            return jax.tree.map(lambda x, more: x + more.ravel(), total, summand), ops.to_bits(result)

        total, results = lax.scan(body, jax.tree.map(lambda x: jnp.zeros(x.size, x.dtype), totals), blocks)
        return jax.tree.map(lambda x, like: x.reshape(like.shape), lax.psum(total, axes), totals), results

    if axes:
        specs = PartitionSpec(), PartitionSpec(axes)
        on_one_device = jax.shard_map(on_one_device, in_specs=specs, out_specs=specs, check_vma=False)
    total, results = on_one_device(weights, ops.to_bits(blocks))
    return total, ops.from_bits(results)


class _Job(NamedTuple):
    work: Work
    axes: tuple[str, ...]
    measures: bool
    hands_on: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _blockwise(job: _Job, weights: PyTree, blocks: tuple) -> tuple:
    def step(*args: PyTree) -> tuple[None, PyTree]:
        result = job.work(*args)
        return None, (result, result.power_sums() if job.measures else None)

    return *_loop(step, job.axes, weights, blocks, None)[1], blocks[0] if job.hands_on else None


def _forward(job: _Job, weights: PyTree, blocks: tuple) -> tuple[PyTree, tuple]:
    result, *rest = _blockwise(job, weights, blocks)
    result = jax.tree.map(_named, result) if job.measures else result
    return (result, *rest), (weights, blocks, result if job.measures else None)


def _backward(job: _Job, saved: tuple, grads: tuple) -> tuple[PyTree, tuple]:
    def step(weights: PyTree, block: tuple, result: PyTree, grads: tuple) -> tuple[PyTree, tuple]:
        grad, sums_grad, handed_grad = grads
        grad = grad.with_power_gradient(result, sums_grad[0]) if job.measures else grad
        weights_grad, first, *rest = jax.vjp(job.work, weights, *block)[1](grad)
        return weights_grad, ((first + handed_grad).astype(first.dtype) if job.hands_on else first, *rest)

    weights, *per_image = saved
    return _loop(step, job.axes, weights, (*per_image, grads), weights)


_blockwise.defvjp(_forward, _backward)


def _run(work: Work, weights: PyTree, per_image: tuple, measures: bool, hands_on: bool) -> tuple:
    axes, size = shares(per_image)
    blocks = _each(per_image, lambda x: x.in_blocks_of(size), lambda x: x.reshape(-1, size, *x.shape[1:]))
    results = _blockwise(_Job(work, axes, measures, hands_on), weights, blocks)
    return _each(results, lambda x: x, lambda x: x.reshape(-1, *x.shape[2:]))


def blockwise(work: Work, weights: PyTree, maps: AnyMaps, *per_image: PyTree) -> PyTree:
    """`work(weights, maps, *per_image)`, for work in which no image affects another's result.

    `work` must get every traced value through its arguments. The first axes of its results that are not
    `Planar` are joined. The backward pass runs it again, less whatever the gradient does not need.
    """
    return _run(work, weights, (maps, *per_image), False, False)[0]


def measured(work: Work, weights: PyTree, maps: AnyMaps, *, hands_on: bool = False) -> tuple[Planar, Array, Any]:
    """`blockwise` for work that gives `Planar`, which are kept. Also their `power_sums`, found in the same pass.

    With `hands_on`, the third result is `maps`. Later work that reads it there has its gradient added in this pass too.
    """
    return _run(work, weights, (maps,), True, hands_on)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scan(body: Work, carry: PyTree, each: PyTree) -> tuple[PyTree, PyTree]:
    """`lax.scan`, with no gradient through the stacked results. It carries bfloat16 as bits, in both passes."""
    return _scan_bits(body, carry, each)


def _scan_bits(body: Work, carry: PyTree, each: PyTree, *, reverse: bool = False) -> tuple[PyTree, PyTree]:
    def step(*args: PyTree) -> PyTree:
        return ops.to_bits(body(*ops.from_bits(args)))

    return ops.from_bits(lax.scan(step, ops.to_bits(carry), ops.to_bits(each), reverse=reverse))


def _scan_forward(body: Work, carry: PyTree, each: PyTree) -> tuple[PyTree, PyTree]:
    def step(carry: PyTree, own: PyTree) -> PyTree:
        carry, pull_back, result = jax.vjp(body, carry, own, has_aux=True)
        return carry, (result, pull_back)

    carry, (results, pull_backs) = _scan_bits(step, carry, each)
    return (carry, results), pull_backs


def _scan_backward(_body: Work, pull_backs: PyTree, grads: PyTree) -> tuple[PyTree, PyTree]:
    return _scan_bits(lambda grad, pull_back: pull_back(grad), grads[0], pull_backs, reverse=True)


scan.defvjp(_scan_forward, _scan_backward)
