"""The baseline that sends a JPEG through an ideal channel code, to the unsplit network on the server.

The device knows the mean SNR but not the fade, so it sends at one rate. The frame arrives if the capacity
of its fade reaches that rate. An outage, or a picture that does not fit, is a wrong answer.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from PIL import Image

from jaxwir.channels import Link
from jaxwir.data import jpegs
from jaxwir.data.dataset import Split
from jaxwir.evaluation import sweep
from jaxwir.evaluation.estimators import Plan
from jaxwir.evaluation.inference import Frozen, Lazy
from jaxwir.systems.e2e.evaluation import classify

QUALITIES = (3, 8, 15, 25, 40, 60, 80, 95)
_RATES = np.unique(8 * np.round(2 ** np.arange(2, 16, 1 / 8))).astype(int)  # whole bytes, 9% apart
_UNKNOWN = -1


class Choice(NamedTuple):
    side: int
    bits: int

    def __str__(self) -> str:
        return f"{self.side} pixels in {self.bits} bits"


class _Ladder:
    """Pictures shrunk to one side: their bits at each quality, and the network's answers as they are needed."""

    def __init__(self, network: Frozen, examples: Split, side: int) -> None:
        self._network, self._examples, self._side = network, examples, side
        self.bits = np.array(
            [[jpegs.bits(jpegs.encode(small, q)) for q in QUALITIES] for small in map(self._small, examples.images)]
        )
        self._ranks = np.full(self.bits.shape, _UNKNOWN)

    def _small(self, pixels: np.ndarray) -> Image.Image:
        return jpegs.resized(Image.fromarray(pixels), self._side)

    def _answer(self, rows: np.ndarray, rungs: np.ndarray) -> None:
        images, labels = self._examples.images, self._examples.labels

        def fetch(picked: np.ndarray) -> np.ndarray:
            files = (jpegs.encode(self._small(images[rows[i]]), QUALITIES[rungs[i]]) for i in picked)
            return np.stack([jpegs.decode(file, images.shape[1]) for file in files])

        inputs = Lazy(len(rows), fetch), labels[rows]
        self._ranks[rows, rungs] = self._network.collect(classify, inputs, out_of=len(images), title="jpeg")[1]

    def ranks(self, rates: np.ndarray) -> Int[np.ndarray, "rates images"]:
        """The true class's rank, with each picture at the best quality that fits. If none fits, it is a miss."""
        fits = self.bits <= rates[:, None, None]
        rungs, sent = len(QUALITIES) - 1 - fits[..., ::-1].argmax(-1), fits.any(-1)
        rows, needed = np.broadcast_to(np.arange(len(self.bits)), rungs.shape), np.zeros(self.bits.shape, bool)
        needed[rows[sent], rungs[sent]] = True
        if (missing := needed & (self._ranks == _UNKNOWN)).any():
            self._answer(*np.nonzero(missing))
        return np.where(sent, self._ranks[rows, rungs], sweep.TOP)


class Jpeg:
    """For each SNR, the side and the rate are those that do best on the validation images."""

    def __init__(self, network: Frozen, validation: Split, test: Split) -> None:
        self._sizes, size = (len(validation), len(test)), test.images.shape[1]
        self._sides = [side for step in range(7) for side in (8 << step, 12 << step) if side < size] + [size]
        self._validation, self._test = (
            functools.cache(functools.partial(_Ladder, network, examples)) for examples in (validation, test)
        )

    def _choose(self, plan: Plan, capacities: np.ndarray) -> list[Choice]:
        rates, rows = _RATES[: max(np.searchsorted(_RATES, capacities.max(), "right"), 1)], np.arange(len(capacities))
        arrives = np.array([plan.scores(rows, capacities >= rate).mean(1) for rate in rates])
        accuracies = []
        for side in self._sides:
            accuracies.append((self._validation(side).ranks(rates) == 0).mean(1))
            if self._validation(side).bits.min() > rates[-1]:  # nor will a larger picture fit
                break
        expected = np.array(accuracies)[..., None] * arrives
        best = np.unravel_index(expected.reshape(-1, arrives.shape[1]).argmax(0), expected.shape[:2])
        return [Choice(self._sides[side], int(rates[rate])) for side, rate in zip(*best, strict=True)]

    def scores(self, link: Link, plan: Plan, symbols: int, seed: int) -> tuple[sweep.Scores, list[Choice]]:
        draws = zip(self._sizes, (seed + 1, seed), strict=True)  # the choice does not see the test's fades either
        on_validation, on_test = (sweep.capacities(link, plan, symbols, *draw) for draw in draws)
        choices, rows, found = self._choose(plan, on_validation), np.arange(len(on_test)), []
        for point, (side, bits) in enumerate(choices):
            (ranks,), arrives = self._test(side).ranks(np.array([bits])), plan.scores(rows, on_test >= bits)[point]
            found.append([arrives * (ranks < k) for k in (1, sweep.TOP)])
        return np.swapaxes(found, 0, 1), choices
