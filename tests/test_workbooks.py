import logging
import zipfile

import openpyxl
import pytest

from afpe_monai import tables
from afpe_monai.errors import InputError
from afpe_monai.tables import read_table

ROWS = [["id", "EF"], ["a", 55.5], ["b", 1.234]]
SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture
def save(tmp_path):
    def save(formats=(), hidden=(), **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden else "visible"
            for row in rows:
                sheet.append(row)
            for cell, number_format in dict(formats).items():
                sheet[cell].number_format = number_format
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return save


def edit(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members[SHEET]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new) if name == SHEET else content)
    return path


def cells(path):
    return [list(row.cells.values()) for row in read_table(path, ["id"]).rows]


def test_a_sheet_reads_as_its_csv(save, caplog):
    caplog.set_level(logging.INFO)
    rows = [["March"], [], ["id", "EF", "sick"], ["007", 1.234, True], [" b ", 60.0], [7, 0.1 + 0.2, "#N/A"]]
    table = read_table(save(formats={"A6": "0000"}, Scans=rows), ["id"])
    assert [(row.line, *row.cells.values()) for row in table.rows] == [
        (4, "007", "1.234", "True"),
        (5, "b", "60", ""),
        (6, "0007", "0.3", "#N/A"),
    ]
    assert table.number(table.rows[0], "EF") == 1.234
    assert "read the sheet 'Scans'" in caplog.text


def test_the_first_visible_sheet_that_fits_is_taken_and_the_others_are_named(save, caplog):
    path = save(hidden=["Old"], Notes=[["Read me"]], Old=ROWS[:2], New=ROWS, More=ROWS[:2], Empty=[])
    assert cells(path) == [["a", "55.5"], ["b", "1.234"]]
    assert "read the sheet 'New', and not 'Notes', 'More'." in caplog.text


def test_a_percentage_is_not_taken_for_a_fraction(save):
    path = save(formats={"B2": "0%", "B3": '0"%"'}, Scans=[["id", "EF"], ["a", 0.55], ["b", 55]])
    assert cells(path) == [["a", "55%"], ["b", "55"]]


def test_a_formula_gives_its_saved_result(save):
    path = save(Scans=[["id", "EF"], ["a", "=2+3"]])
    with pytest.raises(InputError, match="formula in Scans!B2 has no saved result"):
        read_table(path)
    assert cells(edit(path, b'<c r="B2">', b'<c r="B2" t="str">')) == [["a", ""]]
    assert cells(edit(path, b"<f>", b"<v>5</v><f>")) == [["a", "5"]]


def test_rows_beyond_the_declared_range_are_read(save):
    assert len(cells(edit(save(Scans=ROWS), b'ref="A1:B3"', b'ref="A1:B2"'))) == 2


@pytest.mark.parametrize(
    ("limit", "unit"), [("MAX_UNPACKED_BYTES", "unpacked bytes"), ("MAX_CELLS", "cells")]
)
def test_a_huge_workbook_is_refused(save, monkeypatch, limit, unit):
    monkeypatch.setattr(tables, limit, 5)
    with pytest.raises(InputError, match=f"over the limit of 5 {unit}"):
        read_table(save(Scans=ROWS))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:900]),
        lambda path: path.write_bytes(b"\xd0\xcf\x11\xe0" + bytes(99)),
        lambda path: edit(path, b"</sheetData>", b"</sheet"),
    ],
)
def test_a_damaged_workbook_gets_one_line(save, damage):
    damage(path := save(Scans=ROWS))
    with pytest.raises(InputError, match=r"\A.*book.xlsx is damaged.*Save the sheet as CSV or .xlsx.\Z"):
        read_table(path)
