"""A data set in memory, and how its validation and test images are chosen."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np
from jaxtyping import Int, UInt8, UInt64

from jaxwir.errors import JaxwirError

GTSRB_TRACK = r"(?:\d{5}_)?(\d{5})_\d{5}"  # [class_]track_frame

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
}


def split_called(name: str) -> str | None:
    """The split that a folder or an array is named after, in any letter case."""
    return next((split for split, names in _SPLIT_NAMES.items() if name.casefold() in names), None)


def digest(content: bytes | np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])  # type: ignore[arg-type]


def require_memory(images: int, size: int) -> None:
    """Refuse, before decoding, what could not be held: choosing the splits needs the images twice over."""
    needed, memory = images * size * size * 3, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory / 2:
        raise JaxwirError(
            f"{images:,} images of {size} pixels need {needed / 2**30:,.0f} GiB, more than half of this "
            f"machine's {memory / 2**30:,.0f} GiB; lower data.image_size"
        )


@dataclasses.dataclass(frozen=True)
class Split:
    """Images with labels. `digests` identify the stored images, so they outlast any decoder's rounding.

    In a `Dataset`, the frames of one track share a digest, as copies of one image do.
    """

    images: UInt8[np.ndarray, "count size size 3"]
    labels: Int[np.ndarray, " count"]
    digests: UInt64[np.ndarray, " count"]

    @classmethod
    def of(cls, examples: Sequence[tuple[np.ndarray, int, int]]) -> "Split":
        """From one (image, label, digest) for each example."""
        types = np.uint8, np.int32, np.uint64
        return cls(*(np.array([example[i] for example in examples], dtype) for i, dtype in enumerate(types)))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray) -> "Split":
        return Split(self.images[rows], self.labels[rows], self.digests[rows])


@dataclasses.dataclass(frozen=True)
class Source:
    """What a reader found: the splits that the data itself has, "train" among them."""

    title: str
    classes: Sequence[str]
    splits: Mapping[str, Split]
    skipped: Sequence[str] = ()  # one line for each file that could not be used
    files: Sequence[str] = ()  # of the training images, where they are files
    track: str = ""  # a pattern for a file's stem, whose first group is the same for the frames of one track


@dataclasses.dataclass(frozen=True)
class Dataset:
    title: str
    classes: list[str]
    train: Split
    validation: Split
    test: Split
    fingerprint: str
    carved: dict[str, list[int | str]]  # for each split cut from the training images: their files, or else rows
    skipped: list[str]

    @property
    def counts(self) -> dict[str, int]:
        return {"train": len(self.train), "validation": len(self.validation), "test": len(self.test)}

    def pixel_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of each colour, over an even sample of the training images."""
        pixels = self.train.images[:: max(self.train.images.size // 2**23, 1)].reshape(-1, 3)
        return pixels.mean(0), np.maximum(pixels.std(0), 1)


def _by_track(split: Split, files: Sequence[str], pattern: str) -> Split:
    digests = split.digests.copy()
    for row, file in enumerate(map(PurePosixPath, files)):
        if match := re.fullmatch(pattern, file.stem):
            digests[row] = digest(os.fsencode(f"{split.labels[row]} {match[1]}"))
    return dataclasses.replace(split, digests=digests)


def _carve(split: Split, free: np.ndarray, fraction: float) -> np.ndarray:
    """A fraction of each class's free images, by lowest digest. Copies of an image, and tracks, stay together."""
    chosen = []
    for label in np.unique(split.labels):
        digests = np.unique(split.digests[free & (split.labels == label)])
        chosen.append(digests[: min(max(round(fraction * len(digests)), 1), len(digests) - 1)])
    return free & np.isin(split.digests, np.concatenate(chosen))


def divide(source: Source, validation_fraction: float, test_fraction: float) -> Dataset:
    """Complete the three splits. A source with validation images but no test images is tested on those."""
    if len(source.classes) < 2:
        raise JaxwirError(f"{source.title} has fewer than two classes")
    splits = dict(source.splits)
    for name, split in splits.items():
        if not len(split):
            raise JaxwirError(f"{source.title} has no {name} images")
    pool = splits["train"]
    if empty := [source.classes[i] for i in np.setdiff1d(np.arange(len(source.classes)), pool.labels)]:
        raise JaxwirError(f"the class {empty[0]!r} of {source.title} is empty: it has no readable training image")

    fingerprint = hashlib.sha256(repr(list(source.classes)).encode())
    for name, split in sorted(splits.items()):
        fingerprint.update(name.encode() + split.labels.astype("<i4").tobytes() + split.digests.astype("<u8").tobytes())

    pool = _by_track(pool, source.files, source.track) if source.track else pool
    if "test" not in splits and "validation" in splits:
        splits["test"] = splits.pop("validation")
    free, carved = np.ones(len(pool), bool), {}
    for name, fraction in (("test", test_fraction), ("validation", validation_fraction)):
        if name not in splits:
            taken = _carve(pool, free, fraction)
            if not taken.any():
                raise JaxwirError(f"{source.title} has too few distinct images or tracks to spare some for {name}")
            splits[name], free = pool[taken], free & ~taken
            carved[name] = [source.files[row] if source.files else row for row in np.flatnonzero(taken).tolist()]
    return Dataset(
        source.title,
        list(source.classes),
        pool[free] if carved else pool,
        splits["validation"],
        splits["test"],
        fingerprint.hexdigest(),
        carved,
        list(source.skipped),
    )
