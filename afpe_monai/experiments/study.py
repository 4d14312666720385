"""`afpe-monai study`: train and score variants × data sets × anisotropies × seeds of one bundle."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from afpe_monai.analysis.bootstrap import check_resamples
from afpe_monai.analysis.report import check_report_folder, format_cell
from afpe_monai.analysis.study import judge_study, write_study_report
from afpe_monai.bundle.settings import check_values
from afpe_monai.errors import InputError, list_problems
from afpe_monai.experiments.grid import Cell, Variants, list_cells
from afpe_monai.experiments.processes import run_jobs
from afpe_monai.experiments.progress import Progress, resumable
from afpe_monai.experiments.recipe import (
    Checker,
    Recipe,
    Setup,
    portable,
    refuse_changes,
    refuse_reserved,
)
from afpe_monai.experiments.runs import (
    DATA,
    data_digest,
    has_begun,
    in_fold,
    job_for,
    plan_folds,
    refuse_other_data,
    refuse_unused,
    result_file,
)
from afpe_monai.files import claim, read_json, write_json
from afpe_monai.versioning import check_format, stamp

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """One training. With `same_as` it is another run under a second name, and is not done again."""

    cell: Cell
    seed: int
    overrides: Mapping[str, Any]
    setup: Setup
    data: str
    same_as: str | None
    fold: int | None = None

    @property
    def name(self) -> str:
        return self.cell.run_name(self.seed, self.fold)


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
    folds: int | str | None = None,
) -> str:
    """Do the runs that `output` still lacks, write study.json and a report, and return a summary to print.

    Raises `InputError` at the end if any run failed.
    """
    check_resamples(resamples)
    runs = _list_runs(recipe, variants, list_cells(variants, datasets, anisotropies), seeds, folds)
    idle, typed = [run.setup.idle for run in runs], [*recipe.settings, *runs[0].cell.condition]
    unused = {name: idle[0][name] for name in typed if all(name in each for each in idle)}
    refuse_unused(output, unused, *["split_seed"] * (folds is not None))
    with claim(output, "study"), resumable():
        record = _open_record(output, recipe, variants, runs, resamples, folds)
        distinct = [run for run in runs if "same_as" not in record["runs"][run.name]]
        waiting = [run for run in distinct if not result_file(_folder(output, run.name)).is_file()]
        logger.info("%d runs: %d distinct, and %d left to train.", len(runs), len(distinct), len(waiting))
        progress, failures = Progress(len(distinct), len(distinct) - len(waiting), jobs), []
        summary = _update(output, record)
        work = (
            job_for(recipe, run.overrides, _folder(output, run.name), resamples, run.name) for run in waiting
        )
        with closing(run_jobs(work, jobs)) as ended:
            for job, failure in ended:
                summary = _update(output, record)
                if failure:
                    failures.append(f"{job.log}: {failure}")
                    progress.announce(f"{job.name} FAILED: {failure}")
                else:
                    score = record["runs"][job.name]["metrics"][record["metric"]]["value"]
                    progress.announce(f"{job.name}: test {record['metric']} {format_cell(score)}")
        record["verdicts"] = judge_study(record, output / "runs")
        summary = _update(output, record)
    if failures:
        logger.info("%s", summary)
        heading = f"{len(failures)} of {len(distinct)} runs failed. Repeat the command to try them again."
        raise InputError(list_problems(heading, failures))
    return summary


def _list_runs(
    recipe: Recipe, variants: Variants, cells: Sequence[Cell], seeds: Sequence[int], folds: int | str | None
) -> list[Run]:
    """Seed by seed, so that a study that is stopped early is a whole table with fewer seeds."""
    for seed in seeds:
        check_values({"seed": seed})
    checker, setups = Checker(recipe), {}
    parts: dict[Cell, dict[int | None, dict[str, Any]]] = {cell: {None: {}} for cell in cells}
    by_data: dict[str | None, Any] = {}
    data = {}
    for cell in cells:
        refuse_reserved({**recipe.settings, **variants[cell.variant]}, list(cell.condition))
        setups[cell] = setup = checker.check(variants[cell.variant] | cell.condition)
        if folds is not None:
            parts[cell] = _fold_overrides(setup, folds, by_data, cell.dataset)
        elif not setup.cohort.splits["test"]:
            raise InputError(f"{setup.cohort.name} has no test cases. Add some, or change the split.")
        data[cell] = data_digest(setup.cohort, by_data.get(cell.dataset))
    if len(metrics := {setup.metric for setup in setups.values()}) > 1:
        raise InputError(f"A study has one metric, not {', '.join(sorted(metrics))}. Make a study for each.")
    runs = []
    for seed in dict.fromkeys(seeds):
        for cell, setup in setups.items():
            first = next(other for other in cells if setups[other].trains_like(setup))
            overrides = variants[cell.variant] | cell.condition | {"seed": seed}
            for fold, part in parts[cell].items():
                same_as = None if first == cell else first.run_name(seed, fold)
                runs.append(Run(cell, seed, overrides | part, setup, data[cell], same_as, fold))
    if len({run.name for run in runs}) < len(runs):
        raise InputError("Two variants have names that differ only in case or punctuation. Rename one.")
    return runs


def _fold_overrides(
    setup: Setup, folds: int | str, seen: dict[str | None, Any], dataset: str | None
) -> dict[int | None, dict[str, Any]]:
    by, cases = plan_folds(setup.cohort, folds, setup.config["split_seed"])
    both = cases, seen.setdefault(dataset, cases)
    members, first = ([[case.id for case in own] for own in each.values()] for each in both)
    if members != first:
        raise InputError(
            "The rows would get different folds. Give them the same cases, labels and split_seed."
        )
    return {index: in_fold(by, index) for index in range(len(cases))}


def _open_record(
    output: Path,
    recipe: Recipe,
    variants: Variants,
    runs: Sequence[Run],
    resamples: int,
    folds: int | str | None,
) -> dict[str, Any]:
    """The content of study.json: the runs of earlier calls that have begun, and those asked for now."""
    record: dict[str, Any] = {
        **stamp("study"),
        "bundle": recipe.bundle.name,
        "overlays": [file.name for file in recipe.overlays],
        "settings": portable(recipe.changes),
        "metric": runs[0].setup.metric,
        "resamples": resamples,
        "synthetic": any(run.setup.cohort.synthetic for run in runs),
        "variants": {name: portable(overrides, ["download_url"]) for name, overrides in variants.items()},
        "caveats": list(dict.fromkeys(text for run in runs for text in run.setup.cohort.caveats)),
        DATA: {},
        "runs": {},
    } | ({} if folds is None else {"folds": folds})
    path = output / "study.json"
    check_report_folder(output, "study", path.name, "runs")
    if path.is_file():
        earlier = check_format("study", read_json(path), path)
        record["runs"] = {
            name: row for name, row in earlier["runs"].items() if has_begun(_folder(output, name, row))
        }
        if record["runs"]:
            refuse_changes(_shared(earlier), _shared(record), f"The study in {output}")
            record[DATA] = {name: earlier.get(DATA, {}).get(name) for name in record["runs"]}
            record["caveats"] = list(dict.fromkeys([*earlier.get("caveats", ()), *record["caveats"]]))
            _check_data(output, record, runs)
        for row in record["runs"].values():
            record["variants"].setdefault(row["variant"], earlier["variants"][row["variant"]])

    rows, setups = record["runs"], {run.name: run.setup for run in runs}
    for run in runs:
        twin = setups.get(rows.get(run.name, {}).get("same_as"))
        if twin and twin.digest == run.setup.digest and not twin.trains_like(run.setup):
            del rows[run.name]  # Release 0.1.0 took rows for twins that differ in `amp` or the like.
        row = {**asdict(run.cell), "seed": run.seed, "digest": run.setup.digest}
        row |= {} if run.fold is None else {"fold": run.fold}
        record[DATA][run.name] = run.data
        if run.name not in rows:
            source = run.same_as and rows[run.same_as].get("same_as", run.same_as)
            rows[run.name] = row | ({"same_as": source} if source else {})
        elif not row.items() <= rows[run.name].items():
            raise InputError(
                f"The run {run.name} in {output} was begun with other cases, another variant or another "
                "version of the bundle. Restore them, or start a new study elsewhere."
            )
    return record


def _check_data(output: Path, record: Mapping[str, Any], runs: Sequence[Run]) -> None:
    """A row keeps its data. If all rows are new, one of them must have the data of an earlier row."""
    for dataset in {run.cell.dataset for run in runs}:
        rows = {name: row for name, row in record["runs"].items() if row["dataset"] == dataset}
        now = {run.cell.variant: run for run in runs if run.cell.dataset == dataset}
        pairs = [(name, now[row["variant"]]) for name, row in rows.items() if row["variant"] in now]
        if not pairs and not {record[DATA][name] for name in rows} & {run.data for run in now.values()}:
            pairs = [(name, next(iter(now.values()))) for name in list(rows)[:1]]
        for name, run in pairs:
            folders = [_folder(output, name, rows[name])]
            refuse_other_data(
                record[DATA][name], run.data, run.setup.cohort, folders, f"The study in {output}"
            )


def _folder(output: Path, name: str, row: Mapping[str, Any] | None = None) -> Path:
    return output / "runs" / (row or {}).get("same_as", name)


def _shared(record: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "bundle": record["bundle"],
        "resamples": record["resamples"],
        "metric": record["metric"],
        "folds": record.get("folds"),
        **record["settings"],
    }


def _update(output: Path, record: dict[str, Any]) -> str:
    """Take in the finished runs, write study.json and the report, and return the summary."""
    for name, row in record["runs"].items():
        path = result_file(_folder(output, name, row))
        if path.is_file():
            result = check_format("result", read_json(path), path)
            record["versions"] = result["versions"]
            row |= {
                key: result[key] for key in result if key not in ("format_version", "versions", "warnings")
            }
    write_json(output / "study.json", record)
    return write_study_report(record, output)
