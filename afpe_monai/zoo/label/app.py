"""The app that MONAI Label loads, and its server."""

import json
import shlex
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK
from fastapi.responses import JSONResponse
from monailabel.app import app as server
from monailabel.config import settings
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.utils.app import app_instance
from monailabel.main import Main
from PIL import Image

from afpe_monai.analysis.bootstrap import finite_or_none
from afpe_monai.analysis.cautions import SYNTHETIC_WARNING
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.bundle.settings import check_as, check_value
from afpe_monai.data.cases import Case
from afpe_monai.data.readers.dicom.series import files_behind
from afpe_monai.data.readers.formats import SUFFIXES, looks_like_dicom
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.files import cache_root, write_text
from afpe_monai.terminal import quiet_libraries
from afpe_monai.version import __version__
from afpe_monai.workflow.predictor import Predictor
from afpe_monai.zoo.label import access
from afpe_monai.zoo.serving import RESEARCH_ONLY, predict_with_warnings, segment_numbers

FORMAT_VERSION = 1


class BundleTask(InferTask):
    """MONAI Label's own `BundleInferTask` lowercases class names, and takes one sample for each file."""

    def __init__(self, predictor: Predictor) -> None:
        predictor.require_one_scan("MONAI Label")
        self.predictor = predictor
        bundle = predictor.bundle
        caveats = [RESEARCH_ONLY] + [SYNTHETIC_WARNING] * bundle.synthetic
        task = predictor.task
        values = {name: number for number, name in enumerate(task.channels[1:], 1)} if task.is_dense else None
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
        image, mask, labels = request["image"], request["label"], request.get("labels")
        check_value("spacing", request.get("spacing"))
        if labels is not None:
            check_as("counts", labels=labels)
        cases = self.predictor.find_cases([image], mask, [labels] if isinstance(labels, int) else labels)
        scans = {case.id if case.label is None else case.scan for case in cases}
        if len(scans) > 1:
            raise InputError(f"{image} holds several scans. Send one scan with each request.")
        # The reader looks for a cine's other parts in the folders beside it, which are not this request's.
        folder = (image if image.is_dir() else image.parent).absolute()
        for scan in (
            case.scan for case in cases if isinstance(case.scan, Path) and looks_like_dicom(case.scan)
        ):
            if not all(file.is_relative_to(folder) for file in files_behind(scan)):
                raise InputError(f"{image.name} is a part of a cine. Send all of its files as one session.")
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


server.add_middleware(access.Guard)


class App(MONAILabelApp):
    """Serves `conf["bundles"]`, names or folders separated by spaces.

    `conf` may also hold a `device`, and the `origins` of web pages that may use the server.
    """

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        named = [conf.get("origins", ""), *map(str, settings.MONAI_LABEL_CORS_ORIGINS)]
        self.token, self.origins = access.read_token(), access.read_origins(",".join(named))
        self._tasks = _load_tasks(conf)  # First, so that a wrong bundle leaves the studies untouched.
        self._uploads = Path(_private_temp_folder().name)
        super().__init__(app_dir, studies, conf, "afpe-monai", RESEARCH_ONLY, __version__)

    def on_init_complete(self) -> None:
        quiet_libraries()  # The server has set up its own logging by now.
        super().on_init_complete()

    def init_infers(self) -> dict[str, BundleTask]:
        return self._tasks

    def init_datastore(self) -> Any:
        if self.studies.startswith(("http://", "https://")):
            return super().init_datastore()
        return access.Studies(
            self.studies,
            extensions=[f"*{suffix}" for suffix in chain(*SUFFIXES.values(), [".dcm"])],
            auto_reload=settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD,
            read_only=settings.MONAI_LABEL_DATASTORE_READ_ONLY,
        )

    def _load_sessions(self, load: bool = False) -> access.PrivateSessions:
        return access.PrivateSessions(settings.MONAI_LABEL_SESSION_PATH, settings.MONAI_LABEL_SESSION_EXPIRY)

    def infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        """Predict one scan. A client can set any key of `request`, so none of them is taken for a path."""
        # MONAI Label keeps the upload of a failed request, and a DICOM slice is read with those beside it.
        with tempfile.TemporaryDirectory() as folder:
            image = self._take_upload(request["image"], Path(folder, "upload"))
            mask = self._take_upload(request.get("label"), Path(folder, "mask"))
            if (model := str(request.get("model"))) not in self._tasks:
                raise unknown_name("model", model, self._tasks)
            if request.get("label") and not mask:
                raise InputError("label is a file to upload with the request.")
            name, image = (None, image) if image else self._stored_image(request)
            files = {"image": image, "label": mask, "channels": self._channels(request.get("channels") or [])}
            try:
                label_map, answer = self._tasks[model](request | files)
            except InputError as error:
                raise InputError(str(error).replace(f"{folder}/", "")) from error
        answer["warnings"] = [text.replace(f"{folder}/", "") for text in answer["warnings"]]
        for part in (answer, *answer["cases"]):
            part["note"] = part["note"].replace(f"{folder}/", "")
        return {"file": label_map, "params": answer | {"image": name}}

    def _take_upload(self, path: Any, target: Path) -> Path | None:
        """Move `path` to `target`, with its suffixes, if it is an upload."""
        file = Path(str(path))
        if file.parent != self._uploads or not file.is_file():
            return None
        return file.rename(target.with_name(target.name + "".join(file.suffixes)))

    def _stored_image(self, request: dict[str, Any]) -> tuple[str, Path]:
        """The name and the path of the request's session, or else of its image among the studies."""
        stated, name = request.get("session"), str(request["image"])
        if isinstance(stated, dict) and (session := self.sessions().get_session(str(stated.get("name")))):
            return session.name, Path(session.image)
        if not (uri := self.datastore().get_image_uri(name)):
            raise InputError("There is no such image or session. Upload a file, or name one of the studies.")
        return name, Path(uri)

    def _channels(self, names: Any) -> list[Path]:
        if not isinstance(names, list):
            raise InputError('channels is a list of images of the studies, as in ["case1_t2"].')
        uris = [self.datastore().get_image_uri(str(name)) for name in names]
        for name, uri in zip(names, uris, strict=True):
            if not uri:
                raise InputError(f"The studies have no image {name!r}. Name it without its suffix.")
        return list(map(Path, uris))


