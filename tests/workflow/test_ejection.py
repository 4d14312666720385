"""The beat logic, on outlines of an ellipsoid whose volume is known in every frame."""

import math

import av
import nibabel
import numpy as np
import pytest

from afpe_monai.analysis.label_maps import Seen
from afpe_monai.analysis.predictions import Predictions, score
from afpe_monai.cardiac.beats import area_length_volume
from afpe_monai.data.geometry import Source, stack_order
from afpe_monai.data.readers import read_video
from afpe_monai.data.scan import Scan
from afpe_monai.data.scan_types import VIDEO
from afpe_monai.tables import read_table
from afpe_monai.tasks import Segmentation
from afpe_monai.workflow import ApexUpd, BeatEjection, StackEjection
from tests.data.readers.builders import write_video

ECHO = Segmentation(("lv", "myocardium", "la"), (1, 2, 3), unit="px")
READOUT = BeatEjection("lv", "myocardium", "la", "4CH")
ROWS, COLUMNS = np.ogrid[:112, :112]
GREYS = np.array([90, 10, 200, 10], np.uint8)


def ellipse(length, width, tilt=0.2, row=50):
    along = (ROWS - row) * math.cos(tilt) + (COLUMNS - 56) * math.sin(tilt)
    across = (COLUMNS - 56) * math.cos(tilt) - (ROWS - row) * math.sin(tilt)
    return (along / length) ** 2 + (across / width) ** 2 < 1


def heart(volume):
    length, width = 36 * volume**0.2, 20 * volume**0.4
    atrium = ellipse(22, 18, tilt=0, row=64 + length)
    return np.select([ellipse(length, width), atrium, ellipse(length + 7, width + 7)], [1, 3, 2]).astype(
        np.uint8
    )


