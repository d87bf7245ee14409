"""SNRs and gains as users write them."""

import math
from collections.abc import Iterable

from jaxwir.errors import JaxwirError

MOST_POINTS = 10_000
MOST_GAINS = 201
LIMIT_DB = 200

Snrs = str | float | Iterable[float]


def _numbers(items: Iterable, spec: Snrs, noun: str = "SNR") -> list[float]:
    try:
        numbers = [float(item) for item in items]
    except (TypeError, ValueError):
        raise JaxwirError(f"cannot read the {noun}s {spec!r}; write 10, 0,5,10 or start:stop:step, in dB") from None
    if not numbers or not all(abs(number) <= LIMIT_DB for number in numbers):
        raise JaxwirError(f"{noun}s must be one or more numbers between -{LIMIT_DB} and {LIMIT_DB} dB")
    return numbers


def _items(spec: Snrs, separator: str) -> Iterable:
    if isinstance(spec, str):
        return spec.strip().strip("[]()").rstrip(",").split(separator)
    return spec if isinstance(spec, Iterable) else [spec]


def _expand(item: str | float, noun: str) -> list[float]:
    if not (isinstance(item, str) and ":" in item):
        return _numbers([item], item, noun)
    start, stop, step, *extra = [*_numbers(item.split(":"), item, noun), 1.0]
    if len(extra) > 1 or abs(step) < 1e-6 or (stop - start) / step < 0:
        raise JaxwirError(f"the {noun} range {item!r} must be start:stop:step, with a step from start towards stop")
    steps = min((stop - start) / step + 1e-9, MOST_POINTS)
    return [start + index * step for index in range(math.floor(steps) + 1)]


def points(spec: Snrs, noun: str = "SNR", most: int = MOST_POINTS) -> list[float]:
    """The distinct SNRs of a number, a list, or text such as "0,5,10" or "-5:25:1". A range includes both ends."""
    found: set[float] = set()
    for item in _items(spec, ","):
        found.update(round(point, 6) + 0.0 for point in _expand(item, noun))
        if len(found) > most:
            raise JaxwirError(f"a sweep takes at most {most:,} {noun}s")
    return sorted(_numbers(found, spec, noun))


def single(spec: Snrs, noun: str = "SNR") -> float:
    first, *more = points(spec, noun)
    if more:
        raise JaxwirError(f"give one {noun}; sweep takes a list")
    return first


def gains(spec: Snrs) -> list[float]:
    return points(spec, "gain", MOST_GAINS)


def interval(spec: Snrs) -> tuple[float, float]:
    """The ends of a training SNR: one number, a pair, or text such as "0:20"."""
    ends = _numbers(_items(spec.replace(",", ":") if isinstance(spec, str) else spec, ":"), spec)
    if len(ends) > 2 or ends[0] > ends[-1]:
        raise JaxwirError(f"train_snr_db must be one SNR or low:high, not {spec!r}")
    return ends[0], ends[-1]
