"""Checkpoints: named NumPy arrays under Orbax, which say nothing of the devices or the hosts that wrote them.

Orbax only ever sees a local disk. A bucket gets a copy, so that one client and one login serve the whole workdir.
"""

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp

from jaxwir.errors import JaxwirError
from jaxwir.io import files
from jaxwir.io.buckets import is_bucket
from jaxwir.runs.workdir import FORMAT
from jaxwir.runtime import hosts
from jaxwir.runtime.pure import Weights

_ITEM = "default"
_LAST_UNMARKED = 4  # the last format whose checkpoints do not state theirs
_COMMITTED = "commit_success.txt"
_OURS = re.compile(r"\d+(\.partial|\.orbax-checkpoint-tmp.*)?")  # whole, or left by a kill


class Checkpoint(NamedTuple):
    step: int
    weights: Weights
    optimizer: dict[str, Any]  # the `first` and `second` moments of each weight; empty once the stage is finished
    format: int = FORMAT  # its own, since a resumed run keeps the checkpoints of its finished stages


def _checkpointer() -> ocp.Checkpointer:
    """For this process alone."""
    own = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _write(folder: Path, step: int, arrays: dict) -> None:
    target = folder / str(step)
    if is_bucket(folder):
        if target.exists():
            files.remove_tree(target)
        with tempfile.TemporaryDirectory() as staging:
            _checkpointer().save(Path(staging, _ITEM), arrays)
            files.copy_tree(Path(staging), target)
        files.write_whole(target / _COMMITTED, "")
    else:
        partial = (folder / f"{step}.partial").absolute()
        _checkpointer().save(partial / _ITEM, arrays, force=True)
        files.write_whole(partial / _COMMITTED, "")
        partial.rename(target)
    for other in folder.iterdir():
        if other.name != target.name and _OURS.fullmatch(other.name):
            files.remove_tree(other)


def save(folder: Path, checkpoint: Checkpoint) -> None:
    """Replace the folder's checkpoint by a later one. The old one is removed only once the new one is whole."""
    arrays = {"weights": checkpoint.weights, "optimizer": checkpoint.optimizer, "format": checkpoint.format}
    hosts.lead(lambda: _write(folder, checkpoint.step, jax.device_get(arrays)))


def latest_step(folder: Path) -> int | None:
    """On a disk a checkpoint gets its plain number last. A bucket cannot rename, so there a mark comes last."""
    whole = (mark.parent for mark in folder.glob(f"*/{_COMMITTED}")) if is_bucket(folder) else folder.glob("*")
    return max((int(path.name) for path in whole if path.name.isdecimal()), default=None)


def load(folder: Path) -> Checkpoint | None:
    """The folder's newest checkpoint, if it has one. Nothing is written there."""
    if (step := latest_step(folder)) is None:
        return None
    item = folder / str(step) / _ITEM
    with tempfile.TemporaryDirectory() as staging:
        if is_bucket(folder):
            files.copy_tree(item, Path(staging))
        try:
            arrays = _checkpointer().restore(staging if is_bucket(folder) else item.absolute())
        except Exception as error:  # Orbax and TensorStore raise many types for a damaged file
            raise JaxwirError(f"the checkpoint {folder / str(step)} is damaged ({type(error).__name__})") from error
    return Checkpoint(step, arrays["weights"], arrays["optimizer"], int(arrays.get("format", _LAST_UNMARKED)))
