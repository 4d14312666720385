import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from afpe_monai import InputError
from afpe_monai.data.readers import read_volume
from afpe_monai.data.transforms import UnfitInput, WindowVolumed
from afpe_monai.data.transforms.scaling import Values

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


def scale(*channels, intensity="by_file", window=WINDOW, stated=None, **meta):
    image = MetaTensor(torch.from_numpy(np.stack(channels)), meta={"affine": torch.eye(4), **meta})
    return WindowVolumed(window, intensity, stated=stated)({"id": "scan", "image": image})["image"].numpy()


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
def test_values_tell_their_scale(values, modality, intensity):
    assert Values(values, modality).guess() == intensity
    scaled = scale(values, intensity=intensity, modality=modality)[0]
    np.testing.assert_allclose(scaled, expected(values, intensity), atol=1e-3)


def test_each_channel_has_its_own_scale():
    scales = {"hu": ramp(20, 80), "percentile": ramp(-500, 900), "as_is": ramp(0, 20)}
    scaled = scale(*scales.values(), intensity=list(scales))
    np.testing.assert_allclose(scaled, [expected(values, way) for way, values in scales.items()], atol=1e-3)


def test_percentiles_of_a_sparse_scan_keep_its_greys():
    assert scale(sparse([500, 1000, 1000]), intensity="percentile")[0, 0, 0, :4].tolist() == pytest.approx(
        [127.5, 255, 255, 0]
    )


def body():
    values = np.full((12, 12, 12), -1000, np.float32)
    values[2:10, 2:10], values[4:7, 4:7, 4:7] = ramp(-100, 100)[2:10, 2:10], 200
    return values


OTHER_SCALES = {
    "8 bits": (lambda hu: expected(hu, "hu").round(), "as_is"),
    "window as 0 to 1": (lambda hu: expected(hu, "hu") / 255, "unit"),
    "1024 added": (lambda hu: hu + 1024, "hu+1024"),
    "1024 added, padded": (lambda hu: np.where(np.indices(hu.shape)[0] == 0, -2000, hu + 1024), "hu+1024"),
    "z-scores": (lambda hu: (hu - hu.mean()) / hu.std(), None),
    "own range as 0 to 1": (lambda hu: (hu - hu.min()) / np.ptp(hu), None),
    "own range as 8 bits": (lambda hu: ((hu - hu.min()) / np.ptp(hu) * 255).round(), None),
}


@pytest.mark.parametrize("intensity", ["hu", "by_file"])
@pytest.mark.parametrize("name", OTHER_SCALES)
def test_a_model_of_hu_takes_another_scale_only_once_it_is_stated(name, intensity):
    change, stated = OTHER_SCALES[name]
    values = change(body()).astype(np.float32)
    with pytest.raises(UnfitInput, match=r"^The scan has values from .* takes CT in Hounsfield") as refusal:
        scale(values, intensity=intensity)
    if stated:
        assert f"--intensity {stated}" in str(refusal.value)
        scaled = scale(values, intensity=intensity, stated=stated)[0]
        np.testing.assert_allclose(scaled, expected(body(), "hu"), atol=0.51)


def test_real_ct_and_its_organs_pass_but_not_on_another_scale(real_data):
    ct, organs = (
        nibabel.load(real_data / "nifti" / f"ct_abdomen{end}.nii.gz").get_fdata() for end in ("", "_organs")
    )
    for label in 1, 2, 3, 5, 7:
        assert Values(
            ct[tuple(slice(axis.min(), axis.max()) for axis in np.where(organs == label))]
        ).may_be_hu
    for change, _ in OTHER_SCALES.values():
        with pytest.raises(UnfitInput):
            scale(change(ct).astype(np.float32))
    for name in "mr_abdomen.nii.gz", "values/mr_series":
        assert (
            np.ptp(
                WindowVolumed(WINDOW, "percentile")({"image": read_volume(real_data / "forms" / name)})[
                    "image"
                ].numpy()
            )
            == 255
        )


def test_a_shifted_window_still_takes_shifted_ct():
    for stated in None, "hu":
        scaled = scale(body() + 1024, intensity="hu", window=(864, 1264), stated=stated)[0]
        np.testing.assert_allclose(scaled, expected(body(), "hu"), atol=1e-3)
    with pytest.raises(UnfitInput):
        scale(body(), intensity="hu", window=(864, 1264))


def test_by_file_takes_medmnists_arrays():
    cube = np.resize(ramp(0, 255), (28, 28, 28))
    assert np.array_equal(scale(cube)[0], cube)
    assert np.array_equal(scale(ramp(0, 255), in_memory=True)[0], ramp(0, 255))


@pytest.mark.parametrize("is_stated", [False, True])
@pytest.mark.parametrize(
    ("values", "modality", "intensity", "reason"),
    [
        (ramp(0, 1500), "", "as_is", "--intensity percentile"),
        (ramp(-1000, 200), "", "as_is", "--intensity hu"),
        (ramp(0, 1, whole=False), "", "as_is", "--intensity unit"),
        (ramp(-3, 12, whole=False), "", "as_is", "--intensity percentile"),
        (ramp(-3, 3, whole=False), "CT", "hu", "Give the scan in HU"),
        (ramp(0, 255), "", "unit", "--intensity as_is"),
        (ramp(0, 200), "MR", "hu", "the modality MR"),
        (ramp(-1000, -500), "CT", "hu", "is blank"),
        (ramp(100, 1500), "CT", "hu", "is 90% white"),
    ],
)
def test_a_scan_that_contradicts_the_scale_is_unfit(values, modality, intensity, reason, is_stated):
    with pytest.raises(UnfitInput, match=reason):
        scale(values, intensity=intensity, modality=modality, stated=intensity if is_stated else None)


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
