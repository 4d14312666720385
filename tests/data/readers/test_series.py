import shutil
import warnings
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom.uid import JPEG2000Lossless
from scipy.spatial.transform import Rotation

from afpe_monai.data.readers import count_acquisitions, dicom, find_inputs, read_mask, read_volume
from afpe_monai.data.readers.dicom.series import series_headers
from tests.data.readers.builders import cut, item, numbered_volume, picture, write_dicom, write_series
from tests.data.readers.checks import assert_leads_back, assert_refused

VOLUME = numbered_volume((6, 5, 7))
AFFINE = np.diag([-0.5, -0.8, 2.5, 1])


def assert_is_volume(path):
    image = read_volume(path)
    assert_array_equal(image[0], VOLUME)
    assert_allclose(image.affine, AFFINE)
    return image


@pytest.mark.parametrize(
    "untidiness",
    [
        {},
        {"names": list("dagcfbe")},
        {"names": [f"IM{index}.DCM" for index in range(7, 14)]},
        {"InstanceNumber": lambda index: 7 - index},
        {"InstanceNumber": lambda index: index * 3 % 7},
        {"InstanceNumber": 1},
        {"InstanceNumber": ""},
        {"InstanceNumber": None},
        {"SeriesInstanceUID": ""},
        {"SeriesInstanceUID": lambda index: f"1.{index}"},
        {"SliceThickness": 3, "SpacingBetweenSlices": 9},
        {"WindowCenter": 40, "WindowWidth": 10},
    ],
)
def test_slices_are_stacked_by_position(tmp_path, untidiness):
    image = assert_is_volume(write_series(tmp_path, VOLUME, **untidiness))
    assert image.meta["has_spacing"]


def test_other_files_beside_the_slices_are_ignored(tmp_path):
    write_series(tmp_path, VOLUME, SeriesInstanceUID="1.2")
    for name in ("notes.txt", "._000.dcm", "DICOMDIR", "VERSION"):
        (tmp_path / name).write_text("text")
    write_dicom(
        tmp_path / "scout", picture(), "CT", SeriesInstanceUID="1.2", ImageType=["A", "B", "LOCALIZER"]
    )
    write_dicom(tmp_path / "dose", picture(), "CT", SOPClassUID="1.2.840.10008.5.1.4.1.1.7")
    write_dicom(tmp_path / "report", picture(), "SR", SOPClassUID="1.2.840.10008.5.1.4.1.1.88.11", Rows=None)
    write_dicom(tmp_path / "raw", picture(), "CT", SOPClassUID="1.3.12.2.1107.5.9.1", Rows=None)
    write_dicom(tmp_path / "chest", picture())
    shutil.copy(tmp_path / "003.dcm", tmp_path / "003 (copy).dcm")
    assert_is_volume(tmp_path)


def test_series_in_a_subfolder_with_brackets(tmp_path):
    write_series(tmp_path / "scan [1]" / "Ünter" / "s", VOLUME)
    assert_is_volume(tmp_path / "scan [1]")


def test_each_slice_is_rescaled_once_by_its_own_slope(tmp_path):
    write_series(
        tmp_path, VOLUME, RescaleSlope=lambda index: 1 + index / 2, RescaleIntercept=lambda i: -1024 * i
    )
    image = read_volume(tmp_path)
    assert_array_equal(image[0], VOLUME * (1 + np.arange(7) / 2) - 1024 * np.arange(7))


def test_signed_values_in_an_unsigned_jpeg_2000_stream(tmp_path):
    assert_is_volume(
        write_series(tmp_path, VOLUME.view(np.uint16), syntax=JPEG2000Lossless, PixelRepresentation=1)
    )


def test_sagittal_series_is_reordered(tmp_path):
    stored = VOLUME.transpose(1, 2, 0)[:, ::-1]
    axes = [[0, 1, 0], [0, 0, -1], [1, 0, 0]]
    image = assert_is_volume(write_series(tmp_path, stored, (0.8, 2.5, 0.5), axes, origin=(0, 0, 15)))
    assert_leads_back(image, stored[..., ::-1])  # Slices are sorted along rows x columns, here to the right.


@pytest.mark.parametrize(
    "axes",
    [Rotation.from_euler("xz", [20, -10], degrees=True).as_matrix(), [[1, 0, 0], [0, 0.96, 0.28], [0, 0, 1]]],
    ids=["oblique", "gantry tilt"],
)
def test_oblique_geometry_is_kept(tmp_path, axes):
    image = read_volume(write_series(tmp_path, VOLUME, axes=axes, origin=(10, 20, 30)))
    assert_array_equal(image[0], VOLUME)
    lps = np.array([10, 20, 30]) + np.array([5 * 0.5, 4 * 0.8, 6 * 2.5]) @ np.array(axes)
    assert_allclose(image.affine.numpy()[:3] @ [5, 4, 6, 1], lps * [-1, -1, 1], atol=1e-3)


