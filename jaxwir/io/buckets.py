"""Folders on Google Cloud Storage, through etils and gcsfs."""

import contextlib
import functools
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from jaxwir.errors import JaxwirError, reason
from jaxwir.io import progress

BEAT_S = 15.0
_MISSED_BEATS = 4
_SETTLE_S = 1.0


def is_bucket(place: str | os.PathLike[str]) -> bool:
    return os.fspath(place).startswith("gs://")


def checked(url: str) -> str:
    """The address of a folder in a bucket, without a slash at its end."""
    if not re.fullmatch(r"gs://[a-z0-9][\w.-]+(/(?!\.\.?(/|$))[^/*?#\[\]\n]+)+/?", url):
        raise JaxwirError(
            f"{url} must be gs://BUCKET/FOLDER, with the bucket in lower case, and without any of * ? # [ ]"
        )
    return url.rstrip("/")


@functools.cache
def _connect(bucket: str) -> None:
    os.environ.setdefault("EPATH_USE_TF", "false")
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "true")
    try:
        import fsspec
        import gcsfs  # noqa: F401
    except ImportError:
        raise JaxwirError('a gs:// workdir needs gcsfs; install it with pip install ".[gcs]"') from None
    from etils import epath

    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False  # other machines write there too
    try:
        found = epath.Path(bucket).exists()
    except Exception as error:  # gcsfs and google-auth raise many types
        hint = "try `gcloud auth application-default login`"
        raise JaxwirError(f"cannot reach {bucket} ({reason(error)}); {hint}") from error
    if not found:
        raise JaxwirError(f"the bucket {bucket} does not exist, or is not yours to read")


def path(url: str) -> Path:
    """An `epath.Path`, which has those methods of `Path` that make sense without folders."""
    _connect("/".join(checked(url).split("/")[:3]))
    from etils import epath

    return cast(Path, epath.Path(checked(url)))


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""


@contextlib.contextmanager
def lease(file: Path, busy: JaxwirError) -> Iterator[None]:
    """A lock that outlives no machine: its holder keeps rewriting it, and one that stops changing may be taken."""
    if seen := _read(file):
        progress.say(f"waiting up to {_MISSED_BEATS * BEAT_S:.0f} s to see whether the holder of {file} is alive")
        for _ in range(_MISSED_BEATS):
            time.sleep(BEAT_S)
            if _read(file) not in (seen, b""):
                raise busy
    released = threading.Event()

    def beat() -> None:
        while not released.wait(BEAT_S):
            with contextlib.suppress(Exception):  # the next beat may get through
                file.write_bytes(secrets.token_hex().encode())

    file.write_bytes(own := secrets.token_hex().encode())
    time.sleep(_SETTLE_S)  # of two that start at once, the later write wins
    if _read(file) != own:
        raise busy
    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        file.unlink(missing_ok=True)
