"""One image's message as bytes: the mask, the quantiser's range, and its indices for the sent cells."""

import numpy as np

from jaxwir.errors import JaxwirError
from jaxwir.nn.sensing import PEAK_BITS, Code
from jaxwir.systems.uav.model import Layout


def pack(mask: np.ndarray, code: Code, bits: int) -> bytes:
    """Bits go most significant first, the range is a big-endian float32, and zeros fill the last byte."""
    peak = np.unpackbits(np.array([code.peak], ">f4").view(np.uint8))
    indices = np.asarray(code.indices[code.sent], np.uint16).reshape(-1, 1) >> np.arange(bits)[::-1] & 1
    return np.packbits(np.concatenate([mask, peak, indices.ravel()])).tobytes()


def unpack(message: bytes, layout: Layout, measurements: int, bits: int) -> Code:
    blocks, stream = layout.grid**2, np.unpackbits(np.frombuffer(message, np.uint8))
    mask = stream[:blocks].astype(bool)
    if not (len(mask) == blocks and mask.any() and len(message) == -(-layout.bits(mask) // 8)):
        raise JaxwirError(f"a message of {len(message):,} bytes does not fit its mask; is it cut, or from another run?")
    (peak,), sent = np.packbits(stream[blocks : blocks + PEAK_BITS]).view(">f4"), layout.cells(mask)
    if not 0 < peak < 1e6:
        raise JaxwirError(f"a message's range is {peak}, so it is damaged")
    indices = np.zeros((*sent.shape, measurements), np.uint16)
    indices[sent] = (
        stream[blocks + PEAK_BITS : layout.bits(mask)].reshape(-1, measurements, bits) @ 2 ** np.arange(bits)[::-1]
    )
    return Code(indices, peak, sent)  # type: ignore[arg-type]