def test_rounded_positions_are_even_enough(tmp_path):
    write_series(tmp_path, VOLUME, ImagePositionPatient=lambda index: [0, 0, round(index * 0.625, 1)])
    assert read_volume(tmp_path).affine[2, 2].item() == pytest.approx(0.625, abs=0.01)


def test_no_pixel_spacing(tmp_path):
    image = read_volume(write_series(tmp_path, VOLUME, PixelSpacing=None))
    assert image.meta["has_spacing"] is False
    assert_allclose(image.affine, np.diag([-1, -1, 1, 1]))


def test_missing_slice_names_the_gap(tmp_path):
    (write_series(tmp_path, VOLUME) / "004.dcm").unlink()
    assert_refused(read_volume, tmp_path, r"gap of 5 mm between 003.dcm and 005.dcm, where 2.5 mm")


@pytest.mark.parametrize("fraction", [0, 0.1, 0.3, 0.5, 0.7, 0.85, 0.97])
def test_damaged_last_slice_is_not_left_out(tmp_path, fraction):
    cut(write_series(tmp_path, VOLUME) / "006.dcm", fraction)
    assert_refused(read_volume, tmp_path, "006.dcm")


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImagePositionPatient": lambda index: [0, 0, index // 2]}, "a phase or an echo is incomplete"),
        ({"ImagePositionPatient": lambda index: [0, 0, index] if index else None}, "000.dcm.*Position"),
        ({"ImageOrientationPatient": [0] * 6}, "perpendicular"),
        ({"ImageOrientationPatient": lambda i: [1, 0, 0, 0, int(i > 1), int(i < 2)]}, "00.*orientation"),
        ({"PixelSpacing": lambda index: [1, 1 + (index == 6)]}, "006.dcm.*pixel spacing"),
        ({"Rows": lambda index: 5 - (index == 6)}, "006.dcm.*size"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]}, "mosaic"),
    ],
)
def test_slices_that_form_no_volume_are_refused(tmp_path, tags, cause):
    assert_refused(read_volume, write_series(tmp_path, VOLUME, **tags), cause)


@pytest.mark.parametrize("uids", [("1.1", "1.2"), ("", "")])
def test_two_series_are_listed_and_one_file_chooses(tmp_path, uids):
    write_series(tmp_path, VOLUME, SeriesInstanceUID=uids[0], SeriesDescription="venous")
    write_series(
        tmp_path, -VOLUME, names=list("abcdefg"), SeriesInstanceUID=uids[1], SeriesDescription="late"
    )
    assert_refused(
        read_volume, tmp_path, r"2 series.*venous \(7 slices, such as 000.dcm.*late.*one of its files"
    )
    assert_is_volume(tmp_path / "003.dcm")
    assert_array_equal(read_volume(tmp_path / "c")[0], -VOLUME)


def test_wrong_things_are_refused(tmp_path):
    assert_refused(read_volume, tmp_path, "no DICOM series")
    assert_refused(read_volume, write_dicom(tmp_path / "chest", picture()), "CR.*not a volume")
    assert_refused(read_volume, write_series(tmp_path / "one", VOLUME[..., :1]), "only one slice")
    assert_refused(read_volume, write_dicom(tmp_path / "nm", VOLUME.T, "NM"), "where each of its frames lies")


def test_enhanced_multi_frame_file(tmp_path):
    order = [3, 0, 6, 1, 5, 2, 4]
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[item(PixelSpacing=[0.8, 0.5])],
        PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1024)],
    )
    per_frame = [item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, 2.5 * k])]) for k in order]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": per_frame}
    assert_is_volume(write_dicom(tmp_path / "a", VOLUME.T[order] + 1024, "CT", **groups))
    assert_is_volume(tmp_path)


def test_series_as_a_mask(tmp_path):
    assert_array_equal(read_mask(write_series(tmp_path, VOLUME % 3))[0], VOLUME % 3)


def test_each_series_of_a_crowded_folder_reads_only_its_own_headers(tmp_path, monkeypatch):
    for series in range(12):
        names = [f"{series}-{index}.dcm" for index in range(7)]
        write_series(tmp_path, VOLUME, names=names, SeriesInstanceUID=f"1.{series}")
    first, *others = find_inputs(str(tmp_path), "volume")
    assert_is_volume(first)
    monkeypatch.setattr(dicom, "read_header", Mock(wraps=dicom.read_header))
    for file in others:
        assert_is_volume(file)
    assert dicom.read_header.call_count == 11 * (1 + 7)
    (tmp_path / "0-6.dcm").unlink()
    assert read_volume(first).shape == (1, 6, 5, 6)


