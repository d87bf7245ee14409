"""Tidy CSV files of results. A kind of row is a named tuple, whose `point` says what was measured."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_type_hints

from jaxwir.errors import JaxwirError
from jaxwir.files import write_whole

Row = TypeVar("Row", bound=Any)
SplitName = Literal["test", "validation"]


def _cell(value: object) -> object:
    """Text that a spreadsheet would take for a formula, such as "-5 to 20", goes in brackets."""
    return f"[{value}]" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *([_cell(value) for value in row] for row in rows)])
    return text.getvalue()


def write(path: Path, rows: Sequence[Row]) -> None:
    if rows:
        write_whole(path, to_csv(rows[0]._fields, rows))


def read(path: Path, kind_of_row: type[Row], *, to_rewrite: bool = False) -> list[Row]:
    """The rows of a results file, also after a spreadsheet has saved it in its own way."""
    if not path.is_file():
        raise JaxwirError(f"{path} does not exist; run `jaxwir sweep` on its folder first")
    try:
        lines = path.read_text("utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError:
        raise JaxwirError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    types = get_type_hints(kind_of_row)
    headers = (i for i, line in enumerate(lines) if len(types.keys() & re.findall(r"\w+", line.casefold())) > 3)
    start = next(headers, None)
    if start is None:
        raise JaxwirError(f"{path} has no header row with the columns {', '.join(types)}")
    delimiter = max(",;\t|", key=lines[start].count)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header = [name.strip().casefold() for name in next(reader)]
    if missing := [name for name in types if header.count(name) != 1]:
        raise JaxwirError(f"{path} must have one column {missing[0]}")

    if to_rewrite and (added := [name for name in header if name and name not in types]):
        raise JaxwirError(f"rewriting {path} would lose your column {added[0]!r}; move it, or sweep with --out")

    rows = []
    for cells in reader:
        record, values = dict(zip(header, (cell.strip() for cell in cells), strict=False)), []
        if not any(record.values()):
            continue
        for name, kind in types.items():
            try:
                values.append(_value(name, kind, record[name], decimal_comma=delimiter != ","))
            except (KeyError, ValueError):
                line = start + reader.line_num
                raise JaxwirError(f"{path}, line {line}: cannot read {name} from {record.get(name, '')!r}") from None
        rows.append(kind_of_row(*values))
    return rows


def _value(name: str, kind: type, text: str, *, decimal_comma: bool) -> Any:
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if keywords := get_args(kind):
        return keywords[keywords.index(text.casefold())]
    if kind is str:
        return text[1:-1] if text.startswith("[") and text.endswith("]") else text
    if kind is int and re.search(r"[.,]\d{3}$", text):  # 10.000 may be ten, or ten thousand
        raise ValueError(text)
    value = float(text.replace(",", ".") if decimal_comma else text)
    if not math.isfinite(value) or value != kind(value) or (name.startswith("top") and not 0 <= value <= 1):
        raise ValueError(text)
    return kind(value)


def merge(earlier: Iterable[Row], later: Iterable[Row]) -> list[Row]:
    """Both sets of rows, in order. A point that was measured again keeps its later row."""
    points = {row.point: row for row in (*earlier, *later)}
    return [points[key] for key in sorted(points)]
