"""Blank figures, and one self-contained HTML page from plots and tables, each also as CSV and Markdown."""

import base64
import hashlib
import io
import math
import re
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from afpe_monai.analysis.cautions import SYNTHETIC_WARNING as SYNTHETIC_WARNING
from afpe_monai.errors import InputError
from afpe_monai.files import write_text
from afpe_monai.tables import write_table
from afpe_monai.terminal import format_table
from afpe_monai.version import __version__

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8a94a0"
PAGE_WIDTH = 10.0  # Inches; the width of a report.
_MISSING_GLYPH = "Glyph .* missing|Matplotlib currently does not support"
# The page's only script, which its policy admits by this text's hash.
SORTING = """for (const head of document.querySelectorAll("th")) head.onclick = () => {
  const body = head.closest("table").tBodies[0], sign = head.sign = -(head.sign || -1);
  const text = row => row.cells[head.cellIndex].textContent, lacks = row => isNaN(text(row));
  const order = (a, b) => lacks(a) ? text(a).localeCompare(text(b)) : text(a) - text(b);
  body.append(...[...body.rows].sort((a, b) => lacks(a) - lacks(b) || sign * order(a, b)));
};"""
Cell = str | int | float | None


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


def save_png(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _MISSING_GLYPH)
        figure.savefig(path, format="png", dpi=100)


def plain(text: str, width: int = 30) -> str:
    """Users' text as a label: never read as mathematics, and wrapped onto at most three lines."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable, width, max_lines=3, placeholder="…").replace("$", r"\$")


@dataclass(frozen=True)
class TableSection:
    """A table. `name` is the stem of its files; the CSV keeps every digit, and the others are rounded."""

    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    @property
    def shown_rows(self) -> list[list[str]]:
        return [[format_cell(cell) for cell in row] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        """Which columns hold no text, and so are aligned to the right."""
        return [not any(isinstance(row[i], str) for row in self.rows) for i in range(len(self.columns))]

    def to_text(self) -> str:
        return format_table(self.columns, self.shown_rows, self.numeric)

    def to_markdown(self) -> str:
        header, *body = (map(_escape_markdown, line) for line in [self.columns, *self.shown_rows])
        rule = ("---:" if right else "---" for right in self.numeric)
        return "".join(f"| {' | '.join(line)} |\n" for line in [header, rule, *body])


@dataclass(frozen=True)
class PlotSection:
    title: str
    figure: Figure
    note: str = ""

    def to_data_url(self) -> str:
        # Text stays text in the SVG, so the browser finds a font for scripts that Matplotlib's lacks.
        svg = io.BytesIO()
        settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "afpe_monai", "svg.image_inline": True}
        with matplotlib.rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", _MISSING_GLYPH)
            self.figure.savefig(svg, format="svg", dpi=160, metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


@dataclass(frozen=True)
class TextSection:
    title: str
    text: str
    note: str = ""


Section = TableSection | PlotSection | TextSection


def check_report_folder(folder: Path, what: str, record: str, *parts: str) -> None:
    """Refuse a folder that holds a report or `parts`, but not the `record` that a `what` writes first."""
    taken = [name for name in (*parts, "report.html", "tables") if (folder / name).exists()]
    if taken and not (folder / record).exists():
        raise InputError(f"{folder} already has {taken[0]}, which no {what} wrote. Choose another folder.")


def write_report(
    folder: Path,
    title: str,
    sections: Sequence[Section],
    *,
    facts: Mapping[str, Any] | None = None,
    cautions: Sequence[str] = (),
    synthetic: bool = False,
) -> Path:
    """Write `report.html`, and `tables/NAME.csv` and `.md`, into `folder`. Return the page's path.

    Args:
        facts: What the numbers were made from, listed under the title.
        cautions: What the reader must know before trusting the numbers.
        synthetic: Marks the page and every table as resting on phantoms.
    """
    for section in sections:
        if isinstance(section, TableSection):
            _write_table_files(section, folder / "tables", synthetic)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = pages.get_template("report.html.jinja").render(
        title=title,
        sections=sections,
        facts={name: _describe(fact) for name, fact in (facts or {}).items() if fact is not None},
        cautions=cautions,
        banner=SYNTHETIC_WARNING if synthetic else "",
        version=__version__,
        script=SORTING,
        script_hash=base64.b64encode(hashlib.sha256(SORTING.encode()).digest()).decode(),
    )
    write_text(folder / "report.html", page)
    return folder / "report.html"


def format_cell(cell: Cell) -> str:
    if _is_undefined(cell):
        return "n/a"
    if isinstance(cell, float):
        return f"{cell:.4f}" if cell == 0 or 1e-4 <= abs(cell) < 1e7 else f"{cell:.1e}"
    return str(cell)


def _is_undefined(cell: Cell) -> bool:
    return cell is None or (isinstance(cell, float) and not math.isfinite(cell))


def _write_table_files(table: TableSection, folder: Path, synthetic: bool) -> None:
    column, mark = (["synthetic"], ["yes"]) if synthetic else ([], [])
    rows = [[*(None if _is_undefined(cell) else cell for cell in row), *mark] for row in table.rows]
    write_table(folder / f"{table.name}.csv", [*table.columns, *column], rows)
    banner = f"**{SYNTHETIC_WARNING}**\n\n" if synthetic else ""
    write_text(folder / f"{table.name}.md", banner + table.to_markdown())


def _escape_markdown(text: str) -> str:
    # An underscore between letters or digits is never emphasis, and stays readable.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _describe(fact: Any) -> str:
    if isinstance(fact, Mapping):
        return ", ".join(f"{name} {_describe_inner(value)}" for name, value in fact.items())
    if isinstance(fact, list | tuple):
        return ", ".join(map(_describe_inner, fact))
    if isinstance(fact, str | Path) and PureWindowsPath(fact).root:  # Folders are often named for patients.
        return PureWindowsPath(fact).name
    return f"{fact:.4g}" if isinstance(fact, float) else str(fact)


def _describe_inner(fact: Any) -> str:
    return f"[{_describe(fact)}]" if isinstance(fact, Mapping | list | tuple) else _describe(fact)
