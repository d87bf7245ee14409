"""The files below a folder, in one order on every file system, without what other programs leave lying there."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxwir.data.dataset import digest

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}
_NUMBERS = re.compile(r"(\d+)")


def spelling(name: str) -> str:
    """A name as valid text, with accents in one form: macOS stores them apart from their letters."""
    return name if name.isascii() else unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


def natural(name: str) -> tuple[list[str | int], str]:
    """Sorts 2 before 10."""
    name = spelling(name)
    return [int(part) if part.isdecimal() else part for part in _NUMBERS.split(name.casefold())], name


def stamp(status: os.stat_result, name: bytes = b"") -> int:
    """Changes whenever a file does: unlike the time of modification, that of change cannot be set back."""
    return digest(name + f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())


def _names(folder: str | Path) -> list[str]:
    return sorted(
        (n for n in os.listdir(folder) if not n.startswith(".") and n.casefold() not in _CLUTTER), key=natural
    )


def visible(folder: Path) -> list[Path]:
    return [folder / name for name in _names(folder)]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def walk(root: Path, unreadable: Callable[[str, OSError], None] | None = None) -> Iterator[str]:
    """Every file, as a path from the root. Links are followed, but not round a loop.

    A subfolder that cannot be listed raises its error, unless `unreadable` takes it.
    """

    def below(prefix: str, above: frozenset[str]) -> Iterator[str]:
        folder = os.path.join(root, prefix)
        if (real := os.path.realpath(folder)) in above:
            return
        try:
            names = _names(folder)
        except OSError as error:
            if not (prefix and unreadable):
                raise
            unreadable(prefix.removesuffix("/"), error)
            return
        for name in names:
            if os.path.isdir(folder + name):
                yield from below(f"{prefix}{name}/", above | {real})
            else:
                yield prefix + name

    return below("", frozenset())
