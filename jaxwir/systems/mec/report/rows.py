"""The rows of a mec run. Accuracies, recalls and precisions are fractions."""

from typing import Literal, NamedTuple, get_args

from jaxwir.report.results import SplitName

Scheme = Literal["features", "packed", "jpeg", "png"]
CLASSES = "classes.csv"
RECALL_AT = (1, 5, 10)
JPEG_QUALITY = 75


class Row(NamedTuple):
    """`results.csv`: one row for each thing that the device might send."""

    scheme: Scheme
    bytes: float
    top1: float
    top1_low: float
    top1_high: float
    top5: float
    recall_at_1: float
    recall_at_5: float
    recall_at_10: float
    map: float
    images: int
    gallery: int
    split: SplitName

    @property
    def point(self) -> tuple:
        return self.split, get_args(Scheme).index(self.scheme)


class ClassRow(NamedTuple):
    """`details/classes.csv`: the features' results on the images of one class."""

    label: int
    name: str
    recall: float
    map: float
    images: int
    split: SplitName

    @property
    def point(self) -> tuple:
        return self.split, self.label
