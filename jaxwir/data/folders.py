"""Data sets stored as one folder for each class, with or without train and test folders above."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxwir.data import cache
from jaxwir.data.dataset import Source, Split, require_memory, split_called
from jaxwir.data.listing import spelling, subfolders, visible, walk
from jaxwir.errors import JaxwirError


def _unwrapped(folder: Path) -> Path:
    """Past the lone folder that unpacking an archive leaves around its content."""
    inside = subfolders(folder)
    return _unwrapped(inside[0]) if len(inside) == 1 and subfolders(inside[0]) else folder


def _split_folders(root: Path) -> dict[str, Path]:
    """The folder of each split, named as in `train` or `seg_train`. Without any, the root is all for training."""
    folders = subfolders(root)
    found: dict[str, Path] = {}
    for folder in folders:
        # A class may be called "train", so a split must hold folders of its own.
        split = split_called(folder.name.rpartition("_")[2])
        if split and subfolders(folder) and found.setdefault(split, folder) != folder:
            raise JaxwirError(f"both {found[split]} and {folder} look like the {split} images; keep one")
    if not found:
        return {"train": root}
    if "train" not in found:
        raise JaxwirError(f"{root} has a {min(found)} folder but no train folder of class folders")
    for folder in (folder for folder in folders if folder not in found.values()):
        if split_called(folder.name):
            raise JaxwirError(f"{folder} has no class folders, so its images have no labels; sort them or move it away")
        if len(found) == 1:
            raise JaxwirError(f"is {found['train']} a class like {folder.name}, or all the data? Rename it, or name it")
    return found


def _class_folders(split: Path) -> list[Path]:
    """A split's entries, also where it is wrapped in a second folder of its own name."""
    return visible(split / split.name if subfolders(split) == [split / split.name] else split)


def _label(folder: Path, classes: list[str]) -> int:
    name = spelling(folder.name)
    alike = [name] if name in classes else [c for c in classes if c.casefold() == name.casefold()]
    if len(alike) != 1:
        raise JaxwirError(f"{folder} matches no single class among the training folders")
    return classes.index(alike[0])


def from_folders(root: Path, size: int) -> Source:
    """The training folders name the classes. Files that cannot be used are listed, and left out."""
    top = _unwrapped(root)
    folders = _split_folders(top)
    classes = [spelling(path.name) for path in _class_folders(folders["train"]) if path.is_dir()]
    if not classes:
        raise JaxwirError(f"{root} has no class folders; put each class's images in a folder of its name")

    others = [] if folders["train"] == top else [path for path in subfolders(top) if path not in folders.values()]
    skipped = [f"{path}: not a train, validation or test folder" for path in others]
    listed: dict[str, list[tuple[Path, int]]] = {split: [] for split in folders}
    for split, folder in folders.items():
        for entry in _class_folders(folder):
            if not entry.is_dir():
                skipped.append(f"{entry}: not in a class folder")
                continue
            label, files = _label(entry, classes), [entry / name for name in walk(entry)]
            if split == "train" and not files:
                raise JaxwirError(f"the class folder {entry} is empty")
            listed[split] += [(file, label) for file in files]
    source = from_files(root, classes, {split: (folders[split], items) for split, items in listed.items()}, size)
    return dataclasses.replace(source, skipped=[*skipped, *source.skipped])


def from_files(
    root: Path, classes: Sequence[str], listed: Mapping[str, tuple[Path, Sequence[tuple[Path, int]]]], size: int
) -> Source:
    """From each split's folder, and its files with their labels."""
    require_memory(sum(len(items) for _, items in listed.values()), size)
    splits, used, skipped = {}, [], []
    for split, (folder, items) in listed.items():
        examples = []
        loaded = cache.load_folder(folder, [file for file, _ in items], size, f"read {split}")
        for result, (file, label) in zip(loaded, items, strict=True):
            if isinstance(result, str):
                skipped.append(result)
            else:
                examples.append((result[0], label, result[1]))
                used += [file.relative_to(root).as_posix()] if split == "train" else []
        splits[split] = Split.of(examples)
    return Source(spelling(root.resolve().name), classes, splits, skipped, used)
