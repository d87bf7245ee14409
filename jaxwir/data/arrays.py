"""Data sets given as arrays: from Python, from a plug-in or from an `.npz` file."""

import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxwir.data import images
from jaxwir.data.dataset import Source, Split, digest, require_memory, split_called
from jaxwir.errors import JaxwirError

Pictures = np.ndarray | str | os.PathLike[str] | Sequence[np.ndarray | str | os.PathLike[str]]

_ROLES = {"x": "x", "images": "x", "image": "x", "data": "x", "y": "y", "labels": "y", "label": "y", "targets": "y"}
_CLASS_NAMES = ("class_names", "classes", "label_names")
_LAYOUT = "x_train and y_train, and optionally x_test, y_test, x_validation, y_validation and class_names"


def _shapes(batch: Any) -> set[tuple[int, ...]]:
    return set(map(np.shape, batch)) if isinstance(batch, list | tuple) else set()


def channels_last(batch: Any) -> np.ndarray:
    """A stack of grey, RGB or RGBA images, channels first or last, as uint8 (count, height, width, channels)."""
    if len(shapes := _shapes(batch)) > 1:
        raise JaxwirError(f"images in a list must have one size, not {min(shapes)} and {max(shapes)}")
    batch = np.asarray(batch)
    if batch.ndim == 3:
        batch = batch[..., None]
    if batch.ndim == 4 and batch.shape[-1] not in (1, 3, 4):
        batch = np.moveaxis(batch, 1, -1) if batch.shape[1] in (1, 3, 4) else batch
    if batch.ndim != 4 or batch.shape[-1] not in (1, 3, 4) or not batch.size:
        raise JaxwirError(f"images must be (count, height, width) with 1, 3 or 4 channels, not {batch.shape}")
    return np.ascontiguousarray(images.to_uint8(batch))


def to_pixels(batch: np.ndarray, size: int) -> np.ndarray:
    """The result of `channels_last` as RGB squares."""
    if batch.shape[1:] == (size, size, 3):
        return batch
    require_memory(len(batch), size)
    each = list(batch[..., 0] if batch.shape[-1] == 1 else batch)
    return np.stack(list(images.in_parallel(lambda one: images.fit(Image.fromarray(one), size), each, "resize")))


def pixels_of(pictures: Pictures, size: int) -> np.ndarray:
    """A file, a list of files, an array of one image or many, or a list of those, as a stack of RGB squares."""
    if len(_shapes(pictures)) > 1:
        return np.concatenate([pixels_of(each, size) for each in pictures])  # type: ignore[union-attr]
    files = [pictures] if isinstance(pictures, str | os.PathLike) else pictures
    if not (isinstance(files, Sequence) and files and isinstance(files[0], str | os.PathLike)):
        batch = np.asarray(pictures)
        is_one = batch.ndim == 2 or (batch.ndim == 3 and batch.shape[-1] in (1, 3, 4))
        return to_pixels(channels_last(batch[None] if is_one else batch), size)
    pixels, faults = images.load_all(files, size)  # type: ignore[arg-type]
    if faults:
        raise JaxwirError(f"cannot read {'; '.join(faults)}")
    return np.stack(list(pixels.values()))


def _label_values(labels: Any, count: int, split: str) -> np.ndarray:
    """One whole number or one name for each image. Columns and one-hot rows are understood."""
    labels = np.asarray(labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise JaxwirError(f"the {split} split has {count:,} images but labels of shape {labels.shape}")
    if labels.dtype.kind in "USO":
        return _text(labels)
    if not (np.isfinite(labels) & (labels == np.floor(labels)) & (labels >= 0)).all():
        raise JaxwirError(f"the {split} labels must be names, or whole numbers of 0 or more")
    return labels.astype(np.int64)


def _text(names: Any) -> np.ndarray:
    return np.array([name.decode() if isinstance(name, bytes) else str(name) for name in np.ravel(names).tolist()])


def _by_split(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The images and labels of each split, from names such as `x_train`, `train_images` or `y`."""
    found: dict[str, dict[str, Any]] = {}
    for key in arrays:
        words = re.split(r"[_\W]+", key.casefold())
        roles, rest = [_ROLES[w] for w in words if w in _ROLES], [w for w in words if w not in _ROLES]
        split = split_called("".join(rest) or "train")
        if len(roles) == 1 and split:
            if roles[0] in found.setdefault(split, {}):
                raise JaxwirError(f"{key!r} and another array both claim to be {roles[0]}_{split}")
            found[split][roles[0]] = arrays[key]
    if "train" not in found or any(len(pair) < 2 for pair in found.values()):
        raise JaxwirError(f"the data must hold {_LAYOUT}, but has {', '.join(arrays) or 'nothing'}")
    return found


def from_arrays(arrays: Mapping[str, Any], size: int, title: str) -> Source:
    """Numbers index `class_names` if it is given. Otherwise the classes are the distinct training labels."""
    if not isinstance(arrays, Mapping):
        raise JaxwirError(f"the data must be a dictionary of {_LAYOUT}, not {type(arrays).__name__}")
    pairs = _by_split(arrays)
    stacks = {split: channels_last(pair["x"]) for split, pair in pairs.items()}
    labels = {split: _label_values(pair["y"], len(stacks[split]), split) for split, pair in pairs.items()}
    names = next((_text(arrays[key]) for key in arrays if key.casefold() in _CLASS_NAMES), None)
    if names is None:
        names = values = np.unique(labels["train"])
    else:
        values = names if labels["train"].dtype.kind == "U" else np.arange(len(names))
    index = {value: position for position, value in enumerate(values.tolist())}

    splits = {}
    for split, stack in stacks.items():
        if unknown := set(labels[split].tolist()) - index.keys():
            raise JaxwirError(f"the {split} label {min(unknown)!r} is not one of the {len(index)} classes of {title}")
        numbers = np.array([index[label] for label in labels[split].tolist()], np.int32)
        splits[split] = Split(to_pixels(stack, size), numbers, np.fromiter(map(digest, stack), np.uint64))
    return Source(title, _text(names).tolist(), splits)


def from_npz(path: Path, size: int, title: str) -> Source:
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise JaxwirError(f"{path} is truncated, or is not an .npz file of plain arrays: {error}") from error
    return from_arrays(arrays, size, title)
