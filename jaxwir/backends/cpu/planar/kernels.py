"""A convolution's geometry, and its weights as a CPU multiplies them."""

import dataclasses
import functools
from typing import NamedTuple

import jax
from jax.typing import DTypeLike
from jaxtyping import Array


class Window(NamedTuple):
    """A square kernel's size and stride, the zeros before and after each axis of its input, and its input channels."""

    size: int
    stride: int
    padding: tuple[int, int]
    inputs: int

    def outputs(self, side: int) -> int:
        return (side + sum(self.padding) - self.size) // self.stride + 1

    def mirrored(self) -> "Window":
        """The taps in reverse order, at stride 1. Only the padding before them counts."""
        return self._replace(stride=1, padding=(self.size - 1 - self.padding[0], 0))


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["values", "backward", "trained"], meta_fields=["window", "dtype"]
)
@dataclasses.dataclass(frozen=True)
class Kernel:
    """A convolution's weights as matrices. Operands are rounded to `dtype`, and summed in float32."""

    window: Window
    dtype: DTypeLike
    values: Array
    backward: Array | None = None  # what the input's gradient reads, if that is worth making ahead
    trained: Array | None = None  # what takes the weights' gradient, if `values` does not
