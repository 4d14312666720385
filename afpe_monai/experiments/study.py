"""`afpe-monai study`: train and score variants × data sets × anisotropies × seeds of one bundle."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import monai.bundle
from filelock import FileLock, Timeout

from afpe_monai.analysis.metrics import headline
from afpe_monai.analysis.study import write_study_report
from afpe_monai.errors import InputError, list_problems
from afpe_monai.experiments.grid import Cell, Variants, list_cells
from afpe_monai.experiments.processes import Job, run_jobs
from afpe_monai.experiments.progress import Progress, resumable
from afpe_monai.experiments.recipe import Checker, Recipe, Setup, portable, refuse_changes, refuse_reserved
from afpe_monai.files import read_json, write_json
from afpe_monai.workflow.bundle import FORMAT_VERSION, METADATA_KEY, Bundle, check_format
from afpe_monai.workflow.settings import check_values

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    cell: Cell
    seed: int
    setup: Setup

    @property
    def name(self) -> str:
        return self.cell.run_name(self.seed)


def study(
    recipe: Recipe,
    output: Path,
    variants: Variants,
    *,
    datasets: Sequence[str] = (),
    anisotropies: Sequence[int] = (),
    seeds: Sequence[int] = (0, 1, 2),
    jobs: int = 1,
    resamples: int = 1000,
) -> str:
    """Do the runs that `output` still lacks, write study.json and a report, and return a summary to print.

    Raises `InputError` at the end if any run failed.
    """
    check_values({"resamples": resamples})
    runs = _list_runs(recipe, variants, list_cells(variants, datasets, anisotropies), seeds)
    with _claim(output), resumable():
        record = _open_record(output, recipe, variants, runs, resamples)
        rows = record["runs"]
        waiting = [
            run
            for run in runs
            if "same_as" not in rows[run.name] and not (output / "runs" / run.name / "result.json").is_file()
        ]
        logger.info("%d runs, of which %d are left to train.", len(runs), len(waiting))
        _update(output, record)
        progress = Progress(len(runs), len(runs) - len(waiting), jobs)
        failures = []
        queue = (_job(recipe, variants, run, output, resamples) for run in waiting)
        with closing(run_jobs(queue, jobs)) as ended:
            for job, failure in ended:
                _update(output, record)
                if failure:
                    failures.append(f"{job.log}: {failure}")
                    progress.announce(f"{job.name} FAILED: {failure}")
                else:
                    score = rows[job.name]["metrics"][record["metric"]]["value"]
                    shown = "n/a" if score is None else f"{score:.4f}"
                    progress.announce(f"{job.name}: test {record['metric']} {shown}")
        summary = write_study_report(record, output)
    if failures:
        logger.info("%s", summary)
        heading = f"{len(failures)} of {len(runs)} runs failed. Repeat the command to try them again."
        raise InputError(list_problems(heading, failures))
    return summary


def _list_runs(recipe: Recipe, variants: Variants, cells: Sequence[Cell], seeds: Sequence[int]) -> list[Run]:
    """Seed by seed, so that a study that is stopped early is a whole table with fewer seeds."""
    for seed in seeds:
        check_values({"seed": seed})
    checker, setups = Checker(recipe), {}
    for cell in cells:
        refuse_reserved(recipe.settings, list(cell.condition))
        setups[cell] = setup = checker.check(variants[cell.variant] | cell.condition)
        if not setup.cohort.splits["test"]:
            raise InputError(f"{setup.cohort.name} has no test cases. Add some, or change the split.")
    if len(metrics := {setup.metric for setup in setups.values()}) > 1:
        raise InputError(f"A study has one metric, not {', '.join(sorted(metrics))}. Make a study for each.")
    runs = [Run(cell, seed, setup) for seed in dict.fromkeys(seeds) for cell, setup in setups.items()]
    if len({run.name for run in runs}) < len(runs):
        raise InputError("Two variants have names that differ only in case or punctuation. Rename one.")
    return runs


@contextmanager
def _claim(output: Path) -> Iterator[None]:
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock = FileLock(output / ".lock", blocking=False).acquire()
    except Timeout as error:
        raise InputError(f"Another study is running in {output}. Wait for it, or choose another.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}.") from error
    with lock:
        yield


def _open_record(
    output: Path, recipe: Recipe, variants: Variants, runs: Sequence[Run], resamples: int
) -> dict[str, Any]:
    """The content of study.json: the runs of earlier calls that have begun, and those asked for now."""
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "bundle": recipe.bundle.name,
        "overlays": [file.name for file in recipe.overlays],
        "settings": portable(recipe.changes),
        "metric": runs[0].setup.metric,
        "resamples": resamples,
        "synthetic": any(run.setup.cohort.synthetic for run in runs),
        "variants": {name: portable(overrides) for name, overrides in variants.items()},
        "runs": {},
    }
    path = output / "study.json"
    if path.is_file():
        earlier = check_format(read_json(path), path)
        begun = {
            name: row
            for name, row in earlier["runs"].items()
            if _has_begun(output / "runs" / row.get("same_as", name))
        }
        if begun:
            refuse_changes(_shared(earlier), _shared(record), f"The study in {output}")
        kept = {row["variant"]: earlier["variants"][row["variant"]] for row in begun.values()}
        record |= {"runs": begun, "variants": record["variants"] | kept | record["variants"]}
    elif taken := [name for name in ("runs", "report.html", "tables") if (output / name).exists()]:
        raise InputError(f"{output} already has {taken[0]}, which no study wrote. Choose another folder.")

    rows = record["runs"]
    for run in runs:
        row = {**asdict(run.cell), "seed": run.seed, "digest": run.setup.digest}
        if run.name not in rows:
            twins = (
                n for n, each in rows.items() if (each["digest"], each["seed"]) == (row["digest"], run.seed)
            )
            rows[run.name] = row | ({"same_as": twin} if (twin := next(twins, None)) else {})
        elif not row.items() <= rows[run.name].items():
            raise InputError(
                f"The run {run.name} in {output} was begun with other cases, another variant or another "
                "version of the bundle. Restore them, or start a new study elsewhere."
            )
    return record


def _has_begun(folder: Path) -> bool:
    """Whether a run has anything to lose. Until then, a setting that made it fail can be mended."""
    return (folder / "result.json").is_file() or Bundle(folder / "bundle").checkpoint.is_file()


def _shared(record: Mapping[str, Any]) -> dict[str, Any]:
    return {"bundle": record["bundle"], "resamples": record["resamples"], **record["settings"]}


def _update(output: Path, record: dict[str, Any]) -> None:
    for name, row in record["runs"].items():
        path = output / "runs" / row.get("same_as", name) / "result.json"
        if path.is_file():
            result = check_format(read_json(path), path)
            record["versions"] = result.pop("versions")
            row |= {key: value for key, value in result.items() if key != "format_version"}
    write_json(output / "study.json", record)


def _job(recipe: Recipe, variants: Variants, run: Run, output: Path, resamples: int) -> Job:
    folder = output / "runs" / run.name
    overrides = variants[run.cell.variant] | run.cell.condition | {"seed": run.seed}
    return Job(run.name, partial(_train_and_score, recipe, overrides, folder, resamples), folder / "log.txt")


def _train_and_score(recipe: Recipe, overrides: Mapping[str, Any], folder: Path, resamples: int) -> None:
    started = time.monotonic()
    trained = Bundle(folder / "bundle")
    recipe.train(trained.root, overrides)
    monai.bundle.run(
        "evaluation",
        config_file=[str(trained.config("train")), str(trained.config("evaluate"))],
        output_dir=str(folder / "test"),
        overwrite=True,
        report=False,
        resamples=resamples,
    )
    scored = read_json(folder / "test" / "metrics.json")
    result = {
        "format_version": FORMAT_VERSION,
        "versions": scored["versions"],
        "data": Path(scored["data"]).name,
        "cases": scored["cases"],
        "best_epoch": trained.metadata[METADATA_KEY]["best_epoch"],
        "seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(time.process_time(), 1),
        "validation": trained.metadata["eval_metrics"],
        "metrics": {
            name: scored["metrics"][name]
            for name in scored["metrics"]
            if name in headline(scored["metrics"], trained.task)
            or f"val_{name}" in trained.metadata["eval_metrics"]
        },
    }
    if scales := [
        value
        for name, value in trained.history()[result["best_epoch"] - 1].items()
        if name.startswith("scale_")
    ]:
        result["learned_scales"] = scales
    write_json(folder / "result.json", result)
