"""One bundle as a MONAI Label model."""

import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from PIL import Image

from afpe_monai.analysis.bootstrap import finite_or_none
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.bundle.settings import check_value
from afpe_monai.data.cases import Case
from afpe_monai.errors import InputError
from afpe_monai.workflow.caveats import SYNTHETIC_WARNING
from afpe_monai.workflow.predictor import Predictor
from afpe_monai.zoo.serving import RESEARCH_ONLY, predict_with_warnings, segment_numbers

FORMAT_VERSION = 1


class BundleTask(InferTask):
    """MONAI Label's own `BundleInferTask` lowercases class names, and takes one sample for each file."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        bundle = predictor.bundle
        caveats = [RESEARCH_ONLY] + [SYNTHETIC_WARNING] * bundle.synthetic
        task = predictor.task
        values = {name: number for number, name in enumerate(task.outputs, 1)} if task.is_dense else None
        super().__init__(
            type=InferType.SEGMENTATION if values else InferType.CLASSIFICATION,
            labels=values or list(task.outputs),
            dimension=len(predictor.scan.axes),
            description=" ".join([f"{bundle.metadata['task']}.", *caveats]),
        )

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
        cases = self._cases(request)
        if not self.predictor.task.is_dense:
            return None, self._answer(cases, *predict_with_warnings(self.predictor, cases))
        with tempfile.TemporaryDirectory() as folder:
            predictions, warnings = predict_with_warnings(self.predictor, cases, Path(folder))
            if not (name := predictions.facts.get("segmentation", [""])[0]):
                raise InputError(predictions.notes[0])  # A viewer shows an error, but no note.
            label_map = Path(folder, str(name))
            _renumber(label_map, segment_numbers(self.predictor.task))
            file = _hand_over(label_map, request)
        return file, self._answer(cases, predictions, warnings) | {"label_names": self.labels}

    def _answer(self, cases: list[Case], predictions: Predictions, warnings: list[str]) -> dict[str, Any]:
        bundle, task = self.predictor.bundle, self.predictor.task
        scores = [
            dict(zip(predictions.task.outputs, map(finite_or_none, row), strict=True))
            for row in predictions.predicted.tolist()
        ]
        answer = {
            "format_version": FORMAT_VERSION,
            "bundle": bundle.name,
            "version": bundle.metadata["version"],
            "task": task.kind,
            "notice": RESEARCH_ONLY,
            "synthetic": predictions.synthetic,
            "warnings": warnings,
            "note": predictions.notes[0] if len(cases) == 1 else "",
            "cases": [
                {"mask_label": case.label, "scores": scores[row]} | _verdicts(predictions, row)
                for row, case in enumerate(cases)
            ],
        }
        # The layout of MONAI Label's own classifiers, which has room for one case.
        if len(cases) == 1 and not task.is_dense and not predictions.withheld[0]:
            answer["prediction"] = [
                {"idx": index, "label": name, "score": score}
                for index, (name, score) in enumerate(scores[0].items())
            ]
        return answer

    def _cases(self, request: Mapping[str, Any]) -> list[Case]:
        for name in ("labels", "spacing"):
            check_value(name, request.get(name))
        image, mask, labels = request["image"], request["label"], request.get("labels")
        cases = self.predictor.find_cases([image], mask, [labels] if isinstance(labels, int) else labels)
        scans = {case.id if case.label is None else case.scan for case in cases}
        if len(scans) > 1:
            raise InputError(f"{image} holds several scans. Send one scan with each request.")
        channels = tuple(request["channels"])
        return [replace(case, spacing=request.get("spacing"), channels=channels) for case in cases]


def _verdicts(predictions: Predictions, row: int) -> dict[str, Any]:
    """A case's note, and what the bundle's out-of-distribution check, thresholds and intervals make of it."""
    verdicts: dict[str, Any] = {"note": predictions.notes[row], "unfamiliar": None}
    if predictions.withheld[row]:
        return verdicts
    if predictions.unfamiliar is not None:
        verdicts["unfamiliar"] = bool(predictions.unfamiliar[row])
    if decided := predictions.decided(row):
        verdicts["positive"] = decided
    if "low" in predictions.extras:
        verdicts["intervals"] = {
            name: [finite_or_none(predictions.extras[end][row, column]) for end in ("low", "high")]
            for column, name in enumerate(predictions.task.outputs)
        }
    return verdicts


def _renumber(label_map: Path, numbers: np.ndarray) -> None:
    """Slicer names segments by their position, whatever their values."""
    if label_map.suffix == ".png":
        with Image.open(label_map) as image:
            labels = numbers[np.asarray(image)]
        Image.fromarray(labels).save(label_map)
    else:
        volume = nibabel.Nifti1Image.from_filename(label_map)
        nibabel.Nifti1Image(numbers[np.asarray(volume.dataobj)], None, volume.header).to_filename(label_map)


def _hand_over(label_map: Path, request: Mapping[str, Any]) -> str:
    """Move it to where MONAI Label deletes it once it is sent. Slicer and OHIF ask for NRRD."""
    stem = Path(tempfile.gettempdir(), uuid.uuid4().hex)
    if request.get("result_extension") != ".nrrd":
        return str(label_map.rename(stem.with_suffix(".png" if label_map.suffix == ".png" else ".nii.gz")))
    labels, file = SimpleITK.ReadImage(label_map), stem.with_suffix(".nrrd")
    if request.get("result_dtype") == "uint16":
        labels = SimpleITK.Cast(labels, SimpleITK.sitkUInt16)
    SimpleITK.WriteImage(labels, file, bool(request.get("result_compress")))
    return str(file)
