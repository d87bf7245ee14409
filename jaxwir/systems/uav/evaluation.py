"""The rows and pictures of a uav sweep."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxwir import estimators, plugins, quality
from jaxwir.data.dataset import Split
from jaxwir.inference import Frozen
from jaxwir.report.uav.rows import EXAMPLES, BudgetRow, CountRow, Examples, RateRow, Row
from jaxwir.systems.uav import orders, trials
from jaxwir.systems.uav.assembly import Assembly
from jaxwir.systems.uav.model import Drone, standardise, to_pixels


def _scores(right: np.ndarray, learned: np.ndarray) -> dict[str, float]:
    """A policy's accuracy, and the learned policy's lead over it on the same images."""
    found = *estimators.accuracy(right.sum(), right.sum(), len(right)), *estimators.paired_difference(learned, right)
    names = "top1", "top1_low", "top1_high", "lead", "lead_low", "lead_high"
    return {name: round(float(value), 6) for name, value in zip(names, found, strict=True)}


def _reconstruct(model: Drone, _rows: Array, images: Array) -> list[tuple[list[Array], Array]]:
    """At each rate, in rising order: the linear and the deep reconstruction's quality, and the deep one itself."""
    x, original, found = standardise(images), images.astype(float), []
    for sensing in sorted((model.sensing, *model.rates), key=lambda sensing: sensing.rate):
        code = sensing.encode(x)
        pair = [to_pixels(decode(code)) for decode in (sensing.decode_linearly, sensing.decode)]
        scores = [measure(original, y.astype(float)) for measure in (quality.psnr_db, quality.ssim) for y in pair]
        found.append((scores, pair[1]))
    return found


class Evaluation:
    """One split and one list of gains. All policies meet the same images, at the learned policy's block counts."""

    def __init__(
        self,
        parts: Assembly,
        model: Frozen,
        examples: Split,
        split: Any,
        gains_db: Sequence[float],
        budgets: Sequence[int],
        baselines: bool,
    ) -> None:
        self._parts, self._model, self._examples, self._gains_db, self._budgets = (
            parts,
            model,
            examples,
            gains_db,
            budgets,
        )
        self._shared = {"images": len(examples), "split": split}
        states, count = parts.link.gains_db, len(gains_db)
        survey = trials.survey(model, parts.link, examples.images, [*states, *gains_db], parts.settings["seed"])
        self._gain_db, self._masks = survey.gain_db[:, len(states) :], survey.masks[:, len(states) :]

        # At a fixed budget, the policy ranks the blocks as at the state where it sends about that many.
        means = survey.masks[:, : len(states)].sum(-1).mean(0)
        nearest = np.abs(means - np.array(budgets)[:, None]).argmin(1)
        fixed = orders.rank(survey.logits[:, nearest]) < np.array(budgets)[:, None]
        learned = np.concatenate([self._masks, fixed], 1)
        masks = survey.with_rivals(learned) if baselines else learned[:, :, None]
        right, bits = trials.send_blocks(model, examples, masks, "sweep"), parts.layout.bits(masks)

        names = ["learned", *orders.NAMES][: masks.shape[2]]
        self._by_gain = {name: (right[:, : count + 1, i], bits[:, : count + 1, i]) for i, name in enumerate(names)}
        self._by_budget = {name: (right[:, count + 1 :, i], bits[:, count + 1 :, i]) for i, name in enumerate(names)}
        if baselines:
            for name, send in (("jpeg", trials.send_jpegs), ("thumbnail", trials.send_thumbnails)):
                self._by_gain[name] = send(model, examples, self._by_gain["learned"][1])
        if baselines and survey.guess is not None and parts.settings["reinforce"]["guess_weight"]:
            right = (survey.guess.argmax(1) == examples.labels)[:, None].repeat(count + 1, 1)
            self._by_gain["label"] = right, np.full(right.shape, (parts.classes - 1).bit_length())

    def rows(self) -> Iterator[Row]:
        rate_bps = np.asarray(self._parts.link.rate_bps(self._gain_db), float)
        whole_bits = self._parts.layout.bits(np.ones(self._masks.shape[-1], bool))
        for column, gain_db in enumerate([*self._gains_db, round(float(self._gain_db[:, -1].mean()), 2)]):
            for policy, (right, bits) in self._by_gain.items():
                yield Row(
                    policy=policy,  # type: ignore[arg-type]
                    gain_db=gain_db,
                    blocks=round(float(self._masks[:, column].sum(-1).mean()), 4) if policy in self._by_budget else 0.0,
                    bits=round(float(bits[:, column].mean()), 2),
                    latency_s=float(f"{(bits[:, column] / rate_bps[:, column]).mean():.6g}"),
                    **_scores(right[:, column], self._by_gain["learned"][0][:, column]),
                    rate_bps=round(float(rate_bps[:, column].mean()), 2),
                    whole_latency_s=float(f"{(whole_bits / rate_bps[:, column]).mean():.6g}"),
                    gains="fixed" if column < len(self._gains_db) else "fading",
                    reward=plugins.title("reward", self._parts.settings["reward"]),
                    **self._shared,
                )

    def budget_rows(self) -> Iterator[BudgetRow]:
        for column, budget in enumerate(self._budgets):
            for policy, (right, bits) in self._by_budget.items():
                scores = _scores(right[:, column], self._by_budget["learned"][0][:, column])
                yield BudgetRow(policy, budget, round(float(bits[:, column].mean()), 2), **scores, **self._shared)  # type: ignore[arg-type]

    def count_rows(self) -> Iterator[CountRow]:
        """Every count has a row, even with no image, so that a later sweep replaces all of an earlier one's."""
        for column, gain_db in enumerate(self._gains_db):
            counts = self._masks[:, column].sum(-1)
            for policy, (right, _) in self._by_gain.items():
                for blocks in range(1, self._masks.shape[-1] + 1):
                    own = right[counts == blocks, column]
                    yield CountRow(policy, gain_db, blocks, len(own), int(own.sum()), self._shared["split"])  # type: ignore[arg-type]

    def reconstructions(self) -> tuple[list[RateRow], Examples]:
        """The quality of whole images at each rate, and a few images, evenly spread over the classes, to look at."""
        images, labels = self._examples.images, self._examples.labels
        shown = labels.argsort(kind="stable")[
            np.unique((np.arange(EXAMPLES) + 0.5) * len(labels) // EXAMPLES).astype(int)
        ]
        rates = sorted([self._parts.settings["sensing"]["rate"], *self._parts.other_rates])
        totals, kept = np.zeros((len(rates), 4)), {}
        for rows, found in self._model.map(_reconstruct, (images,), title="reconstruction"):
            totals += [[values.sum(dtype=float) for values in scores] for scores, _ in found]
            kept |= {row: [deep[i] for _, deep in found] for i, row in enumerate(rows) if row in shown}
        means = np.round(totals / len(images), 5).tolist()
        seen = np.array([kept[row] for row in shown])
        picked = np.unique(np.linspace(0, len(self._gains_db) - 1, 7).round().astype(int))
        right = self._by_gain["learned"][0][shown][:, picked]
        gains_db = np.array(self._gains_db)[picked]
        examples = Examples(
            images[shown], labels[shown], np.array(rates), seen, gains_db, self._masks[shown][:, picked], right
        )
        return [RateRow(rate, *scores, **self._shared) for rate, scores in zip(rates, means, strict=True)], examples
