"""One bundle as a MONAI Label model."""

import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import SimpleITK
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType

from afpe_monai.analysis.bootstrap import finite_or_none
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.bundle.settings import check_value
from afpe_monai.data.cases import Case
from afpe_monai.errors import InputError
from afpe_monai.workflow.results import SYNTHETIC_WARNING
from afpe_monai.zoo.predictor import Predictor
from afpe_monai.zoo.serving import RESEARCH_ONLY, predict_with_warnings

FORMAT_VERSION = 1


class BundleTask(InferTask):
    """MONAI Label's own `BundleInferTask` lowercases class names, and takes one sample for each file."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        bundle = predictor.bundle
        caveats = [RESEARCH_ONLY] + [SYNTHETIC_WARNING] * bundle.synthetic
        task = predictor.task
        values = dict(zip(task.outputs, task.options["values"], strict=True)) if task.is_dense else None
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
            file = _hand_over(Path(folder, str(predictions.facts["segmentation"][0])), request)
        more = {"label_names": self.labels, "note": predictions.facts.get("note", [""])[0]}
        return file, self._answer(cases, predictions, warnings) | more

    def _answer(self, cases: list[Case], predictions: Predictions, warnings: list[str]) -> dict[str, Any]:
        bundle, task = self.predictor.bundle, self.predictor.task
        scores = [
            dict(zip(predictions.task.outputs, map(finite_or_none, row), strict=True))
            for row in predictions.predicted.tolist()
        ]
        reasons = predictions.unfamiliar
        flags = [None if reasons is None else bool(reasons[row]) for row in range(len(cases))]
        answer = {
            "format_version": FORMAT_VERSION,
            "bundle": bundle.name,
            "version": bundle.metadata["version"],
            "task": task.kind,
            "notice": RESEARCH_ONLY,
            "synthetic": predictions.synthetic,
            "warnings": warnings,
            "cases": [
                {"mask_label": case.label, "scores": named, "unfamiliar": flag} | _decisions(predictions, row)
                for row, (case, named, flag) in enumerate(zip(cases, scores, flags, strict=True))
            ],
        }
        # The layout of MONAI Label's own classifiers, which has room for one case.
        if len(cases) == 1 and not task.is_dense:
            answer["prediction"] = [
                {"idx": index, "label": name, "score": score}
                for index, (name, score) in enumerate(scores[0].items())
            ]
        return answer

    def _cases(self, request: Mapping[str, Any]) -> list[Case]:
        # For an unknown id MONAI Label passes on "", which as a path is the server's working folder.
        if not request["image"]:
            raise InputError("There is no such image or session. Upload a file, or name one of the studies.")
        for name in ("labels", "spacing"):
            check_value(name, request.get(name))
        image, mask, labels = Path(str(request["image"])), request.get("label"), request.get("labels")
        cases = self.predictor.find_cases(
            [image], Path(str(mask)) if mask else None, [labels] if isinstance(labels, int) else labels
        )
        scans = {case.id if case.label is None else case.scan for case in cases}
        if len(scans) > 1:
            raise InputError(f"{image} holds several scans. Send one scan with each request.")
        channels = tuple(request.get("channels") or ())
        return [replace(case, spacing=request.get("spacing"), channels=channels) for case in cases]


def _decisions(predictions: Predictions, row: int) -> dict[str, Any]:
    """What the bundle's thresholds, or its margins, make of a case."""
    if "low" not in predictions.extras:
        return {"positive": decided} if (decided := predictions.decided(row)) else {}
    ends = zip(
        predictions.task.outputs, predictions.extras["low"][row], predictions.extras["high"][row], strict=True
    )
    return {"intervals": {name: [finite_or_none(low), finite_or_none(high)] for name, low, high in ends}}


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
