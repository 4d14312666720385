"""The one place that reads and writes tables, in the forms that spreadsheets save."""

import csv
import io
import json
import logging
import math
import re
import statistics
import unicodedata
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from afpe_monai.errors import InputError, caveat, list_problems
from afpe_monai.files import write_text

logger = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 256 * 1024**2
MAX_CELLS = 10_000_000
_DELIMITERS = "\t;,|"  # A tie goes to the first, as commas also turn up inside numbers and names.
_SAMPLE_ROWS = 50
_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null"})
_DECIMAL = re.compile(r"[+-]?(?:\d+|\d*([.,])\d+|\d+\.)(?:[eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([., '\u2019\xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
# An apostrophe guards text from being run as a formula, and its outer spaces from being trimmed.
_UNSAFE_START = re.compile(r"'*[\s=+\-@]")
_UNSAFE_END = re.compile(r"\s'*\Z")
# A hyphen between words, or a full stop after the last.
_PUNCTUATION = re.compile(r"(?<=[^\W\d]{2})(?:-(?=[^\W\d]{2})|\.\Z)")

Record = tuple[int, list[str]]  # A row's number and its cells.
# How surely a row's cells are the header, going by their names; larger is better.
_HeaderScore = Callable[[Sequence[str]], tuple[bool, ...]]


def name_key(name: str) -> str:
    """What is left of a name when case, spaces and underscores do not count."""
    # MONAI's parser writes each # of a config as ::.
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name)).casefold().replace("::", "#")


def class_key(text: str) -> str:
    """What the spellings of one class have in common."""
    number = parse_number(text)
    if number is not None and number.is_integer():
        return str(int(number))
    return name_key(_PUNCTUATION.sub("", text))


def is_missing(text: str) -> bool:
    """Whether a cell that should hold a value is empty, or says so as R, pandas and Excel do."""
    return text.lower() in _MISSING


def parse_number(text: str) -> float | None:
    """The number that `text` spells, if any. It takes 1,234 for a decimal; `Table.number` checks that."""
    text = text.replace("−", "-")
    if _DECIMAL.fullmatch(text):
        return float(text.replace(",", "."))
    if match := _GROUPED.fullmatch(text):
        return float(text.replace(match[1], "").replace(",", "."))
    return None


@dataclass(frozen=True)
class Row:
    """A row's line in the file, and its text by column name: `row["id"]` is `row.cells["id"]`."""

    line: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells[column]


@dataclass(frozen=True)
class Table:
    """Rows of text under named columns. Nothing becomes a number until `number` is asked."""

    path: Path
    columns: list[str]
    rows: list[Row]
    delimiter: str = ","

    def find(self, *names: str) -> str | None:
        """The column that matches the earliest of `names`, ignoring case, spaces and underscores."""
        for name in names:
            found = [column for column in self.columns if name_key(column) == name_key(name)]
            if len(found) > 1:
                raise InputError(f"{self.path} has both {found[0]!r} and {found[1]!r}. Rename or remove one.")
            if found:
                return found[0]
        return None

    def column(self, *names: str) -> str:
        """Like `find`, for a column that must be there."""
        if (found := self.find(*names)) is None:
            raise InputError(f"{self.path} has no column {names[0]!r}. It has: {', '.join(self.columns)}.")
        return found

    def where(self, row: Row) -> str:
        """The place of `row`, to open a message with."""
        return f"{self.path.name}, line {row.line}"

    def number(self, row: Row, column: str) -> float:
        """The cell as a number, with a decimal point or comma. NaN where it `is_missing`."""
        text = row[column].replace("−", "-")
        if is_missing(text):
            return math.nan
        if (number := parse_number(text)) is None:
            cause = "is not a number. Write it in digits, without a unit"
        elif _MAYBE_THOUSANDS.fullmatch(text) and self._decimal_marks[column] != {mark := text[-4]}:
            cause = f"could be a decimal or thousands. Write {text}0 for a decimal, else drop the {mark!r}"
        else:
            return number
        raise InputError(f"{self.where(row)}: {column} {row[column]!r} {cause}.")

    @cached_property
    def _decimal_marks(self) -> dict[str, set[str]]:
        """Per column, the marks that its clear numbers use; else the table's; else the delimiter's custom."""
        marks: dict[str, set[str]] = {}
        for column in self.columns:
            marks[column] = set(filter(None, map(_decimal_mark, {row[column] for row in self.rows})))
        fallback = set().union(*marks.values()) or {"," if self.delimiter == ";" else "."}
        return {column: found or fallback for column, found in marks.items()}


