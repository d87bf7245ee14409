"""The rows and pictures of a uav sweep."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxwir.config import plugins, snr
from jaxwir.data.dataset import Split
from jaxwir.evaluation import estimators, quality
from jaxwir.evaluation.inference import Call, Frozen
from jaxwir.nn.pretrained import standardise
from jaxwir.report.results import SplitName
from jaxwir.systems.uav import orders, trials
from jaxwir.systems.uav.assembly import Assembly
from jaxwir.systems.uav.model import Drone, to_pixels
from jaxwir.systems.uav.report.rows import (
    EXAMPLES,
    POLICIES,
    BudgetRow,
    CountRow,
    Examples,
    Policy,
    RateRow,
    Row,
    some_gains,
)

Outcomes = dict[Policy, tuple[np.ndarray, np.ndarray]]
"""For each policy, shaped (images, columns): whether the server was right, and the bits sent."""


def _scores(outcomes: Outcomes, policy: Policy, column: int) -> dict[str, Any]:
    """A policy's mean bits and accuracy, and the learned policy's lead over it on the same images."""
    right, bits, learned = (array[:, column] for array in (*outcomes[policy], outcomes["learned"][0]))
    lead = (0, 0, 0) if policy == "learned" else estimators.paired_difference(learned, right)
    found = bits.mean(), *estimators.accuracy(right.sum(), right.sum(), len(right)), *lead
    names = "bits", "top1", "top1_low", "top1_high", "lead", "lead_low", "lead_high"
    return {name: round(float(value), 6) for name, value in zip(names, found, strict=True)}


def _at_budgets(survey: trials.Survey, states: int, budgets: Sequence[int]) -> np.ndarray:
    """The learned policy's likeliest blocks, as ranked at the state where it sends about that many."""
    counts, means = np.array(budgets)[:, None], survey.masks[:, :states].sum(-1).mean(0)
    return orders.rank(survey.logits[:, np.abs(means - counts).argmin(1)]) < counts


def _reconstruct(
    model: Drone, rates: tuple[float, ...], _rows: Array, images: Array
) -> list[tuple[list[Array], Array]]:
    """At each rate: the linear and the deep reconstruction's quality, and the deep one itself."""
    x, original, found = standardise(images), images.astype(float), []
    by_rate = {sensing.rate: sensing for sensing in (model.sensing, *model.rates)}
    for sensing in (by_rate[rate] for rate in rates):
        code = sensing.encode(x)
        pair = [to_pixels(decode(code)) for decode in (sensing.decode_linearly, sensing.decode)]
        scores = [measure(original, y.astype(float)) for measure in (quality.psnr_db, quality.ssim) for y in pair]
        found.append((scores, pair[1]))
    return found


def calls(assembly: Assembly) -> list[Call]:
    """What an `Evaluation` at the config's gains runs on the devices."""
    link, layout = assembly.link, assembly.layout
    image = np.zeros((layout.size, layout.size, 3), np.uint8)
    gains_db = [*link.gains_db, *snr.gains(assembly.settings.sweep.gain_db)]
    reconstruct = Call(_reconstruct, (image,), static=(assembly.trained_rates,))
    return [*trials.calls(link, image, gains_db, layout.grid**2), reconstruct]


