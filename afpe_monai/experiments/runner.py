"""What `study`, `crossval` and `tune` share: their record, the check on resuming, and the loop over runs."""

import hashlib
import json
import logging
import multiprocessing
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from afpe_monai.analysis.report import format_cell
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.syntax import as_plain_text
from afpe_monai.data.cases import Cohort
from afpe_monai.data.identity import case_digest, inputs_digest
from afpe_monai.data.sources.splits import Folds, check_classes, fold_column, make_folds
from afpe_monai.errors import InputError, find_input_error, list_problems
from afpe_monai.experiments.recipe import DIGEST, Recipe, evaluate, is_of_old_form, portable, refuse_changes
from afpe_monai.files import read_json, stamp, write_json
from afpe_monai.terminal import print_error, quiet_libraries

# Imported once, by the server that the children are forked from. Every optimiser imports the last.
PRELOADED = ["afpe_monai.experiments.runner", "afpe_monai.experiments.tune", "torch._dynamo"]
ATTEMPT = "--- start ---\n"
CAUSE = "--- failed: "
# In the text of a traceback, the line that names the error.
RAISED = re.compile(r"Traceback \(most recent call last\):\n(?: .*\n)*(.+)")


@dataclass(frozen=True)
class Job:
    """A function that can be pickled, and the file that takes all that it prints."""

    name: str
    function: Callable[[], None]
    log: Path


def run_jobs(jobs: Iterable[Job], at_once: int) -> Generator[tuple[Job, str | None], None, None]:
    """Yield each job as it ends, with why it failed or `None`. A job is drawn only when it can start."""
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(PRELOADED)
    threads = max(1, torch.get_num_threads() // at_once)
    waiting = iter(jobs)
    running: dict[Any, tuple[Job, multiprocessing.Process]] = {}
    try:
        while True:
            for job in islice(waiting, at_once - len(running)):
                job.log.parent.mkdir(parents=True, exist_ok=True)
                process = context.Process(
                    target=_work, args=(job, threads, multiprocessing.get_start_method())
                )
                process.start()
                running[process.sentinel] = job, process
            if not running:
                return
            job, process = running.pop(wait(list(running))[0])
            process.join()
            yield job, _failure(job, process.exitcode)
    finally:
        for _, process in running.values():
            process.kill()
            process.join()


def _work(job: Job, threads: int, start_method: str) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with job.log.open("a") as log:
        log.write(ATTEMPT)
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    torch.set_num_threads(threads)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("afpe_monai").setLevel(logging.INFO)
    quiet_libraries()
    # A data loader would inherit the fork server, whose workers import torch anew in every epoch.
    multiprocessing.set_start_method(start_method, force=True)
    multiprocessing.set_forkserver_preload(["afpe_monai.workflow"])
    try:
        job.function()
    except (Exception, KeyboardInterrupt) as error:
        sys.stdout.flush()
        print_error(type(error), error, error.__traceback__)
        print(f"{CAUSE}{_cause(error)}", file=sys.stderr)
        sys.exit(1)


def _cause(error: BaseException) -> str:
    """One line on what went wrong, from behind the `RuntimeError`s that MONAI wraps it in."""
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    error = find_input_error(error) or error
    while type(error) is RuntimeError and error.__cause__:
        error = error.__cause__
    # An error from a loader's worker has its chain of causes as text, the innermost first.
    if chain := RAISED.findall(str(error)):
        line = next((line for line in reversed(chain) if not line.startswith("RuntimeError")), chain[0])
        return line.removeprefix(f"{InputError.__module__}.{InputError.__name__}: ")
    message = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]  # a heading says too little
    return message if isinstance(error, InputError) else f"{type(error).__name__}: {message}"


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _failure(job: Job, exit_code: int | None) -> str | None:
    if not exit_code:
        return None
    if exit_code < 0:
        return f"Killed by signal {-exit_code}. If memory ran out, lower --jobs."
    text = job.log.read_text(errors="replace").rpartition(ATTEMPT)[2] if job.log.is_file() else ""
    if CAUSE in text:
        return text.rpartition(CAUSE)[2].partition("\n")[0]
    return text.strip().rpartition("\n")[2] or f"Exit status {exit_code}."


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
                "a label, a covariate, a patient or a fold has changed. "
                "Restore it, or start a new one elsewhere."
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
            (
                case.id,
                cohort.synthetic or case_digest(case),
                case.spacing,
                case.target,
                case.patient,
                *inputs_digest(case),
            )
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
        if asked not in (None, len(folds)):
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
    best = [{}, *trained.history()][best_epoch]
    if scales := [value for name, value in best.items() if name.startswith("scale_")]:
        result["learned_scales"] = scales
    write_json(result_file(folder), result)
    trained.checkpoint.unlink()  # several times the size of the weights, and of no more use
