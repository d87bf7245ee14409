"""CSV files: written so that a spreadsheet runs nothing in them, and read however a spreadsheet saved them."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxwir.errors import JaxwirError

_FORMULA = ("=", "+", "-", "@")


class Sheet(NamedTuple):
    header: list[str]  # with the wanted columns spelt as they were asked for
    records: list[tuple[int, dict[str, str]]]  # each row that is not empty, with the number of its line
    delimiter: str


def _cell(value: object) -> object:
    """Text that a spreadsheet would take for a formula, such as "-5 to 20", goes in brackets."""
    return f"[{value}]" if isinstance(value, str) and value.lstrip().startswith(_FORMULA) else value


def from_cell(text: str) -> str:
    """The text that `to_csv` was given."""
    return text[1:-1] if text.endswith("]") and text[:1] == "[" and text[1:].lstrip().startswith(_FORMULA) else text


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *([_cell(value) for value in row] for row in rows)])
    return text.getvalue()


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def read(path: Path, columns: Collection[str]) -> Sheet:
    """A file that has these columns, in any order, letter case and spacing, under any title rows."""
    try:
        lines = path.read_bytes().decode("utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError:
        raise JaxwirError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    wanted = {_key(name): name for name in columns}
    found = (len(wanted.keys() & map(_key, re.split(r"[,;\t|]", line))) for line in lines)
    start = next((index for index, count in enumerate(found) if count >= min(len(wanted), 4)), None)
    if start is None:
        raise JaxwirError(f"{path} has no header row with the columns {', '.join(columns)}")
    delimiter = max(",;\t|", key=lines[start].count)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        header = [wanted.get(_key(name), name.strip()) for name in next(reader)]
        rows = [(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise JaxwirError(f"{path}, line {start + reader.line_num}: {error}") from None
    if missing := [name for name in columns if header.count(name) != 1]:
        raise JaxwirError(f"{path} must have one column {missing[0]}")
    records = [(line, dict(zip(header, cells, strict=False))) for line, cells in rows if any(cells)]
    return Sheet(header, records, delimiter)
