"""What a job is sent: jaxwir as installed here, the user's code and config, and any local data."""

import fnmatch
import importlib.metadata
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jaxwir
from jaxwir.errors import JaxwirError
from jaxwir.io import files

MOST_MODULES = 2000
MOST_BYTES = 10 * 2**30
ARCHIVE = "shipment.tar"
_NOT_CODE = {"pyvenv.cfg", "conda-meta", "run.json", "job.json"}  # they mark environments, runs and earlier shipments


def _below(folder: Path, *, code_only: bool) -> Iterator[Path]:
    """Hidden files may hold secrets, so they are never sent."""
    for parent, folders, names in os.walk(folder, followlinks=not code_only):
        if code_only and Path(parent) != folder and _NOT_CODE & {*names, *folders}:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        wanted = sorted(fnmatch.filter(names, "[!.]*.py" if code_only else "[!.]*"))
        yield from (file for name in wanted if (file := Path(parent, name)).is_file())


def _requirements(extras: Sequence[str]) -> str:
    lines = (line.partition(";") for line in importlib.metadata.requires("jaxwir") or ())
    return "".join(f"{need}\n" for need, _, when in lines if not when or any(f'"{e}"' in when for e in extras))


class Shipment:
    """`site/` is jaxwir, `work/` stands for the working folder, and `data/` for a data set from anywhere."""

    def __init__(self) -> None:
        self.contents: dict[str, Path] = {}
        self.size = 0
        self._add(Path(jaxwir.__file__).parent, "site/jaxwir")
        self._add(files.shipped("configs"), "site/jaxwir/configs")
        for count, file in enumerate(_below(Path.cwd(), code_only=True), 1):
            if count > MOST_MODULES:
                raise JaxwirError(f"{Path.cwd()} holds over {MOST_MODULES:,} Python files; launch from your project")
            self.include(file)
        if Path("requirements.txt").is_file():
            self.include("requirements.txt")

    def _add(self, path: Path, name: str) -> None:
        if not path.exists():
            raise JaxwirError(f"{path} does not exist")
        for file in _below(path, code_only=False) if path.is_dir() else [path]:
            self.contents[Path(name, file.relative_to(path)).as_posix()] = file
            self.size += file.stat().st_size
            if self.size > MOST_BYTES:
                raise JaxwirError(f"with {path} the shipment is over {MOST_BYTES >> 30} GiB; use a data plug-in")

    def include(self, name: str | Path) -> str:
        """Send a file or folder of the working folder, and give its path from there."""
        path = Path(os.path.abspath(Path(name).expanduser()))
        if not path.is_relative_to(Path.cwd()):
            raise JaxwirError(f"{name} is outside the working folder, which is all that is sent; launch from above it")
        self._add(path, f"work/{path.relative_to(Path.cwd())}")
        return path.relative_to(Path.cwd()).as_posix()

    def include_data(self, source: str) -> str:
        """Send a data set, and give its path from the job's working folder."""
        self._add(Path(source), f"data/{Path(source).resolve().name}")
        return f"../data/{Path(source).resolve().name}"

    def copy(self, folder: Path) -> None:
        """A snapshot, so that editing the code does not change a job that waits or is requeued."""
        for name, file in self.contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)

    def upload(self, folder: Path, platform: str) -> None:
        with tempfile.TemporaryDirectory() as staging:
            needs = Path(staging, "requirements.txt")
            needs.write_text(_requirements(["gcs", "tpu" if platform == "tpu" else "cuda"]))
            with tarfile.open(Path(staging, ARCHIVE), "w", dereference=True) as archive:
                for name, file in {**self.contents, needs.name: needs}.items():
                    archive.add(file, name)
            with Path(staging, ARCHIVE).open("rb") as source, (folder / ARCHIVE).open("wb") as target:
                shutil.copyfileobj(source, target, 2**24)
