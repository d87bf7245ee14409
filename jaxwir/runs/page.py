"""`report.html`: one file that holds its figures, tables and settings."""

import base64
import contextlib
import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from jaxwir import config
from jaxwir.errors import JaxwirError
from jaxwir.io.files import write_whole
from jaxwir.report import results, style
from jaxwir.report.tables import Table
from jaxwir.runs.workdir import Workdir

Folder = str | os.PathLike[str]

COMPARISON = "comparison"
_MARK = '<meta name="generator" content="jaxwir">'


def _names(folders: Sequence[Workdir]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    paths = [folder.path.resolve().parts for folder in folders]
    depth = next(n for n in range(1, max(map(len, paths)) + 1) if len({p[-n:] for p in paths}) == len(paths))
    return ["/".join(path[-depth:]) for path in paths]


def _open(runs: Folder | Sequence[Folder]) -> dict[str, Workdir]:
    given = [Workdir(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    folders = list({folder.path.resolve(): folder for folder in given}.values())
    if not folders:
        raise JaxwirError("a report needs at least one run")
    for folder in folders:
        folder.read()
    return dict(zip(_names(folders), folders, strict=True))


def _pages(folders: Mapping[str, Workdir]) -> Any:
    """The module that presents these runs' system: its `Row`, `tables`, `figures` and template."""
    system, *others = sorted({folder.read()["config"]["system"] for folder in folders.values()})
    if others:
        raise JaxwirError(f"one report cannot compare {system} runs with {others[0]} runs")
    return importlib.import_module(f"{config.SYSTEMS[system]}.report.contents")


def summary(run: Folder, rows: Sequence) -> list[Table]:
    """The tables of some rows of one run."""
    folders = _open(run)
    return _pages(folders).tables(*next(iter(folders.items())), rows)


def summaries(runs: Folder | Sequence[Folder]) -> list[Table]:
    """The tables of these runs' `results.csv`."""
    folders = _open(runs)
    pages, found = _pages(folders), []
    for name, folder in folders.items():
        if not (tables := pages.tables(name, folder, results.read(folder.results, pages.Row))):
            raise JaxwirError(f"{folder.results} has no rows of the system itself; run `jaxwir sweep` on its folder")
        found += tables
    return found


def write_report(runs: Folder | Sequence[Folder], out: Folder | None = None) -> Path:
    """Write `report.html` and `figures/` for one run or several, and return the page's path.

    They go to `out`: by default the run's own folder, or for several runs `comparison` beside the first.
    """
    folders = _open(runs)
    first = next(iter(folders.values())).path
    target = Workdir(out or (first if len(folders) == 1 else first.parent / COMPARISON))
    with target.locked() if target.manifest.exists() else contextlib.nullcontext():
        write_pages(folders, target)
    return target.report


def write_pages(folders: Mapping[str, Workdir], target: Workdir) -> None:
    """`write_report`, for a caller that holds the target's lock."""
    tables, pages, pictures = summaries([folder.path for folder in folders.values()]), _pages(folders), {}
    if target.report.exists() and _MARK.encode() not in target.report.read_bytes():
        raise JaxwirError(f"{target.report} was not written by jaxwir; move it, or choose another --out")
    for name, files in style.render(pages.figures(folders)).items():
        pictures[name] = base64.b64encode(files["png"]).decode()
        for extension, content in files.items():
            write_whole(target.figures / f"{name}.{extension}", content)
    for name, text in pages.files(folders) if hasattr(pages, "files") else ():
        write_whole(target.figures / name, text)
    manifests = {name: folder.read() for name, folder in folders.items()}
    environment = jinja2.Environment(loader=jinja2.PackageLoader("jaxwir", ""), autoescape=True)
    page = environment.get_template(pages.TEMPLATE).render(
        runs=manifests,
        settings={name: config.flatten(manifest["config"]) for name, manifest in manifests.items()},
        pictures=pictures,
        tables=tables + pages.details(folders),
        folders=folders,
    )
    write_whole(target.report, page)
