"""Run a frozen model over many inputs, in equal batches spread over the devices."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import PyTree

from jaxwir import devices, progress, pure


@functools.partial(jax.jit, static_argnames=("function", "blueprint", "static"))
def _apply(function: Callable, blueprint: pure.Blueprint, static: tuple, weights: pure.Weights, *args: PyTree) -> Any:
    return function(blueprint(weights), *static, *args)


class Frozen:
    """A model in inference mode, with its weights on the devices."""

    def __init__(self, model: nnx.Module) -> None:
        self.blueprint, self._weights = pure.split(model)
        self._placed: dict[int, pure.Weights] = {}

    def map(
        self, function: Callable, inputs: tuple[np.ndarray, ...], *shared: PyTree, static: tuple = (), title: str = ""
    ) -> Iterator[tuple[np.ndarray, PyTree]]:
        """For each batch: its rows, and `function(model, *static, rows, *inputs[rows], *shared)` as NumPy arrays.

        The last batch is padded, so one compiled program serves all. `function` and `static` key that program.
        """
        count = len(inputs[0])
        per_device = max((2**15 if jax.default_backend() == "cpu" else 2**19) * 3 // max(inputs[0][0].size, 3072), 1)
        size = min(per_device * jax.device_count(), 1 << (count - 1).bit_length())
        mesh = devices.mesh_for(size)
        if mesh.size not in self._placed:
            self._placed[mesh.size] = jax.device_put(self._weights, devices.replicated(mesh))
        shared = jax.device_put(shared, devices.replicated(mesh))
        with progress.bar(title, count, "image") as bar:
            for start in range(0, count, size):
                rows, real = np.arange(start, start + size).clip(max=count - 1), min(size, count - start)
                batch = jax.device_put((rows, *(array[rows] for array in inputs)), devices.batched(mesh))
                with jax.set_mesh(mesh):
                    result = _apply(function, self.blueprint, static, self._placed[mesh.size], *batch, *shared)
                yield rows[:real], jax.tree.map(lambda array, real=real: np.asarray(array)[:real], result)
                bar.update(real)

    def collect(self, function: Callable, inputs: tuple[np.ndarray, ...], *shared: PyTree, **options: Any) -> PyTree:
        """All the results of `map`, joined."""
        batches = [result for _, result in self.map(function, inputs, *shared, **options)]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
