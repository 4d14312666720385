import logging

import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from afpe_monai import InputError
from afpe_monai.data import choose_intensity
from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.transforms import WindowVolumed
from afpe_monai.tasks import Regression
from tests.data.readers.builders import write_nifti

WINDOW = (-160, 240)


def ramp(low, high, first=None, whole=True):
    values = np.linspace(low, high, 12**3)
    values[0] = low if first is None else first
    return (values.round() if whole else values).astype(np.float32).reshape(12, 12, 12)


def ringing_mr():
    """A third is background, which interpolation has pushed a little below zero."""
    values = ramp(-350, 700).clip(0)
    values[0, 0] = np.linspace(-47, -1, 12)
    return values


def sparse(value):
    values = np.zeros((12, 12, 12), np.float32)
    values[0, 0, :3] = value
    return values


def scale(*channels, intensity="by_file", window=WINDOW, **meta):
    image = MetaTensor(torch.from_numpy(np.stack(channels)), meta={"affine": torch.eye(4), **meta})
    return WindowVolumed(window, intensity)({"id": "scan", "image": image})["image"].numpy()


def expected(values, intensity):
    ends = {"hu": WINDOW, "as_is": (0, 255), "unit": (0, 1), "percentile": np.percentile(values, [0.5, 99.5])}
    return np.interp(values, ends[intensity], (0, 255))


@pytest.mark.parametrize(
    ("values", "modality", "intensity"),
    [
        pytest.param(ramp(0, 1500), "", "percentile", id="MR"),
        pytest.param(ramp(0, 1500, first=-1), "", "percentile", id="MR with one negative voxel"),
        pytest.param(ramp(0, 1500, first=-3000), "", "percentile", id="MR with one wild voxel"),
        pytest.param(ramp(0, 400, first=-1), "", "percentile", id="dim MR with one negative voxel"),
        pytest.param(ramp(0, 270), "", "percentile", id="MR just past 8 bits"),
        pytest.param(ringing_mr(), "", "percentile", id="resampled MR"),
        pytest.param(ramp(-200, 1249), "MR", "percentile", id="MR by its header"),
        pytest.param(ramp(-3, 3, first=500, whole=False), "", "percentile", id="z-scores"),
        pytest.param(ramp(0, 12, whole=False), "", "percentile", id="PET"),
        pytest.param(ramp(0, 1, whole=False), "", "unit", id="unit"),
        pytest.param(ramp(0, 1, first=1.001, whole=False), "", "unit", id="unit with overshoot"),
        pytest.param(ramp(-0.02, 1.02, whole=False), "", "unit", id="resampled unit"),
        pytest.param(ramp(3, 99), "", "as_is", id="8 bits"),
        pytest.param(sparse(200), "", "as_is", id="sparse 8 bits"),
        pytest.param(ramp(0, 255, first=-1), "", "as_is", id="8 bits with one negative voxel"),
        pytest.param(ramp(-1000, 900), "", "hu", id="CT"),
        pytest.param(ramp(20, 200, first=-800), "", "hu", id="liver with a bubble"),
        pytest.param(ramp(100, 195, first=-14) * (ramp(0, 9) % 2 == 0), "", "hu", id="masked aorta"),
        pytest.param(ramp(-90, 600), "", "hu", id="bone in fat"),
        pytest.param(ramp(20, 80), "CT", "hu", id="CT by its header"),
    ],
)
def test_the_guess_is_robust_and_printed(values, modality, intensity, caplog):
    caplog.set_level(logging.INFO, "afpe_monai")
    np.testing.assert_allclose(scale(values, modality=modality)[0], expected(values, intensity), atol=1e-3)
    assert len(caplog.messages) == 1
    assert f"({intensity})" in caplog.text


def test_no_guess_is_printed_for_an_array(caplog):
    caplog.set_level(logging.INFO, "afpe_monai")
    assert scale(ramp(0, 255), in_memory=True).max() == 255
    assert not caplog.messages


def test_each_channel_is_scaled_as_stated_without_a_guess(caplog):
    caplog.set_level(logging.INFO, "afpe_monai")
    stated = {"hu": ramp(20, 80), "percentile": ramp(-500, 900), "as_is": ramp(0, 20)}
    scaled = scale(*stated.values(), intensity=list(stated))
    np.testing.assert_allclose(scaled, [expected(values, way) for way, values in stated.items()], atol=1e-3)
    assert not caplog.messages


