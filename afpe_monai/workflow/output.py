"""A run's `output_dir`: what may be replaced there, and replacing it without ever holding no weights."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from afpe_monai.analysis.predictions import holds_predictions
from afpe_monai.bundle.folder import METADATA_KEY, Bundle, shipped_bundles
from afpe_monai.errors import InputError
from afpe_monai.files import atomic_path, read_json, remove_scratch_files, writing

logger = logging.getLogger(__name__)

RECORDS = ("checkpoint.pt", "history.json", "split.csv", "learned.csv", "fingerprint.json", "validation.csv")
TABLES = ("scores", "classes", "structures", "calibration", "operating_points", "agreement", "subgroups")
PARTS = ("configs", "models", *RECORDS, "logs", "docs", "LICENSE")


def is_taken(output: Bundle) -> bool:
    """Whether the folder holds a run, or the start of one. Anything else of those names is refused."""
    root = output.root
    if root.is_file():
        raise InputError(f"output_dir {root} is a file. Name a folder.")
    if not (taken := [part for part in PARTS if (root / part).exists()]):
        return False
    if (metadata := output.config("metadata")).is_file():
        ours = (
            METADATA_KEY in read_json(metadata) and Bundle(root.resolve()) not in shipped_bundles().values()
        )
    else:
        ours = not any(path.is_file() and not path.name.startswith(".") for path in root.rglob("*"))
    if not ours:
        raise InputError(f"{root} already has {', '.join(taken)}, which no run wrote. Choose another folder.")
    return True


def recover(output: Bundle) -> None:
    """Finish or remove what a killed run left half done."""
    for folder in ("", "configs", "docs", "models", "logs"):
        remove_scratch_files(output.root / folder)
    if output.successor.weights.is_file():
        promote(output)


def start_afresh(output: Bundle) -> Bundle:
    """Return where a new run writes: beside any old weights, until it has its own."""
    discard_successor(output)
    if output.weights.is_file():
        return output.successor
    _remove_run(output)
    return output


def discard_successor(output: Bundle) -> None:
    shutil.rmtree(output.successor.root, ignore_errors=True)


def promote(output: Bundle) -> None:
    """Put the successor in the old run's place. It stays whole until the end, so this can be repeated."""
    new = output.successor
    remove_results(output)
    _remove_run(output)
    files = [path for path in new.root.rglob("*") if path.is_file() and not path.name.startswith(".")]
    for file in sorted(files, key=lambda file: file == new.weights):
        with atomic_path(output.root / file.relative_to(new.root)) as scratch:
            shutil.copyfile(file, scratch)
    with writing(new.root):
        shutil.rmtree(spent := output.root / ".spent", ignore_errors=True)
        new.root.rename(spent)
    shutil.rmtree(spent, ignore_errors=True)


def remove_results(output: Bundle) -> None:
    """Remove all that stems from weights that are about to be replaced, and nothing of the user's."""
    if not output.weights.is_file():
        return
    stale = [output.familiarity_file, *(output.weights.with_suffix(suffix) for suffix in (".ts", ".onnx"))]
    folders = [
        output.root,
        *(path for path in output.root.iterdir() if path.is_dir() and not path.is_symlink()),
    ]
    # An evaluation keeps what follows from its cases, such as an ejection fraction, one level down.
    folders += [file.parent for folder in folders[1:] for file in folder.glob("*/metrics.json")]
    for folder in folders:
        if evaluated := _holds_evaluation(folder, output):
            stale += [
                folder / "report.html",
                *(file for name in TABLES for file in folder.glob(f"tables/{name}.*")),
            ]
        if (evaluated or folder == output.root) and holds_predictions(folder / "predictions.csv"):
            stale.append(folder / "predictions.csv")
        stale += [folder / "metrics.json"] * evaluated
    for path in (stale := [path for path in stale if path.is_file()]):
        with writing(path):
            path.unlink()
    for folder in sorted(
        {parent for path in stale for parent in (path.parent, path.parent.parent)}, reverse=True
    ):
        if output.root in folder.parents:
            with suppress(OSError):  # unless it holds something else
                folder.rmdir()
    if stale:
        logger.info("Removed %d result file(s) of the earlier weights from %s.", len(stale), output.root)


def _holds_evaluation(folder: Path, output: Bundle) -> bool:
    """Of this model. In its usual places, that holds also after the run's folder was renamed."""
    with suppress(InputError):
        if isinstance(record := read_json(folder / "metrics.json"), dict) and "seen_in_training" in record:
            usual = (output.root, output.root / "evaluation")
            return record.get("model") == output.root.resolve().name or folder in usual
    return False


def _remove_run(output: Bundle) -> None:
    for path in [
        output.weights,
        *(output.root / name for name in RECORDS),
        *output.root.glob("logs/events.out.*"),
    ]:
        with writing(path):
            path.unlink(missing_ok=True)
