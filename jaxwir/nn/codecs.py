"""The compression encoder and decoder that stand on either side of the channel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxwir.channels import Values, mean_power
from jaxwir.config.plugins import sizes
from jaxwir.errors import JaxwirError
from jaxwir.nn import ops
from jaxwir.nn import rival_codecs as rivals
from jaxwir.nn.layers import GDN, BatchNorm, Conv, InverseGDN, PReLU, UpsampledConv

Codec = tuple[nnx.Module, nnx.Module]


class Encoder(nnx.Module):
    """2x2 conv at stride 2, GDN, and an average over what pixels remain."""

    def __init__(self, channels: int, values: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.conv = Conv(channels, values, 2, stride=2, dtype=dtype, rngs=rngs)
        self.gdn = GDN(values)

    def __call__(self, features: ops.Maps) -> Values:
        return self.gdn(self.conv(features)).mean((1, 2))


class SnrGate(nnx.Module):
    """Scales each value by a learned function of the received power.

    The symbols were sent at unit power, so the power after equalisation tells the instantaneous
    SNR γ: it is 1 + 1/γ with zero-forcing, and γ / (1 + γ) with MMSE. No side information is needed.
    """

    def __init__(self, values: int, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(1, 32, bias_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.gain = nnx.Linear(32, values, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, values: Values) -> Values:
        log_power = jnp.log(mean_power(values) + 1e-6)
        return values * 2 * jax.nn.sigmoid(self.gain(jnp.tanh(self.hidden(log_power))))


class Decoder(nnx.Module):
    """2x2 transposed conv, inverse GDN, upsampling to the features' size, 3x3 conv, BN and PReLU."""

    def __init__(self, shape: tuple[int, ...], values: int, adaptive: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.height, self.width, channels = shape
        self.gate = SnrGate(values, rngs) if adaptive else None
        # On a single pixel, a 2x2 transposed conv is a 1x1 conv that writes four pixels.
        self.spread = Conv(values, 4 * values, 1, dtype=dtype, rngs=rngs)
        self.gdn = InverseGDN(values)
        self.conv = UpsampledConv(values, channels, 3, dtype=dtype, rngs=rngs)
        self.norm = BatchNorm(channels)
        self.activation = PReLU(channels)

    def __call__(self, values: Values) -> ops.Maps:
        if self.gate is not None:
            values = self.gate(values)
        x = self.gdn(self.spread(values[:, None, None]).reshape(len(values), 2, 2, -1))
        return self.activation(self.norm(self.conv(x, self.height, self.width)))


def _require_maps(codec: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 3:
        raise JaxwirError(f"the {codec} codec needs features of height, width and channels, but the cut gives {shape}")


def gdn(
    *, shape: tuple[int, ...], symbols: int, adaptive: bool = False, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
) -> Codec:
    """The paper's codec, for features of this height, width and depth. `adaptive` adds an `SnrGate`."""
    _require_maps("gdn", shape)
    return Encoder(shape[-1], 2 * symbols, dtype, rngs), Decoder(shape, 2 * symbols, adaptive, dtype, rngs)


def linear(*, shape: tuple[int, ...], symbols: int, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> Codec:
    """For a late cut: an average over the pixels, and one dense layer with BN on either side of the channel."""
    _require_maps("linear", shape)
    widths = [shape[-1], 2 * symbols]
    return rivals.DenseEncoder(widths, dtype, rngs), rivals.DenseDecoder(shape, widths[::-1], dtype, rngs)


def dense(
    *,
    shape: tuple[int, ...],
    symbols: int,
    hidden: Sequence[int] = (2048, 512),
    dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs,
) -> Codec:
    """JSCC AE's codec: dense layers from the pooled features through the `hidden` widths, and back."""
    _require_maps("dense", shape)
    widths = [shape[-1], *sizes("hidden", hidden, 16_384), 2 * symbols]
    return rivals.DenseEncoder(widths, dtype, rngs), rivals.DenseDecoder(shape, widths[::-1], dtype, rngs)


def bottlenet(*, shape: tuple[int, ...], symbols: int, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> Codec:
    """BottleNet++'s codec: a strided conv, BN and a sigmoid; a transposed conv, BN and a ReLU."""
    _require_maps("bottlenet", shape)
    arguments = shape, 2 * symbols, dtype, rngs
    return rivals.BottleNetEncoder(*arguments), rivals.BottleNetDecoder(*arguments)


def deepjscc(*, shape: tuple[int, ...], symbols: int, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> Codec:
    """DeepJSCC-VGG16's codec: a strided conv, GDN and PReLU, and a decoder that undoes them and upsamples."""
    _require_maps("deepjscc", shape)
    arguments = shape, 2 * symbols, dtype, rngs
    return rivals.StridedEncoder(*arguments), rivals.StridedDecoder(*arguments)
