"""A table of text, for the terminal and for the page."""

from typing import NamedTuple


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        lines = ["  ".join(map(str.rjust, cells, widths)) for cells in (self.header, *self.rows)]
        return "\n".join([self.title, *lines])
