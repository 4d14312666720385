"""`afpe-monai predict`: from files to a table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from afpe_monai.analysis.predictions import holds_predictions
from afpe_monai.data.batches import collate
from afpe_monai.data.dataset import ReadableCases
from afpe_monai.errors import InputError, is_out_of_memory
from afpe_monai.files import check_replaceable
from afpe_monai.tables import read_table
from afpe_monai.terminal import print_rows
from afpe_monai.workflow.results import write_predictions
from afpe_monai.zoo.embeddings import check_embeddings_file, write_embeddings
from afpe_monai.zoo.heatmaps import HeatmapWriter
from afpe_monai.zoo.predictor import Predictor


def predict(
    bundle: str,
    inputs: Sequence[Path],
    output: Path,
    heatmaps: Path | None = None,
    mask: Path | None = None,
    labels: Sequence[int] | None = None,
    manifest: Path | None = None,
    channels: Sequence[str] | None = None,
    embeddings: Path | None = None,
    segmentations: Path | None = None,
    **settings: Any,
) -> None:
    """Print and write a prediction for each readable input, then raise if any was not readable."""
    check_replaceable(output, _holds_unlabelled_predictions)
    if embeddings:
        check_embeddings_file(embeddings)
        if embeddings.resolve() == output.resolve():
            raise InputError("--embeddings and --output name one file. Give each its own.")
    if manifest and (inputs or mask or labels):
        raise InputError("--manifest lists the files, and their masks. Leave out the other inputs.")
    if channels and not manifest:
        raise InputError("--channels names columns of a manifest. Give --manifest too.")
    predictor = Predictor(bundle, **settings)
    writer = None if heatmaps is None else HeatmapWriter(predictor, heatmaps)
    listed = (
        predictor.read_manifest(manifest, channels)
        if manifest
        else predictor.find_cases(inputs, mask, labels)
    )
    cases, collector = ReadableCases(listed, predictor.preprocessing), predictor.collector(segmentations)
    for samples in cases:
        batch = collate([samples])
        try:
            with collector.watching(predictor.network):
                outputs, features = predictor.run_with_features(
                    batch, bool(embeddings or predictor.familiarity)
                )
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cases.problems.append(f"{batch['id'][0]}: there is not enough memory to predict it. Free some.")
            continue
        if embeddings and features is None:
            raise InputError(
                f"{predictor.bundle.root.name} has no last linear layer to take features from. "
                "Leave out --embeddings."
            )
        collector.add(batch, outputs, features)
        if writer is not None:
            writer.write(batch, predictor.task.describe(outputs.mean(axis=0)), samples)
    predictions = collector.predictions()
    if predictions.ids:
        print_rows(
            ("id", "prediction"), [(name, predictions.describe(i)) for i, name in enumerate(predictions.ids)]
        )
    write_predictions(predictions, listed, output)
    if embeddings and (seen := collector.case_appearances()):
        write_embeddings(embeddings, predictions.ids, np.stack([case.features for case in seen]))
    cases.raise_problems()


def _holds_unlabelled_predictions(path: Path) -> bool:
    """Those with labels are an evaluation's."""
    return holds_predictions(path) and not any(name.startswith("true_") for name in read_table(path).columns)