class Evaluation:
    """One split and one list of gains. All policies meet the same images, at the learned policy's block counts."""

    def __init__(
        self,
        assembly: Assembly,
        model: Frozen,
        examples: Split,
        split: SplitName,
        gains_db: Sequence[float],
        budgets: Sequence[int],
        baselines: bool,
    ) -> None:
        self._assembly, self._model, self._examples, self._split = assembly, model, examples, split
        self._gains_db, self._budgets = gains_db, budgets
        states, layout = len(assembly.link.gains_db), assembly.layout
        survey = trials.survey(
            model, assembly.link, examples.images, [*assembly.link.gains_db, *gains_db], assembly.settings.seed
        )
        self._gain_db, self._masks = survey.gain_db[:, states:], survey.masks[:, states:]

        # One batch of trials serves the gains and the budgets, since many of their masks are equal.
        learned, edge = np.concatenate([self._masks, _at_budgets(survey, states, budgets)], 1), len(gains_db) + 1
        masks = survey.with_rivals(learned) if baselines else learned[:, :, None]
        right, bits = trials.send_blocks(model, examples, masks, "sweep"), np.array([layout.bits(own) for own in masks])
        names = list(enumerate(POLICIES[: masks.shape[2]]))
        self._by_gain: Outcomes = {name: (right[:, :edge, i], bits[:, :edge, i]) for i, name in names}
        self._by_budget: Outcomes = {name: (right[:, edge:, i], bits[:, edge:, i]) for i, name in names}
        if baselines:
            self._by_gain["jpeg"] = trials.send_jpegs(model, examples, bits[:, :edge, 0])
            self._by_gain["thumbnail"] = trials.send_thumbnails(model, examples, bits[:, :edge, 0])
        if baselines and survey.guess is not None and assembly.settings.reinforce.guess_weight:
            guessed = (survey.guess.argmax(1) == examples.labels)[:, None].repeat(edge, 1)
            self._by_gain["label"] = guessed, np.full(guessed.shape, (assembly.classes - 1).bit_length())

    def rows(self) -> Iterator[Row]:
        rate_bps = np.asarray(self._assembly.link.rate_bps(self._gain_db), float)
        whole_bits = self._assembly.layout.bits(np.ones(self._masks.shape[-1], bool))
        for column, gain_db in enumerate([*self._gains_db, round(float(self._gain_db[:, -1].mean()), 2)]):
            for policy, (_, bits) in self._by_gain.items():
                yield Row(
                    policy=policy,
                    gain_db=gain_db,
                    blocks=round(float(self._masks[:, column].sum(-1).mean()), 4) if policy in self._by_budget else 0.0,
                    latency_s=float(f"{(bits[:, column] / rate_bps[:, column]).mean():.6g}"),
                    **_scores(self._by_gain, policy, column),
                    rate_bps=round(float(rate_bps[:, column].mean()), 2),
                    whole_latency_s=float(f"{(whole_bits / rate_bps[:, column]).mean():.6g}"),
                    gains="fixed" if column < len(self._gains_db) else "fading",
                    reward=plugins.title("reward", self._assembly.settings.reward),
                    images=len(self._examples),
                    split=self._split,
                )

    def budget_rows(self) -> Iterator[BudgetRow]:
        for column, budget in enumerate(self._budgets):
            for policy in self._by_budget:
                scores = _scores(self._by_budget, policy, column)
                yield BudgetRow(policy, budget, **scores, images=len(self._examples), split=self._split)

    def count_rows(self) -> Iterator[CountRow]:
        """Every count has a row, even with no image, so that a later sweep replaces all of an earlier one's."""
        for column, gain_db in enumerate(self._gains_db):
            counts = self._masks[:, column].sum(-1)
            for policy, (right, _) in self._by_gain.items():
                for blocks in range(1, self._masks.shape[-1] + 1):
                    own = right[counts == blocks, column]
                    yield CountRow(policy, gain_db, blocks, len(own), int(own.sum()), self._split)

    def reconstructions(self) -> tuple[list[RateRow], Examples]:
        """The quality of whole images at each rate, and a few images to look at, evenly spread over the classes."""
        images, labels = self._examples.images, self._examples.labels
        places = (2 * np.arange(EXAMPLES) + 1) * len(labels) // (2 * EXAMPLES)
        shown = labels.argsort(kind="stable")[np.unique(places)]
        rates = self._assembly.trained_rates
        totals, kept = np.zeros((len(rates), 4)), dict[int, list]()
        for rows, found in self._model.map(_reconstruct, (images,), static=(rates,), title="reconstruction"):
            totals += [[values.sum(dtype=float) for values in scores] for scores, _ in found]
            kept |= {row: [deep[i] for _, deep in found] for i, row in enumerate(rows) if row in shown}

        gains = some_gains(len(self._gains_db))
        examples = Examples(
            images=images[shown],
            labels=labels[shown],
            rates=np.array(rates),
            reconstructions=np.array([kept[row] for row in shown]),
            gains_db=np.array(self._gains_db)[gains],
            masks=self._masks[shown][:, gains],
            right=self._by_gain["learned"][0][shown][:, gains],
        )
        means = zip(rates, np.round(totals / len(images), 5).tolist(), strict=True)
        return [RateRow._make([rate, *scores, len(images), self._split]) for rate, scores in means], examples
