"""A prediction as a DICOM structured report.

The SDK's own writer holds one text, cites no image, and writes Latin-1, which garbles many patients' names.
"""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from highdicom import sr
from monai.deploy.core.domain.dicom_series import DICOMSeries
from monai.deploy.operators.dicom_utils import EquipmentInfo, write_common_modules
from pydicom import Dataset, uid

from afpe_monai.analysis.predictions import Predictions
from afpe_monai.bundle.folder import Bundle
from afpe_monai.version import __version__
from afpe_monai.zoo.deploy.scans import Scan
from afpe_monai.zoo.serving import RESEARCH_ONLY

FORMAT_VERSION = 1
SCHEME = "99AFPE"  # DICOM keeps designators that start with 99 for private codes.

_TITLE = sr.CodedConcept("18748-4", "LN", "Diagnostic imaging report")
_COMMENT = sr.CodedConcept("121106", "DCM", "Comment")
_SUMMARY = sr.CodedConcept("111412", "DCM", "Narrative Summary")
_ALGORITHM = sr.CodedConcept("111001", "DCM", "Algorithm Name")
_ALGORITHM_VERSION = sr.CodedConcept("111003", "DCM", "Algorithm Version")
_TRAINED_ON = sr.CodedConcept("111002", "DCM", "Algorithm Parameters")
_SOURCE = sr.CodedConcept("121112", "DCM", "Source of Measurement")
_UNFAMILIAR = sr.CodedConcept("unfamiliar", SCHEME, "Unfamiliar input")
_ANSWERS = {
    True: sr.CodedConcept("373066001", "SCT", "Yes"),
    False: sr.CodedConcept("373067005", "SCT", "No"),
}
_PROBABILITY = sr.CodedConcept("1", "UCUM", "no units")
_UNKNOWN_UNIT = sr.CodedConcept("[arb'U]", "UCUM", "arbitrary unit")
_UNITS = {"ef": sr.CodedConcept("%", "UCUM", "%"), "ml": sr.CodedConcept("mL", "UCUM", "milliliter")}

_CITATION = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
_UNCITED = "The source lacks some of its UIDs, so this report cannot refer to its images."
_MAX_MEANING = 64


def build_report(bundle: Bundle, predictions: Predictions, warnings: Sequence[str], scan: Scan) -> Dataset:
    """An Enhanced SR with the `predictions` of one `scan`, for its patient and study."""
    task, values, headers = predictions.task, predictions.predicted[0], scan.headers
    citable = all(header.get(keyword) for header in headers for keyword in _CITATION)
    images = list({header.SOPInstanceUID: header for header in headers}.values()) if citable else []
    texts = [
        *((_COMMENT, text) for text in [RESEARCH_ONLY, *warnings] + [_UNCITED] * (not citable)),
        (_ALGORITHM, bundle.name),
        (_ALGORITHM_VERSION, bundle.metadata["version"]),
        (_TRAINED_ON, f"Trained on {bundle.trained_on or 'unstated data'}"),
        (_SUMMARY, predictions.describe(0)),
    ]
    root = sr.ContainerContentItem(_TITLE, is_content_continuous=False)
    content: list[Any] = [
        # A report travels, and a path means nothing elsewhere.
        *(
            sr.TextContentItem(name, text.replace(scan.case.id, "The scan"), "CONTAINS")
            for name, text in texts
        ),
        *(
            _number(name, value, task.gives_probabilities)
            for name, value in zip(task.outputs, values.tolist(), strict=True)
            if not math.isnan(value)
        ),
        *(
            sr.ImageContentItem(
                _SOURCE, image.SOPClassUID, image.SOPInstanceUID, relationship_type="CONTAINS"
            )
            for image in images
        ),
    ]
    if predictions.unfamiliar is not None and not predictions.withheld[0]:
        answer = _ANSWERS[bool(predictions.unfamiliar[0])]
        content.insert(len(texts), sr.CodeContentItem(_UNFAMILIAR, answer, "CONTAINS"))
    root.ContentSequence = sr.ContentSequence(content)
    report = _empty_report(headers[0])
    report.update(root)
    report.SeriesDescription = series_description(bundle)
    if images:
        report.CurrentRequestedProcedureEvidenceSequence = [_evidence(images)]
    return report


def series_description(bundle: Bundle) -> str:
    return f"{'SYNTHETIC. ' * bundle.synthetic}{RESEARCH_ONLY}"


def coded_name(name: str) -> sr.CodedConcept:
    name = re.sub(r"[\\\x00-\x1f]", " ", name)  # In DICOM, a backslash separates values.
    return sr.CodedConcept(name, SCHEME, name.encode()[:_MAX_MEANING].decode(errors="ignore"))


def _empty_report(source: Dataset) -> Dataset:
    source = copy.deepcopy(source)
    source.StudyInstanceUID = source.get("StudyInstanceUID") or uid.generate_uid()
    series = DICOMSeries(source.get("SeriesInstanceUID"))
    series.add_sop_instance(source)
    equipment = EquipmentInfo("afpe-monai", "MONAI Deploy app", software_version_number=__version__)
    report = write_common_modules(series, True, "SR", uid.EnhancedSRStorage, equipment_info=equipment)
    del report.AcquisitionDateTime, report.BodyPartExamined, report.RequestedProcedureID  # No part of an SR.
    report.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    report.update(
        _item(
            SpecificCharacterSet="ISO_IR 192",
            CompletionFlag="COMPLETE",
            VerificationFlag="UNVERIFIED",
            ReferencedPerformedProcedureStepSequence=[],
            PerformedProcedureCodeSequence=[],
            CodingSchemeIdentificationSequence=[
                _item(CodingSchemeDesignator=SCHEME, CodingSchemeVersion=str(FORMAT_VERSION))
            ],
        )
    )
    return report


def _number(name: str, value: float, is_probability: bool) -> Dataset:
    unit = _PROBABILITY if is_probability else _UNITS.get(name.lower().rpartition("_")[2], _UNKNOWN_UNIT)
    return sr.NumContentItem(coded_name(name), value, unit, relationship_type="CONTAINS")


def _evidence(images: Sequence[Dataset]) -> Dataset:
    instances = defaultdict(list)
    for image in images:
        instances[image.SeriesInstanceUID].append(
            _item(ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID)
        )
    series = [_item(SeriesInstanceUID=name, ReferencedSOPSequence=own) for name, own in instances.items()]
    return _item(StudyInstanceUID=images[0].StudyInstanceUID, ReferencedSeriesSequence=series)


def _item(**elements: Any) -> Dataset:
    item = Dataset()
    for keyword, value in elements.items():
        setattr(item, keyword, value)
    return item
