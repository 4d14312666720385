"""Choosing the DICOM scans to report on, and making sure whose they are."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset

from afpe_monai.data.cases import Case
from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.formats import looks_like_dicom
from afpe_monai.data.readers.guards import reading
from afpe_monai.data.readers.series import series_headers
from afpe_monai.data.scans import ScanType
from afpe_monai.errors import InputError
from afpe_monai.workflow.predictor import Predictor

logger = logging.getLogger(__name__)

_DICOM_MODALITIES = {"X-RAY": ["CR", "DX"], "MRI": ["MR"]}
ANY = "ANY"
_IDENTITY = ("PatientID", "PatientName", "StudyInstanceUID")


@dataclass(frozen=True, eq=False)
class DicomScan:
    """A series of slices, a radiograph or a cine, with the header of each file that it is read from."""

    case: Case
    headers: list[Dataset]


def find_scans(
    predictor: Predictor, source: Path, modalities: Sequence[str] = ()
) -> tuple[list[DicomScan], list[str]]:
    """The scans in `source` that the bundle is meant for, and what is wrong with those that cannot be used.

    Args:
        modalities: The DICOM modalities to accept. By default those of the bundle's metadata.
    """
    if predictor.scan.is_label_map:
        raise InputError(
            f"{predictor.bundle.name} reads label maps, not DICOM scans. Use afpe-monai predict."
        )
    if not source.exists():
        raise InputError(f"{source}: no such file or folder.")
    modalities = modalities or _modalities_of(predictor)
    scans, problems = [], []
    for case in predictor.find_cases([source.absolute()]):
        path = case.scan
        if not (isinstance(path, Path) and (path.is_dir() or looks_like_dicom(path))):
            logger.warning("Skipping %s: it is not DICOM.", case.id)
            continue
        try:
            headers = _read_headers(path, predictor.scan)
        except InputError as error:
            problems.append(str(error))
            continue
        if (modality := dicom.modality(headers[0]) or "OT") in modalities or ANY in modalities:
            scans.append(DicomScan(case, headers))
        else:
            logger.warning("Skipping %s. To predict it too, add %s to --modalities.", path, modality)
    if not scans and not problems:
        raise InputError(
            f"Found no DICOM {predictor.kind} of modality {' or '.join(modalities)} in {source}."
        )
    split = _split_series(scans) if predictor.scan.has_slices else []
    problems += [f"{scan.case.id}: its series is also in another folder. Keep it in one." for scan in split]
    return [scan for scan in scans if scan not in split], problems


def _modalities_of(predictor: Predictor) -> list[str]:
    stated = predictor.bundle.metadata["network_data_format"]["inputs"]["image"]["modality"].upper()
    return _DICOM_MODALITIES.get(stated, [stated])


def _read_headers(path: Path, scan: ScanType) -> list[Dataset]:
    with reading(path):
        headers = list(series_headers(path).values()) if scan.has_slices else [dicom.read_header(path)]
        if scan.files != "image":  # which may be still or moving
            dicom.require_kind(headers[0], scan.files)
        for keyword in _IDENTITY:
            if len({str(header.get(keyword) or "") for header in headers}) > 1:
                raise InputError(f"its slices differ in {keyword}. Give each series a folder of its own.")
    return headers


def _split_series(scans: Sequence[DicomScan]) -> list[DicomScan]:
    """The stacks of slices that share their series with another. Each may be only part of a volume."""
    stacks = [scan for scan in scans if dicom.frame_count(scan.headers[0]) == 1]
    series = {scan: scan.headers[0].get("SeriesInstanceUID") for scan in stacks}
    counts = Counter(series.values())
    return [scan for scan, uid in series.items() if uid and counts[uid] > 1]
