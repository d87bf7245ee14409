"""Layers that several networks share. Weights are float32, and `dtype` is that of a product's operands and result."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Key, UInt8

from jaxwir.nn.ops import Maps, upsample

Images = UInt8[Array, "batch height width 3"]
Logits = Float[Array, "batch classes"]
Channels = Float[Array, " channels"]


class Standardise(nnx.Module):
    """Pixels to zero mean and unit variance, by the training set's figures for each colour."""

    def __init__(self, mean: np.typing.ArrayLike, std: np.typing.ArrayLike) -> None:
        self.mean, self.std = (nnx.Variable(jnp.asarray(x, jnp.float32)) for x in (mean, std))

    def __call__(self, images: Images) -> Maps:
        return (images - self.mean[...]) / self.std[...]


def normal(key: Key[Array, ""], shape: Sequence[int], std: float) -> Array:
    """Draws from N(0, `std`²). They are cut from draws of a few sizes, since each size is slow to compile."""
    step = 2**16 if math.prod(shape) <= 2**16 else 2**20
    return _cut(jax.random.normal(key, (-(-math.prod(shape) // step) * step,)), std, tuple(shape))


@functools.partial(jax.jit, static_argnums=2)
def _cut(draws: Array, std: float, shape: tuple[int, ...]) -> Array:
    return std * draws[: math.prod(shape)].reshape(shape)


def convolve(x: Maps, kernel: Float[Array, "size size k n"], stride: int, padding: tuple[int, int]) -> Maps:
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (stride, stride), (padding, padding), dimension_numbers=layout)


class Conv(nnx.Module):
    """A square convolution without bias. Its weights start from N(0, `std`²), by default He's 2 / fan-out.

    A `padded` one gives ⌈side / stride⌉ pixels a side. Odd kernels are centred, as with PyTorch's
    `padding=size // 2`, which at stride 2 is not XLA's "SAME".
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        padded: bool = True,
        std: float | None = None,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        std = math.sqrt(2 / (size * size * outputs)) if std is None else std
        self.kernel = nnx.Param(normal(rngs.params(), (size, size, inputs, outputs), std))
        self.stride, self.padding, self.dtype = stride, ((size - 1) // 2, size // 2) if padded else (0, 0), dtype

    def __call__(self, x: Maps) -> Maps:
        return convolve(x.astype(self.dtype), self.kernel[...].astype(self.dtype), self.stride, self.padding)


class UpsampledConv(Conv):
    """Upsampling to a given size, and then a convolution at stride 1."""

    def __call__(self, x: Maps, height: int, width: int) -> Maps:  # type: ignore[override]
        return super().__call__(upsample(x, height, width))


def moments(x: Float[Array, "*lead channels"]) -> tuple[Channels, Channels]:
    """Each channel's mean and variance, in float32."""
    x, axes = x.astype(jnp.float32), tuple(range(x.ndim - 1))
    mean = x.mean(axes)
    return mean, jnp.maximum(jnp.square(x).mean(axes) - jnp.square(mean), 0)


class BatchNorm(nnx.Module):
    """y = γ (x - μ) / √(σ² + ε) + β for each channel, with the batch's μ and σ² in training (Ioffe and Szegedy 2015).

    As in PyTorch, the running statistics have momentum 0.1, and their variance is unbiased.
    `channels` is a number, for γ = 1, or each channel's first γ.
    """

    MOMENTUM = 0.1
    EPSILON = 1e-5

    def __init__(self, channels: int | ArrayLike) -> None:
        ones = np.ones(np.shape(channels) or channels, np.float32)  # type: ignore[arg-type]
        self.scale = nnx.Param(jnp.asarray(channels if np.ndim(channels) else ones, jnp.float32))
        self.bias = nnx.Param(jnp.asarray(0 * ones))
        self.mean, self.var = nnx.BatchStat(jnp.asarray(0 * ones)), nnx.BatchStat(jnp.asarray(ones))
        self.use_running_average = False

    def update(self, mean: Channels, var: Channels, count: int) -> None:
        """Move the running statistics towards those of a batch with `count` values in each channel."""
        mean, var = lax.stop_gradient((mean, var))
        self.mean[...] += self.MOMENTUM * (mean - self.mean[...])
        self.var[...] += self.MOMENTUM * (var * (count / max(count - 1, 1)) - self.var[...])

    def __call__(self, x: Float[Array, "*lead channels"]) -> Float[Array, "*lead channels"]:
        if self.use_running_average:
            mean, var = self.mean[...], self.var[...]
        else:
            mean, var = moments(x)
            self.update(mean, var, x.size // x.shape[-1])
        return ((x - mean) * (self.scale[...] * lax.rsqrt(var + self.EPSILON)) + self.bias[...]).astype(x.dtype)


class ConvNorm(nnx.Module):
    """A convolution and its batch norm."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.conv = Conv(inputs, outputs, size, stride=stride, dtype=dtype, rngs=rngs)
        self.norm = BatchNorm(outputs)

    def __call__(self, x: Maps) -> Maps:
        return self.norm(self.conv(x))


class GDN(nnx.Module):
    """Generalised divisive normalisation: yᵢ = xᵢ / √(βᵢ + Σⱼ γᵢⱼ xⱼ²), in float32.

    It starts from β = 1 and γ = 0.1 I. The parameters are square roots, so β > 0 and γ ≥ 0 after
    any update. The roots of γ start a little above zero, where their gradient would vanish.
    """

    MIN_BETA = 1e-6
    FIRST_ROOT = 2.0**-14

    def __init__(self, channels: int) -> None:
        self.beta_root = nnx.Param(jnp.full(channels, (1 - self.MIN_BETA) ** 0.5, jnp.float32))
        self.gamma_root = nnx.Param(jnp.sqrt(0.1 * jnp.eye(channels) + self.FIRST_ROOT**2))

    @property
    def beta(self) -> Channels:
        return jnp.square(self.beta_root[...]) + self.MIN_BETA

    @property
    def gamma(self) -> Float[Array, "channels channels"]:
        return jnp.square(self.gamma_root[...])

    def _energy(self, x: Array) -> Array:
        return self.beta + jnp.matmul(jnp.square(x.astype(jnp.float32)), self.gamma.T, precision="highest")

    def __call__(self, x: Array) -> Array:
        return x * lax.rsqrt(self._energy(x))


class InverseGDN(GDN):
    """The decoder's counterpart of GDN: yᵢ = xᵢ √(βᵢ + Σⱼ γᵢⱼ xⱼ²)."""

    def __call__(self, x: Array) -> Array:
        return x * jnp.sqrt(self._energy(x))


class PReLU(nnx.Module):
    """A leaky ReLU with a learned slope for each channel."""

    def __init__(self, channels: int) -> None:
        self.slope = nnx.Param(jnp.full(channels, 0.25, jnp.float32))

    def __call__(self, x: Array) -> Array:
        return jnp.where(x > 0, x, self.slope[...] * x).astype(x.dtype)
