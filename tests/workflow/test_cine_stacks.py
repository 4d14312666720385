"""The short-axis readout, on half ellipsoids whose volumes are known, and the choice of a study's cine."""

import math
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

from afpe_monai.analysis.label_maps import Seen
from afpe_monai.analysis.plots import colour_of
from afpe_monai.cardiac.stacks import check_stack
from afpe_monai.cardiac.studies import body_surface
from afpe_monai.data.geometry import Source
from afpe_monai.data.inputs import find_cases
from afpe_monai.data.readers import read_volume
from afpe_monai.errors import InputError
from afpe_monai.tables import read_table
from afpe_monai.tasks import Segmentation
from afpe_monai.workflow import StackEjection
from tests.data.readers.builders import numbered_volume, write_mr_cine
from tests.hearts import SHORT_AXIS

HEART, READOUT = Segmentation(("rv", "myocardium", "lv"), (1, 2, 3)), StackEjection("lv")
SPACING = (2, 2, 8)
X, Y, Z = np.ix_(np.arange(-69, 100, 2), np.arange(-59, 60, 2), np.arange(4, 104, 8))
LV_ML, WALL_ML, RV_ML = (
    2 / 3 * math.pi * ml for ml in (28**2 * 0.085, 36**2 * 0.093 - 28**2 * 0.085, 26**2 * 0.07)
)


def heart(lv=1.0, rv=1.0):
    """With these parts of the full ventricles' volumes. The wall keeps its own."""

    def inside(squared_radius, length, x=0):
        return ((X - x) ** 2 + Y**2) / squared_radius + (Z / length) ** 2 < 1

    outer = 36**2 - 28**2 * (1 - lv) * 85 / 93
    masks = [inside(28**2 * lv, 85), inside(outer, 93), inside(26**2 * rv, 70, x=66)]
    return np.select(masks, [3, 2, 1]).astype(np.uint8)


EJECTED = np.sin(np.pi * np.interp(np.arange(20), [0, 7, 20], [0, 0.5, 1])) ** 2
BEAT = np.stack([heart(1 - 0.6 * part, 1 - 0.5 * part) for part in EJECTED])
NOISE = np.random.default_rng(0).integers(0, 60, BEAT.shape[1:])
FULL = BEAT[0]


def read(labels, spacing=SPACING, pictures=None, cells=(), **stated):
    labels = labels if labels.ndim == 4 else labels[None]
    shape, pictures = list(labels.shape[1:]), pictures or [np.resize(NOISE, labels.shape[1:])] * len(labels)
    source = Source("", shape, list(spacing), [], shape, np.diag([*spacing, 1]).tolist(), **stated)
    return READOUT.read(HEART, labels, source, Seen(pictures[0], 1, pictures, dict(cells)))


def assert_withheld(reading, reason):
    assert np.isnan(list(reading.values.values())).all()
    assert reason in reading.note


@pytest.mark.parametrize("step", [1, -1])
def test_a_cine_gives_both_ventricles_function_the_mass_and_their_indices(step):
    values = read(np.roll(BEAT, 3, axis=0)[..., ::step], body_size=(1.8, 80)).values
    sizes = {"lv_mass_g": 1.05 * WALL_ML}
    for side, full, ef in (("lv", LV_ML, 0.6), ("rv", RV_ML, 0.5)):
        sizes |= {f"{side}_edv_ml": full, f"{side}_esv_ml": full * (1 - ef), f"{side}_sv_ml": full * ef}
    expected = {"rv_ml": RV_ML, "myocardium_ml": WALL_ML, "lv_ml": LV_ML, "ef": 60, "rv_ef": 50, "bsa_m2": 2}
    expected |= sizes | {f"{name}_m2": size / 2 for name, size in sizes.items()}
    assert values == pytest.approx(expected | {"ed_frame": 3, "es_frame": 10}, rel=0.025)


def test_one_stack_gives_its_sizes_and_the_mass():
    expected = {"rv_ml": RV_ML, "myocardium_ml": WALL_ML, "lv_ml": LV_ML, "lv_mass_g": 1.05 * WALL_ML}
    assert read(FULL)[:2] == (pytest.approx(expected, rel=0.02), "")


@pytest.mark.parametrize(
    ("labels", "spacing", "reason"),
    [
        (FULL, (1, 1, 1), "spacing, 1 x 1 x 1 mm"),
        (FULL, (0.2, 0.2, 0.8), "cannot be 7 mm wide"),
        (FULL, (6, 6, 24), "cannot be 21"),
        (FULL, (1.2, 3, 8), "not round"),
        (FULL[..., 3:4], SPACING, "only 8 mm"),
        (BEAT[..., 3:4], SPACING, "only 8 mm"),
        (FULL[..., :6], SPACING, "base to apex"),
        (FULL[..., 6:], SPACING, "base to apex"),
        (np.moveaxis(BEAT[..., 3], 0, -1), SPACING, "no apex"),
        (np.moveaxis(BEAT[:8, ..., 3], 0, -1), SPACING, "no apex"),
        (BEAT.swapaxes(0, 3), SPACING, "no apex"),
        (FULL * (np.arange(13) != 5), SPACING, "in pieces"),
        (FULL * (FULL != 2), SPACING, "no wall"),
        (FULL * 0, SPACING, "no left ventricle"),
    ],
)
def test_what_is_no_whole_ventricle_gets_no_number(labels, spacing, reason):
    assert_withheld(read(labels, spacing), reason)


def test_a_label_map_is_no_scan():
    assert_withheld(read(FULL, pictures=[FULL]), "label map")


