"""How all figures look: sized and typeset for a two-column paper."""

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import matplotlib as mpl

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE: dict[Any, Any] = {
    "font.family": "serif",
    "font.size": 8,
    "legend.fontsize": 6.5,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a run's name may hold a dollar sign
}
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vP*"


def render(figures: Iterator[tuple[str, "Figure"]]) -> dict[str, dict[str, bytes]]:
    """The content of a PDF and of a PNG for each named figure. The iterator draws them, under the style."""
    files: dict[str, dict[str, bytes]] = {}
    with mpl.rc_context(_STYLE):
        for name, figure in figures:
            for extension in ("pdf", "png"):
                content = io.BytesIO()
                figure.savefig(content, format=extension, dpi=300)
                files.setdefault(name, {})[extension] = content.getvalue()
                figure.set_layout_engine("none")  # laid out once, for both
    return files
