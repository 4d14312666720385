"""Commands that run a bundle inside MONAI Label or MONAI Deploy, each in an environment of its own."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from afpe_monai.cli.arguments import command, given
from afpe_monai.errors import InputError


@command("label")
def label(
    *bundles: str,
    studies: Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str | None = None,
    origins: str = "",
) -> None:
    """Serve trained bundles with MONAI Label.

    Args:
        bundles: Shipped bundles' names, or bundles' folders.
        studies: A folder of images that requests can name. MONAI Label keeps its index there.
        host: The address to listen on. Beyond loopback, set a token in $AFPE_MONAI_LABEL_TOKEN.
        port: The port to listen on.
        device: Such as cpu or cuda:1. By default a GPU if there is one.
        origins: Web pages that may use the server, as in http://localhost:3000.
    """
    if type(port) is not int or not 0 <= port < 2**16:
        raise InputError(f"port must be a whole number up to 65535; got {port!r}.")
    _require("monailabel", "MONAI Label", "label")
    from afpe_monai.zoo.label.app import serve

    serve(bundles, studies, host, port, device, origins)


@command("deploy")
def deploy(
    bundle: str | None = None,
    input: str | None = None,
    *,
    output: str | None = None,
    modalities: str = "",
    spacing: Any = None,
    device: str | None = None,
) -> None:
    """Write a DICOM structured report or SEG for each DICOM scan, with the MONAI Deploy App SDK.

    Args:
        bundle: A shipped bundle's name, or a bundle's folder. By default $HOLOSCAN_MODEL_PATH, or models.
        input: A DICOM file, or a folder to search. By default $HOLOSCAN_INPUT_PATH, or input.
        output: The folder for the results. By default $HOLOSCAN_OUTPUT_PATH, or output.
        modalities: The DICOM modalities to accept, as in CT,MR. By default the bundle's.
        spacing: mm per voxel, as 0.7 or [0.7,0.7,3], for scans that state none.
        device: Such as cpu or cuda:1. By default a GPU if there is one.
    """
    _require("monai.deploy", "the MONAI Deploy App SDK", "deploy")
    from afpe_monai.zoo.deploy.app import write_reports

    accepted = modalities.upper().replace(",", " ").split()
    write_reports(bundle, input, output, accepted, **given(spacing=spacing, device=device))


def _require(module: str, program: str, app: str) -> None:
    if find_spec(module) is None:
        raise InputError(
            f"This needs {program}, in an environment of its own.\n"
            f"In a clone of afpe-monai, run `scripts/test-apps {app}`, then use .venv-{app}/bin/afpe-monai."
        )
