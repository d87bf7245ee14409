"""TensorBoard's events of one stage."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxwir.io import files
from jaxwir.io.buckets import is_bucket
from jaxwir.runtime import hosts


class Log(NamedTuple):
    """Events are appended to a file on a local disk. A bucket, which cannot append, gets copies of it."""

    writer: Any
    bucket: Path | None

    def add(self, prefix: str, scalars: Mapping[str, float], step: int) -> None:
        for name, value in scalars.items():
            self.writer.add_scalar(f"{prefix}/{name}", value, step)

    def flush(self) -> None:
        self.writer.flush()
        if self.bucket:
            files.copy_tree(Path(self.writer.logdir), self.bucket)


@contextlib.contextmanager
def log(folder: Path, step: int) -> Iterator[Log]:
    """What an earlier, interrupted log holds after this step is superseded. Only the first process writes."""
    from tensorboardX import SummaryWriter  # slow to import, and a finished run never needs it

    with tempfile.TemporaryDirectory() as staging:
        is_direct, is_copied = (hosts.is_first() and is_bucket(folder) == remote for remote in (False, True))
        with SummaryWriter(str(folder) if is_direct else staging, purge_step=step + 1) as writer:
            yield Log(writer, folder if is_copied else None)
        if is_copied:
            files.copy_tree(Path(staging), folder)
