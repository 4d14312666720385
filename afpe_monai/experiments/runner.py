"""What `study`, `crossval` and `tune` share: their record, the check on resuming, and the loop over runs."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from afpe_monai.analysis.report import format_cell
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.syntax import as_plain_text
from afpe_monai.data.cases import Cohort
from afpe_monai.data.folds import Folds, check_classes, fold_column, make_folds
from afpe_monai.data.identity import case_digest
from afpe_monai.errors import InputError, list_problems
from afpe_monai.experiments.processes import Job, run_jobs
from afpe_monai.experiments.recipe import DIGEST, Recipe, evaluate, is_of_old_form, portable, refuse_changes
from afpe_monai.files import read_json, write_json
from afpe_monai.versioning import stamp

logger = logging.getLogger(__name__)

DATA = "data_digest"
DEFAULT_FOLDS = 5


@dataclass
class Runner:
    """One call of an experiment.

    Args:
        kind: What messages call the experiment, such as "study".
        noun: What they call its runs, and the folder in `output` that holds those, such as "folds".
        at_once: How many runs go at once.
    """

    kind: str
    noun: str
    recipe: Recipe
    output: Path
    at_once: int = 1
    failures: list[str] = field(default_factory=list)

    def folder(self, run: object) -> Path:
        return self.output / self.noun / str(run)

    def begun(self) -> list[Path]:
        """The folders of the runs that have something to lose."""
        return list(filter(has_begun, self.output.glob(f"{self.noun}/*")))

    def describe(self, cohorts: Sequence[Cohort]) -> dict[str, Any]:
        """What every record and report states. It holds no path."""
        return {
            "bundle": self.recipe.bundle.name,
            "overlays": self.recipe.overlay_names,
            "settings": portable(self.recipe.changes),
            "synthetic": any(cohort.synthetic for cohort in cohorts),
            "caveats": list(dict.fromkeys(text for cohort in cohorts for text in cohort.caveats)),
        }

    def check_settings(
        self, before: Mapping[str, Any] | None, options: Mapping[str, Any], digest: str | None = None
    ) -> dict[str, Any]:
        """The recipe's settings with the command's `options`. They must equal any from `before`.

        `digest` is one of the stored record's, if `before` holds none.
        """
        facts = self.describe([])
        now = {"bundle": facts["bundle"], **facts["settings"], **options}
        if before is not None:
            refuse_changes(
                before, now, f"The {self.kind} in {self.output}", is_of_old_form(before.get(DIGEST, digest))
            )
        return now

    def check_data(self, before: str | None, now: str, cohort: Cohort, runs: Iterable[Path]) -> None:
        """Compare two of `data_digest`. For release 0.2.0, which stored none, read `runs`' fingerprints."""
        same = before in (None, now)
        if before is None and not cohort.synthetic:
            cases = {(case_digest(case), case.patient) for own in cohort.splits.values() for case in own}
            files = filter(Path.is_file, (run / "bundle" / "fingerprint.json" for run in runs))
            same = all(
                (row["content"][0], row["group"]) in cases for f in files for row in read_json(f)["cases"]
            )
        if not same:
            raise InputError(
                f"The {self.kind} in {self.output} was begun with other data: a scan, a label map, "
                "a label, a patient or a fold has changed. Restore it, or start a new one elsewhere."
            )

    def refuse_unused(self, reasons: Mapping[str, str], *used: str) -> None:
        """Refuse a typed setting that has no effect on a run, unless the command itself has `used` it."""
        # An experiment that was begun with one can go on only with the same settings.
        if (unused := sorted(reasons.keys() - used)) and not self.begun():
            raise InputError(f"{unused[0]} has no effect: {reasons[unused[0]]}. Leave it out.")

    def run(self, jobs: Iterable[Job], total: int, done: int, on_end: Callable[[Job, bool], str]) -> None:
        """Run `jobs`, and note those that fail. `on_end(job, failed)` returns the job's score as text."""
        logger.info("%d %s, and %d left to train.", total, self.noun, max(total - done, 0))
        bar = tqdm(desc=self.noun, total=total, initial=done, leave=False, disable=None)
        try:
            with bar, closing(run_jobs(jobs, self.at_once)) as ended:
                for count, (job, failure) in enumerate(ended, done + 1):
                    if failure:
                        self.failures.append(f"{job.log}: {failure}")
                    score = on_end(job, bool(failure))
                    bar.update()
                    with tqdm.external_write_mode():
                        outcome = f"FAILED: {failure}" if failure else score
                        logger.info("[%d/%d] %s: %s", count, total, job.name, outcome)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("To go on, repeat the command.")
            raise

    def raise_failures(self, total: int, summary: str = "") -> None:
        """If any run failed, log what the others gave, and raise `InputError`."""
        if self.failures:
            logger.info("%s", summary)
            heading = f"{len(self.failures)} of {total} {self.noun} failed. Repeat the command to try again."
            raise InputError(list_problems(heading, self.failures))

    def job(self, run: object, name: str, overrides: Mapping[str, Any], resamples: int) -> Job:
        """Trains a run, scores its test split, and writes its result.json."""
        work = partial(_train_and_score, self.recipe, overrides, self.folder(run), resamples)
        return Job(name, work, self.folder(run) / "log.txt")


