"""Tidy CSV files of results. A kind of row is a named tuple, whose `point` says what was measured."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_type_hints

from jaxwir.errors import JaxwirError
from jaxwir.io import sheets
from jaxwir.io.files import write_whole

Row = TypeVar("Row", bound=Any)
SplitName = Literal["test", "validation"]


def write[Row: Any](path: Path, rows: Sequence[Row], kind_of_row: type[Row] | None = None) -> None:
    """With no rows and no kind to name the columns, nothing is written."""
    if rows or kind_of_row:
        write_whole(path, sheets.to_csv((kind_of_row or rows[0])._fields, rows))


def read[Row: Any](path: Path, kind_of_row: type[Row], *, to_rewrite: bool = False) -> list[Row]:
    """The rows of a results file, also after a spreadsheet has saved it in its own way."""
    if not path.is_file():
        raise JaxwirError(f"{path} does not exist; run `jaxwir sweep` on its folder first")
    types = get_type_hints(kind_of_row)
    sheet = sheets.read(path, types)
    if to_rewrite and (added := [name for name in sheet.header if name and name not in types]):
        raise JaxwirError(f"rewriting {path} would lose your column {added[0]!r}; move it, or sweep with --out")

    rows = []
    for line, record in sheet.records:
        values = []
        for name, kind in types.items():
            try:
                values.append(_value(name, kind, record[name], decimal_comma=sheet.delimiter != ","))
            except (KeyError, ValueError):
                raise JaxwirError(f"{path}, line {line}: cannot read {name} from {record.get(name, '')!r}") from None
        rows.append(kind_of_row(*values))
    return rows


def _value(name: str, kind: type, text: str, *, decimal_comma: bool) -> Any:
    if name != "title":  # a user's own words
        text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if isinstance(kind, UnionType):  # a number, or nothing
        return _value(name, get_args(kind)[0], text, decimal_comma=decimal_comma) if text else None
    if keywords := get_args(kind):
        return keywords[keywords.index(text.casefold())]
    if kind is str:
        return sheets.from_cell(text)
    if kind is int and re.fullmatch(r"\d{1,3}(( \d{3})+|(,\d{3}){2,}|(\.\d{3}){2,})", text):
        text = re.sub(r"\D", "", text)
    if kind is int and re.search(r"[.,]\d{3}$", text):  # 10.000 may be ten, or ten thousand
        raise ValueError(text)
    value = float(text.replace(",", ".") if decimal_comma else text)
    if not math.isfinite(value) or value != kind(value) or (name.startswith("top") and not 0 <= value <= 1):
        raise ValueError(text)
    return kind(value)


def merge[Row: Any](earlier: Iterable[Row], later: Iterable[Row]) -> list[Row]:
    """Both sets of rows, in order. A point that was measured again keeps its later row."""
    points = {row.point: row for row in (*earlier, *later)}
    return [points[key] for key in sorted(points)]


def by_split(rows: Sequence[Any]) -> list[list[Any]]:
    """The test rows and then the validation rows, of those that there are."""
    return [[row for row in rows if row.split == split] for split in sorted({row.split for row in rows})]


def first_split(rows: Sequence[Any]) -> list[Any]:
    """The test rows, or else the validation rows."""
    return next(iter(by_split(rows)), [])
