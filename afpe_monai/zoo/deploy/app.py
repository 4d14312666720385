"""The application: DICOM scans in, structured reports or segmentations out."""

import logging
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Operator, OperatorSpec, RuntimeEnv
from pydicom import Dataset

from afpe_monai.data.readers import dicom
from afpe_monai.errors import InputError, list_problems
from afpe_monai.files import atomic_path
from afpe_monai.zoo.deploy.report import build_report
from afpe_monai.zoo.deploy.scans import Scan, find_scans
from afpe_monai.zoo.deploy.segments import build_segmentations
from afpe_monai.zoo.predictor import Predictor
from afpe_monai.zoo.serving import predict_with_warnings

logger = logging.getLogger(__name__)


class ScanSource(Operator):
    """Emits each scan once."""

    def __init__(self, app: Application, scans: Sequence[Scan]) -> None:
        self._scans = iter(scans)
        super().__init__(app, CountCondition(app, len(scans)), name="scans")

    def setup(self, spec: OperatorSpec) -> None:
        spec.output("scan")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        op_output.emit(next(self._scans), "scan")


class BundleReporter(Operator):
    """Turns a scan into results. A scan that cannot be read goes to `problems`, and stops no other."""

    def __init__(self, app: Application, predictor: Predictor, problems: list[str]) -> None:
        self._predictor = predictor
        self._problems = problems
        super().__init__(app, name="bundle")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("scan")
        spec.output("results")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        scan = op_input.receive("scan")
        try:
            op_output.emit((scan, self._results(scan)), "results")
        except InputError as error:
            self._problems.append(str(error))

    def _results(self, scan: Scan) -> list[Dataset]:
        """A segmentation gives a DICOM SEG. What moves gives a report too, and a video that alone.

        A scan that gets no label map or number has a report that says why.
        """
        predictor, results = self._predictor, []
        is_video = not predictor.scan.has_slices and dicom.frame_count(scan.headers[0]) > 1
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) if predictor.task.is_dense and not is_video else None
            predictions, warnings = predict_with_warnings(predictor, [scan.case], folder)
            if folder and (name := predictions.facts.get("segmentation", [""])[0]):
                results = build_segmentations(predictor.bundle, folder / str(name), scan)
        if len(results) != 1:
            results.append(build_report(predictor.bundle, predictions, warnings, scan))
        return results


class ReportWriter(Operator):
    """Writes each result whole, under the name of its new UID."""

    def __init__(self, app: Application, folder: Path, problems: list[str]) -> None:
        self._folder = folder
        self._problems = problems
        super().__init__(app, name="writer")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("results")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        scan, results = op_input.receive("results")
        try:
            for result in results:
                with atomic_path(path := self._folder / f"{result.SOPInstanceUID}.dcm") as scratch:
                    result.save_as(scratch, enforce_file_format=True)
                logger.info("Wrote the %s of %s to %s.", result.Modality, scan.case.id, path)
        except InputError as error:
            self._problems.append(f"{scan.case.id}: {error}")


class ReportApp(Application):
    """Reports on `scans`. After a run, `problems` says which got no report, and why."""

    def __init__(self, predictor: Predictor, scans: Sequence[Scan], output: Path) -> None:
        self._predictor, self._scans, self._output = predictor, scans, output
        self.problems: list[str] = []
        super().__init__([sys.executable, __name__])  # By default Holoscan would parse our command line.

    def compose(self) -> None:
        reporter = BundleReporter(self, self._predictor, self.problems)
        self.add_flow(ScanSource(self, self._scans), reporter)
        self.add_flow(reporter, ReportWriter(self, self._output, self.problems))


def write_reports(
    bundle: str | None, source: str | None, output: str | None, modalities: Sequence[str], **settings: Any
) -> None:
    """Report on each usable scan, then raise if any was not usable. The SDK gives the default paths."""
    defaults = RuntimeEnv()
    predictor = Predictor(bundle or defaults.model, **settings)
    scans, problems = find_scans(predictor, Path(source or defaults.input), modalities)
    total = len(scans) + len(problems)
    if scans:
        app = ReportApp(predictor, scans, Path(output or defaults.output))
        app.run()
        problems += app.problems
    if problems:
        raise InputError(list_problems(f"{len(problems)} of {total} scans got no report:", problems))
