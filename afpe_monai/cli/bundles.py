"""Commands that list, fetch, pack and convert bundles."""

from pathlib import Path

from afpe_monai.cli.arguments import command
from afpe_monai.terminal import format_table


@command("list")
def list_bundles() -> None:
    """List the bundles that come with this package."""
    from afpe_monai.bundle.folder import shipped_bundles

    rows = [
        (
            name,
            bundle.metadata["version"],
            "yes" if bundle.weights.is_file() else "no",
            bundle.metadata["task"],
        )
        for name, bundle in shipped_bundles().items()
    ]
    print(format_table(("name", "version", "weights", "task"), rows))


@command("get")
def get(source: str, folder: Path, *, sha256: str | None = None, overwrite: bool = False) -> None:
    """Copy or download a bundle into FOLDER/NAME.

    Args:
        source: A shipped bundle's name, or the path or URL of a zip file that pack wrote.
        folder: Where the bundle's own folder goes.
        sha256: The zip file's hash. By default the one published beside it.
        overwrite: Replace another version of the bundle.
    """
    from afpe_monai.zoo import get as getting

    getting.get(source, folder, sha256, overwrite)


@command("pack")
def pack(
    bundle: str,
    *,
    output: Path = Path("dist"),
    name: str | None = None,
    version: str | None = None,
    url: str = "",
    overwrite: bool = False,
) -> None:
    """Write a bundle's release files, without its run's checkpoint, logs, case ids and data paths.

    Args:
        bundle: A shipped bundle's name, or a bundle's folder.
        output: The folder for the zip file, its checksum and the index.
        name: What users download it as. By default the name of its folder.
        version: Such as 1.0.0. By default the one in its metadata.
        url: The address at which the output folder will be published, for the index.
        overwrite: Replace a different zip file of this name and version.
    """
    from afpe_monai.zoo import pack as packing

    packing.pack(bundle, output, name, version, url, overwrite)


@command("export")
def export(bundle: str, *, output: Path = Path("model.ts"), overwrite: bool = False) -> None:
    """Export a trained bundle's network to TorchScript or ONNX.

    Args:
        bundle: A shipped bundle's name, or a bundle's folder.
        output: The file to write, ending in .ts for TorchScript or in .onnx for ONNX.
        overwrite: Replace that file.
    """
    from afpe_monai.zoo import export as exporting

    exporting.export(bundle, output, overwrite)


@command("import-checkpoint")
def import_checkpoint(
    file: Path | None = None, *, output: Path, name: str | None = None, heads: int | None = None
) -> None:
    """Turn a ChestX or EchoNet checkpoint of the paper's authors into a bundle.

    Args:
        file: The checkpoint.
        output: The new bundle's folder.
        name: Instead of a file, the name of one in huggingface.co/afpe/afpe.
        heads: The number of attention heads, for a size that the authors' code does not build.
    """
    from afpe_monai.bundle.settings import check_as
    from afpe_monai.zoo import authors

    if heads is not None:
        check_as("count", heads=heads)
    authors.import_checkpoint(file, name, output, heads)
