"""Which channel uses to simulate for a list of SNRs, and how to turn their outcomes into accuracies.

A pass sends every image once. An image's score at an SNR is a weighted mean of its passes.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse, special

PHASES = 16
"""Images take turns at this many offsets of the SNR lattice, so that no SNR between its nodes is missed."""

_TAIL = 1e-3
_Z95 = 1.959963984540054


@dataclasses.dataclass(frozen=True)
class Plan:
    """The passes to run. Image i has phase i mod len(weights), which raises its SNR by `phase_db` a step."""

    snr_db: Float[np.ndarray, " passes"]
    tags: Int[np.ndarray, " passes"]  # passes with one tag share their noise
    weights: list[sparse.csr_array]  # for each phase, (SNRs, passes) with rows that sum to 1
    phase_db: float = 0.0

    def scores(self, rows: np.ndarray, outcomes: Float[np.ndarray, "rows passes"]) -> Float[np.ndarray, "snrs rows"]:
        """The score of each of these images at each SNR."""
        found = np.empty((self.weights[0].shape[0], len(rows)))
        for phase, weights in enumerate(self.weights):
            own = rows % len(self.weights) == phase
            found[:, own] = weights @ outcomes[own].T
        return found


def drawn(snr_db: Float[np.ndarray, " snrs"], draws: int) -> Plan:
    """`draws` passes at each SNR. All SNRs see the same draws, which keeps a curve smooth."""
    weights = sparse.kron(sparse.eye_array(len(snr_db)), np.full((1, draws), 1 / draws), format="csr")
    return Plan(np.repeat(snr_db, draws), np.tile(np.arange(draws), len(snr_db)), [weights])


def weighted(snr_db: Float[np.ndarray, " snrs"], draws: int, k_factor: float) -> Plan:
    """AWGN passes on one lattice of instantaneous SNRs, weighted by the Rician law of |h|² about each mean SNR.

    The lattice depends only on the law and on `draws`, so an SNR's result does not depend on the rest
    of the list. Fades deeper than the 0.1% quantile count as that quantile, and likewise at the top.
    """
    scale = 2 * (k_factor + 1)

    def below(gain_db: np.ndarray) -> np.ndarray:
        return special.chndtr(scale * 10 ** (gain_db / 10), 2, 2 * k_factor)

    low, high = 10 * np.log10(special.chndtrix([_TAIL, 1 - _TAIL], 2, 2 * k_factor) / scale)
    # With no weight above 1 / draws, the variance is at most that of a mean of draws, whatever the model.
    grid, spacing = np.linspace(low, high, 1001, retstep=True)
    step = spacing / np.diff(below(grid)).max() / max(draws, 10)
    fine = step / PHASES

    first = np.floor((snr_db + low) / step).astype(int)
    nodes = first[:, None] + np.arange(int((high - low) / step) + 2)
    tags, columns = np.unique(nodes, return_inverse=True)
    rows = np.repeat(np.arange(len(snr_db)), nodes.shape[1])
    weights = []
    for phase in range(PHASES):
        gain_db = nodes * step + (phase - (PHASES - 1) / 2) * fine - snr_db[:, None]
        mass = PHASES * (below(gain_db + fine / 2) - below(gain_db - fine / 2))
        mass[:, 0] += below((nodes[:, 0] - 0.5) * step - snr_db)
        mass[:, -1] += 1 - below((nodes[:, -1] + 0.5) * step - snr_db)
        mass /= mass.sum(1, keepdims=True)
        weights.append(sparse.csr_array((mass.ravel(), (rows, columns.ravel())), shape=(len(snr_db), len(tags))))
    return Plan(tags * step - (PHASES - 1) / 2 * fine, tags, weights, fine)


class Accuracy(NamedTuple):
    """A mean score over images, with its 95% confidence interval."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def accuracy(total: np.ndarray, total_square: np.ndarray, images: int) -> Accuracy:
    """From the sums of scores in [0, 1] and of their squares: Wilson's interval, at the effective sample size.

    Scores of 0 or 1 give Wilson's own interval. Scores averaged over draws vary less, and count for more.
    """
    mean = np.clip(total / images, 0, 1)
    binomial, variance = mean * (1 - mean), total_square / images - mean**2
    # One image's worth of binomial variance keeps a handful of near-equal scores from looking certain.
    size = images * (binomial + 1 / images) / (np.maximum(variance, 0) + 1 / images)
    centre = mean + _Z95**2 / (2 * size)
    spread = _Z95 * np.sqrt(binomial / size + (_Z95 / (2 * size)) ** 2)
    low, high = ((centre + sign * spread) / (1 + _Z95**2 / size) for sign in (-1, 1))
    return Accuracy(mean, np.clip(low, 0, mean), np.clip(high, mean, 1))


def grouped_accuracy(scores: np.ndarray, groups: np.ndarray) -> Accuracy:
    """`accuracy`, where the images of a group may succeed or fail together: the groups' sums give the variance."""
    deviations = np.bincount(np.unique(groups, return_inverse=True)[1], scores - scores.mean())
    return accuracy(scores.sum(), np.square(deviations).sum() + len(scores) * scores.mean() ** 2, len(scores))


def paired_difference(first: np.ndarray, second: np.ndarray) -> Accuracy:
    """The mean of first - second, for scores in [0, 1] on the same images, with Agresti and Min's interval.

    For right and wrong answers it is their own. Scores between them enter through their squared differences.
    """
    gaps, count = np.subtract(first, second, dtype=float), len(first) + 2
    centre = gaps.sum() / count
    spread = _Z95 * np.sqrt(np.square(gaps).sum() + 1 - count * centre**2) / count
    return Accuracy(gaps.mean(), np.maximum(centre - spread, -1), np.minimum(centre + spread, 1))
