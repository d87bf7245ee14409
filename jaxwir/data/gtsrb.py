"""The German Traffic Sign Recognition Benchmark, in its official layout and in Kaggle's."""

import dataclasses
import re
import unicodedata
from pathlib import Path, PureWindowsPath

from jaxwir.data import folders, listing
from jaxwir.data.dataset import GTSRB_TRACK, Source
from jaxwir.errors import JaxwirError
from jaxwir.io import sheets

_TEST_LABELS = "GT-final_test.csv"
_DEEPEST = 3  # of the folders that unpacking leaves around the data

NAMES = (
    *(f"limit {speed}" for speed in (20, 30, 50, 60, 70, 80)),
    *("end of limit 80", "limit 100", "limit 120", "no overtaking", "no overtaking by lorries"),
    *("priority at next junction", "priority road", "give way", "stop", "no vehicles", "no lorries", "no entry"),
    *("danger", "bend to the left", "bend to the right", "double bend", "uneven road", "slippery road"),
    *("road narrows on the right", "roadworks", "traffic lights", "pedestrians", "children", "cyclists"),
    *("snow or ice", "wild animals", "end of all limits", "turn right", "turn left", "straight on"),
    *("straight on or right", "straight on or left", "keep right", "keep left", "roundabout"),
    *("end of no overtaking", "end of no overtaking by lorries"),
)

Labelled = list[tuple[Path, int]]


def _child(folder: Path | None, *names: str) -> Path | None:
    """The first of these entries that the folder has. The exact spelling wins, since Kaggle's archive has both."""
    entries = listing.visible(folder) if folder and folder.is_dir() else []
    found = ([e for e in entries if e.name.casefold() == name.casefold()] for name in names)
    return next((min(alike, key=lambda entry: entry.name not in names) for alike in found if alike), None)


def _official_classes(root: Path) -> list[Path]:
    training = _child(root, "Final_Training", "Training")
    images = _child(training, "Images") or training
    classes = listing.subfolders(images) if images and images.is_dir() else []
    return (
        classes if classes and classes[0].name.isdecimal() and _child(classes[0], f"GT-{classes[0].name}.csv") else []
    )


def _is_kaggle(root: Path) -> bool:
    table = _child(root, "Train.csv")
    if not (table and _child(root, "Train")):
        return False
    with table.open("rb") as file:
        return bool(re.search(rb"(?i)roi.?x1", file.read(4096).replace(b"\0", b"")))


def root_in(folder: Path) -> Path | None:
    """The folder that holds the data, which is this one or lies a little below."""
    for _ in range(_DEEPEST):
        if _official_classes(folder) or _is_kaggle(folder):
            return folder
        inside = listing.subfolders(folder)
        if len(inside) != 1:
            return None
        folder = inside[0]
    return None


def _class_id(table: Path, line: int, record: dict[str, str]) -> int:
    text = unicodedata.normalize("NFKC", record.get("ClassId", ""))
    if not (match := re.fullmatch(r"(\d{1,5})([.,]0{1,2})?", text)):
        raise JaxwirError(f"{table}, line {line}: cannot read ClassId from {text!r}")
    return int(match[1])


def _listed(table: Path, column: str, folder: Path) -> Labelled:
    """The files that a table names, whatever its order, slashes and letter case, and wherever in the folder."""
    present: dict[str, Path] = {}
    for file in (folder / name for name in listing.walk(folder)):
        if present.setdefault(file.name.casefold(), file) != file:
            raise JaxwirError(f"{table.name} cannot tell {file} from {present[file.name.casefold()]}; remove one")
    labels: dict[Path, int] = {}
    for line, record in sheets.read(table, (column, "ClassId")).records:
        name, label = record.get(column, ""), _class_id(table, line, record)
        if (key := PureWindowsPath(name).name.casefold()) not in present:
            raise JaxwirError(f"{table}, line {line}: there is no image {name!r} in {folder}")
        if labels.setdefault(file := present[key], label) != label:
            raise JaxwirError(f"{table}, line {line}: {name} is also listed with the class {labels[file]}")
    return [(file, labels[file]) for file in present.values() if file in labels]


def _kaggle(root: Path) -> dict[str, tuple[Path, Labelled]]:
    found = {}
    for split in ("Train", "Test"):
        folder, table = _child(root, split), _child(root, f"{split}.csv")
        if folder and table:
            found[split.lower()] = folder, _listed(table, "Path", folder)
        elif folder or table:
            raise JaxwirError(f"{root} must have both {split}.csv and the folder {split}, or neither")
    return found


def _official(root: Path) -> dict[str, tuple[Path, Labelled]]:
    classes = _official_classes(root)
    if odd := [folder for folder in classes if not folder.name.isdecimal()]:
        raise JaxwirError(f"{odd[0]} is not named by a class's number; move it away")
    files = ((folder / name, int(folder.name)) for folder in classes for name in listing.walk(folder))
    found = {"train": (classes[0].parent, [(file, label) for file, label in files if file.suffix.lower() != ".csv"])}
    if test := _child(root, "Final_Test"):
        images = _child(test, "Images") or test
        table = next(filter(None, (_child(place, _TEST_LABELS) for place in (images, test, root, root.parent))), None)
        if not table:
            raise JaxwirError(f"the labels of {images} are missing; unpack GTSRB_Final_Test_GT.zip into {root}")
        found["test"] = images, _listed(table, "Filename", images)
    return found


def _names(root: Path) -> dict[int, str]:
    names = dict(enumerate(NAMES))
    if table := _child(root, "signnames.csv"):
        for line, record in sheets.read(table, ("ClassId", "SignName")).records:
            number = _class_id(table, line, record)
            names[number] = " ".join(record.get("SignName", "").split()) or names.get(number, str(number))
    return names


def from_folder(root: Path, size: int) -> Source:
    """Whole images, with their margins: a picture from a camera comes with no box to crop it to."""
    found = _kaggle(root) if _is_kaggle(root) else _official(root)
    numbers, names = sorted({label for _, label in found["train"][1]}), _names(root)
    if len(numbers) < 2:
        raise JaxwirError(f"{root} has training images of fewer than two classes")
    index = {number: position for position, number in enumerate(numbers)}
    listed = {s: (folder, [(file, index[n]) for file, n in own if n in index]) for s, (folder, own) in found.items()}
    untrained = [
        f"{file}: class {n} has no training images" for _, own in found.values() for file, n in own if n not in index
    ]
    source = folders.from_files(root, [names.get(number, str(number)) for number in numbers], listed, size)
    title = f"GTSRB with {len(source.splits['train']):,} training images"
    return dataclasses.replace(source, title=title, skipped=[*source.skipped, *untrained], track=GTSRB_TRACK)
