"""Vectors at 8 bits a value, for links that carry bits. It runs under JAX, and with NumPy alone.

A packet is one byte e and then one byte q for each value, which stands for (q - 128) / 127 · 2^((e - 128) / 8).
"""

import math
from typing import Any

_STEPS_PER_OCTAVE = 8


def _scale(exponent: Any) -> Any:
    return 2 ** ((exponent - 128) / _STEPS_PER_OCTAVE) / 127


def pack(values: Any) -> Any:
    """From float32 (..., n) to uint8 (..., n + 1), at the smallest scale that holds the largest value."""
    xp = values.__array_namespace__()
    largest = xp.maximum(xp.max(xp.abs(values), axis=-1, keepdims=True), 1e-9)
    exponent = xp.clip(xp.ceil(_STEPS_PER_OCTAVE / math.log(2) * xp.log(largest)) + 128, 0, 255)
    codes = xp.clip(xp.round(values / _scale(exponent)), -127, 127) + 128
    return xp.concatenate([exponent, codes], axis=-1).astype(xp.uint8)


def unpack(packets: Any) -> Any:
    numbers = packets.astype("float32")
    return (numbers[..., 1:] - 128) * _scale(numbers[..., :1])
