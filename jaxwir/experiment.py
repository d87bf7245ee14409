"""A whole experiment: check the config, train the stages, sweep, and report."""

import functools
import importlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxwir import config as configs
from jaxwir import devices, progress, pure
from jaxwir.data import sources
from jaxwir.data.dataset import Dataset
from jaxwir.files import write_whole
from jaxwir.train import Trainer
from jaxwir.trained import Data, Run
from jaxwir.workdir import Workdir


def _run_class(settings: configs.Settings) -> type[Run]:
    return importlib.import_module(f"jaxwir.systems.{settings['system']}.run").Run


def open_run(path: str | os.PathLike[str], *, precision: str | None = None) -> Any:
    """Open a finished run, wherever its folder now is and whatever devices trained it. Gives its system's `Run`."""
    return _run_class(Workdir(path).read()["config"])(path, precision=precision)


def _record(workdir: Workdir, settings: configs.Settings, data: Dataset) -> None:
    """Write down, and tell the user, what is trained on what."""
    counts = {"train": len(data.train), "validation": len(data.validation), "test": len(data.test)}
    about = {"title": data.title, "fingerprint": data.fingerprint, "images": counts, "classes": data.classes}
    workdir.write(settings, about)
    write_whole(workdir.splits, json.dumps(data.carved) + "\n")
    sizes = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    progress.say(
        f"data: {data.title}; {len(data.classes)} classes; {sizes} images of {data.train.images.shape[1]} pixels"
    )
    if data.skipped:
        write_whole(workdir.skipped, "".join(f"{line}\n" for line in data.skipped))
        progress.say_skipped(data.skipped, workdir.skipped)


def run(
    config: ConfigDict | Mapping[str, Any], workdir: str | os.PathLike[str] | None = None, *, data: Data | None = None
) -> Any:
    """Train, sweep and report in `workdir` (by default `runs/NAME`), or go on with the same run there.

    `data` replaces `config.data.source`: a source, or a dictionary with `x_train`, `y_train` and so on.
    """
    settings = configs.with_defaults(configs.check(config))
    source = settings["data"]["source"] if data is None else os.fspath(data) if isinstance(data, os.PathLike) else data
    settings["data"]["source"] = sources.absolute(source) if isinstance(source, str) else sources.IN_MEMORY
    folder = Workdir(workdir or Path("runs", settings["name"]))
    folder.require_compatible(settings)

    devices.prepare()
    system = _run_class(settings)
    system.Assembly(settings, 2).check()  # before the data, which may take minutes to arrive
    dataset = sources.load(**settings["data"] | {"source": source})

    with folder.locked():
        folder.require_compatible(settings)
        folder.require_same_data(dataset.fingerprint, dataset.title)
        assembly = system.Assembly(settings, len(dataset.classes))
        first_weights = functools.cache(lambda: assembly.first_weights(dataset))
        if not folder.checkpoints.exists():
            first_weights()  # a wrong source of weights must fail before the workdir is bound to it
        _record(folder, settings, dataset)
        precision = jnp.dtype(devices.compute_dtype(settings["precision"])).name
        progress.say(f"{settings['name']}: training in {folder.path}, with {precision} products")
        trainer = Trainer(
            pure.outline(assembly.builder())[0],
            dataset,
            assembly.augment(),
            settings["seed"],
            folder.checkpoints,
            folder.events,
            settings["checkpoint_every_s"],
        )
        trainer.run(assembly.stages(), first_weights)

    trained = system(folder.path, dataset)
    if trained.is_swept():
        trained.report()
    else:
        trained.sweep()
    return trained
