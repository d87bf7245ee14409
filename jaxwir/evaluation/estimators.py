"""Which channel uses to simulate for a list of SNRs, and how to turn their outcomes into accuracies.

A pass sends every image once. An image's score at an SNR is a weighted mean of its passes.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse, special

_OFFSETS = 16  # of the lattice, at which images take turns so that no SNR between its nodes is missed
_SPARSEST = 8  # in the law's far tails, an image meets one node in so many
_TAIL = 1e-3
_Z95 = 1.959963984540054


@dataclasses.dataclass(frozen=True)
class Plan:
    """The passes to run. Image i has phase i mod len(weights)."""

    snr_db: Float[np.ndarray, "phases passes"]
    tags: Int[np.ndarray, "phases passes"]  # an image's passes with one tag share their noise
    weights: list[sparse.csr_array]  # for each phase, (SNRs, passes) with rows that sum to 1

    @property
    def passes(self) -> int:
        return self.tags.shape[1]

    def scores(self, rows: np.ndarray, outcomes: Float[np.ndarray, "rows passes"]) -> Float[np.ndarray, "snrs rows"]:
        """The score of each of these images at each SNR."""
        found, phases = np.empty((self.weights[0].shape[0], len(rows))), rows % len(self.weights)
        for phase in np.unique(phases):
            own = phases == phase
            found[:, own] = self.weights[phase] @ outcomes[own].T
        return found


def drawn(snr_db: Float[np.ndarray, " snrs"], draws: int) -> Plan:
    """`draws` passes at each SNR. All SNRs see the same draws, which keeps a curve smooth."""
    weights = sparse.kron(sparse.eye_array(len(snr_db)), np.full((1, draws), 1 / draws), format="csr")
    return Plan(np.repeat(snr_db, draws)[None], np.tile(np.arange(draws), len(snr_db))[None], [weights])


def _thinned(mass: Float[np.ndarray, "snrs nodes"], nodes: np.ndarray, most: float) -> Float[np.ndarray, "snrs nodes"]:
    """Weights of up to `most`, where every second, fourth or eighth of the light nodes stands for the rest.

    Over `_SPARSEST` shifts of the nodes' numbers they average to `mass`. What a shift adds to their sum is taken
    from the nodes that are always met, so every image's weights sum to 1.
    """
    every = 2 ** np.log2(most / mass).clip(0, np.log2(_SPARSEST)).astype(int)
    weights, room = mass * every * (nodes % every == 0), np.maximum(most - mass, 0) * (every == 1)
    return weights + room * (1 - weights.sum(1, keepdims=True)) / room.sum(1, keepdims=True)


def weighted(snr_db: Float[np.ndarray, " snrs"], draws: int, k_factor: float) -> Plan:
    """AWGN passes on one lattice of instantaneous SNRs, weighted by the Rician law of |h|² about each mean SNR.

    The lattice depends only on the law and on `draws`, so an SNR's result does not depend on the rest
    of the list. Fades deeper than the 0.1% quantile count as that quantile, and likewise at the top.
    """
    scale, most = 2 * (k_factor + 1), 1 / max(draws, 10)

    def below(gain_db: np.ndarray) -> np.ndarray:
        return special.chndtr(scale * 10 ** (gain_db / 10), 2, 2 * k_factor)

    low, high = 10 * np.log10(special.chndtrix([_TAIL, 1 - _TAIL], 2, 2 * k_factor) / scale)
    # With no weight above 1 / draws, the variance is at most that of a mean of draws, whatever the model.
    grid, spacing = np.linspace(low, high, 1001, retstep=True)
    step = most * spacing / np.diff(below(grid)).max()
    fine = step / _OFFSETS
    offsets_db = (np.arange(_OFFSETS) - (_OFFSETS - 1) / 2) * fine

    nodes = np.floor((snr_db + low) / step).astype(int)[:, None] + np.arange(int((high - low) / step) + 2)
    gain_db = nodes * step + offsets_db[:, None, None] - snr_db[:, None]
    mass = _OFFSETS * (below(gain_db + fine / 2) - below(gain_db - fine / 2))
    mass[..., 0] += below((nodes[:, 0] - 0.5) * step - snr_db)
    mass[..., -1] += 1 - below((nodes[:, -1] + 0.5) * step - snr_db)
    mass /= mass.sum(-1, keepdims=True)

    # Neighbouring images differ in both the offset and the shift, so that a few images already cover each evenly.
    rounds, offsets = np.divmod(np.arange(_OFFSETS * _SPARSEST), _OFFSETS)
    phases = zip(offsets, rounds + offsets, strict=True)
    thinned = [sparse.csr_array(_thinned(mass[offset], nodes + shift, most)) for offset, shift in phases]
    met = [np.unique(nodes[each.nonzero()], return_inverse=True) for each in thinned]
    passes = max(len(own) for own, _ in met)
    tags = np.array([own[np.arange(passes).clip(max=len(own) - 1)] for own, _ in met])
    weights = [
        sparse.csr_array((each.data, columns, each.indptr), shape=(len(snr_db), passes))
        for each, (_, columns) in zip(thinned, met, strict=True)
    ]
    return Plan(tags * step + offsets_db[offsets, None], tags, weights)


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
