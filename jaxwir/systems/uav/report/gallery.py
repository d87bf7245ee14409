"""Grids of example images: reconstructions by rate (Figure 7), and the chosen blocks by gain (Figure 8)."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from jaxwir.systems.uav.report.rows import Examples

_PITCH = 1.06  # from one picture to the next, in pictures
_DIMMED = 0.3


def _grid(pictures: np.ndarray, columns: Sequence[str], rows: Sequence[str], title: str) -> tuple[Figure, Axes]:
    """Picture (i, j) covers the unit square at x = j, y = i times the pitch."""
    inches = min(1.1, 6.6 / len(columns))
    figure = Figure(figsize=(0.5 + inches * len(columns), 0.35 + inches * len(rows)), layout="constrained")
    axes = figure.add_subplot(frameon=False)
    for i, j in np.ndindex(*pictures.shape[:2]):
        axes.imshow(
            pictures[i, j], extent=(_PITCH * j, _PITCH * j + 1, _PITCH * i + 1, _PITCH * i), interpolation="none"
        )
    axes.set(xlim=(-0.02, _PITCH * len(columns)), ylim=(_PITCH * len(rows), -0.02))
    axes.set_xticks(_PITCH * np.arange(len(columns)) + 0.5, columns)
    names = [textwrap.fill(name, 17, max_lines=2, placeholder="…") for name in rows]
    axes.set_yticks(_PITCH * np.arange(len(rows)) + 0.5, names, rotation=90, va="center", fontsize=6)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    if title:
        figure.suptitle(title, fontsize=7)
    return figure, axes


def reconstructions(examples: Examples, classes: Sequence[str], title: str) -> Figure:
    pictures = np.concatenate([examples.images[:, None], examples.reconstructions], 1)[::2]
    columns = ["Original", *(f"Rate {rate:g}" for rate in examples.rates)]
    return _grid(pictures, columns, [classes[label] for label in examples.labels[::2]], title)[0]


def blocks(examples: Examples, classes: Sequence[str], title: str) -> Figure:
    """Unsent blocks are dimmed. Sent ones are outlined: in white, or in red if the server was wrong."""
    grid = math.isqrt(examples.masks.shape[-1])
    masks, side = examples.masks.reshape(*examples.right.shape, grid, grid), examples.images.shape[1] // grid
    light = np.where(masks, 1, _DIMMED).repeat(side, 2).repeat(side, 3)[..., None]
    pictures = np.concatenate([examples.images[:, None], (examples.images[:, None] * light).astype(np.uint8)], 1)
    columns = ["Original", *(f"{gain_db:g} dB" for gain_db in examples.gains_db)]
    figure, axes = _grid(pictures, columns, [classes[label] for label in examples.labels], title)
    for i, j, row, column in np.argwhere(masks):
        corner = _PITCH * (j + 1) + column / grid, _PITCH * i + row / grid
        colour = "white" if examples.right[i, j] else "#FF4020"
        axes.add_artist(Rectangle(corner, 1 / grid, 1 / grid, fill=False, edgecolor=colour, linewidth=0.5))
    for i, j in np.argwhere(~examples.right):
        axes.text(
            _PITCH * (j + 1) + 0.98, _PITCH * i + 0.98, "wrong", ha="right", va="bottom", color="white", fontsize=6
        )
    return figure
