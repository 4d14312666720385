"""The application: DICOM scans in, structured reports or segmentations out."""

import logging
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Operator, RuntimeEnv
from pydicom import Dataset

from afpe_monai.analysis.label_maps import Readout
from afpe_monai.data.readers import dicom
from afpe_monai.errors import InputError, list_problems
from afpe_monai.files import atomic_path
from afpe_monai.workflow.predictor import Predictor
from afpe_monai.zoo.deploy.dicom import DicomScan, build_report, build_segmentations, find_scans
from afpe_monai.zoo.serving import predict_with_warnings

logger = logging.getLogger(__name__)


class BundleOperator(Operator):
    """Writes the results of one scan at each call. One that fails goes to `problems`, and stops no other."""

    def __init__(
        self, app: Application, predictor: Predictor, scans: Sequence[DicomScan], output: Path
    ) -> None:
        self._predictor, self._scans, self._output = predictor, iter(scans), output
        self.problems: list[str] = []
        super().__init__(app, CountCondition(app, len(scans)), name="bundle")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        scan = next(self._scans)
        try:
            for result in self._results(scan):
                with atomic_path(path := self._output / f"{result.SOPInstanceUID}.dcm") as scratch:
                    result.save_as(scratch, enforce_file_format=True)
                logger.info("Wrote the %s of %s to %s.", result.Modality, scan.case.id, path)
        except InputError as error:
            self.problems.append(f"{scan.case.id}: " * (scan.case.id not in str(error)) + str(error))

    def _results(self, scan: DicomScan) -> list[Dataset]:
        """A segmentation gives a DICOM SEG. A stack with a readout gives a report too, a video that alone.

        A scan that gets no label map or number has a report that says why.
        """
        predictor, results = self._predictor, []
        is_video = not predictor.scan.has_slices and dicom.frame_count(scan.headers[0]) > 1
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) if predictor.task.is_dense and not is_video else None
            predictions, warnings = predict_with_warnings(predictor, [scan.case], folder)
            if folder and (name := predictions.facts.get("segmentation", [""])[0]):
                results = build_segmentations(predictor.bundle, folder / str(name), scan)
        if len(results) != 1 or (predictor.scan.has_slices and type(predictor.readout) is not Readout):
            results.append(build_report(predictor.bundle, predictions, warnings, scan))
        return results


def write_reports(
    bundle: str | None, source: str | None, output: str | None, modalities: Sequence[str], **settings: Any
) -> None:
    """Report on each usable scan, then raise if any was not usable. The SDK gives the default paths."""
    defaults = RuntimeEnv()
    predictor = Predictor(bundle or defaults.model, **settings)
    scans, problems = find_scans(predictor, Path(source or defaults.input), modalities)
    total = len(scans) + len(problems)
    if scans:
        app = Application([sys.executable, __name__])  # By default Holoscan would parse our command line.
        operator = BundleOperator(app, predictor, scans, Path(output or defaults.output))
        app.add_operator(operator)
        app.run()
        problems += operator.problems
    if problems:
        raise InputError(list_problems(f"{len(problems)} of {total} scans got no report:", problems))