def _decimal_mark(text: str) -> str | None:
    """The decimal mark that a number shows, or implies by how it groups its thousands."""
    text = text.replace("−", "-")
    if _MAYBE_THOUSANDS.fullmatch(text):
        return None
    if match := _DECIMAL.fullmatch(text):
        return match[1]
    if match := _GROUPED.fullmatch(text):
        return {".": ",", ",": "."}.get(match[1]) or next((mark for mark in ".," if mark in text), None)
    return None


def read_table(path: Path, required: Sequence[str] = (), expected: Sequence[str] = ()) -> Table:
    """Read a CSV file or a workbook, skipping title rows. Names match as in `Table.find`.

    Args:
        required: The columns that must be there.
        expected: Names that also mark the header, the surest first.
    """

    def score(cells: Sequence[str]) -> tuple[bool, ...]:
        keys = set(map(name_key, cells))
        return keys >= set(map(name_key, required)), *(name_key(name) in keys for name in expected)

    records, delimiter = (_read_sheet(path, score), ",") if is_workbook(path) else _read_csv(path, score)
    if not records:
        raise InputError(f"{path} is empty.")
    start = _header_index(records, score)
    header = records[start][1]
    columns = [name for name in header if name]
    if missing := [repr(name) for name in required if name_key(name) not in map(name_key, columns)]:
        raise InputError(f"{path} has no column {', '.join(missing)}. It has: {', '.join(columns)}.")
    return Table(path, columns, _rows(path, header, records[start + 1 :]), delimiter)


def _read_csv(path: Path, score: _HeaderScore) -> tuple[list[Record], str]:
    text, delimiters = read_text(path), _DELIMITERS
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE):
        text, delimiters = text[declared.end() :], declared[1]
    elif quoted := re.match(r'"(?:[^"]|"")*"([,;\t])', text):
        delimiters = quoted[1]
    delimiter = max(delimiters, key=lambda candidate: _fit(text, candidate, score))
    return list(_records(text, delimiter, path)), delimiter


