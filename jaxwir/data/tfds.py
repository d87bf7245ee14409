"""TensorFlow Datasets, without TensorFlow."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.core import read_only_builder

from jaxwir.data import cifar, images
from jaxwir.data.dataset import Source, Split, digest, require_memory, split_called
from jaxwir.errors import JaxwirError, blamed_on
from jaxwir.io import progress


def _data_dir() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def _official_archive(name: str) -> tuple[str, Any]:
    """The address and checksum that TFDS records for CIFAR's archive."""
    checksums = tfds.core.tfds_path("url_checksums") / f"{name}.txt"
    return next(iter(tfds.download.checksums.load_url_infos(checksums).items()))


def _download_cifar(name: str) -> Path:
    """TFDS's own CIFAR builders need TensorFlow, so only its verified, cached download is used."""
    url, info = _official_archive(name)
    folder = _data_dir() / "downloads"
    progress.say(f"tfds:{name} is not prepared, so its archive is used; it is downloaded once, to {folder}")
    manager = tfds.download.DownloadManager(download_dir=folder, url_infos={url: info}, force_checksums_validation=True)
    try:
        return Path(manager.download(url))
    except Exception as error:  # the network and the checksum raise many types
        raise JaxwirError(
            f"could not download {url} ({type(error).__name__}); fetch it another way and give its path as data.source"
        ) from error


def _tfrecords(path: Path) -> Iterator[bytes]:
    """Each record is framed by its length, that length's checksum, and its own checksum."""
    with path.open("rb") as file:
        while header := file.read(12):
            (length,) = struct.unpack("<Q4x", header)
            record = file.read(length + 4)
            if len(record) == length + 4:
                yield record[:length]


def _records(builder: Any, split: str) -> list[bytes]:
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        return [record for path in builder.info.splits[split].filepaths for record in _tfrecords(Path(path))]
    return list(builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES))


def _feature(builder: Any, kind: type, preferred: str) -> str:
    """The feature of this kind that the set names for supervised learning, or else the obvious one."""
    keys = [key for key, feature in builder.info.features.items() if isinstance(feature, kind)]
    chosen = [key for key in (*(builder.info.supervised_keys or ()), preferred) if key in keys] or keys * (
        len(keys) == 1
    )
    if not chosen:
        raise JaxwirError(f"tfds:{builder.name} has no single {kind.__name__} feature, so it cannot train a classifier")
    return chosen[0]


def _read(builder: Any, title: str, size: int) -> Source:
    image, label = _feature(builder, tfds.features.Image, "image"), _feature(builder, tfds.features.ClassLabel, "label")
    wanted = {ours: theirs for theirs in builder.info.splits if (ours := split_called(theirs))}
    if "train" not in wanted:
        raise JaxwirError(f"{title} has no train split, only {', '.join(builder.info.splits)}")
    require_memory(sum(builder.info.splits[name].num_examples for name in wanted.values()), size)
    parser = tfds.core.example_parser.ExampleParserNp(builder.info.features.get_serialized_info())

    def load(record: bytes) -> tuple[images.Pixels, int, int]:
        example = parser.parse_example(record)
        return images.decode(example[image], size), int(example[label]), digest(example[image])

    splits = {}
    for ours, theirs in wanted.items():
        records, expected = _records(builder, theirs), builder.info.splits[theirs].num_examples
        if len(records) != expected:
            raise JaxwirError(f"{title} is truncated: its {theirs} split has {len(records):,} of {expected:,} examples")
        split = Split.of(list(images.in_parallel(load, records, f"read {theirs}")))
        if (split.labels >= 0).any():  # some sets withhold their test labels, as -1
            splits[ours] = split[split.labels >= 0]
    return Source(title, builder.info.features[label].names, splits)


def from_tfds(name: str, size: int) -> Source:
    """A set prepared under TFDS_DATA_DIR in any file format. CIFAR-10 and CIFAR-100 need no preparing."""
    with blamed_on(f"reading tfds:{name}"):
        try:
            builder = read_only_builder.builder_from_files(name, data_dir=_data_dir())
        except tfds.core.DatasetNotFoundError:
            if name in ("cifar10", "cifar100"):
                return cifar.from_archive(_download_cifar(name), size)
            raise JaxwirError(
                f"tfds:{name} is not prepared in {_data_dir()}; run `tfds build {name}`, or set TFDS_DATA_DIR"
            ) from None
        return _read(builder, f"tfds:{name}", size)
