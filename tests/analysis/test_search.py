import math
import runpy
from pathlib import Path

import pytest

from afpe_monai.analysis.search import (
    BestRatio,
    Trial,
    best_ratios,
    ratio_against_box_shape,
    read_box_shapes,
    search_landscape,
)
from afpe_monai.errors import InputError

SCRIPT = Path(__file__).parents[2] / "scripts" / "draw_paper_figures.py"
TRIALS = [
    Trial((1, 2, 3), {"auprc": 0.5, "auprc_a": 0.9, "auprc_tie": 0.4, "auprc_flat": 0, "mae": 3}),
    Trial((8, 1, 2), {"auprc": 0.7, "auprc_a": 0.1, "auprc_tie": 0.4, "auprc_flat": 0, "mae": 2}),
    Trial((3, 3, 1), {"auprc": math.nan, "auprc_a": math.nan, "auprc_tie": 0.1, "auprc_flat": 0, "mae": 1}),
    Trial((5, 5, 5), {}),
]


def test_best_ratios():
    expected = [BestRatio("a", pytest.approx(0.5), 0.9), BestRatio("tie", pytest.approx(2), 0.4)]
    assert best_ratios(TRIALS, "auprc") == expected


def test_box_shapes_from_nihs_broken_header(tmp_path):
    boxes = ["Mass,5,5,10,20", "Mass,5,5,10,30", "Mass,5,5,1,90", "Infiltrate,5,5,40,10"]
    path = tmp_path / "boxes.csv"
    path.write_text("Image Index,Finding Label,Bbox [x,y,w,h],,,\n" + "".join(f"i.png,{b}\n" for b in boxes))
    assert read_box_shapes(path) == {"Mass": 3, "Infiltration": 0.25}


def test_the_fit_is_through_logarithms():
    # (0, 0), (1, 2) and (2, 1) have a correlation of one half.
    ratios = [BestRatio(name, ratio, 0.5) for name, ratio in [("a_a", 1), ("b", 4), ("c", 2), ("no box", 9)]]
    (panel,) = ratio_against_box_shape(ratios, {"A a": 1, "b": 2, "c": 4}).axes
    assert panel.get_title().startswith("R² = 0.25")
    assert panel.lines[0].get_ydata() == pytest.approx([0.5, 1, 1.5])
    with pytest.raises(InputError, match="three classes"):
        ratio_against_box_shape(ratios, {"b": 2})


@pytest.mark.parametrize(
    ("metric", "axes", "panels", "ringed"),
    [
        ("auprc", {"row": 0, "column": 1}, 1, [8, 1]),
        ("mae", {"x": 0, "y": 1, "z": 2}, 3, [3, 3]),
        ("auprc", {"all": 2}, 1, [2, 0.7]),
    ],
)
def test_the_landscape_rings_the_best_trial(metric, axes, panels, ringed):
    *drawn, _colour_bar = search_landscape(TRIALS, metric, axes).axes
    assert len(drawn) == panels
    assert drawn[0].collections[1].get_offsets().tolist() == [ringed]


def test_a_landscape_needs_a_score():
    with pytest.raises(InputError, match="No trial"):
        search_landscape(TRIALS, "r2", {"row": 0})


def test_the_published_searches_give_the_papers_findings(real_data):
    script = runpy.run_path(str(SCRIPT))
    trials = script["read_chestx_search"](real_data / "published" / "chestx_isotropy.csv")
    ratio = {best.name: best.ratio for best in best_ratios(trials, "f1")}
    below = ["Atelectasis", "Pneumothorax", "Cardiomegaly", "Tortuous Aorta", "Subcutaneous Emphysema"]
    above = ["Emphysema", "Pleural Thickening", "Infiltration", "Effusion", "Nodule"]
    assert all(ratio[name] < 1 for name in below)  # Not Pneumomediastinum: two trials tie, at 0.7 and 1.9.
    assert all(ratio[name] > 1 for name in above)
    assert ratio["Mass"] == pytest.approx(1, abs=0.1)

    figures = script["draw_figures"](real_data / "published", real_data / "nih" / "BBox_List_2017.csv")
    assert figures["search-landscape"].get_suptitle().endswith("time 0.785, space 0.111")
