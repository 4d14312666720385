"""A predicted label map as DICOM SEG, whose frames refer to the images that they were found in."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import highdicom
import nibabel
import numpy as np
from highdicom import seg
from nibabel.affines import apply_affine
from PIL import Image
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes

from afpe_monai.bundle.folder import Bundle
from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.channels import split_channels
from afpe_monai.data.readers.slices import Slice, by_position, slices_of
from afpe_monai.data.readers.stored import LPS_TO_RAS
from afpe_monai.errors import InputError
from afpe_monai.version import __version__
from afpe_monai.zoo.deploy.report import coded_name, series_description
from afpe_monai.zoo.deploy.scans import Scan

SERIES_NUMBER = 900
# They must be present, but may be empty. Anonymisers often delete them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber"),
)


def build_segmentations(bundle: Bundle, label_map: Path, scan: Scan) -> list[Dataset]:
    """One for a scan, or one for each time of a cine stack. Segment n is the bundle's n-th structure."""
    values = [0, *bundle.task.options["values"]]
    numbers = np.zeros(max(values) + 1, np.uint8)
    numbers[values] = range(len(values))
    if label_map.suffix == ".png":
        with Image.open(label_map) as picture:
            return [
                _build(bundle, scan, scan.headers, numbers[np.asarray(picture)][None], uid.generate_uid())
            ]

    volume, path = nibabel.Nifti1Image.from_filename(label_map), Path(str(scan.case.scan))
    times = numbers[np.asarray(volume.dataobj)].reshape(*volume.shape[:3], -1).T
    stacks = split_channels(by_position([s for each in scan.headers for s in slices_of(path, each)]), path)
    to_index, series, results = np.linalg.inv(LPS_TO_RAS @ volume.affine), uid.generate_uid(), []
    for number, (planes, stack) in enumerate(zip(times, stacks, strict=False), start=1):
        stack = sorted(stack, key=lambda part: part.frame)
        # A series with two slice steps was segmented on an even grid.
        nearest = apply_affine(to_index, [part.position for part in stack])[:, 2].round().astype(int)
        images = list({id(part.header): part.header for part in stack}.values())
        for image in images:  # A SEG must state it.
            image.SliceThickness = image.get("SliceThickness") or f"{volume.header.get_zooms()[2]:.6g}"
        results.append(_build(bundle, scan, images, planes[nearest], series, number, _places(stack)))
    return results


def _places(stack: Sequence[Slice]) -> list[Any] | None:
    """Needed only for some of the frames of one file."""
    if dicom.frame_count(stack[0].header) in (1, len(stack)):
        return None
    return [highdicom.PlanePositionSequence("PATIENT", part.position.tolist()) for part in stack]


def _build(
    bundle: Bundle,
    scan: Scan,
    images: Sequence[Dataset],
    planes: np.ndarray,
    series: str,
    number: int = 1,
    places: list[Any] | None = None,
) -> Dataset:
    sources = list(map(copy.deepcopy, images))
    for source in sources:
        for keyword in _MAY_BE_EMPTY:
            source.setdefault(keyword, None)
    try:
        return seg.Segmentation(
            sources,
            planes,
            seg.SegmentationTypeValues.BINARY,
            _describe_segments(bundle),
            series_instance_uid=series,
            series_number=SERIES_NUMBER,
            sop_instance_uid=uid.generate_uid(),
            instance_number=number,
            manufacturer="afpe-monai",
            manufacturer_model_name="MONAI Deploy app",
            software_versions=__version__,
            device_serial_number="0",
            series_description=series_description(bundle),
            specific_character_set="ISO_IR 192",
            plane_positions=places,
            omit_empty_frames=False,
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{scan.case.id}: a DICOM SEG cannot refer to these images: {error}") from error


def _describe_segments(bundle: Bundle) -> list[seg.SegmentDescription]:
    algorithm = highdicom.AlgorithmIdentificationSequence(
        bundle.name, codes.DCM.ArtificialIntelligence, bundle.metadata["version"]
    )
    return [
        seg.SegmentDescription(number, name.meaning, codes.SCT.Tissue, name, "AUTOMATIC", algorithm)
        for number, name in enumerate(map(coded_name, bundle.task.outputs), start=1)
    ]
