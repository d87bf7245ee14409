"""A model's many small weights as a few large arrays, so that an update takes a few kernels and not one for each."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxwir.runtime.pure import Weights


@dataclasses.dataclass(frozen=True)
class Buffers:
    """Each buffer holds its weights one after another: as a vector, or as a stack of matrices of one shape."""

    members: dict[tuple[str, tuple[int, ...]], dict[str, tuple[int, ...]]]  # by the buffer's type and matrix shape

    @classmethod
    def of(cls, weights: Weights, matrices: Mapping[str, tuple[int, int]]) -> "Buffers":
        """Like weights of successive units lie side by side, so that a form can read them as one slice."""
        members: dict = {}
        for name, x in sorted(weights.items(), key=lambda item: item[0].split(".")[-2:]):
            members.setdefault((x.dtype.name, matrices.get(name, ())), {})[name] = x.shape
        return cls(members)

    def join(self, weights: Mapping[str, Any]) -> list[Any]:
        """NumPy arrays stay NumPy arrays, here and in `split`."""
        xp = np if all(isinstance(x, np.ndarray) for x in weights.values()) else jnp
        return [
            xp.concatenate([weights[name].reshape(-1, *matrix) for name in shapes])
            for (_, matrix), shapes in self.members.items()
        ]

    def split(self, buffers: list[Any]) -> Weights:
        weights: Weights = {}
        for buffer, ((_, matrix), shapes) in zip(buffers, self.members.items(), strict=True):
            ends = list(itertools.accumulate(math.prod(shape) // math.prod(matrix) for shape in shapes.values()))
            parts = buffer.__array_namespace__().split(buffer, ends[:-1])
            weights |= {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
        return weights
