"""Calls to native decoders, in a process of their own.

On a damaged file, GDCM and ITK may abort, or print a complaint and return wrong pixels. Here an abort
ends only their process, and what they print is read instead of shown. `multiprocessing` will not do,
since a data loader's workers may not start children with it.
"""

import atexit
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, TypeVar

from afpe_monai.data.readers.guards import damaged

_Result = TypeVar("_Result")

_COMPLAINT = re.compile(r"Corrupt JPEG data.*|Premature end.*|Uncompress failed|data not read completely")


def call(function: Callable[..., _Result], *arguments: str) -> _Result:
    """Run a function of this module there. The process starts on the first call and is kept."""
    answer, printed = _worker_of(os.getpid()).ask(function.__name__, arguments)
    if complaint := _COMPLAINT.search(printed):
        raise damaged(complaint[0].strip())
    if isinstance(answer, Exception):
        raise answer
    return answer


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._resources = ExitStack()
        self._process: Any = None
        self._owner = os.getpid()
        atexit.register(self._stop)

    def ask(self, name: str, arguments: tuple[str, ...]) -> tuple[Any, str]:
        """The result or the error, and what was printed meanwhile."""
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                pickle.dump((name, arguments), self._process.stdin)
                self._process.stdin.flush()
                try:
                    return pickle.load(self._process.stdout), self._take_printed()
                except (EOFError, pickle.UnpicklingError):
                    raise damaged("its decoder crashed, or ran out of memory") from None
            except BaseException:
                self._stop()  # Else the next call would get this one's answer.
                raise

    def _start(self) -> None:
        self._stop()
        self._printed = self._resources.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._process = self._resources.enter_context(
            subprocess.Popen(
                [sys.executable, "-W", "ignore", "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._printed,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        )
        if not self._process.stdout.readline():
            raise ImportError(f"The decoders' process did not start: {self._take_printed()}")

    def _take_printed(self) -> str:
        self._printed.seek(0)
        printed = self._printed.read()
        self._printed.seek(0)
        self._printed.truncate()
        return printed.decode(errors="replace")

    def _stop(self) -> None:
        if self._process is not None and self._owner == os.getpid():
            self._process.kill()
            self._process = None
            with suppress(BrokenPipeError):
                self._resources.close()


@cache
def _worker_of(process_id: int) -> _Worker:
    """One for each process, since a forked one must not share its parent's pipes."""
    return _Worker()


def decode_dicom(path: str, plugin: str) -> Any:
    """Every frame, with YBR turned into RGB."""
    import pydicom
    from pydicom.encaps import generate_frames
    from pydicom.pixels.utils import _get_jpg_parameters

    dataset = pydicom.dcmread(path, force=True)
    count = int(dataset.get("NumberOfFrames") or 1)
    # The decoders allocate what a frame asks for, and only the DICOM header has passed the size limits.
    for frame in generate_frames(dataset.PixelData, number_of_frames=count):
        stated = _get_jpg_parameters(frame)
        if stated and (stated["height"], stated["width"]) != (dataset.Rows, dataset.Columns):
            raise OSError("a frame is not of the size that the header states")
    frames = pydicom.pixels.pixel_array(dataset, decoding_plugin=plugin)
    return frames if frames.ndim > 2 + (dataset.SamplesPerPixel > 1) else frames[None]


def read_itk_header(path: str, image_io: str) -> dict[str, Any]:
    reader = _itk_reader(path, image_io)
    reader.ReadImageInformation()
    return {
        "size": reader.GetSize(),
        "components": reader.GetNumberOfComponents(),
        "origin": reader.GetOrigin(),
        "spacing": reader.GetSpacing(),
        "direction": reader.GetDirection(),
        # SimpleITK lists keys that are not UTF-8, but cannot be asked for them.
        "metadata": {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if key.isascii()},
    }


def read_itk_voxels(path: str, image_io: str) -> Any:
    import SimpleITK

    return SimpleITK.GetArrayFromImage(_itk_reader(path, image_io).Execute())


def _itk_reader(path: str, image_io: str) -> Any:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(path)
    return reader


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answers.write(b"\n")
    answers.flush()
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        name, arguments = pickle.load(requests)
        try:
            answer = globals()[name](*arguments)
        except Exception as error:
            # The last line has the cause; those above it have the decoder's source file.
            cause = str(error).strip().rpartition("\n")[2].strip(" .")[-200:]
            answer = error if isinstance(error, ImportError | MemoryError) else damaged(cause)
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del answer


if __name__ == "__main__":
    _serve()
