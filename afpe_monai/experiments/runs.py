"""One run of a study or a cross-validation: train, score the test split, and write result.json."""

import logging
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from afpe_monai.bundle.folder import METADATA_KEY, Bundle
from afpe_monai.bundle.references import as_plain_text
from afpe_monai.data.cases import Cohort
from afpe_monai.data.folds import Folds, check_classes, fold_column, make_folds
from afpe_monai.experiments.processes import Job
from afpe_monai.experiments.recipe import Recipe, evaluate
from afpe_monai.files import write_json
from afpe_monai.versioning import stamp

logger = logging.getLogger(__name__)


def result_file(folder: Path) -> Path:
    """The last file that a run writes, and so the sign that it has finished."""
    return folder / "result.json"


def has_begun(folder: Path) -> bool:
    """Whether a run has anything to lose. Until then, a setting that made it fail can be mended."""
    return result_file(folder).is_file() or Bundle(folder / "bundle").checkpoint.is_file()


def job_for(recipe: Recipe, overrides: Mapping[str, Any], folder: Path, resamples: int, name: str) -> Job:
    return Job(name, partial(_train_and_score, recipe, overrides, folder, resamples), folder / "log.txt")


def plan_folds(cohort: Cohort, asked: int | str, seed: int) -> tuple[int | str, Folds]:
    """What the folds go by, and their cases. A manifest's own `fold` column comes before a number."""
    by = asked
    if isinstance(asked, int) and (column := fold_column(cohort)):
        by = column
    folds = make_folds(cohort, by, seed)
    if by != asked:
        logger.info("The manifest's column %s names the %d folds.", by, len(folds))
    check_classes(cohort, folds, are_drawn=isinstance(by, int))
    return by, folds


def in_fold(by: int | str, index: int) -> dict[str, Any]:
    """The override that makes a run test on that fold."""
    return {"cohort#fold": {"by": by if isinstance(by, int) else as_plain_text(by), "index": index}}


def _train_and_score(recipe: Recipe, overrides: Mapping[str, Any], folder: Path, resamples: int) -> None:
    started = time.monotonic()
    trained = Bundle(folder / "bundle")
    recipe.train(trained, overrides)
    scored = evaluate(trained, "test", folder / "test", resamples)
    best_epoch, validation = trained.metadata[METADATA_KEY]["best_epoch"], trained.metadata["eval_metrics"]
    kept = [*trained.task.headline, *(name.removeprefix("val_") for name in validation)]
    result = {
        **stamp("result"),
        "versions": scored["versions"],
        "data": Path(scored["data"]).name,
        "cases": scored["cases"],
        "best_epoch": best_epoch,
        "seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(time.process_time(), 1),
        "validation": validation,
        "metrics": {name: scored["metrics"][name] for name in kept},
    }
    best = trained.history()[best_epoch - 1]
    if scales := [value for name, value in best.items() if name.startswith("scale_")]:
        result["learned_scales"] = scales
    write_json(result_file(folder), result)
    trained.checkpoint.unlink()  # several times the size of the weights, and of no more use
