"""From `data.source` to a data set. Asked-for data is never replaced by the sample."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxwir.config import plugins
from jaxwir.data import arrays, cifar, folders, gtsrb, listing, scenes
from jaxwir.data.dataset import Dataset, Source, divide, require_memory
from jaxwir.errors import JaxwirError, blamed_on, suggest
from jaxwir.io import files

SAMPLE = "embedded:fashion_mnist"
SCENES = "embedded:scenes"
IN_MEMORY = "python:arrays"
"""What a workdir records as the source of data that was handed over from Python."""

_ARCHIVES = (".tar.gz", ".tgz", ".tar")


def is_path(source: str) -> bool:
    return not re.fullmatch(r"tfds:.+|[\w.]+:[\w.]+", source)


def absolute(source: str) -> str:
    """The source, spelt so that it means the same from any working folder."""
    return str(files.local(source, "data.source")) if is_path(source) else source


def _from_path(path: Path, size: int) -> Source:
    if path.is_dir():
        if unpacked := cifar.unpacked_in(path):
            return cifar.from_folder(unpacked, size)
        if signs := gtsrb.root_in(path):
            return gtsrb.from_folder(signs, size)
        inside = listing.visible(path)
        if len(inside) == 1 and inside[0].name.lower().endswith((".npz", *_ARCHIVES)):
            return _from_path(inside[0], size)
        return folders.from_folders(path, size)
    if not path.exists():
        remedy = "give its place as --config.data.source to train, or as --data for a finished run"
        hint = f"did you mean tfds:{path.name}?" if path.name in ("cifar10", "cifar100") else remedy
        raise JaxwirError(f"the data set {path} does not exist; {hint}")
    if path.suffix.lower() == ".npz":
        return arrays.from_npz(path, size, path.name)
    if path.name.lower().endswith(_ARCHIVES):
        return cifar.from_archive(path, size)
    raise JaxwirError(f"{path} is not a folder, an .npz file or a CIFAR archive; unpack any other archive first")


def _read(source: str | Mapping[str, Any], size: int) -> Source:
    if not isinstance(source, str):
        return arrays.from_arrays(source, size, "arrays from Python")
    if source == IN_MEMORY:
        raise JaxwirError("this run's data was given as arrays from Python; give it again with data= or --data")
    if source == SAMPLE:
        return arrays.from_npz(
            Path(__file__).parent / "sample" / "fashion_mnist.npz", size, "the embedded Fashion-MNIST sample"
        )
    if source == SCENES:
        if size % scenes.GRID:
            raise JaxwirError(f"{SCENES} needs a data.image_size that {scenes.GRID} divides, not {size}")
        require_memory(sum(scenes.COUNTS.values()), 4 * size)  # composing them takes several copies in floats
        return scenes.from_items(_read(SAMPLE, size // scenes.GRID))
    if source.startswith("embedded:"):
        raise JaxwirError(f"there is no data set {source}; {suggest(source, (SAMPLE, SCENES))}")
    if source.startswith("tfds:"):
        from jaxwir.data import tfds  # slow to import

        return tfds.from_tfds(source.removeprefix("tfds:"), size)
    if is_path(source):
        return _from_path(Path(source).expanduser(), size)
    with blamed_on(f"the data source {source}"):
        return arrays.from_arrays(plugins.resolve("data source", source)(), size, source)


def load(
    source: str | Mapping[str, Any],
    image_size: int,
    validation_fraction: float = 0.05,
    test_fraction: float = 0.2,
    track: str = "",
) -> Dataset:
    found = _read(source, image_size)
    return divide(dataclasses.replace(found, track=found.track or track), validation_fraction, test_fraction)
