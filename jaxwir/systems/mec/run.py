"""A trained mec run: its measures, and its two halves."""

from pathlib import Path

import numpy as np

from jaxwir.data.arrays import Pictures
from jaxwir.evaluation.halves import Halves
from jaxwir.io import progress
from jaxwir.report.results import SplitName
from jaxwir.runs import trained
from jaxwir.runs.trained import Data, Prediction
from jaxwir.systems.mec import assembly, evaluation
from jaxwir.systems.mec.report import rows as mec_rows
from jaxwir.systems.mec.settings import MecSettings


class Run(trained.Run):
    _settings: MecSettings
    Assembly = assembly.Assembly
    Row = mec_rows.Row
    calls = staticmethod(evaluation.calls)

    def halves(self) -> Halves:
        return self._halves("features", self._settings.features)

    def is_swept(self) -> bool:
        return any(row.split == "test" for row in self.results)

    def sweep(self, *, split: SplitName = "test", data: Data | None = None, save: bool = True) -> list[mec_rows.Row]:
        """Classify a split's images, and search the training images for each. With `save`, the report is renewed."""
        path, classes = self._folder.results, self._folder.details / mec_rows.CLASSES

        def measure() -> dict[Path, list]:
            queries, gallery = self.examples(split, data), self._data(None).train
            progress.say(f"sweep: {len(queries):,} {split} images against {len(gallery):,} training images; compiling")
            return dict(zip((path, classes), evaluation.evaluate(self.halves(), queries, gallery, split), strict=True))

        return (self._save(measure, {path: self.Row, classes: mec_rows.ClassRow}) if save else measure())[path]

    def predict(self, pictures: Pictures) -> Prediction:
        return self.receive(self.transmit(pictures))

    def transmit(self, pictures: Pictures) -> np.ndarray:
        """The device half: one row of features for each picture."""
        return self.halves().embed(self._pixels(pictures), title="transmit")

    def receive(self, features: np.ndarray) -> Prediction:
        """The server half's classifier."""
        halves = self.halves()
        return self._prediction(halves.classify(halves.checked(features), title="receive"))
