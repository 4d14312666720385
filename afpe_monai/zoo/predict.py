"""`afpe-monai predict`: from files to a table."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from afpe_monai.analysis.predictions import Predictions
from afpe_monai.data.batches import collate
from afpe_monai.data.dataset import ReadableCases
from afpe_monai.errors import InputError
from afpe_monai.workflow.results import write_predictions
from afpe_monai.zoo.heatmaps import HeatmapWriter
from afpe_monai.zoo.predictor import Predictor

logger = logging.getLogger(__name__)

PRINTED_ROWS = 40


def predict(
    bundle: str,
    inputs: Sequence[Path],
    output: Path,
    heatmaps: Path | None = None,
    mask: Path | None = None,
    labels: Sequence[int] | None = None,
    **settings: Any,
) -> None:
    """Print and write a prediction for each readable input, then raise if any was not readable."""
    _check_output(output, "pred_")
    predictor = Predictor(bundle, **settings)
    writer = None if heatmaps is None else HeatmapWriter(predictor, heatmaps)
    cases = ReadableCases(predictor.find_cases(inputs, mask, labels), predictor.preprocessing)
    collector = predictor.collector()
    for samples in cases:
        batch = collate([samples])
        outputs = predictor.run(batch)
        collector.add(batch, outputs)
        if writer is not None:
            writer.write(batch, predictor.task.describe(outputs.mean(axis=0)))
    predictions = collector.predictions()
    _print_predictions(predictions)
    write_predictions(predictions, output)
    cases.raise_problems()


def print_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[_printable(cell) for cell in row] for row in [columns, *rows[:PRINTED_ROWS]]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    if len(rows) > PRINTED_ROWS:
        print(f"and {len(rows) - PRINTED_ROWS} more")


def _print_predictions(predictions: Predictions) -> None:
    described = [predictions.task.describe(values) for values in predictions.predicted]
    if described:
        print_table(("id", "prediction"), list(zip(predictions.ids, described, strict=True)))


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def _check_output(output: Path, marker: str) -> None:
    """Replace an earlier result of the same command, but no other file."""
    if output.is_dir():
        raise InputError(f"--output {output} is a folder. Name a CSV file.")
    if output.is_file() and output.stat().st_size:
        with output.open(errors="replace") as file:
            header = file.readline(100_000)
        if marker not in header or "true_" in header:
            raise InputError(f"{output} exists and holds something else. Choose another --output.")
