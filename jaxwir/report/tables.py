"""A table of text, for the terminal, the page and LaTeX."""

import re
from typing import NamedTuple

_SPELT = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_ESCAPES = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {letter: f"\\text{name}{{}}" for letter, name in _SPELT.items()}
    | {letter: f"{{{letter}}}" for letter in "[*("}  # after a line's end or a rule, they would be its argument
)


def _latex(text: str) -> str:
    return re.sub(r"(?<!\w)-(?=\d)", "$-$", text.translate(_ESCAPES))


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        lines = ["  ".join(map(str.rjust, cells, widths)) for cells in (self.header, *self.rows)]
        return "\n".join([self.title, *lines])

    def to_latex(self) -> str:
        """A `tabular` for the booktabs package, under a comment that holds the title."""
        header, *rows = (" & ".join(map(_latex, cells)) + r" \\" for cells in (self.header, *self.rows))
        begin = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
        return "\n".join([f"% {' '.join(self.title.split())}", *lines, ""])
