"""A run's folder: what is in it, who may write it, and whether a command belongs to it."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxwir import config
from jaxwir.errors import JaxwirError, require_format
from jaxwir.io import progress
from jaxwir.io.files import locked, place, write_whole
from jaxwir.runs import migrations

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from jaxwir.data.dataset import Dataset

FORMAT = 5
_MANIFEST = "run.json"

# These may change between two commands on one workdir, since no weight depends on them.
# The data is compared by its fingerprint instead, so that it can move.
FREE = ("name", "checkpoint_every_s", "data.source", "sweep.")


def require_same(path: Path, old: config.Settings, new: config.Settings) -> None:
    """Of two flat configs, name the first field in which the weights at this path would differ."""
    for field in sorted(old.keys() | new.keys()):
        if old.get(field) != new.get(field) and not field.startswith(FREE):
            was, now = (repr(side[field]) if field in side else "unset" for side in (old, new))
            remedy = "use another --workdir, or delete that folder"
            raise JaxwirError(f"{path} holds a run whose {field} is {was}, not {now}; {remedy}")


def load_config(name: str | os.PathLike[str] = "e2e", overrides: Mapping[str, Any] | None = None) -> "ConfigDict":
    """The config of `FILE`, of `FILE:PRESET` or of a workdir's `run.json`, with dotted fields overridden."""
    if os.path.basename(name) != _MANIFEST:
        return config.load_config(name, overrides)
    return config.override(Workdir(os.path.dirname(name)).read()["config"], overrides or {})


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = place(path)
        self.manifest = self.path / _MANIFEST
        self.splits = self.path / "splits.json"
        self.skipped = self.path / "skipped.txt"
        self.checkpoints = self.path / "checkpoints"
        self.events = self.path / "tensorboard"
        self.results = self.path / "results.csv"
        self.details = self.path / "details"
        self.figures = self.path / "figures"
        self.report = self.path / "report.html"
        self.backbones = self.path / "backbones"
        self.cells = self.path / "cells"
        self.failures = self.path / "failures.txt"

    def locked(self) -> contextlib.AbstractContextManager:
        return locked(self.path)

    def read(self) -> dict[str, Any]:
        """The manifest: the format's version, the resolved config, and what the data was."""
        if not self.manifest.is_file():
            raise JaxwirError(f"{self.path} is not a jaxwir run: it has no run.json")
        try:
            manifest = json.loads(self.manifest.read_bytes())
            version = int(manifest["format"])
        except (ValueError, KeyError, TypeError):
            raise JaxwirError(f"{self.manifest} is damaged, or is not jaxwir's") from None
        require_format(self.path, version, FORMAT)
        return manifest | {"config": migrations.settings(manifest["config"], version)}

    def record(self, settings: config.Settings, data: "Dataset") -> None:
        """Write down what is trained on what."""
        about = {"title": data.title, "fingerprint": data.fingerprint, "images": data.counts, "classes": data.classes}
        write_whole(self.manifest, json.dumps({"format": FORMAT, "config": settings, "data": about}, indent=2) + "\n")
        write_whole(self.splits, json.dumps(data.carved) + "\n")
        if data.skipped:
            write_whole(self.skipped, "".join(f"{line}\n" for line in data.skipped))

    def describe(self, data: "Dataset") -> None:
        sizes = ", ".join(f"{count:,} {name}" for name, count in data.counts.items())
        side = data.train.images.shape[1]
        progress.say(f"data: {data.title}; {len(data.classes)} classes; {sizes} images of {side} pixels")
        progress.say_skipped(data.skipped, self.skipped)

    def require_compatible(self, settings: config.Settings) -> None:
        """Refuse to mix these settings into another run, or to overwrite files that no run made."""
        is_study = settings["system"] == "study"
        if not self.manifest.exists():
            ours = [self.splits, self.skipped, self.checkpoints, self.results, self.details, self.report, self.figures]
            ours += [self.backbones, self.cells, self.failures] * is_study
            if taken := [path.name for path in ours if path.exists()]:
                raise JaxwirError(f"{self.path} holds a {taken[0]} that no jaxwir run made; use another workdir")
            return
        old = self.read()["config"]
        require_same(self.path, {"system": old["system"]}, {"system": settings["system"]})
        if not is_study:  # a study may grow: its backbones and cells each hold their own settings
            require_same(self.path, *(config.flatten(config.with_defaults(side)) for side in (old, settings)))

    def require_same_data(self, fingerprint: str, title: str) -> None:
        if self.manifest.exists() and (recorded := self.read()["data"])["fingerprint"] != fingerprint:
            raise JaxwirError(
                f"data.source ({title}) does not hold the images and labels that {self.path} was trained on "
                f"({recorded['title']}); restore them, or train in another --workdir"
            )
