"""`afpe-monai study`: train and score variants × data sets × anisotropies × seeds of one bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from afpe_monai.analysis.bootstrap import check_resamples
from afpe_monai.analysis.report import check_report_folder
from afpe_monai.analysis.study import judge_study, write_study_report
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.settings import check_values
from afpe_monai.data.folds import Folds
from afpe_monai.errors import InputError
from afpe_monai.experiments.grid import Cell, Variants, list_cells
from afpe_monai.experiments.processes import Job
from afpe_monai.experiments.recipe import Checker, Recipe, Setup, is_of_old_form, portable, refuse_reserved
from afpe_monai.experiments.runner import (
    DATA,
    Runner,
    data_digest,
    describe_result,
    has_begun,
    in_fold,
    plan_folds,
    result_file,
)
from afpe_monai.files import claim, read_json, write_json
from afpe_monai.versioning import check_format, stamp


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
    """Do the runs that `output` still lacks, and write study.json and a report.

    Args:
        variants: The overrides of each row, as `list_variants` gives them.
        datasets: Each row is repeated on each of these, and at each of `anisotropies`.
        jobs: How many runs go at once.
        folds: Test each row on these folds, as for `crossval`, and not on the test split.

    Returns:
        A summary to print. If any run failed, `InputError` is raised at the end instead.
    """
    check_resamples(resamples)
    runner = Runner("study", "runs", recipe, output, jobs)
    runs = _list_runs(recipe, variants, list_cells(variants, datasets, anisotropies), seeds, folds)
    reasons, typed = [run.setup.unused for run in runs], [*recipe.settings, *runs[0].cell.condition]
    unused = {name: reasons[0][name] for name in typed if all(name in each for each in reasons)}
    runner.refuse_unused(unused, *["split_seed"] * (folds is not None))
    with claim(output, runner.kind):
        options = {"metric": runs[0].setup.metric, "resamples": resamples, "folds": folds}
        record = _open_record(runner, variants, runs, options)
        distinct = [run for run in runs if "same_as" not in record["runs"][run.name]]
        waiting = [
            runner.job(run.name, run.name, run.overrides, resamples)
            for run in distinct
            if not result_file(runner.folder(run.name)).is_file()
        ]

        def on_end(job: Job, failed: bool) -> str:
            _update(runner, record)
            return "" if failed else describe_result(job, record["metric"])

        _update(runner, record)
        runner.run(waiting, len(distinct), len(distinct) - len(waiting), on_end)
        record["verdicts"] = judge_study(record, output / "runs")
        summary = _update(runner, record)
    runner.raise_failures(len(distinct), summary)
    return summary


def _list_runs(
    recipe: Recipe, variants: Variants, cells: Sequence[Cell], seeds: Sequence[int], folds: int | str | None
) -> list[Run]:
    """Seed by seed, so that a study that is stopped early is a whole table with fewer seeds."""
    for seed in seeds:
        check_values({"seed": seed})
    checker, setups = Checker(recipe), {}
    parts: dict[Cell, dict[int | None, dict[str, Any]]] = {cell: {None: {}} for cell in cells}
    members: dict[str | None, Any] = {}
    data = {}
    for cell in cells:
        refuse_reserved({**recipe.settings, **variants[cell.variant]}, list(cell.condition))
        setups[cell] = setup = checker.check(variants[cell.variant] | cell.condition)
        cases: Folds = {}
        if folds is not None:
            by, cases = plan_folds(setup.cohort, folds, setup.config["split_seed"])
            parts[cell] = {index: in_fold(by, index) for index in range(len(cases))}
            ids = [[case.id for case in own] for own in cases.values()]
            if members.setdefault(cell.dataset, ids) != ids:
                raise InputError(
                    "The rows' folds would differ. Give them the same cases, labels and split_seed."
                )
        elif not setup.cohort.splits["test"]:
            raise InputError(f"{setup.cohort.name} has no test cases. Add some, or change the split.")
        data[cell] = data_digest(setup.cohort, cases)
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


def _open_record(
    runner: Runner, variants: Variants, runs: Sequence[Run], options: Mapping[str, Any]
) -> dict[str, Any]:
    """The content of study.json: the runs of earlier calls that have begun, and those asked for now."""
    record: dict[str, Any] = {
        **stamp("study"),
        **runner.describe([run.setup.cohort for run in runs]),
        **{name: value for name, value in options.items() if value is not None},
        "variants": {name: portable(overrides, ["download_url"]) for name, overrides in variants.items()},
        DATA: {},
        "runs": {},
    }
    path = runner.output / "study.json"
    check_report_folder(runner.output, runner.kind, path.name, "runs")
    if path.is_file():
        earlier = check_format("study", read_json(path), path)
        record["runs"] = {
            name: row
            for name, row in earlier["runs"].items()
            if has_begun(runner.folder(row.get("same_as", name)))
        }
        if record["runs"]:
            before = earlier["settings"] | {name: earlier.get(name) for name in ("bundle", *options)}
            runner.check_settings(
                before, options, min((row["digest"] for row in record["runs"].values()), key=len)
            )
            record[DATA] = {name: earlier.get(DATA, {}).get(name) for name in record["runs"]}
            record["caveats"] = list(dict.fromkeys([*earlier.get("caveats", ()), *record["caveats"]]))
            _check_data(runner, record, runs)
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
        elif is_of_old_form(rows[run.name]["digest"]):
            if "same_as" not in rows[run.name]:
                runner.recipe.check_run(
                    Bundle(runner.folder(run.name) / "bundle"), run.overrides, run.setup.cohort
                )
        elif not row.items() <= rows[run.name].items():
            raise InputError(
                f"The run {run.name} in {runner.output} was begun with other cases, another variant or "
                "another version of the bundle. Restore them, or start a new study elsewhere."
            )
    return record


def _check_data(runner: Runner, record: Mapping[str, Any], runs: Sequence[Run]) -> None:
    """A row keeps its data. If all rows are new, one of them must have the data of an earlier row."""
    for dataset in {run.cell.dataset for run in runs}:
        rows = {name: row for name, row in record["runs"].items() if row["dataset"] == dataset}
        now = {run.cell.variant: run for run in runs if run.cell.dataset == dataset}
        pairs = [(name, now[row["variant"]]) for name, row in rows.items() if row["variant"] in now]
        if not pairs and not {record[DATA][name] for name in rows} & {run.data for run in now.values()}:
            pairs = [(name, next(iter(now.values()))) for name in list(rows)[:1]]
        for name, run in pairs:
            folders = [runner.folder(rows[name].get("same_as", name))]
            runner.check_data(record[DATA][name], run.data, run.setup.cohort, folders)


def _update(runner: Runner, record: dict[str, Any]) -> str:
    """Take in the finished runs, write study.json and the report, and return the summary."""
    for name, row in record["runs"].items():
        path = result_file(runner.folder(row.get("same_as", name)))
        if path.is_file():
            result = check_format("result", read_json(path), path)
            record["versions"] = result["versions"]
            row |= {key: result[key] for key in result if key not in ("format_version", "versions")}
    write_json(runner.output / "study.json", record)
    return write_study_report(record, runner.output)
