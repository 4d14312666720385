"""Masks that name their labels and may overlap: DICOM SEG and 3D Slicer's .seg.nrrd."""

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from afpe_monai.data.readers import find_inputs, read_mask, read_volume
from tests.data.readers.builders import picture, write_dicom, write_seg, write_slicer_segments
from tests.data.readers.checks import assert_leads_back, assert_refused

LIVER, SPLEEN, TUMOUR = np.zeros((3, 7, 5, 8), bool)
LIVER[:3, :4, 1:3] = SPLEEN[4:, 1:, 6] = TUMOUR[2:4, 2, 2] = True
APART, OVERLAPPING = np.stack([LIVER, SPLEEN], -1), np.stack([LIVER, SPLEEN, TUMOUR], -1)
NAMES = ["liver", "spleen", "tumour"]


def affine_from_slice(index):
    return np.array([[-0.5, 0, 0, 0], [0, -0.8, 0, 0], [0, 0, 2.5, 2.5 * index], [0, 0, 0, 1]])


def without_slice_distance(path):
    dataset = pydicom.dcmread(path)
    dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].pop("SpacingBetweenSlices", None)
    dataset.save_as(path)
    return path


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_seg_gets_back_the_empty_slices_between_its_segments(tmp_path, caplog, kind):
    mask = read_mask(write_seg(tmp_path / "a.dcm", APART, NAMES[:2], kind))
    expected = (LIVER + 2 * SPLEEN)[..., 1:7]
    assert_array_equal(mask, expected[None])
    assert_allclose(mask.affine, affine_from_slice(1))
    assert_leads_back(mask, expected)
    assert mask.meta["label_names"] == {1: "liver", 2: "spleen"}
    assert "a.dcm" not in caplog.text


def test_overlapping_seg_has_layers(tmp_path):
    mask = read_mask(write_seg(tmp_path / "a.dcm", OVERLAPPING, NAMES))
    assert_array_equal(mask, np.stack([LIVER + 2 * SPLEEN, 3 * TUMOUR])[..., 1:7])
    assert mask.meta["label_names"] == dict(enumerate(NAMES, 1))


def test_seg_of_one_slice(tmp_path):
    mask = read_mask(write_seg(tmp_path / "a.dcm", SPLEEN[..., None], ["spleen"]))
    assert_array_equal(mask[0], SPLEEN[..., 6:7])
    assert_allclose(mask.affine, affine_from_slice(6))


def test_seg_of_two_distant_slices_is_not_made_thick(tmp_path, caplog):
    path = write_seg(tmp_path / "a.dcm", np.stack([TUMOUR, SPLEEN], -1), ["tumour", "spleen"])
    mask = read_mask(without_slice_distance(path))
    assert_array_equal(mask[0], (TUMOUR + 2 * SPLEEN)[..., 2:7])
    assert_allclose(mask.affine, affine_from_slice(2))
    assert "its thickness (2.5 mm) is used" in caplog.text


def test_seg_of_overlapping_slices_follows_their_positions(tmp_path):
    path = without_slice_distance(write_seg(tmp_path / "a.dcm", APART, NAMES[:2], SliceThickness=4))
    assert_allclose(read_mask(path).affine, affine_from_slice(1))


def test_sagittal_seg_lies_where_its_scan_does(tmp_path):
    stored = APART.transpose(1, 2, 0, 3)[:, ::-1]
    axes = [[0, 1, 0], [0, 0, -1], [1, 0, 0]]
    geometry = {"spacing": (0.8, 2.5, 0.5), "axes": axes, "origin": (0, 0, 17.5), "SliceThickness": 0.5}
    mask = read_mask(write_seg(tmp_path / "a.dcm", stored, NAMES[:2], **geometry))
    assert_array_equal(mask[0], LIVER + 2 * SPLEEN)
    assert_allclose(mask.affine, affine_from_slice(0), atol=1e-6)


def test_fractions_count_from_one_half(tmp_path, caplog):
    path = write_seg(tmp_path / "a.dcm", np.where(LIVER, 0.6, 0.4)[..., None], ["liver"], "FRACTIONAL")
    assert_array_equal(read_mask(path)[0], LIVER)
    assert "one half or more" in caplog.text


def test_slicer_segments_keep_their_values(tmp_path):
    path = write_slicer_segments(
        tmp_path / "a.seg.nrrd", LIVER + 5 * SPLEEN, [("lever", 0, 1), ("rätt", 0, 5)]
    )
    mask = read_mask(path)
    assert_array_equal(mask, (LIVER + 5 * SPLEEN)[None])
    assert_allclose(mask.affine, affine_from_slice(0))
    assert mask.meta["label_names"] == {1: "lever", 5: "rätt"}


@pytest.mark.parametrize(
    ("layers", "segments"),
    [
        (np.stack([LIVER + 2 * SPLEEN, TUMOUR], -1), [("liver", 0, 1), ("tumour", 1, 1), ("spleen", 0, 2)]),
        (OVERLAPPING, [(name,) for name in NAMES]),
    ],
    ids=["shared layers", "a layer each"],
)
def test_slicer_layers_get_labels_of_their_own(tmp_path, layers, segments):
    mask = read_mask(write_slicer_segments(tmp_path / "a.seg.nrrd", layers, segments))
    assert_array_equal(mask, np.stack([LIVER + 2 * SPLEEN, 3 * TUMOUR]))
    assert mask.meta["label_names"] == dict(enumerate(NAMES, 1))


def test_layers_that_do_not_overlap_are_one_channel(tmp_path):
    path = write_slicer_segments(tmp_path / "a.seg.nrrd", APART, [("liver", 0, 1), ("spleen", 1, 1)])
    assert_array_equal(read_mask(path), (LIVER + 2 * SPLEEN)[None])


def test_a_segmentation_is_found_as_a_mask_and_is_no_scan(tmp_path, caplog):
    paths = [
        write_seg(tmp_path / "a.dcm", APART, NAMES[:2]),
        write_slicer_segments(tmp_path / "b.seg.nrrd", LIVER, [("liver", 0, 1)]),
    ]
    assert find_inputs(tmp_path, "mask") == paths
    assert find_inputs(tmp_path, "volume") == []
    assert "2 of segmentations" in caplog.text
    for path in paths:
        assert_refused(read_volume, path, "a segmentation, not a scan")


def test_contours_are_refused_with_a_way_to_convert_them(tmp_path):
    tags = {"SOPClassUID": pydicom.uid.RTStructureSetStorage, "Rows": None, "PixelData": None}
    assert_refused(
        read_mask, write_dicom(tmp_path / "a", picture(), "RTSTRUCT", **tags), "RTSTRUCT.*plastimatch"
    )