def _read_sheet(path: Path, score: _HeaderScore) -> list[Record]:
    """The first of the sheets whose header fits best."""
    if not (sheets := read_sheets(path)):
        return []
    scores = {name: score(records[_header_index(records, score)][1]) for name, records in sheets.items()}
    taken = max(scores, key=scores.__getitem__)
    if others := ", ".join(repr(name) for name in sheets if name != taken):
        caveat(
            "One of a workbook's sheets was read.",
            f"{path.name}: read the sheet {taken!r}, and not {others}.",
        )
    else:
        logger.info("%s: read the sheet %r.", path.name, taken)
    return [(line, list(map(_text, cells))) for line, cells in sheets[taken]]


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8 CSV, each row in the order of `columns`. No spreadsheet runs its text as a formula."""
    buffer = io.StringIO()
    misleading = any(mark in name for name in columns for mark in f'{_DELIMITERS}"\r\n')
    csv.writer(buffer, quoting=csv.QUOTE_ALL if misleading else csv.QUOTE_MINIMAL).writerow(
        map(_cell, columns)
    )
    csv.writer(buffer).writerows(
        [_cell(value) for _, value in zip(columns, row, strict=True)] for row in rows
    )
    # A file name that is not valid UTF-8 must not cost the whole table.
    write_text(path, buffer.getvalue().encode(errors="backslashreplace").decode())


def _cell(value: object) -> str:
    if not isinstance(value, str | Path):
        return "" if value is None or value != value else str(value)
    text = str(value)
    return ("'" if _UNSAFE_START.match(text) else "") + text + ("'" if _UNSAFE_END.search(text) else "")


def _text(cell: str) -> str:
    text = cell.strip()
    if "'" in text:
        if _UNSAFE_START.match(text):
            text = text.removeprefix("'")
        if _UNSAFE_END.search(text):
            text = text.removesuffix("'")
    return text


def read_text(path: Path) -> str:
    """The text of a file in any encoding that spreadsheets and Windows save."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    with suppress(UnicodeError):
        if "\0" not in (text := _decode(data)):
            return text.lstrip("\ufeff").removesuffix("\x1a")
    raise InputError(f"{path} is binary, or not in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:  # The whole file, as some pairs of Windows-1252 letters are valid UTF-8.
        return data.decode("cp1252")


def _records(text: str, delimiter: str, path: Path | None = None) -> Iterator[Record]:
    """The rows that are not blank, each with the line that it starts on."""
    # The blank line at the end is swallowed only by a quote that is never closed.
    lines = [*io.StringIO(text, newline=""), "\n"]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells and reader.line_num == len(lines):
                raise csv.Error
            if any(cells := [_text(cell) for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if path:
            raise InputError(
                f'{path}, line {line}: a quote (") is never closed. Close or remove it.'
            ) from error


def _header_index(records: Sequence[Record], score: _HeaderScore) -> int:
    """The first row that spans most of the table, preferring one with the right names."""
    sample = records[:_SAMPLE_ROWS]
    width = statistics.median_high(len(cells) for _, cells in sample)

    def rank(index: int) -> tuple[bool, ...]:
        cells = sample[index][1]
        has_words = any(cell and not _DECIMAL.fullmatch(cell) for cell in cells)
        return *score(cells), has_words and _extent(cells) > width / 2

    return max(range(len(sample)), key=rank)


def _fit(text: str, delimiter: str, score: _HeaderScore) -> tuple[int, ...]:
    """How well `delimiter` explains the first rows; larger is better."""
    sample = list(islice(_records(text[:1_000_000], delimiter), _SAMPLE_ROWS))
    if not sample:
        return ()
    start = _header_index(sample, score)
    header = sample[start][1]
    width = _extent(header)
    even = sum(_extent(cells) <= width <= len(cells) for _, cells in sample[start:]) if len(header) > 1 else 0
    stray_quotes = sum(cell.count('"') for _, cells in sample[: start + 1] for cell in cells)
    return *score(header), -stray_quotes, even, not even and delimiter == ","


def _extent(cells: Sequence[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return next(count for count in range(len(cells), 0, -1) if cells[count - 1])


def _rows(path: Path, header: list[str], records: Sequence[Record]) -> list[Row]:
    width = _extent(header)
    # A first column without a name is the row index that pandas and R write.
    unnamed = [index for index in range(1, width) if not header[index]]
    repeated = [name for name, count in Counter(header).items() if name and count > 1]
    problems = [f"The column {name!r} is there more than once. Rename or remove one." for name in repeated]
    rows = []
    for line, cells in records:
        if len(cells) < width or any(cells[width:]):
            problems.append(
                f"line {line} has {max(_extent(cells), min(len(cells), width))} cell(s) for {width} columns. "
                "Give each column one cell, and put quotes around a cell that holds the separator."
            )
        elif stray := [cells[index] for index in unnamed if cells[index]]:
            problems.append(f"line {line}: {stray[0]!r} is in a column without a name. Name the column.")
        elif cells != header or width == 1:  # Tables that were joined end to end repeat it.
            rows.append(Row(line, {name: cell for name, cell in zip(header, cells, strict=False) if name}))
    if problems:
        raise InputError(list_problems(f"{path} is not a regular table:", problems))
    return rows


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
        sheets = {sheet.title: list(_sheet_records(path, sheet, formulas[sheet.title])) for sheet in visible}
    return {name: _padded(path, records) for name, records in sheets.items() if records}


def _sheet_records(path: Path, results: Any, formulas: Any) -> Iterator[Record]:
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
        texts = list(map(_cell_text, cells))
        while texts and not texts[-1]:
            texts.pop()
        if texts:
            yield number, texts


def _padded(path: Path, records: list[Record]) -> list[Record]:
    width = max(len(cells) for _, cells in records)
    if width * len(records) > MAX_CELLS:
        raise _too_large(path, f"{MAX_CELLS:,} cells")
    return [(number, cells + [""] * (width - len(cells))) for number, cells in records]


def _cell_text(cell: Any) -> str:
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
