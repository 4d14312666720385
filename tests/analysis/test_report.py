import base64
import hashlib
import html
import re
from xml.etree import ElementTree

import numpy as np

from afpe_monai.analysis import plots
from afpe_monai.analysis.report import PlotSection, TableSection, write_report
from afpe_monai.tables import read_table

NAMES = ["<i>T1</i> & T2", "=2+2", "$5 or $6", "_a|b*", r"C:\$x^$", "肝臓"]
TABLE = TableSection("runs", "Runs", ["run", "r2"], [["a_b", 0.123456789], ["c", np.nan], ["d", 2e-9]])


def test_a_table_in_each_form(tmp_path):
    write_report(tmp_path, "Title", [TABLE])
    assert (tmp_path / "tables" / "runs.csv").read_text() == "run,r2\na_b,0.123456789\nc,\nd,2e-09\n"
    assert (tmp_path / "tables" / "runs.md").read_text().splitlines() == [
        "| run | r2 |",
        "| --- | ---: |",
        "| a_b | 0.1235 |",
        "| c | n/a |",
        "| d | 2.0e-09 |",
    ]
    assert TABLE.to_text().splitlines()[:2] == ["run       r2", "a_b   0.1235"]


def test_every_file_of_a_synthetic_report_says_so(tmp_path):
    for synthetic in (True, False):
        write_report(tmp_path, "Title", [TABLE], synthetic=synthetic)
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert ["synthetic" in path.read_text(encoding="utf-8").lower() for path in files] == [synthetic] * 3


def test_users_text_stays_text_and_the_page_needs_no_other_file(tmp_path):
    sections = [
        TableSection("names", NAMES[0], ["name"], [[name] for name in NAMES], NAMES[0]),
        PlotSection("Plot", plots.intervals([(name, 1, (0, 2)) for name in NAMES], "x")),
    ]
    path = write_report(tmp_path, NAMES[0], sections, facts={"data": NAMES[0]}, cautions=NAMES)

    page = path.read_text(encoding="utf-8")
    assert "<i>" not in page
    assert "<td>&lt;i&gt;T1&lt;/i&gt; &amp; T2</td>" in page
    (source,) = re.findall(r'(?:src|href)="([^"]*)"', page)
    svg = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
    assert set(NAMES) <= set(svg.itertext())
    assert [row["name"] for row in read_table(tmp_path / "tables" / "names.csv").rows] == NAMES
    markdown = (tmp_path / "tables" / "names.md").read_text(encoding="utf-8")
    assert r"| \_a\|b\* |" in markdown
    assert r"\<i\>" in markdown


def test_the_page_admits_its_own_script_alone(tmp_path):
    page = write_report(tmp_path, "Title", []).read_text()
    [script] = re.findall(r"(?s)<script>(.*?)</script>", page)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert re.search(r"script-src ([^;\"]*)", html.unescape(page))[1] == f"'sha256-{digest}'"
