"""Bring an index up to date with its folder."""

import contextlib
import datetime
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxwir.data import images, listing
from jaxwir.data.dataset import digest
from jaxwir.errors import JaxwirError
from jaxwir.io import files
from jaxwir.serving import bulk, embedders, jobs
from jaxwir.serving.embedders import Place
from jaxwir.serving.index import embedder_of
from jaxwir.serving.pilot import Pilot, Unfinished
from jaxwir.serving.store import Entry, Store, is_index

Known = Mapping[str, tuple[int, int, int]]


class Changes(NamedTuple):
    """What one update did."""

    path: Path  # of the index
    images: int
    embedded: int
    removed: int
    skipped: list[str]  # a line for each file that is not in the index
    unfinished: int  # of those, the files that a pilot's tasks never got to


class _Survey(NamedTuple):
    new: list[tuple[str, int, int]]  # path, size and stamp
    copies: list[tuple[str, str, int]]  # of content that the index has: its old path, its new path and stamp
    gone: set[str]
    kept: int
    skipped: list[str]


def _survey(root: Path, known: Known) -> _Survey:
    """Compare the folder with the index. What lies behind a broken link or an unreadable folder may come back."""
    new, copies, gone, kept, skipped, hidden = [], [], set(known), 0, [], []
    contents = {(size, content): path for path, (size, _, content) in known.items()}
    sizes = {size for size, _ in contents}

    def unreadable(path: str, error: OSError) -> None:
        skipped.append(f"{root / path}: {error.strerror}")
        hidden.append(f"{path}/")

    for path in listing.walk(root, unreadable):
        file, same = os.path.join(root, path), None
        try:
            status = os.stat(file)
        except OSError as error:
            unreadable(path, error)
            continue
        stamp = listing.stamp(status)
        gone.discard(path)
        if path in known and known[path][1] == stamp:
            kept += 1
            continue
        if status.st_size in sizes:
            with contextlib.suppress(JaxwirError):
                same = contents.get((status.st_size, digest(images.read(file))))
        if same is None:
            new.append((path, status.st_size, stamp))
        else:
            copies.append((same, path, stamp))
    behind = {path for path in gone if f"{path}/".startswith(tuple(hidden))}
    return _Survey(new, copies, gone - behind, kept + len(behind), skipped)


def _target(root: Path, index: Place | None) -> Path:
    target = Path(index or Path("indexes", root.resolve().name)).expanduser().absolute()
    if not root.is_dir():
        raise JaxwirError(f"there is no folder {root}" + f"; {target} is as it was" * is_index(target))
    if target.resolve().is_relative_to(root.resolve()):
        raise JaxwirError(f"the index {target} would be inside the folder {root}; give --index a place outside it")
    if not is_index(target) and target.exists() and (not target.is_dir() or listing.visible(target)):
        raise JaxwirError(f"{target} exists and is not an index; use another --index")
    return target


def _require_same_folder(store: Store, known: Known, root: Path, survey: _Survey) -> None:
    """An index follows its folder to a new place, but is never emptied for another folder's sake."""
    old = Path(store.about()["folder"])
    if old.resolve() != root.resolve() and 2 * (len(survey.copies) + survey.kept) < len(known):
        raise JaxwirError(
            f"{store.path} is the index of {old}, most of whose images are not in {root}; use another --index"
        )


def _update(store: Store, root: Path, run: Place | None, weights: Place | None, pilot: Pilot | None) -> Changes:
    known = store.files()
    survey = _survey(root, known)
    if known:
        _require_same_folder(store, known, root, survey)
        origin, halves = embedder_of(store, run, weights)
    else:
        halves = embedders.load(origin := embedders.origin(run, weights))
    described = origin._asdict() | {"folder": str(root), "identity": halves.identity}

    if survey.copies:
        store.copy(survey.copies)
    skipped, embedded, unfinished, stale = list(survey.skipped), 0, 0, set(survey.gone)
    for chunk in jobs.outcomes(bulk.embed, origin, halves, root, [path for path, _, _ in survey.new], pilot):
        entries = [Entry(*survey.new[at], *outcome) for at, outcome in chunk if not isinstance(outcome, str)]
        if entries and not embedded:
            store.describe(**described)
        if entries:
            store.put(entries)
        embedded += len(entries)
        for path, reason in ((survey.new[at][0], outcome) for at, outcome in chunk if isinstance(outcome, str)):
            skipped.append(f"{root / path}: {reason}")
            unfinished += isinstance(reason, Unfinished)
            stale |= {path} & known.keys()

    if not (count := survey.kept + len(survey.copies) + embedded):
        cause = f" ({skipped[0]})" if skipped else ""
        raise JaxwirError(f"no image of {root} could be indexed{cause}" + f"; {store.path} is as it was" * bool(known))
    store.remove(stale)
    store.describe(**described, updated=datetime.datetime.now(datetime.UTC).isoformat())
    files.write_whole(store.skipped, "".join(f"{line}\n" for line in skipped))
    return Changes(store.path, count, embedded, len(stale), skipped, unfinished)


def update_index(
    folder: Place,
    index: Place | None = None,
    *,
    run: Place | None = None,
    weights: Place | None = None,
    pilot: Pilot | None = None,
) -> Changes:
    """Embed the folder's new and changed images into `index` (by default `indexes/NAME`), and drop the deleted ones.

    The embedder is a `run`, or a ResNet's `weights`; by default the index's own, or a pretrained ResNet-18.
    """
    root = Path(folder).expanduser().absolute()
    target = _target(root, index)
    with files.locked(target), contextlib.closing(Store(target, create=True)) as store:
        return _update(store, root, run, weights, pilot)
