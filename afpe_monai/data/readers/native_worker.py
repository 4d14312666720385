"""The program that `native` runs: it answers calls to GDCM, CharLS and ITK.

It imports nothing of afpe_monai, which would load torch, and each library only when it is asked for.
"""

import os
import pickle
import sys
from typing import Any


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
    from blame import is_fault_of_file

    answers.write(b"\n")
    answers.flush()
    while True:
        try:
            name, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            answer = "result", globals()[name](*arguments)
        except Exception as error:
            answer = ("damage", str(error)) if is_fault_of_file(error) else ("error", error)
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del answer


if __name__ == "__main__":
    _serve()
