import runpy
from pathlib import Path

import numpy as np
import pytest

from afpe_monai import InputError
from afpe_monai.data.cases import Case
from afpe_monai.files import write_json
from tests.analysis.examples import study_record

ROOT = Path(__file__).parents[2]
UPDATE = runpy.run_path(ROOT / "scripts/update_results.py")
HULL = runpy.run_path(ROOT / "scripts/hull_baseline.py")


def test_every_table_in_the_docs_is_current():
    pages = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}
    assert UPDATE["BLOCK"].search(pages["results.md"])
    for name, page in pages.items():
        assert UPDATE["render_page"](page, ROOT / "results") == page, f"{name}: run scripts/update_results.py"


def test_a_study_is_copied_and_rendered(tmp_path):
    write_json(tmp_path / "run/study.json", study_record())
    UPDATE["copy_study"](tmp_path / "run", tmp_path / "mine.json")
    page = "Before\n<!-- results mine r2 2 -->\nstale\n<!-- end results -->\nAfter"
    lines = UPDATE["render_page"](page, tmp_path).splitlines()
    assert (lines[0], lines[-1], "stale" in lines) == ("Before", "After", False)
    assert "| afpe | 0.70 ± 0.10 (0.02) | 0.50 (0.04) |" in lines
    assert "| spe | n/a | not finished |" in lines
    assert "Seeds per entry: 0 to 3. Finished: 6 of 7 runs, 6 CPU-min." in lines
    with pytest.raises(InputError, match="Unknown metric 'mae'"):
        UPDATE["render_page"](page.replace("r2", "mae"), tmp_path)


def test_the_hull_baseline_on_a_box():
    mask = np.zeros((12, 12, 12), np.uint8)
    mask[1:11, 1:11, 1:8] = 255  # every third slice leaves 3 and 6
    measured = HULL["measure"]([Case(mask, id="box", spacing=(2, 2, 2))], 3)
    assert measured[0] == pytest.approx([6, np.sqrt(18**2 + 18**2 + 6**2)])
    train = np.array([[1.0, 2.0], [2.0, 5.0]])
    assert HULL["calibrate"](measured, train, train * [2, 3] + 1) == pytest.approx(measured * [2, 3] + 1)
