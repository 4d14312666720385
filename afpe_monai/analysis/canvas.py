"""What all plots share: their look, their panels, and the handling of users' text."""

import math
import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8a94a0"
PAGE_WIDTH = 10.0  # Inches; the width of a report.


def new_panels(count: int, *, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, each `size` inches, at most `columns` to a row. It never touches pyplot."""
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    layout = ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout=layout)
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.spines[["left", "bottom"]].set_color(GREY)
        panel.tick_params(labelsize=9, color=GREY)
    return figure, panels


def plain(text: str, width: int = 30) -> str:
    """Users' text as a label: never read as mathematics, and wrapped onto at most three lines."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable, width, max_lines=3, placeholder="…").replace("$", r"\$")
