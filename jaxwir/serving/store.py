"""An index on disk: one SQLite file of paths, vectors and thumbnails, and what made them."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxwir.errors import JaxwirError, require_format
from jaxwir.io import files

FORMAT = 1
FILE = "index.sqlite"

_APPLICATION = int.from_bytes(b"jxwr")
_BUSY_S = 120

# A path is stored as the file system's bytes, which need not be text. An id is never used twice.
_TABLES = (
    "about (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "images (id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB NOT NULL UNIQUE, size INTEGER NOT NULL,"
    " stamp BLOB NOT NULL, digest BLOB NOT NULL, vector BLOB NOT NULL)",
    "thumbnails (id INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE, jpeg BLOB NOT NULL)",
)


class Entry(NamedTuple):
    path: str  # from the indexed folder
    size: int
    stamp: int
    digest: int
    vector: bytes  # little-endian float32
    thumbnail: bytes


def is_index(path: str | os.PathLike[str]) -> bool:
    return Path(path, FILE).expanduser().is_file()


class Store:
    """Each change is one transaction, so a kill leaves the index as it was after the last of them."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool = False) -> None:
        self.path = files.local(path, "an index")
        self.skipped, file = self.path / "skipped.txt", self.path / FILE
        if create and not file.exists():
            file.touch(0o600)  # it holds thumbnails of the user's pictures
        if not file.is_file():
            raise JaxwirError(f"{self.path} is not a jaxwir index: it has no {FILE}; make one with `jaxwir index`")
        with self._blamed():
            self._sql = sqlite3.connect(file, timeout=_BUSY_S, isolation_level=None, check_same_thread=False)
            self._sql.execute("PRAGMA foreign_keys = ON")
            application, version, tables = (
                self._sql.execute(query).fetchone()[0]
                for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
            )
        if tables and application != _APPLICATION:
            raise JaxwirError(f"{file} is not jaxwir's")
        require_format(self.path, version, FORMAT)
        self._is_new = not tables

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise JaxwirError(f"cannot use the index {self.path}: {error}") from error

    @contextlib.contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        with self._blamed(), self._sql:
            self._sql.execute(f"BEGIN {kind}")
            yield self._sql

    def close(self) -> None:
        self._sql.close()

    def about(self) -> dict[str, Any]:
        """The `folder`, the embedder's `run` or `weights` and `identity`, and when it was last fully `updated`."""
        with self._blamed():
            rows = [] if self._is_new else self._sql.execute("SELECT name, value FROM about").fetchall()
        return {name: json.loads(value) for name, value in rows}

    def describe(self, **about: Any) -> None:
        with self._transaction("IMMEDIATE") as sql:
            if self._is_new:
                for table in _TABLES:
                    sql.execute(f"CREATE TABLE {table}")
                sql.execute(f"PRAGMA application_id = {_APPLICATION}")
                sql.execute(f"PRAGMA user_version = {FORMAT}")
            sql.executemany("REPLACE INTO about VALUES (?, ?)", ((k, json.dumps(value)) for k, value in about.items()))
        self._is_new = False

    def files(self) -> dict[str, tuple[int, int, int]]:
        """Each path's size, stamp and digest."""
        with self._blamed():
            rows = [] if self._is_new else self._sql.execute("SELECT path, size, stamp, digest FROM images")
            return {os.fsdecode(path): (size, *map(int.from_bytes, rest)) for path, size, *rest in rows}  # type: ignore

    def _put(self, entry: Entry) -> None:
        path, hashes = os.fsencode(entry.path), (entry.stamp.to_bytes(8), entry.digest.to_bytes(8))
        self._sql.execute("DELETE FROM images WHERE path = ?", (path,))
        added = self._sql.execute(
            "INSERT INTO images VALUES (NULL, ?, ?, ?, ?, ?)", (path, entry.size, *hashes, entry.vector)
        )
        self._sql.execute("INSERT INTO thumbnails VALUES (?, ?)", (added.lastrowid, entry.thumbnail))

    def put(self, entries: Iterable[Entry]) -> None:
        with self._transaction("IMMEDIATE"):
            for entry in entries:
                self._put(entry)

    def copy(self, copies: Iterable[tuple[str, str, int]]) -> None:
        """For each (old, new, stamp), give the new path the content that the old path had before any of them."""
        with self._transaction("IMMEDIATE") as sql:
            sql.execute("CREATE TEMP TABLE copies (path, size, stamp, digest, vector, jpeg)")
            sql.executemany(
                "INSERT INTO copies SELECT ?, size, ?, digest, vector, jpeg FROM images JOIN thumbnails USING (id)"
                " WHERE path = ?",
                ((os.fsencode(new), stamp.to_bytes(8), os.fsencode(old)) for old, new, stamp in copies),
            )
            for path, size, stamp, digest, *content in sql.execute("SELECT * FROM copies"):
                self._put(Entry(os.fsdecode(path), size, int.from_bytes(stamp), int.from_bytes(digest), *content))
            sql.execute("DROP TABLE copies")

    def remove(self, paths: Iterable[str]) -> None:
        with self._transaction("IMMEDIATE") as sql:
            sql.executemany("DELETE FROM images WHERE path = ?", ((os.fsencode(path),) for path in paths))

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[tuple[int, sqlite3.Cursor]]:
        """The number of images, and a cursor over their (id, path, vector), of one moment."""
        with self._transaction("DEFERRED") as sql:
            (count,) = sql.execute("SELECT count(*) FROM images").fetchone()
            yield count, sql.execute("SELECT id, path, vector FROM images ORDER BY id")

    def thumbnail(self, id: int) -> bytes | None:
        with self._blamed():
            rows = self._sql.execute("SELECT jpeg FROM thumbnails WHERE id = ?", (id,)).fetchall()
        return rows[0][0] if rows else None