@pytest.mark.parametrize(
    ("times", "stated", "reason"),
    [
        ([0, 7], {"differs_in": "echo"}, "differ in echo"),
        ([0, 7], {"trigger_times": (0.1, 0.1)}, "trigger times"),
        ([0, 7], {"trigger_times": (0, 30)}, "trigger times"),
        ([0, 7], {"pictures": [NOISE**2, NOISE**0.5]}, "contrast"),
        ([0, 0, 0], {}, "no beat"),
        (range(5), {}, "no whole beat"),
        (range(7, 20), {}, "no whole beat"),
        (range(3, 13), {"trigger_times": tuple(np.arange(3, 13) / 25)}, "no whole beat"),
        ([0, 1, 19, 0, 7, 1, 19, 0], {}, "jumps at time 4"),
    ],
)
def test_what_is_no_beat_gets_no_number(times, stated, reason):
    assert_withheld(read(BEAT[list(times)], **stated), reason)


@pytest.mark.parametrize("times", [[0, 7], [7, 0], range(17), range(20)])
def test_its_two_ends_or_a_beat_without_the_last_filling_are_enough(times):
    assert read(BEAT[list(times)]).values["ef"] == pytest.approx(60, abs=1)


def test_a_ventricle_that_is_lost_is_no_end_systole():
    cine = BEAT[[0, 7, 0]].copy()
    cine[1, ..., 4:] = 0
    assert_withheld(read(cine), "lost at time 1")


def test_without_a_right_ventricle_only_its_cells_are_empty():
    values, note, _ = read(BEAT * (BEAT != 1))
    assert all(math.isnan(value) == name.startswith("rv") for name, value in values.items())
    assert "right ventricle is not found" in note


def test_at_most_one_in_twenty_of_acdcs_label_maps_is_refused(real_data):
    faults = []
    for file in map(nibabel.load, (real_data / "acdc/labels").iterdir()):
        labels = np.asarray(file.dataobj)
        faults.append(check_stack(labels == 3, labels == 2, file.header.get_zooms(), READOUT.widths))
    assert len(faults) == 200
    assert np.count_nonzero(faults) <= 10


@pytest.mark.parametrize(
    ("stated", "cells", "area", "says"),
    [
        ((1.8, 80), {}, 2, False),
        ((180, 80), {"height": "NA"}, 2, False),
        ((1.8, 60), {"Weight (kg)": "80,0"}, 2, False),
        ((math.nan,) * 2, {"height_m": "1.5", "weight_kg": "54"}, 1.5, False),
        ((math.nan, 80), {}, math.nan, False),
        ((1.8, 80), {"height": "70", "weight": "180"}, math.nan, True),
        ((1.8, 80), {"weight": "176 lb"}, math.nan, True),
    ],
)
def test_the_body_surface_is_mostellers_or_none(stated, cells, area, says):
    found, note = body_surface(stated, cells)
    assert (found, bool(note)) == (pytest.approx(area, nan_ok=True), says)


def test_the_curves_and_a_sheet_of_every_slice_are_written(tmp_path):
    read(BEAT, trigger_times=tuple(np.arange(20) / 25)).write(tmp_path / "a")
    rows = read_table(tmp_path / "a.volumes.csv").rows
    assert [float(row["lv_ml"]) for row in rows] == pytest.approx(LV_ML * (1 - 0.6 * EJECTED), rel=0.03)
    assert float(rows[7]["seconds"]) == 0.28
    is_red = (np.asarray(Image.open(tmp_path / "a.overlay.png")) == np.multiply(colour_of(3), 255)).all(
        axis=-1
    )
    outlines = is_red[:-16].reshape(3, 2, 224, 6, 224).sum(axis=(2, 4)).swapaxes(0, 1).reshape(2, -1)
    assert outlines[:, :11].all()
    assert not outlines[:, 11:].any()
    assert outlines[1, 0] / outlines[0, 0] == pytest.approx(0.4**0.5, abs=0.06)
    read(BEAT[:5]).write(tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["a.overlay.png"]


def write_study(folder, in_folders, with_short_axis=True):
    cine = numbered_volume((2, 4, 4, 6))
    series = {
        "localizer": (cine[:1], None),
        "4ch": (cine[..., :1], SHORT_AXIS[[2, 0, 1]]),
        "4ch stack": (cine, SHORT_AXIS[[2, 0, 1]]),
        "axial": (cine, None),
        "perfusion": (cine[..., :3], SHORT_AXIS),
        "scar": (cine[:1], SHORT_AXIS),
        "sax": (cine, SHORT_AXIS),
    }
    for number, (name, (own, axes)) in enumerate(series.items(), start=1):
        if with_short_axis or own is not cine:
            form = "series by slice" if name == "sax" else "one series"
            write_mr_cine(
                folder, own, form, in_folders, axes=axes, first_number=10 * number, SeriesDescription=name
            )


@pytest.mark.parametrize("in_folders", [False, True])
def test_each_study_gives_its_short_axis_cine_or_a_list(tmp_path, caplog, in_folders):
    write_study(tmp_path / "a", in_folders)
    write_study(tmp_path / "b", in_folders, with_short_axis=False)
    first, second = find_cases(tmp_path, "volume", choose=READOUT.choose)
    assert first.scan.name == "70-1.dcm"
    assert read_volume(first.scan).shape[0] == 2
    assert "6 other series" in caplog.text
    with pytest.raises(InputError, match=r"4 series: .*localizer \(6 slices.*4ch \(1 slice\(s\) in 2 images"):
        read_volume(second.scan)
    named = [next(tmp_path.glob(f"b/**/{name}-1.dcm")) for name in (10, 60)]
    assert [Path(case.id) for case in find_cases(named, "volume", choose=READOUT.choose)] == named
