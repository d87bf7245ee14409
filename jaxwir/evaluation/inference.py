"""Run a frozen model over many inputs, in equal batches spread over the devices."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxwir.backends import relaid
from jaxwir.io import progress
from jaxwir.runtime import devices, hosts, pure


@functools.partial(jax.jit, static_argnames=("function", "blueprint", "static"))
def _apply(function: Callable, blueprint: pure.Blueprint, static: tuple, weights: pure.Weights, *args: PyTree) -> Any:
    return relaid(lambda weights: function(blueprint(weights), *static, *args), blueprint(weights))(weights)


@dataclasses.dataclass(frozen=True)
class Lazy:
    """An input too large to hold, whose rows are made a batch at a time."""

    count: int
    fetch: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.fetch(rows)


Inputs = tuple[np.ndarray | Lazy, ...]


class Call(NamedTuple):
    """The arguments of a `Frozen.map`, for compiling it with no data. Each input is one row of any values."""

    function: Callable
    inputs: tuple[np.ndarray | np.generic, ...]
    shared: tuple = ()
    static: tuple = ()
    trips: Callable[[int], int] = lambda _size: 1  # of its outermost loop, in a batch of this size


def _per_device(values: int, most: int = 2048, pixels: int = 2**23) -> int:
    """For inputs of this many values each: enough to keep a device busy, and little enough to fit.

    The defaults suit an accelerator.
    """
    return 1 << min(max(3 * pixels // values, 1), most).bit_length() - 1


def _batch_size(count: int, values: int, cpu_most: int) -> int:
    per_device = _per_device(values, cpu_most, 2**19) if jax.default_backend() == "cpu" else _per_device(values)
    size, multiple = min(per_device * jax.device_count(), 1 << (count - 1).bit_length()), jax.device_count()
    return -(-size // multiple) * multiple if hosts.several() else size


class Frozen:
    """A model in inference mode, with its weights on the devices."""

    def __init__(self, model: nnx.Module) -> None:
        self.blueprint, self._weights = pure.split(model)
        self._placed: dict[int, pure.Weights] = {}

    def module(self) -> Any:
        return self.blueprint(jax.tree.map(jnp.asarray, self._weights))

    def _on(self, mesh: Mesh) -> pure.Weights:
        if mesh.size not in self._placed:
            self._placed[mesh.size] = hosts.put(self._weights, devices.replicated(mesh))
        return self._placed[mesh.size]

    def compiled(self, function: Callable, example: np.ndarray) -> Callable[[np.ndarray], PyTree]:
        """`function(model, None, batch)` for batches shaped like this one, with the least delay. It is run once."""
        mesh = devices.mesh_for(len(example))
        weights, batch = self._on(mesh), hosts.put(example, devices.batched(mesh))
        with jax.set_mesh(mesh):
            program = _apply.lower(function, self.blueprint, (), weights, None, batch).compile()

        def run(batch: np.ndarray) -> PyTree:
            return jax.tree.map(np.asarray, program(weights, None, batch))

        run(example)
        return run

    def trace(self, call: Call, mesh: Mesh) -> tuple[jax.stages.Traced, int]:
        """The program that `map` runs on a mesh of accelerators, which may be absent, and the call's `trips`."""
        size = _per_device(call.inputs[0].size) * mesh.size

        def outline(x: Any, *rows: int) -> jax.ShapeDtypeStruct:
            own, place = jax.typeof(x), (devices.batched if rows else devices.replicated)(mesh)
            return jax.ShapeDtypeStruct((*rows, *own.shape), own.dtype, sharding=place, weak_type=own.weak_type)

        weights, shared = jax.tree.map(outline, (self._weights, call.shared))
        batch = [outline(row, size) for row in (np.int32(0), *call.inputs)]
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return _apply.trace(call.function, self.blueprint, call.static, weights, *batch, *shared), call.trips(size)

    def map(
        self,
        function: Callable,
        inputs: Inputs,
        *shared: PyTree,
        static: tuple = (),
        title: str = "",
        out_of: int = 0,
        cpu_most: int = 32,
    ) -> Iterator[tuple[np.ndarray, PyTree]]:
        """For each batch: its rows, and `function(model, *static, rows, *inputs[rows], *shared)` as NumPy arrays.

        The last batch is padded, so one compiled program serves all. `function` and `static` key that program.
        If the inputs are part of a larger job, `out_of` is its size, and all its parts share the program.
        `cpu_most` bounds the inputs that each CPU device takes at a time.
        """
        count = len(inputs[0])
        size = _batch_size(max(count, out_of), inputs[0][np.zeros(1, int)].size, cpu_most)
        mesh = devices.mesh_for(size)
        weights, shared = self._on(mesh), shared and hosts.put(shared, devices.replicated(mesh))

        def start(first: int) -> PyTree:
            rows = np.arange(first, first + size).clip(max=count - 1)
            batch = rows, *(array[rows] for array in inputs)
            batch = hosts.put(batch, devices.batched(mesh)) if mesh.size > 1 else batch  # the call itself is quicker
            with jax.set_mesh(mesh):
                return _apply(function, self.blueprint, static, weights, *batch, *shared)

        if count <= size:
            yield np.arange(count), jax.tree.map(lambda x: hosts.gather(x)[:count], start(0))
            return
        with progress.bar(title, count, "image") as bar:
            following = start(0)
            for first in range(0, count, size):
                # The next batch is under way before this one is awaited, so that the devices never wait for the host.
                result, following = following, start(first + size) if first + size < count else None
                real = min(size, count - first)
                yield np.arange(first, first + real), jax.tree.map(lambda x, n=real: hosts.gather(x)[:n], result)
                bar.update(real)

    def collect(self, function: Callable, inputs: Inputs, *shared: PyTree, **options: Any) -> PyTree:
        """All the results of `map`, joined."""
        batches = [result for _, result in self.map(function, inputs, *shared, **options)]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
