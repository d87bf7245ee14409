"""Decoded images, kept on disk so that a folder is decoded once. The files may be deleted at any time."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL

from jaxwir.data import images, listing
from jaxwir.data.dataset import digest
from jaxwir.io.files import cache_folder

_VERSION = 1  # raise it when `images.decode` gives other pixels

Loaded = tuple[images.Pixels, int] | str


def _stamp(file: Path) -> int:
    try:
        return listing.stamp(file.stat(), os.fsencode(file))
    except OSError:
        return 0


def _read(path: Path) -> dict[int, Loaded]:
    try:
        with np.load(path) as stored:
            entries = zip(stored["pixels"], stored["digests"].tolist(), strict=True)
            return dict(zip(stored["stamps"].tolist(), entries, strict=True))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return {}


def _write(path: Path, entries: dict[int, tuple[images.Pixels, int]]) -> None:
    """Readable by the user alone, since it holds their pictures. A full or read-only disk only loses the saving."""
    pixels, digests = zip(*entries.values(), strict=True)
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as own:  # two commands may be writing at once
            stamps = np.array(list(entries), np.uint64)
            np.savez(Path(own, path.name), stamps=stamps, pixels=pixels, digests=np.array(digests, np.uint64))
            Path(own, path.name).replace(path)


def load_folder(folder: Path, files: Sequence[Path], size: int, title: str) -> list[Loaded]:
    """`images.load` of each file. Only those that are new or changed since this folder was last read are decoded."""
    name = digest(os.fsencode(folder.resolve()) + f" {size} {_VERSION} {PIL.__version__}".encode())
    path, stamps = cache_folder() / "decoded" / f"{name:016x}.npz", [_stamp(file.absolute()) for file in files]
    known = _read(path)
    missing = [index for index, stamp in enumerate(stamps) if stamp not in known]
    fresh = dict(zip(missing, images.load_each([files[i] for i in missing], size, title), strict=True))
    loaded = [fresh[index] if index in fresh else known[stamp] for index, stamp in enumerate(stamps)]
    entries = {stamp: one for stamp, one in zip(stamps, loaded, strict=True) if stamp and not isinstance(one, str)}
    if entries and entries.keys() != known.keys():
        _write(path, entries)
    return loaded
