"""SNRs as users write them."""

import math
from collections.abc import Iterable

from jaxwir.errors import JaxwirError

MOST_POINTS = 10_000
LIMIT_DB = 200

Snrs = str | float | Iterable[float]


def _numbers(items: Iterable, spec: Snrs) -> list[float]:
    try:
        numbers = [float(item) for item in items]
    except (TypeError, ValueError):
        raise JaxwirError(f"cannot read the SNRs {spec!r}; write 10, 0,5,10 or start:stop:step, in dB") from None
    if not numbers or not all(abs(number) <= LIMIT_DB for number in numbers):
        raise JaxwirError(f"SNRs must be one or more numbers between -{LIMIT_DB} and {LIMIT_DB} dB")
    return numbers


def _items(spec: Snrs, separator: str) -> Iterable:
    if isinstance(spec, str):
        return spec.strip().strip("[]()").rstrip(",").split(separator)
    return spec if isinstance(spec, Iterable) else [spec]


def _expand(item: str | float) -> list[float]:
    if not (isinstance(item, str) and ":" in item):
        return _numbers([item], item)
    start, stop, step, *extra = [*_numbers(item.split(":"), item), 1.0]
    if len(extra) > 1 or abs(step) < 1e-6 or (stop - start) / step < 0:
        raise JaxwirError(f"the SNR range {item!r} must be start:stop:step, with a step that leads from start to stop")
    steps = min((stop - start) / step + 1e-9, MOST_POINTS)
    return [start + index * step for index in range(math.floor(steps) + 1)]


def points(spec: Snrs) -> list[float]:
    """The distinct SNRs of a number, a list, or text such as "0,5,10" or "-5:25:1". A range includes both ends."""
    found: set[float] = set()
    for item in _items(spec, ","):
        found.update(round(point, 6) + 0.0 for point in _expand(item))
        if len(found) > MOST_POINTS:
            raise JaxwirError(f"a sweep takes at most {MOST_POINTS:,} SNRs")
    return sorted(_numbers(found, spec))


def interval(spec: Snrs) -> tuple[float, float]:
    """The ends of a training SNR: one number, a pair, or text such as "0:20"."""
    ends = _numbers(_items(spec.replace(",", ":") if isinstance(spec, str) else spec, ":"), spec)
    if len(ends) > 2 or ends[0] > ends[-1]:
        raise JaxwirError(f"train_snr_db must be one SNR or low:high, not {spec!r}")
    return ends[0], ends[-1]
