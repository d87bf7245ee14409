"""Where jaxwir keeps its caches, and how it writes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxwir.errors import JaxwirError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxwir"


def write_whole(path: Path, content: str | bytes) -> None:
    """A kill leaves either the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the sole right to write a folder. The system frees it if the process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise JaxwirError(f"another jaxwir command is writing {folder}; wait, or use another folder") from None
    try:
        yield
    finally:
        lock.release()