def result_file(folder: Path) -> Path:
    """The last file that a run writes, and so the sign that it has finished."""
    return folder / "result.json"


def has_begun(folder: Path) -> bool:
    """Whether a run has anything to lose. Until then, a setting that made it fail can be corrected."""
    trained = Bundle(folder / "bundle")
    return any(file.is_file() for file in (result_file(folder), trained.checkpoint, trained.weights))


def describe_result(job: Job, metric: str) -> str:
    result = read_json(result_file(job.log.parent))
    return f"test {metric} {format_cell(result['metrics'][metric]['value'])}"


def data_digest(cohort: Cohort, folds: Folds | None = None) -> str:
    """Sums up each case's files, spacing, label, patient, split and fold, wherever the files lie."""
    cases = {
        split: [
            (case.id, cohort.synthetic or case_digest(case), case.spacing, case.target, case.patient)
            for case in own
        ]
        for split, own in cohort.splits.items()
    }
    members = [[case.id for case in own] for own in (folds or {}).values()]
    return hashlib.sha256(json.dumps([cases, members], sort_keys=True, default=float).encode()).hexdigest()[
        :12
    ]


def plan_folds(cohort: Cohort, asked: int | str | None, seed: int) -> tuple[int | str, Folds]:
    """What the folds go by, and their cases. The data's own column `fold` comes before a number."""
    by = (
        asked
        if isinstance(asked, str)
        else fold_column(cohort) or (DEFAULT_FOLDS if asked is None else asked)
    )
    folds = make_folds(cohort, by, seed)
    if isinstance(by, str) and by != asked:
        if asked not in (None, DEFAULT_FOLDS, len(folds)):
            raise InputError(
                f"--folds {asked} has no effect: the column {by} names {len(folds)} folds. "
                f"Give --folds {by}, or remove that column."
            )
        logger.info("The column %s names the %d folds.", by, len(folds))
    check_classes(cohort, folds, are_drawn=isinstance(by, int))
    return by, folds


def in_fold(by: int | str, index: int) -> dict[str, Any]:
    """The override that makes a run test on that fold."""
    return {"fold": {"by": by if isinstance(by, int) else as_plain_text(by), "index": index}}


def _train_and_score(recipe: Recipe, overrides: Mapping[str, Any], folder: Path, resamples: int) -> None:
    started = time.monotonic()
    trained = Bundle(folder / "bundle")
    recipe.train(trained, overrides)
    scored = evaluate(trained, "test", folder / "test", resamples)
    best_epoch, validation = trained.facts["best_epoch"], trained.metadata["eval_metrics"]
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
