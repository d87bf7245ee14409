"""Bulk work, here or on a pilot; and the classification of a whole folder."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxwir.data import listing
from jaxwir.errors import JaxwirError
from jaxwir.evaluation.halves import Halves
from jaxwir.io import progress
from jaxwir.serving import bulk, embedders
from jaxwir.serving import pilot as pilots
from jaxwir.serving.embedders import Origin, Place
from jaxwir.serving.pilot import Pilot


def outcomes(
    work: bulk.Work, origin: Origin, halves: Halves, root: Place, paths: Sequence[str], pilot: Pilot | None
) -> Iterator[list[tuple[int, bulk.Outcome]]]:
    """Every path's position with its outcome, in the groups in which they are finished."""
    files = (os.path.join(root, path) for path in paths)
    with progress.bar(work.__name__, len(paths), "image") as bar:
        if pilot and paths:
            job = origin._asdict() | {"work": work.__name__, "identity": halves.identity}
            for first, chunk in pilots.run(pilot, job, list(files)):
                yield list(enumerate(chunk, first))
                bar.update(len(chunk))
        else:
            first = 0
            for chunk in work(halves, files, len(paths)):
                yield list(enumerate(chunk, first))
                first += len(chunk)
                bar.update(len(chunk))


class Label(NamedTuple):
    """A file's likeliest class, or else the reason why it has none."""

    path: str
    label: str | None
    probability: float | None
    error: str | None


def classify(run: Place, pictures: Place | Sequence[Place], *, pilot: Pilot | None = None) -> list[Label]:
    """One `Label` for each of these files, and for each file below these folders, in order."""
    files: list[str] = []
    for given in [pictures] if isinstance(pictures, str | os.PathLike) else pictures:
        path = Path(given).expanduser().absolute()
        files += [os.path.join(path, name) for name in listing.walk(path)] if path.is_dir() else [str(path)]
    if not files:
        raise JaxwirError("there are no files to classify")
    origin, found = embedders.origin(run, None), {}
    for chunk in outcomes(bulk.classify, origin, embedders.load(origin), "", files, pilot):
        for at, outcome in chunk:
            found[at] = (None, None, outcome) if isinstance(outcome, str) else (outcome[0], round(outcome[1], 4), None)
    return [Label(file, *found[at]) for at, file in enumerate(files)]
