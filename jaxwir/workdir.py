"""A run's folder: what is in it, who may write it, and whether a command belongs to it."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from jaxwir import config
from jaxwir.errors import JaxwirError, require_format
from jaxwir.files import locked, write_whole

FORMAT = 3

# These may change between two commands on one workdir, since no weight depends on them.
# The data is compared by its fingerprint instead, so that it can move.
_FREE = ("name", "checkpoint_every_s", "data.source", "sweep.")


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise JaxwirError(f"a workdir must be a local folder, not {path}")
        self.path = Path(path).expanduser().absolute()
        self.manifest = self.path / "run.json"
        self.splits = self.path / "splits.json"
        self.skipped = self.path / "skipped.txt"
        self.checkpoints = self.path / "checkpoints"
        self.events = self.path / "tensorboard"
        self.results = self.path / "results.csv"
        self.details = self.path / "details"
        self.figures = self.path / "figures"
        self.report = self.path / "report.html"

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
        if version == 1:
            manifest["config"]["system"] = "e2e"
        return manifest

    def write(self, settings: config.Settings, data: dict[str, Any]) -> None:
        write_whole(self.manifest, json.dumps({"format": FORMAT, "config": settings, "data": data}, indent=2) + "\n")

    def require_compatible(self, settings: config.Settings) -> None:
        """Refuse to mix these settings into another run, or to overwrite files that no run made."""
        if not self.manifest.exists():
            ours = self.splits, self.skipped, self.checkpoints, self.results, self.details, self.report, self.figures
            if taken := [path.name for path in ours if path.exists()]:
                raise JaxwirError(f"{self.path} holds a {taken[0]} that no jaxwir run made; use another workdir")
            return
        old, new = (config.flatten(config.with_defaults(side)) for side in (self.read()["config"], settings))
        for field in ("system", *sorted(old.keys() | new.keys())):
            if old.get(field) != new.get(field) and not field.startswith(_FREE):
                was, now = (repr(side[field]) if field in side else "unset" for side in (old, new))
                raise JaxwirError(f"{self.path} holds a run whose {field} is {was}, not {now}; use another --workdir")

    def require_same_data(self, fingerprint: str, title: str) -> None:
        if self.manifest.exists() and (recorded := self.read()["data"])["fingerprint"] != fingerprint:
            raise JaxwirError(
                f"data.source ({title}) does not hold the images and labels that {self.path} was trained on "
                f"({recorded['title']}); restore them, or train in another --workdir"
            )
