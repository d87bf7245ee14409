"""`report.html`: one file that holds its figures, tables and settings."""

import base64
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import jinja2

from jaxwir import config
from jaxwir.errors import JaxwirError
from jaxwir.files import write_whole
from jaxwir.report import curves, figures, results
from jaxwir.workdir import Workdir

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


def read_curves(runs: Folder | Sequence[Folder]) -> list[curves.Curve]:
    found = []
    for name, folder in _open(runs).items():
        rows = results.read(folder.results)
        if not any(row.scheme == "e2e" for row in rows):
            raise JaxwirError(f"{folder.results} has no e2e rows; run `jaxwir sweep` on its folder")
        found += curves.group(name, rows)
    return found


def write_report(runs: Folder | Sequence[Folder], out: Folder | None = None) -> Path:
    """Write `report.html` and `figures/` for one run or several, and return the page's path.

    They go to `out`: by default the run's own folder, or for several runs `comparison` beside the first.
    """
    folders, found = _open(runs), read_curves(runs)
    first = next(iter(folders.values())).path
    target = Workdir(out or (first if len(folders) == 1 else first.parent / COMPARISON))
    if target.report.exists() and _MARK.encode() not in target.report.read_bytes():
        raise JaxwirError(f"{target.report} was not written by jaxwir; move it, or choose another --out")

    with target.locked() if target.manifest.exists() else contextlib.nullcontext():
        pictures = {}
        for metric in ("top1", "top5"):
            files = figures.render(found, metric)
            pictures[metric] = base64.b64encode(files["png"]).decode()
            for extension, content in files.items():
                write_whole(target.path / "figures" / f"{metric}.{extension}", content)
        manifests = {name: folder.read() for name, folder in folders.items()}
        environment = jinja2.Environment(loader=jinja2.PackageLoader("jaxwir.report", ""), autoescape=True)
        page = environment.get_template("report.html.jinja").render(
            runs=manifests,
            settings={name: config.flatten(manifest["config"]) for name, manifest in manifests.items()},
            pictures=pictures,
            tables=curves.tables(found),
        )
        write_whole(target.report, page)
    return target.report
