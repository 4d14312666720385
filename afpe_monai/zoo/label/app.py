"""The app that MONAI Label loads, and its server."""

import json
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from fastapi.responses import JSONResponse
from monailabel.app import app as server
from monailabel.config import settings
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.utils.app import app_instance
from monailabel.main import Main

from afpe_monai.data.readers.formats import SUFFIXES
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.files import cache_root, write_text
from afpe_monai.version import __version__
from afpe_monai.zoo.label.task import BundleTask
from afpe_monai.zoo.predictor import Predictor
from afpe_monai.zoo.serving import RESEARCH_ONLY


class App(MONAILabelApp):
    """Serves `conf["bundles"]`, names or folders separated by spaces, on `conf["device"]` if given."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self._tasks = _load_tasks(conf)  # First, so that a wrong bundle leaves the studies untouched.
        self._uploads = Path(_private_temp_folder().name)
        readable = [f"*{suffix}" for suffix in chain(*SUFFIXES.values(), [".dcm"])]
        settings.MONAI_LABEL_DATASTORE_FILE_EXT = readable
        super().__init__(app_dir, studies, conf, "afpe-monai", RESEARCH_ONLY, __version__)

    def init_infers(self) -> dict[str, BundleTask]:
        return self._tasks

    def infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        with self._isolated(request) as (isolated, folder):
            if (model := str(request.get("model"))) not in self._tasks:
                raise unknown_name("model", model, self._tasks)
            isolated["channels"] = self._channel_files(request.get("channels") or [])
            try:
                result = super().infer(isolated, datastore)
            except InputError as error:
                raise InputError(str(error).replace(folder, "")) from error
        result["params"]["warnings"] = [text.replace(folder, "") for text in result["params"]["warnings"]]
        return result

    def _channel_files(self, names: Any) -> list[Path]:
        if not isinstance(names, list):
            raise InputError('channels is a list of images of the studies, as in ["case1_t2"].')
        uris = [self.datastore().get_image_uri(str(name)) for name in names]
        for name, uri in zip(names, uris, strict=True):
            if not uri:
                raise InputError(f"The studies have no image {name!r}. Name it without its suffix.")
        return list(map(Path, uris))

    @contextmanager
    def _isolated(self, request: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
        """Move the request's uploads to a folder of their own, which lasts as long as the request.

        MONAI Label keeps the upload of a failed request, and a DICOM slice is read with those beside it.
        """
        with tempfile.TemporaryDirectory() as folder:
            moved = {}
            for field, name in (("image", "upload"), ("label", "mask")):
                file = Path(str(request.get(field)))
                if file.parent == self._uploads and file.is_file():
                    moved[field] = str(file.rename(Path(folder, name + "".join(file.suffixes))))
            yield request | moved, f"{folder}/"


@server.exception_handler(InputError)
def _refuse(request: Any, error: InputError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status_code=400)


@server.exception_handler(json.JSONDecodeError)
def _refuse_json(request: Any, error: json.JSONDecodeError) -> JSONResponse:
    return _refuse(request, InputError(f"params is not valid JSON: {error}."))


def serve(bundles: Sequence[str], studies: Path | None, host: str, port: int, device: str | None) -> None:
    """Run MONAI Label's `start_server` on `bundles` until it is interrupted."""
    # MONAI Label writes into an app's folder, so that cannot be the package's own.
    folder = cache_root().resolve() / "monai-label"
    write_text(folder / "main.py", f"from {__name__} import App\n")
    if studies is None:
        studies = folder / "studies"
        studies.mkdir(exist_ok=True)
    elif not studies.is_dir():
        raise InputError(f"--studies {studies} is not a folder.")
    conf = {"bundles": shlex.join(bundles), "device": device or ""}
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
