"""Commands that apply a bundle, or plain geometry, to files."""

from pathlib import Path
from typing import Any

from afpe_monai.cli.arguments import command, given, words


@command("predict")
def predict(
    bundle: str,
    *inputs: Path,
    output: Path = Path("predictions.csv"),
    heatmaps: Path | None = None,
    mask: Path | None = None,
    labels: Any = None,
    spacing: Any = None,
    anisotropy: int | None = None,
    device: str | None = None,
    manifest: Path | None = None,
    channels: str = "",
    intensity: Any = None,
    window: Any = None,
    embeddings: Path | None = None,
    segmentations: Path | None = None,
    sensitivity: float | None = None,
) -> None:
    """Predict files and folders with a trained bundle.

    Args:
        bundle: A shipped bundle's name, or a bundle's folder.
        inputs: Files, and folders to search.
        output: The CSV to write.
        heatmaps: A folder for pictures of the network's attention.
        mask: A label map of the one input volume. Each label is cut out and predicted. Or a folder
            with a file for each.
        labels: Predict only these labels of a label map, as in 1,2,5.
        spacing: mm per voxel, as 0.7 or [0.7,0.7,3], for inputs that state none.
        anisotropy: Keep every n-th slice. By default as in training.
        device: Such as cpu or cuda:1. By default a GPU if there is one.
        manifest: Instead of inputs, a table of cases, as for training. It needs no labels.
        channels: The manifest's columns of images, as in t1,t2. By default those of training.
        intensity: How to scale a volume's values: hu, percentile, as_is or unit. By default as in training.
        window: The CT window, as in [-160,240]. By default as in training.
        embeddings: An .npz file for each case's features, which are what enters the network's last layer.
        segmentations: A folder for the label maps of a bundle that segments.
        sensitivity: What each class's threshold is to reach on validation. By default as in training.
    """
    from afpe_monai.bundle.settings import check_values
    from afpe_monai.zoo import predict as prediction

    check_values({"labels": labels})
    prediction.predict(
        bundle,
        inputs,
        output,
        heatmaps=heatmaps,
        mask=mask,
        labels=[labels] if isinstance(labels, int) else labels,
        manifest=manifest,
        channels=words(channels),
        embeddings=embeddings,
        segmentations=segmentations,
        **given(spacing=spacing, anisotropy=anisotropy, device=device, intensity=intensity, window=window),
        **given(sensitivity=sensitivity),
    )


@command("feret")
def feret(
    *masks: Path, output: Path = Path("diameters.csv"), edges: bool = False, spacing: Any = None
) -> None:
    """Measure the exact minimum and maximum Feret diameter of each label, in mm.

    Args:
        masks: Label maps, and folders to search.
        output: The CSV to write.
        edges: Measure between the voxels' outer faces instead of their centres.
        spacing: mm per voxel, as 0.7 or [0.7,0.7,3], for masks that state none.
    """
    from afpe_monai.bundle.settings import check_values
    from afpe_monai.zoo.feret import measure_feret

    check_values({"spacing": spacing})
    measure_feret(masks, output, edges, spacing)