def test_modality_is_kept_in_capitals(tmp_path):
    assert read_volume(write_series(tmp_path, VOLUME, modality="MR")).meta["modality"] == "MR"
    assert read_volume(write_series(tmp_path, VOLUME, Modality=None)).meta["modality"] == ""


def write_stacks(folder, first, second):
    """The first channel gets the later names and numbers."""
    write_series(folder, VOLUME, names=list("tuvwxyz"), **{"InstanceNumber": lambda i: 10 + i} | first)
    return write_series(folder, -VOLUME, names=list("abcdefg"), **second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"EchoTime": 9, "AcquisitionNumber": 2}, {"EchoTime": 80, "AcquisitionNumber": 1}),
        ({"TriggerTime": lambda index: index}, {"TriggerTime": lambda index: 300 - index}),
        ({"TemporalPositionIdentifier": 1}, {"TemporalPositionIdentifier": 2}),
        ({"AcquisitionTime": "095959.5"}, {"AcquisitionTime": "100030"}),
        ({"ImageType": ["DERIVED", "PRIMARY", "FAT"]}, {"ImageType": ["DERIVED", "PRIMARY", "WATER"]}),
    ],
)
def test_echoes_and_phases_are_channels(tmp_path, caplog, first, second):
    shutil.copy(write_stacks(tmp_path, first, second) / "c", tmp_path / "copy of c")
    image = read_volume(tmp_path)
    assert_array_equal(image, [VOLUME, -VOLUME])
    assert_allclose(image.affine, AFFINE)
    assert not caplog.text
    assert_refused(read_mask, tmp_path, "2 volumes")


def test_stacks_that_only_their_numbers_tell_apart(tmp_path, caplog):
    assert_array_equal(read_volume(write_stacks(tmp_path, {}, {})), [-VOLUME, VOLUME])
    assert "ordered by number" in caplog.text
    write_stacks(tmp_path, {"InstanceNumber": None}, {"InstanceNumber": None})
    assert_refused(read_volume, tmp_path, "two slices lie at one position")


def test_phases_of_an_enhanced_file(tmp_path):
    shared = item(PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])])
    per_frame = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, index])],
            FrameContentSequence=[item(TemporalPositionIndex=phase)],
        )
        for phase in (2, 1)
        for index in range(7)
    ]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": per_frame}
    path = write_dicom(tmp_path / "a", np.concatenate([-VOLUME.T, VOLUME.T]), "MR", **groups)
    assert_array_equal(read_volume(path), [VOLUME, -VOLUME])


def write_at_depths(folder, depths):
    """10 HU for each mm."""
    ramp = np.broadcast_to(np.array(depths, np.int16) * 10, (6, 5, len(depths)))
    return write_series(folder, ramp, ImagePositionPatient=lambda index: [0, 0, depths[index]])


@pytest.mark.parametrize(
    ("depths", "count"), [([0, 4, 8, 12, 19, 26], 8), ([0, 6, 12, 16, 18, 20], 11), ([0, 2, 4, 8, 12], 7)]
)
def test_two_slice_steps_are_resampled_to_the_finer(tmp_path, caplog, depths, count):
    image = read_volume(write_at_depths(tmp_path, depths))
    assert_allclose(image[0, 0, 0], 10 * np.linspace(0, depths[-1], count), rtol=1e-6)
    assert_allclose(image.affine, np.diag([-0.5, -0.8, depths[-1] / (count - 1), 1]))
    assert_leads_back(image, image.numpy()[0])
    assert "so it is resampled" in caplog.text
    assert set(read_mask(tmp_path).numpy().ravel()) <= {10 * depth for depth in depths}


@pytest.mark.parametrize(
    "depths", [[0, 2, 4, 6, 8, 12], [0, 4, 6, 8, 10], [0, 2, 4, 8, 12, 14, 16], [0, 2, 4, 20, 24, 28]]
)
def test_gaps_are_no_second_step(tmp_path, depths):
    assert_refused(read_volume, write_at_depths(tmp_path, depths), "slices are missing")


@pytest.mark.parametrize("size", [(5, 6), (40, 60)])
def test_planning_image_inside_a_series_is_skipped(tmp_path, caplog, size):
    write_series(tmp_path, VOLUME, SeriesInstanceUID="1.2")
    coronal = [[1, 0, 0], [0, 0, -1], [0, 1, 0]]
    write_series(
        tmp_path, picture(*size).T[..., None], axes=coronal, names=["0.dcm"], SeriesInstanceUID="1.2"
    )
    assert_is_volume(tmp_path)
    assert "are skipped: 0.dcm." in caplog.text
    assert_is_volume(tmp_path / "0.dcm")
    assert [file.name for file in series_headers(tmp_path)] == [f"{index:03}.dcm" for index in range(7)]


