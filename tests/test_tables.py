import csv
import math
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afpe_monai.errors import InputError
from afpe_monai.tables import read_table, read_text, write_table

CLEAN = "id,Full Name,EF\n00000013,Müller,55.5\nNA,Ng,-0.25\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.strip().encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-be"),
    "semicolons": GERMAN.encode(),
    "sep line": f"sep=;\n{GERMAN}".encode("utf-8-sig"),
    "title": f"Export of March,,\n,,\n{CLEAN}".encode(),
    "title with a comma": f"Export, March\n{GERMAN}".encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n").encode(),
    "trailing separators": CLEAN.replace("\n", ",,\n").encode(),
    "trailing separators in rows only": CLEAN.replace("5\n", "5,\n").encode(),
    "padded": CLEAN.replace(",", " ,\xa0 ").encode(),
    "quoted decimal commas": 'id,Full Name,EF\n00000013,Müller,"55,5"\nNA,Ng, "-0,25"\n'.encode(),
    "row index": ",id,Full Name,EF\n0,00000013,Müller,55.5\n1,NA,Ng,-0.25\n".encode(),
    "repeated header": CLEAN.replace("NA,", "id,Full Name,EF\nNA,").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, required=()):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, required)

    return read


@pytest.mark.parametrize("required", [(), ("ID", "ef")])
@pytest.mark.parametrize("form", FORMS)
def test_every_saved_form_gives_the_clean_table(read, form, required):
    table = read(FORMS[form], required)
    assert table.columns == ["id", "Full Name", "EF"]
    rows = [(row["id"], row["Full Name"], table.number(row, "EF")) for row in table.rows]
    assert rows == [("00000013", "Müller", 55.5), ("NA", "Ng", -0.25)]


@pytest.mark.parametrize("text", ["", "a", "é", "ab\n", "Weiß\xa0é", "CAFÉ\u2019s 5 €"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_even_a_short_text_is_decoded_exactly(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.txt") == text


def test_lines_are_those_of_the_file(read):
    assert [row.line for row in read('sep=,\nTitle\na,b\n\n1,"two\nlines"\n3,4\n').rows] == [5, 7]


def test_one_column_may_hold_other_separators(read):
    assert [row["image"] for row in read("image\na;b.png\nc.png\nd.png\n").rows] == [
        "a;b.png",
        "c.png",
        "d.png",
    ]


def test_find_ignores_case_spaces_and_underscores(read):
    table = read(CLEAN)
    assert table.find("patient", "FULL_name", "id") == "Full Name"
    assert table.find("patient") is None
    with pytest.raises(InputError, match="both 'EF' and 'ef'"):
        read("EF,ef\n1,2\n").find("EF")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a,b\nx,1.234\n", 1.234),
        ("a;b\nx;1,234\n", 1.234),
        ("a;b\nx;1.234\ny;0.5\n", 1.234),
        ("a\tb\nx\t1,234\ny\t0,5\n", 1.234),
        ("a;b\nx;1.234,5\n", 1234.5),
        ('a,b\nx,"1,234.5"\n', 1234.5),
        ("a;b\nx;1 234 567\n", 1234567),
        ("a;b\nx;−1,5E-03\n", -0.0015),
        ("a,b\nx,\n", math.nan),
        ("a,b\nx,NA\n", math.nan),
    ],
)
def test_numbers(read, content, expected):
    table = read(content)
    assert table.number(table.rows[0], "b") == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\nx,"1,234"\n', "'1,234' could be a decimal or thousands"),
        ("a;b\nx;1.234\ny;0,5\n", "'1.234' could be a decimal or thousands"),
        ("a;b\nx;1,234\ny;0.5\n", "'1,234' could be a decimal or thousands"),
        ("a\tb\nx\t1.234\ny\t1.234.567\n", "'1.234' could be a decimal or thousands"),
        ("a\tb\nx\t1.234\ny\t1 000,5\n", "'1.234' could be a decimal or thousands"),
        ("a;b\nx;1,234\ny;12,345.5\n", "'1,234' could be a decimal or thousands"),
        ("a,b\nx,55%\n", "'55%' is not a number"),
        ("a,b\nx,1_000\n", "'1_000' is not a number"),
        ("a,b\nx,inf\n", "'inf' is not a number"),
    ],
)
def test_a_doubtful_number_is_refused(read, content, message):
    table = read(content)
    with pytest.raises(InputError, match=f"table.csv, line 2: b {message}"):
        table.number(table.rows[0], "b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2,5\n3,4\n5\n", r"(?s)line 2 has 3 cell.*line 4 has 1 cell"),
        ("a,b,\n1,2,5\n", "line 2 has 3 cell"),
        ("a,b,a\n1,2,3\n", "'a' is there more than once"),
        ("a,,b\n1,2,3\n", "line 2: '2' is in a column without a name"),
        ('a,b\n1,"2\n3,4\n', "line 2: a quote"),
        ("c,d\n1,2\n", "no column 'a', 'b'. It has: c, d"),
        (b"\x89PNG\r\n\x1a\n\0\0", "Save it as CSV UTF-8"),
    ],
)
def test_a_broken_table_is_explained(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content, ("a", "b"))


def test_a_workbook_or_missing_file_is_explained(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*book\.xlsx"):
        read_table(tmp_path / "book.xlsx")
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "")
    with pytest.raises(InputError, match="Save the sheet as CSV"):
        read_table(tmp_path / "book.xlsx")


def test_formulas_are_neutralised_and_numbers_are_not(tmp_path):
    rows = [("=1+1", -1.5), ("-a", np.float32(-0.25)), ("@b", math.nan), ("+c", None), ("\t=d", -3)]
    write_table(tmp_path / "out.csv", ["=id", "value"], rows)
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [
        ["'=id", "value"],
        ["'=1+1", "-1.5"],
        ["'-a", "-0.25"],
        ["'@b", ""],
        ["'+c", ""],
        ["'\t=d", "-3"],
    ]


TEXT = st.text("'=-@ \t\r\n\",;|aü1", max_size=6)


@settings(max_examples=300)
@given(name=TEXT, texts=st.lists(TEXT, max_size=4))
def test_text_comes_back_exactly(tmp_path_factory, name, texts):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    write_table(path, ["id", f"{name}x", "n"], [(text, text, 1) for text in texts])
    table = read_table(path)
    assert table.columns == ["id", f"{name}x", "n"]
    assert [list(row.cells.values()) for row in table.rows] == [[text, text, "1"] for text in texts]
