"""What jaxwir tells the user while it works. It all goes to standard error."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

_SKIPPED_SHOWN = 10
quiet = False
"""Set in all but the first of several processes, which would each say the same."""


class _LogLines(tqdm):
    """For a log file: whole lines, in place of a bar that is drawn over itself."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg != "":
            print(self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        pass


def say(message: str) -> None:
    if not quiet:
        (tqdm.write if sys.stderr.isatty() else print)(message, file=sys.stderr)


def printable(text: str) -> str:
    """With control characters spelt out, so that a file's name cannot command the terminal."""
    return "".join(repr(letter)[1:-1] if letter < " " or "\x7f" <= letter < "\xa0" else letter for letter in text)


def say_skipped(lines: Sequence[str], listed_in: Path) -> None:
    if lines:
        shown = (f"  {printable(line)}" for line in lines[:_SKIPPED_SHOWN])
        say("\n".join([f"skipped {len(lines):,} files, all listed in {listed_in}:", *shown]))


def bar(title: str, total: int, unit: str, initial: int = 0) -> tqdm:
    """A progress bar with the time left, for work that takes a while. No title, no bar."""
    options: dict[str, Any] = {"desc": title, "total": total, "initial": initial, "unit": unit, "leave": False}
    if sys.stderr.isatty():
        return tqdm(disable=quiet or not title, delay=0.5, **options)
    return _LogLines(disable=quiet or not title, delay=10, mininterval=10, maxinterval=60, **options)