PLACED = {"ImagePositionPatient": [0, 0, 0], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
CAPTURE = {"SOPClassUID": "1.2.840.10008.5.1.4.1.1.7"}


@pytest.mark.parametrize(
    "tags",
    [
        CAPTURE,
        CAPTURE | PLACED,
        CAPTURE | PLACED | {"photometric": "RGB", "SeriesInstanceUID": "1.2"},
        PLACED | {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"], "SeriesInstanceUID": "1.2"},
        {"ImageType": ["DERIVED", "SECONDARY"]},
        {"ImageType": ["DERIVED", "SECONDARY", "DOSE_INFO"], "Modality": "OT"},
    ],
)
def test_summary_screenshot_in_a_study_is_skipped(tmp_path, caplog, tags):
    write_series(tmp_path, VOLUME, SeriesInstanceUID="1.2")
    pixels = np.stack([picture()] * 3, -1) if "photometric" in tags else picture()
    write_dicom(tmp_path / "summary", pixels, "CT", **{"SeriesInstanceUID": "1.3"} | tags)
    assert find_inputs(tmp_path, "volume") == [tmp_path]
    assert f"1 of localizers or screenshots ({tmp_path / 'summary'})" in caplog.text
    assert find_inputs(tmp_path, "radiograph") == []
    assert_is_volume(tmp_path)


def test_a_series_uid_for_each_slice_is_one_scan_for_each_frame_of_reference(tmp_path):
    for number, names in enumerate(["abcdefg", "tuvwxyz"], 1):
        tags = {
            "SeriesInstanceUID": lambda index, n=number: f"{n}.{index}",
            "FrameOfReferenceUID": f"1.{number}",
        }
        write_series(tmp_path, VOLUME * number, names=names, **tags)
    for named in (tmp_path, sorted(tmp_path.iterdir())):
        assert find_inputs(named, "volume") == [tmp_path / "a", tmp_path / "t"]
    assert_is_volume(tmp_path / "c")


def test_a_cine_with_a_series_for_each_slice(tmp_path):
    tags = {
        "SeriesInstanceUID": lambda index: f"1.{index}",
        "SeriesDescription": lambda index: f"sax_b{index}",
    }
    write_stacks(tmp_path, tags | {"TriggerTime": 0}, tags | {"TriggerTime": 40})
    assert find_inputs(tmp_path, "volume") == [tmp_path]
    assert_array_equal(read_volume(tmp_path), [VOLUME, -VOLUME])


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ({}, {}, 2),
        ({"EchoTime": 9}, {"EchoTime": 80}, 1),
        ({"DiffusionBValue": 0}, {"DiffusionBValue": 800}, 1),
        ({"TriggerTime": 0}, {"TriggerTime": 40}, 1),
        ({"CardiacNumberOfImages": 2}, {"CardiacNumberOfImages": 2}, 1),
    ],
)
def test_only_repeats_count_as_acquisitions(tmp_path, first, second, count):
    write_stacks(tmp_path, first | {"AcquisitionNumber": 1}, second | {"AcquisitionNumber": 2})
    assert count_acquisitions(tmp_path) == read_volume(tmp_path).meta["acquisitions"] == count
    assert_array_equal(np.concatenate([read_volume(tmp_path, n) for n in range(count)]), [VOLUME, -VOLUME])
    assert_refused(lambda path: read_volume(path, count), tmp_path, "none has the index")


def test_acquisitions_of_different_lengths_keep_their_own_grids(tmp_path):
    write_series(tmp_path, VOLUME, AcquisitionNumber=2)
    write_series(tmp_path, -VOLUME[..., :3], origin=(0, 0, 5), names="abc", AcquisitionNumber=1)
    assert count_acquisitions(tmp_path / "a") == 2
    assert_array_equal(read_volume(tmp_path, 1)[0], VOLUME)
    short = read_volume(tmp_path, 0)
    assert_array_equal(short[0], -VOLUME[..., :3])
    assert short.affine[2, 3] == 5


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_no_library_warns_while_a_file_is_read(tmp_path, caplog):
    write_series(tmp_path, VOLUME, SeriesInstanceUID="1.02")
    caplog.clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_is_volume(*find_inputs(tmp_path, "volume"))
        assert len(series_headers(tmp_path)) == 7
        warnings.warn("ours", stacklevel=1)
    assert [str(warning.message) for warning in caught] == ["ours"]
    assert not caplog.text
