"""`afpe-monai study`: train and score variants × data sets × anisotropies × seeds of one bundle."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from afpe_monai.analysis.bootstrap import check_resamples
from afpe_monai.analysis.report import check_report_folder
from afpe_monai.analysis.study import judge_study, write_study_report
from afpe_monai.bundle.config import resolve
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.settings import check_as, check_values
from afpe_monai.bundle.syntax import is_computed, reachable
from afpe_monai.data.sources.splits import Folds
from afpe_monai.encodings import ENCODINGS
from afpe_monai.errors import InputError
from afpe_monai.experiments.recipe import (
    Checker,
    Recipe,
    Setup,
    is_of_old_form,
    portable,
    refuse_changes,
    refuse_reserved,
)
from afpe_monai.experiments.runner import (
    DATA,
    Job,
    Runner,
    data_digest,
    describe_result,
    has_begun,
    in_fold,
    plan_folds,
    result_file,
)
from afpe_monai.files import check_format, claim, read_json, stamp, write_json
from afpe_monai.networks import unet

Variants = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Cell:
    """One entry of a study's table. `None` leaves the data set or the anisotropy to the recipe."""

    variant: str
    dataset: str | None
    anisotropy: int | None

    @property
    def condition(self) -> dict[str, Any]:
        settings = {"dataset": self.dataset, "anisotropy": self.anisotropy}
        return {name: value for name, value in settings.items() if value is not None}

    def run_name(self, seed: int, fold: int | None = None) -> str:
        """The name of a run's folder, which is the same on any file system."""
        parts = [self.variant, self.dataset, self.anisotropy and f"a{self.anisotropy}", f"seed{seed}"]
        parts += [] if fold is None else [f"fold{fold}"]
        return "_".join(re.sub(r"[^\w.]+", "-", part).strip("-.").lower() for part in parts if part)


def list_variants(
    recipe: Recipe,
    encodings: Sequence[str] = (),
    temperatures: Sequence[float] = (),
    ifpe_scales: Sequence[float] = (),
    files: Sequence[Path] = (),
) -> Variants:
    """The rows of a study, each with its overrides. If nothing is asked for, they are the encodings."""
    swept = {"spe": ("temperature", temperatures), "ifpe": ("scales", ifpe_scales)}
    asked = [*encodings, *(encoding for encoding, (_, values) in swept.items() if values)]
    config = recipe.resolve({}).items
    name = str(config.get("encoding"))
    if "encoding" not in reachable(config, ["network_def"]):
        name = str(config["network_def"].get("_target_", "network")).rpartition(".")[2]
        if asked:
            raise InputError(f"{name} has no encoding. For a row of it beside the encodings, use --variants.")
        if not files:
            return {name: {}}
    # An overlay is there to be compared with something: the recipe as it stands.
    only_overlays = not asked and files and all(map(_is_overlay, map(read_json, files)))
    variants: Variants = {name: {}} if only_overlays else {}
    if asked or not files:
        refuse_reserved(recipe.settings, ["encoding"])
    every = unet.ENCODINGS if recipe.bundle.task.is_dense else ENCODINGS
    for encoding in asked if asked or files else every:
        check_values({"encoding": encoding})
        overrides = {"encoding": encoding} | (
            {} if recipe.bundle.task.is_dense else _own_scales(recipe, encoding)
        )
        setting, values = swept.get(encoding, ("", ()))
        for value in values:
            check_as("positive", **{f"The {setting} of {encoding}": value})
            variants[f"{encoding} {value:g}"] = overrides | {setting: value}
        if not values:
            variants[encoding] = overrides
    for file in files:
        for name, overrides in _read_variants(file).items():
            if name in variants:
                raise InputError(f"{file} names a variant {name!r}, as the other options do. Rename it.")
            variants[name] = overrides
    return variants


def list_cells(
    variants: Variants, datasets: Sequence[str | None], anisotropies: Sequence[int | None]
) -> list[Cell]:
    for anisotropy in anisotropies:
        check_values({"anisotropy": anisotropy})
    return [
        Cell(variant, dataset, anisotropy)
        for dataset in dict.fromkeys(datasets or [None])
        for anisotropy in dict.fromkeys(anisotropies or [None])
        for variant in variants
    ]


def _own_scales(recipe: Recipe, encoding: str) -> dict[str, Any]:
    """Scales that a recipe states are AFPE's. The other encodings keep the bundle's default."""
    default = resolve(recipe.bundle).items["scales"]
    if encoding == "afpe" or is_computed(recipe.changes.get("scales", default)):
        return {}
    return {"scales": default if is_computed(default) else None}


def _is_overlay(content: Any) -> bool:
    """Whether a file holds settings and parts of a config, and not named sets of them."""
    return isinstance(content, dict) and any(
        not isinstance(value, dict) or "_target_" in value for value in content.values()
    )


def _read_variants(file: Path) -> Variants:
    variants = {file.stem: content} if _is_overlay(content := read_json(file)) else content
    if not (isinstance(variants, dict) and variants and all(isinstance(v, dict) for v in variants.values())):
        raise InputError(f'{file} must map names to settings, as in {{"learned": {{"learn_scales": true}}}}.')
    for overrides in variants.values():
        refuse_reserved(overrides)
    return variants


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
            _check_old_rows(runner, earlier["variants"], record, runs)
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
        elif not (is_of_old_form(rows[run.name]["digest"]) or row.items() <= rows[run.name].items()):
            raise InputError(
                f"The run {run.name} in {runner.output} was begun with other cases, another variant or "
                "another version of the bundle. Restore them, or start a new study elsewhere."
            )
    return record


def _check_old_rows(runner: Runner, before: Variants, record: Mapping[str, Any], runs: Sequence[Run]) -> None:
    """Rows whose digest is of an earlier release are checked by their variant and their stored config."""
    now = {(run.cell, run.fold): run for run in runs}
    for name, row in record["runs"].items():
        run = now.get((Cell(variant := row["variant"], row["dataset"], row["anisotropy"]), row.get("fold")))
        if run and is_of_old_form(row["digest"]):
            refuse_changes(before[variant], record["variants"][variant], f"The row {variant}", old_form=True)
            stored = Bundle(runner.folder(name) / "bundle")
            runner.recipe.check_run(stored, {**run.overrides, "seed": row["seed"]}, run.setup.cohort)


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
