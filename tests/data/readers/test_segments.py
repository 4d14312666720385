"""Masks that name their labels and may overlap: DICOM SEG and 3D Slicer's .seg.nrrd."""

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from afpe_monai.data.readers import find_inputs, read_mask, read_volume
from tests.data.readers.builders import (
    item,
    picture,
    write_dicom,
    write_seg,
    write_series,
    write_slicer_segments,
)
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


def square(left, top, right, bottom, index):
    """The voxel coordinates of an outline that runs along the pixels' edges."""
    return [
        [x - 0.5, y - 0.5, index] for x, y in ((left, top), (right, top), (right, bottom), (left, bottom))
    ]


OBLIQUE = Rotation.from_euler("xz", [20, -10], degrees=True).as_matrix()
RING = [square(*edges, index) for index in (1, 2, 4) for edges in ((1, 1, 9, 7), (3, 2, 5, 5))]


def write_contours(path, regions, axes):
    """`regions` gives each name's outlines, in the voxels of `write_series`."""

    def contour(points):
        data = (np.multiply(points, [0.5, 0.8, 2.5]) @ axes).round(4).ravel().tolist()
        return item(ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points), ContourData=data)

    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID="1.2")])
    tags = {
        "SOPClassUID": pydicom.uid.RTStructureSetStorage,
        "ReferencedFrameOfReferenceSequence": [item(RTReferencedStudySequence=[study])],
        "StructureSetROISequence": [item(ROINumber=n, ROIName=name) for n, name in enumerate(regions, 1)],
        "ROIContourSequence": [
            item(ReferencedROINumber=number, ContourSequence=list(map(contour, outlines)))
            for number, outlines in enumerate(regions.values(), 1)
        ],
    }
    return write_dicom(path, picture(), "RTSTRUCT", Rows=None, PixelData=None, **tags)


@pytest.mark.parametrize(("folder", "axes"), [("ct", np.eye(3)), ("rt", OBLIQUE)])
def test_contours_with_holes_are_filled_on_their_series(tmp_path, folder, axes):
    scan = write_series(tmp_path / "ct", np.zeros((10, 8, 6), np.int16), axes=axes, SeriesInstanceUID="1.2")
    path = write_contours(tmp_path / folder / "rs", {"wall": RING, "spot": [square(0, 0, 2, 3, 2)]}, axes)
    expected = np.zeros((2, 10, 8, 6))
    expected[0, 1:9, 1:7, [1, 2, 4]], expected[0, 3:5, 2:5], expected[1, :2, :3, 2] = 1, 0, 2
    mask = read_mask(path)
    assert_array_equal(mask, expected)
    assert_allclose(mask.affine, read_volume(scan).affine)
    assert mask.meta["label_names"] == {1: "wall", 2: "spot"}
    assert path in find_inputs(tmp_path, "mask")
    assert_refused(read_volume, path, "a segmentation, not a scan")


@pytest.mark.parametrize("axes", [np.eye(3), OBLIQUE])
def test_contours_without_their_series_keep_their_volume_and_place(tmp_path, axes):
    outlines = [np.multiply(outline, [10, 10, 1]) for outline in RING]
    mask = read_mask(write_contours(tmp_path / "rt" / "rs", {"wall": outlines}, axes))
    voxels, affine = np.argwhere(mask.numpy()[0]), mask.affine.numpy()
    assert len(voxels) * abs(np.linalg.det(affine)) == pytest.approx(
        3 * (48 - 6) * 100 * 0.5 * 0.8 * 2.5, 0.005
    )
    centre = [*(48 * np.array([45, 35]) - 6 * np.array([35, 30])) / 42, 7 / 3]
    expected = np.multiply(centre, [0.5, 0.8, 2.5]) @ axes * [-1, -1, 1]
    assert_allclose(affine[:3] @ [*voxels.mean(axis=0), 1], expected, atol=0.1)


def test_contours_between_the_slices_are_refused(tmp_path):
    write_series(tmp_path, np.zeros((10, 8, 6), np.int16), SeriesInstanceUID="1.2")
    path = write_contours(tmp_path / "rs", {"wall": [square(1, 1, 4, 4, 2.5)]}, np.eye(3))
    assert_refused(read_mask, path, "lies on none of the slices")