def beating(efs, rate=50, period=0.8, start=-0.25, end=0.0):
    """Beat n starts at n periods. Ejection takes 0.3 s and filling 0.35 s."""
    seconds = np.arange(start, len(efs) * period + end, 1 / rate)
    phase = seconds % period
    out = np.sin(np.pi / 2 * np.minimum(phase / 0.3, ((0.65 - phase) / 0.35).clip(0))) ** 2
    volumes = 1 - out * np.array(efs)[(seconds // period).astype(int).clip(0, len(efs) - 1)] / 100
    return np.stack(list(map(heart, volumes)), axis=-1), seconds - seconds[0]


def read(stack, seconds, greys=GREYS, certainty=1):
    source = Source("video.avi", list(stack.shape), [1, 1, 0.02], [], [], [], seconds.tolist())
    return READOUT.read(ECHO, stack[None], source, Seen(greys[stack], certainty))


@pytest.mark.parametrize("tilt", [0, 0.4, 1.3])
def test_area_and_length_give_an_ellipsoids_volume(tilt):
    volume = area_length_volume(ellipse(40, 22, tilt, row=56), (0.5, 0.5))
    assert volume == pytest.approx(4 / 3 * math.pi * 20 * 11**2, rel=0.02)


@pytest.mark.parametrize("rate", [15, 30, 100])
@pytest.mark.parametrize("ef", [15, 40, 72])
def test_the_ef_is_the_phantoms_at_any_frame_rate(ef, rate):
    reading = read(*beating([ef] * 3, rate))
    assert reading.values["ef"] == pytest.approx(ef, abs=2)
    assert not reading.note


def test_the_whole_is_the_mean_of_the_beats_and_unlike_beats_are_noted():
    reading = read(*beating([60, 40, 56]))
    assert reading.values["ef"] == pytest.approx(52, abs=1.5)
    assert "check the contours" in reading.note


def test_one_beat_that_starts_at_end_diastole_is_whole():
    assert read(*beating([55], start=0)).values["ef"] == pytest.approx(55, abs=1.5)


def test_one_cycle_from_ejection_to_ejection_is_whole():
    assert read(*beating([55], start=0.19, end=0.22)).values["ef"] == pytest.approx(55, abs=1.5)


def test_what_the_network_is_unsure_of_is_no_ventricle():
    reading = read(*beating([55] * 2), certainty=0.6)
    assert math.isnan(reading.values["ef"])
    assert "sure of only 60%" in reading.note


@pytest.mark.parametrize("start", [0.1, 0.15, 0.2, 0.35])
def test_a_beat_whose_start_is_cut_off_does_not_count(start):
    assert read(*beating([55, 55], start=start)).values["ef"] == pytest.approx(55, abs=1.5)


@pytest.mark.parametrize(
    ("efs", "span"),
    [([55], {"end": -0.55}), ([55], {"start": 0.15}), ([55], {"start": 0.14, "end": -0.33}), ([0, 0], {})],
    ids=["ends in ejection", "starts in ejection", "both cut", "still"],
)
def test_without_a_whole_beat_there_is_no_number(efs, span):
    reading = read(*beating(efs, **span))
    assert math.isnan(reading.values["ef"])
    assert "no whole beat" in reading.note


def test_a_few_lost_frames_do_not_change_the_ef():
    stack, seconds = beating([50] * 3)
    stack[..., [20, 67]] = 0
    assert read(stack, seconds).values["ef"] == pytest.approx(50, abs=1.5)


@pytest.mark.parametrize(
    ("relabelled", "greys", "reason"),
    [
        ([0, 0, 2, 3], GREYS, "no cavity"),
        ([0, 1, 0, 3], GREYS, "no wall"),
        ([0, 1, 2, 2], GREYS, "no atrium"),
        ([0, 1, 2, 3], 255 - GREYS, "not darker"),
    ],
)
def test_without_a_plausible_ventricle_there_is_no_number(relabelled, greys, reason):
    stack, seconds = beating([50] * 2)
    reading = read(np.array(relabelled, np.uint8)[stack], seconds, greys)
    assert math.isnan(reading.values["ef"])
    assert reason in reading.note


def test_the_beats_the_curve_and_the_contours_are_written(tmp_path):
    stack, _ = beating([60, 50])
    video = read_video(write_video(tmp_path / "a.avi", np.moveaxis(GREYS[stack], -1, 0), fps=50))
    source = Source.of(video, stack_order(video), in_mm=False)
    READOUT.read(ECHO, stack[None], source, Seen(GREYS[stack])).write(tmp_path / "a")
    rows = read_table(tmp_path / "a.beats.csv").rows
    assert [float(row["ef"]) for row in rows] == pytest.approx([60, 50], abs=1.5)
    assert [float(row["es_seconds"]) for row in rows] == pytest.approx([0.55, 1.35], abs=0.03)
    assert (tmp_path / "a.volume.png").stat().st_size
    with av.open(str(tmp_path / "a.contours.mp4")) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    assert len(frames) == stack.shape[-1]
    row = frames[0][3 * 50].astype(int)
    coloured = np.flatnonzero(row[:, 2] - row[:, 0] > 60) / 3  # the cavity's contour is blue
    assert coloured[[0, -1]] == pytest.approx(np.flatnonzero(stack[50, :, 0] == 1)[[0, -1]] + [0, 0.7], abs=1)


def test_a_video_without_timing_gets_no_seconds(tmp_path):
    stack, _ = beating([60, 50])
    nibabel.Nifti1Image(GREYS[stack].swapaxes(0, 1), np.eye(4)).to_filename(tmp_path / "a.nii")
    video = read_video(tmp_path / "a.nii")
    source = Source.of(video, stack_order(video), in_mm=False)
    READOUT.read(ECHO, stack[None], source, Seen(GREYS[stack])).write(tmp_path / "a")
    rows = read_table(tmp_path / "a.beats.csv").rows
    assert [int(row["es_frame"]) for row in rows] == pytest.approx([28, 68], abs=2)
    assert {row[column] for row in rows for column in ("ed_seconds", "es_seconds")} == {""}


@pytest.mark.parametrize("spacing", [(1, 1), (1.2, 0.8), (10, 10)])
def test_a_video_with_a_spacing_gives_the_ellipsoids_ml_if_those_are_possible(spacing):
    stack, _ = beating([60] * 2)
    video = VIDEO.load(Scan.from_array(np.moveaxis(GREYS[stack], -1, 0), spacing, frame_rate=50))
    source, cells = Source.of(video, stack_order(video), in_mm=False), {"height": "180", "weight": "80"}
    values, note, _ = READOUT.read(ECHO, stack[None], source, Seen(GREYS[stack], cells=cells))
    full = 4 / 3 * math.pi * 36 * spacing[0] * (20 * spacing[1]) ** 2 / 1000 if spacing[0] < 10 else math.nan
    expected = {"lv_edv_ml": full, "lv_esv_ml": 0.4 * full, "lv_sv_ml": 0.6 * full}
    expected |= {f"{name}_m2": ml / 2 for name, ml in expected.items()} | {"ef": 60, "bsa_m2": 2}
    assert values == pytest.approx(expected, rel=0.05, nan_ok=True)
    assert ("spacing" in note) == math.isnan(full)


@pytest.mark.parametrize("step", [1, -1])
def test_a_sector_is_turned_apex_up_and_leads_back_to_its_file(step):
    sector = np.random.default_rng(0).integers(1, 255, (4, 112, 112), np.uint8) * (
        abs(COLUMNS - 56) < ROWS / 2
    )
    turned = ApexUpd().apply(VIDEO.load(Scan.from_array(sector[:, ::step], frame_rate=50)), {})
    np.testing.assert_array_equal(turned[0], sector)
    source = Source.of(turned, stack_order(turned), in_mm=False)
    np.testing.assert_array_equal(source.as_stored(np.moveaxis(sector, 0, -1)), sector[:, ::step])


def test_an_evaluation_pairs_each_patients_two_pictures_of_the_view():
    ids = ["a_4CH_ES", "a_4CH_ED", "a_2CH_ED", "b_4CH_ED"]
    cases = Predictions(ECHO, ids, np.zeros((4, 3)), groups=["a", "a", "a", "b"])
    [found] = READOUT.derive(cases, np.array([[30, 40], [120, 100], [1, 1], [1, 1]])).values()
    assert (found.ids, found.predicted.item(), found.true.item()) == (["a"], 75, pytest.approx(60))


def test_a_patient_without_an_ef_is_left_out_with_the_reason():
    cases = Predictions(ECHO, list("12345678"), np.zeros((8, 3)), groups=list("aabbccdd"))
    volumes = [[100, 100], [30, 40], [100, 100], [50, 30], [100, 100], [0, 40], [100, 100], [np.nan] * 2]
    [found] = StackEjection("lv").derive(cases, np.array(volumes)).values()
    assert found.withheld.tolist() == [False, False, True, True]
    assert score(found)["mae"] == pytest.approx(15)
