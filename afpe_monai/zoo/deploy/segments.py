"""A predicted label map as DICOM SEG, whose frames refer to the images that they were found in."""

import copy
from collections import defaultdict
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
from afpe_monai.zoo.serving import segment_numbers

SERIES_NUMBER = 900
# They must be present, but may be empty. Anonymisers often delete them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber"),
)


def build_segmentations(bundle: Bundle, label_map: Path, scan: Scan) -> list[Dataset]:
    """One for a scan, or one for each time of a cine stack. Segment n is the bundle's n-th structure."""
    numbers = segment_numbers(bundle.task)
    if label_map.suffix == ".png":
        with Image.open(label_map) as picture:
            return [
                _build(bundle, scan, scan.headers, numbers[np.asarray(picture)][None], uid.generate_uid())
            ]

    volume, path = nibabel.Nifti1Image.from_filename(label_map), Path(str(scan.case.scan))
    times = numbers[np.asarray(volume.dataobj)].reshape(*volume.shape[:3], -1).T
    stacks = split_channels(by_position([s for each in scan.headers for s in slices_of(path, each)]), path)
    to_index, series, results = np.linalg.inv(LPS_TO_RAS @ volume.affine), uid.generate_uid(), []
    for planes, stack in zip(times, stacks, strict=False):
        for parts in _citable_together(stack):
            # A series with two slice steps was segmented on an even grid.
            nearest = apply_affine(to_index, [part.position for part in parts])[:, 2].round().astype(int)
            images = list({id(part.header): part.header for part in parts}.values())
            for image in images:  # A SEG must state it.
                image.SliceThickness = image.get("SliceThickness") or f"{volume.header.get_zooms()[2]:.6g}"
            places = _places(parts)
            results.append(_build(bundle, scan, images, planes[nearest], series, len(results) + 1, places))
            if places:
                _cite_only(results[-1], {part.frame + 1 for part in parts})
    return results


def _citable_together(stack: Sequence[Slice]) -> list[list[Slice]]:
    """highdicom's SEG refers to the single frames of one series, or to one multi-frame file."""
    groups = defaultdict(list)
    for part in sorted(stack, key=lambda part: part.frame):
        keyword = "SOPInstanceUID" if dicom.frame_count(part.header) > 1 else "SeriesInstanceUID"
        groups[part.header.get(keyword)].append(part)
    return list(groups.values())


def _cite_only(segmentation: Dataset, frames: set[int]) -> None:
    """highdicom cites every source frame at a plane's position, which in a cine is one for each time."""
    for group in segmentation.PerFrameFunctionalGroupsSequence:
        for derivation in group.get("DerivationImageSequence", ()):
            cited = derivation.SourceImageSequence
            derivation.SourceImageSequence = [item for item in cited if item.ReferencedFrameNumber in frames]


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
