"""Layers that backbones and codecs share."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from jaxwir.nn import layouts, ops
from jaxwir.nn.blocks import blockwise, keep
from jaxwir.nn.feature_maps import AnyMaps, FeatureMaps, Interleaved

Images = UInt8[Array, "batch height width 3"]
Channels = Float[Array, " channels"]
_Maps = TypeVar("_Maps", Array, FeatureMaps)


class Affine(NamedTuple):
    """x ↦ scale x + shift, for each channel."""

    scale: Channels
    shift: Channels

    def __call__(self, x: _Maps) -> _Maps:
        return x * self.scale + self.shift


class Standardise(nnx.Module):
    """Pixels to zero mean and unit variance, by the training set's figures for each colour."""

    def __init__(self, mean: np.typing.ArrayLike, std: np.typing.ArrayLike) -> None:
        self.mean, self.std = (nnx.Variable(jnp.asarray(x, jnp.float32)) for x in (mean, std))

    def __call__(self, images: Images) -> Array:
        if not ops.on_cpu():
            return (images - self.mean[...]) / self.std[...]
        # A loop over three colours would not be vectorised.
        mean, scale = (ops.written(jnp.tile(x, images.shape[2])) for x in (self.mean[...], 1 / self.std[...]))
        return ops.written((images.reshape(-1, len(mean)) - mean) * scale).reshape(images.shape)


class Conv(nnx.Module):
    """A convolution without bias, with He fan-out initialisation."""

    def __init__(
        self, inputs: int, outputs: int, size: int, *, stride: int = 1, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        std = (2 / (size * size * outputs)) ** 0.5
        self.kernel = nnx.Param(std * jax.random.normal(rngs.params(), (size, size, inputs, outputs)))
        self.stride, self.dtype = stride, dtype

    def maps(self, x: AnyMaps) -> FeatureMaps:
        """The convolution, left in the layout that the next one reads."""
        kernel = layouts.pack(self.kernel[...], self.dtype, pixels=int(np.prod(x.shape[:3])), stride=self.stride)
        return layouts.conv_to_maps(x, kernel)

    def __call__(self, x: ops.Maps) -> ops.Maps:
        return layouts.conv(x, self.kernel[...], self.dtype, stride=self.stride)

    def upsampled(self, x: ops.Maps, height: int, width: int) -> ops.Maps:
        """The convolution, at stride 1, of x enlarged to this size by repeating its pixels."""
        rows, columns = owners(height, x.shape[1]), owners(width, x.shape[2])
        if not ops.on_cpu():
            return self(x[:, rows][:, :, columns])
        # Each tap meets each of the few distinct pixels once, and a table of ones adds the products up in place.
        size, _, inputs, outputs = self.kernel.shape
        kernel, dtype = self.kernel[...].reshape(-1, inputs, outputs), self.dtype
        table = np.einsum("hia,wjb->hwijab", _sources(rows, size, x.shape[1]), _sources(columns, size, x.shape[2]))

        def work(kernel: Array, x: ops.Maps) -> ops.Maps:
            by_tap = jax.vmap(ops.matmul, (0, 0, None))(jnp.broadcast_to(x, (len(kernel), *x.shape)), kernel, dtype)
            products = ops.row_major(by_tap.swapaxes(0, 1).reshape(len(x), -1, outputs))
            tables = jnp.broadcast_to(table.reshape(height * width, -1), (len(x), height * width, products.shape[1]))
            return (tables @ products).reshape(len(x), height, width, outputs)

        return blockwise(work, kernel, x)


def owners(size: int, cells: int) -> Int[np.ndarray, " size"]:
    """The cell that each pixel of an axis lies in, when up to this many cells of one length cover it."""
    return np.arange(size) // -(-size // cells)


def _sources(origin: np.ndarray, size: int, count: int) -> Float[np.ndarray, "position tap source"]:
    """Along one axis, 1 where a tap at a position reads a copy of that source pixel."""
    padded = np.pad(origin, ((size - 1) // 2, size // 2), constant_values=-1)
    return (np.lib.stride_tricks.sliding_window_view(padded, size)[..., None] == np.arange(count)).astype(np.float32)


@jax.custom_vjp
def power_sums(x: FeatureMaps) -> tuple[FeatureMaps, Float[Array, "2 channels"]]:
    """Σx and Σx² for each channel, in a pass of their own. Read x from the result, and its gradients add up in one."""
    return x, blockwise(lambda _, x: x.power_sums(), None, x).sum(0)


power_sums.defvjp(lambda x: (power_sums(x), x), lambda x, grads: (grads[0].with_power_gradient(x, grads[1]),))


class BatchNorm(nnx.Module):
    """Batch normalisation that can hand out its scale and shift, for folding into a neighbour.

    It follows PyTorch: momentum 0.1, and an unbiased running variance. `scale` is the initial
    scale: ones for each channel, zeros for padding. A leading axis on it makes a stack of layers.
    """

    MOMENTUM = 0.1
    EPSILON = 1e-5

    def __init__(self, scale: ArrayLike) -> None:
        scale = jnp.asarray(scale, jnp.float32)
        self.scale = nnx.Param(scale)
        self.bias = nnx.Param(jnp.zeros_like(scale))
        self.mean = nnx.BatchStat(jnp.zeros_like(scale))
        self.var = nnx.BatchStat(jnp.ones_like(scale))
        self.use_running_average = False

    def _affine(self, mean: Channels, var: Channels) -> Affine:
        scale = self.scale[...] * (var + self.EPSILON) ** -0.5
        return Affine(scale, self.bias[...] - mean * scale)

    def fixed_affine(self) -> Affine:
        """What the layer does at inference."""
        return self._affine(self.mean[...], self.var[...])

    def observe(self, mean: Channels, mean_square: Channels, count: int) -> Affine:
        """What the layer does to a batch of `count` values with these moments. Updates the running statistics."""
        var = jnp.maximum(mean_square - jnp.square(mean), 0)
        self.mean[...] += self.MOMENTUM * (lax.stop_gradient(mean) - self.mean[...])
        self.var[...] += self.MOMENTUM * (lax.stop_gradient(var) * (count / max(count - 1, 1)) - self.var[...])
        return self._affine(mean, var)

    def affine(self, x: AnyMaps, sums: Float[Array, "*parts 2 channels"] | None = None) -> Affine:
        """What the layer does to this x, whose `power_sums` may be known already."""
        if self.use_running_average:
            return self.fixed_affine()
        x = x if isinstance(x, FeatureMaps) else Interleaved(x)
        sums = power_sums(x)[1] if sums is None else sums.reshape(-1, 2, x.shape[-1]).sum(0)
        mean, mean_square = keep(sums / x.pixels)
        return self.observe(mean, mean_square, x.pixels)

    def __call__(self, x: _Maps) -> _Maps:
        return self.affine(x)(x)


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
        return jnp.where(x > 0, x, self.slope[...] * x)