@server.exception_handler(InputError)
def _refuse(request: Any, error: InputError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status_code=400)


@server.exception_handler(json.JSONDecodeError)
def _refuse_json(request: Any, error: json.JSONDecodeError) -> JSONResponse:
    return _refuse(request, InputError(f"params is not valid JSON: {error}."))


def serve(
    bundles: Sequence[str], studies: Path | None, host: str, port: int, device: str | None, origins: str = ""
) -> None:
    """Run MONAI Label's `start_server` on `bundles` until it is interrupted."""
    if not (access.is_loopback(host) or access.read_token() or settings.MONAI_LABEL_AUTH_ENABLE):
        raise InputError(
            f"--host {host} lets other computers in, so it needs a token. "
            f"Set one with: export {access.TOKEN_VARIABLE}=$(openssl rand -hex 16)"
        )
    # MONAI Label writes into an app's folder, so that cannot be the package's own.
    folder = cache_root().resolve() / "monai-label"
    write_text(folder / "main.py", f"from {__name__} import App\n")
    folder.chmod(0o700)  # Its log names the scans.
    if studies is None:
        studies = folder / "studies"
        studies.mkdir(exist_ok=True)
    elif not studies.is_dir():
        raise InputError(f"--studies {studies} is not a folder.")
    conf = {"bundles": shlex.join(bundles), "device": device or "", "origins": origins}
    # The server finds this instance again. Made there, its errors would end up in a traceback.
    app_instance(str(folder), str(studies.resolve()), conf)

    main = Main()
    arguments = main.args_parser().parse_args(["start_server", f"--uvicorn_app={__name__}:server"])
    vars(arguments).update(app=str(folder), studies=str(studies), host=host, port=port, conf=conf.items())
    main.action_start_server(arguments)


def _load_tasks(conf: dict[str, str]) -> dict[str, BundleTask]:
    overrides = {"device": conf["device"]} if conf.get("device") else {}
    tasks = {}
    for bundle in shlex.split(conf.get("bundles", "")):
        predictor = Predictor(bundle, **overrides)
        if (name := predictor.bundle.root.name) in tasks:
            raise InputError(f"Two bundles would be served as {name}. Rename one of their folders.")
        tasks[name] = BundleTask(predictor)
    if not tasks:
        raise InputError("Name the bundles to serve: shipped bundles' names, or bundles' folders.")
    return tasks


@cache
def _private_temp_folder() -> tempfile.TemporaryDirectory:
    """Send this process's temporary files, and with them the uploads, to a folder that it alone uses."""
    folder = tempfile.TemporaryDirectory(prefix="afpe-monai-label-")
    tempfile.tempdir = folder.name
    return folder
