"""The sheets of an Excel workbook, as the text that saving each as CSV would give."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import openpyxl

from afpe_monai.errors import InputError

MAX_UNPACKED_BYTES = 256 * 1024**2
MAX_CELLS = 10_000_000

Record = tuple[int, list[str]]  # A row's number and its cells.


def is_workbook(path: Path) -> bool:
    """Whether the file starts as .xlsx or .xls does, whatever its name."""
    with suppress(OSError):
        if path.is_file():  # A pipe would lose the bytes that are read here.
            with path.open("rb") as file:
                return file.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
    return False


def read_sheets(path: Path) -> dict[str, list[Record]]:
    """The filled rows of each visible sheet that has any, by the sheet's name."""
    try:
        with zipfile.ZipFile(path) as archive:  # It never unpacks more than its header declares.
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise _too_large(path, f"{MAX_UNPACKED_BYTES:,} unpacked bytes")
        # openpyxl warns of each style and extension that it would lose on saving.
        with warnings.catch_warnings(action="ignore"):
            return _read_sheets(path)
    except InputError:
        raise
    except Exception as error:  # The archive, its XML and openpyxl each raise their own kinds.
        raise InputError(
            f"{path} is damaged, has a password, or is not an .xlsx workbook. Save the sheet as CSV or .xlsx."
        ) from error


def _read_sheets(path: Path) -> dict[str, list[Record]]:
    # One view holds the formulas, and the other their results.
    with (
        path.open("rb") as file,
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as results,
        closing(openpyxl.load_workbook(file, read_only=True, keep_links=False)) as formulas,
    ):
        visible = [sheet for sheet in results.worksheets if sheet.sheet_state == "visible"]
        sheets = {sheet.title: list(_records(path, sheet, formulas[sheet.title])) for sheet in visible}
    return {name: _padded(path, records) for name, records in sheets.items() if records}


def _records(path: Path, results: Any, formulas: Any) -> Iterator[Record]:
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # Some programs declare too small a range, which would cut rows off.
    count = 0
    for number, (cells, sources) in enumerate(zip(results.rows, formulas.rows, strict=True), start=1):
        if (count := count + max(len(cells), 1)) > MAX_CELLS:
            raise _too_large(path, f"{MAX_CELLS:,} cells")
        for cell, source in zip(cells, sources, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise InputError(
                    f"{path}: the formula in {results.title}!{cell.coordinate} has no saved result. "
                    "Open the workbook in a spreadsheet program and save it."
                )
        texts = list(map(_text, cells))
        while texts and not texts[-1]:
            texts.pop()
        if texts:
            yield number, texts


def _padded(path: Path, records: list[Record]) -> list[Record]:
    width = max(len(cells) for _, cells in records)
    if width * len(records) > MAX_CELLS:
        raise _too_large(path, f"{MAX_CELLS:,} cells")
    return [(number, cells + [""] * (width - len(cells))) for number, cells in records]


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).strip()
    if "%" in re.sub(r'".*?"|\\.', "", cell.number_format):  # 55% is stored as 0.55: either may be meant.
        return f"{100 * value:.15g}%"
    text = str(value) if isinstance(value, int) else f"{value:.15g}"
    # An id that shows as 007 is stored as 7.
    return text.zfill(len(cell.number_format)) if set(cell.number_format) == {"0"} else text


def _too_large(path: Path, limit: str) -> InputError:
    return InputError(f"{path} is over the limit of {limit}. Save the sheet as CSV.")
