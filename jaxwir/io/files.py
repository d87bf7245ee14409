"""Where jaxwir keeps its files, and how it writes them: on a disk, or in a bucket."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxwir.errors import JaxwirError
from jaxwir.io import buckets
from jaxwir.io.buckets import is_bucket


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxwir"


def shipped(folder: str) -> Path:
    """A folder that a wheel has inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def place(name: str | os.PathLike[str]) -> Path:
    """A local path made absolute, or a path in a bucket."""
    if is_bucket(name):
        return buckets.path(os.fspath(name))
    if "://" in os.fspath(name):
        raise JaxwirError(f"{name} must be a local path, or start with gs://")
    return Path(name).expanduser().absolute()


def local(name: str | os.PathLike[str], what: str) -> Path:
    if "://" in os.fspath(name):
        raise JaxwirError(f"{what} must be on a local disk, not at {name}")
    return place(name)


def write_whole(path: Path, content: str | bytes) -> None:
    """A kill leaves either the old file or the new one."""
    content = content.encode(errors="replace") if isinstance(content, str) else content
    if is_bucket(path):
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def copy_tree(source: Path, target: Path) -> None:
    """Between a disk and a bucket, either way."""
    for item in source.iterdir():
        if item.is_dir():
            copy_tree(item, target / item.name)
        else:
            write_whole(target / item.name, item.read_bytes())


def remove_tree(folder: Path) -> None:
    if is_bucket(folder):
        folder.rmtree()  # type: ignore[attr-defined]
    else:
        shutil.rmtree(folder)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the sole right to write a folder. It is freed if the process is killed."""
    busy = JaxwirError(f"another jaxwir command is writing {folder}; wait, or use another folder")
    if is_bucket(folder):
        with buckets.lease(folder / ".lock", busy):
            yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise busy from None
    try:
        yield
    finally:
        lock.release()
