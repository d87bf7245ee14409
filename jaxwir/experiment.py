"""A whole experiment: check the config, train the stages, sweep, and report."""

import functools
import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxwir import config as configs
from jaxwir.data import sources
from jaxwir.errors import JaxwirError
from jaxwir.io import progress
from jaxwir.runs import programs, trained
from jaxwir.runs.trained import Data, Run
from jaxwir.runs.workdir import Workdir, load_config
from jaxwir.runtime import devices, hosts, pure, targets
from jaxwir.study import run as study
from jaxwir.systems.e2e import profiling

type Config = ConfigDict | Mapping[str, Any] | str | os.PathLike[str]
Folder = str | os.PathLike[str]


def _run_class(settings: configs.Settings) -> type[Run]:
    return importlib.import_module(f"{configs.SYSTEMS[settings['system']]}.run").Run


def open_run(path: str | os.PathLike[str], *, precision: str | None = None) -> Any:
    """Open a finished run, wherever its folder now is and whatever devices trained it. Gives its system's `Run`."""
    folder = Workdir(path)
    settings = folder.read()["config"]
    if settings["system"] == "study":
        raise JaxwirError(f"{folder.path} is a study; its runs are the folders in {folder.cells}")
    return _run_class(settings)(path, precision=precision)


def _settings(config: Config) -> configs.Settings:
    loaded = load_config(config) if isinstance(config, str | os.PathLike) else config
    return configs.with_defaults(configs.check(loaded))


def _prepare(config: Config, workdir: Folder | None, data: Data | None) -> tuple[configs.Settings, Workdir, Any]:
    """The resolved settings, a workdir that can take them, and the data's source."""
    settings = _settings(config)
    source = settings["data"]["source"] if data is None else os.fspath(data) if isinstance(data, os.PathLike) else data
    settings["data"]["source"] = sources.absolute(source) if isinstance(source, str) else sources.IN_MEMORY
    folder = Workdir(workdir or Path("runs", settings["name"]))
    devices.start()
    hosts.lead(lambda: folder.require_compatible(settings))
    return settings, folder, source


def dry_run(config: Config, workdir: Folder | None = None) -> list[str]:
    """One line for each piece of work that `run` would do. It tries every plug-in on shapes, and reads no data."""
    settings, folder, _ = _prepare(config, workdir, None)
    if settings["system"] == "study":
        return study.dry_run(settings, folder)
    assembly = _run_class(settings).Assembly(settings, 2)
    assembly.check()
    left = [stage for stage in assembly.stages() if not trained.has_finished(folder, stage.name, stage.recipe)]
    lines = [f"train the stage {s.name}: {s.recipe.epochs:g} epochs in batches of {s.recipe.batch_size}" for s in left]
    return [*lines, f"sweep where results are missing, and report in {folder.path}"]


def _program_costs(settings: configs.Settings, classes: int, target: str) -> list[programs.ProgramCost]:
    if settings["system"] == "study":
        raise JaxwirError("a study is many runs; for a target, profile one of its cells, or an e2e config")
    system, mesh = _run_class(settings), targets.mesh(target)
    precision = "bfloat16" if settings["precision"] == "auto" else settings["precision"]
    assembly = system.Assembly(settings | {"precision": precision}, classes)
    assembly.check()
    return programs.costs(assembly, system.calls, mesh)


def profile(config: Config, classes: int = 100, *, target: str | None = None) -> list:
    """MACs and trainable parameters: of an e2e model at every cut, or of the schemes in a study's table.

    With a `target` such as "h100", it compiles each stage and the sweep for that device, and gives their counts.
    """
    settings = _settings(config)
    if classes < 2:
        raise JaxwirError(f"classes must be 2 or more, not {classes}")
    if target is not None:
        return _program_costs(settings, classes, target)
    if settings["system"] not in ("e2e", "study"):
        raise JaxwirError(f"profile compares the cuts of an e2e model, and a {settings['system']} model has no cut")
    devices.start()
    return (study.costs if settings["system"] == "study" else profiling.at_every_cut)(settings, classes)


def run(config: Config, workdir: Folder | None = None, *, data: Data | None = None) -> Any:
    """Train, sweep and report in `workdir` (by default `runs/NAME`), or go on with the same run or study there.

    `data` replaces `config.data.source`: a source, or a dictionary with `x_train`, `y_train` and so on.
    """
    settings, folder, source = _prepare(config, workdir, data)
    load = functools.partial(sources.load, **settings["data"] | {"source": source})
    if settings["system"] == "study":
        return study.run(settings, folder, load)
    system = _run_class(settings)
    system.Assembly(settings, 2).check()  # before the data, which may take minutes to arrive
    dataset = load()

    with hosts.led(folder.locked()):
        assembly = system.Assembly(settings, len(dataset.classes))
        first_weights = functools.cache(lambda: assembly.first_weights(dataset))
        if not folder.manifest.exists():
            first_weights()  # a wrong source of weights must fail before the workdir is bound to it
        trained.bind(folder, settings, dataset)
        precision = jnp.dtype(devices.compute_dtype(settings["precision"])).name
        progress.say(f"{settings['name']}: training in {folder.path}, with {precision} products")
        trainer = trained.trainer(assembly, pure.outline(assembly.builder())[0], dataset, folder)
        trainer.run(assembly.stages(), first_weights)

    finished = system(folder.path, dataset)
    if hosts.lead(finished.is_swept):
        finished.report()
    else:
        finished.sweep()
    return finished