def test_percentiles_of_a_sparse_scan_keep_its_greys():
    assert scale(sparse([500, 1000, 1000]), intensity="percentile")[0, 0, 0, :4].tolist() == pytest.approx(
        [127.5, 255, 255, 0]
    )


def test_the_window_that_is_offered_for_shifted_ct_mends_it(caplog):
    shifted = ramp(950, 1150, first=-2000)
    scale(shifted)
    assert "Scaling left scan blank" in caplog.text
    assert "--intensity hu --window 864,1264" in caplog.text
    caplog.clear()
    mended = scale(shifted, intensity="hu", window=(864, 1264))[0]
    np.testing.assert_allclose(mended, expected(shifted - 1024, "hu"), atol=1e-3)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("values", "modality", "intensity", "mend"),
    [
        (ramp(0, 1500), "", "as_is", "--intensity percentile"),
        (ramp(-1000, 200), "", "as_is", "--intensity hu"),
        (ramp(0, 1, whole=False), "", "as_is", "--intensity unit"),
        (ramp(-3, 12, whole=False), "", "as_is", "--intensity percentile"),
        (ramp(0, 255), "", "unit", "--intensity as_is"),
        (ramp(0, 255), "", "hu", "--intensity as_is"),
        (ringing_mr(), "", "hu", "--intensity percentile"),
        (ramp(0, 200), "MR", "hu", "--intensity percentile"),
        (ramp(-1000, -500), "CT", "hu", "--window"),
    ],
)
def test_a_scan_that_does_not_suit_the_setting_is_named(values, modality, intensity, mend, caplog):
    scale(values, intensity=intensity, modality=modality)
    assert caplog.messages
    assert all("scan" in message and mend in message for message in caplog.messages)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (ramp(7, 7), {}, "scan is blank: every voxel is 7"),
        (ramp(0, 9), {"intensity": "percentiles"}, "Did you mean 'percentile'"),
        (ramp(0, 9), {"intensity": ["hu", "hu"]}, "1 channel.*lists 2"),
        (ramp(0, 9), {"window": (400, 40)}, "a lower and a higher"),
    ],
)
def test_refusals(values, options, message):
    with pytest.raises(InputError, match=message):
        scale(values, **options)


def cohort(cases):
    return Cohort("own", Regression(("y",)), {"train": cases, "val": [], "test": []})


def cohort_of(folder, *scans):
    files = [write_nifti(folder / f"{index}.nii", values) for index, values in enumerate(scans)]
    return cohort([Case(file, id=file.name) for file in files])


@pytest.mark.parametrize(
    ("scans", "choice"),
    [
        ([ramp(-1000, 900), ramp(-200, 300)], "hu"),
        ([ramp(0, 1500), ringing_mr()], "percentile"),
        ([ramp(0, 254), ramp(30, 255)], "percentile"),
        ([ramp(-50, 300).clip(0, 255)] * 2, "as_is"),
        ([ramp(0, 90), ramp(100, 255)], "as_is"),
        ([ramp(0, 0.4, whole=False), ramp(0, 1, whole=False)], "unit"),
    ],
)
def test_auto_decides_in_one_line_and_passes_over_unusable_files(scans, choice, tmp_path, caplog):
    caplog.set_level(logging.INFO, "afpe_monai")
    data = cohort_of(tmp_path, *scans, ramp(0, 0))
    data.splits["train"].append(Case(tmp_path / "missing.nii", id="missing"))
    assert choose_intensity("auto", data) == choice
    (record,) = caplog.records
    assert record.levelname == "INFO"
    assert record.message.startswith(f"Intensity: {choice}, since the 2 sampled")


def test_auto_names_mixed_kinds(tmp_path, caplog):
    assert choose_intensity("auto", cohort_of(tmp_path, *[ramp(-1000, 900)] * 2, ramp(0, 1500))) == "hu"
    assert "mixed kinds" in caplog.text
    assert "such as 2.nii" in caplog.text


def test_nothing_is_read_for_a_stated_value_or_for_arrays():
    assert choose_intensity(["hu", "unit"], None) == ["hu", "unit"]
    assert choose_intensity("auto", cohort([Case(ramp(-1000, 900), id="0")])) == "by_file"


def test_a_model_of_8_bit_cardiac_mr_takes_a_scanners_values(real_data):
    files = sorted((real_data / "acdc" / "images").iterdir())
    assert choose_intensity("auto", cohort([Case(file, id=file.name) for file in files])) == "percentile"
