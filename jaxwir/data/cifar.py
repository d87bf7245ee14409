"""CIFAR-10 and CIFAR-100 from their official archives (Python, binary or MATLAB), packed or not."""

import io
import pickle
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from jaxwir.data.arrays import from_arrays
from jaxwir.data.dataset import Source
from jaxwir.errors import JaxwirError

_IMAGE_BYTES = 3 * 32 * 32
_MOST_FILE_BYTES = 2**29


class _Edition(NamedTuple):
    title: str
    train: tuple[str, ...]
    test: str
    meta: str
    names_file: str  # the binary archive's list of class names
    prefix: str  # of the label fields: CIFAR-100 has coarse labels too
    label_bytes: int
    images: tuple[int, int]


_CIFAR10 = _Edition(
    "CIFAR-10",
    tuple(f"data_batch_{i}" for i in range(1, 6)),
    "test_batch",
    "batches.meta",
    "batches.meta.txt",
    "",
    1,
    (50_000, 10_000),
)
_CIFAR100 = _Edition("CIFAR-100", ("train",), "test", "meta", "fine_label_names.txt", "fine_", 2, (50_000, 10_000))
_FILES = {
    name
    for e in (_CIFAR10, _CIFAR100)
    for name in (
        e.names_file,
        *(stem + suffix for stem in (*e.train, e.test, e.meta) for suffix in ("", ".bin", ".mat")),
    )
}


class _ArraysOnly(pickle.Unpickler):
    """A pickle can run any code. This one may build NumPy arrays and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if (package, name) == ("_codecs", "encode"):
            return str.encode
        if package == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if package == "numpy" and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        if package == "numpy" and name == "_frombuffer":
            return np.empty(0).__reduce_ex__(5)[0]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no CIFAR file does")


def _fields(name: str, content: bytes) -> Mapping[str, Any]:
    if name.endswith(".mat"):
        from scipy.io import loadmat

        return loadmat(io.BytesIO(content), squeeze_me=True)
    fields = _ArraysOnly(io.BytesIO(content), encoding="bytes").load()
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in fields.items()}


def _batch(name: str, content: bytes, edition: _Edition) -> tuple[np.ndarray, np.ndarray]:
    if name.endswith(".bin"):
        records = np.frombuffer(content, np.uint8).reshape(-1, edition.label_bytes + _IMAGE_BYTES)
        data, labels = records[:, edition.label_bytes :], records[:, edition.label_bytes - 1]
    else:
        fields = _fields(name, content)
        data, labels = fields["data"], np.asarray(fields[f"{edition.prefix}labels"])
    return data.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def _parse(files: Mapping[str, bytes], path: Path, size: int) -> Source:
    edition = _CIFAR10 if any("batch" in name for name in files) else _CIFAR100
    suffix = next((s for s in (".bin", ".mat") if any(name.endswith(s) for name in files)), "")
    names_file = edition.names_file if suffix == ".bin" else edition.meta + suffix
    arrays: dict[str, Any] = {}
    try:
        for split, stems in (("train", edition.train), ("test", (edition.test,))):
            batches = []
            for name in (stem + suffix for stem in stems):
                batches.append(_batch(name, files[name], edition))
            arrays[f"x_{split}"], arrays[f"y_{split}"] = map(np.concatenate, zip(*batches, strict=True))
        name = names_file
        content = files[name]
        arrays["class_names"] = (
            content.split() if suffix == ".bin" else _fields(name, content)[f"{edition.prefix}label_names"]
        )
    except Exception as error:  # unpickling a damaged file raises many types
        fault = f"is truncated or damaged ({error})" if name in files else "is missing"
        raise JaxwirError(f"{edition.title} in {path}: {name} {fault}") from error
    counts = len(arrays["y_train"]), len(arrays["y_test"])
    # A file cut at a record's end still parses, so a short set must never pass for the whole one.
    title = edition.title if counts == edition.images else f"part of {edition.title} ({sum(counts):,} images)"
    return from_arrays(arrays, size, title)


def unpacked_in(folder: Path) -> Path | None:
    """The folder that holds CIFAR's files: this one, or the one that unpacking makes inside it."""
    found = [f for f in (folder, *sorted(folder.glob("cifar-10*"))) if any((f / name).is_file() for name in _FILES)]
    if len(found) > 1:
        raise JaxwirError(f"{folder} holds both {found[0].name} and {found[1].name}; name one of them")
    return found[0] if found else None


def from_folder(folder: Path, size: int) -> Source:
    return _parse({name: (folder / name).read_bytes() for name in _FILES if (folder / name).is_file()}, folder, size)


def from_archive(path: Path, size: int) -> Source:
    """Reads the archive in memory, and unpacks nothing."""
    files = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in _FILES and member.isfile() and member.size <= _MOST_FILE_BYTES:
                    files[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise JaxwirError(f"{path} is truncated or damaged; fetch it again") from error
    if not files:
        raise JaxwirError(f"{path} is not a CIFAR archive; if it holds class folders, unpack it and name the folder")
    return _parse(files, path, size)
