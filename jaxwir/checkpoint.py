"""Checkpoints: named NumPy arrays under Orbax, which say nothing of the devices that wrote them."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp

from jaxwir.errors import JaxwirError
from jaxwir.pure import Weights


class Checkpoint(NamedTuple):
    step: int
    weights: Weights
    optimizer: dict[str, Any]  # empty once the stage is finished


def save(folder: Path, checkpoint: Checkpoint) -> None:
    """Replace the folder's checkpoint. The old one is removed only once the new one is whole."""
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    arrays = jax.device_get({"weights": checkpoint.weights, "optimizer": checkpoint.optimizer})
    with ocp.CheckpointManager(folder.absolute(), options=options) as manager:
        manager.save(checkpoint.step, args=ocp.args.PyTreeSave(arrays), force=True)


def latest_step(folder: Path) -> int | None:
    # Orbax writes under a temporary name and renames, so a folder with a plain number is complete.
    return max((int(path.name) for path in folder.glob("*") if path.name.isdecimal()), default=None)


def load(folder: Path) -> Checkpoint | None:
    """The folder's newest checkpoint, if it has one. Nothing is written."""
    if (step := latest_step(folder)) is None:
        return None
    try:
        arrays = ocp.PyTreeCheckpointer().restore((folder / str(step) / "default").absolute())
    except Exception as error:  # Orbax and TensorStore raise many types for a damaged file
        raise JaxwirError(f"the checkpoint {folder / str(step)} is damaged ({type(error).__name__})") from error
    return Checkpoint(step, arrays["weights"], arrays["optimizer"])
